"""The steps from a user's images to their index: list, read, group and divide.

A `Listing` has an entry for each image, and `select` returns the usable ones of some splits.
`options.purpose` is what the index is for, such as a training or a score, and `options.split` is
the split to evaluate on. *Facts* are a record of what reading a file showed.
"""

from dataclasses import asdict, replace

import numpy as np

from common.data import seen
from common.errors import UsageError
from common.images.class_lists import one_class_error
from common.images.index import request
from common.images.index.record import Description, Index, choose_scored_split
from common.images.reading import inspection, survey
from prepare_images import advice, dividing, earlier_splits, page, reading
from prepare_images.entries import Entry, Listing
from prepare_images.grouping import groups
from prepare_images.listing import data_set
from prepare_images.options import Options


def _needs_hold_out(listing: Listing, options: Options) -> bool:
    """Whether a validation split must be made out of the training images."""
    if options.split == "test":
        return False
    if options.val_fraction is not None:
        return True
    return options.purpose in (request.TRAIN, request.CHECK) and not listing.select("val", "test")


def _choose_entries(listing: Listing, options: Options, *, holds_out: bool) -> list[Entry]:
    """Return the images that the command uses. The others are listed, and not read.

    `holds_out` says that the validation split will be made out of the training images.
    """
    if holds_out:
        return listing.select("train")
    scored = choose_scored_split({entry.split for entry in listing.select("val")}, options.split)
    if options.purpose != request.SCORE:
        return listing.select("train", scored)
    if options.split == "train":
        return listing.select("train")
    return listing.select(scored) or listing.select("train")


def _require_images(listing: Listing, entries: list[Entry], options: Options) -> None:
    """Refuse a training on one class, or no `entries` at all, before the slow reading of files."""
    classes = {label for entry in listing.select("train") for label in entry.labels}
    if len(classes) == 1 and options.purpose != request.SCORE:
        raise one_class_error(listing.root / listing.folders["train"], classes.pop())
    if not entries:
        raise UsageError(f"{listing.root} has no labelled images. Check the labels and the splits.")


def to_index(listing: Listing, readable: reading.Readable | None = None) -> Index:
    """Return the listing as an index, with the facts of the files that have been read."""
    used_classes = {label for entry in listing.entries for label in entry.labels}
    description = Description(
        listing.classes,
        empty_classes=[name for name in listing.classes if name not in used_classes],
        is_multi_label=listing.is_multi_label,
        folders=listing.folders,
        notes=list(map(str, listing.findings)),
    )
    rows = [entry.to_row() for entry in listing.entries]
    if readable is None:
        return Index(listing.root, rows, description, members=listing.members)
    facts = np.zeros(len(rows), survey.FACTS)
    positions = {id(entry): position for position, entry in enumerate(listing.entries)}
    readable_rows = [positions[id(entry)] for entry in readable.entries]
    facts[readable_rows] = survey.drop_thumbnails(readable.facts)
    description = replace(description, reading=asdict(readable.images.reading))
    return Index(listing.root, rows, description, facts, listing.members)


def _give_advice(listing: Listing, readable: reading.Readable, originals: list[int]) -> list[str]:
    """Return advice on unequal classes, and on copies of an image that have different labels.

    `originals` has, for each readable image, the position of the first of its copies.
    """
    texts = advice.describe_imbalance(listing.select("train"))
    return texts + advice.describe_conflicts(listing.root, readable.entries, originals)


def warn_of_pages(index: Index) -> list[str]:
    """Return a warning about files with several pages, if the index has any."""
    assert index.facts is not None
    paged = np.flatnonzero(index.facts["has_more_pages"])
    return inspection.describe_more_pages([index.root / index.rows[item].file for item in paged])


def prepare(options: Options) -> Index:
    """Return the index of the images that the options name."""
    listing = data_set.list_images(options)
    holds_out = _needs_hold_out(listing, options)
    entries = _choose_entries(listing, options, holds_out=holds_out)
    _require_images(listing, entries, options)
    if options.purpose == request.BENCHMARK:
        return to_index(listing)
    record = seen.Seen()  # of what the starting weights have seen
    if options.checkpoint:
        record = seen.read_for_weights(options.checkpoint) or record
    named = groups.find_named(entries, options, record.group_by)  # a wrong rule is refused early
    compares_resemblance = holds_out and options.group_similar and groups.may_guess(options)
    readable = reading.read_files(listing, entries, options, with_thumbnails=compares_resemblance)
    # Reading has left out the unreadable images, so their groups' keys are dropped too.
    keys = [key for key, entry in zip(named.keys, entries, strict=True) if not entry.left_out]
    grouping = groups.assign_groups(listing, readable, named._replace(keys=keys), options)
    if holds_out:
        _hold_out_or_explain(listing, readable, grouping, record, options)
    else:
        dividing.leave_out_repeats(readable.entries, grouping)
    index = to_index(listing, readable)
    description = replace(
        index.description,
        hold_out=earlier_splits.describe_options(options) if holds_out else None,
        advice=_give_advice(listing, readable, grouping.originals.tolist()),
    )
    index = replace(index, description=description)
    if options.purpose == request.SCORE:
        return index
    warnings = [*warn_of_pages(index), *description.advice]
    return replace(index, page=page.render(listing, readable, grouping, warnings))


def _hold_out_or_explain(
    listing: Listing,
    readable: reading.Readable,
    grouping: groups.Grouping,
    record: seen.Seen,
    options: Options,
) -> None:
    """Make the validation split, and add any warning about pages to a refusal.

    Files with blank first pages pass for copies, which may be why no split is possible.
    """
    try:
        dividing.hold_out_groups(listing, readable, grouping, record, options)
    except UsageError as error:
        hints = warn_of_pages(to_index(listing, readable))
        raise UsageError("\nAlso, ".join([str(error), *hints])) from None
