from dataclasses import dataclass
from pathlib import Path

import pytest

from common.manifests import Manifest
from common.records import DamagedError

FILE = Path("run/manifest.json")


@dataclass(frozen=True)
class Window:
    limits: tuple[float, float]


@dataclass(frozen=True)
class AppPart:
    bits: int
    window: Window | None = None


def read(**keys):
    return Manifest.read({"app": "a", **keys}, FILE)


def test_a_part_has_its_declared_types_and_defaults():
    assert read(bits=4).read_part(AppPart) == AppPart(4, None)
    assert read(bits=4, window={"limits": [0, 1.5]}).read_part(AppPart).window == Window((0, 1.5))


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({}, "has no 'bits'"),
        ({"bits": "4"}, "has an invalid 'bits'"),
        ({"bits": True}, "has an invalid 'bits'"),
        ({"bits": 4, "window": {}}, "has no 'limits'"),
        ({"bits": 4, "window": {"limits": [0]}}, "has an invalid 'limits'"),
        ({"bits": 4, "classes": ["cat", 1]}, "has an invalid 'classes'"),
    ],
)
def test_a_missing_or_ill_typed_key_is_damage(keys, problem):
    with pytest.raises(DamagedError, match=f"run is damaged: manifest.json {problem}"):
        read(**keys).read_part(AppPart)


def test_unknown_keys_survive_and_defaults_are_not_stored():
    changed = read(later={"x": [1]}).add({"classes": ["cat"]})
    assert changed.classes == ["cat"]
    assert changed.stored == {"app": "a", "later": {"x": [1]}, "classes": ["cat"]}
