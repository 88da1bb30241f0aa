"""`doctor --self-test`: whether a device and its software compute what the CPU does.

A switch is a set of flags to try, such as mixed precision. Each gives one row of the report.
"""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import machine
from common.cli import trials
from common.cli.flags import parse_flags
from common.cli.trials import Errors, Plan, Switch, Trials
from common.distributed import accelerators
from common.errors import RunError, UsageError
from common.files import hide_absolute_paths, write_json
from common.run import summaries
from common.scratch import scratch_folder
from common.settings import setting

FILE = "self-test.json"
# A GPU's float32 convolutions (TF32, HF32) keep as many bits as float16.
TOLERANCES = {
    "float32": Errors(loss=0.005, weights=0.02),
    "float16": Errors(loss=0.02, weights=0.2),
    "bfloat16": Errors(loss=0.05, weights=0.35),
    "int8": Errors(loss=0.05, weights=0.5),  # a last bit can move a value by a whole level
}
_ABOUT = """Train a tiny network with the defaults and under each switch, resume and export it,
and compare its losses and weights with those of one float32 process on the CPU."""
_GROUP = "self-test"


@dataclass(frozen=True)
class Options:
    self_test: bool = setting(True, "run the self-test", _GROUP)
    device: str = setting("auto", "device to test", _GROUP, choices=("auto", "cpu", "cuda", "npu"))
    nproc: int = setting(1, "number of processes to test", _GROUP, low=1)
    switches: tuple[str, ...] = setting((), "rows to run (default: all)", _GROUP, metavar="NAME")
    out: Path | None = setting(None, f"folder for {FILE} (default: this one)", _GROUP)

    def placement(self) -> list[str]:
        """Return the flags that put a training on the device that is being tested."""
        return [f"--device={self.device}"]


def asks_for_self_test(argv: Sequence[str]) -> bool:
    """Return whether the command is `doctor`, with --self-test in either spelling."""
    return list(argv[:1]) == ["doctor"] and not {"--self-test", "--self_test"}.isdisjoint(argv)


def _read_flags(
    plan: Plan, argv: Sequence[str], schema: type[Options]
) -> tuple[Options, list[Switch]]:
    """Return the self-test's options, and the switches that they choose."""
    names = [switch.name for switch in plan.switches]
    usage = f"{summaries.find_program_name()} doctor --self-test [flags]"
    about = f"{_ABOUT}\n\nswitches: {', '.join(names)}"
    flags, words = parse_flags(schema, argv[1:], usage, about, [_GROUP])
    if words:
        raise UsageError(f"unexpected argument {words[0]!r}. Name rows after --switches.")
    options = schema(**flags)
    for name in options.switches:
        if name not in names:
            raise UsageError(f"--switches takes some of {', '.join(names)}; not {name!r}.")
    chosen = options.switches or names
    return options, [switch for switch in plan.switches if switch.name in chosen]


def _prepare_report_file(options: Options) -> Path:
    """Return the report's path, and create its folder.

    A folder that cannot be written, or a file that is no earlier report, is refused now, before the
    trainings take their time.
    """
    file = (options.out or Path.cwd()) / FILE
    file.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(file.parent, os.W_OK):
        raise UsageError(f"cannot write to {file.parent}. Choose another --out.")
    if file.exists() and b'"self_test"' not in file.read_bytes():
        raise UsageError(f"{file} was not written by a self-test. Choose another --out.")
    return file


