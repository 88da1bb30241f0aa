"""The predict command."""

from pathlib import Path

from common import classification, metrics
from common.log import Log
from mindspore_slb import sources
from mindspore_slb.config import Config
from mindspore_slb.evaluation import Classifier
from mindspore_slb.runtime import Group


def predict(config: Config, group: Group, places: list[Path]) -> None:
    log = Log()
    images = classification.find_images(config, group, places)
    config, source = sources.for_inference(config, log.say)
    sources.require_transforms(config, source)
    classes = classification.names_or_numbers(config, source.manifest, source.outputs)
    predictions = []
    with log.progress("predicting", len(images)):
        for items, logits in Classifier(config, source.weights).logits(images, group):
            predictions += metrics.predictions([images.files[i] for i in items], logits, classes)
            log.advance(len(items))
    classification.write_predictions(config.out, predictions)
