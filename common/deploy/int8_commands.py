"""eval and predict on an export's INT8 file, which need no training framework."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from common import checkpoints, settings
from common.checkpoints import Checkpoint
from common.deploy import int8, predict
from common.deploy.classifier_part import ClassifierPart, is_classifier
from common.deploy.inference import INT8_SUFFIX, Inference
from common.deploy.predict import SingleProcess
from common.errors import UsageError, show
from common.images import sources
from common.images.results import class_report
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
    # `int8` has the scores that export --int8 has measured, so it is None without that.
    has_int8 = manifest.read_part(ClassifierPart).int8 is not None
    return has_int8 and _choose_file(place, manifest).endswith(INT8_SUFFIX)


def _choose_file(place: Path, manifest: Manifest) -> str:
    """Return the name of the INT8 file that `place` is, or else that of the export's default."""
    if place.name.endswith(INT8_SUFFIX):
        return place.name
    return manifest.read_part(ClassifierPart).inference.file


def _refuse_framework_flags(config: Any, framework_groups: Collection[str]) -> None:
    """Refuse flags that only the training framework can follow.

    Those are the flags in the `framework_groups` of settings, and a --device other than the CPU.
    """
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


class OpenedFile(NamedTuple):
    export: Checkpoint
    inference: Inference  # it names the INT8 file

    @property
    def path(self) -> Path:
        return self.export.folder / self.inference.file


def open_file(app: str, config: Any, framework_groups: Collection[str]) -> OpenedFile:
    """Verify the INT8 file of --checkpoint. Flags of the `framework_groups` are refused."""
    folder = config.checkpoint.parent if config.checkpoint.is_file() else config.checkpoint
    export = checkpoints.verify(folder, app)
    _refuse_framework_flags(config, framework_groups)
    name = _choose_file(config.checkpoint, export.manifest)
    show(f"Using {name}, in onnxruntime on the CPU")
    inference = export.manifest.read_part(ClassifierPart).inference
    return OpenedFile(export, replace(inference, file=name))


def run(
    app: str,
    command: str,
    config: Any,
    files: Sequence[Path],
    framework_groups: Collection[str],
    load: int8.Load = sources.load_for_evaluation,
) -> None:
    """Run eval or predict on the INT8 file.

    `files` are the images to predict, and `load` finds those to score. Flags in the
    `framework_groups` of settings are refused, since they need the training framework.
    """
    file = open_file(app, config, framework_groups)
    if command == "predict":
        predict.predict(config, files)
        return
    manifest = file.export.manifest
    group = SingleProcess()
    config, data = load(config, group, file.path, manifest, len(manifest.classes))
    evaluation = EvaluationRun(app, ("onnxruntime", "numpy"), group)
    evaluation.note(data)  # keeps the data's warnings for the summary
    with evaluation.open(config):
        meter = int8.score(file.path, file.inference, data.val)
        sections = partial(class_report.build_sections, meter, data.val, data.classes)
        details = {"scored_from": file.path.name}
        digest = manifest.weights_sha256
        show(evaluation.finish(meter.scores(), len(data.val), digest, sections, details))
