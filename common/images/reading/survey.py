"""One pass over image files, which learns all that is needed of them before a training.

The results are kept in the cache. A later pass reads only the files whose status has changed.

What it learns of a file are its *facts*, a NumPy record with the fields in `_FIELDS`. A *preview*
is the image shrunk to at most 64 x 64 pixels.
"""

import io
import multiprocessing
import os
import signal
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from common import cache, machine, watchdog
from common.data import digests, perceptual_hashes, threads
from common.images.reading import decoding
from common.images.reading.contents import Extent, ImageFile, InMemory
from common.images.reading.pixels import Reading

THUMBNAIL_SIDE = 24
LOSSLESS = 0  # as an `encoding`

_FIELDS: list[Any] = [
    ("status", "u8"),  # changes with any write to the file; 0 if it cannot be relied on
    ("size", "i8"),  # in bytes
    ("digest", "S16"),  # of the file; empty if it could not be opened
    ("is_readable", "?"),  # whether it decodes; if not, the fields below are zero
    ("pixel_digest", "S16"),  # the same for equal pixels, in whichever format
    ("hash", "u8", 4),  # the perceptual one
    ("colour", "u1", 3),  # the mean
    ("width", "i4"),  # of the upright image
    ("height", "i4"),
    ("encoding", "u4"),  # the same for files that were compressed in the same way
    ("is_whole_jpeg", "?"),  # then a faster decoder may read it
    ("has_more_pages", "?"),
    ("is_distinct", "?"),  # no other image of its set looks like it; the pass leaves this false
]
_THUMBNAIL_FIELDS: list[Any] = [("thumbnail", "u1", (THUMBNAIL_SIDE,) * 2)]
FACTS = np.dtype(_FIELDS)
FACTS_WITH_THUMBNAILS = np.dtype(_FIELDS + _THUMBNAIL_FIELDS)
Facts = NDArray[np.void]  # a record for each image

_FORMAT = 1  # raise it when a field's meaning changes
_PREVIEW_SIDE = 64
_OTHER_LOSSY = 1  # the `encoding` of WebP, HEIF and AVIF files
_SIGNATURE_BYTES = 12  # at the start of a file, which name its format
_START_OF_SCAN = b"\xff\xda"  # in a JPEG file
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)  # EXIF orientations
_BRIGHTNESS_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # of red, green and blue
_FEWEST_FILES_FOR_PROCESSES = 256
_LARGEST_CHUNK = 256  # files
_CHUNKS_PER_WORKER = 8  # so that the workers finish at about the same time


class Surveyed(NamedTuple):
    """The facts of some images, by their names."""

    names: Sequence[str]
    facts: Facts

    def to_bytes(self) -> bytes:
        content = io.BytesIO()
        names = np.frombuffer(os.fsencode("\0".join(self.names)), np.uint8)
        np.savez(content, names=names, facts=self.facts)
        return content.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Surveyed":
        with np.load(io.BytesIO(content)) as stored:
            facts = stored["facts"]
            names = os.fsdecode(stored["names"].tobytes()).split("\0")
        # Splitting an empty text gives one name, which the slice drops.
        return cls(names[: len(facts)], facts)


@dataclass(frozen=True)
class Images:
    """The images below a folder. `members` locates those that lie in shards."""

    root: Path
    members: Mapping[str, Extent] | None = None
    reading: Reading = Reading()

    def file(self, name: str) -> ImageFile:
        """Return the image of that name: a member of a shard, or else a path."""
        return (self.members or {}).get(name) or self.root / name

    def explain_failure(self, name: str) -> decoding.BadImageError:
        """Return the error of an image that the pass could not read."""
        try:
            decoding.decode(self.file(name), self.reading)
        except decoding.BadImageError as error:
            return error
        return decoding.BadImageError(self.file(name), "it changed while it was read")


def drop_thumbnails(facts: Facts) -> Facts:
    """Return a copy of the records without their `thumbnail` field."""
    return facts[list(FACTS.names or ())].astype(FACTS)


