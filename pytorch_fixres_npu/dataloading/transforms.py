"""The transforms that run in the loader: from a file to a square of 8-bit pixels."""

from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.nn import functional

from common.images.reading import decoding
from common.images.reading.contents import ImageFile
from common.images.reading.pixels import Reading
from common.images.transform import draw_crop_box
from pytorch_fixres_npu.config import Config

Pixels = NDArray[np.uint8]  # height, width, RGB


class RandomCrop(NamedTuple):
    box: tuple[int, int, int, int]  # left, top, right, bottom
    is_upside_down: bool


def read_plain_jpeg(path: ImageFile) -> tuple[Image.Image, bytes] | None:
    """Return the header and the bytes of an upright RGB or grey JPEG, and None for other files."""
    jpeg = decoding.read_jpeg(path)
    if jpeg is None:
        return None
    header, _ = jpeg
    is_upright = decoding.read_orientation(header) == 1  # EXIF's code for no rotation
    return jpeg if header.mode in ("RGB", "L") and is_upright else None


def read(path: ImageFile, reading: Reading = Reading()) -> Pixels:
    """Decode a file to RGB. A plain JPEG goes through OpenCV, which is faster."""
    if jpeg := read_plain_jpeg(path):
        _, content = jpeg
        flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
        decoded = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
        if decoded is not None:
            return np.asarray(decoded, np.uint8)
    return np.array(decoding.decode(path, reading))


def resize(pixels: Pixels, height: int, width: int, interpolation: str = "bilinear") -> Pixels:
    """Resize with antialiasing, as Pillow does."""
    # torch's fast kernel wants a channels-last batch over a contiguous, writable array.
    image = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))
    batch = image[None].permute(0, 3, 1, 2)
    resized = functional.interpolate(batch, (height, width), mode=interpolation, antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


def draw_crop(config: Config, random: np.random.Generator, height: int, width: int) -> RandomCrop:
    """Draw the box of an image of that size. --flip-vertical turns half of the crops over."""
    box = draw_crop_box(random, width, height, config.crop_scale, is_whole=config.whole_picture)
    return RandomCrop(box, config.flip_vertical and random.random() < 0.5)


def compute_crop_shape(config: Config, epoch: int) -> tuple[int, int]:
    """Return the height and the width of an epoch's crops. With --start-size, they grow."""
    return config.compute_input_shape(config.crop_side(epoch))


def random_crop(
    config: Config, pixels: Pixels, random: np.random.Generator, epoch: int = 0
) -> Pixels:
    """Cut a random box and resize it to that epoch's shape."""
    height, width = pixels.shape[:2]
    (left, top, right, bottom), is_upside_down = draw_crop(config, random, height, width)
    shape = compute_crop_shape(config, epoch)
    crop = resize(pixels[top:bottom, left:right], *shape, config.interpolation)
    return crop[::-1] if is_upside_down else crop


def centre_crop(config: Config, pixels: Pixels, shift: float = 0.0) -> Pixels:
    """Apply the test transform. A `shift` from -1 to 1 moves the crop from margin to margin."""
    transform = config.test_transform
    image_height, image_width = pixels.shape[:2]
    width, height = transform.compute_resized_size(image_width, image_height)
    return transform.crop_resized(resize(pixels, height, width, config.interpolation), shift)
