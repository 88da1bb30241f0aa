"""From a command line to a checked configuration: flags over the recipe over the defaults.

`reference` is True for train.py, which has the default paths of NVIDIA's reference and no commands.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from common import settings
from common.cli import command_line
from common.cli.help import Help
from common.errors import UsageError
from common.images import options
from common.images.tuning import flag_checks
from common.settings import flag
from paddle_resnet import FOLDER, PACKAGES
from paddle_resnet.config import Config

_HELP = Help(
    FOLDER,
    PACKAGES,
    summary="Train, evaluate and export ResNet image classifiers on PaddlePaddle.",
    examples=[
        "",
        "train --recipe own-data --data CLASS_FOLDERS",
        "train --recipe imagenet-amp --data DIR --nproc 8",
    ],
    commands={
        **options.COMMANDS,
        "export": "write Paddle's inference format and ONNX",
        "inference": "time an export in Paddle, onnxruntime or TensorRT",
    },
    main_flags="recipe data out checkpoint pretrained model image_size "
    "epochs batch_size lr device nproc",
)

# The groups of flags that each command takes. config.py puts each setting into one.
_BASIC_GROUPS = "recipe output input device"
GROUPS = {
    "train": f"{_BASIC_GROUPS} data weights network training transfer regularisation precision "
    "processes speed log export",
    "eval": f"{_BASIC_GROUPS} data weights network precision processes log evaluation",
    "export": "recipe output weights network export calibration data",
    "predict": f"{_BASIC_GROUPS} weights",
    "benchmark": "recipe input device data network precision processes speed log profiling",
    "doctor": "recipe input device data weights",
}
# For each switch, the settings that have no effect without it.
_DEPENDENT_SETTINGS = {
    "amp": ("scale_loss", "use_dynamic_loss_scaling", "use_pure_fp16", "dali_output_fp16"),
    "asp": ("prune_model",),
    "prune_model": ("mask_algo",),
    "qat": ("weight_bits",),
}
_SMALLEST_IMAGE_SIZE = 8


class Invocation(NamedTuple):
    command: str  # a key of GROUPS, or "time_scope" for the reference's --benchmark
    config: Config
    files: list[Path]  # the images to predict


def read(argv: Sequence[str], *, reference: bool = False) -> Invocation:
    """Parse and check a command line. With no command, recipe or data, it runs the demo."""
    if reference:
        script = "train.py"
        named_command = None
        words = argv
    else:
        script = None
        named_command, words = command_line.split_command(argv, [*GROUPS, "inference", "prepare"])
    command = named_command or "train"
    groups = GROUPS[command].split()
    flags, files = command_line.read_flags(Config, _HELP, words, script, command, groups)
    if not (named_command or reference or "recipe" in flags or "data" in flags):
        flags["recipe"] = "demo"

    recipe = command_line.load_recipe(flags, FOLDER, configure, trains=command == "train")
    recipe = _resize_recipe(recipe, flags)
    implied = _get_reference_defaults(recipe | flags, argv) if reference else {}
    config = configure(flags=flags, recipe=recipe, implied=implied)
    config = dataclasses.replace(config, command=(*command_line.get_program_words(script), *argv))
    command, config = _choose_command_and_paths(command, config, flags)
    _check(config, command, flags)
    return Invocation(command, config, files)


def _resize_recipe(recipe: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Return the recipe, adapted to the size that --image-size or --image-shape gives, if any.

    The channels stay, and so does the share of the resized image that the centre crop keeps.
    """
    size = flags.get("image_size")
    if not size and "image_shape" in flags:
        _, size, _ = flags["image_shape"]
    if not recipe or not size:
        return recipe
    original = configure(recipe=recipe)
    return recipe | {
        "image_shape": (original.channels, size, size),
        "image_size": size,
        "resize_short": round(original.resize_short * size / original.image_size),
    }


