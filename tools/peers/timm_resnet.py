"""ResNet-50 with timm's model, loader and optimiser, in channels-last."""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import create_dataset, create_loader
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from torch.nn.functional import cross_entropy

WEIGHTS, BATCH, EPOCHS = "resnet50.a1_in1k", 16, 3
AS_PRETRAINED = {"interpolation": "bicubic", "crop_pct": 0.95}  # from those weights' model card


def _network(**options: Any) -> Any:
    return timm.create_model(WEIGHTS, **options).to(memory_format=torch.channels_last)


def _loader(folder: Path, **options: Any) -> Any:
    fixed: Any = {"color_jitter": 0, "num_workers": 1, "device": torch.device("cpu")}
    return create_loader(create_dataset("", str(folder)), (3, 224, 224), BATCH, **fixed, **options)


def _outputs(network: Any, folder: Path) -> tuple[torch.Tensor, torch.Tensor]:
    network.eval()
    with torch.inference_mode():
        batches = [
            (network(images.contiguous(memory_format=torch.channels_last)), labels)
            for images, labels in _loader(folder, **AS_PRETRAINED)
        ]
    outputs, labels = zip(*batches, strict=True)
    return torch.cat(outputs), torch.cat(labels)


def _updates(network: Any, optimizer: Any, loader: Any, bfloat16: bool = False) -> Iterator[float]:
    network.train()
    for images, labels in loader:
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            logits = network(images.contiguous(memory_format=torch.channels_last))
            loss = cross_entropy(logits, labels, label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def steps(data: Path, classes: int, bfloat16: bool) -> None:
    network = _network(num_classes=classes)
    optimizer = create_optimizer_v2(network, "momentum", 1e-3, 1e-4, fused=True)
    loader = _loader(data / "train", is_training=True)
    while True:
        for loss in _updates(network, optimizer, loader, bfloat16):
            print(f"step loss {loss:.3f}", flush=True)


def probe(data: Path) -> None:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    network = _network(pretrained=True, num_classes=0)
    classifier = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=1000))
    classifier.fit(*(tensor.numpy() for tensor in _outputs(network, data / "train")))
    top1 = classifier.score(*(tensor.numpy() for tensor in _outputs(network, data / "val")))
    print(f"top1 {top1:.4f}", flush=True)


def finetune(data: Path, classes: int) -> None:
    network = _network(pretrained=True, num_classes=classes)
    optimizer = create_optimizer_v2(network, "adamw", 1e-3, 0.05, fused=True)
    loader = _loader(data / "train", is_training=True, scale=(0.35, 1), **AS_PRETRAINED)
    schedule = CosineLRScheduler(optimizer, EPOCHS * len(loader), t_in_epochs=False)
    updates = itertools.count(1)
    for _ in range(EPOCHS):
        for _ in _updates(network, optimizer, loader):
            schedule.step_update(next(updates))
        logits, labels = _outputs(network, data / "val")
        print(f"top1 {(logits.argmax(1) == labels).float().mean():.4f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=("steps", "probe", "finetune", "download"))
    parser.add_argument("data", type=Path)
    parser.add_argument("--bfloat16", action="store_true")
    given = parser.parse_args()
    count = sum(path.is_dir() for path in (given.data / "train").iterdir())
    torch.manual_seed(0)
    if given.job == "steps":
        steps(given.data, count, given.bfloat16)
    elif given.job == "probe":
        probe(given.data)
    elif given.job == "finetune":
        finetune(given.data, count)
    else:
        _network(pretrained=True)
