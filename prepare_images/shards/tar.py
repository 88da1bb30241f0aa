"""WebDataset's shards: tar files in which `KEY.jpg` has its label in `KEY.cls`.

An `Extent` is where a file lies in a shard: the shard's path, the file's name, its offset and its
size.
"""

import json
import posixpath
import tarfile
from pathlib import Path

from common.data.folders import is_clutter
from common.errors import UsageError
from common.images.class_lists import CLASS_TITLE
from common.images.reading.contents import Extent
from common.images.reading.decoding import EXTENSIONS
from prepare_images.shards.packed import PackedImage, Shard
from prepare_images.tables.label_cells import to_cell

_LABEL_SUFFIXES = (".cls", ".class", ".label", ".json", ".txt")  # the first that is there counts
_USED_SUFFIXES = (*EXTENSIONS, *_LABEL_SUFFIXES)
_MEGABYTE = 2**20
_MAX_LABEL_BYTES = _MEGABYTE
_MOST_LINKS = 8  # in a chain; more are taken for a loop
_LONGEST_CELL = 64  # a longer value of a JSON file is a caption, and no split or group


def _follow_links(shard: Path, entries: dict[str, tarfile.TarInfo], name: str) -> tarfile.TarInfo:
    """Return the regular file that the member `name` is, or that it links to.

    `entries` has the shard's members by name. tarfile's `extractfile` also follows links, but would
    search all members each time.
    """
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


def _list_members(shard: Path) -> dict[str, Extent]:
    """Return where each file lies in a tar file, by its name. Refuse a damaged tar file."""
    try:
        with tarfile.open(shard, "r:") as archive:
            entries = {
                posixpath.normpath(entry.name): entry for entry in archive if not entry.isdir()
            }
            # The block at which reading stopped. In a whole tar file it is all zeros.
            last_block = Extent(shard, "", archive.offset, tarfile.BLOCKSIZE)
    except tarfile.TarError as error:
        raise UsageError(
            f"cannot read {shard}: {error}. A shard is a whole, uncompressed tar file; unpack a "
            "compressed one with gunzip."
        ) from error
    if last_block.read_bytes() != bytes(last_block.size):  # tarfile also ends at a damaged header
        raise UsageError(f"{shard} is damaged or cut short. Copy or download it again.")
    members = {}
    for name, entry in entries.items():
        is_link = (entry.issym() or entry.islnk()) and name.lower().endswith(_USED_SUFFIXES)
        if (entry.isfile() or is_link) and not any(map(is_clutter, name.split("/"))):
            target = _follow_links(shard, entries, name)
            members[name] = Extent(shard, name, target.offset_data, target.size)
    return members


def _is_image(name: str) -> bool:
    return posixpath.splitext(name)[1].lower() in EXTENSIONS


def locate_images(shard: Path) -> list[Extent]:
    return [member for name, member in _list_members(shard).items() if _is_image(name)]


def _read_label(member: Extent, title: str | None) -> tuple[str | None, dict[str, str]]:
    """Return the label in a label file, or None, and a JSON file's other short values by key.

    `title` is the label's key in a JSON object. Without it, a usual key is looked for.
    """
    if member.size > _MAX_LABEL_BYTES:
        limit = _MAX_LABEL_BYTES // _MEGABYTE
        raise UsageError(f"{member} is over the limit of {limit} MB for a label.")
    try:
        text = member.read_bytes().decode("utf-8-sig").strip()
        value = json.loads(text) if member.name.endswith(".json") else text
    except ValueError as error:
        raise UsageError(f"cannot read the label {member}: {error}.") from error
    if not isinstance(value, dict):
        return to_cell(value) or None, {}
    if not title:
        usual_titles = (key for key in value if key == "cls" or CLASS_TITLE.fullmatch(key))
        title = "label" if "label" in value else next(usual_titles, "")
    cells = {key: to_cell(other) for key, other in value.items() if key != title}
    short_cells = {key: cell for key, cell in cells.items() if len(cell) <= _LONGEST_CELL}
    return to_cell(value.get(title)) or None, short_cells


def _find_label_file(members: dict[str, Extent], stems: tuple[str, ...]) -> Extent | None:
    """Return the first member whose name is one of the stems with the suffix of a label file."""
    for stem in stems:
        for suffix in _LABEL_SUFFIXES:
            if stem + suffix in members:
                return members[stem + suffix]
    return None


def read(shard: Path, label_column: str | None) -> Shard:
    """Return a shard's images. One with no label file has the name of its folder for a label.

    `label_column` is the label's key in a JSON label file. With None, a usual key is looked for.
    """
    members = _list_members(shard)
    images = []
    image_of_label_file: dict[Extent, Extent] = {}
    for name in filter(_is_image, members):
        folder, base = posixpath.split(name)
        # A sample's files share a key, which is their path up to the first dot of the file's name.
        key = posixpath.join(folder, base.partition(".")[0])
        label_file = _find_label_file(members, (posixpath.splitext(name)[0], key))
        label = posixpath.basename(folder) or None
        columns: dict[str, str] = {}
        if label_file:
            first_image = image_of_label_file.setdefault(label_file, members[name])
            if first_image != members[name]:
                raise UsageError(f"{first_image} and {name} share one label file. Keep one image.")
            label, columns = _read_label(label_file, label_column)
            # A JSON file beside the label file may have further values, such as a group's id.
            json_file = members.get(f"{key}.json", label_file)
            if json_file != label_file:
                _, columns = _read_label(json_file, title=None)
        images.append(PackedImage(members[name], name, label, columns))
    return Shard(images)
