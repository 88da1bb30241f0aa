"""Whether a run reached the figure that its recipe states, on the same data and in the same way.

A *figure* is a score that a recipe states. A *departure* is a way in which a run differs from its
recipe. A run with any departure is "not comparable".
"""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from common import settings
from common.errors import UsageError
from common.metrics import flatten_scores, is_fraction, is_lower_better
from common.protocols import RunConfig

# What reaching a figure is called, by its kind. Only what someone has published can be reproduced.
REACHED = {"published": "reproduced", "baseline": "met"}
_PARTS_OF_DATA = {
    "train": "training files or labels",
    "val": "validation files or labels",
    "classes": "classes",
}
_SHAPE = "metrics: {NAME: figure}, tolerance, source and examples: {train: N, val: N}"
_LIMIT_DECIMALS = 12  # limits are rounded, since 0.71 - 0.03 is not exactly 0.68
_MAY_DIFFER = ("seed", "score_seen")  # settings that are no departure
_NO_EFFECT_ON_SCORING = ("batch_size", "replicas")


@dataclass(frozen=True)
class Expected:
    """A recipe's `expected` block."""

    metrics: dict[str, float]  # the figures
    tolerance: float
    source: str
    examples: dict[str, int]  # in each split
    # The recipe's own training settings. A run's config.yaml carries them along, so that
    # using that file as a recipe does not hide what the run changed.
    settings: dict[str, Any]
    kind: str = "published"
    data: dict[str, str] = field(default_factory=dict)  # as a summary's `data_identity`
    link: str = ""

    def describe(self) -> str:
        figures = "; ".join(map(self._describe_figure, self.metrics))
        whose = "The published figure" if self.kind == "published" else "The recipe's baseline"
        return f"{whose} is {figures}: {self.source}"

    def _describe_figure(self, name: str) -> str:
        direction = "plus" if is_lower_better(name) else "less"
        return f"{name} {self.metrics[name]:g}, {direction} at most {self.tolerance:g}"

    def is_reached(self, name: str, score: float) -> bool:
        """Return whether a score is better than its figure, or worse by at most the tolerance."""
        if is_lower_better(name):
            return score <= round(self.metrics[name] + self.tolerance, _LIMIT_DECIMALS)
        return score >= round(self.metrics[name] - self.tolerance, _LIMIT_DECIMALS)


def read_expected(block: Any, recipe: RunConfig, origin: Path) -> Expected | None:
    """Parse and check the `expected` block of the recipe file `origin`. Return None if empty.

    `recipe` is the config that the file alone gives, before any flag.
    """
    if block in (None, "", "null"):
        return None
    try:
        expected = _parse_expected(block, recipe, origin)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{origin}: expected needs {_SHAPE}.") from error
    if expected.kind not in REACHED:
        raise UsageError(f"{origin}: expected kind is {' or '.join(REACHED)}, not {expected.kind}.")
    if not expected.data.keys() <= _PARTS_OF_DATA.keys():
        raise UsageError(f"{origin}: expected data has the keys {', '.join(_PARTS_OF_DATA)}.")
    if not expected.metrics:
        raise UsageError(f"{origin}: expected needs {_SHAPE}.")
    _check_figures(expected, origin)
    return expected


def _parse_expected(block: Any, recipe: RunConfig, origin: Path) -> Expected:
    """Convert the block's text to typed values. The arguments are those of `read_expected`."""
    known_keys = Expected.__annotations__
    # The first unknown key, if there is one, is refused.
    for key in block.keys() - known_keys.keys():
        hint = settings.suggest_nearest(key, known_keys)
        raise UsageError(f"{origin}: unknown key {key!r} under expected.{hint}")
    figure_settings = _parse_settings(block.get("settings", {}), recipe, origin)
    figures = flatten_scores(block["metrics"])
    return Expected(
        metrics={name: float(value) for name, value in figures.items()},
        tolerance=float(block["tolerance"]),
        source=str(block["source"]),
        examples={split: int(count) for split, count in block["examples"].items()},
        settings=figure_settings,
        kind=str(block.get("kind", Expected.kind)).lower(),
        data={part: str(digest) for part, digest in block.get("data", {}).items()},
        link=str(block.get("link", "")),
    )


