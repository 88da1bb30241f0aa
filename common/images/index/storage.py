"""The files of an index. Only the table is needed, and the others lie beside it.

| index.csv         | the rows                                              |
| index.json        | the data's folder, and the `Description`              |
| index.html        | the page that shows what was understood               |
| .index-files.npz  | the order of the files, and the facts of the survey   |
| .index-shards.npz | where each image lies in its shard, for one command   |
"""

import io
import json
import os
import zipfile
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import numpy as np

from common import editable_files
from common.errors import UsageError
from common.files import read_text, write_bytes
from common.images.index import table
from common.images.index.record import Description, Index
from common.images.reading import survey
from common.images.reading.contents import Extent
from common.images.reading.survey import Surveyed

TABLE = "index.csv"
DESCRIPTION = "index.json"
PAGE = "index.html"
_FACTS = ".index-files.npz"
_MEMBERS = ".index-shards.npz"
_VERSION_KEY = "index_version"
_VERSION = 1


def check_folder(folder: Path) -> None:
    """Refuse a folder in which an index would replace a file that somebody has edited."""
    editable_files.check(folder / name for name in (TABLE, DESCRIPTION, PAGE))


def write(folder: Path, index: Index) -> None:
    """Write an index's files into a folder.

    The table comes last, so that a new table never lies beside the files of an older index.
    """
    check_folder(folder)
    facts = np.zeros(len(index.rows), survey.FACTS) if index.facts is None else index.facts
    write_bytes(folder / _FACTS, Surveyed([row.file for row in index.rows], facts).to_bytes())
    places = {"data": str(index.root), "data_from_here": os.path.relpath(index.root, folder)}
    description = {_VERSION_KEY: _VERSION, **places, **asdict(index.description)}
    editable_files.write(folder / DESCRIPTION, json.dumps(description, indent=2).encode())
    if index.page:
        editable_files.write(folder / PAGE, index.page)
    editable_files.write(folder / TABLE, table.encode(index.rows))


def read_description(folder: Path) -> tuple[Path, Description]:
    """Return the data's folder and the description, from the index.json in `folder`.

    Without that file, the data is taken to lie in `folder` itself, and the description is empty.
    """
    path = folder / DESCRIPTION
    text = read_text(path) if path.is_file() else ""
    if _VERSION_KEY not in text:  # the file is absent, or is another program's
        return folder, Description()
    try:
        stored = json.loads(text)
        if stored.pop(_VERSION_KEY) > _VERSION:
            raise UsageError(f"{path} was written by a newer release. Upgrade to read it.")
        root = folder / stored.pop("data")
        relative_root = Path(os.path.normpath(folder / stored.pop("data_from_here")))
        description = Description(**stored)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"{path} is damaged ({error}). Undo the edit, or prepare again."
        ) from error
    if not root.is_dir() and relative_root.is_dir():  # the index and its data have moved together
        root = relative_root
    return root, description


def _read_facts(folder: Path) -> Surveyed:
    """Return the stored facts, or none if they are damaged. The files are then read again."""
    try:
        return Surveyed.from_bytes((folder / _FACTS).read_bytes())
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile):
        return Surveyed([], np.zeros(0, survey.FACTS))


def read(path: Path) -> Index:
    """Read the index whose table is at `path`, with the files that lie beside the table.

    The facts about the images (size, digest and so on) are the stored ones, and may be outdated.
    """
    folder = path.parent
    root, description = read_description(folder)
    stored = _read_facts(folder)
    rows, description = table.read(path, description, stored.names)
    facts = stored.facts
    if [row.file for row in rows] != stored.names:
        positions = {name: position for position, name in enumerate(stored.names)}
        # A file that was added to the table gets the blank record at the end.
        with_a_blank = np.concatenate([stored.facts, np.zeros(1, survey.FACTS)])
        facts = with_a_blank[[positions.get(row.file, -1) for row in rows]]
    page = (folder / PAGE).read_bytes() if (folder / PAGE).is_file() else b""
    return Index(root, rows, description, facts, read_members(folder), page)


def write_members(folder: Path, members: Mapping[str, Extent]) -> None:
    """Store where each image lies in its shard (a tar or Parquet file).

    `members` is keyed by the index's file names. A member's `copy` is the file into which its shard
    was unpacked, if any. Each pair of shard and copy is stored once, and images refer to it by
    number.
    """
    files = list(dict.fromkeys((member.shard, member.copy) for member in members.values()))
    numbers = {pair: number for number, pair in enumerate(files)}
    extents = [
        (numbers[member.shard, member.copy], member.offset, member.size)
        for member in members.values()
    ]
    texts = {
        "files": [(str(shard), str(copy) if copy else None) for shard, copy in files],
        "keys": list(members),
        "names": [member.name for member in members.values()],
    }
    content = io.BytesIO()
    np.savez(content, extents=extents, texts=np.frombuffer(json.dumps(texts).encode(), np.uint8))
    write_bytes(folder / _MEMBERS, content.getvalue())


def read_members(folder: Path) -> dict[str, Extent] | None:
    """Return what `write_members` has stored, or None if the folder has no such file."""
    if not (folder / _MEMBERS).exists():
        return None
    with np.load(folder / _MEMBERS) as stored:
        texts = json.loads(stored["texts"].tobytes())
        extents = stored["extents"].tolist()
    files = [(Path(shard), Path(copy) if copy else None) for shard, copy in texts["files"]]
    members = {}
    for key, name, (number, offset, size) in zip(
        texts["keys"], texts["names"], extents, strict=True
    ):
        shard, copy = files[number]
        members[key] = Extent(shard, name, offset, size, copy)
    return members
