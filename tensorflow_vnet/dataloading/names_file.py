"""The file of --names-file, which lists the names, patterns and values that stand for each label.

An *entry* is one such name, pattern or value. A label's own name always stands for it too.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from common.cli import recipes
from common.errors import UsageError
from tensorflow_vnet.config import INDEX, Config
from tensorflow_vnet.dataloading.task import parse_labels
from tensorflow_vnet.imaging.labels import MAX_VALUE, Labels
from tensorflow_vnet.imaging.synonyms import BACKGROUND, IGNORE, WILDCARD, Synonyms, fold_name

_FORM = 'lines such as Parotid_L: [Lt Parotid, "L_Par*"] or tumour: [2, 3]'
_MAX_WILDCARDS = 4  # in a pattern; each multiplies the time that matching may take
_MAX_ENTRY_LENGTH = 200


def _parse_entries(label: str, written: Any, path: Path) -> list[str]:
    """Return the entries of one label, which are a list or a text with commas."""
    if isinstance(written, str):
        written = written.split(",")
    if not isinstance(written, list) or not all(isinstance(entry, str) for entry in written):
        raise UsageError(f"{path}: {label} needs a list of names. The file holds {_FORM}.")
    entries = [entry.strip() for entry in written if entry.strip()]
    for entry in (label, *entries):
        if entry.count(WILDCARD) > _MAX_WILDCARDS or len(entry) > _MAX_ENTRY_LENGTH:
            raise UsageError(
                f"{path}: an entry of {label[:_MAX_ENTRY_LENGTH]} is over the limit of "
                f"{_MAX_ENTRY_LENGTH} characters and {_MAX_WILDCARDS} wildcards."
            )
    for entry in filter(str.isdecimal, entries):
        if label != BACKGROUND and not 0 < int(entry) <= MAX_VALUE:
            raise UsageError(f"{path}: {label} lists {entry}. Values are from 1 to {MAX_VALUE}.")
    return [str(int(entry)) if entry.isdecimal() else entry for entry in entries]


def _read_entries(path: Path) -> dict[str, list[str]]:
    """Return the entries of each label, in the file's order."""
    try:
        written = recipes.read_yaml(path, example="Parotid_L: [Lt Parotid]")
    except UsageError as error:
        if isinstance(error.__cause__, yaml.YAMLError):
            advice = "Put quotes around a name that starts with * or holds a colon or a bracket."
            raise UsageError(f"{error}. {advice}") from error
        raise
    entries_by_label: dict[str, list[str]] = {}
    for key, value in written.items():
        label = fold_name(key) if fold_name(key) in (BACKGROUND, IGNORE) else key.strip()
        if fold_name(label) in map(fold_name, entries_by_label):
            raise UsageError(f"{path} has two lines for {label}. Join them.")
        entries_by_label[label] = _parse_entries(label, value, path)
    return entries_by_label


def _build_synonyms(entries_by_label: Mapping[str, Sequence[str]], path: Path) -> Synonyms:
    """Return the synonyms of these entries, and refuse one that stands for two labels."""
    label_by_key: dict[str, str] = {}
    pairs = set()
    for label, entries in entries_by_label.items():
        # A label that is called 3 need not have the value 3.
        own_name = [] if label.isdecimal() and entries else [label]
        for entry in (*own_name, *entries):
            first_label = label_by_key.setdefault(fold_name(entry), label)
            if first_label != label:
                raise UsageError(
                    f"{path}: {entry} stands for both {first_label} and {label}. Keep one."
                )
            pairs.add((entry, label))
    return Synonyms(tuple(sorted(pairs)))


def _number_labels(names: Iterable[str], synonyms: Synonyms, origin: object) -> Labels:
    """Return the labels of these names. Each has the lowest value that it merges, or else the next.

    So a predicted mask means the same as the masks that trained the network.
    """
    lowest_values: dict[str, int] = {}
    for value, label in sorted(synonyms.label_by_value.items()):
        lowest_values.setdefault(label, value)
    last_value = max(synonyms.label_by_value, default=0)
    pairs = []
    for name in names:
        if name in lowest_values:
            pairs.append((lowest_values[name], name))
        else:
            last_value += 1
            pairs.append((last_value, name))
    return replace(Labels.from_pairs(pairs, origin), synonyms=synonyms)


