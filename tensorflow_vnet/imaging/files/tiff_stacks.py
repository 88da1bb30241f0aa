"""TIFF files with several slices, frames or channels, as microscopes and nnU-Net write them.

tifffile names an array's axes by letters: X and Y, Z for slices, T for time, C for channels and S
for a pixel's samples. Any other letter, such as that of plain pages, counts as slices here.
"""

import io
import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from numpy.typing import NDArray

from common.files import read_text
from common.images.reading import isolation
from tensorflow_vnet.imaging.files import itk_files, nifti

SUFFIXES = (".tif", ".tiff")
_COLOUR_KINDS = ("RGB", "YCBCR")
_CHANNEL_NUMBER = re.compile(r"_\d{4}$")
_MAX_PREVIEW_SHARE = 0.25  # of a page's pixels
_OME_DEFAULT_UNIT = "um"


class Stack(NamedTuple):
    voxels: NDArray[Any]  # column, row, page, channel; a time series repeats its channels
    is_colour: bool
    spacing: tuple[float, ...] | None  # in mm
    is_movie: bool  # its pages are points in time
    frames: int  # of a time series of stacks


def _list_parts(file: Any) -> list[Any]:
    """Return a file's arrays without its previews. Pages that were appended have one each."""
    first, *others = file.series
    min_pixels = _MAX_PREVIEW_SHARE * first.keyframe.imagewidth * first.keyframe.imagelength
    parts = [first]
    for part in others:
        if part.keyframe.imagewidth * part.keyframe.imagelength <= min_pixels:
            continue
        if part.shape != first.shape:
            raise ValueError(f"its pages differ in shape: {first.shape} and {part.shape}")
        parts.append(part)
    return parts


def _measure_axes(parts: list[Any]) -> dict[str, int]:
    """Return the size of each axis by its letter. Several parts add an axis of pages, P."""
    return {"P": len(parts), **dict(zip(parts[0].axes, parts[0].shape, strict=True))}


def _count_along(sizes: dict[str, int], *, without: str) -> int:
    return math.prod(size for axis, size in sizes.items() if axis not in without)


@isolation.apply_our_settings()
def is_stack(path: Path) -> bool:
    """Return whether a file is a TIFF that holds more than one grey or colour image."""
    if path.suffix.lower() not in SUFFIXES:
        return False
    try:
        file = tifffile.TiffFile(path)
    except tifffile.TiffFileError:
        return False  # it may be another format under this name
    with file:
        sizes = _measure_axes(_list_parts(file))
        page = file.pages.first
        has_alpha = any(
            kind.name != "UNSPECIFIED" for kind in map(tifffile.EXTRASAMPLE, page.extrasamples)
        )
        are_samples_channels = page.photometric.name == "MINISBLACK" and not has_alpha
        return _count_along(sizes, without="YX" if are_samples_channels else "YXS") > 1


@isolation.apply_our_settings()
def count_pages(path: Path) -> int:
    """Return the number of slices over all frames."""
    with tifffile.TiffFile(path) as file:
        return _count_along(_measure_axes(_list_parts(file)), without="YXCS")


def find_json_files(path: Path) -> list[Path]:
    """Return the files beside a TIFF in which nnU-Net would look for its spacing."""
    if path.suffix.lower() not in SUFFIXES:
        return []
    stems = dict.fromkeys((path.stem, _CHANNEL_NUMBER.sub("", path.stem)))
    return list(filter(Path.is_file, (path.with_name(f"{stem}.json") for stem in stems)))


def _read_spacing_beside(path: Path) -> list[float] | None:
    """Return the spacing in nnU-Net's JSON file of a stack, which lists it from z to x."""
    for beside in find_json_files(path):
        try:
            content = json.loads(read_text(beside))
            if "spacing" in content:
                z, y, x = map(float, content["spacing"])
                return [x, y, z]
        except (TypeError, ValueError) as error:
            raise ValueError(f'{beside.name} must hold {{"spacing": [Z, Y, X]}}') from error
    return None


