"""Evaluating a network on the images of a split, each exactly once."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from common.data import order
from common.errors import RunError
from common.images.splits import Split
from common.logging import Log
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading.augment import Augment
from pytorch_fixres_npu.dataloading.loader import Loader
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine.extraction import Extractor
from pytorch_fixres_npu.engine.overlays import record_heat_maps
from pytorch_fixres_npu.engine.scores import Meter, create_meter
from pytorch_fixres_npu.modeling import networks
from pytorch_fixres_npu.modeling.heads import NetworkWithHeads
from pytorch_fixres_npu.modeling.stages import Features


def compute_logits(
    config: Config, group: ProcessGroup, network: torch.nn.Module, loader: Loader, log: Log
) -> Iterator[tuple[list[int], NDArray[Any]]]:
    """Yield this rank's batches as the images' positions in the split, and their logits.

    The network runs in float32, whatever the training's precision.
    """
    image_count = len(loader.split)
    device = group.device
    normalise = Augment(device.layout, config.mean, config.std).to(device.place)
    samples = order.list_evaluation_batches(image_count, config.batch_size, group.rank, group.size)
    network.eval()
    with log.progress(f"at {config.image_size} px", image_count):
        for batch in loader.batches(samples):
            with torch.no_grad():
                logits = network(normalise(batch.pixels)).cpu().numpy()
            if not np.isfinite(logits).all():
                raise RunError(
                    "the network's outputs are not finite, so its training has diverged; earlier "
                    "checkpoints are kept. Start a run with a lower --lr."
                )
            log.advance(len(logits) * group.size)
            yield batch.items.tolist(), logits


class Evaluation(NamedTuple):
    meter: Meter  # each image's result
    scores: dict[str, float]  # with "ips", the images per second


def evaluate(
    config: Config, group: ProcessGroup, network: torch.nn.Module, loader: Loader, log: Log
) -> Evaluation:
    """Evaluate on the loader's split. Every rank calls it, and gets the results of all images."""
    started = time.perf_counter()
    split = loader.split
    meter = create_meter(config, split, networks.count_classes(config.model, network))
    # `pick_heat_maps` gives the latest batch's heat maps for the report, if the network has any.
    with record_heat_maps(network) as pick_heat_maps:
        for items, logits in compute_logits(config, group, network, loader, log):
            meter.add(items, logits)
            meter.heat_maps |= pick_heat_maps(items, logits)
    meter.table = group.all_reduce_sum(meter.table)  # the rows of other ranks are zero here
    scores = meter.scores()
    speed = len(split) / (time.perf_counter() - started)
    return Evaluation(meter, scores | {"ips": speed})


def evaluate_heads(
    config: Config, group: ProcessGroup, network: NetworkWithHeads, split: Split, log: Log
) -> Evaluation:
    """Evaluate a network with heads on one rank, from its backbone's cached features.

    Features that the cache lacks are computed and stored, so a second evaluation is quick.
    """
    started = time.perf_counter()
    meter = create_meter(config, split, networks.count_classes(config.model, network))
    extractor = Extractor(config, group, network.backbone, log, uses_cache=True, is_exact=True)
    with record_heat_maps(network) as pick_heat_maps:
        for items, features in extractor.iterate(split):
            on_device = Features(*(tensor.to(group.device.place).float() for tensor in features))
            logits = network.heads(on_device).logits.cpu().numpy()
            meter.add(items, logits)
            meter.heat_maps |= pick_heat_maps(items, logits)
    speed = len(split) / (time.perf_counter() - started)
    return Evaluation(meter, meter.scores() | {"ips": speed})


def log_scores(log: Log, step: list[int], scores: dict[str, float], examples: int) -> None:
    """Record validation scores, and print them in the words of the original FixRes code.

    `step` is [epoch] during a training, and empty for a final score.
    """
    lines = (
        f"Accuracy of the network on the {examples} test images: {scores['top1']:.1%}\n"
        f"Loss of the network on the {examples} test images: {scores['loss']:.3f}"
    )
    log.record(step, {f"val.{name}": value for name, value in scores.items()}, lines)
