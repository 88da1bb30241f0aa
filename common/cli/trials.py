"""The self-test's short trainings, and how far one lies from its reference on the CPU.

There are three kinds. The start gives the initial weights. A trial trains on from those with a
switch, on the device under test. Its reference does the same in float32 on the CPU.
"""

import math
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from common import checkpoints, watchdog
from common.checkpoints import Checkpoint
from common.distributed import supervisor
from common.errors import USAGE_STATUS, RunError
from common.run import run_folder
from common.run.summary_record import Summary

Weights = Mapping[str, NDArray[Any]]
BATCH_SIZE = 8
STEPS_PER_EPOCH = 2
EPOCHS = 2
_LIMIT_SECONDS = 1200
_MIN_DISTANCE = 1e-12  # what frozen layers count as having moved, so that they must not differ
_ERROR_CHARACTERS_SHOWN = 4000


class Errors(NamedTuple):
    loss: float  # the largest relative error of an epoch's training or validation loss
    weights: float  # the distance from the reference's weights, over how far those moved


class Switch(NamedTuple):
    """A set of flags to try, which is one row of the self-test."""

    name: str
    flags: str = ""  # these must not change the result
    shared_flags: str = ""  # these change it, so the reference gets them too
    network_flags: str = ""  # these change the network, so the starting weights get them too
    precision: str = "float32"
    needs_accelerator: bool = False
    skip_reason: str = ""  # why it cannot be tried here

    @property
    def words(self) -> list[str]:
        return f"{self.flags} {self.shared_flags} {self.network_flags}".split()


class DataWriter(Protocol):
    def __call__(self, folder: Path, count: int, /, *, are_alike: bool) -> None:
        """Write `count` training examples. With `are_alike`, only their labels differ."""


@dataclass(frozen=True)
class Plan:
    """What an app's self-test trains."""

    folder: Path
    packages: Sequence[str]
    flags: str  # of every training, for a tiny network
    plain: str  # the flags for float32, with no compiler or other aid
    switches: Sequence[Switch]
    read_weights: Callable[[Checkpoint], Weights]  # the trained ones, without BN's statistics
    write_data: DataWriter
    # Without gradient accumulation, one process stands for several by a larger batch. BN then
    # gives the same result only if all examples look alike and differ in their labels.
    accumulates: bool = True


class Result(NamedTuple):
    summary: Summary
    losses: list[float]
    weights: Weights


def compare(trial: Result, reference: Result, start: Result) -> Errors:
    """Return how far a trial lies from its reference, when both began with `start`'s weights."""

    def measure_distance_to_reference(result: Result, names: list[str]) -> float:
        norms = [np.linalg.norm(result.weights[name] - reference.weights[name]) for name in names]
        return math.hypot(*norms)

    # Convolution kernels are compared apart from the other weights, since the classifier's larger
    # updates would hide their errors. The worse of the two groups counts.
    kernels = [name for name, values in reference.weights.items() if values.ndim > 2]
    others = [name for name in reference.weights if name not in kernels]
    weight_errors = []
    for names in (kernels, others):
        distance_moved = measure_distance_to_reference(start, names) or _MIN_DISTANCE
        weight_errors.append(measure_distance_to_reference(trial, names) / distance_moved)
    loss_error = np.abs(np.divide(trial.losses, reference.losses) - 1).max()
    return Errors(float(loss_error), float(np.max(weight_errors)))


def _name_run(kind: str, variant_flags: str) -> str:
    """Return the folder's name for a run with these flags.

    `kind` is "start" for the run that gives the initial weights, or "reference" for one on the CPU.
    """
    return kind + "".join(variant_flags.split())


