"""The eval command."""

from dataclasses import replace
from functools import partial
from typing import Any

from common import settings
from common.errors import UsageError
from common.logging import Log
from common.run import run_folder
from common.run.evaluation_run import EvaluationRun
from tensorflow_vnet import APP, PACKAGES
from tensorflow_vnet.config import PLACES, SPLIT, Config
from tensorflow_vnet.dataloading import cases, sample, task
from tensorflow_vnet.dataloading.task import Case, Task
from tensorflow_vnet.deploy import weight_loader
from tensorflow_vnet.deploy.inference import Predictor
from tensorflow_vnet.deploy.weight_loader import Weights
from tensorflow_vnet.distributed.process_group import LOG_STYLE, ProcessGroup
from tensorflow_vnet.engine import evaluation, figures, scores


def _with_data_of_run(config: Config, source: Weights) -> Config:
    folders = source.folder.parents[:2]
    run = next(filter(None, (run_folder.stored_settings(folder, APP) for folder in folders)), None)
    if not (config.data or config.images or config.dataset):
        if not run:
            raise UsageError("these weights come with no run, so give --data DIR.")
        config = settings.inherit(config, run, PLACES)
    return sample.located(config)


def _validation_cases(config: Config, source: Weights, found: Task, log: Log) -> list[Case]:
    """Choose the run's validation cases if this is its task, else all.

    Split flags override that.
    """
    stored = source.manifest["held_out"]
    is_own_task = stored["sha256"] == cases.fingerprint(sorted(found.cases))
    own = [case for case in found.cases if case.name in set(stored["cases"])]
    if config.given & set(SPLIT):
        chosen = task.split(config, found.cases)[1]
    else:
        chosen = own if is_own_task else found.cases
    if not chosen:
        raise UsageError(
            "no case was held out. Give other data, or --fold 0 to score cases that it trained on."
        )
    if not is_own_task:
        log.info(
            f"{found.name} is not the task that the run divided; cases it trained on may count."
        )
    elif seen := len(set(chosen) - set(own)):
        log.info(f"The network trained on {seen} of these cases, so their scores are too high.")
    return chosen


def evaluate(config: Config, group: ProcessGroup) -> None:
    run = EvaluationRun(APP, PACKAGES, group)
    source = weight_loader.load(config, group.info)
    config = replace(weight_loader.adopt(config, source), loss=source.manifest["loss"])
    config = _with_data_of_run(config, source)
    found = weight_loader.for_task(source, task.read(config))
    for note in found.notes:
        group.info(note)
    chosen = _validation_cases(config, source, found, group.log())
    (val,) = cases.load_splits(config, found, [chosen], group.info, group.is_main)
    with run.open(config, config.report_file, **LOG_STYLE) as log:
        log.info(f"Evaluating {source.folder} on {len(val)} cases of {found.name}")
        predictor = Predictor.load(config, source, group.info)
        meter = evaluation.evaluate(predictor, group, found, val, log)
        log.record([], scores.reference_record(meter.scores()))
        details: dict[str, Any] = {"engine": group.engine}
        details |= {"skipped_files": val.skipped} if config.skip_bad_files else {}
        sections = partial(figures.report_sections, predictor, found, val, meter)
        digest = source.manifest["weights_sha256"]
        result = run.finish(meter.scores(), len(val), digest, sections, details)
    log.info(f"{scores.LEGEND}\n{result}")
