"""The apps under contract. An app joins by adding an entry to APPS."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.contract.kinds import Images, Volumes
from tests.tiny_app.network import Network


@dataclass(frozen=True)
class App:
    name: str
    framework: str  # a module that shows that this environment can run the app
    kind: Images | Volumes
    recipe: dict  # a tiny training
    demo_score: float
    weights_suffix: str
    read_weights: Callable[[Path], dict]
    export_suffixes: frozenset[str]
    wrong_collective: tuple[str, str, str]  # a file, code in it, and code that exchanges wrongly
    turns_sigint_into_sigterm: bool = False  # MindSpore does, while a graph runs
    notices_a_lost_machine: bool = True  # or only at --rank-timeout
    has_training_tools: bool = False  # the probe, frozen stages, mixup and so on
    parent_folder: str = "."
    slowly: tuple = ()  # flags that leave a test the time to interrupt a training
    start_seconds: int = 7  # a --rank-timeout within which two launchers are both up

    @property
    def folder(self):
        return Path(self.parent_folder, self.name)

    @property
    def accumulates(self):
        """Whether one process trains as two do. If not, another count is a departure."""
        return self.recipe.get("replicas") == 2


def read_torch_weights(path):
    import torch

    tensors = torch.load(path, weights_only=True)["model"]
    return {name: t.numpy() for name, t in tensors.items() if t.is_floating_point()}


def read_tensorflow_weights(path):
    import tensorflow as tf

    reader = tf.train.load_checkpoint(str(path.with_name(path.name.partition(".data-")[0])))
    names = [name for name in reader.get_variable_to_shape_map() if name.startswith("network")]
    return {name: reader.get_tensor(name) for name in names}


def read_mindspore_weights(path):
    import mindspore

    return {name: p.asnumpy() for name, p in mindspore.load_checkpoint(str(path)).items()}


TINY_APP = App(
    name="tiny_app",
    framework="numpy",
    kind=Images(),
    recipe={"image_size": 48, "batch_size": 8, "replicas": 2},
    demo_score=0.0,
    weights_suffix=".weights",
    read_weights=lambda path: Network.load(path).weights,
    export_suffixes=frozenset({".json", ".weights"}),
    wrong_collective=("commands.py", "run.group.all_reduce_sum(gradient_sum)", "gradient_sum"),
    parent_folder="tests",
    slowly=("--step-seconds", 0.15),
    start_seconds=4,
)

APPS = [
    App(
        name="paddle_resnet",
        framework="paddle",
        kind=Images(),
        recipe={
            "model": "ResNet8",
            "image_shape": "3,16,16",
            "batch_size": 8,
            "replicas": 2,
            "lr": 0.005,
            "warmup_epochs": 1,
            "save_interval": 0,
        },
        demo_score=0.9,
        weights_suffix=".pdparams",
        read_weights=lambda path: pickle.loads(path.read_bytes()),
        export_suffixes=frozenset({".json", ".npz", ".pdiparams", ".onnx"}),
        has_training_tools=True,
        wrong_collective=("engine/program.py", "and number < count", "and number <= count"),
    ),
    App(
        name="pytorch_fixres_npu",
        framework="torch",
        kind=Images(),
        recipe={
            "model": "ResNet8",
            "image_size": 16,
            "batch_size": 8,
            "replicas": 2,
            "repeats": 2,
            "lr": 0.01,
            "precision": "float32",  # bfloat16 would magnify the rounding that tests allow
        },
        demo_score=0.9,
        weights_suffix=".pth",
        read_weights=read_torch_weights,
        export_suffixes=frozenset({".json", ".npz", ".safetensors", ".onnx"}),
        has_training_tools=True,
        wrong_collective=("engine/trainer.py", "and number < count", "and number <= count"),
    ),
    App(
        name="tensorflow_vnet",
        framework="tf2onnx",
        kind=Volumes(),
        recipe={
            "input_shape": [16, 16, 16],
            "downscale_blocks": [1, 1],
            "upscale_blocks": [1],
            "base_width": 8,
            "train_split": 0.75,
            "shuffle_split": False,
            "optimizer": "adamw",
            "lr": 0.01,
            "bn_decay": 0.8,
            "augment": True,
        },
        demo_score=0.8,
        weights_suffix=".data-00000-of-00001",
        read_weights=read_tensorflow_weights,
        export_suffixes=frozenset(
            {".json", ".npz", ".pb", ".index", ".data-00000-of-00001", ".onnx"}
        ),
        wrong_collective=("distributed/process_group.py", "(weight / self.size)", "weight"),
    ),
    App(
        name="mindspore_slb",
        framework="mindspore",
        kind=Images(),
        recipe={
            "model": "resnet8",
            "image_size": 16,
            "batch_size": 8,
            "replicas": 2,
            "warmup_epochs": 1,
            "t_schedule": "step",
            "t_end_time": 0.75,
        },
        demo_score=0.9,
        weights_suffix=".ckpt",
        read_weights=read_mindspore_weights,
        export_suffixes=frozenset({".json", ".npz", ".slb", ".mindir", ".onnx"}),
        wrong_collective=(
            "distributed/process_group.py",
            "gradients_mean=True",
            "gradients_mean=False",
        ),
        turns_sigint_into_sigterm=True,
        notices_a_lost_machine=False,
    ),
    App(
        name="tensorflow_epl_resnet",
        framework="keras",
        kind=Images(),
        recipe={
            "model": "resnet8",
            "image_size": 16,
            "batch_size": 8,
            "replicas": 2,
            "optimizer": "sgd",
            "zero": True,
            "gc": True,
            "split": True,
        },
        demo_score=0.9,
        weights_suffix=".data-00000-of-*",
        read_weights=read_tensorflow_weights,
        export_suffixes=frozenset(
            {".json", ".npz", ".pb", ".index", ".data-00000-of-00001", ".onnx"}
        ),
        has_training_tools=True,
        wrong_collective=("parallel/gradients.py", "1 / self._group.worker_num", "1"),
    ),
]
