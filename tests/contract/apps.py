"""The apps under contract. An app joins by adding an entry to APPS."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from common.datasets import write_sample


@dataclass(frozen=True)
class App:
    name: str
    framework: str  # the module that shows that this is the app's environment
    write_data: Callable[[Path], None]
    sizes: dict[str, int]  # of that data; no batch size in the tests divides them
    recipe: dict  # a tiny training for two replicas
    score: str
    demo_score: float
    diverging: tuple[str, ...]  # flags that make the loss overflow
    weights_suffix: str
    read_weights: Callable[[Path], dict]
    export_suffixes: frozenset[str]


def read_torch_weights(path):
    import torch

    tensors = torch.load(path, weights_only=True)["model"]
    return {name: t.numpy() for name, t in tensors.items() if t.is_floating_point()}


APPS = [
    App(
        name="paddle_resnet",
        framework="paddle",
        write_data=lambda root: write_sample(root, train=11, val=7),
        sizes={"train": 44, "val": 28},
        recipe={
            "model_arch_name": "ResNet8",
            "image_shape": "3,16,16",
            "batch_size": 8,
            "replicas": 2,
            "lr": 0.005,
            "warmup_epochs": 1,
            "save_interval": 0,
        },
        score="top1",
        demo_score=0.9,
        diverging=("--lr", "1e30"),
        weights_suffix=".pdparams",
        read_weights=lambda path: pickle.loads(path.read_bytes()),
        export_suffixes=frozenset({".json", ".pdiparams", ".onnx"}),
    ),
    App(
        name="pytorch_fixres_npu",
        framework="torch",
        write_data=lambda root: write_sample(root, train=11, val=7),
        sizes={"train": 44, "val": 28},
        recipe={
            "architecture": "ResNet8",
            "input_size": 16,
            "batch_size": 8,
            "replicas": 2,
            "repeats": 2,
            "learning_rate": 0.01,
            "precision": "float32",  # bfloat16 would magnify the rounding that tests allow
        },
        score="top1",
        demo_score=0.9,
        diverging=("--learning-rate", "1e30"),
        weights_suffix=".pth",
        read_weights=read_torch_weights,
        export_suffixes=frozenset({".json", ".safetensors", ".onnx"}),
    ),
]
