"""Taking the YAML files and the scripts' flags of the reference, Huawei's own SLB example.

There one file serves train.py, eval.py and export.py, and each of them takes all its keys as flags.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common import settings
from common.cli import recipes
from common.errors import UsageError
from mindspore_slb.config import Config

# They stand in users' files, and the reference's SLB scripts never read them.
_UNREAD_KEYS = frozenset(
    """
    enable_modelarts data_url train_url checkpoint_url enable_profiling load_path infer_label
    lars_epsilon lars_coefficient fp32_ckpt run_eval eval_dataset_path parameter_server
    save_best_ckpt eval_start_epoch eval_interval enable_cache cache_session_id device_id ckpt_file
    network_dataset save_graphs save_graphs_path result_path label_path pretrain_epoch_size
    all_reduce_fusion_config
    """.split()  # noqa: SIM905
)
_TRANSFORMS_BY_DATASET = {"cifar10": "cifar10", "imagenet2012": "imagenet"}


def read_recipe(schema: type, path: Path) -> dict[str, Any]:
    """Return the settings in a recipe or in a YAML file of the reference.

    `schema` is the config's class. Keys that the reference never reads are not settings, and the
    result lists their names under "unused". Only the file's first YAML document counts, since the
    reference's later ones are help texts.
    """
    written = recipes.read_yaml(path, first_of_several=True)
    unread = [key for key in written if key.lower().replace("-", "_") in _UNREAD_KEYS]
    used = {key: value for key, value in written.items() if key not in unread}
    values = translate_dataset(recipes.convert_settings(schema, used, path))
    if unread:
        values["unused"] = tuple(unread)
    return values


def translate_dataset(values: dict[str, Any]) -> dict[str, Any]:
    """Return the settings with the `transforms` that their `dataset` implies in the reference.

    Transforms that the settings give themselves are kept.
    """
    dataset = values.get("dataset")
    if dataset not in _TRANSFORMS_BY_DATASET:
        return values
    translated = {"transforms": _TRANSFORMS_BY_DATASET[dataset], **values}
    if dataset == "imagenet2012":
        translated["dataset"] = None  # it cannot be downloaded
    return translated


def translate_checkpoint(values: dict[str, Any]) -> dict[str, Any]:
    """Return the settings with the reference's `checkpoint_file_path` renamed to `checkpoint`.

    If both are given, `checkpoint` keeps its value.
    """
    translated = dict(values)
    path = translated.pop("checkpoint_file_path", None)
    if path:
        translated.setdefault("checkpoint", path)
    return translated


def drop_keys_of_other_scripts(
    recipe: dict[str, Any], command: str, script: str | None
) -> dict[str, Any]:
    """Return the recipe without the keys that are meant for another of the reference's scripts.

    A training would otherwise start from the checkpoint that is named there for eval.py.
    `script` is the entry script that was called, if one was.
    """
    dropped = set()
    if command == "train":
        dropped |= {"checkpoint_file_path", "height", "width"}
    if script != "export.py":
        dropped.add("file_name")
    return {name: value for name, value in recipe.items() if name not in dropped}


def drop_unused_flags(argv: Sequence[str], groups: list[str]) -> tuple[list[str], list[str]]:
    """Remove from a script's command line the flags that have no effect on its command.

    Those are the flags that the reference never reads, and the flags of settings outside `groups`,
    the groups of settings that the command takes. It returns the remaining words, and the names of
    the removed flags.
    """
    unused_names = set(_UNREAD_KEYS)
    for name, rule in settings.get_rules(Config).items():
        if rule.group not in groups:
            unused_names.update([name, *rule.aliases])
    remaining_words = []
    dropped_names = []
    words = iter(argv)
    for word in words:
        name, equals_sign, _ = word.removeprefix("--").replace("-", "_").partition("=")
        if not word.startswith("--") or name not in unused_names:
            remaining_words.append(word)
            continue
        dropped_names.append(name)
        if not equals_sign:  # its value is the next word
            value = next(words, "")
            if value.startswith("--"):
                raise UsageError(f"{word} takes a value, not {value}.")
    return remaining_words, dropped_names
