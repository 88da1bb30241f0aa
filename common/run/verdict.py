"""Whether a run reached the figure that its recipe states, on the same data and in the same way."""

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


@dataclass(frozen=True)
class Expected:
    metrics: dict[str, float]
    tolerance: float
    source: str
    examples: dict[str, int]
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
        # The limits are rounded, since 0.71 - 0.03 is not exactly 0.68.
        if is_lower_better(name):
            return score <= round(self.metrics[name] + self.tolerance, 12)
        return score >= round(self.metrics[name] - self.tolerance, 12)


def read_expected(block: Any, recipe: RunConfig, origin: Path) -> Expected | None:
    """Check a recipe's `expected` block. `recipe` is its configuration before any flag."""
    if block in (None, "", "null"):
        return None
    shape = "metrics: {NAME: figure}, tolerance, source and examples: {train: N, val: N}"
    try:
        for key in block.keys() - Expected.__annotations__.keys():
            hint = settings.suggest_nearest(key, Expected.__annotations__)
            raise UsageError(f"{origin}: unknown key {key!r} under expected.{hint}")
        baseline = settings.to_dict(recipe, only_training=True)
        for key, value in block.get("settings", {}).items():
            name = settings.get_spellings(recipe)[key]
            typed = settings.convert(type(recipe), name, value, f"{origin}: expected {key}")
            baseline[name] = settings.to_json_value(typed)
        rules = settings.get_rules(recipe)
        expected = Expected(
            metrics={
                name: float(value) for name, value in flatten_scores(block["metrics"]).items()
            },
            tolerance=float(block["tolerance"]),
            source=str(block["source"]),
            examples={name: int(count) for name, count in block["examples"].items()},
            settings={n: v for n, v in baseline.items() if rules[n].group != settings.STORED},
            kind=str(block.get("kind", Expected.kind)).lower(),
            data={part: str(digest) for part, digest in block.get("data", {}).items()},
            link=str(block.get("link", "")),
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{origin}: expected needs {shape}.") from error
    if expected.kind not in REACHED:
        raise UsageError(f"{origin}: expected kind is {' or '.join(REACHED)}, not {expected.kind}.")
    if not expected.data.keys() <= _PARTS_OF_DATA.keys():
        raise UsageError(f"{origin}: expected data has the keys {', '.join(_PARTS_OF_DATA)}.")
    if not expected.metrics:
        raise UsageError(f"{origin}: expected needs {shape}.")
    _check_figures(expected, origin)
    return expected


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
    """Return those of a run's further `scores` that its recipe states a figure for."""
    names = [name.partition(".")[0] for name in expected.metrics] if expected else []
    return settings.pick(scores, names)


def narrow_to_scoring(config: RunConfig) -> Expected | None:
    """Return what a recipe expects of weights that were trained elsewhere: nothing of training."""
    expected: Expected | None = config.expected
    if not expected:
        return None
    rules = settings.get_rules(config)
    changed = [n for n, origin in config.origins.items() if origin in ("flags", "weights")]
    names = [
        n for n in changed if not rules[n].names_weights and n not in ("batch_size", "replicas")
    ]
    return replace(
        expected,
        settings=settings.pick(expected.settings, names),
        examples=settings.pick(expected.examples, ["val"]),
        data=settings.pick(expected.data, ["val", "classes"]),
    )


def _is_same(value: Any, stated: Any) -> bool:
    """Compare two settings, taking any two absolute paths for equal."""
    return value == stated or all(isinstance(v, str) and os.path.isabs(v) for v in (value, stated))


def judge(
    expected: Expected | None,
    training: Mapping[str, Any],
    examples: Mapping[str, int],
    metrics: Mapping[str, Any],
    identity: Mapping[str, str] | None = None,
) -> tuple[str | None, list[str]]:
    """Return the verdict, and the ways in which the run departs from its recipe."""
    if expected is None:
        return None, []
    metrics = flatten_scores(metrics)
    departures = [
        f"{name} is {value}, not {expected.settings[name]}"
        for name, value in training.items()
        if name not in ("seed", "score_seen")
        and not _is_same(value, expected.settings.get(name, value))
    ]
    departures += [
        f"{examples.get(split, 0)} {split} examples, not {count}"
        for split, count in expected.examples.items()
        if examples.get(split, 0) != count
    ]
    departures += [
        f"other {_PARTS_OF_DATA[part]} than those of the figure"
        for part, digest in expected.data.items()
        if (identity or {}).get(part) != digest
    ]
    departures += [f"{name} was not measured" for name in expected.metrics if name not in metrics]
    return judge_scores(expected, metrics, departures), departures


def judge_scores(
    expected: Expected | None, metrics: Mapping[str, Any], departures: Sequence[str]
) -> str | None:
    if expected is None or departures:
        return "not comparable" if expected else None
    scores = flatten_scores(metrics)
    is_reached = all(expected.is_reached(name, scores[name]) for name in expected.metrics)
    return REACHED[expected.kind] if is_reached else "below"
