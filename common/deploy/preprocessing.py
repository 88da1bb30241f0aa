"""From an image to the input of an export's ONNX file. Its manifest states this as `inference`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from common.errors import UsageError

INT8_SUFFIX = ".int8.onnx"
# For 8-bit weights, on which the fast kernels of a CPU without VNNI overflow.
FULL_RANGE_OPTIONS = {"session.x64quantprecision": "1"}
_BILINEAR = Image.Resampling.BILINEAR


@dataclass(frozen=True)
class Inference:
    """docs/deployment.md describes each field for a program of one's own."""

    file: str
    input: str
    size: int
    crop: str
    resize_to: float
    mean: list[float]
    std: list[float]
    resize_side: str = "shorter"
    interpolation: str = "bilinear, antialiased as in Pillow"
    channel_order: str = "RGB"
    channels: int = 3
    layout: str = "NCHW"
    session_options: dict[str, str] = field(default_factory=dict)

    def tensor(self, image: Image.Image) -> NDArray[np.float32]:
        """Return one row of the input, from an upright RGB image."""
        pixels = (np.asarray(self._view(image)) - np.array(self.mean)) / np.array(self.std)
        padded = np.pad(pixels.astype(np.float32), [(0, 0), (0, 0), (0, self.channels - 3)])
        return padded.transpose(2, 0, 1) if self.layout == "NCHW" else padded

    def _view(self, image: Image.Image) -> Image.Image:
        size, square, target = self.size, (self.size, self.size), int(self.resize_to)
        if self.crop == "fit":
            return ImageOps.fit(image, (target, target), _BILINEAR).resize(square, _BILINEAR)
        if self.crop == "centre_box":
            half = min(image.size) * size / self.resize_to / 2
            x, y = image.width / 2, image.height / 2
            return image.resize(square, _BILINEAR, (x - half, y - half, x + half, y + half))
        side = image.height if self.resize_side == "height" else min(image.size)
        width, height = (max(1, length * target // side) for length in image.size)
        left, top = round((width - size) / 2), round((height - size) / 2)
        if self.crop == "rounded_box":
            xs, ys = (left, left + size), (top, top + size)
            (x0, x1) = (x * image.width / width for x in xs)
            (y0, y1) = (y * image.height / height for y in ys)
            return image.resize(square, _BILINEAR, (x0, y0, x1, y1))
        left = left if width >= size else -((size - width) // 2)  # black bars on both sides
        return image.resize((width, height), _BILINEAR).crop((left, top, left + size, top + size))


def _in_pixels(values: list[float], scale: float = 1 / 255) -> list[float]:
    return [value / scale for value in values]


def derive(manifest: Mapping[str, Any]) -> Inference:
    """Spell out what an app's own `network` and `preprocessing` keys mean."""
    app, network, own = manifest["app"], manifest["network"], manifest["preprocessing"]
    if app == "paddle_resnet":
        bits, scale = manifest.get("weight_bits"), own["normalize_scale"]
        return Inference(
            network["model_arch_name"] + (INT8_SUFFIX if bits else ".onnx"),
            "data",
            own["crop_size"],
            "rounded_box",
            own["resize_short"],
            _in_pixels(own["normalize_mean"], scale),
            _in_pixels(own["normalize_std"], scale),
            channels=network["image_shape"][0],
            layout=network["data_layout"],
            session_options=dict(FULL_RANGE_OPTIONS) if bits == 8 else {},
        )
    if app == "pytorch_fixres_npu":
        size, mean, std = own["input_size"], _in_pixels(own["mean"]), _in_pixels(own["std"])
        target = int(size / own.get("crop_fraction", 0.875) + 1e-6)
        return Inference(
            "model.onnx", "images", size, "resize_then_crop", target, mean, std, own["resize"]
        )
    if app == "mindspore_slb":
        size, is_cifar = own["eval_image_size"], own["transforms"] == "cifar10"
        length = 32 if is_cifar else size / own.get("crop_fraction", 0.875)
        name = network["net_name"] + (INT8_SUFFIX if "activation_ranges" in manifest else ".onnx")
        mean, std = _in_pixels(own["mean"]), _in_pixels(own["deviation"])
        return Inference(
            name, "images", size, "fit" if is_cifar else "centre_box", length, mean, std
        )
    if app == "tensorflow_epl_resnet":  # its network normalises by itself
        size, mean, std = own["image_size"], [0.0] * 3, [1.0] * 3
        length = size / own.get("crop_fraction", 0.875)
        return Inference("model.onnx", "images", size, "centre_box", length, mean, std)
    raise UsageError(f"this export is of {app}, which is no classifier. Use that app's predict.")


def with_inference(manifest: Mapping[str, Any]) -> dict[str, Any]:
    return {**manifest, "inference": asdict(derive(manifest))}


def inference_of(manifest: Mapping[str, Any]) -> Inference:
    """Return an export's description, which those of the first release lack."""
    return Inference(**manifest["inference"]) if "inference" in manifest else derive(manifest)