def _read_stated_spacing(file: Any) -> list[float] | None:
    """Return the spacing in mm that OME or ImageJ has noted. A resolution for printing is none."""
    if file.is_ome:
        image = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]
        fields = (image[0] if isinstance(image, list) else image)["Pixels"]
        sides = [fields.get(f"PhysicalSize{axis}") for axis in "XYZ"]
        units = [fields.get(f"PhysicalSize{axis}Unit", _OME_DEFAULT_UNIT) for axis in "XYZ"]
    elif file.is_imagej and "unit" in file.imagej_metadata:
        fields = file.imagej_metadata
        sides = [1 / pixels for pixels in file.pages.first.resolution]
        sides.append(fields.get("spacing", 1))  # ImageJ leaves out a spacing of 1
        units = [fields.get(key, fields["unit"]) for key in ("unit", "yunit", "zunit")]
    else:
        return None
    try:  # ImageJ writes the micro sign as an escape
        lengths = [itk_files.parse_unit(unit.replace(r"\u00B5", "u")) for unit in units]
    except ValueError:  # such as inch, which is that of a printer
        return None
    if None in sides or None in lengths:
        return None
    return [side * length for side, length in zip(sides, lengths, strict=True)]


def _read_spacing(path: Path, file: Any) -> tuple[float, ...] | None:
    """Return a stack's spacing in mm, if anything states one."""
    spacing = _read_spacing_beside(path) or _read_stated_spacing(file)
    if spacing is None or spacing == [1, 1, 1]:  # which programs write where they know none
        return None
    if not all(0 < side < math.inf for side in spacing):
        raise ValueError(f"its spacing is {nifti.format_spacing(spacing)}")
    return tuple(spacing)


@isolation.apply_our_settings()
def read(path: Path) -> Stack:
    """Return the voxels of a file for which `is_stack` holds."""
    with tifffile.TiffFile(path) as file:
        parts = _list_parts(file)
        sizes = _measure_axes(parts)
        if math.prod(sizes.values()) > nifti.MAX_VOXELS:
            raise ValueError(
                f"its shape is {parts[0].shape}, and the limit is {nifti.MAX_VOXELS:,} voxels"
            )
        values = np.stack([part.asarray() for part in parts])
        is_colour = file.pages.first.photometric.name in _COLOUR_KINDS
        slice_count = _count_along(sizes, without="YXCST")
        spacing = _read_spacing(path, file) if slice_count > 1 else None

    axes = list(sizes)
    if is_colour:
        values = values.take(range(3), axes.index("S"))  # a fourth sample is alpha
    page_axes = [axis for axis in axes if axis not in "YXCST"]
    order = [axes.index(axis) for axis in ("X", "Y", *page_axes, "T", "C", "S") if axis in axes]
    frames = sizes.get("T", 1)
    is_movie = slice_count == 1 and frames > 1
    pages = frames if is_movie else slice_count
    voxels = values.transpose(order).reshape(sizes["X"], sizes["Y"], pages, -1)
    return Stack(voxels, is_colour, spacing, is_movie, frames=1 if is_movie else frames)


def encode(
    values: NDArray[Any], spacing: tuple[float, ...] | None, writer: str, *, is_movie: bool
) -> bytes:
    """Return a compressed TIFF in ImageJ's form of values (column, row, page[, frame])."""
    metadata: dict[str, Any] = {"axes": "TYX" if is_movie else "TZYX"[-values.ndim :]}
    resolution = None
    if spacing:
        x, y, z = spacing
        metadata |= {"spacing": z, "unit": "mm"}
        resolution = (1 / x, 1 / y)
    content = io.BytesIO()
    tifffile.imwrite(
        content,
        values.T,
        imagej=True,
        metadata=metadata,
        resolution=resolution,
        software=writer,
        compression="zlib",
    )
    return content.getvalue()


@isolation.apply_our_settings()
def read_writer(path: Path) -> str:
    with tifffile.TiffFile(path) as file:
        return str(file.pages.first.software)