def read(path: Path) -> Labels:
    """Return the labels of a file of names, with their synonyms."""
    entries_by_label = _read_entries(path)
    names = [label for label in entries_by_label if label != BACKGROUND]
    return _number_labels(names, _build_synonyms(entries_by_label, path), path)


def format_lines(entries_by_label: Mapping[str, Sequence[str]]) -> str:
    """Return the text that `read` takes for these labels, with a line for each."""
    lists = {label: list(entries) for label, entries in entries_by_label.items()}
    return yaml.safe_dump(lists, default_flow_style=None, sort_keys=False, allow_unicode=True)


def adapt_to_network(named: Labels, trained: Labels) -> Labels:
    """Return a trained network's labels, with the synonyms that a file of names has for them.

    The file may call a label otherwise, if it lists the network's name. Its other labels become
    background.
    """
    if trained.members and named.synonyms.merges_values:
        raise UsageError("--names-file cannot merge values for a network of nnU-Net's regions.")
    network_names = {BACKGROUND: BACKGROUND, IGNORE: IGNORE}  # by the file's names for the labels
    for name in trained.names[1:]:
        # Only a name identifies a label here. A pattern or a lone wildcard may match by chance.
        for entry, label in named.synonyms.entries:
            is_match = fold_name(entry) == fold_name(name)
            if is_match and network_names.setdefault(label, name) != name:
                raise UsageError(
                    f"--names-file lists {name} under {label}, and the network has it as a label "
                    f"of its own, among {', '.join(trained.names[1:])}."
                )
    if set(trained.names[1:]).isdisjoint(network_names.values()):
        raise UsageError(
            f"--names-file has none of the network's labels: {', '.join(trained.names[1:])}. "
            "Give its lines these names."
        )
    pairs = {(name, name) for name in trained.names[1:] if not name.isdecimal()}
    for entry, label in named.synonyms.entries:
        if label in network_names:
            pairs.add((entry, network_names[label]))
        # A name that may be one of the network's labels is left open, for the user to settle.
        elif WILDCARD not in entry and not trained.find_lookalikes(entry):
            pairs.add((entry, BACKGROUND))
    return replace(trained, synonyms=Synonyms(tuple(sorted(pairs))))


def choose_labels(config: Config, trained: Labels) -> Labels:
    """Return the labels of --names-file, --labels or a `trained` network, which may all be none."""
    if config.names_file:
        named = read(config.names_file)
        return adapt_to_network(named, trained) if trained else named
    if config.labels:
        return replace(parse_labels(config.labels), synonyms=trained.synonyms)
    return trained


def merge_listed(named: Labels, listed: Labels, *, keep_values: bool) -> Labels:
    """Return the `named` labels, with a label for each value that a dataset.json has `listed`.

    A listed label is matched by its name or else by its value, and is otherwise background. With
    `keep_values`, as for a trained network, the labels are not numbered anew.
    """
    if listed.members:
        raise UsageError(f"--names-file cannot merge the regions that the {INDEX} lists.")
    synonyms = named.synonyms
    # A lone wildcard takes a label only if its value is not listed either.
    by_name = Synonyms(tuple(pair for pair in synonyms.entries if pair[0] != WILDCARD))
    listed_values = []
    for value, name in zip(listed.values[1:], listed.names[1:], strict=True):
        label = by_name.find_label(name) or synonyms.label_by_value.get(value)
        if fold_name(name) == IGNORE:
            label = label or IGNORE
        listed_values.append((value, label or synonyms.label_for_the_rest or BACKGROUND))
    synonyms = replace(synonyms, listed_values=tuple(listed_values))
    unmatched = set(named.names[1:]) - {IGNORE, *synonyms.label_by_value.values()}
    if unmatched:
        raise UsageError(
            f"nothing in the {INDEX} stands for {', '.join(sorted(unmatched))}. Its labels are "
            f"{listed}. List the right ones in --names-file."
        )
    if keep_values:
        return replace(named, synonyms=synonyms)
    names = list(named.names[1:])
    if IGNORE in synonyms.label_by_value.values() and IGNORE not in names:
        names.append(IGNORE)
    return _number_labels(names, synonyms, "--names-file")
