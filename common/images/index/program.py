"""Starting prepare_images, the program that turns a user's images into an index."""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from common import cache, settings, watchdog
from common.errors import RunError, UsageError
from common.images.index import storage
from common.images.index.record import Index
from common.images.reading.contents import Extent
from common.scratch import scratch_folder

NAME = "prepare_images"
_SCRIPT = Path(__file__).resolve().parents[3] / NAME / "__main__.py"
_USAGE_ERROR_STATUS = 2


def is_installed() -> bool:
    return _SCRIPT.is_file()


def require(need: str) -> None:
    """Raise an error unless prepare_images is installed.

    `need` names what the program is needed for, and begins the message.
    """
    if not is_installed():
        raise UsageError(
            f"{need} needs {NAME}, which is not installed. Copy that folder of Reprise to "
            f"{_SCRIPT.parent}, or give --data plain train/ and val/ folders or an index.csv."
        )


def _run(flags: Sequence[str]) -> int:
    """Run the program with these flags, and return its exit status."""
    # -P keeps the program's own folder, with its modules' plain names, off the search path.
    command = [sys.executable, "-P", str(_SCRIPT), *flags]
    sys.stdout.flush()
    with watchdog.suspend_timeout():
        return subprocess.run(command, preexec_fn=watchdog.die_with_parent, check=False).returncode


def is_asked_for(argv: Sequence[str]) -> bool:
    """Whether an app's arguments are those of the prepare command."""
    return list(argv[:1]) == ["prepare"]


def run(argv: Sequence[str], default_seed: int) -> None:
    """Run an app's prepare command, whose arguments `argv` begin with the word "prepare".

    `default_seed` is the app's, so that the split is the one that its train command would make.
    """
    require("The prepare command")
    _run_and_report([f"--seed={default_seed}", *argv[1:]])


def _run_and_report(flags: Sequence[str]) -> None:
    """Run the program, and raise its error as one of this process."""
    with scratch_folder() as scratch:
        refusal = scratch / "refusal.txt"
        status = _run([*flags, f"--errors-to={refusal}"])
        if status and refusal.exists():
            message = refusal.read_text(encoding="utf-8")
            if status == _USAGE_ERROR_STATUS:
                raise UsageError(message)
            raise RunError(message, status)
    if status:
        raise RunError(f"{NAME} ended with the status {status}.")


def _hold_unpacked_shards(members: Mapping[str, Extent] | None) -> None:
    """Keep the cache from deleting the files into which compressed shards were unpacked.

    prepare_images protected them only while it ran, and this process is about to read them.

    `members` says where each image lies. A member's `copy` is that unpacked file, or None.
    """
    for copy in {member.copy for member in (members or {}).values()}:
        if copy:
            cache.hold(copy.parent)


def _format_flags(options: Mapping[str, Any]) -> list[str]:
    """Return the command-line flags for the values that are not None."""
    flags = []
    for name, value in options.items():
        if value is not None:
            text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
            flags.append(f"{settings.flag(name)}={text}")
    return flags


def prepare(options: Mapping[str, Any], folder: Path) -> Index:
    """Have the program write an index into an empty folder. `options` are its flags' values."""
    _run_and_report(_format_flags({**options, "out": folder, "for_app": True}))
    index = storage.read(folder / storage.TABLE)
    _hold_unpacked_shards(index.members)
    return index


def locate_members(root: Path) -> Mapping[str, Extent]:
    """Return where each image lies in the shards below a folder."""
    require("Reading shards")
    with scratch_folder() as scratch:
        options = {"data": root, "out": scratch, "for_app": True, "purpose": "locate"}
        _run_and_report(_format_flags(options))
        members = storage.read_members(scratch) or {}
    _hold_unpacked_shards(members)
    return members
