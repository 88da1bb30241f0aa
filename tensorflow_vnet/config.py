"""Every setting of the app. Names and defaults are the reference's, where it has them.

The *reference* is NVIDIA's V-Net for TensorFlow, whose scripts and flags this app also offers. It
fits each whole scan to one input shape, the *grid*. The *plan* is the settings of a training on
patches, such as the spacing and the patch size, which are derived from the data.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common.cli.options import name_data, reuse
from common.data import datasets
from common.errors import UsageError, raise_problems
from common.run.verdict import Expected
from common.settings import STORED, setting

# What a checkpoint or an export stores so that it can be used alone.
NETWORK = ("downscale_blocks", "upscale_blocks", "convolution_size", "base_width")
PREPROCESSING = ("input_shape", "fit", "ct_window", "mirror", "correct_ct", "case_rules")
# What it stores as well with --fit patch, which has a network of its own.
LIGHT_NETWORK = ("widths", "strides", "kernels")
_PLANNED_PREPROCESSING = (
    "flat",
    "image_side",
    "spacing",
    "normalization",
    "ct_statistics",
    "largest_component",
)
PATCH_PREPROCESSING = (*_PLANNED_PREPROCESSING, "twins")
# What a plan chooses, where no flag does.
PLAN = (
    *_PLANNED_PREPROCESSING,
    "ct_window",
    "input_shape",
    *LIGHT_NETWORK,
    "flip_axes",
    "mirror",
    "twins",
    "smoothness",
    "use_amp",
    "batch_size",
    "epochs",
    "epoch_steps",
)
HIPPOCAMPUS = datasets.Archive(
    "https://msd-for-monai.s3-us-west-2.amazonaws.com/Task04_Hippocampus.tar",
    "9d24dba78a72977dbd1d2e110310f31b",
    "Task04_Hippocampus",
)
INDEX = "dataset.json"
PROBABILITIES = ".probabilities"  # ends the name of the folder with a scan's probability maps
ORGANS = "segmentations"  # TotalSegmentator's folder of a case's masks
THICK = 3  # slices are thick if they lie this many times as far apart as the voxels within them
FLAT_AXIS = 2  # along which a flat plan has its slices
# The settings that say where a run's cases are, and which of them it held out.
PLACES = (
    *("data", "dataset", "images", "masks", "skip_bad_files", "mask_geometry", "group_by"),
    *("assume_aligned", "mask_name", "missing_masks"),
)
SPLIT = ("train_split", "shuffle_split", "split_seed", "fold")


def _declare_fixed(choice: str) -> Any:
    """Declare a setting that has a single choice, so that the reference's flag is accepted."""
    return setting(choice, "has one choice, as in the reference", "fixed", choices=(choice,))


