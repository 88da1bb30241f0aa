"""Every setting of the app. Names and defaults are the reference's, where it has them."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from common import datasets
from common.settings import setting
from common.verdict import Expected
from paddle_resnet.architectures import ARCHITECTURES
from paddle_resnet.sparsity import ALGORITHMS

# What a checkpoint or an export stores so that it can be used alone.
NETWORK = ("model_arch_name", "image_shape", "data_layout")
PREPROCESSING = ("resize_short", "crop_size", "normalize_scale", "normalize_mean", "normalize_std")
Some = TypeVar("Some", bound="Config")


# fmt: off
@dataclass(frozen=True)
class Config:
    name: str = setting("default", "the run's name (a recipe gives its own)", "training")
    out: Path | None = setting(
        None, "where results go; for training, runs/<recipe>", "output",
        aliases=("checkpoint_dir", "output_dir"))
    report_file: Path | None = setting(None, "moves log.json", "log")
    inference_dir: Path | None = setting(None, "moves export/", "export")
    print_interval: int = setting(10, "steps between log lines", "log", low=1)
    show_config: bool = setting(True, "print the settings when output is piped", "log")

    checkpoint: Path | None = setting(
        None, "a run folder or one checkpoint; for training, a warm start", "weights",
        trains=True, aliases=("from_pretrained_params",))
    pretrained: str | None = setting(
        None, "a hub name such as timm/resnet50.a1_in1k, or a safetensors file", "weights",
        trains=True)
    classes: Path | None = setting(None, "a file with one class name on each line", "weights")
    model_prefix: str = setting("resnet_50_paddle", "the name of checkpoint files", "weights")

    data: Path | None = setting(
        None, "train/ and val/ with a folder per class, or class folders alone", "data",
        aliases=("image_root",))
    dataset: str | None = setting(
        None, "generated or downloaded when --data is absent", "data",
        choices=(datasets.SAMPLE, "imagenette"))
    val_labels: Path | None = setting(None, "the classes of a flat val/ folder", "data")
    val_fraction: float | None = setting(
        None, "the share held out where there is no val/ (training: 0.2)", "data",
        trains=True, low=0.001, high=0.9)
    seed: int = setting(
        42, "seeds the weights, the order, the augmentation and the hold-out", "data",
        trains=True, aliases=("dali_random_seed",), low=0, high=2**31 - 1)

    batch_size: int = setting(256, "images per replica", "input", trains=True, low=1)
    loader: str = setting(
        "auto", "auto is DALI on a GPU and plain on a CPU", "input",
        choices=("auto", "plain", "dali"))
    dali_num_threads: int = setting(
        4, "decoding threads per process, in either loader; fewer on a CPU", "input",
        aliases=("workers",), low=1)
    skip_bad_files: bool = setting(False, "leave out and count unreadable images", "input")

    model_arch_name: str = setting(
        "ResNet50", "the network", "network", trains=True, choices=tuple(ARCHITECTURES))
    image_shape: tuple[int, int, int] = setting(
        (4, 224, 224), "C,H,W; a fourth channel is zeros", "network", trains=True, low=1)
    data_layout: str = setting("NCHW", "the order of axes", "network", choices=("NCHW", "NHWC"))
    crop_size: int = setting(224, "the input's side", "network", trains=True, low=8, high=4096)
    resize_short: int = setting(
        256, "the shorter side before the centre crop; follows --crop-size", "network",
        trains=True, low=8)
    normalize_scale: float = setting(1 / 255, "times each pixel", "network", trains=True, low=1e-9)
    normalize_mean: tuple[float, float, float] = setting(
        (0.485, 0.456, 0.406), "then subtracted", "network", trains=True)
    normalize_std: tuple[float, float, float] = setting(
        (0.229, 0.224, 0.225), "then divided by", "network", trains=True, low=1e-9)

    run_scope: str = setting(
        "train_eval", "what a run does", "training",
        choices=("train_eval", "train_only", "eval_only"))
    epochs: int = setting(90, "passes over the data", "training", trains=True, low=1)
    replicas: int | None = setting(
        None, "devices that the recipe is for; fewer processes accumulate gradients "
        "(default: the number of processes)", "training", trains=True, low=1)
    num_of_class: int | None = setting(
        None, "the network's outputs (default: the data's classes)", "training",
        trains=True, low=2)
    freeze_backbone: bool = setting(False, "train the classifier alone", "training", trains=True)
    optimizer: str = setting("Momentum", "the optimiser", "training", choices=("Momentum",))
    lr_scheduler: str = setting("Cosine", "the schedule", "training", choices=("Cosine",))
    lr: float = setting(
        0.256, "the peak is this times the replicas, whatever the batch size", "training",
        trains=True, low=0)
    warmup_epochs: int = setting(5, "at most --epochs", "training", trains=True, low=0)
    warmup_start_lr: float = setting(0.0, "the first step's rate", "training", trains=True, low=0)
    momentum: float = setting(0.875, "of SGD", "training", trains=True, low=0, high=1)
    weight_decay: float = setting(2**-15, "L2 decay", "training", trains=True, low=0)
    bn_weight_decay: bool = setting(False, "decay BN's scale and shift", "training", trains=True)
    label_smoothing: float = setting(0.1, "in training", "training", trains=True, low=0, high=1)
    rand_crop_scale: tuple[float, float] = setting(
        (0.08, 1.0), "a training crop's share of the area", "training",
        trains=True, low=1e-4, high=1)
    rand_crop_ratio: tuple[float, float] = setting(
        (0.75, 4 / 3), "its width over its height", "training", trains=True, low=1e-2, high=1e2)
    eval_interval: int = setting(1, "epochs between evaluations", "training", low=1)
    save_interval: int = setting(
        1, "keep every Nth checkpoint (0: none) besides the last two and the best", "training",
        low=0)
    from_checkpoint: Path | None = setting(
        None, "start from another run's weights and momentum", "training", trains=True)
    last_epoch_of_checkpoint: str | None = setting(
        None, "its epoch, or auto; training goes on with the next", "training", trains=True)
    benchmark: bool = setting(False, "only time train_only or eval_only on the data", "training")

    asp: bool = setting(False, "train with two of each four weights zero", "training", trains=True)
    prune_model: bool = setting(False, "first prune the dense weights", "training", trains=True)
    mask_algo: str = setting(
        "mask_1d", "how pruning chooses", "training", trains=True, choices=tuple(ALGORITHMS))
    qat: bool = setting(False, "train with INT8's rounding; export INT8", "training", trains=True)
    weight_bits: int = setting(
        8, "with --qat; 7 is faster on x86 CPUs without VNNI", "training",
        trains=True, low=7, high=8)

    amp: bool = setting(False, "mixed precision, on a GPU", "precision", trains=True)
    scale_loss: float = setting(1.0, "the (first) loss scale", "precision", trains=True, low=1e-9)
    use_dynamic_loss_scaling: bool = setting(False, "adapt the scale", "precision", trains=True)
    use_pure_fp16: bool = setting(
        False, "float16 weights with float32 masters", "precision", trains=True)
    dali_output_fp16: bool = setting(False, "load images as float16", "precision")
    fuse_resunit: bool = setting(False, "unused: Paddle 3 has no such pass", "precision")

    device: str = setting("auto", "where to run", "device", choices=("auto", "cpu", "cuda", "npu"))
    nproc: int = setting(1, "processes on this machine", "processes", low=1)
    nnodes: int | None = setting(None, "machines (default: from srun, or 1)", "processes", low=1)
    node_rank: int | None = setting(None, "this machine's number, from 0", "processes", low=0)
    master: str | None = setting(None, "HOST:PORT of machine 0", "processes")
    rank_timeout: float = setting(
        600.0, "seconds without progress after which the ranks are ended", "processes", low=1)
    enable_cpu_affinity: bool = setting(True, "pin a rank to the cores near its GPU", "processes")

    eager: bool = setting(False, "train without compiling to a static program", "speed")
    benchmark_steps: int = setting(100, "timed steps", "speed", low=1)
    benchmark_warmup_steps: int = setting(100, "steps before them", "speed", low=0)

    recipe: str | None = setting(None, "the name of a recipe, or a YAML file", "recipe")
    expected: Expected | None = None
    given: frozenset[str] = frozenset()  # the settings that the recipe or flags named
    command: tuple[str, ...] = ()
    # fmt: on

    @property
    def channels(self) -> int:
        return self.image_shape[0]

    def batch_shape(self, batch: int) -> tuple[int, ...]:
        channels, height, width = self.image_shape
        is_last = self.data_layout == "NHWC"
        return (batch, height, width, channels) if is_last else (batch, channels, height, width)
