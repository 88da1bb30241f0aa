"""Refusing settings that contradict each other, and flags that would have no effect.

`flags` are the settings that the command line gave. A problem is a message without its full stop.

The *search* is the training that chooses a level for each low-bit weight.
"""

from typing import Any

from common import settings
from common.errors import raise_problems
from common.run import run_folder
from mindspore_slb.config import FLOAT_FOLDER, NO_BOOST, Config

# The flags of `benchmark --checkpoint`, which times exported files and no training.
_FILE_BENCHMARK_FLAGS = {
    "checkpoint",
    "device",
    "batch_size",
    "benchmark_steps",
    "benchmark_warmup_steps",
}


def check(config: Config, command: str, flags: dict[str, Any]) -> None:
    """Raise one `UsageError` with all problems, if there are any."""
    problems = _find_source_problems(config, command)
    problems += _find_folder_problems(config)
    problems += _find_benchmark_problems(config, command, flags)
    problems += _find_training_problems(config, command, flags)
    for name, reason in _explain_settings_without_effect(config).items():
        default = getattr(Config, name)
        if name in flags and flags[name] != default:
            problems.append(f"{settings.flag(name)} has no effect {reason}. Leave it out")
    raise_problems(problems)


def _find_source_problems(config: Config, command: str) -> list[str]:
    """Return the problems with the flags that name the weights and the data to start from."""
    problems = []
    weight_flags = settings.get_starting_weights(config)
    if len(weight_flags) > 1:
        problems.append(f"{' and '.join(weight_flags)} exclude each other. Give one")
    if command == "train" and not config.data and not config.dataset:
        problems.append("train needs --data DIR, or a --recipe that names data to download")
    return problems


def _find_folder_problems(config: Config) -> list[str]:
    """Return a problem if --checkpoint-path is no plain name, or one that the run itself uses."""
    name = config.checkpoint_path
    is_plain_name = "/" not in name and not name.startswith(".")
    if not is_plain_name or name in (run_folder.EXPORT, "tensorboard"):
        return [f"--checkpoint-path is one folder's name, not {name}. Its place is --output-path"]
    # Under --pretrained, the float fine-tuning before a search writes a subfolder of this name.
    if name == FLOAT_FOLDER and config.pretrained:
        return ["--checkpoint-path float is where the float stage goes. Choose another"]
    return []


def _find_benchmark_problems(config: Config, command: str, flags: dict[str, Any]) -> list[str]:
    """Return the problems with the flags of benchmark.

    With --checkpoint it times exported files and not a training, so it then takes few other flags.
    """
    problems = []
    if config.compare and config.nproc > 1:
        problems.append("--compare times one process. Leave out --nproc")
    if config.compare and config.profile:
        problems.append("--profile traces one network. Leave out --compare")
    names_weights = not flags.keys().isdisjoint({"checkpoint", "pretrained", "classes"})
    is_valid_file_benchmark = (
        "checkpoint" in flags
        and flags.keys() <= _FILE_BENCHMARK_FLAGS
        and config.device in ("auto", "cpu")
    )
    if command == "benchmark" and names_weights and not is_valid_file_benchmark:
        problems.append(
            "benchmark times a checkpoint's files in one process on the CPU. Give --checkpoint "
            "with no more than --batch-size and the numbers of steps"
        )
    return problems


def _find_training_problems(config: Config, command: str, flags: dict[str, Any]) -> list[str]:
    """Return the problems with the settings of the search, the optimiser and the run's length."""
    problems = []
    if config.t_start_time >= config.t_end_time:
        problems.append(f"--t-start-time {config.t_start_time} must come before --t-end-time")
    if config.search == "latent" and not config.is_float and config.optimizer != "AdamW":
        problems.append("--search latent needs --optimizer AdamW")
    if config.boost_mode != NO_BOOST and (config.optimizer == "AdamW" or config.pretrained):
        problems.append("--boost-mode takes neither AdamW nor --pretrained. Leave it out")
    # `origins` says where each setting that is not at its default came from.
    are_epochs_given = "epochs" in config.origins
    # A budget plans the number of epochs, but only for a training under --pretrained.
    has_recipe_budget = config.origins.get("budget") == "recipe"
    has_length = bool(config.pretrained) or are_epochs_given  # planned by the budget, or given
    if command == "train" and has_recipe_budget and not has_length:
        problems.append(
            "the recipe's budget plans a training under --pretrained alone. Give that, or --epochs"
        )
    if "budget" in flags and are_epochs_given:
        problems.append("--budget chooses the number of epochs. Leave out either it or --epochs")
    return problems


def _explain_settings_without_effect(config: Config) -> dict[str, str]:
    """Map each setting that cannot affect this run to the reason, such as "with AdamW".

    A recipe may hold them for its other variants, but as flags they are mistakes. Of two reasons
    for one setting, the later one is given.
    """
    reasons: dict[str, str] = {}

    def add(reason: str, *names: str) -> None:
        reasons.update(dict.fromkeys(names, reason))

    has_starting_weights = bool(settings.get_starting_weights(config))
    if config.is_float:
        rules = settings.get_rules(Config)
        search_settings = [name for name, rule in rules.items() if rule.group == "search"]
        add("with --quant-type float", *search_settings, "score_init", "search", "float_epochs")
    if config.pretrained:
        add("with --pretrained", "score_init", "conv_init", "dense_init")
    else:
        add("without --pretrained", "budget", "float_epochs", "distill", "teacher")
    if config.search == "latent":
        add("with --search latent", "score_init")
    if config.optimizer == "Momentum":
        add("with Momentum", "search_lr")
    else:
        add("with AdamW", "momentum")
    if config.transforms == "cifar10":
        add("with --transforms cifar10", "crop_fraction")
    is_float_warm_start = config.is_float and has_starting_weights
    if not config.pretrained and not is_float_warm_start:
        add("without trained float weights", "frozen_stages", "freeze_bn")
    if not config.has_a8:
        add("without A8", "act_quant_delay")
    if not config.is_float and config.search == "scores" and config.score_init == "normal":
        add("on scores without --score-init conv_init", "conv_init")
    if config.t_schedule == "step":
        add("with --t-schedule step", "t_factor")
    else:
        add("with --t-schedule epoch", "t_end_val")
    if not config.pre_trained:
        add("without --pre-trained", "has_trained_epoch")
    if not has_starting_weights:
        add("without weights to start from", "filter_weight")
    if not config.file_name:
        add("without --file-name", "file_format")
    return reasons
