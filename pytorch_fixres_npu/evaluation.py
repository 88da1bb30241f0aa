"""Scoring a network on the validation images, each exactly once, at one or several sizes."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from common import classification, order, report, runs, settings
from common.errors import RunError
from common.image_folders import Split
from common.log import Log
from common.metrics import Tally
from pytorch_fixres_npu import APP, PACKAGES, model, sources
from pytorch_fixres_npu.augment import Augment
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.loader import Loader
from pytorch_fixres_npu.model import Weights
from pytorch_fixres_npu.runtime import Group

Sweep = dict[str, dict[str, float]]  # by size, as text: its top1 and, if fine-tuned, top1_before


def outputs(
    config: Config, group: Group, network: torch.nn.Module, loader: Loader, log: Log
) -> Iterator[tuple[list[int], NDArray[Any]]]:
    """This rank's items and their logits, in float32 whatever the training's precision."""
    size, normalise = len(loader.split), Augment(group.device.layout).to(group.device.place)
    plan = order.evaluation_batches(size, config.batch_size, group.rank, group.size)
    network.eval()
    with log.progress(f"at {config.input_size} px", size):
        for batch in loader.batches(plan):
            with torch.no_grad():
                logits = network(normalise(batch.pixels)).cpu().numpy()
            if not np.isfinite(logits).all():
                raise RunError(
                    "the network's outputs are not finite, so its training has diverged; earlier "
                    "checkpoints are kept. Start a run with a lower --learning-rate."
                )
            log.advance(len(logits) * group.size)
            yield batch.items.tolist(), logits


def evaluate(
    config: Config, group: Group, network: torch.nn.Module, loader: Loader, log: Log
) -> tuple[Tally, dict[str, float]]:
    """Every example's result, and the scores with the speed."""
    tally, started = Tally(loader.split.labels), time.perf_counter()
    for items, logits in outputs(config, group, network, loader, log):
        tally.add(items, logits)
    tally.table = group.sum(tally.table)
    return tally, tally.scores() | {"ips": len(loader.split) / (time.perf_counter() - started)}


def log_scores(log: Log, step: list[int], scores: dict[str, float], examples: int) -> None:
    lines = (
        f"Accuracy of the network on the {examples} test images: {scores['top1']:.1%}\n"
        f"Loss of the network on the {examples} test images: {scores['loss']:.3f}"
    )
    log.record(step, {f"val.{name}": value for name, value in scores.items()}, lines)


def sweep(
    config: Config,
    group: Group,
    network: torch.nn.Module,
    val: Split,
    before: Weights,
    sizes: Iterable[int],
    known: dict[str, float],
) -> Sweep:
    """Top-1 by test size. `known` has what was already measured at the network's own size."""
    log, variants = Log(active=group.leads), {"top1": network}
    if before:
        weights = model.weights_of(network) | dict(before)
        original = model.create(config.architecture, len(weights["fc.bias"]), weights=weights)
        variants["top1_before"] = group.device.adopt(original)
    results: Sweep = {}
    for size in sorted({config.input_size, *sizes}):
        resized = replace(config, input_size=size)
        loader = Loader(resized, group, val)
        scores = results[str(size)] = dict(known) if size == config.input_size else {}
        for name, variant in variants.items():
            if name not in scores:
                scores[name] = evaluate(resized, group, variant, loader, log)[1]["top1"]
    return results if before or len(results) > 1 else {}


def describe_sweep(results: Sweep) -> str:
    lines = ["", "Top-1 by test size:"]
    for size, scores in results.items():
        before = f"{scores['top1_before']:.4f} before fine-tuning, " if len(scores) > 1 else ""
        lines.append(f"{size:>5} px  {before}{scores['top1']:.4f}{' after' if before else ''}")
    return "\n".join(lines)


def sweep_section(results: Sweep) -> dict[str, str]:
    if not results:
        return {}
    labels = {"top1": "top1"}
    if "top1_before" in next(iter(results.values())):
        labels = {"top1_before": "before fine-tuning", "top1": "after fine-tuning"}
    sizes = [int(size) for size in results]
    curves = {label: (sizes, [s[key] for s in results.values()]) for key, label in labels.items()}
    rows = [(size, *(f"{scores[key]:.4f}" for key in labels)) for size, scores in results.items()]
    table = report.table(("test size", *labels.values()), rows)
    return {"Accuracy by test size": report.chart("top1", "test size in pixels", curves) + table}


def eval_command(config: Config, group: Group) -> None:
    started = time.perf_counter()
    source = sources.require(config, group.say)
    config = sources.adopt(config, source)
    config = classification.with_data_of_run(config, group, source.path, source.manifest)
    data = classification.load_for_scoring(config, group, source.manifest, source.outputs)
    with runs.scoring(config, APP, group.leads) as out:
        log = Log(config.report_file or (out / runs.LOG if out else None), active=group.leads)
        log.record("PARAMETER", settings.plain(config), line="")
        log.say(
            f"Evaluating {config.pretrained or source.path} at {config.input_size} px "
            f"on {len(data.val)} images of {data.val.root}"
        )
        network = group.device.adopt(source.network())
        tally, scores = evaluate(config, group, network, Loader(config, group, data.val), log)
        log_scores(log, [], scores, len(data.val))
        before = source.content.get("before", {}) if config.sizes else {}
        sizes = sweep(
            config, group, network, data.val, before, config.sizes, {"top1": scores["top1"]}
        )
        summary = runs.summarise(
            config,
            APP,
            PACKAGES,
            device=group.device.name,
            processes=group.size,
            warnings=group.warnings,
            sizes={"val": len(data.val)},
            metrics=tally.scores(),
            samples=len(data.val) * max(1, sum(len(s) for s in sizes.values())),
            seconds=time.perf_counter() - started,
            weights_sha256=sources.digest(source.weights),
            trained=False,
        )
        summary |= {"input_size": config.input_size, "sizes": sizes}
        if out:
            sections = report.classifier_sections(tally, data.val, data.classes)
            runs.write_result(out, summary, None, sweep_section(sizes) | sections)
    if sizes:
        log.say(describe_sweep(sizes))
    log.say(runs.describe(summary))
    if sizes and not out:
        log.say("With --out DIR this also writes a report with the plot.")
    percent = {f"val_{name}": round(100 * scores[name], 4) for name in ("top1", "top5")}
    log.plain(f"{percent}\nValidation accuracy: {tuple(percent.values())}")
