"""The eval command.

`request` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

from functools import partial

from common.images.results import class_report
from common.logging import SUMMARY_STEP
from common.run.evaluation_run import EvaluationRun
from paddle_resnet import APP, PACKAGES, resolve
from paddle_resnet.config import Config
from paddle_resnet.dataloading.loader import Loader
from paddle_resnet.deploy import exporting
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine import evaluation
from paddle_resnet.engine.meters import format_for_log, log_settings


def evaluate(request: Config, group: ProcessGroup) -> None:
    """Score the named weights on the validation split, and export them if a folder is named."""
    run = EvaluationRun(APP, PACKAGES, group)
    config, data, source = resolve.resolve_evaluation(request, group)
    run.note(data)  # keeps the data's warnings for the summary
    is_from_elsewhere = source.manifest is None  # weights that this app wrote have a manifest
    if config.expected and is_from_elsewhere:
        # The recipe states a result (`expected`), which is compared only on the same data.
        run.compare_with_recipe(data.val.list_files(), data.used_classes)

    with run.open(config, config.report_file) as log:
        log_settings(log, config, start_epoch=0)
        log.info(f"Evaluating {source.path} on {len(data.val)} images of {data.val.root}")
        classify = evaluation.open_classifier(config, group, source)
        loader = Loader(config, group)
        meter, scores = evaluation.evaluate(config, group, classify, loader, data.val, log)
        log.record(SUMMARY_STEP, format_for_log("val", scores))
        build_sections = partial(class_report.build_sections, meter, data.val, data.classes)
        conclusion = run.finish(meter.scores(), len(data.val), source.sha256, build_sections)

    if config.inference_dir and group.is_main:
        exporting.export(config, source, data.classes, config.inference_dir)
    log.info(conclusion)
