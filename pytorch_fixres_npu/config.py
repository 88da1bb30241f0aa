"""Every setting of the app. Defaults are the published training's."""

from dataclasses import dataclass
from pathlib import Path

from common import datasets
from common.settings import setting
from common.verdict import Expected

# All but the last are torchvision's, in lower case.
ARCHITECTURES = (
    *("ResNet50", "ResNet18", "ResNet34", "ResNet101", "ResNet152"),
    *("ResNeXt50_32x4d", "ResNeXt101_32x8d", "ResNeXt101_64x4d"),
    *("Wide_ResNet50_2", "Wide_ResNet101_2", "ResNet8"),
)
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# What a checkpoint or an export stores so that it can be used alone.
PREPROCESSING = ("input_size", "resize")
FINETUNE_DEFAULTS = {"input_size": 384, "learning_rate": 1e-3, "epochs": 1, "name": "finetune"}


# fmt: off
@dataclass(frozen=True)
class Config:
    name: str = setting("default", "the run's name (a recipe gives its own)", "training")
    out: Path | None = setting(None, "where results go; for training, runs/<recipe>", "output")
    shared_folder_path: Path | None = setting(
        None, "with --job-id, sets --out as the reference does", "reference")
    job_id: str = setting("0", "the run's folder in that one", "reference")
    save_path: Path | None = setting(None, "the folder for the .npy files", "extraction")
    report_file: Path | None = setting(None, "moves log.json", "log")
    print_interval: int = setting(10, "steps between log lines", "log", low=1)

    checkpoint: Path | None = setting(
        None, "a run folder or one checkpoint; for training, a warm start", "weights",
        trains=True, aliases=("resnet_weight_path", "weight_path"))
    pretrained: str | None = setting(
        None, "a hub name such as timm/resnet50.a1_in1k, or a safetensors file", "weights",
        trains=True)
    classes: Path | None = setting(None, "a file with one class name on each line", "weights")

    data: Path | None = setting(
        None, "train/ and val/ with a folder per class, or class folders alone", "data",
        aliases=("imnet_path", "dataset_path"))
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

    batch_size: int = setting(
        64, "images per replica", "input", trains=True, aliases=("batch",), low=1)
    workers: int | None = setting(
        None, "processes per rank; the loader gets one fewer (default: the rank's share of the "
        "cores, or 1 when the CPU also trains)", "input", low=1)
    skip_bad_files: bool = setting(False, "leave out and count unreadable images", "input")

    architecture: str = setting(
        "ResNet50", "the network", "network", trains=True, choices=ARCHITECTURES)
    input_size: int = setting(
        224, "the crop's side (finetune: 384)", "network", trains=True, low=8, high=4096)
    resize: str = setting(
        "shorter", "the side that is scaled before the centre crop; the reference's is height",
        "network", trains=True, choices=("shorter", "height"))
    sizes: tuple[int, ...] = setting((), "more test sizes to score", "sweep", low=8, high=4096)
    transform: str = setting(
        "v1", "fine-tuning data: v1 is the test transform, v2 adds flip, shift and jitter",
        "transform", trains=True, aliases=("version",), choices=("v1", "v2"))

    stage: str = setting(
        "scratch", "finetune trains the classifier and the last BN's statistics", "training",
        trains=True, choices=("scratch", "finetune"))
    epochs: int = setting(120, "(finetune: 1)", "training", trains=True, low=1)
    replicas: int | None = setting(
        None, "devices that the recipe is for; fewer processes accumulate gradients "
        "(default: the number of processes)", "training", trains=True, low=1)
    num_of_class: int | None = setting(
        None, "the network's outputs (default: the data's classes)", "training",
        trains=True, low=2)
    learning_rate: float = setting(
        0.02, "per 64 images of the global batch (finetune: 0.001)", "training",
        trains=True, aliases=("lr",), low=0)
    schedule: str = setting(
        "step", "a tenth every --step-epochs, or a cosine to zero", "training",
        trains=True, choices=("step", "cosine"))
    step_epochs: int = setting(30, "of the step schedule", "training", trains=True, low=1)
    warmup_epochs: float = setting(0.0, "of a linear rise", "training", trains=True, low=0)
    momentum: float = setting(0.9, "of SGD", "training", trains=True, low=0, high=1)
    weight_decay: float = setting(1e-4, "on all that trains", "training", trains=True, low=0)
    eval_interval: int = setting(1, "epochs between evaluations", "training", low=1)
    save_interval: int = setting(
        10, "keep every Nth checkpoint (0: none) besides the last two and the best", "training",
        low=0)

    repeats: int = setting(3, "copies of each image in a row", "scratch", trains=True, low=1)
    max_epoch_samples: int = setting(
        5005 * 512, "an epoch ends here at the latest", "scratch", trains=True, low=1)
    crop_scale: tuple[float, float] = setting(
        (0.08, 1.0), "a training crop's share of the area", "scratch",
        trains=True, low=1e-4, high=1)
    jitter: float = setting(
        0.3, "of brightness, contrast and saturation", "scratch", trains=True, low=0, high=1)

    precision: str = setting(
        "auto", "of training; auto is bfloat16 where the card or CPU has it, else float16 on a "
        "card and float32 on a CPU", "speed", choices=("auto", "float32", "bfloat16", "float16"))
    compile: bool | None = setting(None, "use torch.compile (default: on CUDA)", "speed")
    cache: bool = setting(False, "decode the training images once, into a file", "speed")
    cache_dir: Path | None = setting(None, "its folder (default: the user's cache)", "speed")
    cache_size: int | None = setting(
        None, "shrink cached images to this shorter side", "speed", trains=True, low=8)
    baseline: bool = setting(False, "also time the original's plain pipeline", "benchmark")
    benchmark_steps: int = setting(400, "timed steps; fewer on a CPU", "benchmark", low=1)
    benchmark_warmup_steps: int = setting(20, "steps before them", "benchmark", low=0)

    device: str = setting("auto", "where to run", "device", choices=("auto", "cpu", "cuda", "npu"))
    nproc: int = setting(1, "processes on this machine", "processes", low=1)
    nnodes: int | None = setting(None, "machines (default: from srun, or 1)", "processes", low=1)
    node_rank: int | None = setting(None, "this machine's number, from 0", "processes", low=0)
    master: str | None = setting(None, "HOST:PORT of machine 0", "processes")
    rank_timeout: float = setting(
        600.0, "seconds without progress after which the ranks are ended", "processes", low=1)
    num_tasks: int | None = setting(None, "the number of ranks started by hand", "by_hand", low=1)
    local_rank: int = setting(0, "this rank's device", "by_hand", low=0)
    global_rank: int = setting(0, "this rank's number; 0 means --local-rank", "by_hand", low=0)
    addr: str | None = setting(None, "HOST[:PORT] of rank 0 (127.0.0.1:29688)", "by_hand")
    node: int | None = setting(None, "unused, as in the reference", "reference")

    recipe: str | None = setting(None, "the name of a recipe, or a YAML file", "recipe")
    expected: Expected | None = None
    given: frozenset[str] = frozenset()  # the settings that the recipe or flags named
    command: tuple[str, ...] = ()
    # fmt: on

    @property
    def is_finetune(self) -> bool:
        return self.stage == "finetune"
