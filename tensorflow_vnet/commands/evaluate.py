"""The eval command."""

from functools import partial
from typing import Any

from common import settings
from common.errors import UsageError
from common.logging import Log
from common.run.evaluation_run import EvaluationRun
from tensorflow_vnet import APP, PACKAGES, resolve
from tensorflow_vnet.config import SPLIT, Config
from tensorflow_vnet.dataloading import cases, folds, layouts, splits
from tensorflow_vnet.dataloading.task import Case, Task
from tensorflow_vnet.deploy import weight_loader
from tensorflow_vnet.deploy.inference import Predictor
from tensorflow_vnet.deploy.weight_loader import Weights
from tensorflow_vnet.distributed.process_group import LOG_STYLE, ProcessGroup
from tensorflow_vnet.engine import case_table, evaluation, figures, scores

_MARK = 16  # characters of a case's digest that stand for its scan


def _is_own_task(source: Weights, found: Task) -> bool:
    """Names alone do not tell, since many tasks call their cases case_001 and so on."""
    stored = source.manifest["held_out"]
    if stored["sha256"] != cases.fingerprint(sorted(found.cases)):
        return False
    marks = stored["trained"]
    alike = (
        cases.digest(found, c)[:_MARK] == marks[c.name][:_MARK]
        for c in found.cases
        if c.name in marks
    )
    return not marks or any(alike)


def _validation_cases(config: Config, sources: list[Weights], found: Task, log: Log) -> list[Case]:
    """Choose the cases that every network held out if this is their task, else all.

    Split flags override that.
    """
    own = [source for source in sources if _is_own_task(source, found)]
    held_out = [set(source.manifest["held_out"]["cases"]) for source in own]
    unseen = [case for case in found.cases if all(case.name in names for names in held_out)]
    is_split = settings.given(config) & set(SPLIT) and config.fold != "all"
    chosen = folds.divide(config, found)[1] if is_split else unseen
    if not chosen and sources[1:]:
        raise UsageError(
            "each case trained one of these networks, so give the ensemble other data. The "
            "summary of a run with --fold all has the scores of its held-out cases."
        )
    if not chosen:
        raise UsageError(
            "no case was held out. Give other data, or --fold 0 to score cases that it trained on."
        )
    if not own:
        log.info(
            f"{found.name} is not the task that the run divided; cases it trained on may count."
        )
    elif seen := len(set(chosen) - set(unseen)):
        log.info(f"The network trained on {seen} of these cases, so their scores are too high.")
    return chosen


def evaluate(request: Config, group: ProcessGroup) -> None:
    run = EvaluationRun(APP, PACKAGES, group)
    config, sources = resolve.for_evaluation(request, group)
    source = sources[0]
    found = weight_loader.for_task(source, layouts.read(config))
    for note in (*found.notes, *cases.unmatched_names(found)):
        group.info(note)
    chosen = _validation_cases(config, sources, found, group.log())
    val = splits.load_split(config, found, chosen, group)
    run.warnings += tuple(source.misfits(config, splits.named_profiles(val)))
    case_table.check_place(config.out)
    with run.open(config, config.report_file, **LOG_STYLE) as log:
        log.info(f"Evaluating {source.folder} on {len(val)} cases of {found.name}")
        predictor = Predictor.load_ensemble(config, sources, group.info)
        meter = evaluation.evaluate(predictor, group, found, val, log, with_surfaces=True)
        log.record([], scores.reference_record(meter.scores()))
        details: dict[str, Any] = {"engine": group.engine}
        details |= {"skipped_files": val.skipped} if config.skip_bad_files else {}
        details |= case_table.summary_keys(meter, config.surface_tolerance)
        where = case_table.write_if_asked(run.out, [case.name for case in val.cases], meter)
        sections = partial(figures.report_sections, predictor, found, val, meter)
        digest = "+".join(one.manifest["weights_sha256"] for one in sources)
        result = run.finish(meter.scores(), len(val), digest, sections, details)
    log.info(f"{where}\n{case_table.describe({**details, 'metrics': meter.scores()})}\n{result}")
