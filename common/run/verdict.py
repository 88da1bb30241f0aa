"""Whether a run reached the figure that its recipe states, on the same data and in the same way."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from common import settings
from common.errors import UsageError
from common.metrics import flat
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
        figures = ", ".join(f"{name} {value:g}" for name, value in self.metrics.items())
        whose = "The published figure" if self.kind == "published" else "The recipe's baseline"
        return f"{whose} is {figures}, less at most {self.tolerance:g}: {self.source}"


def read_expected(block: Any, recipe: RunConfig, origin: Path) -> Expected | None:
    """Check a recipe's `expected` block. `recipe` is its configuration before any flag."""
    if block in (None, "", "null"):
        return None
    shape = "metrics: {NAME: fraction}, tolerance, source and examples: {train: N, val: N}"
    try:
        for key in block.keys() - Expected.__annotations__.keys():
            hint = settings.nearest(key, Expected.__annotations__)
            raise UsageError(f"{origin}: unknown key {key!r} under expected.{hint}")
        baseline = settings.to_dict(recipe, only_training=True)
        for key, value in block.get("settings", {}).items():
            name = settings.spellings(recipe)[key]
            typed = settings.convert(type(recipe), name, value, f"{origin}: expected {key}")
            baseline[name] = settings.to_json_value(typed)
        rules = settings.rules(recipe)
        expected = Expected(
            metrics={name: float(value) for name, value in flat(block["metrics"]).items()},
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
    figures = [*expected.metrics.values(), expected.tolerance]
    if not expected.metrics or not all(0 <= figure <= 1 for figure in figures):
        raise UsageError(f"{origin}: expected figures are fractions: write 0.769 for 76.9%.")
    return expected


def for_scoring(config: RunConfig) -> Expected | None:
    """Return what a recipe expects of weights that were trained elsewhere: nothing of training."""
    expected: Expected | None = config.expected
    if not expected:
        return None
    rules = settings.rules(config)
    changed = [n for n, origin in config.origins.items() if origin in ("flags", "weights")]
    names = [n for n in changed if not rules[n].starts and n not in ("batch_size", "replicas")]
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
    metrics = flat(metrics)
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
    return of_scores(expected, metrics, departures), departures


def of_scores(
    expected: Expected | None, metrics: Mapping[str, Any], departures: Sequence[str]
) -> str | None:
    if expected is None or departures:
        return "not comparable" if expected else None
    # Rounded, since 0.71 - 0.03 is not exactly 0.68.
    floors = {name: round(v - expected.tolerance, 12) for name, v in expected.metrics.items()}
    is_reached = all(flat(metrics)[name] >= floor for name, floor in floors.items())
    return REACHED[expected.kind] if is_reached else "below"
