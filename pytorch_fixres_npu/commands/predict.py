"""The predict command."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from common import csv_files, editable_files
from common.images import predicting
from common.images.results import prediction_file, scoring
from common.logging import Log
from pytorch_fixres_npu import resolve
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading.loader import Loader
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import evaluation
from pytorch_fixres_npu.modeling import networks

_TABLE = "predictions.csv"
_HEADER = ("file", "label", "score", "unknown")


def _to_table_row(prediction: Mapping[str, Any]) -> tuple[csv_files.Cell, ...]:
    """Return an image's row. Its label is the first class, or several labels joined by |."""
    labels = prediction.get("labels", prediction["classes"][:1])
    return prediction["file"], "|".join(labels), prediction["scores"][0], prediction.get("unknown")


def predict(request: Config, group: ProcessGroup, places: list[Path]) -> None:
    """Classify the images in `places`, and write the predictions as a table and as JSON."""
    config, source = resolve.for_inference(request, group.info)
    table = (config.out or Path()) / _TABLE
    editable_files.check([table])
    prediction_file.check_place(config.out)
    images = predicting.list_inputs(config, group, places, source.manifest)
    classes = predicting.name_outputs(config, source.manifest, source.class_count)
    network = group.device.place_network(source.build_network(config.image_size))
    loader = Loader(config, group, images)
    confidence = source.confidence
    predictions = []
    with networks.record_features(config.model, network) as get_features:
        for items, logits in evaluation.compute_logits(config, group, network, loader, Log()):
            files = [images.files[item] for item in items]
            if confidence:
                features = get_features().cpu()
                probabilities, is_unknown = confidence.predict(torch.from_numpy(logits), features)
                predictions += scoring.list_calibrated_predictions(
                    files,
                    probabilities.numpy(),
                    is_unknown.numpy(),
                    classes,
                    confidence.label_thresholds,
                    confidence.list_recall_thresholds(len(classes)),
                )
            else:
                predictions += scoring.list_predictions(files, logits, classes)
    rows = map(_to_table_row, predictions)
    editable_files.write_or_divert(table, csv_files.encode(_HEADER, rows))
    prediction_file.write(config.out, predictions)
