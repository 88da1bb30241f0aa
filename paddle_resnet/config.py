"""Every setting of the app.

Names and defaults are those of NVIDIA's reference, where it has them.
`reuse` declares a setting whose help and limits are the same in all the image classifiers.
`setting` defines one by its default, its help and its group of flags; `trains` says that it affects
the trained weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from common.cli.options import name_data
from common.images.options import reuse
from common.images.transform import Transform, to_pixel_scale
from common.run.verdict import Expected
from common.settings import setting

MODELS = ("ResNet50", "ResNet18", "ResNet8")
MASK_ALGORITHMS = ("mask_1d", "mask_2d_greedy", "mask_2d_best")
# What a checkpoint or an export stores so that it can be used alone.
NETWORK = ("model", "image_shape", "data_layout")
PREPROCESSING = (
    "resize_short",
    "image_size",
    "whole_picture",
    "normalize_scale",
    "normalize_mean",
    "normalize_std",
)
ConfigT = TypeVar("ConfigT", bound="Config")


# fmt: off
@dataclass(frozen=True)
class Config:
    name: str = reuse("name")
    out: Path | None = reuse("out", aliases=("checkpoint_dir", "output_dir"))
    report_file: Path | None = reuse("report_file")
    inference_dir: Path | None = setting(
        None, "write the export here instead of to export/", "export", writes=True)
    print_interval: int = reuse("print_interval")
    show_config: bool = setting(
        True, "print every setting at the start when the output is piped", "log")

    checkpoint: Path | None = reuse("checkpoint", aliases=("from_pretrained_params",))
    pretrained: str | None = reuse("pretrained")
    classes: Path | None = reuse("classes")
    model_prefix: str = setting(
        "resnet_50_paddle", "file name of a checkpoint's weights, without the extension", "weights",
        metavar="NAME")

    data: Path | None = reuse("data", aliases=("image_root",))
    dataset: str | None = reuse("dataset")
    val_labels: Path | None = reuse("val_labels")
    val_fraction: float | None = reuse("val_fraction")
    seed: int = reuse("seed", default=42, aliases=("dali_random_seed",))

    batch_size: int = reuse("batch_size", default=256)
    loader: str = setting(
        "auto", "data loader; auto is DALI on a GPU and Pillow (plain) on a CPU", "input",
        choices=("auto", "plain", "dali"))
    dali_num_threads: int = setting(
        4, "number of decoding threads in each process, for either loader; fewer on a CPU", "input",
        aliases=("workers",), low=1)
    skip_bad_files: bool = reuse("skip_bad_files")

    model: str = reuse("model", default="ResNet50", choices=MODELS, aliases=("model_arch_name",))
    image_shape: tuple[int, int, int] = setting(
        (4, 224, 224), "shape of the network's input; a fourth channel is filled with zeros",
        "network", metavar="C,H,W", trains=True, low=1)
    data_layout: str = setting(
        "NCHW", "memory layout of the activations; NHWC is faster with --amp", "network",
        choices=("NCHW", "NHWC"))
    image_size: int = reuse("image_size", aliases=("crop_size",))
    resize_short: int = setting(
        256, "resize the shorter side to this before the centre crop; follows --image-size",
        "network", trains=True, low=8)
    normalize_scale: float = setting(
        1 / 255, "factor that each pixel value is multiplied by before normalisation", "network",
        trains=True, low=1e-9)
    normalize_mean: tuple[float, float, float] = setting(
        (0.485, 0.456, 0.406), "per-channel mean for input normalisation", "network",
        metavar="R,G,B", trains=True)
    normalize_std: tuple[float, float, float] = setting(
        (0.229, 0.224, 0.225), "per-channel standard deviation for input normalisation", "network",
        metavar="R,G,B", trains=True, low=1e-9)

    run_scope: str = setting(
        "train_eval", "whether to train, evaluate or do both", "training",
        choices=("train_eval", "train_only", "eval_only"))
    epochs: int = reuse("epochs")
    replicas: int | None = reuse("replicas")
    num_of_class: int | None = reuse("num_of_class")
    freeze_backbone: bool = setting(
        False, "train only the classifier, on a frozen backbone", "training", trains=True)
    optimizer: str = setting(
        "Momentum", "optimiser; Momentum is SGD with momentum, and AdamW takes --lr as it is",
        "training", trains=True, choices=("Momentum", "AdamW"))
    schedule: str = setting(
        "Cosine", "learning rate schedule after the warm-up", "training", choices=("Cosine",),
        aliases=("lr_scheduler",))
    lr: float = setting(
        0.256, "peak learning rate for each replica; it is multiplied by --replicas, not by the "
        "batch size", "training", trains=True, low=0)
    warmup_epochs: int = setting(
        5, "number of epochs of linear learning rate warm-up, at most --epochs", "training",
        trains=True, low=0)
    warmup_start_lr: float = setting(
        0.0, "learning rate of the first warm-up step", "training", trains=True, low=0)
    momentum: float = reuse("momentum", default=0.875)
    weight_decay: float = setting(
        2**-15, "strength of the weight decay: L2 in Momentum, decoupled in AdamW", "training",
        trains=True, low=0)
    bn_weight_decay: bool = setting(
        False, "also apply weight decay to batch normalisation's scale and shift", "training",
        trains=True)
    label_smoothing: float = reuse("label_smoothing", default=0.1, group="training")
    crop_scale: tuple[float, float] = reuse("crop_scale", aliases=("rand_crop_scale",))
    rand_crop_ratio: tuple[float, float] = setting(
        (0.75, 4 / 3), "range of a training crop's aspect ratio", "training", metavar="LOW,HIGH",
        trains=True, low=1e-2, high=1e2)
    eval_interval: int = reuse("eval_interval")
    save_minutes: float = reuse("save_minutes")
    save_interval: int = reuse("save_interval", default=1)
    from_checkpoint: Path | None = setting(
        None, "continue from another run's weights and momentum", "training", metavar="PATH",
        trains=True, names_weights=True, once=True)
    last_epoch_of_checkpoint: str | None = setting(
        None, "the epoch of --from-checkpoint, or auto; training continues with the next",
        "training", metavar="EPOCH", trains=True)
    benchmark: bool = setting(
        False, "only time the train_only or eval_only scope on the data", "training")

    asp: bool = setting(False, "train with 2:4 structured sparsity (ASP)", "training", trains=True)
    prune_model: bool = setting(
        False, "prune dense weights to 2:4 before training with --asp", "training", trains=True)
    mask_algo: str = setting(
        "mask_1d", "algorithm that chooses the weights to prune", "training", trains=True,
        choices=MASK_ALGORITHMS)
    qat: bool = setting(
        False, "use quantisation-aware training, and export an INT8 model", "training", trains=True)
    weight_bits: int = setting(
        8, "bits of each weight with --qat; 7 is faster on x86 CPUs without VNNI", "training",
        trains=True, low=7, high=8)

    amp: bool = setting(False, "use automatic mixed precision, on a GPU", "precision", trains=True)
    scale_loss: float = setting(
        1.0, "loss scale with --amp; with dynamic scaling, its initial value", "precision",
        trains=True, low=1e-9)
    use_dynamic_loss_scaling: bool = setting(
        False, "lower the loss scale after an overflow, and raise it over time", "precision",
        trains=True)
    use_pure_fp16: bool = setting(
        False, "keep the weights in float16, with float32 master copies", "precision", trains=True)
    dali_output_fp16: bool = setting(False, "have the loader return float16 images", "precision")

    device: str = reuse("device")
    nproc: int = reuse("nproc")
    nnodes: int | None = reuse("nnodes")
    node_rank: int | None = reuse("node_rank")
    master: str | None = reuse("master")
    rank_timeout: float = reuse("rank_timeout")
    enable_cpu_affinity: bool = setting(
        True, "pin each rank to the cores near its GPU", "processes")

    backend: str = setting(
        "auto", "how a training step runs; auto is fused with --amp in NHWC, and otherwise static",
        "speed", choices=("auto", "eager", "static", "fused", "cinn"))
    eager: bool = setting(False, "the same as --backend eager", "speed")
    fuse_resunit: bool = setting(
        False, "with the fused back end, also fuse the convolutions; for Turing to Ada GPUs",
        "speed")
    benchmark_steps: int = reuse("benchmark_steps")
    benchmark_warmup_steps: int = reuse("benchmark_warmup_steps")

    recipe: str | None = reuse("recipe")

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
    budget: float | None = reuse("budget")
    fit_classifier: bool | None = reuse("fit_classifier")
    frozen_stages: int = reuse("frozen_stages")
    freeze_bn: bool = reuse("freeze_bn")
    train_size: int | None = reuse("train_size")
    mixup: float = reuse("mixup")
    cutmix: float = reuse("cutmix")
    trivial_augment: bool = reuse("trivial_augment")
    random_erasing: float = reuse("random_erasing")
    ema_decay: float = reuse("ema_decay")
    class_balanced: bool = reuse("class_balanced")
    int8: bool = reuse("int8")
    seeds: int | None = reuse("seeds")
    profile: bool = reuse("profile")
    compare: bool = setting(False, "time a training step under each back end", "profiling")

    expected: Expected | None = None  # the recipe's published result
    origins: Mapping[str, str] = field(default_factory=dict)  # where each value came from
    command: tuple[str, ...] = ()  # the command line, word by word
    # fmt: on

    @property
    def data_name(self) -> str:
        return name_data(self.dataset, self.data)

    @property
    def test_transform(self) -> Transform:
        """The resize, crop and normalisation of an image that is not trained on."""
        mean = to_pixel_scale(self.normalize_mean, self.normalize_scale)
        std = to_pixel_scale(self.normalize_std, self.normalize_scale)
        # "rounded_box" names the rule that places the centre crop.
        crop = Transform(self.image_size, "rounded_box", self.resize_short, mean, std)
        return crop.to_whole_image() if self.whole_picture else crop

    @property
    def training_image_size(self) -> int:
        return self.train_size or self.image_size

    @property
    def gradient_epochs(self) -> range:
        """The epochs that use the optimiser.

        With --fit-classifier, epoch 0 is not among them, since it fits the classifier alone.
        """
        first = 1 if self.fit_classifier else 0
        return range(first, max(first, self.epochs))

    @property
    def is_evaluated(self) -> bool:
        return self.run_scope != "train_only"

    @property
    def channels(self) -> int:
        return self.image_shape[0]

    def batch_shape(self, batch_size: int, image_size: int | None = None) -> tuple[int, ...]:
        """Return the shape of the network's input, in the configured layout.

        `image_size` replaces the configured height and width, as for smaller training crops.
        """
        channels, height, width = self.image_shape
        if image_size:
            height = width = image_size
        if self.data_layout == "NHWC":
            return (batch_size, height, width, channels)
        return (batch_size, channels, height, width)
