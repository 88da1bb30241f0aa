"""Every setting of the app. Defaults are the published training's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from common.cli.options import name_data
from common.images.options import reuse
from common.images.transform import Transform, to_pixel_scale
from common.run.verdict import Expected
from common.settings import STORED, setting

# These have the form and the tensors' names of torchvision's ResNet. Any other name is timm's.
ARCHITECTURES = (
    "ResNet50",
    "ResNet18",
    "ResNet34",
    "ResNet101",
    "ResNet152",
    "ResNeXt50_32x4d",
    "ResNeXt101_32x8d",
    "ResNeXt101_64x4d",
    "ResNeXt101_32x16d",
    "ResNeXt101_32x32d",
    "ResNeXt101_32x48d",
    "Wide_ResNet50_2",
    "Wide_ResNet101_2",
    "ResNet8",
)
PNASNET = "pnasnet5large"
# The original's names, which its files of features carry.
ORIGINAL_NAMES = {PNASNET: "PNASNet"} | {
    f"ResNeXt101_32x{width}d": f"IGAM_Resnext101_32x{width}d" for width in (16, 32, 48)
}
BACKBONE = "timm/convnext_tiny.fb_in22k"  # of a planned training that names no model
MEAN = (0.485, 0.456, 0.406)  # of ImageNet's red, green and blue
DEVIATION = (0.229, 0.224, 0.225)
# What a checkpoint or an export stores so that it can be used alone.
PREPROCESSING = (
    "image_size",
    "resize",
    "crop_fraction",
    "whole_picture",
    "aspect_ratio",
    "mean",
    "std",
    "interpolation",
)
SIDE_STEP = 32  # pixels; most backbones divide a side by this, so its multiples leave no margin
FINETUNE_DEFAULTS = {"image_size": 384, "lr": 1e-3, "epochs": 1, "name": "finetune"}


def architecture_of(name: str) -> str:
    """Return the architecture in a name such as timm/resnet50.a1_in1k, spelt as in this app."""
    without_tag = name.removeprefix("timm/").partition(".")[0].strip().lower()
    if without_tag == "pnasnet":
        return PNASNET
    model = without_tag.removeprefix("igam_")  # the original's prefix for its Instagram ResNeXts
    for architecture in ARCHITECTURES:
        if architecture.lower() == model:
            return architecture
    return model


# fmt: off
@dataclass(frozen=True)
class Config:
    name: str = reuse("name")
    out: Path | None = reuse("out")
    shared_folder_path: Path | None = setting(
        None, "parent of the run's folder; with --job-id it sets --out, as in the reference",
        "reference")
    job_id: str = setting(
        "0", "name of the run's folder inside --shared-folder-path", "reference", metavar="NAME")
    save_path: Path | None = setting(
        None, "folder to write the extracted .npy files to", "extraction")
    efficientnet_models: str = setting(
        "tf_efficientnet_b0_ap", "timm's weights that --architecture EfficientNet stands for",
        "reference", metavar="NAME", aliases=("EfficientNet_models",))
    report_file: Path | None = reuse("report_file")
    print_interval: int = reuse("print_interval")

    checkpoint: Path | None = reuse("checkpoint", aliases=("resnet_weight_path", "weight_path"))
    pretrained: str | None = reuse(
        "pretrained", help="pretrained weights: one of timm's names, a name on the hub, a file, or "
        "auto for timm's weights of the architecture")
    classes: Path | None = reuse("classes")

    data: Path | None = reuse("data", aliases=("imnet_path", "dataset_path"))
    dataset: str | None = reuse("dataset")
    val_labels: Path | None = reuse("val_labels")
    val_fraction: float | None = reuse("val_fraction")
    seed: int = reuse("seed")

    batch_size: int = reuse("batch_size", default=64, aliases=("batch",))
    workers: int | None = setting(
        None, "number of processes for each rank, of which all but one load data (default: the "
        "rank's share of the cores, or 1 when the CPU also trains)", "input", low=1)
    skip_bad_files: bool = reuse("skip_bad_files")

    model: str = reuse(
        "model", help="network architecture: a torchvision ResNet, or any of timm's names, such as "
        "efficientnet_b0", default="ResNet50", metavar="NAME", aliases=("architecture",))
    image_size: int = reuse(
        "image_size", help="side of the network's input, in pixels (finetune: 384)",
        aliases=("input_size",))
    resize: str = setting(
        "shorter",
        "the side that is resized before the centre crop; the reference resizes the height",
        "network", trains=True, choices=("shorter", "height"))
    mean: tuple[float, float, float] = setting(
        MEAN, "mean of red, green and blue, for pixels from 0 to 1 (default: the model's)",
        "network", metavar="R,G,B", trains=True)
    std: tuple[float, float, float] = setting(
        DEVIATION, "their standard deviation (default: the model's)", "network", metavar="R,G,B",
        trains=True, low=1e-3)
    interpolation: str = setting(
        "bilinear", "filter that resizes images (default: the model's)", "network", trains=True,
        choices=("bilinear", "bicubic"))
    sizes: tuple[int, ...] = setting(
        (), "further test sizes to evaluate at, in pixels", "sweep", low=8, high=4096)
    transform: str = setting(
        "v1", "fine-tuning transform: v1 is the test transform, and v2 adds flip, shift and colour "
        "jitter", "transform", trains=True, aliases=("version",), choices=("v1", "v2"))

    stage: str = setting(
        "scratch", "what to train; finetune updates only the classifier and the last batch "
        "normalisation's statistics", "training", trains=True, choices=("scratch", "finetune"))
    epochs: int = reuse(
        "epochs", help="number of passes over the training data (finetune: 1)", default=120)
    replicas: int | None = reuse("replicas")
    num_of_class: int | None = reuse("num_of_class")
    lr: float = setting(
        0.02, "learning rate for each 64 images of the global batch (finetune: 0.001)", "training",
        trains=True, aliases=("learning_rate",), low=0)
    schedule: str = setting(
        "step",
        "learning rate schedule: divide by ten every --step-epochs, a cosine decay to zero, or a "
        "triangle that peaks after a quarter of the steps", "training", trains=True,
        choices=("step", "cosine", "triangle"))
    step_epochs: int = setting(
        30, "number of epochs between the step schedule's drops", "training", trains=True, low=1)
    warmup_epochs: float = setting(
        0.0, "number of epochs of linear learning rate warm-up; may be a fraction", "training",
        trains=True, low=0)
    momentum: float = reuse("momentum", help="momentum of SGD or Muon")
    weight_decay: float = setting(
        1e-4, "strength of the weight decay: L2 in SGD, decoupled in AdamW", "training",
        trains=True, low=0)
    eval_interval: int = reuse("eval_interval")
    save_minutes: float = reuse("save_minutes")
    save_interval: int = reuse("save_interval", default=10)

    repeats: int = setting(
        3, "number of differently augmented copies of each image (repeated augmentation)",
        "scratch", trains=True, low=1)
    min_steps: int = setting(
        0, "train a small set for more epochs than the recipe's, until it has had this many steps; "
        "--epochs overrides that", "scratch", low=0)
    max_batch_size: int | None = setting(
        None, "on an accelerator, double the recipe's batch size up to this, while the training "
        "keeps enough steps; --batch-size overrides that", "training", low=2)
    max_epoch_samples: int = setting(
        5005 * 512, "largest number of samples in an epoch", "scratch", trains=True, low=1)
    crop_scale: tuple[float, float] = reuse("crop_scale", group="scratch")
    jitter: float = setting(
        0.3, "strength of the colour jitter in brightness, contrast and saturation", "scratch",
        metavar="FRACTION", trains=True, low=0, high=1)

    precision: str = setting(
        "auto", "training precision; auto is bfloat16 where the hardware has it, else float16 on a "
        "GPU or NPU and float32 on a CPU", "speed",
        choices=("auto", "float32", "bfloat16", "float16"))
    compile: bool | None = setting(
        None, "compile the training step with torch.compile (default: on CUDA, if the steps repay "
        "it)", "speed")
    loader: str = setting(
        "auto", "where training images are decoded and cropped: on the cpu, on the GPU with "
        "nvjpeg, or resident in the GPU's memory; auto is resident for a small set", "speed",
        choices=("auto", "cpu", "nvjpeg", "resident"))
    cache: bool = setting(
        False, "decode the training images once, into a memory-mapped file", "speed")
    cache_dir: Path | None = setting(
        None, "folder for the file of --cache (default: the user's cache folder)", "speed")
    cache_size: int | None = setting(
        None, "shrink cached images to this shorter side, in pixels", "speed", trains=True, low=8)
    baseline: bool = setting(False, "also time the original program's pipeline", "benchmark")
    benchmark_steps: int = reuse(
        "benchmark_steps", help="number of timed steps; fewer on a CPU", default=400,
        group="benchmark")
    benchmark_warmup_steps: int = reuse("benchmark_warmup_steps", default=20, group="benchmark")

    device: str = reuse("device")
    nproc: int = reuse("nproc")
    nnodes: int | None = reuse("nnodes")
    node_rank: int | None = reuse("node_rank")
    master: str | None = reuse("master")
    rank_timeout: float = reuse("rank_timeout")
    num_tasks: int | None = setting(
        None, "total number of ranks, when they are started by hand", "by_hand", low=1)
    local_rank: int = setting(0, "index of this rank's device on its machine", "by_hand", low=0)
    global_rank: int = setting(
        0, "index of this rank among all; 0 means --local-rank", "by_hand", low=0)
    addr: str | None = setting(
        None, "address of rank 0 (default: 127.0.0.1:29688)", "by_hand", metavar="HOST[:PORT]")
    node: int | None = setting(None, "accepted and unused, as in the reference", "reference")

    recipe: str | None = reuse("recipe")

    train_labels: Path | None = reuse("train_labels")
    eval_split: str = reuse("eval_split")
    alpha: str | None = reuse("alpha")
    pixel_range: tuple[float, float] | None = reuse("pixel_range")
    recalibrate_bn: bool | None = reuse("recalibrate_bn")
    recalibrate_short: bool = reuse("recalibrate_short")
    split_column: str | None = reuse("split_column")
    uncertain_labels: str | None = reuse("uncertain_labels")
    group_similar: bool = reuse("group_similar")
    label_column: str | None = reuse("label_column")
    group_by: str | None = reuse("group_by")
    score_seen: bool = reuse("score_seen")
    whole_picture: bool = reuse("whole_picture")
    aspect_ratio: float = setting(
        1.0, "with --whole-picture, the input's width over its height; its area stays about that "
        "of --image-size (default with --budget: that of long images)", "network",
        metavar="RATIO", trains=True, low=1 / 64, high=64)
    flip: bool = reuse("flip")
    check_augmentation: bool | None = reuse("check_augmentation")
    flip_vertical: bool = setting(
        False, "turn half of the training crops upside down", "scratch", trains=True)
    multi_label: bool = setting(
        False, "give each class a sigmoid, so that an image may have several labels or none "
        "(default: if the label table has such)", "data", trains=True)
    calibrate: bool = setting(
        False, "cross-validate the classifier, to list suspect labels, calibrate its probabilities "
        "and tell unknown images (default: with --budget)", "transfer", trains=True)
    fit_temperature: bool = setting(
        False, "hold out a twentieth of the training images, and calibrate the probabilities on "
        "them after the last step", "training", trains=True)
    target_recall: str | None = setting(
        None, "flag the images of a class from a threshold that catches this share of them, as in "
        "defect=0.95; with commas between several classes", "transfer", metavar="CLASS=RECALL",
        trains=True, kept_on_resume=True, adds_up=True)
    heads: bool = setting(
        False, "whether the network has the pooled head and the patch head", STORED, trains=True,
        kept_on_resume=True)
    layer_decay: float = setting(
        1.0, "factor on the learning rate for each group of layers further from the classifier",
        "training", metavar="FACTOR", trains=True, low=0.01, high=1)
    keep_probe: bool = reuse("keep_probe")
    budget: float | None = reuse("budget")
    fit_classifier: bool | None = reuse(
        "fit_classifier", help="spend the first epoch on a linear probe: fit the classifier to "
        "features that are computed once (default: in finetune, if the classifier is new)")
    frozen_stages: int = reuse(
        "frozen_stages", help="number of the network's first stages or quarters, with the stem, "
        "that are not trained; 4 leaves the classifier")
    freeze_bn: bool = reuse("freeze_bn")
    train_size: int | None = reuse("train_size")
    start_size: int | None = setting(
        None, "side of the crops in the first half of the epochs; it reaches --train-size in the "
        "last quarter", "scratch", trains=True, low=8, high=4096)
    mixup: float = reuse("mixup")
    cutmix: float = reuse("cutmix")
    trivial_augment: bool = reuse("trivial_augment")
    random_erasing: float = reuse("random_erasing")
    ema_decay: float = reuse("ema_decay")
    class_balanced: bool = reuse("class_balanced")
    int8: bool = reuse("int8")
    heat_maps: bool = setting(
        False, "also draw where the network finds each image's class, and give the strongest "
        "point", "prediction")
    adapt: bool = setting(
        False, "spend the last epoch on FixRes: fit the classifier again at --image-size",
        "transfer", trains=True)
    optimizer: str = setting(
        "sgd", "optimiser; adamw and muon take --lr as it is, whatever the batch size",
        "training", trains=True, choices=("sgd", "adamw", "muon"))
    label_smoothing: float = reuse("label_smoothing")
    bn_weight_decay: bool = setting(
        True, "also apply weight decay to batch normalisation's scale and shift", "training",
        trains=True)
    crop_fraction: float = reuse("crop_fraction")
    seeds: int | None = reuse("seeds")
    profile: bool = reuse("profile")
    expected: Expected | None = None
    origins: Mapping[str, str] = field(default_factory=dict)
    command: tuple[str, ...] = ()
    # fmt: on

    @property
    def data_name(self) -> str:
        return name_data(self.dataset, self.data)

    @property
    def is_finetune(self) -> bool:
        return self.stage == "finetune"

    @property
    def test_transform(self) -> Transform:
        """How an image is resized, cropped and normalised for evaluation and prediction."""
        # The small addend keeps a whole quotient from being rounded down.
        resized_side = int(self.image_size / self.crop_fraction + 1e-6)
        centre_crop = Transform(
            self.image_size,
            "resize_then_crop",
            resized_side,
            to_pixel_scale(self.mean),
            to_pixel_scale(self.std),
            self.resize,
            f"{self.interpolation}, antialiased as in Pillow",
        )
        if not self.whole_picture:
            return centre_crop
        height, width = self.compute_input_shape(self.image_size)
        return centre_crop.to_whole_image(None if height == width else [height, width])

    def compute_input_shape(self, side: int) -> tuple[int, int]:
        """Return the height and width that have --aspect-ratio and about a square's area."""
        if self.aspect_ratio == 1 or not self.whole_picture:
            return side, side
        stretch = math.sqrt(self.aspect_ratio)
        height = SIDE_STEP * max(1, round(side / stretch / SIDE_STEP))
        width = SIDE_STEP * max(1, round(side * stretch / SIDE_STEP))
        return (side, side) if height == width else (height, width)

    @property
    def gradient_epochs(self) -> range:
        """The epochs in which the optimiser runs.

        --fit-classifier takes the first epoch and --adapt the last, to fit the classifier alone.
        """
        start = 1 if self.fit_classifier else 0
        stop = self.epochs - 1 if self.adapt else self.epochs
        return range(start, max(start, stop))

    @property
    def ends_with_temperature(self) -> bool:
        """Whether --fit-temperature applies. A last fit of the classifier has its own scaling."""
        return self.fit_temperature and self.epochs - 1 in self.gradient_epochs

    def crop_side(self, epoch: int) -> int:
        """Return the side of that epoch's training crops.

        With --start-size, the first half of the epochs have that side, the last quarter has the
        full side, and the quarter between them has the mean of the two.
        """
        full_side = self.train_size or self.image_size
        epochs = self.gradient_epochs
        fraction_done = (epoch + 1 - epochs.start) / max(len(epochs), 1)
        if not self.start_size or fraction_done > 3 / 4:
            return full_side
        if fraction_done <= 1 / 2:
            return self.start_size
        return (self.start_size + full_side) // 2
