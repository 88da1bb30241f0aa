"""Running the parts one after another, and keeping the report's file up to date."""

import json
import shlex
import sys
import time
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any

from common.errors import show
from common.files import write_json
from common.scratch import scratch_folder
from tools.device_report import environment, figures, privacy, processes
from tools.device_report.parts import Part
from tools.device_report.request import Request

PASSED = "passed"
_FORMAT_KEY = "device_report"  # marks a file as a report; its value is the format's version
_OUTPUT_LINES = 60
_LINE_LENGTH = 500


def is_report(content: bytes) -> bool:
    """Return whether a file's content is a report, which a later one may replace."""
    try:
        stored = json.loads(content)
    except ValueError:
        return False
    return isinstance(stored, dict) and _FORMAT_KEY in stored


def write(request: Request, parts: Sequence[Part], file: Path) -> list[str]:
    """Run all parts, and return the names of those that did not pass.

    The file is written before and after each part, so that it is true whenever this is killed.
    """
    records: list[dict[str, Any]] = [
        {"name": part.name, "command": _format_command(request, part), "status": "not run"}
        for part in parts
    ]
    report = {
        _FORMAT_KEY: 1,
        "app": request.app.name,
        "status": "incomplete",
        "date": date.today().isoformat(),
        "requested_device": request.device,
        "data": "a folder given as DATA" if request.data else "generated",
        **environment.describe(request),
        "parts": records,
    }

    def save() -> None:
        write_json(file, privacy.hide_in_record(report, request.data))

    spare_seconds = 0.0
    for part, record in zip(parts, records, strict=True):
        limit = part.seconds + spare_seconds
        record |= {"status": "interrupted", "limit_seconds": round(limit, 1)}
        save()
        print(f"{part.name}, for at most {limit:.0f} s: {record['command']}", flush=True)
        record |= _run_part(request, part, limit)
        save()
        _print_outcome(record)
        spare_seconds = max(0.0, limit - record["seconds"])

    failed_parts = [record["name"] for record in records if record["status"] != PASSED]
    report["status"] = "failed" if failed_parts else PASSED
    save()
    return failed_parts


def list_words(request: Request, part: Part) -> list[str]:
    """Return all the words that the app is given for a part."""
    words = shlex.split(part.command)
    command = figures.COMMANDS[words[0]]
    words += ["--device", request.device, *command.flags]
    if request.data and command.takes_data:
        return [*words, "--data", str(request.data)]
    return [*words, *command.flags_without_data]


def _format_command(request: Request, part: Part) -> str:
    """Return a part's command as a user would type it, with DATA for the folder of data."""
    if request.data:
        request = request._replace(data=Path("DATA"))
    return f"bash run.sh {shlex.join(list_words(request, part))}"


def _run_part(request: Request, part: Part, limit: float) -> dict[str, Any]:
    """Run a part in a scratch folder, and return what the report keeps of it."""
    words = list_words(request, part)
    command = figures.COMMANDS[words[0]]
    program = [sys.executable, str(request.app / "__main__.py")]
    start = time.monotonic()
    with scratch_folder() as folder:
        ending = processes.run_limited([*program, *words], folder, limit)
        measured = command.read(folder, ending.output)
    record: dict[str, Any] = {
        "status": PASSED,
        "seconds": round(time.monotonic() - start, 1),
        "exit_status": ending.exit_status,
        "device": measured.device,
        "figures": measured.figures,
    }
    if ending.exit_status is None:
        record["status"] = "timed out"
    elif ending.exit_status != 0:
        record["status"] = "failed"
    elif problem := _check_device(request.device, measured.device):
        record |= {"status": "failed", "problem": problem}
    if record["status"] != PASSED or command.keeps_output:
        last_lines = ending.output.splitlines()[-_OUTPUT_LINES:]
        # Names are hidden before a line is cut, since half of one would not be recognised.
        hidden_lines = (privacy.hide_names(line, request.data) for line in last_lines)
        record["output"] = [line[:_LINE_LENGTH] for line in hidden_lines]
    return record


def _check_device(requested: str, used: str | None) -> str | None:
    """Return why a part that ended well does not count as a run on the requested device."""
    if not used:
        return "It did not say which device it used."
    if (used.lower() == "cpu") != (requested == "cpu"):
        return f"It ran on {used}, where {requested} was asked for."
    return None


def _print_outcome(record: dict[str, Any]) -> None:
    for line in record.get("output", []):
        show(f"    {line}")
    outcome = f"{record['name']}: {record['status']} after {record['seconds']:.0f} s."
    print(f"{outcome} {record.get('problem', '')}".rstrip(), flush=True)
