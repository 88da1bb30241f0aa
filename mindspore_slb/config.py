"""Every setting of the app. Names and defaults are the reference's, from its CIFAR-10 file."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from common import datasets
from common.settings import setting
from common.verdict import Expected
from mindspore_slb.quant_types import QUANT_TYPES


class Architecture(NamedTuple):
    widths: tuple[int, ...]
    blocks_per_width: int
    has_large_stem: bool


ARCHITECTURES = {
    "resnet18": Architecture((64, 128, 256, 512), 2, True),
    "resnet20": Architecture((16, 32, 64), 3, False),
    "resnet8": Architecture((16, 32, 64), 1, False),
}

# What a checkpoint or an export stores so that it can be used alone.
NETWORK = ("net_name", "quant_type")
PREPROCESSING = ("transforms", "eval_image_size")


# fmt: off
@dataclass(frozen=True)
class Config:
    name: str = setting("default", "the run's name (a recipe gives its own)", "training")
    out: Path | None = setting(
        None, "where results go; for training, runs/<recipe>", "output", aliases=("output_path",))

    checkpoint: Path | None = setting(
        None, "a run folder, a checkpoint, an export or a packed file; for training, a warm start",
        "weights", trains=True)
    classes: Path | None = setting(None, "a file with one class name on each line", "weights")
    checkpoint_file_path: Path | None = setting(
        None, "the reference's name for --checkpoint", "reading", aliases=("ckpt_path",))

    data: Path | None = setting(
        None, "CIFAR-10's binary files, train/ and val/ with a folder per class, or class folders "
        "alone", "data", aliases=("data_path",))
    dataset: str | None = setting(
        None, "generated or downloaded when --data is absent (imagenet2012 is not)", "data",
        choices=(datasets.SAMPLE, "cifar10", "imagenette", "imagenet2012"))
    val_labels: Path | None = setting(None, "the classes of a flat val/ folder", "data")
    val_fraction: float | None = setting(
        None, "the share held out where there is no val/ (training: 0.2)", "data",
        trains=True, low=0.001, high=0.9)
    seed: int = setting(
        1, "seeds the weights, the order, the augmentation and the hold-out", "data",
        trains=True, low=0, high=2**31 - 1)
    class_num: int | None = setting(
        None, "the network's outputs (default: the data's classes)", "data",
        trains=True, aliases=("num_of_class",), low=2)

    batch_size: int = setting(32, "images per replica", "input", trains=True, low=1)
    skip_bad_files: bool = setting(False, "leave out and count unreadable images", "input")

    net_name: str = setting(
        "resnet18", "the network", "network", trains=True, choices=tuple(ARCHITECTURES))
    comp_algo: str = setting("SLB", "the algorithm", "network", choices=("SLB",))
    quant_type: str = setting(
        "W1", "bits of a weight; A8 also rounds activations", "network",
        trains=True, choices=tuple(QUANT_TYPES))
    transforms: str = setting(
        "auto", "cifar10 shifts a 32 px image and imagenet crops a photo; auto goes by the data",
        "network", trains=True, choices=("auto", "cifar10", "imagenet"))
    train_image_size: int = setting(
        224, "the input's side in training", "network", trains=True, low=8, high=4096)
    eval_image_size: int = setting(
        224, "and otherwise; follows --train-image-size", "network", trains=True, low=8, high=4096)

    epochs: int = setting(
        100, "passes over the data", "training", trains=True, aliases=("epoch_size",), low=1)
    replicas: int | None = setting(
        None, "devices that the recipe is for; another --nproc is a departure", "training",
        trains=True, low=1)
    conv_init: str = setting(
        "XavierUniform", "the first float weights", "training",
        trains=True, choices=("XavierUniform", "TruncatedNormal"))
    score_init: str = setting(
        "normal", "the first scores: normal as published, or drawn by --conv-init", "training",
        trains=True, choices=("normal", "conv_init"))
    dense_init: str = setting(
        "RandomNormal", "the classifier's first weights", "training",
        trains=True, choices=("RandomNormal", "TruncatedNormal"))
    optimizer: str = setting("Momentum", "the optimiser", "training", choices=("Momentum",))
    momentum: float = setting(0.9, "of SGD", "training", trains=True, low=0, high=1)
    weight_decay: float = setting(1e-4, "L2 decay", "training", trains=True, low=0)
    decay_bn: bool = setting(
        True, "also decay BN and biases, as the published runs did", "training", trains=True)
    loss_scale: float = setting(1024.0, "fixed", "training", trains=True, low=1)
    lr_decay_mode: str = setting(
        "poly", "the rate after the warm-up", "training",
        trains=True, choices=("poly", "linear", "cosine", "steps"))
    lr_init: float = setting(0.01, "the first step's rate", "training", trains=True, low=0)
    lr_max: float = setting(0.1, "the rate after the warm-up", "training", trains=True, low=0)
    lr_end: float = setting(1e-5, "where linear ends", "training", trains=True, low=0)
    warmup_epochs: float = setting(5.0, "may be a fraction", "training", trains=True, low=0)
    use_label_smooth: bool = setting(True, "smooth the labels", "training", trains=True)
    label_smooth_factor: float = setting(
        0.1, "the share that the wrong classes get", "training", trains=True, low=0, high=1)
    rand_crop_scale: tuple[float, float] = setting(
        (0.08, 1.0), "a training crop's share of a photo's area", "training",
        trains=True, low=1e-4, high=1)
    boost_mode: str = setting(
        "O0", "O1 adds gradient freezing, O2 also AdaSum", "training",
        trains=True, choices=("O0", "O1", "O2"))
    data_sink: bool | None = setting(
        None, "queue batches on the device (default: on a GPU or an NPU)", "training")

    t_schedule: str = setting(
        "epoch", "the temperature rises each epoch by --t-factor, or each step to --t-end-val",
        "search", trains=True, choices=("epoch", "step"))
    t_start_val: float = setting(1.0, "the first temperature", "search", trains=True, low=1e-6)
    t_start_time: float = setting(
        0.2, "the share of the run after which it rises", "search", trains=True, low=0, high=1)
    t_end_time: float = setting(
        0.6, "the share after which the weights are fixed", "search", trains=True, low=0, high=1)
    t_factor: float = setting(1.2, "its rise per epoch", "search", trains=True, low=1)
    t_end_val: float = setting(1470.0, "its last value", "search", trains=True, low=1e-6, high=1e30)
    act_quant_delay: int = setting(900, "steps before A8 starts", "search", trains=True, low=0)
    enable_bn_calibration: bool = setting(
        False, "measure BN's statistics with the hard weights after each epoch", "search",
        trains=True)

    pre_trained: Path | None = setting(
        None, "go on from another run's checkpoint, at its epoch", "saving", trains=True)
    has_trained_epoch: int = setting(
        0, "the epochs that it has done, if it does not say", "saving", trains=True, low=0)
    has_trained_step: int = setting(0, "its steps; unused, as they follow", "saving", low=0)
    filter_weight: bool = setting(False, "leave its classifier out", "saving", trains=True)
    checkpoint_path: str = setting("checkpoint", "the checkpoints' folder in --out", "saving")
    save_checkpoint: bool = setting(True, "keep more than the last two and the best", "saving")
    save_checkpoint_epochs: int = setting(5, "namely every Nth", "saving", low=1)
    keep_checkpoint_max: int = setting(10, "and of those the last N", "saving", low=1)

    file_name: Path | None = setting(None, "also copy one format to this name", "export")
    file_format: str = setting("MINDIR", "that format", "export", choices=("MINDIR", "ONNX", "SLB"))
    height: int | None = setting(None, "of MindIR's and ONNX's input", "export", low=8, high=4096)
    width: int | None = setting(None, "(default: --eval-image-size)", "export", low=8, high=4096)

    device: str = setting(
        "auto", "where to run", "device", aliases=("device_target",),
        choices=("auto", "cpu", "cuda", "npu", "GPU", "Ascend"))
    mode_name: str = setting("GRAPH", "MindSpore's mode", "device", choices=("GRAPH", "PYNATIVE"))
    nproc: int = setting(1, "processes on this machine", "processes", low=1)
    run_distribute: bool = setting(False, "start --device-num processes", "processes")
    device_num: int = setting(1, "their number", "processes", low=1)
    nnodes: int | None = setting(None, "machines (default: from srun, or 1)", "processes", low=1)
    node_rank: int | None = setting(None, "this machine's number, from 0", "processes", low=0)
    master: str | None = setting(None, "HOST:PORT of machine 0", "processes")
    rank_timeout: float = setting(
        600.0, "seconds without progress after which the ranks are ended", "processes", low=1)

    compare: bool = setting(False, "time each number of bits against float", "speed")
    benchmark_steps: int = setting(12, "timed steps", "speed", low=1)
    benchmark_warmup_steps: int = setting(2, "steps before them", "speed", low=0)

    recipe: str | None = setting(
        None, "the name of a recipe, or a YAML file", "recipe", aliases=("config_path",))
    expected: Expected | None = None
    given: frozenset[str] = frozenset()  # the settings that the recipe or flags named
    unused: tuple[str, ...] = ()  # keys that were accepted and have no effect
    command: tuple[str, ...] = ()
    # fmt: on

    @property
    def num_of_class(self) -> int | None:
        return self.class_num
