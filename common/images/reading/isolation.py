"""Our own limits and silence while we decode, without changing them for a program that hosts us.

Pillow's limits, Python's warning filters and a logger's level each hold for a whole process. So
even a brief change would reach the host's other threads. Instead, the few places that consult them
are wrapped: inside `apply_our_settings` they follow our rules, and anywhere else they do as before.
"""

import functools
import logging
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from PIL import Image, JpegImagePlugin, PngImagePlugin, TiffImagePlugin

MAX_PIXELS = 250_000_000
_MAX_PNG_TEXT_BYTES = 64 << 20  # Pillow allows 1 MB, and counts a colour profile as text
_is_ours = ContextVar("is_ours", default=False)


def check_size(size: tuple[int, int], **_options: object) -> None:
    """Refuse an image, a frame or a tile that is too large, before it takes the memory."""
    if size[0] * size[1] > MAX_PIXELS:
        raise Image.DecompressionBombError


def _inflate_png_text(compressed: bytes) -> bytes:
    """Decompress a PNG's text chunk as Pillow does, but with our higher limit on its size."""
    inflater = zlib.decompressobj()
    text = inflater.decompress(compressed, _MAX_PNG_TEXT_BYTES)
    if inflater.unconsumed_tail:
        raise ValueError(f"its metadata is over the limit of {_MAX_PNG_TEXT_BYTES >> 20} MB")
    return text


class _Warnings:
    """The warnings module as Pillow sees it. Its remarks are on metadata that we do not use."""

    def __getattr__(self, name: str) -> Any:
        return getattr(warnings, name)

    def warn(self, message: Any, category: Any = None, stacklevel: int = 1, **options: Any) -> None:
        """Pass a warning on, unless it arises inside `apply_our_settings`."""
        if not _is_ours.get():
            warnings.warn(message, category, stacklevel=stacklevel + 1, **options)


def _wrap(module: object, name: str, replacement: Callable[..., object]) -> None:
    """Patch the function `module.name` to call `replacement` inside `apply_our_settings`.

    Elsewhere it behaves as before. Nothing is done if this version of Pillow lacks the function.
    """
    original = getattr(module, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def choose(*arguments: object, **options: object) -> object:
        function = replacement if _is_ours.get() else original
        return function(*arguments, **options)

    setattr(module, name, choose)


def _install() -> None:
    """Patch Pillow's limits and warnings, and tifffile's log, to obey `apply_our_settings`."""
    _wrap(Image, "_decompression_bomb_check", check_size)
    _wrap(PngImagePlugin, "_safe_zlib_decompress", _inflate_png_text)
    for module in (Image, JpegImagePlugin, PngImagePlugin, TiffImagePlugin):
        vars(module)["warnings"] = _Warnings()
    # tifffile reports each tag that it mends.
    logging.getLogger("tifffile").addFilter(lambda _record: not _is_ours.get())


_install()


@contextmanager
def apply_our_settings() -> Iterator[None]:
    """Apply our limits and silence to this thread, inside a block or a decorated function."""
    token = _is_ours.set(True)
    try:
        yield
    finally:
        _is_ours.reset(token)
