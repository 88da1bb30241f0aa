"""The predict command."""

from pathlib import Path

import tensorflow as tf

from common.images import predicting
from common.images.results import prediction_file, scoring
from common.logging import Log
from tensorflow_epl_resnet import resolve
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.dataloading import loader
from tensorflow_epl_resnet.deploy import exporting, weight_loader
from tensorflow_epl_resnet.distributed.process_group import ProcessGroup


def predict(request: Config, group: ProcessGroup, places: list[Path]) -> None:
    log = Log()
    config, source = resolve.for_inference(request, log.info)
    outputs = len(source.manifest.classes)
    prediction_file.check_place(config.out)
    images = predicting.list_inputs(config, group, places, source.manifest)
    classes = predicting.name_outputs(config, source.manifest, outputs)
    if weight_loader.is_export(source):
        classify = exporting.open_export(source.folder)
    else:
        classify = tf.function(exporting.open_checkpoint(config, source)[0], autograph=False)
    predictions = []
    with log.progress("predicting", len(images)):
        for items, pixels, _ in loader.padded_batches(config, group, images):
            logits = classify(pixels).numpy()[: len(items)]
            predictions += scoring.list_predictions(
                [images.files[i] for i in items], logits, classes
            )
            log.advance(len(items))
    prediction_file.write(config.out, predictions)
