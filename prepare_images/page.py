"""index.html, which shows what was understood: each guess, the counts, groups and copies.

`Readable` has the entries of the images that could be decoded, with a record of `facts` for each.
An *item* is a position among those. A `Grouping` gives each a number that it shares with its group
(`groups`), and one that it shares with its copies (`originals`).
"""

import io
import math
from collections import Counter
from collections.abc import Sequence
from html import escape

import numpy as np
from numpy.typing import NDArray

from common.errors import escape_control_characters
from common.images.index.record import GUESSED, SPLITS
from common.run import report
from prepare_images.entries import Listing
from prepare_images.grouping.groups import Grouping
from prepare_images.reading import Readable

_PREVIEW_SIDE = 104  # of an image on the page, in pixels
_JPEG_QUALITY = 80
_IMAGES_IN_A_ROW = 8
_GROUPS_SHOWN = 8
_COPIES_SHOWN = 12
_LEFT_OUT_SHOWN = 200
_OPENING = (
    "<p>These are the images in <code>{root}</code>, as <code>index.csv</code> lists them. If "
    "something is wrong, pass the flag that is named beside it, or correct the table and give it "
    "to an app as <code>--data</code>.</p>"
)


def _format_image(readable: Readable, item: int) -> str:
    """Return the HTML of one small image, with its split and its file as the caption."""
    entry = readable.entries[item]
    width = int(readable.facts["width"][item])
    height = int(readable.facts["height"][item])
    scale = _PREVIEW_SIDE / max(width, height)
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    content = io.BytesIO()
    readable.preview(item, _PREVIEW_SIDE).resize(size).save(content, "JPEG", quality=_JPEG_QUALITY)
    image = report.embed_image(content, "jpeg", 'alt=""')
    split = "left out" if entry.left_out else entry.split
    caption = f"<b>{split}</b><br>{escape(escape_control_characters(entry.file))}"
    return f"<figure>{image}<figcaption>{caption}</figcaption></figure>"


def _format_row(readable: Readable, title: str, items: Sequence[int]) -> str:
    """Return a heading and one row of images, picked evenly from the `items`."""
    step = math.ceil(len(items) / _IMAGES_IN_A_ROW)
    figures = "".join(_format_image(readable, item) for item in items[::step])
    return (
        f'<h3>{escape(escape_control_characters(title))}</h3><div class="pictures">{figures}</div>'
    )


def _find_largest(numbers: NDArray[np.intp], count: int) -> list[list[int]]:
    """Return the positions of the images in each of the `count` largest sets.

    `numbers` has the number of each image's set, such as its group. Sets of one image are dropped.
    """
    sizes = np.bincount(numbers)
    largest = np.argsort(-sizes, kind="stable")[:count]
    return [np.flatnonzero(numbers == number).tolist() for number in largest if sizes[number] > 1]


def _format_groups(readable: Readable, grouping: Grouping) -> str:
    """Return the HTML for the largest groups, with a row of images for each."""
    sections = []
    for items in _find_largest(grouping.groups, _GROUPS_SHOWN):
        name = readable.entries[items[0]].group
        kind = "a guess" if name.startswith(GUESSED) else "an id"
        sections.append(_format_row(readable, f"{name} ({kind}): {len(items)} images", items))
    return "".join(sections)


def _format_copies(readable: Readable, grouping: Grouping) -> str:
    """Return the HTML for the images with the most copies, with a row for each."""
    sets = _find_largest(grouping.originals, _COPIES_SHOWN)
    return "".join(
        _format_row(readable, f"{len(items)} files of one image", items) for items in sets
    )


def _format_counts(listing: Listing) -> str:
    """Return a table of the number of images in each class and split."""
    entries = listing.select(*SPLITS)
    counts = Counter((label, entry.split) for entry in entries for label in entry.labels)
    totals = Counter(entry.split for entry in entries)
    splits = [split for split in SPLITS if totals[split]]
    rows = [[name, *(counts[name, split] for split in splits)] for name in listing.classes]
    return report.format_table(
        ["class", *splits], [*rows, ["all images", *map(totals.get, splits)]]
    )


def _format_left_out(listing: Listing) -> str:
    """Return a table of the first files that are left out, with the reasons, or "" if none is."""
    rows = [(entry.file, entry.left_out) for entry in listing.entries if entry.left_out]
    if not rows:
        return ""
    more = f"<p>The table has all {len(rows)}.</p>" if len(rows) > _LEFT_OUT_SHOWN else ""
    return report.format_table(["file", "reason"], rows[:_LEFT_OUT_SHOWN]) + more


def _capitalise(text: str) -> str:
    """Begin a warning with a capital. Unlike `str.capitalize`, this keeps the names in it."""
    return text[:1].upper() + text[1:]


def render(listing: Listing, readable: Readable, grouping: Grouping, warnings: list[str]) -> bytes:
    """Return the whole page."""
    findings = report.format_table(["what was found", "to change it"], listing.findings)
    sections = {
        "What was understood": findings if listing.findings else "",
        "Images by class and split": _format_counts(listing),
        "The largest groups": _format_groups(readable, grouping),
        "Copies": _format_copies(readable, grouping),
        "Left out": _format_left_out(listing),
    }
    body = _OPENING.format(root=escape(str(listing.root)))
    body += report.format_warnings(map(_capitalise, warnings))
    body += "".join(f"<h2>{title}</h2>{html}" for title, html in sections.items() if html)
    page = report.format_page(f"The index of {listing.root.name}", body)
    return page.encode(errors="backslashreplace")
