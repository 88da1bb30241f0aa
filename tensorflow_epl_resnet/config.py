"""Every setting of the app. Names and defaults are the reference's, where it has them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from common.cli.options import name_data
from common.images.options import reuse
from common.images.transform import Transform
from common.run.verdict import Expected
from common.settings import STORED, setting


class Architecture(NamedTuple):
    units: tuple[int, ...]  # the number of residual blocks in each stage
    width: int  # the channels of the first stage; each later one doubles them
    is_bottleneck: bool
    has_large_stem: bool = True  # a 7x7 convolution and max pooling, as for ImageNet


ARCHITECTURES = {
    "resnet50": Architecture(units=(3, 4, 6, 3), width=64, is_bottleneck=True),
    "resnet26": Architecture(units=(2, 2, 2, 2), width=64, is_bottleneck=True),
    "resnet18": Architecture(units=(2, 2, 2, 2), width=64, is_bottleneck=False),
    "resnet8": Architecture(units=(1, 1, 1), width=16, is_bottleneck=False, has_large_stem=False),
}

PIPELINE_SCHEDULES = ("PreferBackward", "PreferForward", "PreferBackwardOptimizer")

# Each of these EPL keys is also a setting.
EPL_KEYS = (
    "gradient_checkpoint.type",
    "zero.level",
    "amp.level",
    "amp.loss_scale",
    "amp.debug_log",
    "amp.dtype",  # ours: EPL has only float16
    "pipeline.num_micro_batch",
    "pipeline.strategy",
    "pipeline.num_stages",
    "auto.auto_parallel",
    "communication.fp16",
    "communication.fp16_scale",
    "communication.max_splits",
    "communication.gradients_reduce_method",
)


def name_epl_setting(key: str) -> str:
    """Return the setting of one of EPL's keys: zero_level for zero.level."""
    return key.replace(".", "_")


def name_epl_variable(key: str) -> str:
    """Return the environment variable of one of EPL's keys: EPL_ZERO_LEVEL for zero.level."""
    return "EPL_" + name_epl_setting(key).upper()


