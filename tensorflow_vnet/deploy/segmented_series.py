"""The result for a time series: a segmentation of each frame, and one file of them all."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.errors import UsageError
from tensorflow_vnet.deploy.segmentation import Segmentation

_FORMATS_WITH_TIME = (".nii.gz", ".nii", ".nrrd", ".mha", ".tif", ".tiff")


def _list_by_label(sizes_by_frame: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {label: [sizes[label] for sizes in sizes_by_frame] for label in sizes_by_frame[0]}


@dataclass(frozen=True)
class SegmentedSeries(Segmentation):
    """Its arrays have an axis of frames: the first for a TIFF, and else the last.

    A label's size is a list with a value for each frame, and its doubt the greatest of any.
    """

    frames: tuple[Segmentation, ...]

    @classmethod
    def from_frames(cls, frames: list[Segmentation]) -> "SegmentedSeries":
        first = frames[0]
        remark = f"{first.scan.path.name}: it is taken for a time series of {len(frames)} frames."
        warnings = dict.fromkeys(text for frame in frames for text in frame.warnings)
        doubts = np.fmax.reduce([frame.prediction.doubt for frame in frames])
        prediction = first.prediction._replace(doubt=doubts)
        return cls(first.scan, first.labels, prediction, [remark, *warnings], tuple(frames))

    def _stack(self, arrays: Iterable[NDArray[Any]]) -> NDArray[Any]:
        return np.stack(list(arrays), axis=0 if self.scan.image_info else -1)

    @property
    def mask(self) -> NDArray[np.unsignedinteger[Any]]:
        return self._stack(frame.mask for frame in self.frames)

    @property
    def sizes_px(self) -> dict[str, Any]:
        return _list_by_label([frame.sizes_px for frame in self.frames])

    @property
    def volumes_ml(self) -> dict[str, Any]:
        return _list_by_label([frame.volumes_ml for frame in self.frames])

    def structure(self, name: str) -> NDArray[np.bool_]:
        return self._stack(frame.structure(name) for frame in self.frames)

    def probability(self, name: str) -> NDArray[np.float32]:
        return self._stack(frame.probability(name) for frame in self.frames)

    def encode_map(self, label: int, name: str) -> bytes:
        maps = [frame._build_map(label) for frame in self.frames]
        return self._encode_values(name, np.stack(maps, axis=-1))

    def encode(self, name: str) -> bytes:
        """Return the masks of all frames as one file's content."""
        if not name.lower().endswith(_FORMATS_WITH_TIME) or name.lower().endswith(".seg.nrrd"):
            raise UsageError(f"{name}: a time series is saved as {', '.join(_FORMATS_WITH_TIME)}.")
        masks = [self.labels.paint(frame.prediction.mask) for frame in self.frames]
        return self._encode_values(name, np.stack(masks, axis=-1))
