"""Making a run's summary, and formatting it for the console."""

import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from common import machine, settings
from common.data.seen import Overlap
from common.files import hide_absolute_paths
from common.metrics import flatten_scores
from common.protocols import RunConfig
from common.run.run_folder import REPORT, SUMMARY
from common.run.summary_record import Summary
from common.run.verdict import judge


def summarise(
    config: RunConfig,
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
    warnings: Sequence[str] = (),
    identity: Mapping[str, str] | None = None,
    overlap: Overlap = Overlap(),
) -> Summary:
    """Return the summary of a complete run, with its verdict.

    `sizes` has the number of examples in each split, and `identity` their digests. `samples` went
    through the network in that many `seconds`.

    The verdict says whether the `metrics` reach the scores that the recipe expects. `packages` are
    those whose versions are listed. `overlap` counts the validation examples that the weights had
    trained on.
    """
    training = settings.to_dict(config, only_training=True)
    expected = config.expected
    # A departure is a way in which the run's settings or data differ from the recipe's.
    verdict, departures = judge(expected, training, sizes, metrics, identity)
    stored: dict[str, Any] = {
        "app": app,
        "recipe": config.name,
        "status": "complete",
        "data": config.data_name,
        "metrics": dict(metrics),
        "examples": sizes["val"] if metrics else 0,
        "seen": overlap._asdict(),
        "throughput": round(samples / seconds, 2),
        "seconds": round(seconds, 1),
        "weights_sha256": weights_sha256,
    }
    if identity:
        stored["data_identity"] = dict(identity)
    stored |= {
        # Whether the expected scores are "published" ones or the recipe's own "baseline".
        "figure": expected.kind if expected else None,
        "verdict": verdict,
        "departures": [hide_absolute_paths(text) for text in departures],
        "warnings": [hide_absolute_paths(text) for text in (*warnings, *overlap.warnings())],
        "command": format_command(config),
        "versions": machine.find_versions(packages),
        "hardware": {**machine.describe_hardware(), "device": device, "processes": processes},
    }
    return Summary.read(stored, Path(SUMMARY))


def format_command(config: RunConfig) -> str:
    """Return the run's command line without absolute paths, which may name a user or a patient."""
    words = [f".../{Path(word).name}" if os.path.isabs(word) else word for word in config.command]
    return hide_absolute_paths(shlex.join(words))


def _format_scores(summary: Summary) -> str:
    """Return the scores and what they were measured on. Scores by label get a line each."""
    scores = flatten_scores(summary.metrics)
    if not scores:
        return "Not scored"
    has_scores_by_label = len(scores) != len(summary.metrics)
    separator = "\n" if has_scores_by_label else "  "
    text = separator.join(f"{name} {value:.4f}" for name, value in scores.items())
    data = "the generated sample" if summary.data == "sample" else summary.data
    return f"{text}  on {summary.examples} examples of {data}"


def describe(summary: Summary) -> str:
    """Format the scores and the verdict for the console."""
    lines = [_format_scores(summary)]
    # Validation examples that the weights had trained on may have been left out of the score.
    overlap_counts = summary.seen or {}
    lines += Overlap(left_out=overlap_counts.get("left_out", 0)).notes()
    if summary.verdict:
        lines.append(f"Verdict: {summary.verdict}")
        lines += [f"  {departure}" for departure in summary.departures]
    lines += [f"Warning: {text}" for text in summary.warnings]
    return "\n".join(lines)


def format_conclusion(
    config: RunConfig, summary: Summary, checkpoint_folder: str, export: Path
) -> str:
    """Format the end of a training's output: its scores, and where its files are.

    `checkpoint_folder` names the run's subfolder of checkpoints, and `export` is the export's
    folder.
    """
    assert config.out
    out = shorten_path(config.out)
    export = shorten_path(export)
    lines = [
        f"\n{describe(summary)}",
        f"Report:       {out / REPORT}",
        f"Checkpoints:  {out / checkpoint_folder}",
        f"Export:       {export}",
        f"Use it:       {find_program_name()} predict FILES "
        f"--checkpoint {shlex.quote(str(export))}",
    ]
    if config.dataset == "sample":
        lines.append(f"The sample:   {config.data}")
    return "\n".join(lines)


def find_program_name() -> str:
    """Return the command that the user started the app with.

    An installed command's name is also put into the environment, where child processes find it.
    """
    name = Path(sys.argv[0]).name
    if name.startswith("reprise-"):
        os.environ["REPRISE_PROGRAM"] = name
    return os.environ.get("REPRISE_PROGRAM", "bash run.sh")


def shorten_path(path: Path) -> Path:
    """Return a path relative to the working folder, if it lies below that."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