# fmt: off
@dataclass(frozen=True)
class Config:
    """Each field is a flag and a key of recipes.

    `reuse` takes a setting that all classifier apps have. `setting` defines one by its default,
    its help and its group of flags; `trains` says that it affects the trained weights.
    """

    name: str = reuse("name")
    out: Path | None = reuse("out")

    checkpoint: Path | None = reuse("checkpoint")
    classes: Path | None = reuse("classes")

    data: Path | None = reuse("data")
    dataset: str | None = reuse("dataset")
    val_labels: Path | None = reuse("val_labels")
    val_fraction: float | None = reuse("val_fraction")
    seed: int = reuse("seed")

    batch_size: int = reuse("batch_size")
    skip_bad_files: bool = reuse("skip_bad_files")

    model: str = reuse(
        "model", default="resnet50", choices=tuple(ARCHITECTURES), aliases=("depth",),
        synonyms={name.removeprefix("resnet"): name for name in ARCHITECTURES})
    image_size: int = reuse("image_size")
    class_num: int | None = setting(
        None, "number of outputs of the network (default: the data's classes; with no data, 10000)",
        "size", trains=True, aliases=("num_of_class",), low=2)

    epochs: int = reuse("epochs")
    replicas: int | None = reuse("replicas")
    schedule: str = setting(
        "constant", "learning rate schedule after the warm-up", "training", trains=True,
        choices=("constant", "cosine"), aliases=("lr_schedule",))
    warmup_epochs: float = setting(
        0.0, "number of epochs of linear learning rate warm-up; may be a fraction", "training",
        trains=True, low=0)
    crop_scale: tuple[float, float] = reuse("crop_scale", aliases=("rand_crop_scale",))
    bn_decay: float = setting(
        0.9, "decay of batch normalisation's running statistics", "training", metavar="FRACTION",
        trains=True, low=0, high=1)
    save_interval: int = reuse("save_interval")

    optimizer: str = setting(
        "adam", "optimiser; sgd has a momentum of 0.9, and adam with --weight-decay is adamw",
        "optimiser", trains=True, choices=("adam", "sgd", "adamw"))
    lr: float = setting(
        0.01, "peak learning rate, whatever the batch size", "optimiser", trains=True,
        aliases=("learning_rate",), low=0)
    weight_decay: float = setting(
        0.0, "strength of the decoupled weight decay, on the kernels", "optimiser", trains=True,
        low=0)

    split: bool = setting(
        False, "split the classifier's classes between the workers (model parallelism)", "split")
    gc: bool = setting(
        False, "use gradient checkpointing; short for --gradient-checkpoint-type auto", "switches")
    zero: bool = setting(
        False, "shard the optimiser's state between the workers; short for --zero-level v1",
        "switches")
    amp: bool = setting(
        False,
        "use mixed precision; short for --amp-level o1 --amp-loss-scale 10000 --amp-debug-log",
        "switches")
    gradient_checkpoint_type: str | None = setting(
        None, "blocks to recompute; collection is only the stem and the first stage", "switches",
        choices=("auto", "collection"))
    zero_level: str | None = setting(
        None, "level of ZeRO: v0 shards the optimiser's state, and v1 also the reduced gradients",
        "switches", choices=("v0", "v1"))
    amp_level: str | None = setting(
        None, "level of mixed precision: o1 computes in 16 bits on float32 weights", "switches",
        trains=True, choices=("o1",))
    amp_loss_scale: str = setting(
        "dynamic", "loss scale with mixed precision: a number, or dynamic", "switches",
        metavar="SCALE", trains=True)
    amp_debug_log: bool = setting(
        False, "print each layer's data types under mixed precision", "switches")
    pipeline_num_micro_batch: int = setting(
        1, "number of micro-batches in each replica's batch (gradient accumulation)", "switches",
        trains=True, low=1)
    auto_auto_parallel: bool = setting(
        False, "cut the network into --pipeline-num-stages stages of equal cost", "switches")
    pipeline_num_stages: int = setting(
        1, "number of stages; each has its own worker, and more workers make more copies",
        "switches", low=-1)
    pipeline_strategy: str = setting(
        "PreferBackward", "order of a stage's passes; PreferForward holds the most activations",
        "switches", choices=PIPELINE_SCHEDULES)
    communication_fp16: bool = setting(
        False, "send gradients between workers as float16", "switches", trains=True)
    communication_fp16_scale: float = setting(
        128.0, "factor that gradients are scaled by before they are sent as float16", "switches",
        trains=True, low=1e-9)
    communication_max_splits: int = setting(
        5, "largest number of buckets that gradients are fused into for all-reduce", "switches",
        low=1)
    communication_gradients_reduce_method: str = setting(
        "mean", "how the gradients of workers and micro-batches are combined", "switches",
        trains=True, choices=("mean", "sum"))
    averages_micro_batches: bool = setting(
        False, "average the micro-batches' gradients although the workers' are summed", STORED,
        trains=True, kept_on_resume=True)

    device: str = reuse("device")
    nproc: int = reuse("nproc", aliases=("num_workers",))
    nnodes: int | None = reuse("nnodes")
    node_rank: int | None = reuse("node_rank")
    master: str | None = reuse("master")
    rank_timeout: float = reuse("rank_timeout")

    steps: int = setting(20, "number of steps to train on the mock data", "mock", low=1)
    compare: bool = setting(
        False, "measure the time and memory that each switch costs or saves", "speed")
    rows: tuple[str, ...] = setting(
        (), "rows of --compare to measure besides the one with no switch (default: all)", "speed",
        choices=("bare", "zero", "gc", "amp", "split", "all"))
    benchmark_steps: int = reuse("benchmark_steps", default=6)
    benchmark_warmup_steps: int = reuse("benchmark_warmup_steps", default=1)

    recipe: str | None = reuse("recipe")

    train_labels: Path | None = reuse("train_labels")
    eval_split: str = reuse("eval_split", aliases=())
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
    pretrained: str | None = reuse("pretrained")
    label_smoothing: float = reuse("label_smoothing")
    crop_fraction: float = reuse("crop_fraction")
    eval_interval: int = reuse("eval_interval")
    save_minutes: float = reuse("save_minutes")
    resnet_version: str = setting(
        "slim", "form of the ResNet: slim strides at the end of a stage, and torchvision at its "
        "start; weights bring their own", "network", trains=True,
        choices=("slim", "torchvision"))
    seeds: int | None = reuse("seeds")
    profile: bool = reuse("profile")
    amp_dtype: str = setting(
        "float16", "number type of mixed precision; a CPU with AVX-512 BF16 wants bfloat16",
        "switches", trains=True, choices=("float16", "bfloat16"))
    expected: Expected | None = None
    origins: Mapping[str, str] = field(default_factory=dict)
    command: tuple[str, ...] = ()
    # fmt: on

    @property
    def data_name(self) -> str:
        return name_data(self.dataset, self.data)

    @property
    def num_of_class(self) -> int | None:
        """--class-num, under the name by which `common` reads it."""
        return self.class_num

    @property
    def test_transform(self) -> Transform:
        """How an image is resized and cropped for scoring. The network normalises it itself."""
        # The shorter side is resized so that the centre crop takes `crop_fraction` of it.
        resized_side = self.image_size / self.crop_fraction
        no_shift = [0.0, 0.0, 0.0]
        no_scaling = [1.0, 1.0, 1.0]
        crop = Transform(self.image_size, "centre_box", resized_side, no_shift, no_scaling)
        return crop.to_whole_image() if self.whole_picture else crop

    @property
    def training_image_size(self) -> int:
        return self.train_size or self.image_size

    @property
    def global_batch_size(self) -> int:
        """The images of one step, over all replicas."""
        return self.batch_size * (self.replicas or 1)

    @property
    def stages(self) -> int:
        """The number of the pipeline's stages. EPL's -1 and 0 mean no pipeline, like 1."""
        return max(1, self.pipeline_num_stages)

    @property
    def gradient_epochs(self) -> range:
        """The epochs that train by gradient descent.

        With --fit-classifier, epoch 0 is not among them, since it fits the classifier alone.
        """
        first = 1 if self.fit_classifier else 0
        return range(first, max(first, self.epochs))

    def to_epl_values(self) -> dict[str, Any]:
        """Return the value of each of EPL's keys, for `parallel.Config`."""
        return {key: getattr(self, name_epl_setting(key)) for key in EPL_KEYS}