def _describe_jpeg(fact: Any, content: bytes, jpeg: Any) -> NDArray[np.uint8]:
    """Write a JPEG's size, encoding and pixel digest into `fact`, and return its preview.

    `content` is the file's bytes, and `jpeg` the Pillow image that was opened from them. For speed,
    a large image is decoded at a fraction of its size.
    """
    is_large = max(jpeg.size) > _PREVIEW_SIDE
    orientation = decoding.read_orientation(jpeg)
    upright_size = jpeg.size[::-1] if orientation in _SIDEWAYS_ORIENTATIONS else jpeg.size
    fact["width"], fact["height"] = upright_size
    fact["encoding"] = zlib.crc32(repr(jpeg.quantization).encode())
    fact["is_whole_jpeg"] = jpeg.format == "JPEG" and decoding.is_whole_jpeg(content)
    if is_large:
        jpeg.draft(None, (_PREVIEW_SIDE, _PREVIEW_SIDE))
    rgb = jpeg if jpeg.mode == "RGB" else jpeg.convert("RGB")
    preview = np.asarray(decoding.turn_upright(_shrink(rgb), orientation))
    pixel_digest = perceptual_hashes.digest_values(preview)
    if is_large:  # the preview lacks the detail, which the file's last scan has
        # An MPO's last scan is that of its second image, so all of its bytes count.
        start = content.rfind(_START_OF_SCAN) if fact["is_whole_jpeg"] else 0
        pixel_digest = digests.hash_bytes(pixel_digest.encode() + content[start:])
    fact["pixel_digest"] = pixel_digest
    return preview


def _describe_other(fact: Any, file: InMemory, reading: Reading) -> NDArray[np.uint8]:
    """Fill in the facts of a file that must be decoded whole, and return its preview."""
    image = decoding.decode(file, reading)
    start = file.content[:_SIGNATURE_BYTES]
    is_lossy = b"WEBP" in start or b"ftyp" in start  # "ftyp" marks HEIF and AVIF
    fact["width"], fact["height"] = image.size
    fact["encoding"] = _OTHER_LOSSY if is_lossy else LOSSLESS
    fact["pixel_digest"] = perceptual_hashes.digest_values(np.asarray(image))
    fact["has_more_pages"] = decoding.has_more_pages(file)
    return np.asarray(_shrink(image))


def _shrink(image: Image.Image) -> Image.Image:
    """Return the image with its width and its height each reduced to at most `_PREVIEW_SIDE`."""
    if max(image.size) <= _PREVIEW_SIDE:
        return image
    size = (min(image.width, _PREVIEW_SIDE), min(image.height, _PREVIEW_SIDE))
    return image.resize(size, Image.Resampling.BOX)


