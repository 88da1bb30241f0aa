"""Top-1 accuracy at several test sizes, which shows the effect that FixRes corrects.

A `Sweep` has an entry for each size, with its "top1" and, after a fine-tuning, the "top1_before"
that the network had without it.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch

from common.images.splits import Split
from common.logging import Log
from common.run import report
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading.loader import Loader
from pytorch_fixres_npu.deploy.stored_parts import Sweep
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import evaluation
from pytorch_fixres_npu.modeling import heads, networks
from pytorch_fixres_npu.modeling.networks import StateDict


def measure(
    config: Config,
    group: ProcessGroup,
    network: torch.nn.Module,
    val: Split,
    before_finetuning: StateDict,
    sizes: Iterable[int],
    known_scores: dict[str, float],
) -> Sweep:
    """Return top-1 by test size, at the network's own size and at `sizes`.

    `before_finetuning` has the earlier values of the tensors that fine-tuning changed, if any; the
    network is then scored with those too. `known_scores` were measured at the network's size, and
    are not measured again. With only one score there is nothing to compare, and the result is
    empty.
    """
    log = Log(active=group.is_main)
    classes = networks.count_classes(config.model, network)
    replaced_tensors: dict[str, StateDict] = {"top1": {}}
    if before_finetuning:
        replaced_tensors["top1_before"] = before_finetuning
    sweep: Sweep = {}
    for size in sorted({config.image_size, *sizes}):
        config_at_size = replace(config, image_size=size)
        loader = Loader(config_at_size, group, val)
        scores = dict(known_scores) if size == config.image_size else {}
        for name, tensors in replaced_tensors.items():
            if name in scores:
                continue
            weights = networks.copy_weights(network) | dict(tensors)
            variant = heads.restore_network(config.model, classes, weights, size)
            variant = group.device.place_network(variant)
            result = evaluation.evaluate(config_at_size, group, variant, loader, log)
            scores[name] = result.scores["top1"]
        sweep[str(size)] = scores
    has_comparison = bool(before_finetuning) or len(sweep) > 1
    return sweep if has_comparison else {}


def describe(sweep: Sweep) -> str:
    """Return the sweep as lines for the terminal."""
    lines = ["", "Top-1 by test size:"]
    for size, scores in sweep.items():
        text = f"{scores['top1']:.4f}"
        if "top1_before" in scores:
            text = f"{scores['top1_before']:.4f} before fine-tuning, {text} after"
        lines.append(f"{size:>5} px  {text}")
    return "\n".join(lines)


def render_section(sweep: Sweep) -> dict[str, str]:
    """Return the report's section, a chart and a table in HTML, under its title."""
    if not sweep:
        return {}
    if any("top1_before" in scores for scores in sweep.values()):
        titles = {"top1_before": "before fine-tuning", "top1": "after fine-tuning"}
    else:
        titles = {"top1": "top1"}
    sizes = [int(size) for size in sweep]
    curves = {}
    for name, title in titles.items():
        curves[title] = (sizes, [scores[name] for scores in sweep.values()])
    rows = []
    for size, scores in sweep.items():
        rows.append((size, *(f"{scores[name]:.4f}" for name in titles)))
    chart = report.draw_chart("top1", "test size in pixels", curves)
    table = report.format_table(("test size", *titles.values()), rows)
    return {"Accuracy by test size": chart + table}
