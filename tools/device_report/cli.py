"""The command line that tools/device_report.sh passes on."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from common.errors import RunError, UsageError, run_for_exit_status
from common.files import require_replaceable
from common.signals import Stopped
from tools.device_report import report
from tools.device_report.parts import PARTS
from tools.device_report.request import ROOT, Request


def main(argv: Sequence[str]) -> int:
    """Write an app's report, and return the exit status, which is 0 only if all parts passed."""
    parser = argparse.ArgumentParser(prog="make device-report")
    parser.add_argument("app", choices=PARTS)
    parser.add_argument("--device", required=True)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--out", type=Path, default=Path())
    parser.add_argument("--commit")
    return run_for_exit_status(lambda: _run(parser.parse_args(argv)))


def _run(flags: argparse.Namespace) -> None:
    data = flags.data.expanduser().absolute() if flags.data else None
    if data and not data.is_dir():
        raise UsageError(f"DATA={flags.data} is not a folder. Check the path.")
    file = flags.out.expanduser()
    if file.is_dir():
        file /= f"device-report-{flags.app}.json"
    require_replaceable(file, report.is_report, flag="OUT")

    request = Request(ROOT / flags.app, flags.device, data, flags.commit)
    try:
        failed_parts = report.write(request, PARTS[flags.app], file)
    except Stopped as stop:  # its own message says that the command resumes, and this one does not
        raise RunError(f"interrupted. {file} has the finished parts.", stop.status) from stop
    if failed_parts:
        raise RunError(f"did not pass: {', '.join(failed_parts)}. Attach {file} to a bug report.")
    print(f"All parts passed. Wrote {file}")
