"""What pictures that did not train a classifier say about it: its score, its doubts, its reach."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from common import watchdog
from common.images.splits import Split
from common.logging import Log
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.engine import scores
from pytorch_fixres_npu.modeling import calibration, confidence, ridge
from pytorch_fixres_npu.modeling.confidence import Confidence
from pytorch_fixres_npu.modeling.ridge import Floats, Mask

_KNOWN = 0.97  # the share of held-out pictures that are not to be taken for unknown
_FEWEST = 5  # pictures behind a stored mean or threshold, so that none can be traced to one
# With these, cross-validation on tiles that were shot six times scores as it does by tile, and on
# three sets without repeats as it does by picture.
_ALIKE, _NEIGHBOURS, _SHOTS = 0.6, 6, 10  # a cosine, how many are tried, and the largest group


class HeldOut(NamedTuple):
    items: NDArray[np.intp]
    targets: Mask
    outputs: Floats  # near 1 for a picture's classes, and near 0 for the others
    distances: Floats  # from the nearest class's centre
    handicaps: Floats  # to be added to each class's output

    def score(self, config: Config) -> float:
        outputs = self.outputs + self.handicaps
        return scores.lead_score(config, self.targets, outputs) if len(outputs) else 0.0


def centres_of(features: Floats, split: Split) -> Floats:
    """Return the mean direction of each class. Very small classes share one."""
    directions = functional.normalize(torch.from_numpy(features)).numpy()
    owners = np.where(np.bincount(split.labels)[split.labels] < _FEWEST, -1, split.labels)
    order = np.argsort(owners, kind="stable")
    parts = np.split(directions[order], np.flatnonzero(np.diff(owners[order])) + 1)
    means = [part.mean(0) for part in parts if len(part) >= _FEWEST]
    return np.stack(means or [np.zeros_like(directions[0])])


@watchdog.suspend_timeout()
def held_out(
    config: Config, split: Split, features: Floats, classes: int, folds: Iterable[Mask], log: Log
) -> HeldOut:
    """Judge each fold by the other pictures. One whose class they lack cannot be judged."""
    targets, is_judged = split.targets(classes), np.zeros(len(split), bool)
    outputs, far = np.zeros(targets.shape, np.float32), np.zeros(len(split), np.float32)
    with log.progress("cross-validating", len(split)):
        for fold in folds:
            probe = ridge.fit(features[~fold], targets[~fold], balances(config))
            centres = torch.from_numpy(centres_of(features[~fold], split.subset(~fold)))
            outputs[fold] = probe(features[fold])
            far[fold] = confidence.distances(torch.from_numpy(features[fold]), centres).numpy()
            is_judged[fold] = np.isin(split.labels[fold], split.labels[~fold])
            log.advance(int(fold.sum()))
    items = np.flatnonzero(is_judged)
    held = HeldOut(items, targets[items], outputs[items], far[items], np.zeros(classes, np.float32))
    if balances(config) and len(items):
        return held._replace(handicaps=calibration.handicaps(held.outputs, held.targets, targets))
    return held


def units_of(split: Split, features: Floats) -> NDArray[np.intp]:
    """Join a class's look-alikes to the groups. Repeated shots would vouch for one another."""
    scaled = (features - features.mean(0)) / np.sqrt(
        features.var(0) + features.var(0).mean() + 1e-12
    )
    directions = functional.normalize(torch.from_numpy(scaled))
    pairs: list[tuple[float, int, int]] = []
    for label in np.unique(split.labels):
        own = np.flatnonzero(split.labels == label)
        for some in np.array_split(own, 1 + len(own) // 1000):
            values, places = (directions[some] @ directions[own].T).topk(min(_NEIGHBOURS, len(own)))
            rows, columns = np.nonzero(values.numpy() > _ALIKE)
            others = own[places.numpy()[rows, columns]]
            pairs += zip(values.numpy()[rows, columns].tolist(), some[rows], others, strict=True)
    units, sizes = split.get_group_ids().copy(), np.bincount(split.labels)
    members = defaultdict[int, list[int]](list)
    for item, unit in enumerate(units.tolist()):
        members[unit].append(item)
    for _, first, second in sorted(pairs, reverse=True):
        a, b, limit = units[first], units[second], min(_SHOTS, sizes[split.labels[first]] / 2)
        if a != b and len(members[a]) + len(members[b]) <= limit:
            units[members[b]] = a
            members[a] += members.pop(b)
    return units


def out_of_fold(config: Config, split: Split, features: Floats, classes: int, log: Log) -> HeldOut:
    folds = ridge.folds(split.labels, units_of(split, features), config.seed)
    return held_out(config, split, features, classes, folds, log)


def balances(config: Config) -> bool:
    return config.class_balanced and not config.multi_label


def _threshold(shares: Floats, is_set: Mask) -> float:
    """Return the threshold with the best F1, half-way between two pictures' probabilities."""
    if min(is_set.sum(), (~is_set).sum()) < _FEWEST:
        return 0.5
    order = np.argsort(-shares, kind="stable")
    f1 = np.cumsum(is_set[order]) / (np.arange(1, len(order) + 1) + is_set.sum())
    best = int(f1[:-1].argmax())
    return float(shares[order[best : best + 2]].mean())


def confidence_of(
    config: Config, held: HeldOut, centres: Floats, scaling: tuple[float, float]
) -> Confidence:
    ranked = np.sort(held.distances)
    place = min(int(_KNOWN * (len(ranked) + 1)), len(ranked) - 1)
    radius = ranked[place] if len(ranked) >= _FEWEST and centres.any() else np.inf
    thresholds = []
    if config.multi_label:
        shares = scores.sigmoid(scaling[0] * held.outputs + scaling[1])
        thresholds = list(map(_threshold, shares.T, held.targets.T))
    return Confidence(centres, np.array(radius, np.float32), np.array(thresholds, np.float32))
