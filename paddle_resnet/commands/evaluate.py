"""The eval command."""

from functools import partial

from common.data import classification
from common.run import class_report
from common.run.evaluation_run import EvaluationRun
from common.run.weights import with_data_of_run
from paddle_resnet import APP, PACKAGES
from paddle_resnet.config import Config
from paddle_resnet.dataloading.loader import Loader
from paddle_resnet.deploy import exporting, weight_loader
from paddle_resnet.distributed import process_group
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine import evaluation
from paddle_resnet.engine.meters import keyed, log_settings


def evaluate(config: Config, group: ProcessGroup) -> None:
    run = EvaluationRun(APP, PACKAGES, group)
    source = weight_loader.require(config, group.info)
    config = weight_loader.as_trained(config, source)
    config = with_data_of_run(config, group, source.path, source.manifest)
    config = process_group.with_cpu_defaults(config, group, batch_size=16)
    images = classification.load_validation_images(config, group, source.manifest, source.outputs)
    run.warnings += images.warnings
    with run.open(config, config.report_file) as log:
        log_settings(log, config, start_epoch=0)
        log.info(f"Evaluating {source.path} on {len(images.val)} images of {images.val.root}")
        classify = evaluation.open_classifier(config, group, source)
        meter, scores = evaluation.evaluate(
            config, group, classify, Loader(config, group), images.val, log
        )
        log.record([], keyed("val", scores))
        sections = partial(class_report.classification_sections, meter, images.val, images.classes)
        result = run.finish(meter.scores(), len(images.val), source.sha256, sections)
    if config.inference_dir and group.is_main:
        exporting.export(config, source, images.classes, config.inference_dir)
    log.info(result)
