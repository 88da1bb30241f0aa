"""The eval command."""

from functools import partial

from common import settings
from common.images.results import class_report
from common.run.evaluation_run import EvaluationRun
from mindspore_slb import APP, PACKAGES, resolve
from mindspore_slb.config import Config
from mindspore_slb.distributed.process_group import ProcessGroup
from mindspore_slb.engine.evaluation import Classifier


def evaluate(request: Config, group: ProcessGroup) -> None:
    run = EvaluationRun(APP, PACKAGES, group)
    config, images, source = resolve.for_evaluation(request, group)
    run.note(images)
    if config.expected and not source.manifest:
        run.compare_with_recipe(images.val.list_files(), images.used_classes)
    with run.open(config) as log:
        log.record("PARAMETER", settings.to_dict(config), line="")
        log.info(f"Evaluating {source.path} on {len(images.val)} images of {images.val.root}")
        meter = Classifier(config, source.weights).score(images.val, group, log)
        scores = meter.scores()
        accuracies = {"top_1_accuracy": scores["top1"], "top_5_accuracy": scores["top5"]}
        line = f"result: {accuracies} ckpt= {source.path}"
        log.record([], {f"val.{name}": value for name, value in scores.items()}, line)
        sections = partial(class_report.build_sections, meter, images.val, images.classes)
        details = {"quant_type": config.quant_type, "scored_from": source.path.name}
        result = run.finish(scores, len(images.val), source.sha256, sections, details)
    log.info(result)
