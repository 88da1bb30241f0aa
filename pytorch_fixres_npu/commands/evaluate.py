"""The eval command."""

from common import settings
from common.run.evaluation_run import EvaluationRun
from pytorch_fixres_npu import APP, PACKAGES, resolve
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading.loader import Loader
from pytorch_fixres_npu.deploy import weight_loader
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import evaluation


def evaluate(request: Config, group: ProcessGroup) -> None:
    run = EvaluationRun(APP, PACKAGES, group)
    config, data, source = resolve.for_evaluation(request, group)
    run.note(data)
    if config.expected and not source.manifest:
        run.compare_with_recipe(data.val.list_files(), data.used_classes)
    with run.open(config, config.report_file) as log:
        log.record("PARAMETER", settings.to_dict(config), line="")
        log.info(
            f"Evaluating {config.pretrained or source.path} at {config.image_size} px "
            f"on {len(data.val)} images of {data.val.root}"
        )
        network = group.device.adopt(source.network(config.image_size))
        meter, scores = evaluation.evaluate(
            config, group, network, Loader(config, group, data.val), log
        )
        evaluation.log_scores(log, [], scores, len(data.val))
        before = source.content.get("before", {}) if config.sizes else {}
        sizes = evaluation.sweep(
            config, group, network, data.val, before, config.sizes, {"top1": scores["top1"]}
        )
        thresholds = source.confidence and source.confidence.label_thresholds
        result = run.finish(
            meter.scores(),
            len(data.val),
            weight_loader.digest(source.weights),
            lambda: (
                evaluation.sweep_section(sizes) | meter.sections(data.val, data.classes, thresholds)
            ),
            {"input_size": config.image_size, "sizes": sizes},
            passes=max(1, sum(map(len, sizes.values()))),
        )
    if sizes:
        log.info(evaluation.describe_sweep(sizes))
    log.info(result)
    if sizes and not run.out:
        log.info("With --out DIR this also writes a report with the plot.")
    names = [name for name in ("top1", "top5") if name in scores]
    percent = {f"val_{name}": round(100 * scores[name], 4) for name in names}
    log.info_on_pipe(f"{percent}\nValidation accuracy: {tuple(percent.values())}")
