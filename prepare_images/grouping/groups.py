"""Putting ids, names, copies and resemblance together into the groups of the index.

A *group* is a set of related images, such as one patient's, which a split keeps together. A *key*
is the id or the guessed name of an image's group. `originals` has, for each image, the position of
the first of its copies, which is its own if it repeats no other. A `Finding` is a note for the
user, with the flag that changes what it tells of.
"""

import posixpath
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.errors import UsageError
from common.images import stratify
from common.images.index import request
from common.images.index.record import GUESSED
from common.images.reading.survey import Facts
from prepare_images.entries import Entry, Finding, Listing
from prepare_images.grouping import copies, ids, name_patterns, resemblance
from prepare_images.options import NO_COLUMN, Options
from prepare_images.reading import Readable
from prepare_images.tables.split_columns import collect_columns

GroupNumbers = NDArray[np.intp]  # for each image, the first image of its group

# Scores of `resemblance`. Unrelated images reach the first about once in a thousand pairs.
_SIMILAR = 0.6
_NEARLY_EQUAL = 0.9
_SHARE_OF_THE_WAY = 0.4  # from a typical pair's score to 1, that a similar pair must have gone
_FIXED_CAMERA = 0.8  # as a typical pair's score
_LARGEST_SIMILAR_GROUP = 16  # images in a group, so that chance links cannot chain a class together
_FEWEST_GROUPS_IN_A_CLASS = 2
_MOSTLY_NAMED = 0.5  # a share of the images; above it, the names say what belongs together


class NamedGroups(NamedTuple):
    """The groups that ids or names give."""

    keys: Sequence[str]  # for each image; "" where it has no group
    are_ids: bool  # whether the keys are known, and not guessed
    finding: Finding | None


class Grouping(NamedTuple):
    named: NamedGroups
    originals: GroupNumbers  # for each image, the first of its copies
    groups: GroupNumbers


def may_guess(options: Options) -> bool:
    """Whether the options allow groups to be guessed."""
    # --group-by none turns groups off, and --score-seen allows related images in the score.
    return options.group_by != NO_COLUMN and not options.score_seen


def _describe_groups(groups: ids.Groups) -> Finding | None:
    """Return a note on the groups for the user, or None if they join no images."""
    if not ids.joins_any_images(groups):
        return None
    sizes = Counter(filter(None, groups.keys))
    key, size = sizes.most_common(1)[0]
    text = f"Groups: {len(sizes)}, by {groups.source}, such as {key} with {size} images"
    return Finding(text, "--group-by")


def _get_first_labels(entries: Sequence[Entry]) -> list[str]:
    return [entry.labels[0] if entry.labels else "" for entry in entries]


def _find_ids(names: ids.Names, options: Options, inherited_rule: str) -> ids.Groups | None:
    """Return the images' group ids, such as patients', or None if the data has none.

    They come from --group-by; else from `inherited_rule`, the --group-by of the starting weights'
    run, if it matches any image; else from a column with a usual title.
    """
    if options.group_by:
        return ids.follow_rule(options.group_by, names, must_cover_all=True)
    if inherited_rule and inherited_rule.lower() != NO_COLUMN:
        with suppress(UsageError):
            inherited = ids.follow_rule(inherited_rule, names, must_cover_all=False)
            if any(inherited.keys):
                return inherited
    return ids.find_in_columns(names)


def find_named(entries: Sequence[Entry], options: Options, inherited_rule: str) -> NamedGroups:
    """Return the groups that ids give or, if those join nothing, that the files' names suggest.

    `inherited_rule` is the --group-by with which the starting weights were trained.
    """
    no_groups = NamedGroups([""] * len(entries), are_ids=False, finding=None)
    is_turned_off = options.group_by == NO_COLUMN
    is_not_needed = options.score_seen and not options.group_by  # related images may be scored
    if is_turned_off or is_not_needed:
        return no_groups
    names = ids.Names(
        files=[entry.file for entry in entries],
        paths=[posixpath.splitext(entry.name)[0] for entry in entries],
        classes=_get_first_labels(entries),
        columns=collect_columns(entries),
    )
    by_id = _find_ids(names, options, inherited_rule)
    if by_id and (options.group_by or ids.joins_any_images(by_id)):
        return NamedGroups(by_id.keys, are_ids=True, finding=_describe_groups(by_id))
    if guessed := name_patterns.guess(names):
        return NamedGroups(guessed.keys, are_ids=False, finding=_describe_groups(guessed))
    if by_id:
        return NamedGroups(by_id.keys, are_ids=True, finding=None)
    return no_groups


def _join_named_and_copies(keys: Sequence[str], originals: GroupNumbers) -> GroupNumbers:
    """Return groups in which images with the same key, and copies, are together."""
    repeats = np.flatnonzero(originals != np.arange(len(originals)))
    copy_pairs = np.column_stack([originals[repeats], repeats]).tolist()
    return stratify.join_groups(len(keys), [*stratify.pair_equal_keys(keys), *copy_pairs])


def _would_dominate_a_class(
    first: Counter[str], second: Counter[str], class_sizes: Counter[str]
) -> bool:
    """Whether joining two groups would put more than half of a class that they share into one.

    `first` and `second` count each group's images by class.
    """
    return any(
        (first[name] + second[name]) * _FEWEST_GROUPS_IN_A_CLASS > class_sizes[name]
        for name in first.keys() & second.keys()
    )


