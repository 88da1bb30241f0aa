"""Every setting of the app. Names and defaults are the reference's, where it has them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from common import datasets
from common.settings import setting
from common.verdict import Expected


class Architecture(NamedTuple):
    units: tuple[int, ...]  # of each stage
    width: int  # of the first stage; each later one doubles it
    is_bottleneck: bool
    has_large_stem: bool = True


ARCHITECTURES = {
    "50": Architecture((3, 4, 6, 3), 64, True),
    "26": Architecture((2, 2, 2, 2), 64, True),
    "18": Architecture((2, 2, 2, 2), 64, False),
    "8": Architecture((1, 1, 1), 16, False, has_large_stem=False),
}

# What a checkpoint or an export stores so that it can be used alone.
NETWORK, PREPROCESSING = ("depth",), ("image_size",)

# Each of these keys of EPL's is a setting, with an underscore for its dot.
EPL_KEYS = (
    "gradient_checkpoint.type",
    "zero.level",
    "amp.level",
    "amp.loss_scale",
    "amp.debug_log",
    "pipeline.num_micro_batch",
    "communication.fp16",
    "communication.fp16_scale",
    "communication.max_splits",
    "communication.gradients_reduce_method",
)


# fmt: off
@dataclass(frozen=True)
class Config:
    name: str = setting("default", "the run's name (a recipe gives its own)", "training")
    out: Path | None = setting(None, "where results go; for training, runs/<recipe>", "output")

    checkpoint: Path | None = setting(
        None, "a run folder, one checkpoint or an export; for training, a warm start", "weights",
        trains=True)
    classes: Path | None = setting(None, "a file with one class name on each line", "weights")

    data: Path | None = setting(
        None, "train/ and val/ with a folder per class, or class folders alone", "data")
    dataset: str | None = setting(
        None, "generated or downloaded when --data is absent", "data",
        choices=(datasets.SAMPLE, "imagenette"))
    val_labels: Path | None = setting(None, "the classes of a flat val/ folder", "data")
    val_fraction: float | None = setting(
        None, "the share held out where there is no val/ (training: 0.2)", "data",
        trains=True, low=0.001, high=0.9)
    seed: int = setting(
        0, "seeds the weights, the order, the augmentation and the hold-out", "data",
        trains=True, low=0, high=2**31 - 1)

    batch_size: int = setting(32, "images per replica", "input", trains=True, low=1)
    skip_bad_files: bool = setting(False, "leave out and count unreadable images", "input")

    depth: str = setting("50", "the ResNet's", "network", trains=True, choices=tuple(ARCHITECTURES))
    image_size: int = setting(224, "the input's side", "network", trains=True, low=8, high=4096)
    class_num: int | None = setting(
        None, "the network's outputs (default: the data's classes; with no data, 10000)", "size",
        trains=True, aliases=("num_of_class",), low=2)

    epochs: int = setting(90, "passes over the data", "training", trains=True, low=1)
    replicas: int | None = setting(
        None, "devices that the recipe is for; fewer workers use more micro-batches "
        "(default: the number of workers)", "training", trains=True, low=1)
    lr_schedule: str = setting(
        "constant", "the rate after the warm-up", "training",
        trains=True, choices=("constant", "cosine"))
    warmup_epochs: float = setting(0.0, "of a rise from zero", "training", trains=True, low=0)
    rand_crop_scale: tuple[float, float] = setting(
        (0.08, 1.0), "a training crop's share of the area", "training",
        trains=True, low=1e-4, high=1)
    bn_decay: float = setting(0.9, "of BN's statistics", "training", trains=True, low=0, high=1)
    save_interval: int = setting(
        0, "keep every Nth checkpoint (0: none) besides the last two and the best", "training",
        low=0)

    optimizer: str = setting(
        "adam", "sgd has momentum 0.9", "optimiser", trains=True, choices=("adam", "sgd"))
    learning_rate: float = setting(
        0.01, "the peak, whatever the batch size", "optimiser", trains=True, aliases=("lr",), low=0)
    weight_decay: float = setting(
        0.0, "each step shrinks kernels by this times the rate", "optimiser", trains=True, low=0)

    split: bool = setting(False, "give each worker a slice of the classifier", "split")
    gc: bool = setting(False, "recompute: --gradient-checkpoint-type auto", "switches")
    zero: bool = setting(False, "share out the optimiser's state: --zero-level v1", "switches")
    amp: bool = setting(
        False, "float16: --amp-level o1 --amp-loss-scale 10000 --amp-debug-log", "switches")
    gradient_checkpoint_type: str | None = setting(
        None, "collection recomputes only the stem and the first stage", "switches",
        choices=("auto", "collection"))
    zero_level: str | None = setting(
        None, "v1 keeps a gradient at its owner alone", "switches", choices=("v0", "v1"))
    amp_level: str | None = setting(
        None, "float16 compute on float32 weights", "switches", trains=True, choices=("o1",))
    amp_loss_scale: str = setting("dynamic", "a number, or dynamic", "switches", trains=True)
    amp_debug_log: bool = setting(False, "print each layer's types", "switches")
    pipeline_num_micro_batch: int = setting(
        1, "parts in which a replica's batch is computed", "switches", trains=True, low=1)
    communication_fp16: bool = setting(False, "send gradients as float16", "switches", trains=True)
    communication_fp16_scale: float = setting(
        128.0, "times this", "switches", trains=True, low=1e-9)
    communication_max_splits: int = setting(5, "groups in which they travel", "switches", low=1)
    communication_gradients_reduce_method: str = setting(
        "mean", "over the workers", "switches", trains=True, choices=("mean", "sum"))

    device: str = setting("auto", "where to run", "device", choices=("auto", "cpu", "cuda", "npu"))
    nproc: int = setting(1, "workers on this machine", "processes", aliases=("num_workers",), low=1)
    nnodes: int | None = setting(None, "machines (default: from srun, or 1)", "processes", low=1)
    node_rank: int | None = setting(None, "this machine's number, from 0", "processes", low=0)
    master: str | None = setting(None, "HOST:PORT of machine 0", "processes")
    rank_timeout: float = setting(
        600.0, "seconds without progress after which the workers are ended", "processes", low=1)

    steps: int = setting(20, "steps on the mock data", "mock", low=1)
    compare: bool = setting(False, "what each switch costs and saves", "speed")
    rows: tuple[str, ...] = setting(
        (), "the rows of --compare besides off (default: all)", "speed",
        choices=("bare", "zero", "gc", "amp", "split", "all"))
    benchmark_steps: int = setting(6, "timed steps", "speed", low=1)
    benchmark_warmup_steps: int = setting(1, "steps before them", "speed", low=0)

    recipe: str | None = setting(None, "the name of a recipe, or a YAML file", "recipe")
    expected: Expected | None = None
    given: frozenset[str] = frozenset()  # the settings that the recipe or flags named
    command: tuple[str, ...] = ()
    # fmt: on

    @property
    def num_of_class(self) -> int | None:
        return self.class_num

    def epl_keys(self) -> dict[str, Any]:
        return {key: getattr(self, key.replace(".", "_")) for key in EPL_KEYS}
