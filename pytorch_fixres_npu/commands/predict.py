"""The predict command."""

from pathlib import Path

from common.images import predicting
from common.images.results import scoring
from common.logging import Log
from pytorch_fixres_npu import resolve
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading.loader import Loader
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import evaluation


def predict(request: Config, group: ProcessGroup, places: list[Path]) -> None:
    config, source = resolve.for_inference(request, group.info)
    images = predicting.list_inputs(config, group, places, source.manifest)
    classes = predicting.names_or_numbers(config, source.manifest, source.outputs)
    network, loader = group.device.adopt(source.network()), Loader(config, group, images)
    predictions = []
    for items, logits in evaluation.outputs(config, group, network, loader, Log()):
        predictions += scoring.predictions([images.files[item] for item in items], logits, classes)
    predicting.write_predictions(config.out, predictions)
