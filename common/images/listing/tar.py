"""WebDataset's shards: tar files in which `KEY.jpg` has its label in `KEY.cls`."""

import json
import posixpath
import tarfile
from pathlib import Path

from common.data.folders import is_clutter, is_hidden
from common.errors import UsageError
from common.images.listing.labels import CLASS_TITLE, as_cell
from common.images.listing.tables import Options
from common.images.reading.contents import Contents, Extent, Row
from common.images.reading.decoding import EXTENSIONS

_LABEL_SUFFIXES = (".cls", ".class", ".label", ".json", ".txt")  # the first that is there counts
_READ = (*EXTENSIONS, *_LABEL_SUFFIXES)
_MAX_LABEL_BYTES = 1 << 20
_MOST_LINKS = 8


def _target(shard: Path, entries: dict[str, tarfile.TarInfo], name: str) -> tarfile.TarInfo:
    """Follow a member's links. `TarFile.extractfile` would search the whole list for each."""
    entry: tarfile.TarInfo | None = entries[name]
    for _ in range(_MOST_LINKS):
        if entry is None or entry.isfile():
            break
        folder = posixpath.dirname(entry.name) if entry.issym() else ""
        entry = entries.get(posixpath.normpath(posixpath.join(folder, entry.linkname)))
    if entry is None or not entry.isfile():
        raise UsageError(
            f"{shard}/{name} is a link to a file that the shard lacks. Pack it again with tar's "
            "--dereference."
        )
    return entry


def _members(shard: Path, has_links: bool) -> dict[str, Extent]:
    try:
        with tarfile.open(shard, "r:") as archive:
            entries = {posixpath.normpath(e.name): e for e in archive if not e.isdir()}
            end = Extent(shard, "", archive.offset, tarfile.BLOCKSIZE)
    except tarfile.TarError as error:
        raise UsageError(
            f"cannot read {shard}: {error}. A shard is a whole, uncompressed tar file; unpack a "
            "compressed one with gunzip."
        ) from error
    if end.read_bytes() != bytes(end.size):  # tarfile takes a damaged header for the end too
        raise UsageError(f"{shard} is damaged or cut short. Copy or download it again.")
    skips, members = is_clutter if has_links else is_hidden, {}
    for name, entry in entries.items():
        is_link = has_links and (entry.issym() or entry.islnk()) and name.lower().endswith(_READ)
        if (entry.isfile() or is_link) and not any(map(skips, name.split("/"))):
            target = _target(shard, entries, name)
            members[name] = Extent(shard, name, target.offset_data, target.size)
    return members


def _label_in(member: Extent, title: str | None) -> tuple[str | None, dict[str, str]]:
    """Return the label, and the other short values of a JSON file."""
    if member.size > _MAX_LABEL_BYTES:
        raise UsageError(f"{member} is over the limit of {_MAX_LABEL_BYTES >> 20} MB for a label.")
    try:
        text = member.read_bytes().decode("utf-8-sig").strip()
        value = json.loads(text) if member.name.endswith(".json") else text
    except ValueError as error:
        raise UsageError(f"cannot read the label {member}: {error}.") from error
    if not isinstance(value, dict):
        return as_cell(value) or None, {}
    keys = [key for key in value if key == "cls" or CLASS_TITLE.fullmatch(key)]
    title = title or ("label" if "label" in value else next(iter(keys), ""))
    cells = {key: as_cell(own) for key, own in value.items() if key != title}
    return as_cell(value.get(title)) or None, {k: c for k, c in cells.items() if len(c) <= 64}


def read(shard: Path, options: Options) -> Contents:
    """List a shard. An image with no label file has the name of its folder for a label."""
    members = _members(shard, has_links=not options.is_literal)
    rows, labelled = [], dict[Extent, Extent]()
    for name, image in members.items():
        stem, suffix = posixpath.splitext(name)
        if suffix.lower() not in EXTENSIONS:
            continue
        folder, base = posixpath.split(name)
        key = posixpath.join(folder, base.partition(".")[0])  # WebDataset's ends at the first dot
        names = [start + end for start in (stem, key) for end in _LABEL_SUFFIXES]
        label, columns = posixpath.basename(folder) or None, dict[str, str]()
        if file := next(filter(None, map(members.get, names)), None):
            if (first := labelled.setdefault(file, image)) != image:
                raise UsageError(f"{first} and {name} share one label file. Keep one image.")
            label, columns = _label_in(file, options.label_column)
            if not options.is_literal and (more := members.get(f"{key}.json", file)) != file:
                columns = _label_in(more, None)[1]
        rows.append(Row(image, name, label, columns))
    return Contents(rows)
