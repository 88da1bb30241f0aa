"""Every setting of the app. Names and defaults are the reference's, from its CIFAR-10 file.

"The reference" is the SLB example in MindSpore's models, which this app reproduces.

The *search* is the training that chooses a level for each low-bit weight.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from common.cli.options import name_data
from common.images import sets
from common.images.options import reuse
from common.images.transform import Transform, to_pixel_scale
from common.run.verdict import Expected
from common.settings import setting


class Architecture(NamedTuple):
    """A ResNet's shape."""

    widths: tuple[int, ...]  # the channels of each stage, inside its blocks
    depths: tuple[int, ...]  # the blocks of each stage
    has_large_stem: bool = False  # ImageNet's 7 x 7 convolution and max pooling
    has_bottlenecks: bool = False


_IMAGENET_WIDTHS = (64, 128, 256, 512)
_CIFAR_WIDTHS = (16, 32, 64)
ARCHITECTURES = {
    "resnet18": Architecture(_IMAGENET_WIDTHS, (2, 2, 2, 2), has_large_stem=True),
    "resnet34": Architecture(_IMAGENET_WIDTHS, (3, 4, 6, 3), has_large_stem=True),
    "resnet50": Architecture(
        _IMAGENET_WIDTHS, (3, 4, 6, 3), has_large_stem=True, has_bottlenecks=True
    ),
    "resnet20": Architecture(_CIFAR_WIDTHS, (3, 3, 3)),
    "resnet8": Architecture(_CIFAR_WIDTHS, (1, 1, 1)),
}


class QuantType(NamedTuple):
    """How a network's convolutions are quantised."""

    bits: int  # of a weight
    has_a8: bool  # whether the input and the output are rounded to 8 bits


FLOAT = "float"
FLOAT_BITS = 32
QUANT_TYPES = {
    "W1": QuantType(1, has_a8=False),
    "W2": QuantType(2, has_a8=False),
    "W4": QuantType(4, has_a8=False),
    "W1A8": QuantType(1, has_a8=True),
    "W2A8": QuantType(2, has_a8=True),
    "W4A8": QuantType(4, has_a8=True),
    FLOAT: QuantType(FLOAT_BITS, has_a8=False),
}


