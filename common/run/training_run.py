"""The protocol of a training run. An app calls it, and keeps its own epoch loop."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from pathlib import Path
from typing import Any, Self

from common import checkpoints, settings, watchdog
from common.checkpoints import Checkpoint
from common.data import datasets, fingerprints
from common.errors import UsageError
from common.files import write_json
from common.logging import Log
from common.protocols import IndexedData, ProcessGroup, RunConfig, TrainingData
from common.run import exports, resuming, run_folder, summaries
from common.run.steps import POINT_KEYS, Steps
from common.run.summary_record import Summary
from common.run.training_state import TrainingState

CHECKPOINTS = "checkpoints"
_LOG_START = ".log-start.json"  # where the run's records begin, until a checkpoint says more


class TrainingRun:
    """Locks the run's folder, finds the checkpoint to resume from, and records how the run ends.

    Inside the `with` block every rank calls `is_finished`, `start`, and `end_epoch` for each of
    `epochs`, in which it tells `steps` of each step. The main rank then exports `last_checkpoint`
    and calls `finish`.
    """

    def __init__(
        self,
        app: str,
        packages: Sequence[str],
        config: RunConfig,
        data: TrainingData,
        group: ProcessGroup,
        progress: TrainingState,
        reserved: Iterable[str] = (CHECKPOINTS,),
        export_folder: Path | None = None,
        unused_settings: Collection[str] = (),
    ) -> None:
        """Set up a run. Nothing is read or written before the `with` block.

        `packages` are those whose versions the summary lists. `reserved` has the names that the app
        itself writes in the run's folder, so a folder that has them and is no run is refused.
        `unused_settings` have no effect in this run, and are not shown.
        """
        assert config.out
        self.config = config
        self._unused_settings = unused_settings
        self.data = data
        self.group = group
        self.progress = progress
        self.out = config.out
        self.export_folder = export_folder or config.out / run_folder.EXPORT
        self.checkpoint: Checkpoint | None = None  # the one to resume from
        self.log = Log(active=group.is_main)
        self._summary: Summary | None = None  # on the main rank, once the run is finished
        self.warnings: list[str] = []  # an app adds its own, for the summary
        self._app = app
        self._packages = packages
        self._reserved = reserved
        self._checkpoint_folder = CHECKPOINTS
        self._stack = ExitStack()
        # Until the last epoch is saved, a signal to stop waits for a checkpoint.
        self._signal_deferral = ExitStack()
        self._details: Mapping[str, Any] = {}

    def __enter__(self) -> Self:
        """Lock the run's folder on the main rank, and find the checkpoint to resume from."""
        with ExitStack() as stack:
            if self.group.is_main:
                stack.enter_context(run_folder.lock(self.out, self._app, "train", self._reserved))
            saved_settings = run_folder.read_settings(self.out, self._app)
            if saved_settings and saved_settings.get("seeds"):
                raise UsageError(f"{self.out} holds runs of several seeds. Give --seeds again.")
            self.group.barrier()
            self.checkpoint = checkpoints.find_latest(self.out, self._app, self.group.info)
            self._stack = stack.pop_all()  # nothing has failed, so the lock stays until `__exit__`
        return self

    def __exit__(self, *failure: Any) -> None:
        self._stack.__exit__(*failure)

    @property
    def summary(self) -> Summary:
        """The result. The main rank has it after `finish`, and all do if `is_finished` said so."""
        assert self._summary
        return self._summary

    def _describe_change(self, split: str) -> str:
        """Say how a split's files differ from those that the run began with, if it lists them."""
        before = fingerprints.read_file_list(self.out).get(split)
        if not before:
            return ""
        return fingerprints.describe_changes(before, self.data.list_files()[split])

    def is_finished(self, *, is_evaluated: bool = True) -> bool:
        """Return whether nothing is left to do. Refuses to resume with other settings or data.

        `is_evaluated` says whether the run scores a validation split.
        """
        last = self.checkpoint
        if last is None:
            return False
        identity = self.data.identity()
        resuming.check_same_training(self.config, last.manifest, identity, self._describe_change)
        summary = run_folder.read_summary(self.out)
        # A summary that stores no digest of the validation split is taken to match.
        if summary and summary.val_sha256 not in (None, self.val_sha256()):
            self.group.info("The validation files have changed, so the run is scored again.")
            return False
        examples = len(self.data.val) if is_evaluated else None
        if not run_folder.is_finished(self.out, self.export_folder, last.manifest, examples):
            return False
        self.group.info("This run is already finished. To train anew, choose another --out.")
        self._summary = summary
        self._checkpoint_folder = last.folder.parent.name
        return True

    def start(
        self,
        export_files: list[str],
        details: Mapping[str, Any],
        checkpoint_folder: str = CHECKPOINTS,
        log_file: Path | None = None,
        **log_options: Any,
    ) -> None:
        """Write the settings and open the log. From here on, a failure leaves a summary.

        `export_files` names the files of the final export, so that a place where they would
        replace the user's is refused now. `details` are the app's own keys of the summary.
        """
        exports.check_folder(self.export_folder, export_files)
        self._details = details
        self._checkpoint_folder = checkpoint_folder
        log_file = log_file or self.out / run_folder.LOG
        self.log = Log(log_file, self.out / "tensorboard", active=self.group.is_main, **log_options)
        self._stack.enter_context(closing(self.log))
        self.group.barrier()  # every rank has read the folder before the main one changes it
        if self.group.is_main:
            self._prepare_folder()
        self.steps = Steps(self.config, self.group, self.log, self.progress)
        # While epochs are left, a signal to stop is held back until `steps` has saved.
        if self.epochs():
            self._stack.enter_context(self._signal_deferral)
            self.steps.signals = self._signal_deferral.enter_context(
                watchdog.defer_stop_until_saved()
            )
        self.log.info(settings.describe(self.config, self._unused_settings))
        # `expected` has the scores that the recipe should reach, if it states any.
        if self.config.expected and self.group.is_main:
            self._announce_departures()

    def _prepare_folder(self) -> None:
        """Write the settings and the list of the data, and rewind the log. For the main rank."""
        run_folder.write_settings(self.config, self._app, "train")
        # If the run fails or is stopped from here on, this summary is written with that status.
        without_scores = self._summarise({})
        self._stack.enter_context(run_folder.record_failure(self.out, without_scores.stored))
        self._rewind_log()
        # Each checkpoint will store this record of the examples that its weights have seen.
        self.progress.record = self.data.record.to_bytes()
        is_new = self.checkpoint is None
        if is_new or not (self.out / fingerprints.FILE_LIST).exists():
            fingerprints.write_file_list(self.out, self.data.list_files())
        if isinstance(self.data, IndexedData):
            self.data.keep_in(self.out, is_new=is_new)

    def _announce_departures(self) -> None:
        """Say before training how the run differs from its recipe, if it does.

        Its score can then not be compared with the one that the recipe expects.
        """
        # The expected scores stand in for the run's own, which do not exist yet.
        departures = self._summarise(self.config.expected.metrics).departures
        if departures:
            opening = "This run departs from its recipe, so its score will not be comparable:"
            self.log.info("\n  ".join([opening, *departures]))

    def _rewind_log(self) -> None:
        """Drop what an earlier attempt logged after its last checkpoint, and redraw the curves."""
        progress = self.progress
        # `log_mark` is the position to cut the log back to. A checkpoint stores it. An attempt that
        # saved none has left the position of its start in this file.
        start_file = self.out / _LOG_START
        if not self.checkpoint and start_file.exists():
            progress.log_mark = json.loads(start_file.read_bytes())
        self.log.rewind(progress.log_mark, progress.seconds, is_start=not self.checkpoint)
        # TensorBoard gets all again: the scores of each epoch, and the points of the curves by
        # step.
        points = (dict(zip(POINT_KEYS, point, strict=True)) for point in progress.points)
        for values in (*progress.history, *points):
            self.log.add_events(values)
        if not self.checkpoint:
            write_json(start_file, self.log.get_position())

    def epochs(self) -> range:
        """Return the epochs that are left."""
        return range(self.progress.next_epoch, self.config.epochs)

    def show_progress(self, steps: int, per_step: int) -> AbstractContextManager[None]:
        """Return a context that shows the whole run's progress bar during the current epoch.

        An epoch has `steps` steps of `per_step` samples.
        """
        epoch = self.progress.next_epoch
        epochs = self.config.epochs
        samples_done = (epoch * steps + self.progress.step) * per_step
        total_samples = epochs * steps * per_step
        return self.log.progress(f"epoch {epoch + 1}/{epochs}", total_samples, samples_done)

    def end_epoch(
        self,
        samples: int,
        scores: Mapping[str, Mapping[str, Any]],
        save: Callable[[], None],
        *,
        is_sharded: bool = False,
    ) -> None:
        """Add an epoch of that many `samples` to the history, and save a checkpoint.

        `scores` has the results by split. `save` writes the checkpoint: on the main rank or, if it
        `is_sharded`, on every rank. A signal to stop that was held back then ends the run.
        """
        self.progress.finish_epoch(samples, **scores)
        self.log.report_epoch(self.progress.history[-1], self.config.epochs)
        # Only a checkpoint inside an epoch has state that differs between the ranks.
        self.steps.save(replica_state={}, write=save, is_sharded=is_sharded)
        if not self.epochs():
            # The last epoch is saved, so a signal may stop the run at once again.
            self._signal_deferral.close()

    def checkpoint_of(self, epoch: int) -> Checkpoint:
        return checkpoints.verify(self.out / self._checkpoint_folder / str(epoch), self._app)

    def last_checkpoint(self) -> Checkpoint:
        return self.checkpoint_of(self.config.epochs - 1)

    def finish(
        self, metrics: Mapping[str, Any], sections: Mapping[str, str], **details: Any
    ) -> None:
        """Write the report, with its `sections`, and the summary. The export must be there.

        `details` are more of the app's own keys of the summary.
        """
        watchdog.heartbeat()
        exported = checkpoints.verify(self.export_folder, self._app).manifest
        self._summary = self._summarise(metrics, exported.weights_sha256).add(details)
        run_folder.write_result(self.out, self.summary, self.config.expected, sections)

    def print_result(self, real_data: str, before: str = "", after: str = "") -> None:
        """Print the scores and where the files are, on the main rank.

        `before` and `after` are the app's own text around them. `real_data` has the arguments of a
        command that trains on real data, which is suggested after a run on the generated sample.
        """
        if not self.group.is_main:
            return
        text = summaries.format_conclusion(
            self.config, self.summary, self._checkpoint_folder, self.export_folder
        )
        self.group.info(before + text + after)
        if real_data and self.config.dataset == datasets.SAMPLE:
            self.group.info(f"Real data:    {summaries.find_program_name()} {real_data}")

    def _summarise(self, metrics: Mapping[str, Any], digest: str | None = None) -> Summary:
        """Return the run's summary with these scores. `digest` is the final weights' SHA-256."""
        summary = summaries.summarise(
            self.config,
            self._app,
            self._packages,
            device=self.group.device_name,
            processes=self.group.size,
            warnings=(*self.group.warnings, *self.data.warnings, *self.warnings),
            sizes={"train": len(self.data.train), "val": len(self.data.val)},
            metrics=metrics,
            samples=self.progress.samples,
            seconds=self.progress.seconds,
            weights_sha256=digest,
            identity=fingerprints.compute_identity(self.data.list_files(), self.data.used_classes),
            overlap=self.data.overlap,
        )
        details = {"val_sha256": self.val_sha256(), **self._details}
        if self.config.skip_bad_files:
            details["skipped_files"] = self.data.skipped
        return summary.add(details)

    def val_sha256(self) -> str:
        """Return the digest of the validation split's contents."""
        return fingerprints.hash_splits({"val": self.data.list_files()["val"]})["val_contents"]
