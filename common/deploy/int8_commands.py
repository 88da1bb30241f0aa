"""eval and predict on an export's INT8 file, which need no training framework."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from common import checkpoints, settings
from common.deploy import int8, predict
from common.deploy.classifier_part import ClassifierPart, is_classifier
from common.deploy.inference import INT8_SUFFIX
from common.deploy.predict import SingleProcess
from common.errors import UsageError, show
from common.images import sources
from common.images.results import class_report
from common.manifests import Manifest
from common.run.evaluation_run import EvaluationRun


def is_for_int8_file(command: str, config: Any) -> bool:
    """Return whether the command is to run on a calibrated file, and so without the framework."""
    place = config.checkpoint if command in ("eval", "predict") else None
    manifest = checkpoints.find_manifest(place) if place and os.path.exists(place) else None
    if manifest is None or not is_classifier(manifest):
        return False
    has_int8 = manifest.read_part(ClassifierPart).int8 is not None
    return has_int8 and _file_for(place, manifest).endswith(INT8_SUFFIX)


def _file_for(place: Any, manifest: Manifest) -> str:
    return str(
        place.name
        if place.name.endswith(INT8_SUFFIX)
        else manifest.read_part(ClassifierPart).inference.file
    )


def run(
    app: str,
    command: str,
    config: Any,
    files: Sequence[Path],
    framework_groups: Collection[str],
    load: int8.Load = sources.load_for_evaluation,
) -> None:
    """Run eval or predict on the calibrated file. Flags of the `framework_groups` are refused."""
    folder = config.checkpoint.parent if config.checkpoint.is_file() else config.checkpoint
    export = checkpoints.verify(folder, app)
    rules, given = settings.get_rules(config), sorted(settings.get_given_names(config))
    unusable = [settings.flag(name) for name in given if rules[name].group in framework_groups]
    if unusable or config.device not in ("auto", "cpu"):
        raise UsageError(
            f"{(unusable or ['--device'])[0]} has no effect on an INT8 export, which runs in one "
            "process on the CPU. Leave it out, or give the run's folder."
        )
    manifest, name = export.manifest, _file_for(config.checkpoint, export.manifest)
    inference = replace(manifest.read_part(ClassifierPart).inference, file=name)
    show(f"Using {inference.file}, in onnxruntime on the CPU")
    if command == "predict":
        return predict.predict(config, files)
    group = SingleProcess()
    config, data = load(config, group, folder / inference.file, manifest, len(manifest.classes))
    evaluation = EvaluationRun(app, ("onnxruntime", "numpy"), group)
    evaluation.note(data)
    with evaluation.open(config):
        meter = int8.score(folder / inference.file, inference, data.val)
        sections = partial(class_report.build_sections, meter, data.val, data.classes)
        details, digest = {"scored_from": inference.file}, manifest.weights_sha256
        show(evaluation.finish(meter.scores(), len(data.val), digest, sections, details))
