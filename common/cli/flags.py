"""Parsing flags, and listing them in --help."""

import argparse
import itertools
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from common.errors import UsageError
from common.settings import TRUTH, Rule, convert, flag, get_rules, suggest_nearest

# A program that starts an app puts this between two sets of flags. The later set wins, in whichever
# spelling it has a setting.
OVERRIDDEN_BY = "--overridden-by"
_PLACEHOLDERS = {"Path": "DIR", "int": "N", "float": "NUMBER", "str": "NAME", "bool": "[BOOL]"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See --help.")


class _Occurrence(NamedTuple):
    """One use of a flag on the command line."""

    spelling: str  # the setting's name or one of its aliases, as a flag
    words: Any  # one text, or a list of them


class _Collect(argparse.Action):
    """Keeps every occurrence of a setting, where argparse would keep only the last."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        vars(namespace).setdefault(self.dest, []).append(_Occurrence(option_string, values))


def _format_help(rule: Rule, default: Any) -> str:
    """Return a setting's help, with its default unless that is empty or off."""
    text = rule.help
    if default not in (None, ()) and default is not False:
        values = default if isinstance(default, tuple) else [default]
        parts = [f"{value:g}" if isinstance(value, float) else str(value) for value in values]
        text += f" (default: {','.join(parts)})"
    return text.replace("%", "%%")  # argparse uses the text as a format


def _choose_placeholder(rule: Rule, declared_type: Any) -> str:
    """Return what stands for a flag's value in --help, such as N or DIR."""
    if rule.metavar:
        return rule.metavar
    if rule.choices:
        return "|".join(rule.choices)
    type_arguments = typing.get_args(declared_type)  # of X | None, or of a tuple
    scalar = type_arguments[0] if type_arguments else declared_type
    return _PLACEHOLDERS.get(scalar.__name__, "")


def _list_flags(name: str, rule: Rule) -> list[str]:
    return [flag(spelling) for spelling in (name, *rule.aliases)]


def _build_parser(
    schema: type,
    usage: str,
    about: str,
    groups: Collection[str],
    main_flags: Sequence[str],
    titles: Mapping[str, str],
) -> _Parser:
    """Return a parser of all settings of `schema`, which is an app's config class.

    Its help hides the settings outside `groups`. The other parameters are those of `parse_flags`.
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
    main_section = parser.add_argument_group("main flags")
    # In --help, the group "input" is headed "batches", unless the app has another title for it.
    titles = {"input": "batches", **titles}
    sections = {group: parser.add_argument_group(titles.get(group, group)) for group in groups}
    rules = get_rules(schema)
    declared_types = typing.get_type_hints(schema)
    other_flags = [name for name in rules if name not in main_flags]
    for name in (*main_flags, *other_flags):
        rule = rules[name]
        is_shown = rule.group in groups
        # A setting of the type tuple[X, ...] takes several words.
        takes_any_number = Ellipsis in typing.get_args(declared_types[name])
        # A hidden flag is parsed too, so that it can be refused by name. Any section will do for
        # it.
        section = sections[rule.group] if is_shown and name not in main_flags else main_section
        section.add_argument(
            *_list_flags(name, rule),
            dest=name,
            action=_Collect,
            nargs="+" if takes_any_number else None,
            metavar=_choose_placeholder(rule, declared_types[name]),
            help=_format_help(rule, getattr(schema, name)) if is_shown else argparse.SUPPRESS,
        )
    return parser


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

    `schema` is an app's config class. Each of its settings belongs to a group, and flags outside
    `groups` are refused. The help opens with `usage` and `about`, lists `main_flags` first, and
    then each group under its name or its entry in `titles`.
    """
    parser = _build_parser(schema, usage, about, groups, main_flags, titles or {})
    values: dict[str, Any] = {}
    words: list[str] = []
    for is_separator, part in itertools.groupby(argv, lambda word: word == OVERRIDDEN_BY):
        # Each stretch between two separators is parsed alone, and a later one overrides.
        if not is_separator:
            part_values, part_words = _parse(parser, schema, list(part), groups)
            values |= part_values
            words += part_words
    return values, words


def _parse(
    parser: _Parser, schema: type, argv: Sequence[str], groups: Collection[str]
) -> tuple[dict[str, Any], list[str]]:
    """Return the settings and the other words of one set of flags."""
    rules = get_rules(schema)
    declared_types = typing.get_type_hints(schema)
    known_flags: list[str] = []
    switches: list[str] = []
    for name, rule in rules.items():
        known_flags += _list_flags(name, rule)
        if declared_types[name] in (bool, bool | None):
            switches += _list_flags(name, rule)

    parsed, words = parser.parse_known_args(list(_normalise(argv, switches)))
    for word in words:
        if word.startswith("--"):
            raise UsageError(f"unknown flag {word}.{suggest_nearest(word, known_flags)}")

    occurrences: dict[str, list[_Occurrence]] = dict(vars(parsed))
    for name in vars(parsed):
        first, *later = occurrences[name]
        if rules[name].group not in groups:
            raise UsageError(f"{first.spelling} has no effect on this command. Leave it out.")
        overflow = rules[name].overflows_to
        if later and overflow and rules[overflow].group in groups:
            # Each value after the first goes to that other setting, which takes a list.
            moved = [_Occurrence(spelling, [text]) for spelling, text in later]
            occurrences[name] = [first]
            occurrences[overflow] = moved + occurrences.get(overflow, [])
    return {name: _combine(schema, name, given) for name, given in occurrences.items()}, words


def _combine(schema: type, name: str, occurrences: Sequence[_Occurrence]) -> Any:
    """Return a setting's value from all its occurrences on the command line.

    Lists of paths are joined, and so are texts if the setting's rule has `adds_up`. Otherwise a
    repeated flag overrides itself, but two aliases of the setting must agree. If the rule has
    `once`, even a repeated flag must agree with itself.
    """
    if typing.get_type_hints(schema)[name] == tuple[Path, ...]:
        paths = [path for occurrence in occurrences for path in occurrence.words]
        return convert(schema, name, paths, flag(name))
    if get_rules(schema)[name].adds_up:
        texts = [occurrence.words for occurrence in occurrences]
        return convert(schema, name, ",".join(texts), flag(name))
    is_single_use = get_rules(schema)[name].once
    last_by_spelling = dict(occurrences)
    as_typed_by_value = {}
    counted = occurrences if is_single_use else last_by_spelling.items()
    for spelling, words in counted:
        text = ",".join(words) if isinstance(words, list) else words
        as_typed_by_value[convert(schema, name, text, spelling)] = f"{spelling} {text}"
    first, *others = as_typed_by_value.values()
    if others and is_single_use:
        raise UsageError(
            f"{flag(name)} is given twice, as {first} and {others[0]}, and a command reads one "
            "network. Run it once for each."
        )
    if others:
        raise UsageError(f"{first} and {others[0]} are one setting, and disagree. Keep one.")
    # Only one distinct value is left.
    return next(iter(as_typed_by_value))


def _normalise(argv: Sequence[str], switches: Collection[str]) -> Iterator[str]:
    """Yield the words with hyphens for underscores in flags, and `=true` after a bare switch.

    A switch is a boolean flag. It takes the next word only if that word means true or false.
    """
    for word, following in itertools.zip_longest(argv, argv[1:], fillvalue=""):
        name, equals, value = word.partition("=")
        if word.startswith("--"):
            word = name.replace("_", "-") + equals + value
        is_bare_switch = word in switches and following.lower() not in TRUTH
        yield f"{word}=true" if is_bare_switch else word
