"""The protocol of the eval command, which writes files only if it is given --out."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from common.data import fingerprints
from common.data.seen import Overlap
from common.logging import Log
from common.protocols import ProcessGroup, RunConfig, ScoredData
from common.run import run_folder, summaries, verdict


class EvaluationRun:
    def __init__(self, app: str, packages: Sequence[str], group: ProcessGroup) -> None:
        self._app, self._packages, self._group = app, packages, group
        self.warnings = group.warnings
        self.overlap = Overlap()
        self._identity: dict[str, str] | None = None
        self._started = time.perf_counter()

    def note(self, data: ScoredData) -> None:
        """Take what the summary says about the data."""
        self.warnings, self.overlap = self.warnings + data.warnings, data.overlap

    def compare_with_recipe(self, val: Mapping[str, str], classes: Sequence[str] = ()) -> None:
        """Ask for a verdict, given the scored files' index. A run of ours has its own already."""
        self._identity = fingerprints.compute_identity({"val": dict(val)}, classes)

    @contextmanager
    def open(
        self, config: RunConfig, log_file: Path | None = None, **options: Any
    ) -> Iterator[Log]:
        """Lock --out, if there is one, and return the log."""
        with run_folder.evaluation_folder(config, self._app, self._group.is_main) as out:
            self._config, self.out = config, out
            file = log_file or (out / run_folder.LOG if out else None)
            yield Log(file, active=self._group.is_main, **options)

    def finish(
        self,
        metrics: Mapping[str, Any],
        examples: int,
        weights_sha256: str,
        sections: Callable[[], Mapping[str, str]],
        details: Mapping[str, Any] | None = None,
        passes: int = 1,
    ) -> str:
        """Write the report and the summary, and return the scores as text for the console."""
        expected = verdict.narrow_to_scoring(self._config) if self._identity else None
        summary = summaries.summarise(
            replace(self._config, expected=expected),
            self._app,
            self._packages,
            device=self._group.device_name,
            processes=self._group.size,
            warnings=self.warnings,
            sizes={"val": examples},
            metrics=metrics,
            samples=examples * passes,
            seconds=time.perf_counter() - self._started,
            weights_sha256=weights_sha256,
            identity=self._identity if expected else None,
            overlap=self.overlap,
        )
        if self.out:
            run_folder.write_result(self.out, summary.add(details or {}), expected, sections())
        return summaries.describe(summary) + (f"\n{expected.describe()}" if expected else "")
