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
    """Return the config with the saved values of those settings that a resumed run keeps.

    These are the settings that are declared with `kept_on_resume=True`. A run that began from other
    weights also gets back those named in `from_starting_weights`: it took them from those weights,
    which are not read again.
    """
    names = [name for name, rule in settings.get_rules(config).items() if rule.kept_on_resume]
    if settings.get_starting_weights(config):
        names += from_starting_weights
    # The keyword names the values' source. What flags or a recipe have given still wins.
    return settings.resolve(config, checkpoint=settings.pick(saved_settings, names))


def check_same_training(
    config: RunConfig,
    manifest: Manifest,
    data_identity: Mapping[str, Any],
    describe_change: Callable[[str], str] = lambda _split: "",
) -> None:
    """Refuse to resume a checkpoint with settings or data that would train something else.

    `manifest` is the checkpoint's, and `data_identity` has the counts and digests of the present
    data. `describe_change` takes a split's name and says how its files have changed, or returns "".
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
    """Return a phrase for each change of the data that forbids resuming from a checkpoint.

    `now` has the present data's counts and digests, to compare with those in the `manifest`.
    `describe_change` is as for `check_same_training`, and `epochs` is the run's whole length.
    """
    # "train" counts the training files, and "val_contents" is a digest of the validation files.
    # Every key besides that digest and "reading" counts as a part of the training data.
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
