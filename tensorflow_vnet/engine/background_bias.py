"""Shifting a flat network's background logit to where its training images score best.

Many patches lie on a label, so a network expects more foreground than whole images have. In an
image with one small defect, a few false pixels then cost most of the Dice. The shift becomes part
of the last layer's bias, so every engine applies it.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from common import watchdog
from tensorflow_vnet.dataloading.auto import prepared_cases
from tensorflow_vnet.dataloading.auto.survey import SurveyedCases
from tensorflow_vnet.distributed.process_group import ProcessGroup
from tensorflow_vnet.engine import scores
from tensorflow_vnet.engine.checkpointing import State
from tensorflow_vnet.imaging.label_map import LabelMap
from tensorflow_vnet.imaging.predictor import Predictor
from tensorflow_vnet.modeling.light_vnet import LightVNet

SHIFTS = (0, -2, -1, -0.5, 0.5, 1, 1.5, 2, 3, 4, 5, 6)  # no shift comes first
_TOTAL_PIXELS = 5_000_000  # of the slices that are tried, roughly
_MIN_SLICES = 4
_MAX_SLICES = 64
_MIN_GAIN = 0.01  # of Dice; for less, the probabilities stay as they were learnt


def _list_slices(train: SurveyedCases) -> list[tuple[int, int]]:
    """Return the case and the z of some slices, evenly spread over the training cases."""
    scan_shapes = [prepared_cases.read_headers(folder)[0]["shape"] for folder in train.folders]
    mean_pixels = np.mean([math.prod(shape[:2]) for shape in scan_shapes])
    count = int(np.clip(_TOTAL_PIXELS / mean_pixels, _MIN_SLICES, _MAX_SLICES))
    slices = []
    for position in np.linspace(0, len(train), count, endpoint=False):
        item, share = divmod(position, 1)
        _, codes, _ = prepared_cases.open_case(train.folders[int(item)])
        slices.append((int(item), int(share * codes.shape[2])))
    return list(dict.fromkeys(slices))


def count_overlaps(logits: NDArray[np.float32], truth: LabelMap) -> Iterator[NDArray[np.intp]]:
    """Yield the terms of each label's Dice for each of the shifts."""
    best_labels = (logits[..., 1:].argmax(-1) + 1).astype(np.uint8)
    margins = logits[..., 1:].max(-1) - logits[..., 0]
    for shift in SHIFTS:
        predicted = LabelMap.from_indices(best_labels * (margins > shift), logits.shape[-1])
        yield scores.count_overlaps(predicted, truth)


def choose_shift(overlaps: NDArray[np.float64]) -> float:
    """Return the shift with the best mean Dice, or 0 if that gains little.

    `overlaps` is by slice, shift, term of the Dice, and label. As in an evaluation, a label that is
    in neither mask is left out.
    """
    twice_intersections, sizes = np.moveaxis(overlaps[..., 1:], 2, 0)
    totals = (twice_intersections / np.maximum(sizes, 1)).sum(0)
    dice = (totals / np.maximum(np.count_nonzero(sizes, axis=0), 1)).mean(-1)
    return float(SHIFTS[dice.argmax()]) if dice.max() > dice[0] + _MIN_GAIN else 0.0


def _find_shift(predictor: Predictor, train: SurveyedCases, group: ProcessGroup) -> float:
    """Return what to add to the background's logit."""
    slices = _list_slices(train)
    # Each rank fills in its own slices' rows, so the sum below gathers them all.
    overlaps = np.zeros((len(slices), len(SHIFTS), 2, len(predictor.labels)))
    for index in range(group.rank, len(slices), group.size):
        item, z = slices[index]
        scan, codes, _ = prepared_cases.open_case(train.folders[item])
        logits = predictor.compute_window_logits(scan[:, :, [z]].astype(np.float32))
        truth = LabelMap(codes[:, :, [z]], np.array(train.measures[item].table, np.int8))
        overlaps[index] = list(count_overlaps(logits, truth))
        watchdog.heartbeat()
    return choose_shift(group.all_reduce_sum(overlaps))


def adjust(state: State, predictor: Predictor) -> None:
    """Shift the bias of the trained network, which `predictor` runs. Every rank calls this.

    Regions have no background logit, and scribbles do not show how large a structure is.
    """
    data = state.data
    if not state.config.flat or predictor.labels.are_regions or data.has_scribbles:
        return
    network = state.step.network
    assert isinstance(network, LightVNet) and isinstance(data.train, SurveyedCases)
    # Twice as many slices tell more than their mirror images would.
    unmirrored = replace(predictor, config=replace(predictor.config, mirror=False))
    if shift := _find_shift(unmirrored, data.train, state.group):
        bias = network.output.bias
        bias[0].assign(bias[0] + shift)
        state.group.info(
            f"The background's logit moves by {shift:+g}: training images bear that out."
        )
