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

_TABLE, _HEADER = "predictions.csv", ("file", "label", "score", "unknown")


def _row(record: Mapping[str, Any]) -> tuple[csv_files.Cell, ...]:
    label = "|".join(record.get("labels", record["classes"][:1]))
    return record["file"], label, record["scores"][0], record.get("unknown")


def predict(request: Config, group: ProcessGroup, places: list[Path]) -> None:
    config, source = resolve.for_inference(request, group.info)
    table = (config.out or Path()) / _TABLE
    editable_files.check([table])
    prediction_file.check_place(config.out)
    images = predicting.list_inputs(config, group, places, source.manifest)
    classes = predicting.name_outputs(config, source.manifest, source.outputs)
    network = group.device.adopt(source.network(config.image_size))
    loader, known, records = Loader(config, group, images), source.confidence, []
    with networks.recording_features(config.model, network) as latest:
        for items, logits in evaluation.outputs(config, group, network, loader, Log()):
            files = [images.files[item] for item in items]
            if known:
                shares, is_far = known.answers(torch.from_numpy(logits), latest().cpu())
                records += scoring.list_calibrated_predictions(
                    files, shares.numpy(), is_far.numpy(), classes, known.label_thresholds
                )
            else:
                records += scoring.list_predictions(files, logits, classes)
    editable_files.write_or_divert(table, csv_files.encode(_HEADER, map(_row, records)))
    prediction_file.write(config.out, records)
