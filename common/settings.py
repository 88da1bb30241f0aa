"""An app's configuration is one dataclass. This declares its fields and decides their values.

Each field is a setting: a flag and a recipe key. A config remembers each value's origin, such as
the flags or the weights. To offer a value is to propose it under an origin: it is taken unless
the present value has a stronger one.
"""

import dataclasses
import difflib
import functools
import math
import os
import shlex
import types
import typing
from collections.abc import Collection, Iterable, Mapping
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
_USER_ORIGINS = ("flags", "recipe", "environment", "implied")
# The group of the settings that keep an earlier release's behaviour for its runs. They have no
# flags: `upgrade` fills them in.
STORED = "stored runs"

Config = typing.TypeVar("Config", bound=RunConfig)
# Values of settings under the name of their origin: the keyword arguments of `resolve`.
Offers = dict[str, dict[str, Any]]
_TYPE_DESCRIPTIONS = {int: "a whole number", float: "a number", bool: "true or false"}
_NONE_SPELLINGS = ("", "null", "None", "~")
_MIN_SUGGESTION_SIMILARITY = 0.4
_LINE_WIDTH = 100


@dataclasses.dataclass(frozen=True)
class Rule:
    """What a setting accepts, how --help shows it, and what it means for a run."""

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
    adds_up: bool = False  # the texts of a repeated flag are joined with commas
    overflows_to: str = ""  # the setting that takes further values, in a command that has it
    writes: bool = False  # it names a place that a run writes to, besides --out


def setting(default: Any, help: str, group: str, **rule: Any) -> Any:
    """Declare a field of an app's configuration, which is also a flag and a recipe key."""
    return dataclasses.field(default=default, metadata={"rule": Rule(help, group, **rule)})


def get_rules(schema: Any) -> dict[str, Rule]:
    """Return each setting's rule by its name. `schema` is a config's class, or a config."""
    fields = dataclasses.fields(schema)
    return {field.name: field.metadata["rule"] for field in fields if field.metadata}


def get_spellings(schema: Any) -> dict[str, str]:
    """Return each setting's name, by that name and by its aliases."""
    spellings = {}
    for name, rule in get_rules(schema).items():
        for spelling in (name, *rule.aliases):
            spellings[spelling] = name
    return spellings


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def suggest_nearest(word: str, known: Iterable[str]) -> str:
    """Return a sentence to append to an error about a misspelt word, or "" if none is near."""
    matches = difflib.get_close_matches(word, known, n=1, cutoff=_MIN_SUGGESTION_SIMILARITY)
    return f" Did you mean {matches[0]}?" if matches else ""


_get_declared_types = functools.cache(typing.get_type_hints)


def convert(schema: type, name: str, value: Any, place: str) -> Any:
    """Convert a setting from text or JSON to its declared type, and check its range.

    Messages call the setting by `place`, such as its flag, or its file and key.
    """
    declared = _get_declared_types(schema)[name]
    rule = get_rules(schema)[name]
    if isinstance(declared, types.UnionType):  # X | None
        # `words` are texts with a meaning of their own, so "None" may be one and not mean unset.
        is_special_word = str(value).lower() in rule.words  # such as --group-by None
        if value is None or (value in _NONE_SPELLINGS and not is_special_word):
            return None
        declared = typing.get_args(declared)[0]
    if typing.get_origin(declared) is tuple:
        return _convert_tuple(typing.get_args(declared), value, rule, place)
    return _convert_scalar(declared, value, rule, place)


def _convert_tuple(kinds: tuple[Any, ...], value: Any, rule: Rule, place: str) -> tuple[Any, ...]:
    """Convert a list, or a text with commas or spaces, to a tuple whose parts have these types."""
    parts = value if isinstance(value, list | tuple) else str(value).replace(",", " ").split()
    if kinds[-1] is Ellipsis:  # tuple[X, ...] takes any number
        kinds = (kinds[0],) * len(parts)
    if len(parts) != len(kinds):
        raise UsageError(f"{place} takes {len(kinds)} values with commas between, not {value!r}.")
    pairs = zip(kinds, parts, strict=True)
    return tuple(_convert_scalar(kind, part, rule, place) for kind, part in pairs)


def _convert_scalar(kind: type, value: Any, rule: Rule, place: str) -> Any:
    """Convert one value to the type `kind`, and check it against the rule's choices and range."""
    if isinstance(value, list | dict) or value in ("", None):
        raise UsageError(f"{place} takes one value, not {value!r}.")
    text = str(value)
    if kind is Path:
        return Path(os.path.abspath(os.path.expanduser(text)))
    word = text.strip().lower()
    # A setting may take special words, such as "none", besides values of its type.
    if word in rule.words:
        return word
    if rule.choices:
        return _match_choice(text, rule, place)
    try:
        result = TRUTH[word] if kind is bool else kind(text)
    except (KeyError, ValueError):
        accepted = " or ".join((_TYPE_DESCRIPTIONS[kind], *rule.words))
        raise UsageError(f"{place} takes {accepted}, not {text!r}.") from None
    if kind in (int, float) and not (math.isfinite(result) and rule.low <= result <= rule.high):
        upper = f"to {rule.high:g}" if math.isfinite(rule.high) else "up"
        raise UsageError(f"{place} takes a finite number from {rule.low:g} {upper}, not {text}.")
    return result


