"""The end of a training: export, evaluate the files as they are read back, and report."""

from collections.abc import Mapping
from typing import Any

from common import checkpoints
from common.errors import RunError
from common.images.results import diagnosis
from common.images.results.scoring import is_clearly_below
from common.run.summary_record import Summary
from common.run.training_run import TrainingRun
from mindspore_slb import APP
from mindspore_slb.config import FLOAT
from mindspore_slb.deploy import exporting, packing, weight_loader
from mindspore_slb.engine import charts
from mindspore_slb.engine.trainer import Trainer
from mindspore_slb.modeling import resnet

_USUAL_LOSS_TO_FLOAT = 0.05


def finish(run: TrainingRun, trainer: Trainer) -> None:
    config, group, data, meter = trainer.run.config, trainer.run.group, trainer.run.data, None
    if group.is_main:
        last = weight_loader.from_stored(run.last_checkpoint())
        ranges = exporting.activation_ranges(config, last, data.train)
        integer = exporting.export(config, last, data.classes, run.export_folder, ranges, data.val)
    group.barrier()
    packed = weight_loader.from_stored(checkpoints.verify(run.export_folder, APP))
    if len(data.val):
        resnet.load(trainer.classifier.network, packed.weights)
        meter = trainer.classifier.score(data.val, group, run.log)
    if not group.is_main:
        return
    if packed.sha256 != last.stored["weights_sha256"]:
        raise RunError(f"{packed.path} does not hold the last checkpoint's weights.")
    scores, sizes = meter.scores() if meter else {}, packing.sizes(packed.path)
    run.log.record([], {f"val.{name}": value for name, value in scores.items()})
    sections = charts.sections(trainer.run.schedule, run.progress.history, sizes)
    details: dict[str, Any] = {"scored_from": packed.path.name, "bytes": sizes}
    if meter:
        details["top1_of"] = others = _other_scores(run, integer)
        run.warnings += _warnings(scores["top1"], len(data.val), others)
        if FLOAT in others:
            chart = charts.by_size(others | {"searched": scores["top1"]}, sizes)
            sections = {"Accuracy against size": chart, **sections}
    diagnosis.finish(run, config, data, meter, sections, **details)


def _other_scores(run: TrainingRun, integer: Mapping[str, float]) -> dict[str, float]:
    """Return the top-1 of the integer file, and of the networks that a search started from."""
    first, found = run.progress.history[0], {}
    if "float.top1" in first:
        found = {name: first[f"{name}.top1"] for name in (FLOAT, "rounded")}
        found["fitted"] = first["val.top1"]
    return found | ({"integer_file": integer["top1"]} if integer else {})


def _warnings(top1: float, examples: int, others: Mapping[str, float]) -> list[str]:
    found = []
    if is_clearly_below(top1, examples, start := others.get("fitted", 0)):
        found.append(
            f"top-1 {top1:.3f} is clearly below the {start:.3f} that the search started from. "
            "Start a run with --budget 0, or with a lower --search-lr."
        )
    if is_clearly_below(top1, examples, others.get(FLOAT, 0) - _USUAL_LOSS_TO_FLOAT):
        found.append(
            f"top-1 {top1:.3f} is far below the float network's {others[FLOAT]:.3f}. Take more "
            "bits, or a larger --budget."
        )
    return found


def describe(summary: Summary) -> str:
    """Return the lines that follow a training's result on the console."""
    sizes = exporting.describe(summary.stored["bytes"])
    text = f"\nPacked:       {summary.stored['scored_from']}, {sizes}"
    if others := summary.stored.get("top1_of"):
        listed = ", ".join(f"{name.replace('_', ' ')} {top1:.4f}" for name, top1 in others.items())
        text += f"\nOther top-1:  {listed}"
    return text
