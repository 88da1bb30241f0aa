"""Training from Python, as in a notebook."""

import json
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import settings, signals
from common.errors import UsageError
from common.run import run_folder
from pytorch_fixres_npu import cli
from pytorch_fixres_npu.config import Config

Place = str | os.PathLike[str]


@dataclass(frozen=True)
class Result:
    folder: Path
    export: Path  # for `Classifier`
    report: Path
    metrics: dict[str, float]
    summary: dict[str, Any]  # all of summary.json


def _to_command_line(flags: dict[str, Any]) -> list[str]:
    """Return the words of a train command with these flags. A name that is no flag is refused."""
    known_names = settings.get_spellings(Config)
    words = ["train"]
    for name, value in flags.items():
        if name not in known_names:
            hint = settings.suggest_nearest(name, known_names)
            raise UsageError(f"train() has no setting {name}.{hint}")
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        words.append(f"{settings.flag(name)}={text}")
    return words


def train(
    data: Place, out: Place = "runs/own-data", *, recipe: Place = "own-data", **flags: Any
) -> Result:
    """Train on `data` as the train command does, or resume the run in `out`.

    `flags` are that command's, as in budget=0. Bad input raises `common.errors.UsageError`.
    """
    if "seeds" in flags:
        raise UsageError("train() makes one run. Call it once for each seed.")
    words = _to_command_line({"data": data, "out": out, "recipe": recipe} | flags)
    # The command changes the warning filters and the signal handlers, which are the caller's.
    with warnings.catch_warnings(), signals.restore_handlers_afterwards():
        cli.start(words)
    folder = Path(out).expanduser().absolute()
    summary = run_folder.require_summary(folder)
    return Result(
        folder=folder,
        export=folder / run_folder.EXPORT,
        report=folder / run_folder.REPORT,
        metrics=dict(summary.metrics),
        summary=json.loads(json.dumps(summary.stored)),  # as plain dicts
    )
