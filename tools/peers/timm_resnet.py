"""Steps of ResNet-50, and a linear probe, with timm's models and loader in channels-last."""

import argparse
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import create_dataset, create_loader
from timm.optim import create_optimizer_v2
from torch.nn.functional import cross_entropy

BACKBONE, BATCH = "convnext_tiny.fb_in22k", 16  # that of FixRes's own-data


def _network(name: str, **options: Any) -> Any:
    network: Any = timm.create_model(name, **options)
    return network.to(memory_format=torch.channels_last)


def _loader(folder: Path, **options: Any) -> Any:
    fixed: Any = {"color_jitter": 0, "num_workers": 1, "device": torch.device("cpu")}
    return create_loader(create_dataset("", str(folder)), (3, 224, 224), BATCH, **fixed, **options)


def _outputs(network: Any, images: torch.Tensor, bfloat16: bool) -> Any:
    with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
        return network(images.contiguous(memory_format=torch.channels_last)).float()


@torch.inference_mode()
def _features(network: Any, folder: Path, bfloat16: bool) -> tuple[Any, Any]:
    loader = _loader(folder, interpolation="bicubic")  # as the weights' model card says
    batches = [(_outputs(network, images, bfloat16), labels) for images, labels in loader]
    features, labels = zip(*batches, strict=True)
    return torch.cat(features).numpy(), torch.cat(labels).numpy()


def steps(data: Path, classes: int, bfloat16: bool) -> None:
    network = _network("resnet50", num_classes=classes)
    optimizer = create_optimizer_v2(network, "momentum", 1e-3, 1e-4, fused=True)
    loader = _loader(data / "train", is_training=True)
    while True:
        for images, labels in loader:
            loss = cross_entropy(_outputs(network, images, bfloat16), labels, label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(f"step loss {loss.item():.3f}", flush=True)


def probe(data: Path, bfloat16: bool) -> None:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    network = _network(BACKBONE, pretrained=True, num_classes=0).eval()
    classifier = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=1000))
    classifier.fit(*_features(network, data / "train", bfloat16))
    top1 = classifier.score(*_features(network, data / "val", bfloat16))
    print(f"top1 {top1:.4f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=("steps", "probe", "download"))
    parser.add_argument("data", type=Path)
    parser.add_argument("--bfloat16", action="store_true")
    given = parser.parse_args()
    count = sum(path.is_dir() for path in (given.data / "train").iterdir())
    torch.manual_seed(0)
    if given.job == "steps":
        steps(given.data, count, given.bfloat16)
    elif given.job == "probe":
        probe(given.data, given.bfloat16)
    else:
        _network(BACKBONE, pretrained=True)