def _match_choice(text: str, rule: Rule, place: str) -> str:
    """Return the choice that `text` names, in any case or by a synonym."""
    choice_of_word = {choice: choice for choice in rule.choices} | dict(rule.synonyms)
    for word, choice in choice_of_word.items():
        if word.casefold() == text.strip().casefold():
            return choice
    raise UsageError(f"{place} is one of {', '.join(rule.choices)}; not {text!r}.")


def to_dict(config: RunConfig, *, only_training: bool = False) -> dict[str, Any]:
    """Return the settings, or only those that change the weights, as values that JSON can hold."""
    names = [name for name, rule in get_rules(config).items() if rule.trains or not only_training]
    return {name: to_json_value(getattr(config, name)) for name in names}


def to_json_value(value: Any) -> Any:
    if isinstance(value, tuple):
        return [to_json_value(part) for part in value]
    return str(value) if isinstance(value, Path) else value


def resolve(config: Config, **offers: Mapping[str, Any]) -> Config:
    """Return `config` with each offered value whose origin is no weaker than the present one's.

    The keywords are those of ORIGINS, so the order of several calls does not decide which origin
    wins. Offered names that are no settings are passed over.
    """
    rules = get_rules(config)
    values: dict[str, Any] = {}
    origins = dict(config.origins)
    for origin, offered in offers.items():
        for name, value in offered.items():
            if name in rules and not _is_weaker(origin, origins.get(name, "default")):
                values[name] = convert(type(config), name, value, name)
                origins[name] = origin
    return dataclasses.replace(config, **values, origins=origins)


def _is_weaker(origin: str, other: str) -> bool:
    strongest_first = list(ORIGINS)
    return strongest_first.index(origin) > strongest_first.index(other)


def overrule(config: Config, **offers: Mapping[str, Any]) -> Config:
    """Return `config` with every offered value, even where the user has given another."""
    origins = dict(config.origins)
    for offered in offers.values():
        for name in offered:
            origins.pop(name, None)  # it then counts as a default, which any offer beats
    return resolve(dataclasses.replace(config, origins=origins), **offers)


def pick(values: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Return those entries of `values` that are among `names`."""
    return {name: values[name] for name in names if name in values}


def get_given_names(config: RunConfig) -> set[str]:
    """Return the names of the settings that the user chose.

    That is by flags, a recipe or environment variables, or by another choice that implies them.
    """
    return {name for name, origin in config.origins.items() if origin in _USER_ORIGINS}


def get_starting_weights(config: RunConfig) -> dict[str, Any]:
    """Return the weights that the config names, by their flags: {"--checkpoint": path}."""
    return {
        flag(name): getattr(config, name)
        for name, rule in get_rules(config).items()
        if rule.names_weights and getattr(config, name)
    }


def group_by_origin(config: RunConfig, values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the `values` under their origins in `config`, the strongest origin first."""
    groups: dict[str, dict[str, Any]] = {origin: {} for origin in ORIGINS}
    for name, value in values.items():
        groups[config.origins.get(name, "default")][name] = value
    return {origin: group for origin, group in groups.items() if group}


def format_flag(name: str, value: Any) -> str:
    """Return a setting as a user would type it."""
    parts = value if isinstance(value, list) else [value]
    text = ",".join(str(part).lower() if isinstance(part, bool) else str(part) for part in parts)
    separator = "=" if text.startswith("-") else " "  # or it would be taken for another flag
    return flag(name) + separator + shlex.quote(text)


def describe(config: RunConfig, unused: Collection[str] = ()) -> str:
    """List the training's settings that neither flags nor recipe gave, by their origins.

    A setting that has its default is left out if that is off or empty, or if the setting has no
    flag and only keeps an earlier release's behaviour for its runs. So are the `unused` ones, which
    have no effect beside the others.
    """
    rules = get_rules(config)
    listed = {}
    for name, value in to_dict(config, only_training=True).items():
        is_default = value == to_json_value(getattr(type(config), name))
        is_only_for_old_runs = rules[name].group == STORED
        if name in unused or (is_default and (not value or is_only_for_old_runs)):
            continue
        listed[name] = value
    lines = ["Settings that you did not give:"]
    for origin, values in group_by_origin(config, listed).items():
        if origin in ("flags", "recipe"):
            continue
        lines.append(f"  {ORIGINS[origin]}:")
        for name, value in values.items():
            text = format_flag(name, value)
            if len(lines[-1]) + len(text) >= _LINE_WIDTH:
                lines.append("   ")
            lines[-1] += f" {text}"
    return "\n".join(lines)
