"""The eval command.

`request` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

from functools import partial

from common import settings
from common.images.results import class_report
from common.logging import SUMMARY_STEP
from common.run.evaluation_run import EvaluationRun
from mindspore_slb import APP, PACKAGES, resolve
from mindspore_slb.config import Config
from mindspore_slb.distributed.process_group import ProcessGroup
from mindspore_slb.engine.evaluation import Evaluator


def evaluate(request: Config, group: ProcessGroup) -> None:
    """Score saved weights on the validation split, and write a summary and a report if asked to."""
    run = EvaluationRun(APP, PACKAGES, group)
    config, data, source = resolve.resolve_evaluation(request, group)
    run.note(data)  # keeps the data's warnings for the summary
    # `expected` is the score that a recipe promises. A lone .ckpt file, which has no manifest, is
    # checked against it here. This app's own runs were checked when their training ended.
    if config.expected and not source.manifest:
        run.compare_with_recipe(data.val.list_files(), data.used_classes)
    with run.open(config) as log:
        log.record("PARAMETER", settings.to_dict(config), line="")  # to the log file alone
        log.info(f"Evaluating {source.path} on {len(data.val)} images of {data.val.root}")
        metrics = Evaluator(config, source.inference_weights).score(data.val, group, log)
        scores = metrics.scores()

        # The line that Huawei's reference prints.
        accuracies = {"top_1_accuracy": scores["top1"], "top_5_accuracy": scores["top5"]}
        line = f"result: {accuracies} ckpt= {source.path}"
        log.record(SUMMARY_STEP, {f"val.{name}": value for name, value in scores.items()}, line)

        build_sections = partial(class_report.build_sections, metrics, data.val, data.classes)
        details = {"quant_type": config.quant_type, "scored_from": source.path.name}
        result = run.finish(scores, len(data.val), source.sha256, build_sections, details)
    log.info(result)