@dataclass
class Trials:
    """Runs the app's own train command, so that what is tested is what users run."""

    plan: Plan
    folder: Path  # for the data and the runs
    nproc: int
    placement: Sequence[str]  # the flags that choose the device and the engine
    _finished: dict[str, Result] = field(default_factory=dict)

    def write_data(self) -> None:
        """Write the training examples, enough for `STEPS_PER_EPOCH` steps of all processes."""
        count = STEPS_PER_EPOCH * BATCH_SIZE * self.nproc
        # The reference then takes one large batch, where the trial takes several small ones. Batch
        # normalisation treats those the same only if all examples look alike.
        are_alike = self.nproc > 1 and not self.plan.accumulates
        self.plan.write_data(self.folder / "data", count, are_alike=are_alike)

    def train_initial_weights(self, network_flags: str = "") -> Result:
        """Train the run whose weights a trial and its reference both start from.

        The same seed would not do, since each kind of device draws other random weights.
        `network_flags` are a switch's flags that change the network.
        """
        return self._train_once("start", network_flags, self._device_flags)

    def train_reference(self, switch: Switch) -> Result:
        """Train as one float32 process on the CPU, with no interruption."""
        # This one process must take as many examples in a step as the trial's processes together.
        if self.plan.accumulates:
            same_total_batch = f"--replicas={self.nproc}"
        else:
            same_total_batch = f"--batch-size={BATCH_SIZE * self.nproc}"
        flags = ["--device=cpu", same_total_batch, self._prepare_start(switch)]
        return self._train_once("reference", f"{switch.shared_flags} {switch.network_flags}", flags)

    def train_trial(self, switch: Switch) -> Result:
        """Train with the switch, delete the last epoch's checkpoint, then resume and export."""
        flags = [*self._device_flags, self._prepare_start(switch), *switch.words]
        self._train(switch.name, flags)
        shutil.rmtree(self._find_last_checkpoint(switch.name).folder)
        shutil.rmtree(self.folder / switch.name / run_folder.EXPORT)
        return self._train(switch.name, flags, must_resume=True)

    @property
    def _device_flags(self) -> list[str]:
        return [*self.placement, f"--nproc={self.nproc}"]

    def _prepare_start(self, switch: Switch) -> str:
        """Make the switch's starting weights, and return the flag that names them."""
        self.train_initial_weights(switch.network_flags)
        return f"--checkpoint={_name_run('start', switch.network_flags)}"

    def _train_once(self, kind: str, variant_flags: str, flags: list[str]) -> Result:
        """Train in plain float32, unless an earlier switch has needed the same run.

        `kind` ("start" or "reference") and `variant_flags` identify the run. `flags` are further
        ones, which do not.
        """
        name = _name_run(kind, variant_flags)
        if name not in self._finished:
            words = [*flags, *self.plan.plain.split(), *variant_flags.split()]
            self._finished[name] = self._train(name, words)
        return self._finished[name]

    def _find_last_checkpoint(self, name: str) -> Checkpoint:
        last = checkpoints.find_latest(self.folder / name, self.plan.folder.name, print)
        assert last, "a run that ends well has a checkpoint"
        return last

    def _train(self, name: str, flags: list[str], *, must_resume: bool = False) -> Result:
        """Train into the folder `name`, and read the results from there.

        With `must_resume`, it is an error if the training did not resume from a checkpoint.
        """
        command = [sys.executable, str(self.plan.folder / "__main__.py"), "train", "--nnodes=1"]
        command += ["--data=data", f"--out={name}", f"--batch-size={BATCH_SIZE}"]
        command += [f"--epochs={EPOCHS}", *self.plan.flags.split(), *flags]
        output = _run_training(command, self.folder)
        if must_resume and "Resuming from" not in output:
            raise RunError("the run started anew, where it should have resumed.")
        last = self._find_last_checkpoint(name)
        losses = []
        for scores in last.manifest.history:
            losses += [value for key, value in scores.items() if key.endswith(".loss")]
        summary = run_folder.require_summary(self.folder / name)
        return Result(summary, losses, self.plan.read_weights(last))


def _run_training(command: Sequence[str], folder: Path) -> str:
    """Run a command in `folder` and return its output. If it fails, raise with its message."""
    try:
        process = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_LIMIT_SECONDS,
            preexec_fn=watchdog.die_with_parent,
        )
    except subprocess.TimeoutExpired:
        raise RunError(f"the training did not end within {_LIMIT_SECONDS} s.") from None
    if process.returncode:
        # Drop the closing line that points to the logs, which go with the temporary folder.
        errors = process.stderr.partition(supervisor.LOGS_POINTER)[0].strip()
        message = errors[-_ERROR_CHARACTERS_SHOWN:].removeprefix("error: ")
        status = USAGE_STATUS if process.returncode == USAGE_STATUS else 1
        raise RunError(message or f"status {process.returncode}.", status)
    return process.stdout