class Normalisation(NamedTuple):
    """Each colour channel's mean and standard deviation, for pixels from 0 to 1."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float]


NORMALISATIONS = {  # by the value of --transforms
    "cifar10": Normalisation(mean=(0.4914, 0.4822, 0.4465), std=(0.2023, 0.1994, 0.2010)),
    "imagenet": Normalisation(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
}
CIFAR_SIDE = 32  # pixels

NO_BOOST = "O0"  # the --boost-mode that leaves MindSpore Boost off
FLOAT_FOLDER = "float"  # in a run's folder, for the fine-tuning that its search starts from

# What a checkpoint or an export stores so that it can be used alone.
NETWORK = ("model", "quant_type")
PREPROCESSING = ("transforms", "eval_image_size", "crop_fraction", "whole_picture")


# fmt: off
@dataclass(frozen=True)
class Config:
    """The settings. Each field is a flag and a recipe's key, apart from the last four.

    `reuse` takes a setting that all apps share, and `setting` defines one by its default, its help
    and its group.
    """

    name: str = reuse("name")
    out: Path | None = reuse("out", aliases=("output_path",))

    checkpoint: Path | None = reuse(
        "checkpoint", help="a run folder, a checkpoint, an export or a packed file; training takes "
        "its weights as a warm start")
    classes: Path | None = reuse("classes")
    checkpoint_file_path: Path | None = setting(
        None, "the reference's name for --checkpoint", "reading", metavar="PATH",
        aliases=("ckpt_path",), once=True)

    data: Path | None = reuse(
        "data", help="folder with CIFAR-10's binary files; with train/ and val/, each with a "
        "folder per class; or with class folders alone", aliases=("data_path",))
    dataset: str | None = reuse(
        "dataset",
        help="data set to generate or download when --data is not given; imagenet2012 needs --data",
        choices=(*sets.NAMES, "cifar10", "cifar10-subset", "imagenet2012"))
    val_labels: Path | None = reuse("val_labels")
    val_fraction: float | None = reuse("val_fraction")
    seed: int = reuse("seed", default=1)
    class_num: int | None = setting(
        None, "number of outputs of the network (default: the data's classes)", "data", trains=True,
        aliases=("num_of_class",), low=2)

    batch_size: int = reuse("batch_size")
    skip_bad_files: bool = reuse("skip_bad_files")
    workers: int | None = setting(
        None, "number of threads that make batches in each process (default: its share of the "
        "cores, up to 12)", "input", low=1)

    model: str = reuse(
        "model", default="resnet18", choices=tuple(ARCHITECTURES), aliases=("net_name",))
    comp_algo: str = setting(
        "SLB", "compression algorithm, which is always SLB", "network", choices=("SLB",))
    quant_type: str = setting(
        "W1", "bits of each weight; A8 also quantises activations to 8 bits", "network",
        trains=True, choices=tuple(QUANT_TYPES))
    transforms: str = setting(
        "auto", "input transforms: cifar10 shifts a 32 px image, imagenet crops a large one, and "
        "auto goes by the data", "network", trains=True, choices=("auto", "cifar10", "imagenet"))
    image_size: int = reuse(
        "image_size", help="side of the network's input in training, in pixels",
        aliases=("train_image_size",))
    eval_image_size: int = setting(
        224, "side of the network's input in evaluation; follows --image-size", "network",
        trains=True, low=8, high=4096)

    epochs: int = reuse("epochs", default=100, aliases=("epoch_size",))
    replicas: int | None = reuse("replicas")
    conv_init: str = setting(
        "XavierUniform", "initialiser of the float convolution weights", "training", trains=True,
        choices=("XavierUniform", "TruncatedNormal"))
    score_init: str = setting(
        "normal", "initialiser of the scores: normal as published, or that of --conv-init",
        "training", trains=True, choices=("normal", "conv_init"))
    dense_init: str = setting(
        "RandomNormal", "initialiser of the classifier's weights", "training", trains=True,
        choices=("RandomNormal", "TruncatedNormal"))
    optimizer: str = setting(
        "Momentum", "optimiser; Momentum is SGD with momentum", "training", trains=True,
        choices=("Momentum", "AdamW"))
    momentum: float = reuse("momentum")
    weight_decay: float = setting(
        1e-4, "strength of the L2 weight decay", "training", trains=True, low=0)
    decay_bn: bool = setting(
        True,
        "also apply weight decay to batch normalisation and biases, as the published runs did",
        "training", trains=True)
    loss_scale: float = setting(
        1024.0, "fixed factor that the loss is scaled by", "training", trains=True, low=1)
    schedule: str = setting(
        "poly", "learning rate schedule after the warm-up", "training", trains=True,
        choices=("poly", "linear", "cosine", "steps"), aliases=("lr_decay_mode",),
        synonyms={"step": "steps"})
    lr_init: float = setting(
        0.01, "learning rate of the first warm-up step", "training", trains=True, low=0)
    lr: float = setting(
        0.1, "peak learning rate, at the end of the warm-up", "training", trains=True, low=0,
        aliases=("lr_max",))
    lr_end: float = setting(
        1e-5, "final learning rate of the linear schedule", "training", trains=True, low=0)
    warmup_epochs: float = setting(
        5.0, "number of epochs of linear learning rate warm-up; may be a fraction", "training",
        trains=True, low=0)
    use_label_smooth: bool = setting(
        True, "use label smoothing in the training loss", "training", trains=True)
    label_smooth_factor: float = setting(
        0.1, "share of the target that label smoothing gives to the wrong classes", "training",
        metavar="FRACTION", trains=True, low=0, high=1)
    crop_scale: tuple[float, float] = reuse("crop_scale", aliases=("rand_crop_scale",))
    boost_mode: str = setting(
        "O0", "level of MindSpore Boost: O1 adds gradient freezing, and O2 also AdaSum", "training",
        trains=True, choices=("O0", "O1", "O2"))
    data_sink: bool | None = setting(
        None, "queue batches on the device (default: on a GPU or an NPU)", "training")

    t_schedule: str = setting(
        "epoch",
        "temperature schedule: a rise by --t-factor each epoch, or by steps to --t-end-val",
        "search", trains=True, choices=("epoch", "step"))
    t_start_val: float = setting(
        1.0, "initial softmax temperature of the search", "search", trains=True, low=1e-6)
    t_start_time: float = setting(
        0.2, "share of the run after which the temperature starts to rise", "search",
        metavar="FRACTION", trains=True, low=0, high=1)
    t_end_time: float = setting(
        0.6, "share of the run after which the search ends and the weights are fixed", "search",
        metavar="FRACTION", trains=True, low=0, high=1)
    t_factor: float = setting(
        1.2, "factor by which the temperature rises each epoch", "search", trains=True, low=1)
    t_end_val: float = setting(
        1470.0, "final temperature of the step schedule", "search", trains=True, low=1e-6,
        high=1e30)
    act_quant_delay: int = setting(
        900, "number of steps before A8 starts to quantise activations", "search", trains=True,
        low=0)
    enable_bn_calibration: bool = setting(
        False,
        "recompute batch normalisation's statistics with the quantised weights after each epoch",
        "search", trains=True)

    pre_trained: Path | None = setting(
        None, "continue from another run's checkpoint, at its epoch", "saving", metavar="PATH",
        trains=True, names_weights=True, once=True)
    has_trained_epoch: int = setting(
        0, "number of epochs that --pre-trained has had, if its file does not record it", "saving",
        trains=True, low=0)
    has_trained_step: int = setting(
        0, "accepted and unused, since the step follows from the epoch", "saving", low=0)
    filter_weight: bool = setting(
        False, "start with a new classifier instead of the loaded one", "saving", trains=True)
    checkpoint_path: str = setting(
        "checkpoint", "name of the checkpoints' folder inside --out", "saving", metavar="NAME")
    save_checkpoint: bool = setting(
        True, "keep periodic checkpoints besides the last two and the best", "saving",
        kept_on_resume=True)
    save_checkpoint_epochs: int = setting(
        5, "number of epochs between periodic checkpoints", "saving", low=1, kept_on_resume=True)
    keep_checkpoint_max: int = setting(
        10, "number of periodic checkpoints to keep", "saving", low=1, kept_on_resume=True)

    file_name: Path | None = setting(
        None, "also copy the export in --file-format to this file", "export", metavar="FILE")
    file_format: str = setting(
        "MINDIR", "format of the copy that --file-name makes", "export",
        choices=("MINDIR", "ONNX", "SLB"))
    height: int | None = setting(
        None, "input height of the MindIR and ONNX files (default: --eval-image-size)", "export",
        low=8, high=4096)
    width: int | None = setting(
        None, "input width of the MindIR and ONNX files (default: --eval-image-size)", "export",
        low=8, high=4096)

    device: str = reuse(
        "device", aliases=("device_target",), synonyms={"GPU": "cuda", "Ascend": "npu"})
    mode_name: str = setting(
        "GRAPH", "MindSpore's execution mode: compiled graphs, or eager", "device",
        choices=("GRAPH", "PYNATIVE"))
    nproc: int = reuse("nproc")
    run_distribute: bool = setting(
        False, "start --device-num processes, as the reference does", "processes")
    device_num: int = setting(
        1, "number of processes that --run-distribute starts", "processes", low=1)
    nnodes: int | None = reuse("nnodes")
    node_rank: int | None = reuse("node_rank")
    master: str | None = reuse("master")
    rank_timeout: float = reuse("rank_timeout")

    compare: bool = setting(False, "time each number of bits against a float network", "speed")
    benchmark_steps: int = reuse("benchmark_steps", default=12)
    benchmark_warmup_steps: int = reuse("benchmark_warmup_steps", default=2)

    recipe: str | None = reuse("recipe", aliases=("config_path",))

    train_labels: Path | None = reuse("train_labels")
    eval_split: str = reuse("eval_split")
    alpha: str | None = reuse("alpha")
    pixel_range: tuple[float, float] | None = reuse("pixel_range")
    recalibrate_bn: bool | None = reuse("recalibrate_bn")
    recalibrate_short: bool = reuse("recalibrate_short")
    multi_label: bool | None = reuse("multi_label")
    split_column: str | None = reuse("split_column")
    uncertain_labels: str | None = reuse("uncertain_labels")
    group_similar: bool = reuse("group_similar")
    label_column: str | None = reuse("label_column")
    group_by: str | None = reuse("group_by")
    score_seen: bool = reuse("score_seen")
    whole_picture: bool = reuse("whole_picture")
    flip: bool = reuse("flip")
    check_augmentation: bool | None = reuse("check_augmentation")
    keep_probe: bool = reuse("keep_probe")
    int8: bool = reuse("int8")
    pretrained: str | None = reuse(
        "pretrained", help="float weights to start from: a hub name, auto for timm's weights of "
        "--model, a safetensors file, or the export of any classifier app's float run")
    budget: float | None = reuse(
        "budget", help="plan a training under --pretrained from the size of the data, and scale "
        "its length by this; 0 takes no gradient steps")
    teacher: Path | None = setting(
        None, "export of any classifier app whose answers the network learns besides the labels "
        "(default: that of --pretrained, if it is no ResNet)", "transfer", metavar="EXPORT",
        trains=True)
    float_epochs: int | None = setting(
        None, "number of float epochs before a search under --pretrained, the linear probe "
        "included (default: from the size of the data)", "transfer", trains=True, low=1)
    frozen_stages: int = reuse(
        "frozen_stages", help="number of a float ResNet's first stages, with the stem, that are "
        "not trained")
    freeze_bn: bool = reuse(
        "freeze_bn", help="keep batch normalisation's statistics while a float network trains")
    distill: bool = setting(
        False, "search with the float network of --pretrained as a teacher", "search", trains=True)
    search: str = setting(
        "scores", "what is learned for each weight: a score for each level, as published, or one "
        "latent number, which is far cheaper", "form", trains=True, choices=("scores", "latent"))
    search_lr: float = setting(
        0.03, "peak learning rate of the scores or latent numbers under AdamW", "search",
        trains=True, low=0)
    crop_fraction: float = reuse("crop_fraction")
    eval_interval: int = reuse("eval_interval")
    save_minutes: float = reuse("save_minutes")
    seeds: int | None = reuse("seeds")
    profile: bool = reuse("profile")

    expected: Expected | None = None  # the result that the recipe should reach
    origins: Mapping[str, str] = field(default_factory=dict)  # of each value that is no default
    command: tuple[str, ...] = ()  # the words that started this process
    unused: tuple[str, ...] = ()  # keys that were accepted and have no effect
    # fmt: on

    @property
    def data_name(self) -> str:
        return name_data(self.dataset, self.data)

    @property
    def test_transform(self) -> Transform:
        """How an image is resized, cropped and normalised for scoring and prediction."""
        size = self.eval_image_size
        mean = to_pixel_scale(NORMALISATIONS[self.transforms].mean)
        std = to_pixel_scale(NORMALISATIONS[self.transforms].std)
        if self.transforms == "cifar10":
            # The arguments are the input's side, the way to crop, and the side to resize to first.
            return Transform(size, "fit", CIFAR_SIDE, mean, std)
        centre_crop = Transform(size, "centre_box", size / self.crop_fraction, mean, std)
        return centre_crop.to_whole_image() if self.whole_picture else centre_crop

    @property
    def is_float(self) -> bool:
        """Whether the network is an ordinary one, with no quantisation and no search."""
        return self.quant_type == FLOAT

    @property
    def bits(self) -> int:
        """The number of bits of a convolution's weight."""
        return QUANT_TYPES[self.quant_type].bits

    @property
    def has_a8(self) -> bool:
        """Whether the activations are rounded to 8 bits."""
        return QUANT_TYPES[self.quant_type].has_a8

    @property
    def has_frozen_statistics(self) -> bool:
        """Whether training leaves all of batch normalisation's statistics as they are."""
        return self.freeze_bn and self.is_float

    # `common` reads the next three of every classifier's config. Here they are no settings.

    @property
    def fit_classifier(self) -> bool:
        """Whether the first epoch is a linear probe."""
        return bool(self.pretrained) and self.is_float

    @property
    def class_balanced(self) -> bool:
        """Whether training draws all classes equally often, which this app never does."""
        return False

    @property
    def num_of_class(self) -> int | None:
        """--class-num, under the name by which `common` reads it."""
        return self.class_num


def choose_search_defaults(config: Config) -> dict[str, Any]:
    """Return the defaults, by setting, that replace the reference's for this search and optimiser.

    The reference's temperatures and learning rates are for searching by scores with SGD. They do
    not suit --search latent or AdamW.
    """
    defaults: dict[str, Any] = {}
    if config.search == "latent":
        defaults = {
            "t_schedule": "step",
            # Between more than two levels, a lower temperature makes a weight jump at each level.
            "t_start_val": 4 if config.bits == 1 else 8,
            "t_end_val": 64,
            "t_start_time": 0,
            "t_end_time": 0.8,
            "optimizer": "AdamW",
        }
    if config.search == "latent" or config.optimizer == "AdamW":
        defaults["lr_init"] = 0
        defaults["lr"] = 1e-3 if config.pretrained else 1e-2
    return defaults
