"""The original's plain pipeline, for `benchmark --baseline`: Pillow, float32, eager."""

import io
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms

from common.cli.timing import Loop
from common.errors import RunError
from common.images.splits import ImageData, Split
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading.workers import count_workers, start_worker
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.modeling import networks

_ENDLESS = 2**40  # samples, which no benchmark reaches
_steps_in_child: Iterator[float]  # set only in the process that runs the baseline on a CPU


class _AugmentedImages(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, config: Config, split: Split) -> None:
        self.split = split
        self.transform = transforms.Compose(
            [
                transforms.RandomResizedCrop(config.image_size, config.crop_scale),
                transforms.RandomHorizontalFlip(),
                transforms.ColorJitter(config.jitter, config.jitter, config.jitter),
                transforms.ToTensor(),
                transforms.Normalize(config.mean, config.std),
            ]
        )

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, item: int) -> tuple[torch.Tensor, int]:
        with Image.open(io.BytesIO(self.split.file(item).read_bytes())) as image:
            return self.transform(image.convert("RGB")), int(self.split.labels[item])


def _build_loop(config: Config, data: ImageData, place: torch.device, workers: int) -> Loop:
    """Return a function that starts training, and yields the loss after each step."""
    images = _AugmentedImages(config, data.train)
    network = networks.create(config.model, len(data.classes), size=config.image_size).to(place)
    optimizer = torch.optim.SGD(network.parameters(), lr=1e-3, momentum=0.9, weight_decay=1e-4)
    batches = DataLoader(
        images,
        config.batch_size,
        sampler=RandomSampler(images, replacement=True, num_samples=_ENDLESS),
        num_workers=workers,
        pin_memory=place.type != "cpu",
        worker_init_fn=start_worker,
    )

    def run_steps() -> Iterator[float]:
        for inputs, labels in batches:
            loss = torch.nn.functional.cross_entropy(network(inputs.to(place)), labels.to(place))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    return run_steps


def _start_child(config: Config, data: ImageData, workers: int, threads: int) -> None:
    """Set up the baseline's loop in its process. `_step_in_child` then runs it a step at a time."""
    global _steps_in_child
    start_worker(0)  # so that it ends with its parent; the worker's number is unused
    torch.set_num_threads(threads)
    _steps_in_child = _build_loop(config, data, torch.device("cpu"), workers)()


def _step_in_child() -> float:
    """Take one training step of the loop that `_start_child` has set up, and return its loss."""
    return next(_steps_in_child)


@contextmanager
def open_loop(config: Config, group: ProcessGroup, data: ImageData) -> Iterator[Loop]:
    """Yield the baseline's loop: a generator function that trains, and gives each step's loss.

    For a fair comparison, it has the batch size, the augmentation, the threads and the number of
    loader processes of this app's own training.
    """
    workers = count_workers(config, group)
    if group.device.kind != "cpu":
        yield _build_loop(config, data, group.device.place, workers)
        return
    # On a CPU this app retunes malloc for good, so the baseline gets a process of its own.
    arguments = (config, data, workers, torch.get_num_threads())
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=_start_child, initargs=arguments) as child:

        def run_steps() -> Iterator[float]:
            while True:
                yield child.submit(_step_in_child).result()

        try:
            yield run_steps
        except BrokenProcessPool as error:
            raise RunError(
                "the baseline's process died, probably for lack of memory. Lower --batch-size."
            ) from error