def _get_reference_defaults(given: dict[str, Any], argv: Sequence[str]) -> dict[str, Any]:
    """Return the default settings in which train.py differs from run.sh.

    They depend on what is `given` by the flags and the recipe, and on the command line `argv`.
    """
    defaults: dict[str, Any] = {}
    if "dataset" not in given:
        defaults["data"] = Path("/imagenet")
    # Only --out itself collects all results in one folder; its alias --checkpoint-dir does not.
    has_out_flag = any(word.partition("=")[0] == "--out" for word in argv)
    if not has_out_flag:
        defaults["out"] = Path("checkpoint").absolute()
        defaults["report_file"] = Path("train.json").absolute()
        defaults["inference_dir"] = Path("inference").absolute()
    if "image_size" in given or "image_shape" in given:
        # In the reference it stays at its default, whatever the crop's size.
        defaults["resize_short"] = Config.resize_short
    return defaults


def configure(**values_by_origin: dict[str, Any]) -> Config:
    """Build a config from dicts of settings, each named by its origin, such as `flags=`.

    If --image-size or --image-shape is given, the sizes that were left open are derived from it.
    """
    config = command_line.configure(Config, **values_by_origin)
    # `origins` has a key for each setting that did not just keep its default.
    given = config.origins.keys()
    if "image_size" in given or "image_shape" in given:
        size = config.image_size if "image_size" in given else config.image_shape[1]
        sizes = {
            "image_size": size,
            "image_shape": (Config.image_shape[0], size, size),
            "resize_short": round(size * Config.resize_short / Config.image_size),
        }
        open_sizes = {name: value for name, value in sizes.items() if name not in given}
        # "implied" is the origin under which these derived values are recorded.
        config = settings.resolve(config, implied=open_sizes)
    return options.resolve_pretrained(config)


def _choose_command_and_paths(
    command: str, config: Config, flags: dict[str, Any]
) -> tuple[str, Config]:
    """Return the command to run, and the config with the weights to read and the output folder.

    NVIDIA's reference evaluates and times through flags of its training (--run-scope eval_only and
    --benchmark). Here those become the commands "eval" and "time_scope".
    """
    run_folder = command_line.choose_output_folder(config)
    if command == "train" and config.benchmark:
        if config.run_scope == "train_eval":
            raise UsageError("--benchmark needs --run-scope train_only or eval_only.")
        return "time_scope", dataclasses.replace(config, out=None)
    if command == "train" and config.run_scope == "eval_only":
        # If no flag names weights, those of the run in the output folder are evaluated.
        checkpoint = config.checkpoint if settings.get_starting_weights(config) else run_folder
        export_folder = flags.get("inference_dir")  # it exports only if a flag asks for that
        return "eval", dataclasses.replace(
            config, checkpoint=checkpoint, out=None, inference_dir=export_folder
        )
    if command == "train":
        return command, dataclasses.replace(config, out=run_folder)
    if command in ("benchmark", "doctor"):
        return command, config
    if command == "eval":
        config = dataclasses.replace(config, inference_dir=None)
    return command, command_line.resolve_weights(command, config, flags)


def _check(config: Config, command: str, flags: dict[str, Any]) -> None:
    """Refuse settings that do not go together, with all such problems in one message."""
    problems = _find_image_problems(config)
    problems += _find_weight_problems(config, command)
    problems += _find_training_problems(config, flags)
    problems += _find_backend_problems(config, flags)
    problems += _find_flags_without_effect(config)
    if config.device == "npu":
        problems.append("--device npu: this app runs on cpu or cuda")
    if command in ("train", "time_scope") and not (config.data or config.dataset):
        problems.append("train needs --data DIR, or a --recipe that names its data")
    if command == "train":
        has_weights = bool(settings.get_starting_weights(config))
        problems += flag_checks.find_problems(config, flags, has_weights=has_weights)
    problems += options.find_calibration_problems(command, config, flags)
    if problems:
        raise UsageError(".\n".join(problems) + ".")


