"""The predict command.

`request` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

from pathlib import Path

from common.data import order
from common.images import predicting
from common.images.results import prediction_file, scoring
from common.logging import Log
from paddle_resnet import resolve
from paddle_resnet.config import Config
from paddle_resnet.dataloading.loader import Loader
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine import evaluation


def predict(request: Config, group: ProcessGroup, paths: list[Path]) -> None:
    """Classify these image files and folders, and print the results or write them to --out."""
    log = Log()
    config, source = resolve.resolve_prediction(request, group)
    prediction_file.check_place(config.out)
    images = predicting.list_inputs(config, group, paths, source.manifest)
    classes = predicting.name_outputs(config, source.manifest, source.output_count)
    classify = evaluation.open_classifier(config, group, source)

    samples = order.list_evaluation_batches(len(images), config.batch_size, rank=0, world=1)
    predictions = []
    with log.progress("predicting", len(images)):
        for batch in Loader(config, group).load_batches(images, samples):
            files = [images.files[item] for item in batch.items]
            predictions += scoring.list_predictions(files, classify(batch.images), classes)
            log.advance(len(files))
    prediction_file.write(config.out, predictions)
