"""The predict command."""

from pathlib import Path

from common.images import predicting
from common.images.results import prediction_file, scoring
from common.logging import Log
from mindspore_slb import resolve
from mindspore_slb.config import Config
from mindspore_slb.distributed.process_group import ProcessGroup
from mindspore_slb.engine.evaluation import Classifier


def predict(request: Config, group: ProcessGroup, places: list[Path]) -> None:
    log = Log()
    config, source = resolve.for_inference(request, log.info)
    resolve.require_transforms(config, source)
    prediction_file.check_place(config.out)
    images = predicting.list_inputs(config, group, places, source.manifest)
    classes = predicting.name_outputs(config, source.manifest, source.outputs)
    predictions = []
    with log.progress("predicting", len(images)):
        for items, logits in Classifier(config, source.weights).logits(images, group):
            predictions += scoring.list_predictions(
                [images.files[i] for i in items], logits, classes
            )
            log.advance(len(items))
    prediction_file.write(config.out, predictions)
