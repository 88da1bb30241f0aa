"""What the reader of a format finds in one shard."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from common.images.reading.contents import Extent


class PackedImage(NamedTuple):
    member: Extent
    original: str  # the name of the file that was packed, or ""
    label: str | None  # a class's name or its number
    columns: Mapping[str, str]  # what else the shard says of the image, by title


class Shard(NamedTuple):
    images: list[PackedImage]
    classes: Sequence[str] = ()  # if the shard names them, in the order of their numbers
