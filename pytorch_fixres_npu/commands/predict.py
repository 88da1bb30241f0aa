"""The predict command.

`request` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

from common.deploy.inference import HEAT_MAP, PROBABILITIES, UNKNOWN
from common.errors import UsageError
from common.images import predicting
from common.images.results import heat_maps, prediction_file, scoring
from common.images.results.overlay_files import OverlayFiles
from common.logging import Log
from pytorch_fixres_npu import resolve
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading.loader import Loader
from pytorch_fixres_npu.deploy import prediction_table
from pytorch_fixres_npu.deploy.outputs import LOGITS, NetworkOutputs
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import evaluation
from pytorch_fixres_npu.modeling.confidence import Confidence

Outputs = dict[str, NDArray[Any]]  # a batch's, by name


class _RecordingNetwork(torch.nn.Module):
    """Gives logits, as the evaluation's loop expects, and keeps all outputs of the latest batch."""

    def __init__(self, network: NetworkOutputs) -> None:
        super().__init__()
        self.network = network
        self.latest: Outputs = {}

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        outputs: dict[str, torch.Tensor] = dict(
            zip(self.network.names, self.network(images), strict=True)
        )
        self.latest = {name: output.cpu().numpy() for name, output in outputs.items()}
        return outputs[LOGITS]


def _list_predictions(
    files: list[str], outputs: Outputs, classes: list[str], confidence: Confidence | None
) -> list[dict[str, Any]]:
    """Return a batch's records for predictions.jsonl, calibrated if there is a `confidence`."""
    if not confidence:
        return scoring.list_predictions(files, outputs[LOGITS], classes)
    return scoring.list_calibrated_predictions(
        files,
        outputs[PROBABILITIES],
        outputs[UNKNOWN],
        classes,
        confidence.label_thresholds,
        confidence.list_recall_thresholds(len(classes)),
    )


def predict(request: Config, group: ProcessGroup, places: list[Path]) -> None:
    """Classify the images in `places`, and write the predictions as a table and as JSON."""
    config, source = resolve.resolve_inference(request, group.info)
    if config.heat_maps and not source.has_heads:
        raise UsageError(heat_maps.NO_HEAT_MAPS)
    prediction_table.check_place(config.out)
    prediction_file.check_place(config.out)
    images = predicting.list_inputs(config, group, places, source.manifest)
    overlays = OverlayFiles(config.out, images) if config.heat_maps else None
    classes = predicting.name_outputs(config, source.manifest, source.class_count)
    network = group.device.place_network(source.build_network(config.image_size))
    recorder = _RecordingNetwork(NetworkOutputs(config.model, network, source.confidence))
    loader = Loader(config, group, images)

    predictions = []
    for items, logits in evaluation.compute_logits(config, group, recorder, loader, Log()):
        files = [images.files[item] for item in items]
        records = _list_predictions(files, recorder.latest, classes, source.confidence)
        if overlays:
            maps = map(heat_maps.merge_classes, recorder.latest[HEAT_MAP], logits)
            for item, record, heat_map in zip(items, records, maps, strict=True):
                record.update(overlays.write(item, heat_map, config.test_transform))
        predictions += records
    prediction_table.write(config.out, predictions)
    prediction_file.write(config.out, predictions)
