"""What a run takes from its own checkpoint when it resumes, and what must not have changed."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from common import checkpoints, settings
from common.errors import UsageError
from common.manifests import Manifest
from common.protocols import RunConfig
from common.run import run_folder
from common.settings import Config


def read_saved_settings(config: RunConfig, app: str) -> dict[str, Any]:
    """Return the settings of the run in --out, or {} if that has no checkpoint of this app.

    The checkpoint's values win over those of config.yaml, which a user can edit.
    """
    assert config.out
    manifest = checkpoints.find_manifest(config.out)
    if manifest is None or manifest.app != app or not manifest.has_settings:
        return {}
    in_config_file = run_folder.read_settings(config.out, app) or {}
    return {**in_config_file, **manifest.settings}


def restore_settings(
    config: Config, saved_settings: Mapping[str, Any], from_starting_weights: Iterable[str]
) -> Config:
    """Give a run that resumes its saved values of the settings with `kept_on_resume=True`.

    If it began from other weights, it also gets back the settings that it took
    `from_starting_weights`, since those weights are not read again.
    """
    names = [name for name, rule in settings.get_rules(config).items() if rule.kept_on_resume]
    if settings.get_starting_weights(config):
        names += from_starting_weights
    return settings.resolve(config, checkpoint=settings.pick(saved_settings, names))


def check_same_training(
    config: RunConfig,
    manifest: Manifest,
    data_identity: Mapping[str, Any],
    describe_change: Callable[[str], str] = lambda _split: "",
) -> None:
    """Refuse to resume a checkpoint with settings or data that would train something else.

    `describe_change` says how the files of a split have changed.
    """
    # A setting that is newer than the checkpoint had its default then.
    defaults = settings.to_dict(type(config)(), only_training=True)
    before = defaults | manifest.settings
    changes = [
        f"{settings.flag(name)} {before[name]} (now {value})"
        for name, value in settings.to_dict(config, only_training=True).items()
        if before[name] != value
    ]
    changes += _list_data_changes(manifest, data_identity, describe_change, config.epochs)
    if changes:
        raise UsageError(
            f"{config.out} holds a run with {'; '.join(changes)}. Restore that to resume it, or "
            f"choose another --out (with --checkpoint {config.out} to start from its weights)."
        )


def _list_data_changes(
    manifest: Manifest, now: Mapping[str, Any], describe_change: Callable[[str], str], epochs: int
) -> list[str]:
    """Describe how the data's identity differs `now` from that in a checkpoint's manifest."""
    before = manifest.training.data
    changed_keys = {key for key in before if before[key] != now.get(key)}
    changes = []
    if "reading" in changed_keys:  # the flags that say how files are decoded
        changes.append(f"{before['reading']} (now {now['reading']})")
    if changed_keys - {"reading", "val_contents"}:
        detail = describe_change("train") or f"{before['train']} files, now {now['train']}"
        changes.append(f"other training files or classes ({detail})")
    # With no epoch left, the new validation files are scored and nothing is mixed.
    has_epochs_left = manifest.training.epoch + 1 < epochs
    if "val_contents" in changed_keys and has_epochs_left:
        detail = describe_change("val") or "their contents differ"
        changes.append(f"other validation files ({detail})")
    return changes
