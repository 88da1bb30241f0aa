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


def train(
    data: Place, out: Place = "runs/own-data", *, recipe: Place = "own-data", **flags: Any
) -> Result:
    """Train on `data` as the train command does, or resume the run in `out`.

    `flags` are that command's, as in budget=0. Bad input raises `common.errors.UsageError`.
    """
    words, known = ["train"], settings.get_spellings(Config)
    if "seeds" in flags:
        raise UsageError("train() makes one run. Call it once for each seed.")
    for name, value in ({"data": data, "out": out, "recipe": recipe} | flags).items():
        if name not in known:
            raise UsageError(
                f"train() has no setting {name}.{settings.suggest_nearest(name, known)}"
            )
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        words.append(f"{settings.flag(name)}={text}")
    with warnings.catch_warnings(), signals.restoring_handlers():  # these are the caller's
        cli.start(words)
    folder = Path(out).expanduser().absolute()
    summary = run_folder.require_summary(folder)
    files = (folder / run_folder.EXPORT, folder / run_folder.REPORT)
    stored = json.loads(json.dumps(summary.stored))  # as plain dicts
    return Result(folder, *files, stored["metrics"], stored)
