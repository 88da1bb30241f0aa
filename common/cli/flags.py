"""Parsing flags, and listing them in --help."""

import argparse
import itertools
import typing
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from common.errors import UsageError
from common.settings import TRUTH, Rule, convert, flag, nearest, rules

_PLACEHOLDERS = {"Path": "DIR", "int": "N", "float": "NUMBER", "str": "NAME"}
STARTS = ("checkpoint", "pretrained", "from_checkpoint", "pre_trained")  # ways to name weights
_TITLES = {
    "input": "batches",
    "by_hand": "ranks started by hand",
    "fixed": "settings with one choice",
    "pairs": "data without a dataset.json",
    "step": "loss, optimiser and augmentation",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See --help.")


class _Once(argparse.Action):
    """For weights, where a second flag could be meant as an ensemble. Elsewhere the last counts."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        if (first := vars(namespace).setdefault(self.dest, values)) != values:
            raise UsageError(
                f"{option_string} is given twice, as {first} and {values}, and a command reads "
                "one network. Run it once for each."
            )


class _Ensemble(argparse.Action):
    """For an app with an `ensemble` setting, which takes the values after the first."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        if vars(namespace).setdefault(self.dest, values) != values:
            vars(namespace).setdefault("ensemble", []).append(values)


def _options(rule: Rule, kind: Any, default: Any) -> dict[str, Any]:
    """Return what argparse needs to read and to describe one setting."""
    values = default if isinstance(default, tuple) else [default]
    shown = ",".join(f"{value:g}" if isinstance(value, float) else str(value) for value in values)
    text = (
        rule.help
        if default in (None, ()) or default is False
        else f"{rule.help} (default: {shown})"
    )
    scalar, *others = typing.get_args(kind) or [kind]
    typed = "[BOOL]" if scalar is bool else _PLACEHOLDERS.get(scalar.__name__, "")
    options = {"metavar": rule.metavar or "|".join(rule.choices) or typed}
    options["help"] = text.replace("%", "%%")
    return options | ({"nargs": "+"} if Ellipsis in others else {})


def parse_flags(
    schema: type,
    argv: Sequence[str],
    usage: str,
    about: str,
    groups: Collection[str],
    main_flags: Sequence[str] = (),
) -> tuple[dict[str, Any], list[str]]:
    """Return the settings that flags give, and the other words.

    Flags outside `groups` are refused. The help lists `main_flags` first.
    """
    parser = _Parser(
        usage=usage,
        description=about,
        add_help=False,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("-h", "--help", action="help", help=argparse.SUPPRESS)
    all_rules, hints = rules(schema), typing.get_type_hints(schema)
    main = parser.add_argument_group("main flags")
    sections = {group: parser.add_argument_group(_TITLES.get(group, group)) for group in groups}
    known: list[str] = []
    switches: list[str] = []
    for name in dict.fromkeys((*main_flags, *all_rules)):
        rule = all_rules[name]
        spellings = [flag(alias) for alias in (name, *rule.aliases)]
        known += spellings
        switches += spellings if hints[name] in (bool, bool | None) else ()
        options = _options(rule, hints[name], getattr(schema, name))
        if rule.group not in groups:
            options["help"] = argparse.SUPPRESS
        if name in (*STARTS, "checkpoint_file_path"):
            options["action"] = _Ensemble if "ensemble" in groups else _Once
        elif name == "ensemble":
            options["action"] = "extend"
        section = main if name in main_flags else sections.get(rule.group, main)
        section.add_argument(*spellings, dest=name, **options)
    parsed, words = parser.parse_known_args(list(_normalised(argv, switches)))
    for word in words:
        if word.startswith("--"):
            raise UsageError(f"unknown flag {word}.{nearest(word, known)}")
    values = {}
    for name, value in vars(parsed).items():
        if all_rules[name].group not in groups:
            raise UsageError(f"{flag(name)} has no effect on this command. Leave it out.")
        is_words = isinstance(value, list) and Path not in typing.get_args(hints[name])
        text = ",".join(value) if is_words else value
        values[name] = convert(schema, name, text, flag(name))
    return values, words


def _normalised(argv: Sequence[str], switches: Collection[str]) -> Iterator[str]:
    """Spell flags with hyphens. A switch takes the next word only if that means true or false."""
    for word, following in itertools.zip_longest(argv, argv[1:], fillvalue=""):
        name, equals, value = word.partition("=")
        if word.startswith("--"):
            word = name.replace("_", "-") + equals + value
        yield f"{word}=true" if word in switches and following.lower() not in TRUTH else word
