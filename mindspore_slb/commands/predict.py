"""The predict command.

`request` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

from pathlib import Path

from common.images import predicting
from common.images.results import prediction_file, scoring
from common.logging import Log
from mindspore_slb import resolve
from mindspore_slb.config import Config
from mindspore_slb.distributed.process_group import ProcessGroup
from mindspore_slb.engine.evaluation import Evaluator


def predict(request: Config, group: ProcessGroup, paths: list[Path]) -> None:
    """Classify the images that `paths` name, which are files or folders."""
    log = Log()
    config, source = resolve.resolve_inference(request, log.info)
    resolve.require_transforms(config, source)
    prediction_file.check_place(config.out)
    images = predicting.list_inputs(config, group, paths, source.manifest)
    classes = predicting.name_outputs(config, source.manifest, source.output_count)
    predictions = []
    with log.progress("predicting", len(images)):
        evaluator = Evaluator(config, source.inference_weights)
        for indices, logits in evaluator.compute_outputs(images, group):
            files = [images.files[index] for index in indices]
            predictions += scoring.list_predictions(files, logits, classes)
            log.advance(len(indices))
    prediction_file.write(config.out, predictions)
