"""Reading the listed files once, and leaving out those that cannot be read."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from common.errors import UsageError
from common.images.index.record import UNREADABLE
from common.images.reading import decoding, inspection, survey
from common.images.reading.pixels import Reading
from prepare_images.entries import Entry, Listing
from prepare_images.options import Options

_PREVIEW_SIDE = 256
_EXAMPLES_SHOWN = 5


@dataclass(frozen=True)
class Readable:
    """The images that could be read, with a record of facts for each."""

    images: survey.Images
    entries: list[Entry]
    facts: survey.Facts

    def preview(self, item: int, side: int = _PREVIEW_SIDE) -> Image.Image:
        """Decode the image at position `item`, shrunk to at most `side` pixels each way."""
        return decoding.decode(self.images.file(self.entries[item].file), self.images.reading, side)

    def digests(self, field: str = "digest") -> list[str]:
        """Return each image's digest: of its file or, with "pixel_digest", of its pixels."""
        return list(self.facts[field].astype(str).tolist())


def read_files(
    listing: Listing, entries: list[Entry], options: Options, *, with_thumbnails: bool
) -> Readable:
    """Survey the entries' files. Unreadable ones are left out or refused, as the options say.

    A survey reads each file once, and records its facts: its size, its digests and so on.
    `with_thumbnails` adds a tiny grey image to those, for finding images that resemble each other.
    """
    files = [entry.file for entry in entries]
    # Files of over 8 bits need a range of values. A sample checks the given one, or sets it.
    given = Reading(options.alpha or Reading.alpha, options.pixel_range)
    sample = inspection.sample_deep_files(files, survey.Images(listing.root, listing.members).file)
    images = survey.Images(listing.root, listing.members, inspection.fit_range(given, sample))
    facts = survey.survey(images, files, with_thumbnails=with_thumbnails)
    unreadable = [entries[item] for item in np.flatnonzero(~facts["is_readable"])]
    if not unreadable:
        return Readable(images, entries, facts)
    if not options.skip_bad_files:
        raise images.explain_failure(unreadable[0].file)
    if len(unreadable) == len(entries):
        problem = images.explain_failure(unreadable[0].file).problem
        raise UsageError(f"no image in {listing.root} can be read. For one, {problem}.")
    for entry in unreadable:
        entry.left_out = f"{UNREADABLE}: {images.explain_failure(entry.file).cause}"
    examples = ", ".join(entry.file for entry in unreadable[:_EXAMPLES_SHOWN])
    listing.note(f"Skipped {len(unreadable)} unreadable files, such as {examples}")
    readable_entries = [entry for entry in entries if not entry.left_out]
    return Readable(images, readable_entries, facts[facts["is_readable"]])
