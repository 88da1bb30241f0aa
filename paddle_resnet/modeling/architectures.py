"""The shapes of the networks, and their layers' names (torchvision's)."""

from typing import NamedTuple

BN_DECAY = 0.9  # the part of a running statistic that each step keeps
BN_EPSILON = 1e-5


class Architecture(NamedTuple):
    depths: tuple[int, ...]  # the number of blocks in each stage
    bottleneck: bool
    width: int = 64  # channels of the stem; each later stage doubles them
    small_stem: bool = False  # 3 x 3 with no pooling, for images of about 32 pixels

    def list_conv_bn_names(self) -> list[tuple[str, str]]:
        """Return the name of each convolution and of its BN, in the order of their creation."""
        convs_per_block = 3 if self.bottleneck else 2
        names = [("conv1", "bn1")]
        for stage, depth in enumerate(self.depths):
            for index in range(depth):
                block = f"layer{stage + 1}.{index}"
                for number in range(1, convs_per_block + 1):
                    names.append((f"{block}.conv{number}", f"{block}.bn{number}"))
                # The shortcut then needs a convolution. Basic blocks keep the shape in stage 0.
                changes_shape = index == 0 and (stage > 0 or self.bottleneck)
                if changes_shape:
                    names.append((f"{block}.downsample.0", f"{block}.downsample.1"))
        return names


ARCHITECTURES = {
    "ResNet50": Architecture((3, 4, 6, 3), bottleneck=True),
    "ResNet18": Architecture((2, 2, 2, 2), bottleneck=False),
    "ResNet8": Architecture((1, 1, 1), bottleneck=False, width=16, small_stem=True),
}
