"""One scan's result: its mask, the labels' volumes, the doubt, and files of the mask.

A label's *doubt* runs from 0 to 1: it is one minus the Dice that the network's own probabilities
expect. *Regions* are labels that may overlap.

Label 0 is the background, so the labels from 1 on are the foreground.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common import editable_files
from common.errors import UsageError
from tensorflow_vnet.imaging import colours
from tensorflow_vnet.imaging.files import dicom_rtstruct, dicom_seg, image_files, volumes
from tensorflow_vnet.imaging.files.volumes import Volume
from tensorflow_vnet.imaging.label_map import INSIDE
from tensorflow_vnet.imaging.labels import Labels, fold_name
from tensorflow_vnet.imaging.predictor import Prediction

RTSTRUCT_ENDING = "rtstruct.dcm"  # any other .dcm is a SEG
_MASK_SUFFIXES = (*volumes.NIFTI, ".nrrd", ".mha", ".dcm", *image_files.MASK_SUFFIXES)


@dataclass(frozen=True)
class Segmentation:
    """Arrays have the axes of the scan's file or array: for DICOM, column, row and slice.

    For an image they are row and column, as it is shown, and for a TIFF stack page, row and column.
    """

    scan: Volume
    labels: Labels
    prediction: Prediction
    warnings: list[str]

    def _to_input_axes(self, values: NDArray[Any]) -> NDArray[Any]:
        """Turn values on the axes of `scan.voxels` to those that the class describes."""
        stored = self.scan.as_stored(values)
        if not self.scan.image_info:
            return stored
        return stored.T[0] if stored.shape[2] == 1 else stored.T

    @property
    def mask(self) -> NDArray[np.unsignedinteger[Any]]:
        """The labels' values at each voxel. Of regions that overlap, it shows the innermost."""
        return self._to_input_axes(self.labels.paint(self.prediction.mask))

    @property
    def affine(self) -> NDArray[np.float64]:
        """The matrix from the mask's indices to RAS in mm, as in nibabel."""
        # `placement` leads from the file's indices to its own unit of length, which is `unit` mm.
        affine = np.diag([*[self.scan.unit] * 3, 1]) @ self.scan.placement
        if self.scan.image_info:  # its mask lists the file's axes from the last
            return affine[:, [1, 0, 2, 3] if self.scan.stored_shape[2] == 1 else [2, 1, 0, 3]]
        return affine

    @property
    def sizes_px(self) -> dict[str, int]:
        """The number of pixels or voxels in each foreground label, by its name."""
        counts = self.prediction.mask.count_voxels_by_label()[1:]
        return dict(zip(self.labels.names[1:], counts.tolist(), strict=True))

    @property
    def volumes_ml(self) -> dict[str, float]:
        """Each foreground label's millilitres by its name; none if the scan has no spacing."""
        if not self.scan.has_spacing:
            return {}
        counts = self.prediction.mask.count_voxels_by_label()[1:]
        voxel_mm3 = abs(np.linalg.det(self.affine))
        sizes = counts * voxel_mm3 / volumes.MM3_PER_ML
        return dict(zip(self.labels.names[1:], sizes.tolist(), strict=True))

    @property
    def doubts(self) -> dict[str, float]:
        """Each label's doubt by its name, without the labels of which the network sees no sign."""
        pairs = zip(self.labels.names[1:], self.prediction.doubt.tolist(), strict=True)
        return {name: doubt for name, doubt in pairs if not np.isnan(doubt)}

    @property
    def doubt(self) -> float:
        """The mean of `doubts`."""
        return float(np.mean(list(self.doubts.values()) or [0]))

    def _find_label(self, name: str) -> int:
        """Return the index of the label with that name, or refuse the name."""
        names = list(map(fold_name, self.labels.names))
        if fold_name(name) not in names:
            raise UsageError(f"there is no {name}. The labels are {', '.join(self.labels.names)}.")
        return names.index(fold_name(name))

    def structure(self, name: str) -> NDArray[np.bool_]:
        """Return all voxels of one label, also those that `mask` shows as another region's."""
        return self._to_input_axes(self.prediction.mask.is_inside(self._find_label(name)))

    def _build_map(self, label: int) -> NDArray[np.float32]:
        """Return a foreground label's probabilities on the axes of `scan.voxels`."""
        if not self.prediction.build_map:
            raise UsageError("the probabilities were not kept. Predict with probabilities=True.")
        if label == 0:
            raise UsageError("the background has no map of probabilities. Name another label.")
        return self.prediction.build_map(label - 1 + self.labels.first_foreground_output)

    def probability(self, name: str) -> NDArray[np.float32]:
        """Return each voxel's probability of one label, before any stray parts were erased."""
        return self._to_input_axes(self._build_map(self._find_label(name)))

    def encode_map(self, label: int, name: str) -> bytes:
        """Return a label's probabilities as a file's content, in the format of `name`."""
        return self._encode_values(name, self._build_map(label))

    def _encode_values(self, name: str, values: NDArray[Any]) -> bytes:
        """Return values on the axes of `scan.voxels` as a file in the format of `name`."""
        if name.lower().endswith(image_files.MASK_SUFFIXES):
            return volumes.encode_mask_as_image(name, values, self.scan, dict(self.labels.colours))
        return volumes.encode_mask_as(name, values, self.scan)

    def _encode_for_slicer(self, name: str) -> bytes:
        """Return a .seg.nrrd file. Each label goes into the first layer where it overlaps none.

        The mask has a code for each combination of labels, so the layers are built by code.
        """
        mask = self.prediction.mask
        is_code_used = mask.count_voxels_by_code() > 0
        is_inside = (mask.table == INSIDE) & is_code_used[:, None]  # by code and label
        layers = np.zeros((len(mask.table), len(self.labels)), np.uint8)  # by code and layer
        header: dict[str, str] = {}
        for label, title in enumerate(self.labels.names[1:], start=1):
            is_layer_taken = layers[is_inside[:, label]].any(0)
            layer = int(is_layer_taken.argmin())
            layers[is_inside[:, label], layer] = label
            segment = {"ID": f"Segment_{label}", "Name": title, "Layer": layer, "LabelValue": label}
            segment["Color"] = " ".join(f"{part / 255:.6g}" for part in colours.choose_rgb(label))
            header |= {f"Segment{label - 1}_{key}": str(value) for key, value in segment.items()}
        layer_count = max(1, layers.any(0).sum())
        return volumes.encode_mask_as(name, layers[:, :layer_count][mask.codes], self.scan, header)

    def encode(self, name: str) -> bytes:
        """Return the mask as a file's content, in the format that the ending of `name` gives."""
        if not name.lower().endswith(_MASK_SUFFIXES):
            raise UsageError(f"{name}: a mask's name ends in {', '.join(_MASK_SUFFIXES)}.")
        if name.lower().endswith(".dcm"):
            # `images` has the headers of a DICOM series, and is empty for any other scan.
            if not self.scan.images:
                raise UsageError(f"a DICOM mask refers to a series, and {self.scan.path} is none.")
            if name.lower().endswith(RTSTRUCT_ENDING):
                return dicom_rtstruct.encode(self.prediction.mask, self.labels, self.scan)
            return dicom_seg.encode(self.prediction.mask, self.labels, self.scan)
        if volumes.is_segmentation(Path(name)):
            return self._encode_for_slicer(name)
        return self._encode_values(name, self.labels.paint(self.prediction.mask))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write NIfTI, NRRD, MetaImage, Slicer's .seg.nrrd, PNG, TIFF or DICOM, by the name.

        A name that ends in rtstruct.dcm gives an RTSTRUCT, and any other .dcm a SEG. An existing
        file is replaced only if it was saved like this and has not changed since.
        """
        path = Path(path)
        try:
            content = self.encode(path.name)
        except volumes.BadFileError as error:  # its remedy is a flag, which a program does not have
            raise UsageError(f"{error.path}: {error.cause}.") from error
        editable_files.write(path, content, flag="path")
