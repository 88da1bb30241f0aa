"""train --fold all: a run for each fold, then their held-out cases pooled."""

import shlex
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from common import checkpoints
from common.errors import UsageError
from common.run import report, run_folder, summaries, verdict
from common.run.weights import find_seen_record
from tensorflow_vnet import APP, PACKAGES, resolve
from tensorflow_vnet.commands import train
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import cases, discovery, folds, layouts, relations
from tensorflow_vnet.deploy.weight_loader import FOLD
from tensorflow_vnet.distributed.process_group import ProcessGroup
from tensorflow_vnet.engine import case_table, figures
from tensorflow_vnet.engine.scores import SegmentationMetrics, named


def _has_scribbles(summary: Mapping[str, Any]) -> bool:
    return "mean_scribble_dice" in summary["metrics"]


def cross_validate(request: Config, group: ProcessGroup) -> None:
    config = resolve.for_all_folds(request)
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
            stack.enter_context(run_folder.recording_parts(home, APP))
        for fold, out in enumerate(runs):
            group.info(f"\nFold {fold} of 0 to {count - 1}")
            train.train(replace(config, fold=fold, out=out, expected=None), group)
        if group.is_main:
            _pool(config, group, runs)


def _require_unseen(config: Config) -> None:
    record = find_seen_record(config, resumes=False)
    if not record:
        return
    task = cases.add_digests(discovery.complete_task(layouts.read(config)))
    if count := relations.relate(task, config.group_by, record).find_seen(record).sum():
        raise UsageError(
            f"--fold all scores every case, and {config.checkpoint} has seen {count} of them. "
            "Start from other weights, or train one --fold."
        )


def _read_labels(run: Path) -> list[str]:
    manifest = checkpoints.find_manifest(run)
    assert manifest, "a finished fold has a checkpoint"
    return manifest.classes


def _pooled_cases(runs: list[Path]) -> tuple[list[str], SegmentationMetrics]:
    labels = _read_labels(runs[0])
    names, meters = zip(
        *(case_table.read(run, labels, run_folder.require_summary(run).examples) for run in runs),
        strict=True,
    )
    meter = SegmentationMetrics(0, labels)
    meter.table = np.concatenate([one.table for one in meters])
    meter.surfaces = np.concatenate([one.surfaces for one in meters])
    return [name for own in names for name in own], meter


def _pool(config: Config, group: ProcessGroup, runs: list[Path]) -> None:
    assert config.out
    parts, (names, meter) = (
        [run_folder.require_summary(run).stored for run in runs],
        _pooled_cases(runs),
    )
    stated = verdict.pick_stated(config.expected, meter.surface_scores())
    summary = summaries.summarise(
        config,
        APP,
        PACKAGES,
        device=group.device_name,
        processes=group.size,
        sizes={"val": len(names)},
        metrics=named(meter.scores(), are_scribbles=_has_scribbles(parts[0])) | stated,
        samples=sum(round(part["throughput"] * part["seconds"]) for part in parts),
        seconds=sum(part["seconds"] for part in parts),
        weights_sha256=None,
        identity=parts[0].get("data_identity"),  # fold 0 has every case, on one side or the other
        warnings=list(dict.fromkeys(text for part in parts for text in part["warnings"])),
    )
    counts = [part.get("seen", {}) for part in parts]
    seen = {key: sum(own.get(key, 0) for own in counts) for key in summary.seen or {}}
    details: dict[str, Any] = {"seen": seen}
    details |= {key: parts[0][key] for key in ("engine", "plan", "precision") if key in parts[0]}
    details |= case_table.summary_keys(meter, parts[0]["surfaces"]["tolerance_mm"])
    kept = ("metrics", "examples", "seconds", "weights_sha256")
    details["folds"] = [{key: part[key] for key in kept} for part in parts]
    summary = summary.add(details)
    (mean,) = named({"mean_dice": None}, are_scribbles=_has_scribbles(summary.stored))
    rows = [
        (run.name, part["examples"], f"{part['metrics'].get(mean, np.nan):.4f}")
        for run, part in zip(runs, parts, strict=True)
    ]
    sections = {"Folds": report.format_table(("run", "cases", mean), rows)}
    run_folder.write_settings(config, APP, "train")
    case_table.write(config.out, names, meter)
    run_folder.write_result(
        config.out, summary, config.expected, sections | figures.tables(names, meter)
    )
    out = summaries.shorten_path(config.out)
    group.info(
        f"\nAll {len(runs)} folds, each case scored by the network that did not train on it\n"
        f"{case_table.describe(summary.stored)}\n{summaries.describe(summary)}\n"
        f"Report:       {out / run_folder.REPORT}\n"
        f"Ensemble:     {summaries.find_program_name()} predict FILES "
        f"--checkpoint {shlex.quote(str(out))}"
    )
