"""Limits on the YAML files that hold settings."""

import math
from pathlib import Path

import yaml

from common.errors import UsageError
from common.files import read_text

_MAX_YAML_BYTES = 128 * 1024
_MAX_YAML_DEPTH = 16


def read_settings(path: Path) -> str:
    """Return the text of a settings file, and refuse one that is too large to be that."""
    if path.is_file() and path.stat().st_size > _MAX_YAML_BYTES:
        raise UsageError(f"{path} is over the limit of {_MAX_YAML_BYTES // 1024} kB for settings.")
    return read_text(path)


def check_yaml_limits(text: str, path: Path) -> None:
    """Refuse deep nesting, and aliases that would expand a small file past the limit."""
    size = 0.0  # about the number of characters so far, with all aliases expanded
    size_of_anchor: dict[str | None, float] = {}
    unclosed: list[tuple[str | None, float]] = []  # each collection's anchor, and the size before
    for event in yaml.parse(text):
        if isinstance(event, yaml.AliasEvent):
            size += size_of_anchor.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            size_of_anchor[event.anchor] = len(event.value) + 1
            size += size_of_anchor[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, size))
            size_of_anchor[event.anchor] = math.inf  # an alias inside it would expand without end
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            size_of_anchor[anchor] = size - before
        if len(unclosed) > _MAX_YAML_DEPTH:
            raise UsageError(f"{path} is nested deeper than the limit of {_MAX_YAML_DEPTH} levels.")
        if size > _MAX_YAML_BYTES:
            raise UsageError(
                f"{path} has aliases that expand past the limit of {_MAX_YAML_BYTES // 1024} kB. "
                "Write their values out."
            )
