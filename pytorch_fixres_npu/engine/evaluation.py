"""Evaluating a network on the validation images, each exactly once, at one or several sizes."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from common.data import order
from common.errors import RunError
from common.images.splits import Split
from common.logging import Log
from common.run import report
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading.augment import Augment
from pytorch_fixres_npu.dataloading.loader import Loader
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine.scores import Meter, OneLabel, SeveralLabels
from pytorch_fixres_npu.modeling import networks
from pytorch_fixres_npu.modeling.networks import StateDict

Sweep = dict[str, dict[str, float]]  # by size, as text: its top1 and, if fine-tuned, top1_before


def outputs(
    config: Config, group: ProcessGroup, network: torch.nn.Module, loader: Loader, log: Log
) -> Iterator[tuple[list[int], NDArray[Any]]]:
    """Yield this rank's items and their logits, in float32 whatever the training's precision."""
    size, device = len(loader.split), group.device
    normalise = Augment(device.layout, config.mean, config.std).to(device.place)
    plan = order.evaluation_batches(size, config.batch_size, group.rank, group.size)
    network.eval()
    with log.progress(f"at {config.image_size} px", size):
        for batch in loader.batches(plan):
            with torch.no_grad():
                logits = network(normalise(batch.pixels)).cpu().numpy()
            if not np.isfinite(logits).all():
                raise RunError(
                    "the network's outputs are not finite, so its training has diverged; earlier "
                    "checkpoints are kept. Start a run with a lower --lr."
                )
            log.advance(len(logits) * group.size)
            yield batch.items.tolist(), logits


def evaluate(
    config: Config, group: ProcessGroup, network: torch.nn.Module, loader: Loader, log: Log
) -> tuple[Meter, dict[str, float]]:
    """Evaluate on the validation split.

    Returns each example's result, and the scores with the speed.
    """
    split, started = loader.split, time.perf_counter()
    classes = len(networks.classifiers(config.model, network)[0].weight)
    meter = SeveralLabels(config, split, classes) if config.multi_label else OneLabel(split.labels)
    for items, logits in outputs(config, group, network, loader, log):
        meter.add(items, logits)
    meter.table = group.all_reduce_sum(meter.table)
    return meter, meter.scores() | {"ips": len(loader.split) / (time.perf_counter() - started)}


def log_scores(log: Log, step: list[int], scores: dict[str, float], examples: int) -> None:
    lines = (
        f"Accuracy of the network on the {examples} test images: {scores['top1']:.1%}\n"
        f"Loss of the network on the {examples} test images: {scores['loss']:.3f}"
    )
    log.record(step, {f"val.{name}": value for name, value in scores.items()}, lines)


def sweep(
    config: Config,
    group: ProcessGroup,
    network: torch.nn.Module,
    val: Split,
    before: StateDict,
    sizes: Iterable[int],
    known: dict[str, float],
) -> Sweep:
    """Measure top-1 at each test size. `known` has what was measured at the network's own size."""
    log, results = Log(active=group.is_main), Sweep()
    classes = len(networks.classifiers(config.model, network)[0].weight)
    variants = {"top1": {}, "top1_before": dict(before)} if before else {"top1": {}}
    for size in sorted({config.image_size, *sizes}):
        resized = replace(config, image_size=size)
        loader = Loader(resized, group, val)
        scores = results[str(size)] = dict(known) if size == config.image_size else {}
        for name, changes in variants.items():
            if name not in scores:
                weights = networks.weights_of(network) | changes
                variant = group.device.adopt(
                    networks.create(config.model, classes, 0, weights, size)
                )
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
    table = report.format_table(("test size", *labels.values()), rows)
    return {
        "Accuracy by test size": report.draw_chart("top1", "test size in pixels", curves) + table
    }
