"""A run's folder: its lock, its settings and its result files."""

import dataclasses
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from common import editable_files, settings, upgrade, watchdog, yaml_files
from common.errors import UsageError
from common.files import hide_absolute_paths, read_text, write_json
from common.manifests import Manifest
from common.protocols import RunConfig
from common.records import DamagedError
from common.run import exports, report
from common.run.summary_record import Summary
from common.run.verdict import Expected
from common.signals import Stopped

CONFIG = "config.yaml"
SUMMARY = "summary.json"
REPORT = "report.html"
LOG = "log.json"
EXPORT = "export"


def _format_header(app: str, command: str) -> str:
    """Return the first line of config.yaml, by which a folder is known as this command's."""
    return f"# Every setting of this {app} {command} run. Valid as --recipe.\n"


def read_settings(out: Path, app: str, command: str = "train") -> dict[str, Any] | None:
    """Return the settings in a folder's config.yaml, if this app's `command` wrote it."""
    return _read_settings(out, re.escape(app), re.escape(command))


def read_settings_of_any_app(out: Path) -> dict[str, Any] | None:
    """Return the settings in a folder's config.yaml, if any command of any app wrote it."""
    return _read_settings(out, r"\w+", r"\w+")


def _read_settings(out: Path, app_pattern: str, command_pattern: str) -> dict[str, Any] | None:
    """Return the settings in config.yaml, or None unless its header matches the patterns.

    The patterns are regular expressions for the app and the command that the header names. Settings
    that an earlier release named otherwise get today's names.
    """
    if not (out / CONFIG).is_file():
        return None
    text = read_text(out / CONFIG)
    # The header, with patterns in the place of its two names, serves as a regular expression.
    header = _format_header(f"(?P<app>{app_pattern})", command_pattern).strip()
    matches = (re.fullmatch(header, line.strip()) for line in text.splitlines())
    match = next(filter(None, matches), None)
    if match is None:
        return None
    try:
        yaml_files.check_yaml_limits(text, out / CONFIG)
        return upgrade.upgrade_settings(dict(yaml.safe_load(text)), match["app"])
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise UsageError(f"{out / CONFIG} is no longer valid YAML. Undo the edit.") from error


def write_settings(config: RunConfig, app: str, command: str) -> None:
    """Write config.yaml, with the settings grouped by where their values came from."""
    assert config.out
    values = settings.to_dict(config)
    if config.dataset:
        values["data"] = None  # the data set's name finds it on any machine
    # An origin is a source such as the flags or the recipe. `ORIGINS` has a heading for each.
    by_origin = settings.group_by_origin(config, values)
    sections = {settings.ORIGINS[origin]: entries for origin, entries in by_origin.items()}
    if config.expected:
        sections["the recipe's expected scores"] = {"expected": dataclasses.asdict(config.expected)}
    text = _format_header(app, command)
    for title, entries in sections.items():
        text += f"\n# {title}\n{yaml.safe_dump(entries, sort_keys=False, allow_unicode=True)}"
    editable_files.write_keeping_edits(config.out / CONFIG, text.encode(errors="backslashreplace"))


@contextmanager
def lock(out: Path, app: str, command: str, also_writes: Iterable[str] = ()) -> Iterator[None]:
    """Lock the folder `out` during the block. The system drops the lock if the process dies.

    A folder that this app's `command` did not write is refused if it has a file that the run would
    replace: the settings, the summary, the report, or a name in `also_writes`.
    """
    if read_settings(out, app, command) is None:
        for name in (CONFIG, SUMMARY, REPORT, *also_writes):
            if (out / name).exists():
                raise UsageError(
                    f"{out / name} was not written by {app}'s {command}. Choose another --out."
                )
    out.mkdir(parents=True, exist_ok=True)
    file_lock = FileLock(out / ".lock")
    try:
        file_lock.acquire(timeout=0)
    except Timeout:
        raise UsageError(f"a live run is using {out}. Stop it, or choose another --out.") from None
    try:
        yield
    finally:
        file_lock.release()


@contextmanager
def lock_evaluation_folder(config: RunConfig, app: str, *, is_main: bool) -> Iterator[Path | None]:
    """Lock --out for an evaluation and yield it; yield None on other ranks or without --out."""
    if not (config.out and is_main):
        yield None
        return
    with lock(config.out, app, "eval"):
        write_settings(config, app, "eval")
        yield config.out


def is_finished(out: Path, export: Path, last: Manifest, examples: int | None) -> bool:
    """Return whether the summary, report and export exist and belong to the `last` checkpoint.

    If a number of `examples` is given, the summary must have scored that many.
    """
    summary = read_summary(out)
    return (
        summary is not None
        and summary.is_complete
        and summary.weights_sha256 == last.weights_sha256
        and examples in (None, summary.examples)
        and (out / REPORT).exists()
        and exports.is_export_of(export, last.app, last.weights_sha256)
    )


@watchdog.suspend_timeout()
def write_result(
    out: Path, summary: Summary, expected: Expected | None, sections: Mapping[str, str]
) -> None:
    """Write the report, then the summary, which marks the run as finished."""
    report.write(out / REPORT, summary, expected, sections)
    write_json(out / SUMMARY, summary.stored)


def read_summary(out: Path) -> Summary | None:
    """Return a folder's summary, or None if it has none that can be read."""
    try:
        return Summary.read(dict(json.loads((out / SUMMARY).read_bytes())), out / SUMMARY)
    except (FileNotFoundError, DamagedError, TypeError, ValueError):
        return None


def require_summary(out: Path) -> Summary:
    """Return the summary of a run that is known to have ended."""
    summary = read_summary(out)
    if summary is None:
        raise DamagedError(f"{out} is damaged: {SUMMARY} is missing or invalid.")
    return summary


def _write_unfinished(out: Path, summary: Mapping[str, Any], ending: BaseException) -> None:
    """Write the summary of a run that the exception `ending` has stopped or made fail.

    It has the keys of `summary` and a status. A rank also gets a signal when another has failed, so
    the status is "stopped" only if the whole run was asked to stop.
    """
    if isinstance(ending, Stopped) and watchdog.is_requested(ending):
        outcome = {"status": "stopped"}
    else:
        outcome = {"status": "failed", "error": hide_absolute_paths(str(ending))}
    with suppress(OSError):  # the cause may be a full disk
        write_json(out / SUMMARY, {**summary, **outcome, "verdict": None})


@contextmanager
def record_failure(out: Path, summary: Mapping[str, Any]) -> Iterator[None]:
    """Write `summary`, marked as failed or as stopped, if the block raises."""
    (out / SUMMARY).unlink(missing_ok=True)
    try:
        yield
    except (Exception, Stopped) as ending:
        _write_unfinished(out, summary, ending)
        raise


@contextmanager
def record_failure_of_parts(out: Path, app: str) -> Iterator[None]:
    """Like `record_failure`, for a folder that has a run for each seed or fold.

    A complete summary of all those runs is not replaced.
    """
    try:
        yield
    except (Exception, Stopped) as ending:
        summary = read_summary(out)
        if summary is None or not summary.is_complete:
            _write_unfinished(out, {"app": app}, ending)
        raise
