"""Steps of ResNet-50, and a linear probe, with timm's models and loader in channels-last."""

import argparse
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import create_dataset, create_loader
from timm.optim import create_optimizer_v2
from torch.nn.functional import cross_entropy

BACKBONE = "convnext_tiny.fb_in22k"  # that of FixRes's own-data
BATCH_SIZE = 16


def create_network(name: str, **options: Any) -> Any:
    network: Any = timm.create_model(name, **options)
    return network.to(memory_format=torch.channels_last)


def load_folder(folder: Path, size: int = 224, **options: Any) -> Any:
    """Return timm's loader of the images in `folder`, as squares of `size` pixels."""
    dataset = create_dataset("", str(folder))  # without a name, it reads class folders
    device = torch.device("cpu")
    return create_loader(
        dataset,
        (3, size, size),
        BATCH_SIZE,
        color_jitter=0,
        num_workers=1,
        device=device,
        **options,
    )


def run_network(network: Any, images: torch.Tensor, *, bfloat16: bool) -> Any:
    """Return the network's outputs in float32. With `bfloat16`, it computes in that type."""
    with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
        return network(images.contiguous(memory_format=torch.channels_last)).float()


@torch.inference_mode()
def _extract_features(backbone: Any, folder: Path, *, bfloat16: bool) -> tuple[Any, Any]:
    """Return the features and the labels of all images in the class folders, as arrays."""
    features = []
    labels = []
    # Bicubic, as the weights' model card says.
    for images, batch_labels in load_folder(folder, interpolation="bicubic"):
        features.append(run_network(backbone, images, bfloat16=bfloat16))
        labels.append(batch_labels)
    return torch.cat(features).numpy(), torch.cat(labels).numpy()


def train_forever(data: Path, *, bfloat16: bool) -> None:
    """Train ResNet-50 until the process is killed, and print a line for each step."""
    class_folders = [path for path in (data / "train").iterdir() if path.is_dir()]
    network = create_network("resnet50", num_classes=len(class_folders))
    optimizer = create_optimizer_v2(network, "momentum", lr=1e-3, weight_decay=1e-4, fused=True)
    loader = load_folder(data / "train", is_training=True)
    while True:
        for images, labels in loader:
            logits = run_network(network, images, bfloat16=bfloat16)
            loss = cross_entropy(logits, labels, label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(f"step loss {loss.item():.3f}", flush=True)


def score_linear_probe(data: Path, *, bfloat16: bool) -> None:
    """Fit a logistic regression to the backbone's features of train/, and print top-1 on val/."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    backbone = create_network(BACKBONE, pretrained=True, num_classes=0).eval()
    classifier = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=1000))
    train_features, train_labels = _extract_features(backbone, data / "train", bfloat16=bfloat16)
    classifier.fit(train_features, train_labels)
    val_features, val_labels = _extract_features(backbone, data / "val", bfloat16=bfloat16)
    print(f"top1 {classifier.score(val_features, val_labels):.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=("steps", "probe", "download"))
    parser.add_argument("data", type=Path)
    parser.add_argument("--bfloat16", action="store_true")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    if arguments.job == "steps":
        train_forever(arguments.data, bfloat16=arguments.bfloat16)
    elif arguments.job == "probe":
        score_linear_probe(arguments.data, bfloat16=arguments.bfloat16)
    else:
        create_network(BACKBONE, pretrained=True)  # which downloads it into timm's cache


if __name__ == "__main__":
    main()