def _find_image_problems(config: Config) -> list[str]:
    """Return a message for each fault in the input's shape and in the crops."""
    problems = []
    channels, height, width = config.image_shape
    size = config.image_size
    if channels not in (3, 4):
        problems.append(f"--image-shape is C,H,W with 3 or 4 channels, not {channels}")
    if (height, width) != (size, size) or size < _SMALLEST_IMAGE_SIZE:
        problems.append(f"--image-shape must be square and agree with --image-size {size}")
    if config.resize_short < size:
        problems.append(f"--resize-short {config.resize_short} must be at least the crop, {size}")
    for name in ("crop_scale", "rand_crop_ratio"):
        low, high = getattr(config, name)
        if low > high:
            problems.append(f"{flag(name)} is low,high; not {low},{high}")
    return problems


def _find_weight_problems(config: Config, command: str) -> list[str]:
    """Return a message for each fault in how the starting weights are named, or left out."""
    problems = []
    # Those of --checkpoint, --pretrained and --from-checkpoint that were given.
    weight_flags = settings.get_starting_weights(config)
    if len(weight_flags) > 1:
        problems.append(f"{' and '.join(weight_flags)} exclude each other. Give one")

    last_epoch = config.last_epoch_of_checkpoint
    if last_epoch and not config.from_checkpoint:
        problems.append("--last-epoch-of-checkpoint needs --from-checkpoint")
    if last_epoch not in (None, "auto", "-1") and not str(last_epoch).isdecimal():
        problems.append(f"--last-epoch-of-checkpoint takes an epoch or auto, not {last_epoch!r}")
    if "/" in config.model_prefix:
        problems.append("--model-prefix is a file name, without folders")

    if command == "train" and not weight_flags:
        if config.freeze_backbone:
            problems.append(
                "--freeze-backbone needs weights to freeze: give --pretrained or --checkpoint"
            )
        if config.asp:
            problems.append("--asp starts from trained weights: give --checkpoint or --pretrained")
        if config.qat:
            problems.append("--qat starts from trained weights: give --checkpoint or --pretrained")
    return problems


def _find_training_problems(config: Config, flags: dict[str, Any]) -> list[str]:
    """Return a message for each pair of training methods that cannot be combined.

    --qat is quantisation-aware training, and --asp trains with 2:4 sparse weights.
    """
    problems = []
    is_adamw = config.optimizer == "AdamW"
    if config.use_pure_fp16 and config.qat:
        problems.append("--qat keeps its weights in float32: leave out --use-pure-fp16")
    if config.use_pure_fp16 and (is_adamw or config.ema_decay):
        problems.append("AdamW and --ema-decay need float32 weights: leave out --use-pure-fp16")
    if is_adamw and "momentum" in flags:
        problems.append("--momentum has no effect on AdamW")
    if is_adamw and config.from_checkpoint:
        problems.append("--from-checkpoint takes over momentum, so with AdamW give --checkpoint")
    if config.fit_classifier and (config.asp or config.qat):
        problems.append("--asp and --qat need a trained classifier: leave out --fit-classifier")
    return problems


def _find_backend_problems(config: Config, flags: dict[str, Any]) -> list[str]:
    """Return a message for each pair of flags that ask for different back ends."""
    problems = []
    if config.eager and config.backend not in ("auto", "eager"):
        problems.append(f"--eager and --backend {config.backend} exclude each other. Give one")
    if config.fuse_resunit and (config.eager or config.backend not in ("auto", "fused")):
        choice = "--eager" if config.eager else f"--backend {config.backend}"
        problems.append(f"--fuse-resunit and {choice} exclude each other. Give one")
    if config.compare:
        for name in ("backend", "eager", "fuse_resunit", "profile"):
            if name in flags:
                problems.append(f"--compare times every back end: leave out {flag(name)}")
    return problems


def _find_flags_without_effect(config: Config) -> list[str]:
    """Return a message for each setting that was changed although its switch is off."""
    problems = []
    for switch, names in _DEPENDENT_SETTINGS.items():
        if getattr(config, switch):
            continue
        for name in names:
            default = getattr(Config, name)
            if getattr(config, name) != default:
                problems.append(f"{flag(name)} has no effect without {flag(switch)}")
    return problems
