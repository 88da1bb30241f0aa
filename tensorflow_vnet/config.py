"""Every setting of the app. Names and defaults are the reference's, where it has them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import datasets
from common.commands import refuse
from common.settings import setting
from common.verdict import Expected

# What a checkpoint or an export stores so that it can be used alone.
NETWORK = ("downscale_blocks", "upscale_blocks", "convolution_size", "base_width")
PREPROCESSING = ("input_shape", "fit", "ct_window", "mirror")
# The settings that say where a run's cases are, and which of them it held out.
PLACES = ("data", "dataset", "images", "masks", "skip_bad_files")
SPLIT = ("train_split", "shuffle_split", "split_seed", "fold")


def _only(choice: str) -> Any:
    return setting(choice, "has one choice, as in the reference", "fixed", choices=(choice,))


# fmt: off
@dataclass(frozen=True)
class Config:
    name: str = setting("default", "the run's name (a recipe gives its own)", "training")
    out: Path | None = setting(
        None, "where results go; for training, runs/<recipe>", "output", aliases=("model_dir",))
    report_file: Path | None = setting(None, "moves log.json", "log", aliases=("log_dir",))
    log_every: int = setting(10, "steps between log lines", "log", low=1)

    checkpoint: Path | None = setting(
        None, "a run folder, one checkpoint or an export; for training, a warm start", "weights",
        trains=True, aliases=("checkpoint_dir", "savedmodel_dir"))

    data: Path | None = setting(
        None, "a folder with a Decathlon dataset.json", "data", aliases=("data_dir",))
    dataset: str | None = setting(
        None, "generated or downloaded when --data is absent", "data",
        choices=(datasets.SAMPLE, "hippocampus"))
    images: Path | None = setting(None, "with no dataset.json: a folder of NIfTI scans", "pairs")
    masks: Path | None = setting(None, "their masks, under the same names", "pairs")
    labels: str | None = setting(
        None, "names for the masks' values, as in liver,tumour or 1=liver,4=tumour "
        "(default: the values found)", "pairs")
    modality: str | None = setting(None, "of each channel, as in CT or CT,PET (MRI)", "pairs")
    train_split: float = setting(
        0.9, "the share of the cases that trains (main.py: 1)", "split",
        trains=True, low=0.001, high=1)
    shuffle_split: bool = setting(
        True, "false splits in file order, as the reference and main.py do", "split", trains=True)
    split_seed: int = setting(0, "of that shuffle", "split", trains=True, low=0, high=2**31 - 1)
    fold: int | None = setting(
        None, "instead, hold out one of nnU-Net's five folds", "split", trains=True, low=0, high=4)

    batch_size: int = setting(2, "volumes per process", "input", trains=True, low=1)
    skip_bad_files: bool = setting(False, "leave out and count unusable cases", "input")

    input_shape: tuple[int, ...] = setting(
        (32, 32, 32), "the network's grid: left-right, back-front, down-up", "grid",
        trains=True, low=1, high=2048)
    fit: str = setting(
        "resize", "resize each volume to the grid, or pad it at its own resolution", "grid",
        trains=True, choices=("resize", "pad"))
    ct_window: tuple[float, float] = setting(
        (-1000.0, 1000.0), "CT is clipped to this before the z-score", "grid", trains=True)
    mirror: bool = setting(
        False, "a mask averages a prediction with that of its left-right mirror image", "grid",
        trains=True)

    downscale_blocks: tuple[int, ...] = setting(
        (3, 3, 3), "convolutions per level on the way down", "network", trains=True, low=1)
    upscale_blocks: tuple[int, ...] = setting(
        (3, 3), "on the way up, for one level fewer", "network", trains=True, low=1)
    convolution_size: int = setting(3, "the kernels' side", "network", trains=True, low=1, high=15)
    base_width: int = setting(16, "channels at full size", "network", trains=True, low=1)

    epochs: int = setting(
        1, "passes over the data", "training", trains=True, aliases=("train_epochs",), low=1)
    replicas: int | None = setting(
        None, "processes that a recipe is for; another count is a departure", "only in recipes",
        trains=True, low=1)
    seed: int = setting(
        0, "seeds the weights, the order and the flips", "training",
        trains=True, low=0, high=2**31 - 1)
    base_lr: float = setting(
        1e-4, "the peak rate, at any process count", "training",
        trains=True, aliases=("lr",), low=0)
    schedule: str = setting(
        "constant", "of the rate", "training", trains=True, choices=("constant", "cosine"))
    lr_warmup_steps: int = setting(0, "of a linear rise", "training", trains=True, low=0)
    bn_decay: float = setting(0.99, "of BN's statistics", "training", trains=True, low=0, high=1)
    eval_interval: int = setting(1, "epochs between evaluations", "training", low=1)
    save_interval: int = setting(
        0, "keep every Nth checkpoint (0: none) besides the last two and the best", "training",
        low=0)

    loss: str = setting(
        "dice", "dice_ce is half the Dice loss plus cross-entropy", "step",
        trains=True, choices=("dice", "dice_ce"))
    optimizer: str = setting(
        "rmsprop", "centred RMSProp, or AdamW", "step", trains=True, choices=("rmsprop", "adamw"))
    momentum: float = setting(0.0, "of RMSProp", "step", trains=True, low=0, high=1)
    weight_decay: float = setting(0.0, "of AdamW, on the kernels", "step", trains=True, low=0)
    gradient_clipping: str = setting(
        "global_norm", "to a norm of 1; the reference, and main.py by default, do not clip", "step",
        trains=True, choices=("global_norm", "none"))
    augment: bool = setting(False, "flip at random", "step", trains=True)
    flip_axes: tuple[str, ...] = setting(
        ("x", "y"), "x is left-right", "step", trains=True, choices=("x", "y", "z"))

    use_amp: bool = setting(
        False, "float16, with a dynamic loss scale", "speed", trains=True, aliases=("amp",))
    use_xla: bool = setting(False, "compile with XLA", "speed", aliases=("xla",))
    warmup_steps: int = setting(
        200, "a benchmark's timed steps, and those before them; fewer on a CPU", "benchmark", low=1)

    device: str = setting("auto", "where to run", "device", choices=("auto", "cpu", "cuda", "npu"))
    engine: str = setting(
        "auto", "strategy is MultiWorkerMirroredStrategy; auto is that, or Horovod under "
        "horovodrun or mpirun", "engine", choices=("auto", "strategy", "horovod"))
    nproc: int = setting(1, "processes on this machine", "processes", low=1)
    nnodes: int | None = setting(None, "machines (default: from srun, or 1)", "processes", low=1)
    node_rank: int | None = setting(None, "this machine's number, from 0", "processes", low=0)
    master: str | None = setting(None, "HOST:PORT of machine 0", "processes")
    rank_timeout: float = setting(
        600.0, "seconds without progress after which the ranks are ended", "processes", low=1)

    exec_mode: str | None = setting(
        None, "what main.py does", "main.py",
        choices=("train", "predict", "evaluate", "train_and_predict", "train_and_evaluate"))
    benchmark: bool = setting(False, "only time train or predict on the data", "main.py")
    data_normalization: str = _only("zscore")
    resize_interpolator: str = _only("linear")
    activation: str = _only("relu")
    normalization_layer: str = _only("batchnorm")
    pooling: str = _only("conv_pool")
    upsampling: str = _only("transposed_conv")

    to: str = setting(
        "both", "the format; for TensorRT, take onnx", "export",
        choices=("both", "savedmodel", "onnx", "tftrt"))
    precision: str = setting(
        "FP32", "the others were TF-TRT's", "export.py", choices=("FP32", "FP16", "INT8"))
    compress: bool = setting(False, "also write the export as one .tar.gz file", "export")

    recipe: str | None = setting(None, "the name of a recipe, or a YAML file", "recipe")
    expected: Expected | None = None
    given: frozenset[str] = frozenset()  # the settings that the recipe or flags named
    command: tuple[str, ...] = ()
    # fmt: on

    @property
    def stride(self) -> int:
        """Each side of the grid is a multiple of this."""
        return 1 << len(self.downscale_blocks)

    def check_network(self) -> None:
        down, up, stride = len(self.downscale_blocks), len(self.upscale_blocks), self.stride
        fitting = [max(1, int(side / stride + 0.5)) * stride for side in self.input_shape]
        shape, nearest = (" ".join(map(str, sides)) for sides in (self.input_shape, fitting))
        refuse(
            {
                f"--input-shape takes three sides, not {shape}": len(fitting) != 3,
                f"--input-shape {shape} cannot be halved {down} times. The nearest that can is "
                f"{nearest}": shape != nearest,
                f"--upscale-blocks needs {down - 1} values, one fewer than --downscale-blocks, "
                f"not {up}": up != down - 1,
            }
        )
