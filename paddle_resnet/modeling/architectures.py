"""The shapes of the networks, and their layers' names (torchvision's)."""

from typing import NamedTuple

BN_DECAY, BN_EPSILON = 0.9, 1e-5


class Architecture(NamedTuple):
    depths: tuple[int, ...]
    bottleneck: bool
    width: int = 64
    small_stem: bool = False  # 3 x 3 with no pooling, for images of about 32 pixels

    def units(self) -> list[tuple[str, str]]:
        """Each convolution and its BN, in the order in which they are created."""
        names = [("conv1", "bn1")]
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                at = f"layer{stage + 1}.{block}"
                names += [
                    (f"{at}.conv{n}", f"{at}.bn{n}") for n in (1, 2, 3)[: 2 + self.bottleneck]
                ]
                if block == 0 and (stage > 0 or self.bottleneck):
                    names.append((f"{at}.downsample.0", f"{at}.downsample.1"))
        return names


ARCHITECTURES = {
    "ResNet50": Architecture((3, 4, 6, 3), bottleneck=True),
    "ResNet18": Architecture((2, 2, 2, 2), bottleneck=False),
    "ResNet8": Architecture((1, 1, 1), bottleneck=False, width=16, small_stem=True),
}
