"""From a command line to a checked configuration: flags over the recipe over the defaults.

The *reference* is the published FixRes code for Ascend, whose entry scripts this app keeps.

`settings.resolve` takes values under the name of their origin, such as `implied=`, and leaves a
setting alone if its origin is stronger. `settings.overrule` sets it in any case.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from common import settings
from common.cli import command_line
from common.cli.help import Help
from common.errors import UsageError
from common.images import options
from pytorch_fixres_npu import FOLDER, PACKAGES, flag_checks
from pytorch_fixres_npu.config import (
    ARCHITECTURES,
    BACKBONE,
    FINETUNE_DEFAULTS,
    Config,
    architecture_of,
)
from pytorch_fixres_npu.deploy import original_networks

_HELP = Help(
    FOLDER,
    PACKAGES,
    summary="FixRes: train an image classifier at one size, then fine-tune it for a larger one.",
    examples=[
        "",
        "train --recipe own-data --data CLASS_FOLDERS",
        "finetune --checkpoint runs/own-data --image-size 320",
    ],
    commands={
        **options.COMMANDS,
        "export": "write ONNX and safetensors",
        "finetune": "adapt a --checkpoint or --pretrained weights to the test size",
    },
    main_flags="recipe data out checkpoint pretrained model image_size "
    "epochs batch_size lr device nproc",
    titles={"by_hand": "ranks started by hand"},
)

# For each command, the groups of flags that it takes. Config gives each setting's group.
_SCORING = "recipe output input device data weights network processes by_hand log"
GROUPS = {
    "train": f"{_SCORING} sweep training scratch transfer regularisation speed",
    "finetune": f"{_SCORING} sweep training transform transfer regularisation speed",
    "eval": f"{_SCORING} sweep evaluation",
    "export": "recipe output weights network calibration data",
    "predict": "recipe output input device weights network prediction",
    "benchmark": "recipe input device data network processes scratch speed benchmark log profiling",
    "doctor": "recipe input device data weights",
}


class _Script(NamedTuple):
    """One of the reference's entry scripts."""

    command: str
    defaults: dict[str, Any]  # where the script's differ from the command's


_REFERENCE_DEFAULTS = {"resize": "height", "data": Path("/opt/npu/imagenet")}
_SCRIPTS = {
    "main_resnet50_scratch.py": _Script("train", {**_REFERENCE_DEFAULTS, "eval_interval": 10}),
    "main_finetune.py": _Script("finetune", {**_REFERENCE_DEFAULTS, "eval_interval": 10}),
    "main_evaluate_imnet.py": _Script("eval", {**_REFERENCE_DEFAULTS, "image_size": 320}),
    "main_extract.py": _Script(
        "extract", {"resize": "height", "image_size": 320, "batch_size": 32}
    ),
}
_EXTRACT_GROUPS = f"{_SCORING} extraction transform"  # extract is only a script's command
# For these, --pretrained auto means the tag a1_in1k. For any other model it is timm's default.
_WITH_A1_WEIGHTS = ARCHITECTURES[:6]
_WEIGHTS_ENDINGS = (".safetensors", ".pth", ".pt")


class Arguments(NamedTuple):
    command: str  # finetune is train here, with another stage in the config
    config: Config
    files: list[Path]  # to predict


def read(argv: Sequence[str], script: str | None = None) -> Arguments:
    """Read and check a command line. `script` is the name of one of the reference's scripts.

    Without a command it trains and, without a recipe or data either, it runs the demo.
    """
    named_command: str | None
    if script:
        named_command = _SCRIPTS[script].command
        words = argv
    else:
        named_command, words = command_line.split_command(argv, [*GROUPS, "prepare"])
    command = named_command or "train"
    groups = GROUPS.get(command, _EXTRACT_GROUPS).split()
    if script:
        groups.append("reference")
    flags, files = command_line.read_flags(Config, _HELP, words, script, command, groups)
    if not named_command and "recipe" not in flags and "data" not in flags:
        command = "demo"
        flags["recipe"] = "demo"
    if command == "finetune":
        flags["stage"] = "finetune"

    trains = command in flag_checks.TRAINING_COMMANDS
    recipe = command_line.load_recipe(flags, FOLDER, configure, trains=trains)
    implied = _find_script_defaults(_SCRIPTS[script], recipe | flags) if script else {}
    config = configure(flags=flags, recipe=recipe, implied=implied)
    config = replace(config, command=(*command_line.get_program_words(script), *argv))
    if trains:
        config = replace(config, out=command_line.choose_output_folder(config))
    elif command not in ("benchmark", "doctor"):
        config = command_line.resolve_weights(command, config, flags)
    flag_checks.check(config, command, flags)
    return Arguments("train" if command == "finetune" else command, config, files)


