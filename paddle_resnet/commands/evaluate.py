"""The eval command."""

from functools import partial

from common.images.results import class_report
from common.run.evaluation_run import EvaluationRun
from paddle_resnet import APP, PACKAGES, resolve
from paddle_resnet.config import Config
from paddle_resnet.dataloading.loader import Loader
from paddle_resnet.deploy import exporting
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine import evaluation
from paddle_resnet.engine.meters import keyed, log_settings


def evaluate(request: Config, group: ProcessGroup) -> None:
    run = EvaluationRun(APP, PACKAGES, group)
    config, images, source = resolve.for_evaluation(request, group)
    run.note(images)
    if config.expected and not source.manifest:
        run.compare_with_recipe(images.val.list_files(), images.used_classes)
    with run.open(config, config.report_file) as log:
        log_settings(log, config, start_epoch=0)
        log.info(f"Evaluating {source.path} on {len(images.val)} images of {images.val.root}")
        classify = evaluation.open_classifier(config, group, source)
        meter, scores = evaluation.evaluate(
            config, group, classify, Loader(config, group), images.val, log
        )
        log.record([], keyed("val", scores))
        sections = partial(class_report.build_sections, meter, images.val, images.classes)
        result = run.finish(meter.scores(), len(images.val), source.sha256, sections)
    if config.inference_dir and group.is_main:
        exporting.export(config, source, images.classes, config.inference_dir)
    log.info(result)
