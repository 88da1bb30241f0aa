"""Putting ids, names, copies and resemblance together into the groups of the index."""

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
from prepare_images.tables.split_columns import columns_of

Numbers = NDArray[np.intp]  # for each image, the first image of its group

# Scores of `resemblance`. Unrelated photos reach the first about once in a thousand pairs.
_SIMILAR = 0.6
_NEARLY_EQUAL = 0.9
_SHARE_OF_THE_WAY = 0.4  # from a typical pair's score to 1, that a similar pair must have gone
_FIXED_CAMERA = 0.8  # as a typical pair's score
_MOST_SIMILAR = 16  # images in a group, so that chance links cannot chain a class together
_FEWEST_GROUPS_IN_A_CLASS = 2


class Named(NamedTuple):
    """The groups that ids or names give."""

    keys: Sequence[str]
    are_ids: bool
    finding: Finding | None


class Grouping(NamedTuple):
    named: Named
    originals: Numbers  # the same for copies
    groups: Numbers


def may_guess(options: Options) -> bool:
    return options.group_by != NO_COLUMN and not options.score_seen


def _describe(groups: ids.Groups) -> Finding | None:
    if not ids.joins_any(groups):
        return None
    sizes = Counter(filter(None, groups.keys))
    key, size = sizes.most_common(1)[0]
    text = f"Groups: {len(sizes)}, by {groups.source}, such as {key} with {size} images"
    return Finding(text, "--group-by")


def find_named(entries: Sequence[Entry], options: Options, inherited_rule: str) -> Named:
    """Group by the user's rule, else by that of earlier weights if it fits, else as is usual."""
    nothing = Named([""] * len(entries), are_ids=False, finding=None)
    if options.group_by == NO_COLUMN or (options.score_seen and not options.group_by):
        return nothing
    names = ids.Names(
        [entry.file for entry in entries],
        [posixpath.splitext(entry.name)[0] for entry in entries],
        [entry.labels[0] if entry.labels else "" for entry in entries],
        columns_of(entries),
    )
    known = None
    if options.group_by:
        known = ids.follow_rule(options.group_by, names, must_cover_all=True)
    elif inherited_rule and inherited_rule.lower() != NO_COLUMN:
        with suppress(UsageError):
            inherited = ids.follow_rule(inherited_rule, names, must_cover_all=False)
            known = inherited if any(inherited.keys) else None
    known = known or ids.find_in_columns(names)
    if known and (options.group_by or ids.joins_any(known)):
        return Named(known.keys, are_ids=True, finding=_describe(known))
    if guessed := name_patterns.guess(names):
        return Named(guessed.keys, are_ids=False, finding=_describe(guessed))
    return Named(known.keys, are_ids=True, finding=None) if known else nothing


def _join_named_and_copies(keys: Sequence[str], originals: Numbers) -> Numbers:
    repeats = np.flatnonzero(originals != np.arange(len(originals)))
    copy_pairs = np.column_stack([originals[repeats], repeats]).tolist()
    return stratify.join_groups(len(keys), [*stratify.pair_equal_keys(keys), *copy_pairs])


def _join_best_first(
    groups: Numbers, classes: Sequence[str], links: resemblance.Links, least_score: float
) -> Numbers:
    """Join groups along the links, unless that would leave a class with too few to divide."""
    class_sizes = Counter(classes)
    members: dict[int, list[int]] = {}
    for item, group in enumerate(groups.tolist()):
        members.setdefault(group, []).append(item)
    group_of = groups.tolist()
    strong = np.flatnonzero(links.scores >= least_score)
    order = strong[np.argsort(-links.scores[strong], kind="stable")]
    counts = {group: Counter(classes[item] for item in items) for group, items in members.items()}
    for (first, second), score in zip(
        links.pairs[order].tolist(), links.scores[order], strict=True
    ):
        small, large = sorted((group_of[first], group_of[second]), key=lambda g: len(members[g]))
        size = len(members[small]) + len(members[large])
        if small == large or (size > _MOST_SIMILAR and score < _NEARLY_EQUAL):
            continue
        shared_classes = counts[small].keys() & counts[large].keys()
        joined_sizes = {name: counts[small][name] + counts[large][name] for name in shared_classes}
        if any(
            n * _FEWEST_GROUPS_IN_A_CLASS > class_sizes[name] for name, n in joined_sizes.items()
        ):
            continue
        for item in members[small]:
            group_of[item] = large
        members[large] += members.pop(small)
        counts[large] += counts.pop(small)
    firsts = {group: min(items) for group, items in members.items()}
    return np.array([firsts[group] for group in group_of], np.intp)


