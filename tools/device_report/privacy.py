"""Taking the names of the user, the host and folders out of what a part has printed."""

import getpass
import platform
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from common.files import hide_absolute_paths
from tools.device_report.request import ROOT

_TEXT_KEYS = ("output", "note", "warnings", "fault")  # a report has free text only under these
# The folders of an absolute path that starts inside a word, as in [/a/b], x:/a/b or -I/a/b.
_FOLDERS_IN_A_WORD = re.compile(r"(?:file://|(?<![\w./])|(?<=-[IL]))/(?:[^\s/]+/)+")


def hide_in_record(value: Any, data: Path | None, *, is_text: bool = False) -> Any:
    """Return a copy of a JSON value, with `hide_names` applied to all its free text."""
    if isinstance(value, dict):
        return {
            key: hide_in_record(item, data, is_text=key in _TEXT_KEYS)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [hide_in_record(item, data, is_text=is_text) for item in value]
    if isinstance(value, str) and is_text:
        return hide_names(value, data)
    return value


def hide_names(text: str, data: Path | None) -> str:
    """Return the text without absolute paths, and with USER, HOST and DATA for those names.

    Paths of the project's source stay whole from its root on, since a traceback needs them.
    """
    if data:
        text = text.replace(str(data), "DATA").replace(str(data.resolve()), "DATA")
    text = re.sub(rf"(?<![\w.]){re.escape(str(ROOT))}/", "", text)
    text = hide_absolute_paths(text)
    text = _FOLDERS_IN_A_WORD.sub(".../", text)
    if host := platform.node().partition(".")[0]:
        with_any_domain = re.escape(host) + r"(?:\.[\w-]+)*"
        text = _replace_word(with_any_domain, "HOST", text)
    with suppress(KeyError, OSError):  # a container's user may have no name
        text = _replace_word(re.escape(getpass.getuser()), "USER", text)
    return text


def _replace_word(pattern: str, replacement: str, text: str) -> str:
    """Replace the pattern where no letter or digit adjoins it, as in torchinductor_ann."""
    return re.sub(rf"(?<![^\W_]){pattern}(?![^\W_])", replacement, text, flags=re.IGNORECASE)