# fmt: off
@dataclass(frozen=True)
class Config:
    name: str = reuse("name")
    out: Path | None = reuse("out", aliases=("model_dir",))
    report_file: Path | None = reuse("report_file", aliases=("log_dir",))
    log_every: int = setting(10, "number of steps between log lines", "log", low=1)

    checkpoint: Path | None = reuse(
        "checkpoint", aliases=("checkpoint_dir", "savedmodel_dir"), overflows_to="ensemble")

    data: Path | None = reuse(
        "data", help="folder of a Decathlon or nnU-Net task, of DICOM series with contours, or "
        "with a folder for each case", aliases=("data_dir",))
    dataset: str | None = reuse("dataset", choices=(datasets.SAMPLE, "hippocampus"))
    images: Path | None = setting(
        None, "folder of scans, for data without a dataset.json", "pairs")
    masks: Path | None = setting(
        None, "folder of those scans' masks, under the same names", "pairs")
    mask_name: str | None = setting(
        None, "words of the mask's file name, where --data has a folder for each case (default: a "
        "name that ends in seg, mask, label or the like)", "pairs", metavar="WORDS")
    labels: str | None = setting(
        None, "names of the masks' values, as in liver,tumour or 1=liver,4=tumour (default: the "
        "values found)", "pairs", metavar="NAMES")
    names_file: Path | None = setting(
        None, "YAML file that lists the names, patterns and mask values of each label; doctor "
        "writes one where a structure has several spellings", "pairs", metavar="FILE")
    modality: str | None = setting(
        None, "name of each channel, as in CT,PET or FLAIR,T1c, which also chooses among a study's "
        "series or a case's files; NAME=WORDS chooses by words of their description (default: the "
        "network's, or what the data says)", "channels", metavar="NAMES")
    assume_aligned: bool = setting(
        False, "trust the coordinates of a scan's channels, even if their frames of reference "
        "differ or they look out of register", "channels")
    train_split: float = setting(
        0.9, "share of the cases to train on; the rest are for validation (main.py: 1)", "split",
        metavar="FRACTION", trains=True, low=0.001, high=1)
    shuffle_split: bool = setting(
        True, "shuffle the cases before splitting; the reference and main.py split in file order",
        "split", trains=True)
    split_seed: int = setting(
        0, "random seed of the shuffle before splitting", "split", trains=True, low=0,
        high=2**31 - 1)
    fold: int | str | None = setting(
        None, "validate on this fold, from 0, of the task's splits_final.json or of nnU-Net's "
        "five, instead of using --train-split; all trains each fold in turn and pools them",
        "split", metavar="N|all", trains=True, low=0, high=99, words=("all",))

    batch_size: int = reuse(
        "batch_size", help="number of volumes in each process's batch", default=2)
    regions: bool | None = setting(
        None, "give each label its own sigmoid, so that labels may overlap (default: if they do)",
        "data", trains=True)
    skip_bad_files: bool = reuse("skip_bad_files")

    input_shape: tuple[int, ...] = setting(
        (32, 32, 32),
        "size of the network's grid, or of a patch, in voxels: left to right, back to front, down "
        "to up", "grid", trains=True, low=1, high=2048)
    fit: str = setting(
        "resize", "how a volume is fitted to the grid: resized, padded at its own resolution, or "
        "cut into patches as a plan says", "grid", trains=True, choices=("resize", "pad", "patch"))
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

    epochs: int = reuse("epochs", default=1, aliases=("train_epochs",))
    replicas: int | None = reuse(
        "replicas",
        help="number of processes that a recipe is for; another count is a departure from it",
        group="only in recipes")
    seed: int = reuse(
        "seed", help="random seed of the initial weights, the sample order and the augmentation",
        group="training")
    base_lr: float = setting(
        1e-4, "peak learning rate, whatever the number of processes", "training", trains=True,
        aliases=("lr",), low=0)
    lr_factor: float | None = setting(
        None, "factor on --base-lr (default: 1, or 2 to 4 in a flat plan; for a warm start on a "
        "cosine schedule, that times one minus its parent's Dice, but at least 0.1)", "training",
        trains=True, low=0)
    allow_worse: bool = setting(
        False, "export a warm start even if it is clearly worse than its parent", "training")
    schedule: str = setting(
        "constant", "learning rate schedule after the warm-up", "training", trains=True,
        choices=("constant", "cosine"))
    lr_warmup_steps: int = setting(
        0, "number of steps of linear learning rate warm-up", "training", trains=True, low=0)
    bn_decay: float = setting(
        0.99, "decay of batch normalisation's running statistics", "training", metavar="FRACTION",
        trains=True, low=0, high=1)
    eval_interval: int = reuse("eval_interval")
    save_minutes: float = reuse("save_minutes")
    save_interval: int = reuse("save_interval")

    loss: str = setting(
        "dice", "training loss; dice_ce is half the Dice loss plus cross-entropy, and "
        "batch_dice_ce is the whole batch's foreground Dice loss plus cross-entropy", "step",
        trains=True, choices=("dice", "dice_ce", "batch_dice_ce"))
    optimizer: str = setting(
        "rmsprop", "optimiser; rmsprop is centred RMSProp", "step", trains=True,
        choices=("rmsprop", "adamw", "muon"))
    momentum: float = reuse("momentum", help="momentum of RMSProp", default=0.0, group="step")
    weight_decay: float = setting(
        0.0, "strength of AdamW's or Muon's weight decay, on the kernels", "step", trains=True,
        low=0)
    gradient_clipping: str = setting(
        "global_norm",
        "clip gradients to a global norm of 1; the reference, and main.py by default, do not",
        "step", trains=True, choices=("global_norm", "none"))
    augment: bool = setting(
        False, "flip the training volumes at random; patches also vary in rotation, scale and "
        "intensity", "step", trains=True)
    flip_axes: tuple[str, ...] = setting(
        ("x", "y"), "axes that --augment flips; x is left to right", "step", trains=True,
        choices=("x", "y", "z", "none"))

    use_amp: bool = setting(
        False, "use mixed precision: float16 with a dynamic loss scale; a plan turns it on for a "
        "GPU", "speed", trains=True, aliases=("amp",))
    use_xla: bool = setting(
        False, "compile the forward and backward pass with XLA", "speed", aliases=("xla",))
    warmup_steps: int = setting(
        200, "number of a benchmark's timed steps, and of those before them; fewer on a CPU",
        "benchmark", low=1)

    device: str = reuse("device")
    engine: str = setting(
        "auto", "library that sums gradients; strategy is MultiWorkerMirroredStrategy, and auto is "
        "that, or Horovod under horovodrun or mpirun", "engine",
        choices=("auto", "strategy", "horovod"))
    nproc: int = reuse("nproc")
    nnodes: int | None = reuse("nnodes")
    node_rank: int | None = reuse("node_rank")
    master: str | None = reuse("master")
    rank_timeout: float = reuse("rank_timeout")

    exec_mode: str | None = setting(
        None, "what main.py is to do", "main.py",
        choices=("train", "predict", "evaluate", "train_and_predict", "train_and_evaluate"))
    benchmark: bool = setting(False, "only time training or prediction on the data", "main.py")
    data_normalization: str = _declare_fixed("zscore")
    resize_interpolator: str = _declare_fixed("linear")
    activation: str = _declare_fixed("relu")
    normalization_layer: str = _declare_fixed("batchnorm")
    pooling: str = _declare_fixed("conv_pool")
    upsampling: str = _declare_fixed("transposed_conv")

    to: str = setting(
        "both", "format to export; TensorRT reads onnx", "export",
        choices=("both", "savedmodel", "onnx", "tftrt"))
    precision: str = setting(
        "FP32", "precision of the export; FP16 and INT8 needed TF-TRT, and are refused",
        "export.py", choices=("FP32", "FP16", "INT8"))
    compress: bool = setting(False, "also write the export as one .tar.gz file", "export")

    recipe: str | None = reuse("recipe")

    recalibrate_bn: bool | None = reuse("recalibrate_bn")
    recalibrate_short: bool = reuse("recalibrate_short")
    group_by: str | None = reuse("group_by")
    score_seen: bool = reuse("score_seen")
    correct_ct: bool = setting(
        True, "subtract 1024 from a CT whose values show that it was added", "grid", trains=True,
        kept_on_resume=True)
    allow_misfits: bool = setting(
        False, "segment scans whose spacing or intensities are far from the training's, which are "
        "otherwise refused", "misfits")
    case_rules: str = setting(
        "full", "how cases are read: literal trusts every header, lets the later of two structures "
        "win, and follows no split of the task's unless --fold is given", STORED, trains=True,
        kept_on_resume=True, choices=("full", "literal"))
    dicom_rules: str = setting(
        "full", "how DICOM is read: basic takes the XOR of a slice's contours, fills in no slice, "
        "and takes files with equal UIDs for copies", STORED, trains=True, kept_on_resume=True,
        choices=("full", "basic"))
    structure_rules: str = setting(
        "full", "how named structures are chosen: basic takes each spelling for a structure of its "
        "own, and leaves out a series with two versions of its contours", STORED, trains=True,
        kept_on_resume=True, choices=("full", "basic"))
    mask_geometry: str = setting(
        "own", "where a mask lies: where its own header says, or voxel for voxel on its scan",
        "data", choices=("own", "scan"))
    missing_masks: str = setting(
        "skip", "what a scan without a mask is: left out, or all background", "data",
        choices=("skip", "background"))
    ensemble: tuple[Path, ...] = setting(
        (), "more networks to average with --checkpoint's; repeating --checkpoint does the same",
        "ensemble")
    predictions: Path | None = setting(
        None, "folder of masks from any program, to score instead of a network", "predictions")
    dicom_seg: bool = setting(
        False, "also write the mask of a DICOM series as a DICOM SEG that refers to it", "masks")
    dicom_rtstruct: bool = setting(
        False, "also write the mask of a DICOM series as contours for a planning system", "masks")
    time_series: bool = setting(
        False, "take a fourth axis, or a flat network's stack, for time where the file does not "
        "say so", "masks")
    probabilities: bool = setting(
        False, "also write each label's probabilities on the scan's grid", "masks")
    surface_tolerance: float = setting(
        2.0, "distance within which two surfaces agree for the surface Dice, in mm or an image's "
        "pixels", "scores", metavar="MM", low=0)
    bfloat16: bool | None = setting(
        None, "compute in bfloat16 (default: with --fit patch, on a CPU that has it)", "speed")

    # These are for --fit patch.
    budget: float = setting(
        1.0, "factor on the planned number of steps", "schedule", trains=True, low=1e-4, high=1000)
    epoch_steps: int | None = setting(
        None, "number of steps in an epoch of patches", "schedule", trains=True, low=1)
    flat: bool = setting(
        False, "train a 2-D network, which sees one slice at a time; a plan turns it on for images",
        "plan", trains=True)
    image_side: int = setting(
        0, "resize every image to the area of a square of this side, instead of by --spacing; 0 "
        "does not", "plan", metavar="PIXELS", trains=True, low=0, high=16384)
    spacing: tuple[float, ...] = setting(
        (), "size of the voxels that scans are resampled to, in mm or an image's pixels: x, y, z",
        "plan", metavar="MM", trains=True, low=1e-6)
    normalization: tuple[str, ...] = setting(
        (), "normalisation of each channel: by --ct-window and --ct-statistics, the same followed "
        "by asinh, or a z-score over the scan or over its voxels that are not 0", "plan",
        trains=True, choices=("ct", "ct_asinh", "zscore", "nonzero"))
    ct_statistics: tuple[float, float] = setting(
        (0.0, 1.0), "mean and deviation that CT is standardised with", "plan",
        metavar="MEAN,DEVIATION", trains=True)
    largest_component: bool = setting(
        False, "keep only the largest connected part of a mask's whole foreground; given as false, "
        "no label loses its smaller parts either", "plan", trains=True)
    twins: tuple[int, ...] = setting(
        (), "pairs of label values that swap in a mirror image, such as two kidneys'", "plan",
        metavar="VALUE", trains=True, low=1)
    smoothness: float = setting(
        0.0, "weight of a loss on borders that follow no edge of the scan; it fills in scribbles",
        "plan", trains=True, low=0)
    widths: tuple[int, ...] = setting(
        (), "number of channels at each level", "plan", trains=True, low=1, high=4096)
    strides: tuple[str, ...] = setting(
        (), "stride along x, y and z from each level to the next, as in 221 222", "plan",
        metavar="XYZ", trains=True)
    kernels: tuple[str, ...] = setting(
        (), "kernel size along x, y and z at each level, as in 331 333 333", "plan", metavar="XYZ",
        trains=True)
    seeds: int | None = reuse("seeds")
    profile: bool = reuse("profile")
    expected: Expected | None = None
    origins: Mapping[str, str] = field(default_factory=dict)
    command: tuple[str, ...] = ()
    # fmt: on

    @property
    def data_name(self) -> str:
        return name_data(self.dataset, self.data or self.images or self.masks)

    @property
    def channel_entries(self) -> list[str]:
        """The entries of --modality, each NAME or NAME=WORDS."""
        return self.modality.split(",") if self.modality else []

    @property
    def channel_names(self) -> list[str]:
        """The names that --modality gives, or [] without it, which leaves them to the caller."""
        return [entry.partition("=")[0] for entry in self.channel_entries]

    @property
    def uses_patches(self) -> bool:
        return self.fit == "patch"

    @property
    def stored_network(self) -> tuple[str, ...]:
        """The names of the settings that build the network, which a checkpoint stores."""
        return LIGHT_NETWORK if self.uses_patches else NETWORK

    @property
    def stored_preprocessing(self) -> tuple[str, ...]:
        """The names of the settings that prepare a scan, which a manifest stores."""
        if self.uses_patches:
            return PREPROCESSING + PATCH_PREPROCESSING
        return PREPROCESSING

    @property
    def slice_axis(self) -> int | None:
        """The axis along which the plan's slices are flat or thick, if any."""
        if self.flat:
            return FLAT_AXIS
        if not self.spacing:
            return None
        second_longest = sorted(self.spacing)[1]  # there are three axes
        if max(self.spacing) <= THICK * second_longest:
            return None
        return self.spacing.index(max(self.spacing))

    @property
    def spans_slices(self) -> bool:
        """Whether any stride, any kernel or a given patch reaches over several slices along z."""
        sizes = [int(digits[FLAT_AXIS]) for digits in (*self.strides, *self.kernels)]
        if "input_shape" in self.origins:
            sizes.append(self.input_shape[FLAT_AXIS])
        return any(size > 1 for size in sizes)

    @property
    def flipped_axes(self) -> list[int]:
        return [axis for axis, name in enumerate("xyz") if name in self.flip_axes]

    @property
    def stride(self) -> int:
        """The factor by which the reference's network shrinks each side of its input."""
        return 1 << len(self.downscale_blocks)

    @property
    def multiples(self) -> list[int]:
        """For each axis, the network's total stride, which must divide the input's side."""
        if not self.uses_patches:
            return [self.stride] * 3
        return [math.prod(int(stride[axis]) for stride in self.strides) for axis in range(3)]

    def check_network(self) -> None:
        """Raise UsageError unless the network's levels suit each other and the input shape."""
        shape = " ".join(map(str, self.input_shape))
        if len(self.input_shape) != 3:
            raise UsageError(f"--input-shape takes three sides, not {shape}.")
        problems = []
        nearest = " ".join(map(str, self._round_input_shape()))
        if shape != nearest:
            if self.uses_patches:
                reduced = f"divided by --strides {' '.join(self.strides)}"
            else:
                reduced = f"halved {len(self.downscale_blocks)} times"
            problems.append(
                f"--input-shape {shape} cannot be {reduced}. The nearest that can is {nearest}"
            )
        if self.flat and self.spans_slices:
            problems.append("--flat needs a 1 along z in --input-shape, --strides and --kernels")
        if self.image_side and not self.flat:
            problems.append("--image-side is for a flat plan")
        raise_problems(problems + self._find_level_problems())

    def _round_input_shape(self) -> list[int]:
        """Return the nearest shape that the network's strides divide."""
        pairs = zip(self.input_shape, self.multiples, strict=True)
        return [max(1, int(side / multiple + 0.5)) * multiple for side, multiple in pairs]

    def _find_level_problems(self) -> list[str]:
        """Return a message for each setting that has the wrong number of levels."""
        if self.uses_patches:
            levels = len(self.strides) + 1
            counts = {"--widths": len(self.widths), "--kernels": len(self.kernels)}
            return [
                f"{flag} needs {levels} values, one for each level, not {count}"
                for flag, count in counts.items()
                if count != levels
            ]
        needed = len(self.downscale_blocks) - 1
        if len(self.upscale_blocks) == needed:
            return []
        return [
            f"--upscale-blocks needs {needed} values, one fewer than --downscale-blocks, "
            f"not {len(self.upscale_blocks)}"
        ]
