"""Training batches whose crops the GPU cuts, from images that it holds or decodes.

The loader processes still draw each sample's box, flip and jitter, from the same random numbers as
for a crop on the host. So the order, the augmentation and resuming are the same either way.
"""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common.data.order import Sample
from common.errors import RunError
from common.images.splits import Split
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading import device_crops, transforms
from pytorch_fixres_npu.dataloading.batches import Batch, Batches
from pytorch_fixres_npu.dataloading.cache import Cache, decode_images
from pytorch_fixres_npu.dataloading.device_crops import Images, Integers
from pytorch_fixres_npu.dataloading.transforms import Pixels, RandomCrop


class Boxes(NamedTuple):
    """The crops to cut from a batch's images."""

    edges: Integers  # [images, 4]: left, top, right, bottom
    is_upside_down: Integers
    shape: tuple[int, int]  # the height and the width that all are resized to


class Files(NamedTuple):
    """A batch's images as JPEG files. Those that the GPU cannot decode come as finished crops."""

    boxes: Boxes
    content: Tensor  # uint8: the files end to end
    lengths: list[int]  # of each file, and 0 for a finished crop
    crops: list[Pixels]


def _collect_boxes(config: Config, crops: tuple[RandomCrop, ...], first: Sample) -> Boxes:
    """Return the crops of a batch as arrays. Its `first` sample tells the epoch."""
    assert first.draw, "only training is cropped on the GPU"
    _, epoch, _ = first.draw
    edges, is_upside_down = map(np.array, zip(*crops, strict=True))
    return Boxes(edges, is_upside_down, transforms.compute_crop_shape(config, epoch))


def _cut(images: Images, boxes: Boxes, interpolation: str) -> Tensor:
    crops = device_crops.crop(images, boxes.edges, boxes.shape, interpolation)
    if boxes.is_upside_down.any():
        turned = torch.from_numpy(np.flatnonzero(boxes.is_upside_down)).to(crops.device)
        crops[turned] = crops[turned].flip(1)
    return crops


def _upload(pixels: Pixels, place: torch.device) -> Tensor:
    """Return an image on the device, as 3 x height x width."""
    in_order = np.ascontiguousarray(pixels)  # torch refuses a view that is turned over
    return torch.tensor(in_order, device=place).permute(2, 0, 1).contiguous()


def suits_nvjpeg(header: Image.Image) -> bool:
    """Whether a JPEG file is of the usual kind: baseline, with its colours stored as YCbCr."""
    # The hardware decoder takes no progressive file, and nvJPEG's software is slower than ours.
    if "progressive" in header.info:
        return False
    # Without one of these two markers, a decoder has to guess what the three channels hold.
    is_ycbcr = "jfif" in header.info or "exif" in header.info
    is_marked_as_rgb = header.info.get("adobe_transform") == 0
    return header.mode == "RGB" and is_ycbcr and not is_marked_as_rgb


class ResidentBatches(Batches):
    """Batches of a split whose images are all decoded once, and then stay on the GPU."""

    def __init__(
        self, config: Config, split: Split, cache: Cache | None, place: torch.device
    ) -> None:
        super().__init__(config, split)
        items = range(len(split))
        decoded = map(cache.__getitem__, items) if cache else decode_images(split, items, None)
        self._images = device_crops.join([_upload(pixels, place) for pixels in decoded])

    def load(self, samples: list[Sample]) -> Batch:
        items = [sample.item for sample in samples]
        crops, draws = zip(*map(self._draw, samples), strict=True)
        return Batch(
            items=torch.tensor(items),
            pixels=_collect_boxes(self.config, crops, samples[0]),
            labels=torch.from_numpy(self.get_labels(items)),
            draws=torch.from_numpy(np.stack(draws)),
        )

    def _draw(self, sample: Sample) -> tuple[RandomCrop, np.ndarray]:
        random = sample.generator()
        draw = self.draw_flip_and_jitter(random)
        height, width = self._images.shapes[sample.item].tolist()
        return transforms.draw_crop(self.config, random, height, width), draw

    def finish(self, batch: Batch, place: torch.device) -> Tensor:
        images = self._images.take(batch.items.numpy())
        return _cut(images, batch.pixels, self.config.interpolation)


class JpegBatches(Batches):
    """Batches whose JPEG files the GPU decodes, with nvJPEG through torchvision."""

    def load(self, samples: list[Sample]) -> Batch:
        items = [sample.item for sample in samples]
        sources, crops, draws = zip(*map(self._read, samples), strict=True)
        contents = [source if isinstance(source, bytes) else b"" for source in sources]
        files = Files(
            boxes=_collect_boxes(self.config, crops, samples[0]),
            content=torch.from_numpy(np.frombuffer(bytearray().join(contents), np.uint8)),
            lengths=list(map(len, contents)),
            crops=[source for source in sources if not isinstance(source, bytes)],
        )
        return Batch(
            items=torch.tensor(items),
            pixels=files,
            labels=torch.from_numpy(self.get_labels(items)),
            draws=torch.from_numpy(np.stack(draws)),
        )

    def _read(self, sample: Sample) -> tuple[bytes | Pixels, RandomCrop, np.ndarray]:
        """Return a file's bytes or else its finished crop, the box to cut from that, and a draw."""
        jpeg = transforms.read_plain_jpeg(self.split.file(sample.item))
        if jpeg is None or not suits_nvjpeg(jpeg[0]):
            crop, draw = self.crop(sample)
            height, width = crop.shape[:2]
            return crop, RandomCrop((0, 0, width, height), is_upside_down=False), draw
        header, content = jpeg
        random = sample.generator()
        draw = self.draw_flip_and_jitter(random)
        return content, transforms.draw_crop(self.config, random, header.height, header.width), draw

    def finish(self, batch: Batch, place: torch.device) -> Tensor:
        files: Files = batch.pixels
        decoded = iter(self._decode(batch, place))
        finished = (_upload(crop, place) for crop in files.crops)
        images = []
        for length in files.lengths:
            is_jpeg = length > 0
            images.append(next(decoded) if is_jpeg else next(finished))
        return _cut(device_crops.join(images), files.boxes, self.config.interpolation)

    def _decode(self, batch: Batch, place: torch.device) -> list[Tensor]:
        """Decode the batch's JPEG files on the device."""
        from torchvision.io import ImageReadMode, decode_jpeg

        files: Files = batch.pixels
        contents = list(itertools.compress(files.content.split(files.lengths), files.lengths))
        if not contents:
            return []
        if place.type == "cuda":
            # The decoder writes on a stream of its own, into memory that ours may still be reading.
            torch.cuda.current_stream().synchronize()
        try:
            return list(decode_jpeg(contents, ImageReadMode.RGB, place))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            for item in batch.items.tolist():  # this names a file that is damaged
                transforms.read(self.split.file(item), self.split.reading)
            raise RunError(
                f"the GPU cannot decode a JPEG file that the CPU can ({error}). "
                "Go on with --loader cpu."
            ) from error
