"""The eval command.

`requested` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

from functools import partial

from common import settings
from common.checkpoints import Checkpoint
from common.errors import UsageError
from common.images.results import class_report
from common.logging import SUMMARY_STEP
from common.run.evaluation_run import EvaluationRun
from tensorflow_epl_resnet import APP, PACKAGES, resolve
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.deploy import exporting, weight_loader
from tensorflow_epl_resnet.distributed.process_group import ProcessGroup
from tensorflow_epl_resnet.engine import evaluation
from tensorflow_epl_resnet.modeling import resnet
from tensorflow_epl_resnet.parallel import shards


def evaluate(requested: Config, group: ProcessGroup) -> None:
    """Score a checkpoint or an export on the validation images, and write the result."""
    run = EvaluationRun(APP, PACKAGES, group)
    config, data, source = resolve.resolve_evaluation(requested, group)
    run.note(data)  # keeps the data's warnings for the summary
    with run.open(config) as log:
        # The settings go into the log file, and the empty `line` prints nothing.
        log.record("PARAMETER", settings.to_dict(config), line="")
        log.info(f"Evaluating {source.folder} on {len(data.val)} images of {data.val.root}")
        step = _load_evaluation_step(config, source)
        metrics = evaluation.evaluate(config, group, step, data.val, log)
        scores = metrics.scores()
        log.record(SUMMARY_STEP, {f"val.{name}": value for name, value in scores.items()})
        build_sections = partial(class_report.build_sections, metrics, data.val, data.classes)
        result = run.finish(scores, len(data.val), source.manifest.weights_sha256, build_sections)
    log.info(result)


def _load_evaluation_step(config: Config, source: Checkpoint) -> evaluation.EvaluationStep:
    """Load an export or a checkpoint, and return the function that scores a batch with it."""
    if source.manifest.is_export:
        # --split divides the classifier's classes between the workers.
        if config.split:
            raise UsageError("--split has no effect on an export, which is whole. Leave it out.")
        return evaluation.make_logits_step(exporting.open_export(source.folder))
    backbone, classifier = resnet.create(config, len(source.manifest.classes))
    # The variables to fill, by their names in the checkpoint.
    entries = shards.collect_weight_entries(backbone, classifier)
    shards.restore(weight_loader.get_prefix(source), entries)
    return evaluation.make_network_step(backbone, classifier)
