"""`doctor --self-test`: whether a device and its software compute what the CPU does."""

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
# A card's float32 convolutions (TF32, HF32) keep as many bits as float16.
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
        return [f"--device={self.device}"]


def asks_for_self_test(argv: Sequence[str]) -> bool:
    return list(argv[:1]) == ["doctor"] and not {"--self-test", "--self_test"}.isdisjoint(argv)


def _read(plan: Plan, argv: Sequence[str], schema: type[Options]) -> tuple[Options, list[Switch]]:
    names = [switch.name for switch in plan.switches]
    usage, about = (
        f"{summaries.find_program_name()} doctor --self-test [flags]",
        f"{_ABOUT}\n\nswitches: ",
    )
    flags, words = parse_flags(schema, argv[1:], usage, about + ", ".join(names), [_GROUP])
    if words:
        raise UsageError(f"unexpected argument {words[0]!r}. Name rows after --switches.")
    options = schema(**flags)
    if unknown := [name for name in options.switches if name not in names]:
        raise UsageError(f"--switches takes some of {', '.join(names)}; not {unknown[0]!r}.")
    return options, [s for s in plan.switches if s.name in (options.switches or names)]


def _report_file(options: Options) -> Path:
    """Refuses now a place that could not take the report later."""
    file = (options.out or Path.cwd()) / FILE
    file.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(file.parent, os.W_OK):
        raise UsageError(f"cannot write to {file.parent}. Choose another --out.")
    if file.exists() and b'"self_test"' not in file.read_bytes():
        raise UsageError(f"{file} was not written by a self-test. Choose another --out.")
    return file


def run(plan: Plan, argv: Sequence[str], schema: type[Options] = Options) -> None:
    options, switches = _read(plan, argv, schema)
    file, rows = _report_file(options), list[dict[str, Any]]()
    hardware = machine.describe_hardware() | {
        "gpus": [gpu._asdict() for gpu in accelerators.list_gpus()]
    }
    report: dict[str, Any] = {"app": plan.folder.name, "self_test": "failed", "rows": rows}
    report |= {"flags": [*options.placement(), f"--nproc={options.nproc}"], "problems": []}
    report |= {"versions": machine.find_versions(plan.packages), "hardware": hardware}
    print("Self-test: a few steps under each switch, against one float32 process on the CPU.")
    try:
        with scratch_folder() as home:
            runner = Trials(plan, home, options.nproc, options.placement())
            runner.write_data()
            start = runner.start()
            hardware |= start.summary.hardware
            warnings = start.summary.warnings
            report["problems"] += [text for text in warnings if accelerators.ON_THE_CPU in text]
            print(f"{options.nproc} x {hardware['device']}", *report["problems"], sep="\n")
            print(f"{'switch':<16}{'result':<10}{'loss (limit)':<18}weights (limit)", flush=True)
            for switch in switches:
                rows.append(_try(runner, switch, hardware["device"] == "cpu"))
                print(_line(rows[-1]), flush=True)
        _conclude(report, file)
        report["self_test"] = "passed"
    except RunError as error:
        report["error"] = hide_absolute_paths(str(error))
        raise
    finally:
        write_json(file, report)


def _try(runner: Trials, switch: Switch, is_on_cpu: bool) -> dict[str, Any]:
    row: dict[str, Any] = {"switch": switch.name, "flags": " ".join(switch.words)}
    started = time.monotonic()
    if switch.skip_reason or (switch.needs_accelerator and is_on_cpu):
        return row | {"result": "skipped", "note": switch.skip_reason or "it needs an accelerator"}
    try:
        trial, reference = runner.trial(switch), runner.reference(switch)
    except RunError as error:
        return row | {"result": "failed", "note": hide_absolute_paths(str(error))}
    precision = trial.summary.stored.get("precision", switch.precision)
    limits = TOLERANCES["float16" if precision == "float32" and not is_on_cpu else precision]
    errors = trials.compare(trial, reference, runner.start(switch.network_flags))
    agrees = all(error <= limit for error, limit in zip(errors, limits, strict=True))
    row |= {"result": "ok" if agrees else "mismatch", "seconds": round(time.monotonic() - started)}
    row["errors"] = {n: e if math.isfinite(e) else None for n, e in errors._asdict().items()}
    row |= {"limits": limits._asdict(), "losses": trial.losses, "expected_losses": reference.losses}
    if skipped := trial.summary.stored.get("skipped_steps"):
        row["note"] = f"{skipped} steps overflowed and were skipped"
    return row


def _line(row: dict[str, Any]) -> str:
    cells = [
        f"{math.nan if error is None else error:.1e} ({row['limits'][name]:g})".ljust(18)
        for name, error in row.get("errors", {}).items()
    ]
    note = row.get("note", "").rpartition("\n")[2]
    return f"{row['switch']:<16}{row['result']:<10}{''.join(cells)}{note}".rstrip()


def _conclude(report: dict[str, Any], file: Path) -> None:
    bad = [row["switch"] for row in report["rows"] if row["result"] in ("failed", "mismatch")]
    if bad:
        raise RunError(
            f"the self-test failed for {', '.join(bad)}. Do not train that way on this machine. "
            f"Attach {summaries.shorten_path(file)} to a bug report."
        )
    if report["problems"]:
        raise UsageError(f"only the CPU was tested. {' '.join(report['problems'])}")
    print(f"The self-test passed. Wrote {summaries.shorten_path(file)}")
