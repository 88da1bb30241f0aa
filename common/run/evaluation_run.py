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
    """An app calls `note` with its data, scores it inside `open`, and there calls `finish`."""

    def __init__(self, app: str, packages: Sequence[str], group: ProcessGroup) -> None:
        """`packages` are those whose versions the summary lists."""
        self._app = app
        self._packages = packages
        self._group = group
        self.warnings = group.warnings
        self.overlap = Overlap()
        self._identity: dict[str, str] | None = None  # of the data, if a verdict is wanted
        self._start_time = time.perf_counter()

    def note(self, data: ScoredData) -> None:
        """Keep the data's warnings, and its count of examples that the weights have trained on.

        Both go into the summary.
        """
        self.warnings += data.warnings
        self.overlap = data.overlap

    def compare_with_recipe(self, val: Mapping[str, str], classes: Sequence[str] = ()) -> None:
        """Have `finish` compare the scores with those that the recipe expects.

        `val` has, by file name, a text that identifies each scored file's content and label. With
        the `classes`, it tells whether this is the recipe's data. This is for weights from
        elsewhere, since weights that were trained here were judged at the end of their training.
        """
        self._identity = fingerprints.compute_identity({"val": dict(val)}, classes)

    @contextmanager
    def open(
        self, config: RunConfig, log_file: Path | None = None, **options: Any
    ) -> Iterator[Log]:
        """Lock --out, if there is one, and yield the log, which gets the `options`."""
        is_main = self._group.is_main
        with run_folder.lock_evaluation_folder(config, self._app, is_main=is_main) as out:
            self._config = config
            self.out = out
            if log_file is None and out:
                log_file = out / run_folder.LOG
            yield Log(log_file, active=is_main, **options)

    def finish(
        self,
        metrics: Mapping[str, Any],
        examples: int,
        weights_sha256: str,
        sections: Callable[[], Mapping[str, str]],
        details: Mapping[str, Any] | None = None,
        passes: int = 1,
    ) -> str:
        """Write the report and the summary, and return the scores as text for the console.

        `sections` makes the report's sections, and `details` are the app's own keys of the summary.
        Each example went through the network `passes` times.
        """
        # The recipe's expected scores count only after a call of `compare_with_recipe`.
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
            seconds=time.perf_counter() - self._start_time,
            weights_sha256=weights_sha256,
            identity=self._identity if expected else None,
            overlap=self.overlap,
        )
        if self.out:
            run_folder.write_result(self.out, summary.add(details or {}), expected, sections())
        lines = [summaries.describe(summary)]
        if expected:
            lines.append(expected.describe())
        return "\n".join(lines)