def _describe(fact: Any, place: ImageFile, reading: Reading) -> None:
    """Read the image at `place`, and write its facts into the record `fact`.

    An unreadable file raises BadImageError, and leaves the record partly filled.
    """
    with decoding.read_content(place) as (content, jpeg):
        fact["size"] = len(content)
        fact["digest"] = digests.hash_bytes(content)
        if jpeg is not None:
            preview = _describe_jpeg(fact, content, jpeg)
        else:
            preview = _describe_other(fact, InMemory(content, str(place)), reading)
    colours = preview.reshape(-1, 3).astype(np.float32)
    brightness = (colours @ _BRIGHTNESS_WEIGHTS).reshape(*preview.shape[:2], 1)
    fact["hash"] = np.frombuffer(perceptual_hashes.hash_values(brightness), "u8")
    # A matrix product is a fast way to sum over the pixels.
    colour_sums = np.ones(len(colours), np.float32) @ colours
    fact["colour"] = np.rint(colour_sums / len(colours))
    if "thumbnail" in fact.dtype.names:
        thumbnail = perceptual_hashes.average_onto(brightness, (THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        fact["thumbnail"] = np.rint(thumbnail[0])
    fact["is_readable"] = True


def _describe_chunk(files: Sequence[ImageFile], reading: Reading, dtype: np.dtype[Any]) -> Facts:
    """Return a record for each file. That of an unreadable one has `is_readable` false."""
    facts = np.zeros(len(files), dtype)
    for fact, file in zip(facts, files, strict=True):
        try:
            _describe(fact, file, reading)
        except decoding.BadImageError:
            continue  # `explain_failure` gives the cause when somebody asks for it
    return facts


def _start_worker() -> None:
    """Set up a worker process: it leaves signals to its parent, and ends when the parent does."""
    watchdog.die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _describe_all(images: Images, names: Sequence[str], dtype: np.dtype[Any]) -> Iterator[Facts]:
    """Yield the facts chunk by chunk.

    Many files are read in processes, since threads would mostly wait for Python's global lock.
    """
    workers = machine.count_cores()
    size = min(_LARGEST_CHUNK, 1 + len(names) // (_CHUNKS_PER_WORKER * workers))
    starts = range(0, len(names), size)
    chunks = ([images.file(name) for name in names[start : start + size]] for start in starts)
    describe = partial(_describe_chunk, reading=images.reading, dtype=dtype)
    if workers == 1 or len(names) < _FEWEST_FILES_FOR_PROCESSES:
        yield from map(describe, chunks)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker)
    try:
        yield from pool.map(describe, chunks)
    finally:
        pool.shutdown(cancel_futures=True)


def _read_statuses(images: Images, names: Sequence[str]) -> NDArray[np.uint64]:
    """Return a number for each image that changes with its file, or with its shard."""
    members = images.members or {}
    paths = [str(members[name].shard) if name in members else name for name in names]
    distinct = list(dict.fromkeys(paths))
    # A version is a text that changes when the file is written, or "" if none can be relied on.
    versions = digests.read_versions(images.root, distinct)
    numbers = (int(digests.hash_text(version), base=16) if version else 0 for version in versions)
    by_path = dict(zip(distinct, numbers, strict=True))
    return np.array([by_path[path] for path in paths], np.uint64)


def _reuse(facts: Facts, names: Sequence[str], earlier: Surveyed) -> None:
    """Copy into `facts` the `earlier` records of the readable files that have not changed.

    `facts` has a record for each of the `names`, with the file's present `status` filled in.
    """
    if not len(earlier.facts):
        return
    positions = {name: position for position, name in enumerate(earlier.names)}
    # Each file's position in `earlier`, or -1 if it is not there.
    places = np.array([positions.get(name, -1) for name in names], np.intp)
    is_same = (places >= 0) & (earlier.facts["status"][places] == facts["status"])
    is_same &= (facts["status"] != 0) & earlier.facts["is_readable"][places]
    facts[is_same] = earlier.facts[places[is_same]]


def _read_the_rest(images: Images, names: Sequence[str], facts: Facts) -> None:
    """Read the files that have no facts yet, and fill in their records."""
    pending = np.flatnonzero(~facts["is_readable"])
    done = 0
    with threads.create_progress_bar("reading", total=len(pending)) as bar:
        for chunk in _describe_all(images, [names[item] for item in pending.tolist()], facts.dtype):
            items = pending[done : done + len(chunk)]
            chunk["status"] = facts["status"][items]
            facts[items] = chunk
            done += len(chunk)
            bar.update(len(chunk))


def _add_to_cache(key: Sequence[object], cached: Surveyed, new: Surveyed) -> None:
    """Store the `new` facts under `key`, together with the `cached` ones of other files.

    Those are kept because a command may read only a part of a folder, as eval reads one split.
    """
    replaced = set(new.names)
    others = [position for position, name in enumerate(cached.names) if name not in replaced]
    names = [*new.names, *(cached.names[position] for position in others)]
    facts = np.concatenate([new.facts, cached.facts[others]])
    cache.write("survey", key, Surveyed(names, facts).to_bytes())


@watchdog.suspend_timeout()
def survey(
    images: Images,
    names: Sequence[str],
    *,
    earlier: Surveyed | None = None,
    with_thumbnails: bool = False,
) -> Facts:
    """Return the facts of the named images. `earlier` ones are used where they still hold.

    One process reads the files, while others that share its cache wait and then use its results.
    """
    facts = np.zeros(len(names), FACTS_WITH_THUMBNAILS if with_thumbnails else FACTS)
    facts["status"] = _read_statuses(images, names)
    if earlier:
        _reuse(facts, names, earlier)
    if facts["is_readable"].all():
        return facts
    key = (_FORMAT, images.root.resolve(), images.reading, with_thumbnails)
    with cache.lock_value("survey", key):
        content = cache.read("survey", key)
        cached = Surveyed.from_bytes(content) if content else Surveyed([], facts[:0])
        _reuse(facts, names, cached)
        reused = np.count_nonzero(facts["is_readable"])
        try:
            _read_the_rest(images, names, facts)
        finally:  # an interrupted pass need not begin again
            if np.count_nonzero(facts["is_readable"]) > reused and facts["status"].any():
                _add_to_cache(key, cached, Surveyed(names, facts))
    return facts
