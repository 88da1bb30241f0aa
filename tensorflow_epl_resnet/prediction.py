"""The predict command."""

from pathlib import Path

import tensorflow as tf

from common import classification, metrics
from common.log import Log
from tensorflow_epl_resnet import evaluation, exporting, sources
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.runtime import Group


def predict(config: Config, group: Group, places: list[Path]) -> None:
    log = Log()
    images = classification.find_images(config, group, places)
    config, source = sources.load(config, log.say)
    outputs = len(source.manifest["classes"])
    classes = classification.names_or_numbers(config, source.manifest, outputs)
    if sources.is_export(source):
        classify = exporting.open_export(source.folder)
    else:
        classify = tf.function(exporting.open_checkpoint(config, source)[0], autograph=False)
    predictions = []
    with log.progress("predicting", len(images)):
        for items, pixels, _ in evaluation.in_step(config, group, images):
            logits = classify(pixels).numpy()[: len(items)]
            predictions += metrics.predictions([images.files[i] for i in items], logits, classes)
            log.advance(len(items))
    classification.write_predictions(config.out, predictions)
