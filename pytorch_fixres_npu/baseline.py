"""The original's plain pipeline, for `benchmark --baseline`: Pillow, float32, eager."""

from collections.abc import Iterator

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms

from common.image_folders import ImageData, Split
from common.timing import Loop
from pytorch_fixres_npu import loader, networks
from pytorch_fixres_npu.config import DEVIATION, MEAN, Config
from pytorch_fixres_npu.ranks import Group


class _Augmented(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, config: Config, split: Split) -> None:
        self.split = split
        self.transform = transforms.Compose(
            [
                transforms.RandomResizedCrop(config.input_size, config.crop_scale),
                transforms.RandomHorizontalFlip(),
                transforms.ColorJitter(config.jitter, config.jitter, config.jitter),
                transforms.ToTensor(),
                transforms.Normalize(MEAN, DEVIATION),
            ]
        )

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, item: int) -> tuple[torch.Tensor, int]:
        with Image.open(self.split.path(item)) as image:
            return self.transform(image.convert("RGB")), int(self.split.labels[item])


def loop(config: Config, group: Group, data: ImageData) -> Loop:
    """With the same batch, augmentation and loader processes as the fast path."""
    place, images = group.device.place, _Augmented(config, data.train)
    network = networks.create(config.architecture, len(data.classes)).to(place)
    optimizer = torch.optim.SGD(network.parameters(), 1e-3, 0.9, weight_decay=1e-4)
    workers = loader.worker_count(config, group)
    batches = DataLoader(
        images,
        config.batch_size,
        sampler=RandomSampler(images, replacement=True, num_samples=2**40),
        num_workers=workers,
        pin_memory=place.type != "cpu",
        worker_init_fn=loader.start_worker,
    )

    def steps() -> Iterator[float]:
        for inputs, labels in batches:
            loss = torch.nn.functional.cross_entropy(network(inputs.to(place)), labels.to(place))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    return steps
