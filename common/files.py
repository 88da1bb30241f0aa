"""Reading a file, and writing one atomically."""

import codecs
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common.errors import UsageError

# The folders of an absolute path that starts a word. They may have spaces, but do not run on
# into a following flag.
_ABSOLUTE_PATH = re.compile(r"""(?<![^\s=("'])/(?:(?:(?! -)[^/\n])*[^/\s]/)*""")


def read_text(path: Path, *, keep_line_ends: bool = False) -> str:
    """Return the text of a file in UTF-8, or in UTF-16 with a byte-order mark.

    Every kind of line end becomes a line feed, unless `keep_line_ends` is set.
    """
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from error
    if keep_line_ends:
        return text
    return text.replace("\r\n", "\n").replace("\r", "\n")


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
    """Wait until a file's contents, or a folder's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))  # a file's name need not be UTF-8


def write_bytes(path: Path, content: bytes) -> None:
    """Replace a file atomically, so that a crash leaves either the old one or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def require_writable(path: Path, flag: str = "--out") -> None:
    """Raise now if a file could not be written later, so that no work is wasted.

    Nothing is created: the test is made in the nearest folder above it that exists. `flag` is the
    option that chose the place, for the message.
    """
    folder = next(place for place in path.absolute().parents if os.path.lexists(place))
    try:
        if path.is_dir():
            raise IsADirectoryError(0, "it is a folder")
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(
            f"cannot write {path}: {error.strerror}. Choose another {flag}."
        ) from error


def require_replaceable(
    path: Path, is_our_content: Callable[[bytes], bool], flag: str = "--out"
) -> None:
    """Like `require_writable`, and refuse to replace a file that this command did not write.

    `is_our_content` takes an existing file's bytes, and says whether this command wrote them.
    """
    require_writable(path, flag)
    if path.exists() and not is_our_content(path.read_bytes()):
        raise UsageError(f"{path} was not written by this command. Choose another {flag}.")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def locate_cache() -> Path:
    """Return the folder for generated samples and downloaded data sets."""
    if chosen := os.environ.get("REPRISE_CACHE"):
        return Path(chosen).absolute()
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return (user_cache / "reprise").absolute()


def hide_absolute_paths(text: str) -> str:
    """Shorten /home/ann/cat.jpg to .../cat.jpg, in a message that may be shared with others."""
    return _ABSOLUTE_PATH.sub(".../", text)
