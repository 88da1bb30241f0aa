"""The end of a training: export, evaluate the files as they are read back, and report.

The *packed file* is the export's .slb file, with each convolution's weight in a few bits. The
*integer file* is its ONNX file with 8-bit activations. The *search* is the training of the low-bit
weights.
"""

from dataclasses import replace

from common import checkpoints
from common.errors import RunError
from common.images.results import diagnosis
from common.images.results.scoring import ClassificationMetrics, is_clearly_below
from common.logging import SUMMARY_STEP
from common.run.summary_record import Summary
from common.run.training_run import TrainingRun
from mindspore_slb import APP
from mindspore_slb.deploy import exporting, packing, records, weight_loader
from mindspore_slb.deploy.records import OtherTop1, SummaryPart
from mindspore_slb.deploy.saved_weights import SavedWeights
from mindspore_slb.engine import charts
from mindspore_slb.engine.trainer import Trainer
from mindspore_slb.engine.training import Training

_USUAL_TOP1_LOSS = 0.05  # of a low-bit network against the float one


def finish(run: TrainingRun, trainer: Trainer) -> None:
    """Export the last checkpoint, score the packed file, and write the summary and the report."""
    training = trainer.training
    integer_top1 = None
    if training.group.is_main:
        integer_top1 = _export_last_checkpoint(run, training)
    training.group.barrier()
    packed = weight_loader.load_folder(checkpoints.verify(run.export_folder, APP))
    metrics = None
    if len(training.data.val):
        metrics = trainer.score(training.data.val, packed.inference_weights)
    if not training.group.is_main:
        return
    if packed.sha256 != run.last_checkpoint().manifest.weights_sha256:
        raise RunError(f"{packed.path} does not hold the last checkpoint's weights.")
    _report(run, training, packed, metrics, integer_top1)


def describe(summary: Summary) -> str:
    """Return the lines that follow a training's result on the console."""
    result = summary.read_part(SummaryPart)
    text = f"\nPacked:       {result.scored_from}, {packing.describe_size(result.bytes)}"
    # The top-1 of each network to compare with that was scored, by names such as "float".
    others = records.to_entries(result.top1_of) if result.top1_of else {}
    if others:
        listed = ", ".join(f"{name.replace('_', ' ')} {top1:.4f}" for name, top1 in others.items())
        text += f"\nOther top-1:  {listed}"
    return text


def _export_last_checkpoint(run: TrainingRun, training: Training) -> float | None:
    """Write the run's export, and return its integer file's top-1 if that was scored."""
    config = training.config
    data = training.data
    last = weight_loader.load_folder(run.last_checkpoint())
    ranges = exporting.find_activation_ranges(config, last, data.train)
    return exporting.export(config, last, data.classes, run.export_folder, ranges, data.val)


def _report(
    run: TrainingRun,
    training: Training,
    packed: SavedWeights,
    metrics: ClassificationMetrics | None,
    integer_top1: float | None,
) -> None:
    """Write the summary and the report. `metrics` is None if there is no validation split.

    `packed` are the weights as read back from the packed file, and `integer_top1` is the accuracy
    of the ONNX file with 8-bit activations, if that was scored.
    """
    scores = metrics.scores() if metrics else {}
    run.log.record(SUMMARY_STEP, {f"val.{name}": value for name, value in scores.items()})
    sizes = packing.measure_sizes(packed.path)
    sections = charts.build_sections(training.schedule, run.progress.history, sizes)
    others = None
    if metrics:
        others = replace(_read_baselines(run.progress.history[0]), integer_file=integer_top1)
        run.warnings += _list_warnings(scores["top1"], len(training.data.val), others)
        if others.float is not None:
            comparison = charts.compare_accuracy_and_size(scores["top1"], others, sizes)
            sections = {"Accuracy against size": comparison, **sections}
    details = records.to_entries(SummaryPart(packed.path.name, sizes, others))
    # This writes both files, and adds what all classifier apps report.
    diagnosis.finish(run, training.config, training.data, metrics, sections, **details)


def _read_baselines(first_epoch: dict[str, float]) -> OtherTop1:
    """Return the top-1 of the networks that precede a search, from the first epoch's scores.

    They are the float network, its weights rounded plainly, and its weights fitted layer by layer.
    The last of these is the run's own network after that epoch.
    """
    if "float.top1" not in first_epoch:  # it did not start from float weights
        return OtherTop1()
    return OtherTop1(
        float=first_epoch["float.top1"],
        rounded=first_epoch["rounded.top1"],
        fitted=first_epoch["val.top1"],
    )


def _list_warnings(top1: float, image_count: int, others: OtherTop1) -> list[str]:
    """Return warnings if the final `top1` is below the search's start, or far below float.

    `image_count` is the size of the validation split, by which a real gap is told from chance.

    `others.fitted` is the top-1 of the low-bit weights that the search started from, and
    `others.float` that of the float network. Each is None if there was no such network.
    """
    warnings = []
    if others.fitted is not None and is_clearly_below(top1, image_count, others.fitted):
        warnings.append(
            f"top-1 {top1:.3f} is clearly below the {others.fitted:.3f} that the search started "
            "from. Start a run with --budget 0, or with a lower --search-lr."
        )
    if others.float is not None:
        usual_top1 = others.float - _USUAL_TOP1_LOSS
        if is_clearly_below(top1, image_count, usual_top1):
            warnings.append(
                f"top-1 {top1:.3f} is far below the float network's {others.float:.3f}. Take more "
                "bits, or a larger --budget."
            )
    return warnings
