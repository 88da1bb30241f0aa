"""The predict command."""

from pathlib import Path

from common import classification, metrics, order
from common.log import Log
from paddle_resnet import evaluation, runtime, sources
from paddle_resnet.config import Config
from paddle_resnet.loader import Loader
from paddle_resnet.runtime import Group


def predict(config: Config, group: Group, places: list[Path]) -> None:
    log = Log()
    images = classification.find_images(config, group, places)
    source = sources.require(config, log.say)
    config = runtime.with_cpu_defaults(sources.as_trained(config, source), group, batch_size=16)
    classes = classification.names_or_numbers(config, source.manifest, source.outputs)
    classify = evaluation.open_classifier(config, group, source)
    plan = order.evaluation_batches(len(images), config.batch_size, rank=0, world=1)
    predictions = []
    with log.progress("predicting", len(images)):
        for batch in Loader(config, group).batches(images, plan):
            files = [images.files[item] for item in batch.items]
            predictions += metrics.predictions(files, classify(batch.images), classes)
            log.advance(len(files))
    classification.write_predictions(config.out, predictions)
