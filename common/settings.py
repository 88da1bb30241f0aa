"""An app's configuration is one dataclass. This declares its fields and decides their values."""

import dataclasses
import difflib
import functools
import math
import os
import shlex
import types
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from common.errors import UsageError
from common.protocols import RunConfig

TRUTH = {"true": True, "yes": True, "on": True, "1": True, "t": True, "y": True}
TRUTH |= {"false": False, "no": False, "off": False, "0": False, "f": False, "n": False}
# Where a value can come from, the strongest first.
ORIGINS = {
    "flags": "from flags",
    "recipe": "from the recipe",
    "environment": "from environment variables",
    "implied": "implied by the command and its other settings",
    "checkpoint": "from this run's own checkpoint",
    "weights": "from the weights",
    "plan": "planned from the data",
    "parent": "from the run that the weights came from",
    "fallback": "defaults for this command and machine",
    "default": "defaults",
}
_BY_THE_USER = ("flags", "recipe", "environment", "implied")
STORED = "stored runs"  # the group of the old rules that `upgrade` fills in; they have no flags

Config = typing.TypeVar("Config", bound=RunConfig)
# Values of settings under the name of their origin: the keyword arguments of `resolve`.
Offers = dict[str, dict[str, Any]]
_KINDS = {int: "a whole number", float: "a number", bool: "true or false"}


@dataclasses.dataclass(frozen=True)
class Rule:
    help: str
    group: str  # commands choose their flags by group
    trains: bool = False  # changing it changes the weights
    aliases: tuple[str, ...] = ()  # other spellings of its name, such as the vendor's
    choices: tuple[str, ...] = ()
    low: float = -math.inf
    high: float = math.inf
    metavar: str = ""  # its placeholder in --help; by default its choices, or one for its type
    words: tuple[str, ...] = ()  # what it takes besides a number
    synonyms: Mapping[str, str] = dataclasses.field(default_factory=dict)  # of its choices
    kept_on_resume: bool = False  # a run that resumes keeps the value that it had
    names_weights: bool = False  # it names the weights that a command starts from
    once: bool = False  # a second value is refused, where otherwise the last one counts
    overflows_to: str = ""  # the setting that takes further values, in a command that has it
    writes: bool = False  # it names a place that a run writes to, besides --out


def setting(default: Any, help: str, group: str, **rule: Any) -> Any:
    """Declare a field of an app's configuration, which is also a flag and a recipe key."""
    return dataclasses.field(default=default, metadata={"rule": Rule(help, group, **rule)})


def get_rules(schema: Any) -> dict[str, Rule]:
    return {f.name: f.metadata["rule"] for f in dataclasses.fields(schema) if f.metadata}


def get_spellings(schema: Any) -> dict[str, str]:
    """Return each setting's name, by that name and by its aliases."""
    return {own: name for name, rule in get_rules(schema).items() for own in (name, *rule.aliases)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def suggest_nearest(word: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {m}?" for m in difflib.get_close_matches(word, known, 1, 0.4))


_declared_types = functools.cache(typing.get_type_hints)


def convert(schema: type, name: str, value: Any, origin: str) -> Any:
    """Convert a setting from text or JSON to its declared type, and check its range."""
    kind = _declared_types(schema)[name]
    rule = get_rules(schema)[name]
    if isinstance(kind, types.UnionType):
        is_a_word = str(value).lower() in rule.words  # such as --group-by None
        if value is None or (value in ("", "null", "None", "~") and not is_a_word):
            return None
        kind = typing.get_args(kind)[0]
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
        for word, choice in ({own: own for own in rule.choices} | dict(rule.synonyms)).items():
            if word.casefold() == text.strip().casefold():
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


def to_dict(config: RunConfig, *, only_training: bool = False) -> dict[str, Any]:
    """Return the settings as values that YAML and JSON can hold."""
    names = [name for name, rule in get_rules(config).items() if rule.trains or not only_training]
    return {name: to_json_value(getattr(config, name)) for name in names}


def to_json_value(value: Any) -> Any:
    if isinstance(value, tuple):
        return [to_json_value(part) for part in value]
    return str(value) if isinstance(value, Path) else value


def resolve(config: Config, **offers: Mapping[str, Any]) -> Config:
    """Return `config` with each value that is offered by an origin no weaker than its own.

    The keywords are those of ORIGINS, so the order of several calls does not decide which origin
    wins. Offered names that are no settings are passed over.
    """
    strength, known = {name: -rank for rank, name in enumerate(ORIGINS)}, get_rules(config)
    values: dict[str, Any] = {}
    origins = dict(config.origins)
    for origin, offered in offers.items():
        for name, value in offered.items():
            if name in known and strength[origin] >= strength[origins.get(name, "default")]:
                values[name], origins[name] = convert(type(config), name, value, name), origin
    return dataclasses.replace(config, **values, origins=origins)


def overrule(config: Config, **offers: Mapping[str, Any]) -> Config:
    """Like `resolve`, for values that hold whatever the user said."""
    names = {name for offered in offers.values() for name in offered}
    others = {name: origin for name, origin in config.origins.items() if name not in names}
    return resolve(dataclasses.replace(config, origins=others), **offers)


def pick(values: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: values[name] for name in names if name in values}


def get_given_names(config: RunConfig) -> set[str]:
    """Return the settings that the user chose, directly or by implication."""
    return {name for name, origin in config.origins.items() if origin in _BY_THE_USER}


def get_starting_weights(config: RunConfig) -> dict[str, Any]:
    """Return the weights that the config names, by their flags."""
    named = {
        name: getattr(config, name)
        for name, rule in get_rules(config).items()
        if rule.names_weights
    }
    return {flag(name): value for name, value in named.items() if value}


def group_by_origin(config: RunConfig, values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {origin: {} for origin in ORIGINS}
    for name, value in values.items():
        groups[config.origins.get(name, "default")][name] = value
    return {origin: group for origin, group in groups.items() if group}


def format_flag(name: str, value: Any) -> str:
    """Return a setting as a user would type it."""
    parts = value if isinstance(value, list) else [value]
    text = ",".join(str(part).lower() if isinstance(part, bool) else str(part) for part in parts)
    return flag(name) + ("=" if text.startswith("-") else " ") + shlex.quote(text)


def describe(config: RunConfig) -> str:
    """List the training's settings that neither flags nor recipe gave, but not unused options."""
    values = {
        name: value
        for name, value in to_dict(config, only_training=True).items()
        if value != to_json_value(getattr(type(config), name))
        or (value and get_rules(config)[name].group != STORED)
    }
    lines = ["Settings that you did not give:"]
    for origin, group in group_by_origin(config, values).items():
        if origin not in ("flags", "recipe"):
            lines.append(f"  {ORIGINS[origin]}:")
            for text in map(format_flag, group, group.values()):
                if len(lines[-1]) + len(text) >= 100:
                    lines.append("   ")
                lines[-1] += f" {text}"
    return "\n".join(lines)


def refuse(problems: Mapping[str, object]) -> None:
    """Raise with every message whose condition holds."""
    if found := [message for message, applies in problems.items() if applies]:
        raise UsageError(".\n".join(found) + ".")
