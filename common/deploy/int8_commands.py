"""eval and predict on an export's INT8 file, which need no training framework."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from common import checkpoints, settings
from common.deploy import int8, predict
from common.deploy.classifier_part import ClassifierPart, is_classifier
from common.deploy.inference import INT8_SUFFIX
from common.deploy.int8_loss import MakeMeter
from common.deploy.predict import SingleProcess
from common.errors import UsageError, show
from common.images import sources
from common.images.results import class_report
from common.images.results.scoring import ClassificationMetrics
from common.manifests import Manifest
from common.run.evaluation_run import EvaluationRun


def is_for_int8_file(command: str, config: Any) -> bool:
    """Return whether the command is to run on an INT8 file, and so without the framework."""
    place = config.checkpoint if command in ("eval", "predict") else None
    if not place or not os.path.exists(place):
        return False
    manifest = checkpoints.find_manifest(place)
    if manifest is None or not is_classifier(manifest):
        return False
    has_int8 = manifest.read_part(ClassifierPart).int8 is not None
    return has_int8 and _choose_file(place, manifest).endswith(INT8_SUFFIX)


def _choose_file(place: Path, manifest: Manifest) -> str:
    """Return the name of the INT8 file that `place` is, or else that of the export's default."""
    if place.name.endswith(INT8_SUFFIX):
        return place.name
    return manifest.read_part(ClassifierPart).inference.file


def _refuse_framework_flags(config: Any, framework_groups: Collection[str]) -> None:
    rules = settings.get_rules(config)
    given = sorted(settings.get_given_names(config))
    unusable = [settings.flag(name) for name in given if rules[name].group in framework_groups]
    if config.device not in ("auto", "cpu"):
        unusable.append("--device")
    if unusable:
        raise UsageError(
            f"{unusable[0]} has no effect on an INT8 export, which runs in one "
            "process on the CPU. Leave it out, or give the run's folder."
        )


def run(
    app: str,
    command: str,
    config: Any,
    files: Sequence[Path],
    framework_groups: Collection[str],
    load: int8.Load = sources.load_for_evaluation,
    predict_files: Callable[[Any, Sequence[Path]], object] = predict.predict,
    make_meter: MakeMeter = ClassificationMetrics,
) -> None:
    """Run eval or predict on the INT8 file. Flags of the `framework_groups` are refused.

    An app that writes more files or has more scores gives its `predict_files` or `make_meter`.
    """
    folder = config.checkpoint.parent if config.checkpoint.is_file() else config.checkpoint
    manifest = checkpoints.verify(folder, app).manifest
    _refuse_framework_flags(config, framework_groups)
    name = _choose_file(config.checkpoint, manifest)
    inference = replace(manifest.read_part(ClassifierPart).inference, file=name)
    show(f"Using {inference.file}, in onnxruntime on the CPU")
    if command == "predict":
        predict_files(config, files)
        return
    group = SingleProcess()
    config, data = load(config, group, folder / inference.file, manifest, len(manifest.classes))
    evaluation = EvaluationRun(app, ("onnxruntime", "numpy"), group)
    evaluation.note(data)
    with evaluation.open(config):
        meter = int8.score(folder / inference.file, inference, data.val, make_meter)
        sections = partial(class_report.build_sections, meter, data.val, data.classes)
        details = {"scored_from": inference.file}
        digest = manifest.weights_sha256
        show(evaluation.finish(meter.scores(), len(data.val), digest, sections, details))