def _find_script_defaults(script: _Script, given: dict[str, Any]) -> dict[str, Any]:
    """Return a script's defaults, of which some depend on the `given` flags and recipe."""
    defaults = dict(script.defaults)
    # A named data set takes the place of the script's default folder.
    if given.get("dataset"):
        defaults.pop("data", None)
    if script.command not in flag_checks.TRAINING_COMMANDS:
        return defaults
    # As in the reference, a run goes into SHARED_FOLDER_PATH/JOB_ID, with finetune/ between them
    # for a fine-tuning.
    parent_folder = given.get("shared_folder_path", Path("train_cache").absolute())
    if script.command == "finetune":
        parent_folder = parent_folder / "finetune"
        if given.keys().isdisjoint({"model", "checkpoint", "pretrained"}):
            defaults["model"] = original_networks.DEFAULT
    defaults["out"] = parent_folder / given.get("job_id", Config.job_id)
    return defaults


def configure(**values_by_origin: dict[str, Any]) -> Config:
    """Build a config from values such as `flags=` and `recipe=`, and spell out what they imply."""
    config = command_line.configure(Config, **values_by_origin)
    if config.is_finetune:
        config = settings.resolve(config, implied=FINETUNE_DEFAULTS)
    config = _read_original_model_name(config)
    return _separate_model_and_weights(config)


def _has_named_weights(config: Config) -> bool:
    """Whether the user has said which weights to start from. --pretrained auto does not say."""
    return bool(settings.get_starting_weights(config)) and config.pretrained != "auto"


def _read_original_model_name(config: Config) -> Config:
    """Replace a --model from the original FixRes code, such as PNASNet, by timm's name.

    Unless the user has named other weights, the run then starts from those that the original used.
    """
    original = original_networks.find(config)
    if not original:
        return config
    config = settings.resolve(config, implied=original.preprocessing)
    if _has_named_weights(config):
        without_tag = original.model.partition(".")[0]
        return settings.overrule(config, flags={"model": without_tag})
    return settings.overrule(
        config, flags={"model": original.model}, implied={"pretrained": original.weights}
    )


def _separate_model_and_weights(config: Config) -> Config:
    """Leave an architecture in --model, and a file's path or a name on the hub in --pretrained.

    As typed, --model may also be a file of weights, or name weights by a tag: resnet50.tv2_in1k.
    """
    model = config.model.removeprefix("hf-hub:")
    if os.path.isfile(os.path.expanduser(model)):
        if _has_named_weights(config):
            raise UsageError("--model names a file of weights, so give no others.")
        config = settings.overrule(
            config, default={"model": Config.model}, flags={"pretrained": model}
        )
        return _separate_model_and_weights(config)

    config = replace(config, model=architecture_of(model))
    pretrained = config.pretrained
    is_model_given = "model" in settings.get_given_names(config)
    # With --budget the training is planned, and has a default backbone of its own.
    if pretrained == "auto" and config.budget is not None and not is_model_given:
        return settings.overrule(config, fallback={"pretrained": BACKBONE})
    has_tag = "." in model
    if has_tag and not _has_named_weights(config):
        pretrained = model
    elif pretrained == "auto" and config.model not in _WITH_A1_WEIGHTS:
        pretrained = config.model.lower()
    if pretrained:
        pretrained = _complete_hub_name(pretrained)
    return options.resolve_pretrained(replace(config, pretrained=pretrained))


def _complete_hub_name(pretrained: str) -> str:
    """Put timm/ before a bare name such as resnet50.a1_in1k, unless it stands for a file."""
    is_bare_name = re.fullmatch(r"[\w.]+", pretrained) and pretrained != "auto"
    is_file = os.path.exists(pretrained) or pretrained.endswith(_WEIGHTS_ENDINGS)
    if is_bare_name and not is_file:
        return f"timm/{pretrained}"
    return pretrained.removeprefix("hf-hub:")


def configure_demo_finetuning(first_stage: Config) -> Config:
    """Return the config that fine-tunes the demo's run, on the same data and devices."""
    assert first_stage.out
    recipe = command_line.load_recipe({"recipe": "demo-finetune"}, FOLDER, configure, trains=True)
    rules = settings.get_rules(Config)
    inherited_groups = ("data", "device", "processes", "by_hand", "speed")
    flags = {
        name: getattr(first_stage, name)
        for name in settings.get_given_names(first_stage)
        if rules[name].group in inherited_groups or name in ("replicas", "workers")
    }
    flags["checkpoint"] = first_stage.out
    flags["out"] = first_stage.out / "finetune"
    return replace(configure(flags=flags, recipe=recipe), command=first_stage.command)
