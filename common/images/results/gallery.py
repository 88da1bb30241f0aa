"""Whole images in a report, which open large at a click. That needs no script."""

import io
from collections.abc import Callable, Iterable, Sequence
from html import escape
from typing import NamedTuple

from PIL import Image

from common.images.splits import Split
from common.run.report import embed_image

_LARGEST_SIDE = 768  # pixels; it bounds the report's size, and a small defect still shows
_OVERLAY_SIDE = 320  # pixels; a heat map is coarse, and the sharp image is beside it

# From an image's position in its split, and the image, to the image under its heat map.
DrawOverlay = Callable[[int, Image.Image], Image.Image]


class Figure(NamedTuple):
    item: int  # the image's position in its split
    label: str
    objection: str = ""  # what the network says instead of the label


def _shrink(image: Image.Image, side: int) -> Image.Image:
    """Return a copy in the same shape whose longer side is at most `side`."""
    copy = image.copy()
    copy.thumbnail((side, side), Image.Resampling.BILINEAR)
    return copy


def _embed(image: Image.Image, description: str) -> str:
    content = io.BytesIO()
    image.save(content, "JPEG")
    return embed_image(content, "jpeg", f'alt="{escape(description)}"')


def _format_figure(figure: Figure, file: str, image_tags: Sequence[str]) -> str:
    """Return the HTML of one figure: its `image_tags`, and a caption that names the `file`.

    A click ticks a hidden checkbox, and the report's style then enlarges the images.
    """
    lines = [escape(figure.label)]
    if figure.objection:
        lines.append(f'<span class="wrong">{escape(figure.objection)}</span>')
    lines.append(f"<small>{escape(file)}</small>")
    return (
        f'<figure style="--images: {len(image_tags)}"><label><input type="checkbox">'
        f'<span class="views">{"".join(image_tags)}</span></label>'
        f"<figcaption>{'<br>'.join(lines)}</figcaption></figure>"
    )


def format_gallery(
    split: Split, figures: Iterable[Figure], draw_overlay: DrawOverlay | None = None
) -> str:
    """Return the figures as HTML. With `draw_overlay`, each image has its heat map beside it."""
    parts = []
    for figure in figures:
        file = split.files[figure.item]
        image = _shrink(split.image(figure.item), _LARGEST_SIDE)
        image_tags = [_embed(image, file)]
        if draw_overlay:
            # On a red image the map would not show, and the colours are there beside it.
            grey = _shrink(image, _OVERLAY_SIDE).convert("L").convert("RGB")
            overlay = draw_overlay(figure.item, grey)
            image_tags.append(_embed(overlay, "its heat map"))
        parts.append(_format_figure(figure, file, image_tags))
    if not parts:
        return ""
    hint = "A click opens an image large."
    if draw_overlay:
        hint += " Red marks where the network most finds its answer, relative to that image."
    return f'<p><small>{hint}</small></p><div class="gallery">{"".join(parts)}</div>'
