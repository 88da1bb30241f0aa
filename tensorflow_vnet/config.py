"""Every setting of the app. Names and defaults are the reference's, where it has them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.cli.options import shared
from common.data import datasets
from common.run.verdict import Expected
from common.settings import refuse, setting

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
    name: str = shared("name")
    out: Path | None = shared("out", aliases=("model_dir",))
    report_file: Path | None = shared("report_file", aliases=("log_dir",))
    log_every: int = setting(10, "number of steps between log lines", "log", low=1)

    checkpoint: Path | None = shared("checkpoint", aliases=("checkpoint_dir", "savedmodel_dir"))

    data: Path | None = shared(
        "data", help="folder of a Decathlon task, with its dataset.json", aliases=("data_dir",))
    dataset: str | None = shared("dataset", choices=(datasets.SAMPLE, "hippocampus"))
    images: Path | None = setting(
        None, "folder of NIfTI scans, for data without a dataset.json", "pairs")
    masks: Path | None = setting(
        None, "folder of those scans' masks, under the same file names", "pairs")
    labels: str | None = setting(
        None, "names of the masks' values, as in liver,tumour or 1=liver,4=tumour (default: the "
        "values found)", "pairs", metavar="NAMES")
    modality: str | None = setting(
        None, "modality of each channel, as in CT or CT,PET (default: MRI)", "pairs",
        metavar="NAMES")
    train_split: float = setting(
        0.9, "share of the cases to train on; the rest are for validation (main.py: 1)", "split",
        metavar="FRACTION", trains=True, low=0.001, high=1)
    shuffle_split: bool = setting(
        True, "shuffle the cases before splitting; the reference and main.py split in file order",
        "split", trains=True)
    split_seed: int = setting(
        0, "random seed of the shuffle before splitting", "split", trains=True, low=0,
        high=2**31 - 1)
    fold: int | None = setting(
        None, "validate on this one of nnU-Net's five folds, instead of using --train-split",
        "split", trains=True, low=0, high=4)

    batch_size: int = shared(
        "batch_size", help="number of volumes in each process's batch", default=2)
    skip_bad_files: bool = shared("skip_bad_files")

    input_shape: tuple[int, ...] = setting(
        (32, 32, 32),
        "size of the network's grid in voxels: left to right, back to front, down to up", "grid",
        trains=True, low=1, high=2048)
    fit: str = setting(
        "resize", "how a volume is fitted to the grid: resized, or padded at its own resolution",
        "grid", trains=True, choices=("resize", "pad"))
    ct_window: tuple[float, float] = setting(
        (-1000.0, 1000.0), "range in Hounsfield units that CT is clipped to before normalisation",
        "grid", metavar="LOW,HIGH", trains=True)
    mirror: bool = setting(
        False,
        "average each prediction with that of the left-right mirror image (test-time augmentation)",
        "grid", trains=True)

    downscale_blocks: tuple[int, ...] = setting(
        (3, 3, 3), "number of convolutions at each level of the encoder", "network", trains=True,
        low=1)
    upscale_blocks: tuple[int, ...] = setting(
        (3, 3), "number of convolutions at each level of the decoder, which has one level fewer",
        "network", trains=True, low=1)
    convolution_size: int = setting(
        3, "side of the convolution kernels, in voxels", "network", trains=True, low=1, high=15)
    base_width: int = setting(
        16, "number of channels at full resolution", "network", trains=True, low=1)

    epochs: int = shared("epochs", default=1, aliases=("train_epochs",))
    replicas: int | None = shared(
        "replicas",
        help="number of processes that a recipe is for; another count is a departure from it",
        group="only in recipes")
    seed: int = shared(
        "seed", help="random seed of the initial weights, the sample order and the augmentation",
        group="training")
    base_lr: float = setting(
        1e-4, "peak learning rate, whatever the number of processes", "training", trains=True,
        aliases=("lr",), low=0)
    schedule: str = setting(
        "constant", "learning rate schedule after the warm-up", "training", trains=True,
        choices=("constant", "cosine"))
    lr_warmup_steps: int = setting(
        0, "number of steps of linear learning rate warm-up", "training", trains=True, low=0)
    bn_decay: float = setting(
        0.99, "decay of batch normalisation's running statistics", "training", metavar="FRACTION",
        trains=True, low=0, high=1)
    eval_interval: int = shared("eval_interval")
    save_interval: int = shared("save_interval")

    loss: str = setting(
        "dice", "training loss; dice_ce is half the Dice loss plus cross-entropy", "step",
        trains=True, choices=("dice", "dice_ce"))
    optimizer: str = setting(
        "rmsprop", "optimiser; rmsprop is centred RMSProp", "step", trains=True,
        choices=("rmsprop", "adamw"))
    momentum: float = shared("momentum", help="momentum of RMSProp", default=0.0, group="step")
    weight_decay: float = setting(
        0.0, "strength of AdamW's weight decay, on the kernels", "step", trains=True, low=0)
    gradient_clipping: str = setting(
        "global_norm",
        "clip gradients to a global norm of 1; the reference, and main.py by default, do not",
        "step", trains=True, choices=("global_norm", "none"))
    augment: bool = setting(False, "flip the training volumes at random", "step", trains=True)
    flip_axes: tuple[str, ...] = setting(
        ("x", "y"), "axes that --augment flips; x is left to right", "step", trains=True,
        choices=("x", "y", "z"))

    use_amp: bool = setting(
        False, "use mixed precision: float16 with a dynamic loss scale", "speed", trains=True,
        aliases=("amp",))
    use_xla: bool = setting(
        False, "compile the forward and backward pass with XLA", "speed", aliases=("xla",))
    warmup_steps: int = setting(
        200, "number of a benchmark's timed steps, and of those before them; fewer on a CPU",
        "benchmark", low=1)

    device: str = shared("device")
    engine: str = setting(
        "auto", "library that sums gradients; strategy is MultiWorkerMirroredStrategy, and auto is "
        "that, or Horovod under horovodrun or mpirun", "engine",
        choices=("auto", "strategy", "horovod"))
    nproc: int = shared("nproc")
    nnodes: int | None = shared("nnodes")
    node_rank: int | None = shared("node_rank")
    master: str | None = shared("master")
    rank_timeout: float = shared("rank_timeout")

    exec_mode: str | None = setting(
        None, "what main.py is to do", "main.py",
        choices=("train", "predict", "evaluate", "train_and_predict", "train_and_evaluate"))
    benchmark: bool = setting(False, "only time training or prediction on the data", "main.py")
    data_normalization: str = _only("zscore")
    resize_interpolator: str = _only("linear")
    activation: str = _only("relu")
    normalization_layer: str = _only("batchnorm")
    pooling: str = _only("conv_pool")
    upsampling: str = _only("transposed_conv")

    to: str = setting(
        "both", "format to export; TensorRT reads onnx", "export",
        choices=("both", "savedmodel", "onnx", "tftrt"))
    precision: str = setting(
        "FP32", "precision of the export; FP16 and INT8 needed TF-TRT, and are refused",
        "export.py", choices=("FP32", "FP16", "INT8"))
    compress: bool = setting(False, "also write the export as one .tar.gz file", "export")

    recipe: str | None = shared("recipe")
    expected: Expected | None = None
    given: frozenset[str] = frozenset()  # the settings that the recipe or flags named
    command: tuple[str, ...] = ()

    # Fields that are newer than the first release come last, so that the others keep their places.
    recalibrate_bn: bool | None = shared("recalibrate_bn")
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