def _join_best_first(
    groups: GroupNumbers, classes: Sequence[str], links: resemblance.Links, least_score: float
) -> GroupNumbers:
    """Join groups along the links that reach `least_score`, the strongest link first.

    A link is skipped if the joined group would be large, or would leave a class too little to
    split.
    """
    class_sizes = Counter(classes)
    group_of_image = groups.tolist()
    members: dict[int, list[int]] = {}
    class_counts: dict[int, Counter[str]] = {}
    for item, group in enumerate(group_of_image):
        members.setdefault(group, []).append(item)
        class_counts.setdefault(group, Counter())[classes[item]] += 1

    strong_links = np.flatnonzero(links.scores >= least_score)
    for link in strong_links[np.argsort(-links.scores[strong_links], kind="stable")]:
        linked_groups = [group_of_image[item] for item in links.pairs[link]]
        small, large = sorted(linked_groups, key=lambda group: len(members[group]))
        if small == large:
            continue
        joined_size = len(members[small]) + len(members[large])
        if joined_size > _LARGEST_SIMILAR_GROUP and links.scores[link] < _NEARLY_EQUAL:
            continue
        if _would_dominate_a_class(class_counts[small], class_counts[large], class_sizes):
            continue
        for item in members[small]:
            group_of_image[item] = large
        members[large] += members.pop(small)
        class_counts[large] += class_counts.pop(small)

    first_members = {group: min(items) for group, items in members.items()}
    return np.array([first_members[group] for group in group_of_image], np.intp)


def _join_similar(
    entries: Sequence[Entry],
    facts: Facts,
    groups: GroupNumbers,
    originals: GroupNumbers,
    named: NamedGroups,
) -> tuple[GroupNumbers, Finding | None]:
    """Join the groups whose images resemble each other, and return a note on that too.

    Copies are left out of the comparison, and so are classes in which all images look alike.
    """
    classes = _get_first_labels(entries)
    distinct = np.flatnonzero(originals == np.arange(len(entries)))
    distinct_classes = [classes[item] for item in distinct]
    uniform = resemblance.find_uniform_classes(facts[distinct], distinct_classes, _SIMILAR)
    compared = np.array([item for item in distinct if classes[item] not in uniform], np.intp)
    facts = facts[compared]
    typical_score = resemblance.measure_typical_score(facts)
    if not len(compared) or typical_score > _FIXED_CAMERA:
        text = "The images all look alike, as from a fixed camera, so their looks make no groups"
        return groups, Finding(text, "--group-by")
    least_score = max(_SIMILAR, typical_score + _SHARE_OF_THE_WAY * (1 - typical_score))
    # Where ids or names already group most images, only near copies are joined besides.
    if named.finding and np.mean([bool(key) for key in named.keys]) > _MOSTLY_NAMED:
        least_score = _NEARLY_EQUAL
    names = [entries[item].name.rpartition(".")[0] for item in compared]
    links = resemblance.find_links(facts, names, [classes[item] for item in compared])
    links = links._replace(pairs=compared[links.pairs])  # as positions among all entries
    joined = _join_best_first(groups, classes, links, least_score)
    # The groups that have gained images.
    changed = np.unique(joined[joined != groups])
    if not len(changed):
        return groups, None
    images = np.isin(joined, changed).sum()
    text = f"Similar images stay together: {images} of them, in {len(changed)} groups"
    return joined, Finding(text, "--group-similar false")


def _write_names(entries: Sequence[Entry], groups: GroupNumbers, named: NamedGroups) -> None:
    """Set each entry's `group` to its id or, for a guessed group, to a name after `GUESSED`."""
    sizes = np.bincount(groups, minlength=len(entries))
    first_keys: dict[int, str] = {}
    for group, key in zip(groups.tolist(), named.keys, strict=True):
        if key:
            first_keys.setdefault(group, key)
    for entry, group, key in zip(entries, groups.tolist(), named.keys, strict=True):
        if key and named.are_ids:
            entry.group = key
        elif key or sizes[group] > 1:
            entry.group = GUESSED + first_keys.get(group, entries[group].file)


def _find_originals(readable: Readable, options: Options) -> GroupNumbers:
    """Return, for each image, the position of the first image that is the same.

    This also fills in the facts' `is_distinct`. With --group-by none it does not, and only equal
    pixels make a copy.
    """
    if options.group_by == NO_COLUMN:
        equal_pairs = stratify.pair_equal_keys(readable.facts["pixel_digest"].tolist())
        return stratify.join_groups(len(readable.entries), equal_pairs)
    labels = [entry.labels for entry in readable.entries]
    originals, is_distinct = copies.find(readable.facts, labels, readable.preview)
    readable.facts["is_distinct"] = is_distinct
    return originals


def assign_groups(
    listing: Listing, readable: Readable, named: NamedGroups, options: Options
) -> Grouping:
    """Give the entries their groups, and add notes on those to the listing.

    Resemblance counts only if the images were read with thumbnails.
    """
    originals = _find_originals(readable, options)
    groups = _join_named_and_copies(named.keys, originals)
    findings = [named.finding]
    if repeats := np.count_nonzero(originals != np.arange(len(originals))):
        findings.append(Finding(f"Copies: {repeats}, each grouped with the image that it repeats"))
    if "thumbnail" in (readable.facts.dtype.names or ()):
        groups, finding = _join_similar(readable.entries, readable.facts, groups, originals, named)
        findings.append(finding)
    if not any(findings) and options.purpose != request.SCORE:
        findings.append(Finding("Groups: none, so each image stands alone", "--group-by"))
    listing.findings += filter(None, findings)
    _write_names(readable.entries, groups, named)
    return Grouping(named, originals, groups)
