"""Finding the structures that a task spells in several ways, and having the user settle them.

Names are *unsettled* if they look like one structure, never occur in one case, and neither --labels
nor --names-file says what each stands for. Left alone, each spelling would be a label of its own,
or some cases would lose a label.
"""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from common import files
from common.errors import UsageError
from common.manifests import Manifest
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import discovery, names_file
from tensorflow_vnet.dataloading.task import Case
from tensorflow_vnet.imaging import lookalikes
from tensorflow_vnet.imaging.labels import Labels
from tensorflow_vnet.imaging.synonyms import IGNORE, StoredSynonyms, Synonyms, fold_name

Spellings = dict[str, list[str]]  # for each label's name, other names
Occurrences = Mapping[str, set[int]]  # for each name, the numbers of the cases that have it

DEFAULT_FILE = Path("names.yaml")
ASK_DOCTOR = (
    "Run doctor with the same data. It writes a file of names for you to check, and to give to the "
    "training as --names-file."
)
ASK_FOR_FILE = (
    "If that is right, write these lines into a file, with a line for each other label, and give "
    'it as --names-file. List a name that is another structure in a line "background: [NAME]".'
)
_HEADER = """\
# Each line is a label, with the other names, patterns ("PTV_*") or mask values that stand for it.
# Check the names that are joined. To part one from its label, move it to a line of its own.
# To leave a label out, delete its line. To leave out one name, move it to "background: [NAME]".
"""


def list_occurrences(names_by_case: Iterable[Iterable[str]]) -> Occurrences:
    """Return the cases of each name, the commonest name first.

    Names that differ only in letter case and separators are counted under their commonest form.
    """
    cases: dict[str, set[int]] = defaultdict(set)
    forms: dict[str, Counter[str]] = defaultdict(Counter)
    for number, names in enumerate(names_by_case):
        for name in names:
            cases[fold_name(name)].add(number)
            forms[fold_name(name)][name] += 1
    order = sorted(cases, key=lambda folded: (-len(cases[folded]), len(folded), folded))
    return {forms[folded].most_common(1)[0][0]: cases[folded] for folded in order}


def read_occurrences(cases: Sequence[Case]) -> Occurrences:
    return list_occurrences(map(discovery.read_structures, cases))


def _are_apart(names: Iterable[str], occurrences: Occurrences) -> bool:
    """Return whether no case has two of the names."""
    case_sets = [occurrences[name] for name in names]
    return sum(map(len, case_sets)) == len(set().union(*case_sets))


def _collect(names: Iterable[str], fits: Callable[[str, list[str]], bool]) -> list[list[str]]:
    """Put each name into the first group that it `fits`, or else into a new one."""
    groups: list[list[str]] = []
    for name in names:
        if group := next((group for group in groups if fits(name, group)), None):
            group.append(name)
        else:
            groups.append([name])
    return groups


def group_names(occurrences: Occurrences) -> Spellings:
    """Return a label for each structure, named after its commonest spelling, with the others.

    Targets with different doses are one label, unless some case has two of them.
    """

    def is_same_but_for_dose(name: str, family: list[str]) -> bool:
        return lookalikes.look_alike_but_for_dose(name, family[0])

    def is_spelling(name: str, group: list[str]) -> bool:
        return lookalikes.look_alike(name, group[0]) and _are_apart([name, *group], occurrences)

    spellings = {}
    for family in _collect(occurrences, is_same_but_for_dose):
        groups = _collect(family, is_spelling)
        if len(groups) > 1 and _are_apart(family, occurrences):
            label = lookalikes.remove_dose(family[0])
            spellings[label] = [name for name in family if fold_name(name) != fold_name(label)]
        else:
            spellings |= {label: others for label, *others in groups}
    return dict(sorted(spellings.items()))


def _find_strays(labels: Labels, occurrences: Occurrences) -> Spellings:
    """Return, for each label, the structures without a label that look like spellings of it."""
    unknown = [name for name in occurrences if not labels.knows(name)]
    if not unknown:
        return {}
    names_by_label = defaultdict(list)  # by the label's folded name
    for name in occurrences:
        names_by_label[labels.synonyms.fold(name)].append(name)
    # What the data alone would join with each name, such as a target's other doses.
    relatives: dict[str, tuple[str, ...]] = {}
    for label, others in group_names(occurrences).items():
        relatives |= dict.fromkeys([label, *others], (label, *others))

    strays: Spellings = {}
    for name in unknown:
        likely = {*map(fold_name, labels.find_lookalikes(name))}
        likely.update(map(labels.synonyms.fold, relatives.get(name, ())))
        for label in labels.names[1:]:
            if fold_name(label) not in likely:
                continue
            drawn = names_by_label[fold_name(label)]
            if all(occurrences[name].isdisjoint(occurrences[other]) for other in drawn):
                strays.setdefault(label, []).append(name)
                break
    return strays


