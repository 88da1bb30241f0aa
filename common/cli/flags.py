"""Parsing flags, and listing them in --help."""

import argparse
import itertools
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from common.errors import UsageError
from common.settings import TRUTH, Rule, convert, flag, get_rules, suggest_nearest

# A program that starts an app puts this between two sets of flags. The later set wins, in whichever
# spelling it has a setting.
OVERRIDDEN_BY = "--overridden-by"
_PLACEHOLDERS = {"Path": "DIR", "int": "N", "float": "NUMBER", "str": "NAME"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See --help.")


class _Collect(argparse.Action):
    """Keeps every value of a setting, with the spelling that it came under."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        vars(namespace).setdefault(self.dest, []).append((option_string, values))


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
    titles: Mapping[str, str] | None = None,
) -> tuple[dict[str, Any], list[str]]:
    """Return the settings that flags give, and the other words.

    Flags outside `groups` are refused. The help lists `main_flags` first, and then each group
    under its name or its entry in `titles`.
    """
    if OVERRIDDEN_BY in argv:
        at, rest = argv.index(OVERRIDDEN_BY), (usage, about, groups, main_flags, titles)
        first, words = parse_flags(schema, argv[:at], *rest)
        later, more = parse_flags(schema, argv[at + 1 :], *rest)
        return first | later, words + more
    parser = _Parser(
        usage=usage,
        description=about,
        add_help=False,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("-h", "--help", action="help", help=argparse.SUPPRESS)
    all_rules, hints = get_rules(schema), typing.get_type_hints(schema)
    main = parser.add_argument_group("main flags")
    titles = {"input": "batches", **(titles or {})}
    sections = {group: parser.add_argument_group(titles.get(group, group)) for group in groups}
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
        section = main if name in main_flags else sections.get(rule.group, main)
        section.add_argument(*spellings, dest=name, action=_Collect, **options)
    parsed, words = parser.parse_known_args(list(_normalised(argv, switches)))
    for word in words:
        if word.startswith("--"):
            raise UsageError(f"unknown flag {word}.{suggest_nearest(word, known)}")
    said = dict(vars(parsed))
    for name in vars(parsed):
        rule = all_rules[name]
        if rule.group not in groups:
            raise UsageError(f"{said[name][0][0]} has no effect on this command. Leave it out.")
        if rule.overflows_to and all_rules[rule.overflows_to].group in groups and said[name][1:]:
            said[name], others = said[name][:1], said[name][1:]
            said[rule.overflows_to] = [(s, [value]) for s, value in others] + said.get(
                rule.overflows_to, []
            )
    return {name: _value(schema, name, pairs) for name, pairs in said.items()}, words


def _value(schema: type, name: str, said: Sequence[tuple[str, Any]]) -> Any:
    """Return a setting's value from its flags. Of two under one spelling, the last counts."""
    if typing.get_type_hints(schema)[name] == tuple[Path, ...]:
        return convert(schema, name, [path for _, paths in said for path in paths], flag(name))
    once, typed = get_rules(schema)[name].once, {}
    for spelling, words in said if once else dict(said).items():
        text = ",".join(words) if isinstance(words, list) else words
        typed[convert(schema, name, text, spelling)] = f"{spelling} {text}"
    first, *others = typed.values()
    if others and once:
        raise UsageError(
            f"{flag(name)} is given twice, as {first} and {others[0]}, and a command reads one "
            "network. Run it once for each."
        )
    if others:
        raise UsageError(f"{first} and {others[0]} are one setting, and disagree. Keep one.")
    return next(iter(typed))


def _normalised(argv: Sequence[str], switches: Collection[str]) -> Iterator[str]:
    """Spell flags with hyphens. A switch takes the next word only if that means true or false."""
    for word, following in itertools.zip_longest(argv, argv[1:], fillvalue=""):
        name, equals, value = word.partition("=")
        if word.startswith("--"):
            word = name.replace("_", "-") + equals + value
        yield f"{word}=true" if word in switches and following.lower() not in TRUTH else word