def run(plan: Plan, argv: Sequence[str], schema: type[Options] = Options) -> None:
    """Try each chosen switch and print its row. The report is written even after a failure.

    `plan` says what the app trains. `schema` is `Options`, or an app's subclass with more flags.
    """
    options, switches = _read_flags(plan, argv, schema)
    file = _prepare_report_file(options)
    hardware = machine.describe_hardware()
    hardware["gpus"] = [gpu._asdict() for gpu in accelerators.list_gpus()]
    report: dict[str, Any] = {
        "app": plan.folder.name,
        "self_test": "failed",
        "rows": [],
        "flags": [*options.placement(), f"--nproc={options.nproc}"],
        "problems": [],
        "versions": machine.find_versions(plan.packages),
        "hardware": hardware,
    }
    print("Self-test: a few steps under each switch, against one float32 process on the CPU.")
    try:
        with scratch_folder() as folder:
            runner = Trials(plan, folder, options.nproc, options.placement())
            runner.write_data()
            # This first training also tells which device the app really uses.
            summary = runner.train_initial_weights().summary
            hardware.update(summary.hardware)
            # Such a warning says that the machine has an accelerator which the app cannot use.
            report["problems"] = [
                warning for warning in summary.warnings if accelerators.ON_THE_CPU in warning
            ]
            print(f"{options.nproc} x {hardware['device']}", *report["problems"], sep="\n")
            print(f"{'switch':<16}{'result':<10}{'loss (limit)':<18}weights (limit)", flush=True)
            for switch in switches:
                row = _try_switch(runner, switch, is_on_cpu=hardware["device"] == "cpu")
                report["rows"].append(row)
                print(_format_row(row), flush=True)
        _conclude(report, file)
        report["self_test"] = "passed"
    except RunError as error:
        report["error"] = hide_absolute_paths(str(error))
        raise
    finally:
        write_json(file, report)


def _try_switch(runner: Trials, switch: Switch, *, is_on_cpu: bool) -> dict[str, Any]:
    """Train with a switch, compare the result with its reference, and return the report's row.

    The reference is the same training in float32 on the CPU. `is_on_cpu` says that the device under
    test is the CPU too.
    """
    row: dict[str, Any] = {"switch": switch.name, "flags": " ".join(switch.words)}
    if switch.skip_reason:
        return row | {"result": "skipped", "note": switch.skip_reason}
    if switch.needs_accelerator and is_on_cpu:
        return row | {"result": "skipped", "note": "it needs an accelerator"}
    started = time.monotonic()
    try:
        trial = runner.train_trial(switch)
        reference = runner.train_reference(switch)
    except RunError as error:
        return row | {"result": "failed", "note": hide_absolute_paths(str(error))}

    # An app may choose the precision itself, and then names it in its summary.
    precision = trial.summary.stored.get("precision", switch.precision)
    if precision == "float32" and not is_on_cpu:
        precision = "float16"  # an accelerator's float32 convolutions keep no more bits than that
    limits = TOLERANCES[precision]
    if not is_on_cpu:  # there, a switch may lose more bits than the arithmetic does
        limits = max(limits, TOLERANCES[switch.precision])
    # The weights' error is relative to how far they have moved from the initial ones.
    errors = trials.compare(trial, reference, runner.train_initial_weights(switch.network_flags))
    agrees = errors.loss <= limits.loss and errors.weights <= limits.weights
    row["result"] = "ok" if agrees else "mismatch"
    row["seconds"] = round(time.monotonic() - started)
    row["errors"] = {
        name: error if math.isfinite(error) else None for name, error in errors._asdict().items()
    }
    row["limits"] = limits._asdict()
    row["losses"] = trial.losses
    row["expected_losses"] = reference.losses
    if skipped_steps := trial.summary.stored.get("skipped_steps"):
        row["note"] = f"{skipped_steps} steps overflowed and were skipped"
    return row


def _format_row(row: dict[str, Any]) -> str:
    """Return a line of the table: the switch, its result, each error with its limit, a note."""
    line = f"{row['switch']:<16}{row['result']:<10}"
    for name, error in row.get("errors", {}).items():
        shown_error = math.nan if error is None else error
        line += f"{shown_error:.1e} ({row['limits'][name]:g})".ljust(18)
    last_line_of_note: str = row.get("note", "").rpartition("\n")[2]
    return (line + last_line_of_note).rstrip()


def _conclude(report: dict[str, Any], file: Path) -> None:
    """Say that the self-test has passed, or raise if a row failed or the device was not used."""
    bad = [row["switch"] for row in report["rows"] if row["result"] in ("failed", "mismatch")]
    if bad:
        raise RunError(
            f"the self-test failed for {', '.join(bad)}. Do not train that way on this machine. "
            f"Attach {summaries.shorten_path(file)} to a bug report."
        )
    if report["problems"]:
        raise UsageError(f"only the CPU was tested. {' '.join(report['problems'])}")
    print(f"The self-test passed. Wrote {summaries.shorten_path(file)}")
