"""A run's folder: its lock, its settings and its summary."""

import dataclasses
import json
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from common import checkpoints, machine, processes, report, settings
from common.errors import Stopped, UsageError
from common.files import read_text, write_json, write_text
from common.metrics import flat
from common.settings import Config
from common.verdict import Expected, judge

CONFIG, SUMMARY, REPORT, LOG, EXPORT = (
    "config.yaml",
    "summary.json",
    "report.html",
    "log.json",
    "export",
)
_ABSOLUTE_PATH = re.compile(r"""(?<![^\s=("'])/(?:(?:(?! -)[^/\n])*[^/\s]/)*""")


def _header(app: str, command: str) -> str:
    return f"# Every setting of this {app} {command} run. Valid as --recipe.\n"


def stored_settings(out: Path, app: str, command: str = "train") -> dict[str, Any] | None:
    """The settings in a folder's config.yaml, if this app's `command` wrote it."""
    if not (out / CONFIG).is_file():
        return None
    text = read_text(out / CONFIG)
    try:
        return dict(yaml.safe_load(text)) if text.startswith(_header(app, command)) else None
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise UsageError(f"{out / CONFIG} is no longer valid YAML. Undo the edit.") from error


def write_settings(config: Any, app: str, command: str) -> None:
    values = settings.plain(config)
    if config.dataset:
        values["data"] = None  # the data set's name finds it on any machine
    if config.expected:
        values["expected"] = dataclasses.asdict(config.expected)
    text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True, default_flow_style=None)
    write_text(config.out / CONFIG, _header(app, command) + text)


