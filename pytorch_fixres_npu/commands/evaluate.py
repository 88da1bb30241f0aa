"""The eval command.

`request` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

from dataclasses import asdict

from common import settings
from common.logging import SUMMARY_STEP
from common.run.evaluation_run import EvaluationRun
from pytorch_fixres_npu import APP, PACKAGES, resolve
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading.loader import Loader
from pytorch_fixres_npu.deploy import weight_loader
from pytorch_fixres_npu.deploy.stored_parts import SummaryPart
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import evaluation, overlays, size_sweep, target_recall
from pytorch_fixres_npu.engine.assessment import Assessment, check_place


def evaluate(request: Config, group: ProcessGroup) -> None:
    """Score weights at their test size and at --sizes, and print the result."""
    run = EvaluationRun(APP, PACKAGES, group)
    config, data, source = resolve.resolve_evaluation(request, group)
    run.note(data)  # keeps the data's warnings for the summary
    # `expected` is the score that a recipe promises. Weights from elsewhere, which have no
    # manifest, are checked against it here. This app's own were checked when their training ended.
    if config.expected and not source.manifest:
        run.compare_with_recipe(data.val.list_files(), data.used_classes)
    with run.open(config, config.report_file) as log:
        check_place(run.out)
        log.record("PARAMETER", settings.to_dict(config), line="")  # to the log file alone
        log.info(
            f"Evaluating {config.pretrained or source.path} at {config.image_size} px "
            f"on {len(data.val)} images of {data.val.root}"
        )
        network = group.device.place_network(source.build_network(config.image_size))
        loader = Loader(config, group, data.val)
        meter, scores = evaluation.evaluate(config, group, network, loader, log)
        evaluation.log_scores(log, SUMMARY_STEP, scores, len(data.val))

        # A checkpoint of fine-tuning also has the tensors that it changed, as they were before.
        before_finetuning = source.content.get("before", {}) if config.sizes else {}
        known_scores = {"top1": scores["top1"]}
        sweep = size_sweep.measure(
            config, group, network, data.val, before_finetuning, config.sizes, known_scores
        )

        assessment = Assessment(meter, data.val, data.classes, source.confidence)
        assessment.add_to_evaluation(run)

        def render_sections() -> dict[str, str]:
            draw_overlay = overlays.make_drawer(config, group, network, data.val, meter.heat_maps)
            return size_sweep.render_section(sweep) | assessment.render_sections(draw_overlay)

        details = {"input_size": config.image_size, **asdict(SummaryPart(sizes=sweep))}
        # Each score of the sweep took one pass over the images.
        passes_in_sweep = sum(len(scores_at_size) for scores_at_size in sweep.values())
        result = run.finish(
            meter.scores(),
            len(data.val),
            weight_loader.digest(source.weights),
            render_sections,
            details | assessment.to_summary(),
            passes=max(1, passes_in_sweep),
        )
    if sweep:
        log.info(size_sweep.describe(sweep))
    log.info(target_recall.describe(assessment.outcomes) + result)
    if sweep and not run.out:
        log.info("With --out DIR this also writes a report with the plot.")
    log.info_on_pipe(_format_as_reference(scores))


def _format_as_reference(scores: dict[str, float]) -> str:
    """Return the two lines that the reference ends with, which scripts may look for."""
    names = [name for name in ("top1", "top5") if name in scores]
    percent = {f"val_{name}": round(100 * scores[name], 4) for name in names}
    return f"{percent}\nValidation accuracy: {tuple(percent.values())}"
