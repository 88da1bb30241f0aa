"""What the model that a run keeps says about training images that it was not fitted to."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray


class OutOfFold(NamedTuple):
    """A row for each such image. After fine-tuning, those are the calibration split alone."""

    items: NDArray[np.intp]  # the images' positions in the training split
    targets: NDArray[np.bool_]  # [images, classes]: their labels
    probabilities: NDArray[np.float32]  # [images, classes], calibrated

    def to_tensors(self) -> list[torch.Tensor]:
        """Return the arrays in the form that a checkpoint holds."""
        return [torch.from_numpy(np.ascontiguousarray(array)) for array in self]

    @classmethod
    def from_tensors(cls, tensors: Any) -> Self | None:
        return cls(*(tensor.numpy() for tensor in tensors)) if tensors else None
