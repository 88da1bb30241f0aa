"""An app's configuration is one dataclass. This declares, converts and stores its fields."""

import dataclasses
import difflib
import math
import os
import types
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from common.errors import UsageError
from common.files import read_text
from common.protocols import RunConfig

TRUTH = {"true": True, "yes": True, "on": True, "1": True, "t": True, "y": True}
TRUTH |= {"false": False, "no": False, "off": False, "0": False, "f": False, "n": False}
Config = typing.TypeVar("Config", bound=RunConfig)
_MAX_YAML_BYTES, _MAX_YAML_DEPTH = 128 << 10, 16
_KINDS = {int: "a whole number", float: "a number", bool: "true or false"}


@dataclasses.dataclass(frozen=True)
class Rule:
    help: str
    group: str  # commands choose their flags by group
    trains: bool = False  # changing it changes the weights
    aliases: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()
    low: float = -math.inf
    high: float = math.inf
    metavar: str = ""  # its placeholder in --help; by default its choices, or one for its type
    words: tuple[str, ...] = ()  # what it takes besides a number


def setting(default: Any, help: str, group: str, **rule: Any) -> Any:
    """Declare a field of an app's configuration, which is also a flag and a recipe key."""
    return dataclasses.field(default=default, metadata={"rule": Rule(help, group, **rule)})


def rules(schema: Any) -> dict[str, Rule]:
    return {f.name: f.metadata["rule"] for f in dataclasses.fields(schema) if f.metadata}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def nearest(word: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {m}?" for m in difflib.get_close_matches(word, known, 1, 0.4))


def convert(schema: type, name: str, value: Any, origin: str) -> Any:
    """Convert a setting from text or JSON to its declared type, and check its range."""
    kind = typing.get_type_hints(schema)[name]
    if isinstance(kind, types.UnionType):
        if value is None or value in ("", "null", "None", "~"):
            return None
        kind = typing.get_args(kind)[0]
    rule = rules(schema)[name]
    if typing.get_origin(kind) is not tuple:
        return _scalar(kind, value, rule, origin)
    kinds = typing.get_args(kind)
    parts = value if isinstance(value, list | tuple) else str(value).replace(",", " ").split()
    if kinds[-1] is Ellipsis:
        kinds = kinds[:1] * len(parts)
    if len(parts) != len(kinds):
        raise UsageError(f"{origin} takes {len(kinds)} values with commas between, not {value!r}.")
    return tuple(_scalar(k, part, rule, origin) for k, part in zip(kinds, parts, strict=True))


def _scalar(kind: type, value: Any, rule: Rule, origin: str) -> Any:
    if isinstance(value, list | dict) or value in ("", None):
        raise UsageError(f"{origin} takes one value, not {value!r}.")
    text = str(value)
    if kind is Path:
        return Path(os.path.abspath(os.path.expanduser(text)))
    if text.strip().lower() in rule.words:
        return text.strip().lower()
    if rule.choices:
        for choice in rule.choices:
            if choice.casefold() == text.strip().casefold():
                return choice
        raise UsageError(f"{origin} is one of {', '.join(rule.choices)}; not {text!r}.")
    try:
        result = TRUTH[text.strip().lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        taken = " or ".join((_KINDS[kind], *rule.words))
        raise UsageError(f"{origin} takes {taken}, not {text!r}.") from None
    if kind in (int, float) and not (math.isfinite(result) and rule.low <= result <= rule.high):
        upper = f"to {rule.high:g}" if math.isfinite(rule.high) else "up"
        raise UsageError(f"{origin} takes a finite number from {rule.low:g} {upper}, not {text}.")
    return result


def to_dict(config: RunConfig, only_training: bool = False) -> dict[str, Any]:
    """Return the settings as values that YAML and JSON can hold."""
    names = [name for name, rule in rules(config).items() if rule.trains or not only_training]
    return {name: to_json_value(getattr(config, name)) for name in names}


def to_json_value(value: Any) -> Any:
    if isinstance(value, tuple):
        return [to_json_value(part) for part in value]
    return str(value) if isinstance(value, Path) else value


def inherit(config: Config, stored: Mapping[str, Any], names: Iterable[str]) -> Config:
    """Take stored values for those of `names` that neither recipe nor flags gave."""
    open_names = [name for name in names if name in stored and name not in config.given]
    values = {name: convert(type(config), name, stored[name], name) for name in open_names}
    return dataclasses.replace(config, **values, given=config.given | set(values))


def refuse(problems: Mapping[str, object]) -> None:
    """Raise with every message whose condition holds."""
    if found := [message for message, applies in problems.items() if applies]:
        raise UsageError(".\n".join(found) + ".")


def read_settings(path: Path) -> str:
    if path.is_file() and path.stat().st_size > _MAX_YAML_BYTES:
        raise UsageError(f"{path} is over the limit of {_MAX_YAML_BYTES >> 10} kB for settings.")
    return read_text(path)


def check_yaml_limits(text: str, path: Path) -> None:
    """Refuse deep nesting, and aliases that would expand a small file past the limit."""
    size, anchored = 0.0, dict[str | None, float]()
    unclosed: list[tuple[str | None, float]] = []  # each collection's anchor, and the size before
    for event in yaml.parse(text):
        if isinstance(event, yaml.AliasEvent):
            size += anchored.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = len(event.value) + 1
            size += anchored[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, size))
            anchored[event.anchor], size = math.inf, size + 1  # it must not hold itself
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            anchored[anchor] = size - before
        if len(unclosed) > _MAX_YAML_DEPTH:
            raise UsageError(f"{path} is nested deeper than the limit of {_MAX_YAML_DEPTH} levels.")
        if size > _MAX_YAML_BYTES:
            raise UsageError(
                f"{path} has aliases that expand past the limit of {_MAX_YAML_BYTES >> 10} kB. "
                "Write their values out."
            )