def _parse_settings(stated: Mapping[str, Any], recipe: RunConfig, origin: Path) -> dict[str, Any]:
    """Return the training settings with which the figure was reached.

    They are those of the `recipe`, except where the `expected` block has `stated` others.
    """
    values = settings.to_dict(recipe, only_training=True)
    for key, value in stated.items():
        name = settings.get_spellings(recipe)[key]
        converted = settings.convert(type(recipe), name, value, f"{origin}: expected {key}")
        values[name] = settings.to_json_value(converted)
    # Settings in the group STORED only keep runs of earlier releases as they were.
    rules = settings.get_rules(recipe)
    return {name: value for name, value in values.items() if rules[name].group != settings.STORED}


def _check_figures(expected: Expected, origin: Path) -> None:
    """Refuse a figure or a tolerance that lies outside its score's range."""
    for name, figure in expected.metrics.items():
        for value in (figure, expected.tolerance):
            if not 0 <= value < math.inf:
                raise UsageError(
                    f"{origin}: expected {name} and its tolerance are finite numbers from 0 up, "
                    f"not {value:g}."
                )
            if is_fraction(name) and value > 1:
                raise UsageError(
                    f"{origin}: expected {name} and its tolerance are fractions: "
                    "write 0.769 for 76.9%."
                )


def pick_stated(expected: Expected | None, scores: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the `scores` for which the recipe states a figure."""
    if expected is None:
        return {}
    names = [name.partition(".")[0] for name in expected.metrics]  # "dice.liver" gives "dice"
    return settings.pick(scores, names)


def narrow_to_scoring(config: RunConfig) -> Expected | None:
    """Return the recipe's `expected` block, cut down to what applies when weights are only scored.

    This is for weights that were trained elsewhere, so the training data is not compared. Of the
    settings, only those are compared whose values came from flags or from the weights.
    """
    expected: Expected | None = config.expected
    if not expected:
        return None
    rules = settings.get_rules(config)
    names = []
    # `origins` has the source of each setting that is not at its default.
    for name, origin in config.origins.items():
        if origin not in ("flags", "weights") or name in _NO_EFFECT_ON_SCORING:
            continue
        if not rules[name].names_weights:  # such a setting only names the weights
            names.append(name)
    return replace(
        expected,
        settings=settings.pick(expected.settings, names),
        examples=settings.pick(expected.examples, ["val"]),
        data=settings.pick(expected.data, ["val", "classes"]),
    )


def _is_absolute_path(value: Any) -> bool:
    return isinstance(value, str) and os.path.isabs(value)


def _is_same(value: Any, stated: Any) -> bool:
    """Return whether a setting has its stated value.

    Any two absolute paths count as equal, since the same file lies elsewhere on each machine.
    """
    if _is_absolute_path(value) and _is_absolute_path(stated):
        return True
    return bool(value == stated)


def judge(
    expected: Expected | None,
    training: Mapping[str, Any],
    examples: Mapping[str, int],
    metrics: Mapping[str, Any],
    identity: Mapping[str, str] | None = None,
) -> tuple[str | None, list[str]]:
    """Return the verdict, and the ways in which the run departs from its recipe.

    `training` has the run's settings, `examples` the size of each split, and `identity` the digests
    of its data.
    """
    if expected is None:
        return None, []
    departures = []
    for name, value in training.items():
        # A setting on which the recipe is silent counts as the same.
        stated = expected.settings.get(name, value)
        if name not in _MAY_DIFFER and not _is_same(value, stated):
            departures.append(f"{name} is {value}, not {stated}")
    for split, stated_count in expected.examples.items():
        count = examples.get(split, 0)
        if count != stated_count:
            departures.append(f"{count} {split} examples, not {stated_count}")
    # A part of the data is "train", "val" or "classes".
    for part, digest in expected.data.items():
        if identity is None or identity.get(part) != digest:
            departures.append(f"other {_PARTS_OF_DATA[part]} than those of the figure")
    scores = flatten_scores(metrics)
    departures += [f"{name} was not measured" for name in expected.metrics if name not in scores]
    return judge_scores(expected, metrics, departures), departures


def judge_scores(
    expected: Expected | None, metrics: Mapping[str, Any], departures: Sequence[str]
) -> str | None:
    """Return "reproduced", "met", "below" or "not comparable", or None without a figure."""
    if expected is None:
        return None
    if departures:
        return "not comparable"
    scores = flatten_scores(metrics)
    is_reached = all(expected.is_reached(name, scores[name]) for name in expected.metrics)
    return REACHED[expected.kind] if is_reached else "below"
