"""An app's configuration is one dataclass; this fills it from a recipe and flags."""

import argparse
import dataclasses
import difflib
import itertools
import math
import os
import re
import types
import typing
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml

from common.errors import UsageError
from common.files import read_text

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "t": True, "y": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False, "f": False, "n": False}
Config = typing.TypeVar("Config", bound=Any)
_LAYOUT = re.compile(r"^[^\S\n]*([\w-]+:[^\S\n]*)?", re.MULTILINE)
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


def setting(default: Any, help: str, group: str, **rule: Any) -> Any:
    """A field of an app's configuration."""
    return dataclasses.field(default=default, metadata={"rule": Rule(help, group, **rule)})


def rules(schema: Any) -> dict[str, Rule]:
    return {f.name: f.metadata["rule"] for f in dataclasses.fields(schema) if f.metadata}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def nearest(word: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {m}?" for m in difflib.get_close_matches(word, known, 1, 0.4))


def convert(schema: type, name: str, value: Any, origin: str) -> Any:
    """Give a setting, written as text or as JSON, its declared type and check its range."""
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
    if rule.choices:
        for choice in rule.choices:
            if choice.casefold() == text.strip().casefold():
                return choice
        raise UsageError(f"{origin} is one of {', '.join(rule.choices)}; not {text!r}.")
    try:
        result = _TRUTH[text.strip().lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        raise UsageError(f"{origin} takes {_KINDS[kind]}, not {text!r}.") from None
    if kind in (int, float) and not (math.isfinite(result) and rule.low <= result <= rule.high):
        upper = f"to {rule.high:g}" if math.isfinite(rule.high) else "up"
        raise UsageError(f"{origin} takes a finite number from {rule.low:g} {upper}, not {text}.")
    return result


def plain(config: Any, only_training: bool = False) -> dict[str, Any]:
    """The settings as YAML and JSON hold them."""
    names = [name for name, rule in rules(config).items() if rule.trains or not only_training]
    return {name: plain_value(getattr(config, name)) for name in names}


def plain_value(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(value)
    return str(value) if isinstance(value, Path) else value


def inherit(config: Config, stored: Mapping[str, Any], names: Iterable[str]) -> Config:
    """Take stored values for those of `names` that neither recipe nor flags gave."""
    open_names = [name for name in names if name in stored and name not in config.given]
    values = {name: convert(type(config), name, stored[name], name) for name in open_names}
    return dataclasses.replace(config, **values, given=config.given | set(values))


def find_recipe(name: str, folder: Path) -> Path:
    known = {path.stem: path for path in sorted(folder.glob("*.yaml"))}
    path = known.get(name) or Path(name).expanduser()
    if not path.is_file():
        raise UsageError(f"--recipe {name} is neither a file nor one of: {', '.join(known)}.")
    return path


class _RecipeLoader(yaml.BaseLoader):
    """Leaves every value as text, for `convert`: YAML would read 1e-4 as a word and 010 as 8."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for key in keys:
            if keys.count(key) > 1:
                raise yaml.YAMLError(f"{key} is set twice")
        return super().construct_mapping(node, deep)


def read_recipe(schema: type, path: Path) -> dict[str, Any]:
    return typed(schema, read_yaml(path), path)


def read_yaml(path: Path, first_of_several: bool = False) -> dict[str, Any]:
    try:
        # Text that was copied from a web page has no-break spaces in its indents and after keys.
        text = _LAYOUT.sub(lambda start: start[0].replace("\xa0", " "), read_text(path))
        text = text.expandtabs(2)
        if first_of_several:
            written = next(yaml.load_all(text, _RecipeLoader), None) or {}
        else:
            written = yaml.load(text, _RecipeLoader) or {}
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(written, dict):
        raise UsageError(f"{path} must hold lines such as 'epochs: 10'.")
    return written


def typed(schema: type, written: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """A file's settings by field name; the `expected` block is passed on as it is."""
    fields = {a: name for name, rule in rules(schema).items() for a in (name, *rule.aliases)}
    fields["expected"] = "expected"
    values: dict[str, Any] = {}
    for key, value in written.items():
        spelled = key.lower().replace("-", "_")
        if spelled not in fields:
            raise UsageError(f"{path}: unknown key {key!r}.{nearest(spelled, fields)}")
        name = fields[spelled]
        if name in values:
            raise UsageError(f"{path}: {name} is set twice, once as {key!r}. Keep one.")
        is_setting = name != "expected"
        values[name] = convert(schema, name, value, f"{path}: {key}") if is_setting else value
    return values


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See --help.")


def parse_flags(
    schema: type, argv: Sequence[str], usage: str, about: str, groups: Collection[str]
) -> tuple[dict[str, Any], list[str]]:
    """The settings that flags give, and the other words. Flags outside `groups` are refused."""
    parser = _Parser(
        usage=usage,
        description=about,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    all_rules, hints = rules(schema), typing.get_type_hints(schema)
    sections = {group: parser.add_argument_group(group) for group in groups}
    known: list[str] = []
    switches: list[str] = []
    for name, rule in all_rules.items():
        spellings = [flag(alias) for alias in (name, *rule.aliases)]
        known += spellings
        default = getattr(schema, name)
        text = rule.help + ("" if default in (None, ()) else f" (default: {default})")
        options: dict[str, Any] = {"metavar": "|".join(rule.choices) or "X"}
        if hints[name] in (bool, bool | None):
            options = {"metavar": "[BOOL]"}
            switches += spellings
        elif Ellipsis in typing.get_args(hints[name]):
            options["nargs"] = "+"
        shown = text.replace("%", "%%") if rule.group in groups else argparse.SUPPRESS
        sections.get(rule.group, parser).add_argument(*spellings, dest=name, help=shown, **options)
    parsed, words = parser.parse_known_args(list(_normalised(argv, switches)))
    for word in words:
        if word.startswith("--"):
            raise UsageError(f"unknown flag {word}.{nearest(word, known)}")
    values = {}
    for name, value in vars(parsed).items():
        if all_rules[name].group not in groups:
            raise UsageError(f"{flag(name)} has no effect on this command. Leave it out.")
        text = ",".join(value) if isinstance(value, list) else value
        values[name] = convert(schema, name, text, flag(name))
    return values, words


def _normalised(argv: Sequence[str], switches: Collection[str]) -> Iterator[str]:
    """Spell flags with hyphens. A switch takes the next word only if that means true or false."""
    for word, following in itertools.zip_longest(argv, argv[1:], fillvalue=""):
        name, equals, value = word.partition("=")
        if word.startswith("--"):
            word = name.replace("_", "-") + equals + value
        yield f"{word}=true" if word in switches and following.lower() not in _TRUTH else word