@contextmanager
def claim(out: Path, app: str, command: str, also_writes: Iterable[str] = ()) -> Iterator[None]:
    """Hold a folder for this process. The system drops the lock when the process ends."""
    if stored_settings(out, app, command) is None:
        for name in (CONFIG, SUMMARY, REPORT, *also_writes):
            if (out / name).exists():
                raise UsageError(
                    f"{out / name} was not written by {app}'s {command}. Choose another --out."
                )
    out.mkdir(parents=True, exist_ok=True)
    lock = FileLock(out / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise UsageError(f"a live run is using {out}. Stop it, or choose another --out.") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def scoring(config: Any, app: str, leads: bool) -> Iterator[Path | None]:
    """The folder that this rank writes an evaluation to, if there is one."""
    if not (config.out and leads):
        yield None
        return
    with claim(config.out, app, "eval"):
        write_settings(config, app, "eval")
        yield config.out


def check_same_training(config: Any, manifest: Mapping[str, Any], data: Mapping[str, Any]) -> None:
    """Refuse to resume a checkpoint with settings or data that would train something else."""
    # A setting that is newer than the checkpoint had its default then.
    before = settings.plain(type(config)(), only_training=True) | manifest["settings"]
    changes = [
        f"{settings.flag(name)} {before[name]} (now {value})"
        for name, value in settings.plain(config, only_training=True).items()
        if before[name] != value
    ]
    if manifest["data"] != data:
        changes.append(
            f"other training files or classes ({manifest['data']['train']} files, "
            f"now {data['train']})"
        )
    if changes:
        raise UsageError(
            f"{config.out} holds a run with {'; '.join(changes)}. Restore that to resume it, or "
            f"choose another --out (with --checkpoint {config.out} to start from its weights)."
        )


def with_replicas(config: Config, processes: int) -> Config:
    replicas = config.replicas or processes
    if replicas % processes:
        raise UsageError(
            f"this training is for {replicas} replicas, which {processes} processes cannot share. "
            f"Use a --nproc that divides {replicas}, or start a run with --replicas {processes}."
        )
    return dataclasses.replace(config, replicas=replicas)


def is_finished(out: Path, export: Path, last: Mapping[str, Any], examples: int | None) -> bool:
    """Whether summary, report and export are there, and are those of the `last` manifest."""
    summary, digest = read_summary(out), last["weights_sha256"]
    return (
        summary.get("status") == "complete"
        and summary["weights_sha256"] == digest
        and examples in (None, summary["examples"])
        and (out / REPORT).exists()
        and checkpoints.is_export_of(export, last["app"], digest)
    )


def without_absolute_paths(text: str) -> str:
    return _ABSOLUTE_PATH.sub(".../", text)


def summarise(
    config: Any,
    app: str,
    packages: Sequence[str],
    *,
    device: str,
    processes: int,
    sizes: Mapping[str, int],
    metrics: Mapping[str, Any],
    samples: int,
    seconds: float,
    weights_sha256: str | None,
    trained: bool = True,
    warnings: Sequence[str] = (),
) -> dict[str, Any]:
    """summary.json. Only a run that `trained` is judged against its recipe."""
    training = settings.plain(config, only_training=True)
    verdict, departures = judge(config.expected if trained else None, training, sizes, metrics)
    words = [f".../{Path(w).name}" if os.path.isabs(w) else w for w in config.command]
    return {
        "app": app,
        "recipe": config.name,
        "status": "complete",
        "data": config.dataset or (config.data or config.images).name,
        "metrics": dict(metrics),
        "examples": sizes["val"] if metrics else 0,
        "throughput": round(samples / seconds, 2),
        "seconds": round(seconds, 1),
        "weights_sha256": weights_sha256,
        "verdict": verdict,
        "departures": [without_absolute_paths(text) for text in departures],
        "warnings": [without_absolute_paths(text) for text in warnings],
        "command": without_absolute_paths(shlex.join(words)),
        "versions": machine.versions(packages),
        "hardware": {**machine.hardware(), "device": device, "processes": processes},
    }


@processes.busy()
def write_result(
    out: Path, summary: Mapping[str, Any], expected: Expected | None, sections: Mapping[str, str]
) -> None:
    """The summary goes last, since it marks the run as finished."""
    report.write(out / REPORT, summary, expected, sections)
    write_json(out / SUMMARY, summary)


def read_summary(out: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((out / SUMMARY).read_bytes()))
    except (FileNotFoundError, TypeError, ValueError):
        return {}


@contextmanager
def recording_failure(out: Path, summary: Mapping[str, Any]) -> Iterator[None]:
    """Leave `summary`, marked as failed, if the block does not finish."""
    (out / SUMMARY).unlink(missing_ok=True)
    try:
        yield
    except (Exception, Stopped) as error:
        failure = {"status": "failed", "error": without_absolute_paths(str(error))}
        with suppress(OSError):  # the cause may be a full disk
            write_json(out / SUMMARY, {**summary, **failure, "verdict": None})
        raise


def describe(summary: Mapping[str, Any]) -> str:
    """The scores and the verdict, for the console."""
    metrics = flat(summary["metrics"])
    gap = "  " if len(metrics) == len(summary["metrics"]) else "\n"
    scores = gap.join(f"{name} {value:.4f}" for name, value in metrics.items())
    data = "the generated sample" if summary["data"] == "sample" else summary["data"]
    lines = [f"{scores}  on {summary['examples']} examples of {data}" if scores else "Not scored"]
    if summary["verdict"]:
        lines += [f"Verdict: {summary['verdict']}", *(f"  {d}" for d in summary["departures"])]
    lines += [f"Warning: {text}" for text in summary.get("warnings", ())]
    return "\n".join(lines)


def conclusion(config: Any, summary: Mapping[str, Any], group: str, export: Path) -> str:
    """The last words of a training: its scores, and where its files are."""
    out, export = shown(config.out), shown(export)
    lines = [
        f"\n{describe(summary)}",
        f"Report:       {out / REPORT}",
        f"Checkpoints:  {out / group}",
        f"Export:       {export}",
        f"Use it:       {program()} predict FILES --checkpoint {shlex.quote(str(export))}",
    ]
    if config.dataset == "sample":
        lines.append(f"The sample:   {config.data}")
    return "\n".join(lines)


def program() -> str:
    """How the user started the app. Ranks learn it from the environment."""
    name = Path(sys.argv[0]).name
    if name.startswith("reprise-"):
        os.environ["REPRISE_PROGRAM"] = name
    return os.environ.get("REPRISE_PROGRAM", "bash run.sh")


def shown(path: Path) -> Path:
    """A path as the user would type it."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
