"""Remembering a folder's split, so that its images keep their splits when others are added.

The split is looked for in the indexes beside the new one, and then in the cache. Images are known
by their content, so they may be renamed or moved to another class.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from common import cache
from common.errors import UsageError
from common.images.index import storage
from prepare_images.options import Options

_CACHE_KIND = "split"
_MOST_NEIGHBOURS = 1000  # folders that are looked at


class EarlierSplit(NamedTuple):
    splits: Mapping[str, str]  # by the digest of a file
    source: str = ""


def describe_options(options: Options) -> dict[str, Any]:
    """Return the options that shape a split. One that was made with others is not followed."""
    names = ("val_fraction", "seed", "group_by", "group_similar", "score_seen")
    return {name: getattr(options, name) for name in names}


def _make_cache_key(options: Options) -> list[object]:
    return [options.data.resolve(), describe_options(options)]


def _read_index(table: Path) -> EarlierSplit:
    """Return the split of each image in the index whose table is at that path."""
    index = storage.read(table)
    assert index.facts is not None
    digests = index.facts["digest"].astype(str).tolist()
    splits = {digest: row.split for digest, row in zip(digests, index.rows, strict=True) if digest}
    return EarlierSplit(splits, str(table))


def _find_neighbours(options: Options) -> Iterator[Path]:
    """Yield the tables of nearby indexes that split the same data with the same options.

    The one in the folder that the new index will go to comes first. Those in the folders beside it
    follow, the newest first.
    """
    destination = options.run or options.out
    siblings = list(destination.parent.glob(f"*/{storage.TABLE}"))[:_MOST_NEIGHBOURS]
    siblings.sort(
        key=lambda table: (table.parent == destination, table.stat().st_mtime), reverse=True
    )
    for table in siblings:
        root, description = storage.read_description(table.parent)
        is_same_data = root.resolve() == options.data.resolve()
        if is_same_data and description.hold_out == describe_options(options):
            yield table


def recall(options: Options) -> EarlierSplit:
    """Return the split of --earlier-index, of an index nearby or of the cache, or an empty one."""
    if options.earlier_index:
        return _read_index(options.earlier_index)
    with suppress(OSError, UsageError):  # a damaged neighbour is not this command's concern
        if table := next(_find_neighbours(options), None):
            return _read_index(table)
    content = cache.read(_CACHE_KIND, _make_cache_key(options))
    return EarlierSplit(json.loads(content), "the last start") if content else EarlierSplit({})


def remember(options: Options, digests: Sequence[str], splits: Sequence[str]) -> None:
    """Store each image's split in the cache, by the digest of its file."""
    content = json.dumps(dict(zip(digests, splits, strict=True)))
    cache.write(_CACHE_KIND, _make_cache_key(options), content.encode())
