"""A network's outputs for many images: predict, and the reference's extraction."""

from pathlib import Path

from common import metrics
from common.data import classification
from common.logging import Log
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading.loader import Loader
from pytorch_fixres_npu.deploy import weight_loader
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import evaluation


def predict(config: Config, group: ProcessGroup, places: list[Path]) -> None:
    source = weight_loader.require(config, group.info)
    config = weight_loader.adopt(config, source)
    images = classification.list_inputs(config, group, places, source.manifest)
    classes = classification.names_or_numbers(config, source.manifest, source.outputs)
    network, loader = group.device.adopt(source.network()), Loader(config, group, images)
    predictions = []
    for items, logits in evaluation.outputs(config, group, network, loader, Log()):
        predictions += metrics.predictions([images.files[item] for item in items], logits, classes)
    classification.write_predictions(config.out, predictions)