def find_unsettled(labels: Labels, occurrences: Occurrences) -> Spellings:
    """Return the unsettled names by their likely labels. `labels` is empty if none were given."""
    if labels:
        return _find_strays(labels, occurrences)
    return {label: others for label, others in group_names(occurrences).items() if others}


def check_sides(labels: Labels, occurrences: Occurrences) -> None:
    """Refuse a pattern that gives a label of one side a structure of the other side."""
    listed = {fold_name(entry) for entry, _ in labels.synonyms.entries}
    for name in occurrences:
        label = labels.synonyms.find_label(name)
        if label is None or fold_name(name) in listed:
            continue
        if {lookalikes.find_side(name), lookalikes.find_side(label)} == {"left", "right"}:
            raise UsageError(
                f"a pattern in --names-file gives {name} to {label}, which is on the other side. "
                f"Narrow the pattern, or list {name} by name under the label that it belongs to."
            )


def describe_unsettled(unsettled: Spellings) -> str:
    lines = names_file.format_lines(unsettled).splitlines()
    listed = "".join(f"\n    {line}" for line in lines)
    return f"these names look like one structure each, and no case has two of them:{listed}\n"


def require_settled(config: Config, labels: Labels, cases: Sequence[Case], remedy: str) -> None:
    """Refuse cases with unsettled names. `labels` is empty if none were given."""
    if config.structure_rules == "basic":
        return
    occurrences = read_occurrences(cases)
    check_sides(labels, occurrences)
    if unsettled := find_unsettled(labels, occurrences):
        raise UsageError(describe_unsettled(unsettled) + remedy)


def require_unchanged(synonyms: Synonyms, manifest: Manifest, run: Path) -> None:
    """Refuse to resume a run with other synonyms than those in its checkpoint's `manifest`."""
    stored = Synonyms(manifest.read_part(StoredSynonyms).synonyms)
    changes = synonyms.describe_changes(stored)
    if not changes:
        return
    if not stored:
        cause = "without --names-file"
    elif not synonyms:
        cause = "with --names-file"
    else:
        cause = f"whose --names-file has changed ({'; '.join(changes)})"
    raise UsageError(
        f"{run} holds a run {cause}. Restore that to resume it, or choose another --out (with "
        f"--checkpoint {run} to start from its weights)."
    )


def propose(labels: Labels, occurrences: Occurrences) -> Spellings:
    """Return the lines of a file of names that settles the names, and keeps the given `labels`."""
    if not labels:
        return group_names(occurrences)
    lines: Spellings = {label: [] for label in labels.names[1:]}
    for entry, label in labels.synonyms.entries:
        if entry != label:
            lines.setdefault(label, []).append(entry)
    value_by_label = dict(zip(labels.names[1:], labels.values[1:], strict=True))
    if labels.ignore is not None:
        lines.setdefault(IGNORE, [])
        value_by_label[IGNORE] = labels.ignore
    # Without values, a file's labels count from 1. Masks without names show theirs anyway.
    is_counted = list(value_by_label.values()) == list(range(1, len(value_by_label) + 1))
    needs_values = not (is_counted and occurrences)
    if needs_values and not labels.synonyms.label_by_value:
        for label, value in value_by_label.items():
            lines[label].append(str(value))
    for label, names in _find_strays(labels, occurrences).items():
        lines[label] += names
    return lines


def write_proposal(lines: Spellings, wanted: Path) -> Path:
    """Write a file of names, and return its path: `wanted`, or else NAME-2 and so on beside it.

    No file is replaced, not even an unedited one, since a run may need it to resume.
    """
    content = (_HEADER + names_file.format_lines(lines)).encode()
    numbered = (wanted.with_stem(f"{wanted.stem}-{number}") for number in itertools.count(2))
    path = next(
        path
        for path in itertools.chain([wanted], numbered)
        if not os.path.lexists(path) or (path.is_file() and path.read_bytes() == content)
    )
    if not path.exists():
        files.require_writable(path, "--names-file")
        files.write_bytes(path, content)
    return path