def _join_similar(
    entries: Sequence[Entry], facts: Facts, groups: Numbers, originals: Numbers, named: Named
) -> tuple[Numbers, Finding | None]:
    """Join the groups whose images resemble each other."""
    classes = [entry.labels[0] if entry.labels else "" for entry in entries]
    distinct = np.flatnonzero(originals == np.arange(len(entries)))
    uniform = resemblance.find_uniform_classes(
        facts[distinct], [classes[i] for i in distinct], _SIMILAR
    )
    compared = np.array([item for item in distinct if classes[item] not in uniform], np.intp)
    facts = facts[compared]
    typical_score = resemblance.measure_typical_score(facts)
    if not len(compared) or typical_score > _FIXED_CAMERA:
        text = "The images all look alike, as from a fixed camera, so their looks make no groups"
        return groups, Finding(text, "--group-by")
    least_score = max(_SIMILAR, typical_score + _SHARE_OF_THE_WAY * (1 - typical_score))
    if named.finding and np.mean([bool(key) for key in named.keys]) > 0.5:
        least_score = _NEARLY_EQUAL  # the names have said what belongs together
    names = [entries[item].name.rpartition(".")[0] for item in compared]
    links = resemblance.find_links(facts, names, [classes[item] for item in compared])
    joined = _join_best_first(
        groups, classes, links._replace(pairs=compared[links.pairs]), least_score
    )
    changed = np.unique(joined[joined != groups])
    if not len(changed):
        return groups, None
    images = np.isin(joined, changed).sum()
    text = f"Similar images stay together: {images} of them, in {len(changed)} groups"
    return joined, Finding(text, "--group-similar false")


def _write_names(entries: Sequence[Entry], groups: Numbers, named: Named) -> None:
    """Give each entry its id or else, if it is not alone, a name with the mark of a guess."""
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


def _find_originals(readable: Readable, options: Options) -> Numbers:
    if options.group_by == NO_COLUMN:
        equal_pairs = stratify.pair_equal_keys(readable.facts["pixel_digest"].tolist())
        return stratify.join_groups(len(readable.entries), equal_pairs)
    labels = [entry.labels for entry in readable.entries]
    originals, readable.facts["is_distinct"] = copies.find(readable.facts, labels, readable.preview)
    return originals


def group(listing: Listing, readable: Readable, named: Named, options: Options) -> Grouping:
    """Give the entries their groups. Their looks count if they were read with thumbnails."""
    originals = _find_originals(readable, options)
    groups = _join_named_and_copies(named.keys, originals)
    findings = [named.finding]
    if repeats := np.count_nonzero(originals != np.arange(len(originals))):
        findings.append(Finding(f"Copies: {repeats}, each of which repeats another image"))
    if "thumbnail" in (readable.facts.dtype.names or ()):
        groups, finding = _join_similar(readable.entries, readable.facts, groups, originals, named)
        findings.append(finding)
    if not any(findings) and options.purpose != request.SCORE:
        findings.append(Finding("Groups: none, so each image stands alone", "--group-by"))
    listing.findings += filter(None, findings)
    _write_names(readable.entries, groups, named)
    return Grouping(named, originals, groups)
