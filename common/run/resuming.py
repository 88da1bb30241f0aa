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
    """Return the settings of the run in --out, or {} if that has no checkpoint of this app."""
    assert config.out
    manifest = checkpoints.find_manifest(config.out)
    if manifest is None or manifest.app != app or not manifest.has_settings:
        return {}
    return {**(run_folder.read_settings(config.out, app) or {}), **manifest.settings}


def restore_settings(config: Config, own: Mapping[str, Any], of_start: Iterable[str]) -> Config:
    """Take the `kept` settings from the run's `own`.

    After a warm start, the names `of_start` are taken too, since those weights are not read again.
    """
    names = [name for name, rule in settings.get_rules(config).items() if rule.kept_on_resume]
    if settings.get_starting_weights(config):
        names += of_start
    return settings.resolve(config, checkpoint=settings.pick(own, names))


def check_same_training(
    config: RunConfig,
    manifest: Manifest,
    data: Mapping[str, Any],
    describe: Callable[[str], str] = lambda _split: "",
) -> None:
    """Refuse to resume a checkpoint with settings or data that would train something else.

    `describe` says how the files of a split have changed.
    """
    # A setting that is newer than the checkpoint had its default then.
    before = settings.to_dict(type(config)(), only_training=True) | manifest.settings
    changes = [
        f"{settings.flag(name)} {before[name]} (now {value})"
        for name, value in settings.to_dict(config, only_training=True).items()
        if before[name] != value
    ]
    changes += _data_changes(manifest, data, describe, config.epochs)
    if changes:
        raise UsageError(
            f"{config.out} holds a run with {'; '.join(changes)}. Restore that to resume it, or "
            f"choose another --out (with --checkpoint {config.out} to start from its weights)."
        )


def _data_changes(
    manifest: Manifest, now: Mapping[str, Any], describe: Callable[[str], str], epochs: int
) -> list[str]:
    before, changes = manifest.training.data, []
    changed = {key for key in before if before[key] != now.get(key)}
    if "reading" in changed:
        changes.append(f"{before['reading']} (now {now['reading']})")
    if changed - {"reading", "val_contents"}:
        detail = describe("train") or f"{before['train']} files, now {now['train']}"
        changes.append(f"other training files or classes ({detail})")
    # With no epoch left, the new validation files are scored and nothing is mixed.
    if "val_contents" in changed and manifest.training.epoch + 1 < epochs:
        changes.append(f"other validation files ({describe('val') or 'their contents differ'})")
    return changes
