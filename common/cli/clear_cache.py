"""The clear-cache command, which every app has."""

from collections.abc import Sequence
from dataclasses import dataclass

from common import cache
from common.cli.flags import parse_flags
from common.errors import UsageError
from common.run import summaries

_ABOUT = """Remove all that any app has derived from your data: decoded images, prepared scans,
unpacked shards, digests and indices. What a live run uses stays, and so do downloads,
generated samples, Python environments and any file that Reprise did not write."""


@dataclass(frozen=True)
class _NoOptions:
    pass


def is_asked_for(argv: Sequence[str]) -> bool:
    return list(argv[:1]) == ["clear-cache"]


def run(argv: Sequence[str]) -> None:
    """Empty the cache, after checking that no argument follows the command's name in `argv`."""
    usage = f"{summaries.find_program_name()} clear-cache"
    _, words = parse_flags(_NoOptions, argv[1:], usage, _ABOUT, groups=[])
    if words:
        raise UsageError(f"unexpected argument {words[0]!r}. REPRISE_CACHE names the folder.")
    cache.clear()
