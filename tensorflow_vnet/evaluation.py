"""Scoring a network on the held-out cases, each exactly once."""

import time
from dataclasses import replace
from typing import Any

import numpy as np

from common import order, processes, runs, settings
from common.errors import UsageError
from common.log import Log
from tensorflow_vnet import (
    APP,
    PACKAGES,
    cases,
    grid,
    losses,
    pictures,
    sample,
    scores,
    sources,
    task,
)
from tensorflow_vnet.cases import Cases
from tensorflow_vnet.config import PLACES, SPLIT, Config
from tensorflow_vnet.inference import Predictor
from tensorflow_vnet.runtime import Group
from tensorflow_vnet.scores import Tally
from tensorflow_vnet.sources import Source
from tensorflow_vnet.task import Case, Task


def evaluate(predictor: Predictor, group: Group, found: Task, val: Cases, log: Log) -> Tally:
    config, tally = predictor.config, Tally(len(val), list(found.labels.values()))
    with log.progress("evaluating", len(val)):
        for batch in order.evaluation_batches(len(val), config.batch_size, group.rank, group.size):
            items = [one.item for one in batch]
            (logits, probabilities), masks = predictor(val.scans[items]), val.masks[items]
            soft = np.asarray(losses.soft_dice(logits, masks), np.float64)
            loss = np.asarray(losses.case_losses(config.loss, logits, masks))
            for row, item in enumerate(items):
                mask = grid.mask_from_grid(config, probabilities[row], val.shapes[item])
                overlap = scores.overlaps(mask, val.own_mask(item), len(found.labels))
                tally.add(item, loss[row], soft[row], overlap)
            log.advance(len(items) * group.size)
            processes.heartbeat()
    tally.table = group.sum(tally.table)
    return tally


def log_settings(log: Log, config: Config) -> None:
    """A record for each, with the reference's names beside ours. Only main.py prints them."""
    values = settings.plain(config)
    renamed = {"out": "model_dir", "data": "data_dir", "report_file": "log_dir"}
    renamed["epochs"] = "train_epochs"
    values |= {theirs: values[ours] for ours, theirs in renamed.items()}
    for name, value in values.items():
        log.record("PARAMETER", {name: value}, line=None if config.exec_mode else "")


def summarise(
    config: Config, group: Group, tally: Tally | None, skipped: int, **facts: Any
) -> dict[str, Any]:
    metrics = tally.scores() if tally else {}
    facts["warnings"] = group.warnings
    summary = runs.summarise(
        config, APP, PACKAGES, device=group.device, processes=group.size, metrics=metrics, **facts
    )
    summary["engine"] = group.engine
    if config.skip_bad_files:
        summary["skipped_files"] = skipped
    return summary


def _with_data_of_run(config: Config, source: Source) -> Config:
    folders = source.folder.parents[:2]
    run = next(filter(None, (runs.stored_settings(folder, APP) for folder in folders)), None)
    if not (config.data or config.images or config.dataset):
        if not run:
            raise UsageError("these weights come with no run, so give --data DIR.")
        config = settings.inherit(config, run, PLACES)
    return sample.located(config)


def _held_out(config: Config, source: Source, found: Task, log: Log) -> list[Case]:
    """What the run held out, if this is its task; else every case. Flags may choose otherwise."""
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
        log.say(
            f"{found.name} is not the task that the run divided; cases it trained on may count."
        )
    elif seen := len(set(chosen) - set(own)):
        log.say(f"The network trained on {seen} of these cases, so their scores are too high.")
    return chosen


def eval_command(config: Config, group: Group) -> None:
    started = time.perf_counter()
    source = sources.load(config, group.say)
    config = replace(sources.adopt(config, source), loss=source.manifest["loss"])
    config = _with_data_of_run(config, source)
    found = sources.for_task(source, task.read(config))
    for note in found.notes:
        group.say(note)
    chosen = _held_out(config, source, found, group.log())
    (val,) = cases.load(config, found, [chosen], group.say, group.leads)
    with runs.scoring(config, APP, group.leads) as out:
        log = group.log(config.report_file or (out / runs.LOG if out else None))
        log_settings(log, config)
        log.say(f"Evaluating {source.folder} on {len(val)} cases of {found.name}")
        predictor = Predictor.of(config, source, group.say)
        tally = evaluate(predictor, group, found, val, log)
        log.record([], scores.reference_record(tally.scores()))
        summary = summarise(
            config,
            group,
            tally,
            val.skipped,
            sizes={"val": len(val)},
            samples=len(val),
            seconds=time.perf_counter() - started,
            weights_sha256=source.manifest["weights_sha256"],
            trained=False,
        )
        if out:
            sections = pictures.sections(predictor, found, val, tally)
            runs.write_result(out, summary, None, sections)
    log.say(f"{scores.LEGEND}\n{runs.describe(summary)}")
