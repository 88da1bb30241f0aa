"""train --fold all: a run for each fold, then their held-out cases pooled.

`request` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

import shlex
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from common import checkpoints
from common.errors import UsageError
from common.run import report, run_folder, summaries, verdict
from common.run.summary_record import Summary
from common.run.weights import find_seen_record
from tensorflow_vnet import APP, PACKAGES, resolve
from tensorflow_vnet.commands import train
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import cases, discovery, folds, layouts, relations
from tensorflow_vnet.deploy.weight_loader import FOLD
from tensorflow_vnet.distributed.process_group import ProcessGroup
from tensorflow_vnet.engine import case_table, figures
from tensorflow_vnet.engine.scores import SegmentationMetrics, rename_for_scribbles
from tensorflow_vnet.engine.summary import SurfaceScores, VNetSummary


def _has_scribbles(summary: Summary) -> bool:
    """Return whether a run was scored on scribbles: masks that label only some strokes."""
    return "mean_scribble_dice" in summary.metrics


def cross_validate(request: Config, group: ProcessGroup) -> None:
    """Train, or resume, each fold in a folder of its own, and write their pooled result."""
    config = resolve.resolve_all_folds(request)
    assert config.out
    home = config.out
    if checkpoints.find_manifest(home):
        raise UsageError(f"{home} holds a run of one split. Choose another --out.")
    stored = run_folder.read_settings(home, APP) or {}
    if stored.get("seeds"):
        raise UsageError(f"{home} holds runs of several seeds. Give --seeds again.")
    count = folds.count(config, layouts.read(config))
    if config.checkpoint and not config.score_seen:
        _require_unseen(config)
    runs = [home / f"{FOLD}{fold}" for fold in range(count)]
    with ExitStack() as stack:
        if group.is_main:
            stack.enter_context(run_folder.lock(home, APP, "train", [case_table.FILE]))
            if not (home / run_folder.CONFIG).exists():  # it marks the folder as taken
                run_folder.write_settings(config, APP, "train")
            stack.enter_context(run_folder.record_failure_of_parts(home, APP))
        for fold, out in enumerate(runs):
            group.info(f"\nFold {fold} of 0 to {count - 1}")
            # The score that the recipe expects is compared with the pooled result, not a fold's.
            train.train(replace(config, fold=fold, out=out, expected=None), group)
        if group.is_main:
            _write_pooled_result(config, group, runs)


def _require_unseen(config: Config) -> None:
    """Refuse starting weights that have trained on any of the cases, since all are scored."""
    # The record is stored with the starting weights, and lists the cases that trained them.
    record = find_seen_record(config, resumes=False)
    if not record:
        return
    task = cases.add_digests(discovery.complete_task(layouts.read(config)))
    # Copies of those cases, and other scans of their patients, count as seen too.
    count = relations.relate(task, config.group_by, record).find_seen(record).sum()
    if count:
        raise UsageError(
            f"--fold all scores every case, and {config.checkpoint} has seen {count} of them. "
            "Start from other weights, or train one --fold."
        )


def _read_labels(run: Path) -> list[str]:
    """Return the names of a finished run's labels, with the background first."""
    manifest = checkpoints.find_manifest(run)
    assert manifest, "a finished fold has a checkpoint"
    return manifest.classes


def _pool_cases(runs: list[Path], folds: list[Summary]) -> tuple[list[str], SegmentationMetrics]:
    """Return the names and the scores of all folds' held-out cases, from their tables.

    `runs` has each fold's folder, and `folds` its summary.
    """
    labels = _read_labels(runs[0])
    names = []
    meters = []
    for run, fold in zip(runs, folds, strict=True):
        fold_names, fold_meter = case_table.read(run, labels, fold.examples)
        names += fold_names
        meters.append(fold_meter)
    # Start with no cases. Both arrays have a row for each case: its Dice, and its surface scores.
    pooled = SegmentationMetrics(0, labels)
    pooled.table = np.concatenate([meter.table for meter in meters])
    pooled.surfaces = np.concatenate([meter.surfaces for meter in meters])
    return names, pooled


def _summarise_folds(
    config: Config, group: ProcessGroup, folds: list[Summary], meter: SegmentationMetrics
) -> Summary:
    """Return the summary of all folds. `meter` has the scores of their held-out cases."""
    # The keys that only this app writes, from the first fold's summary.
    first = folds[0].read_part(VNetSummary)
    assert first.surfaces, "every fold holds cases out"
    metrics = rename_for_scribbles(meter.compute_scores(), are_scribbles=_has_scribbles(folds[0]))
    # A surface score joins the metrics only if the recipe expects a value for it.
    metrics |= verdict.pick_stated(config.expected, meter.compute_surface_scores())
    summary = summaries.summarise(
        config,
        APP,
        PACKAGES,
        device=group.device_name,
        processes=group.size,
        sizes={"val": len(meter.table)},
        metrics=metrics,
        samples=sum(round(fold.throughput * fold.seconds) for fold in folds),
        seconds=sum(fold.seconds for fold in folds),
        weights_sha256=None,
        identity=first.data_identity,  # fold 0 has every case, in one split or the other
        warnings=list(dict.fromkeys(text for fold in folds for text in fold.warnings)),
    )
    # A summary's `seen` counts the held-out cases that overlap with training data.
    seen_by_fold = [fold.seen or {} for fold in folds]
    seen = {key: sum(counts.get(key, 0) for counts in seen_by_fold) for key in summary.seen or {}}
    details: dict[str, Any] = {"seen": seen}
    # These are the same in every fold.
    alike = {"engine": first.engine, "plan": first.plan, "precision": first.precision}
    details |= {key: value for key, value in alike.items() if value is not None}
    details["surfaces"] = asdict(SurfaceScores.from_metrics(meter, first.surfaces.tolerance_mm))
    details["folds"] = [
        {
            "metrics": fold.metrics,
            "examples": fold.examples,
            "seconds": fold.seconds,
            "weights_sha256": fold.weights_sha256,
        }
        for fold in folds
    ]
    return summary.add(details)


def _write_pooled_result(config: Config, group: ProcessGroup, runs: list[Path]) -> None:
    """Write and print the summary, the table of cases and the report of all finished folds."""
    assert config.out
    folds = [run_folder.require_summary(run) for run in runs]
    names, meter = _pool_cases(runs, folds)
    summary = _summarise_folds(config, group, folds, meter)
    score = "mean_scribble_dice" if _has_scribbles(summary) else "mean_dice"
    rows = [
        (run.name, fold.examples, f"{fold.metrics.get(score, np.nan):.4f}")
        for run, fold in zip(runs, folds, strict=True)
    ]
    sections = {"Folds": report.format_table(("run", "cases", score), rows)}
    sections |= figures.build_tables(names, meter)
    run_folder.write_settings(config, APP, "train")
    case_table.write(config.out, names, meter)
    run_folder.write_result(config.out, summary, config.expected, sections)
    out = summaries.shorten_path(config.out)
    legend = case_table.describe(summary.read_part(VNetSummary).surfaces, summary.metrics)
    group.info(
        f"\nAll {len(runs)} folds, each case scored by the network that did not train on it\n"
        f"{legend}\n{summaries.describe(summary)}\n"
        f"Report:       {out / run_folder.REPORT}\n"
        f"Ensemble:     {summaries.find_program_name()} predict FILES "
        f"--checkpoint {shlex.quote(str(out))}"
    )
