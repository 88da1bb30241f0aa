"""The predict command.

`requested` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

from pathlib import Path

from common.images import predicting
from common.images.results import prediction_file, scoring
from common.logging import Log
from tensorflow_epl_resnet import resolve
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.dataloading import loader
from tensorflow_epl_resnet.deploy import exporting
from tensorflow_epl_resnet.distributed.process_group import ProcessGroup


def predict(requested: Config, group: ProcessGroup, inputs: list[Path]) -> None:
    """Classify the images in the given files and folders, and write the predictions."""
    log = Log()
    config, source = resolve.resolve_inference(requested, log.info)
    manifest = source.manifest
    prediction_file.check_place(config.out)
    images = predicting.list_inputs(config, group, inputs, manifest)
    class_names = predicting.name_outputs(config, manifest, len(manifest.classes))
    if manifest.is_export:
        compute_logits = exporting.open_export(source.folder)
    else:
        compute_logits = exporting.open_checkpoint(config, source)

    predictions = []
    with log.progress("predicting", len(images)):
        for batch in loader.load_evaluation_batches(config, group, images):
            files = [images.files[index] for index in batch.indices]
            logits = compute_logits(batch.pixels).numpy()[: len(files)]  # without the padding
            predictions += scoring.list_predictions(files, logits, class_names)
            log.advance(len(files))
    prediction_file.write(config.out, predictions)
