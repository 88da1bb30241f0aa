"""Giving the images their splits: holding some out, or checking the user's own split.

A `Listing` has an entry for each image of the data set. `Readable` has the entries whose files
could be decoded, with a record of `facts` for each. A `Grouping` gives each of those the number of
its group of related images, and in `originals` the position of its first copy. `grouping.named` has
the groups that come from ids, or are guessed from names.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from common.data.seen import Seen
from common.images.from_index import choose_rarest
from common.images.index.record import GUESSED, REPEATS_TRAINING
from prepare_images import earlier_splits, hold_out
from prepare_images.entries import Entry, Listing
from prepare_images.grouping.groups import Grouping
from prepare_images.options import Options
from prepare_images.reading import Readable

_COPY_OF, _SAME_GROUP_AS = REPEATS_TRAINING


def _number_labels(listing: Listing, entries: Sequence[Entry]) -> NDArray[np.int64]:
    """Return each image's class number. An image with several labels gets its rarest one's."""
    numbers = {name: number for number, name in enumerate(listing.classes)}
    if not listing.is_multi_label:
        return np.array([numbers[entry.labels[0]] for entry in entries], np.int64)
    label_sets = np.zeros((len(entries), len(numbers)), bool)
    for label_set, entry in zip(label_sets, entries, strict=True):
        label_set[[numbers[label] for label in entry.labels]] = True
    return choose_rarest(label_sets, label_sets.sum(0).tolist())


def _recall_history(
    listing: Listing, readable: Readable, record: Seen, options: Options
) -> hold_out.History:
    """Return which images were training or validation data before, so that they can stay so.

    The evidence is the starting weights' `record` of what they have seen, and the folder's last
    split. `has_trained` needs proof: equal content, a trained group's id, or the perceptual hash of
    an image that looks like no other. Weaker signs only give `was_training`.
    """
    digests = readable.digests()
    group_names = [entry.group for entry in readable.entries]
    is_guess = np.array([name.startswith(GUESSED) for name in group_names], bool)
    is_in_trained_group = record.has_trained_on_groups(group_names)
    looks_trained = record.resembles(readable.facts["hash"])
    was_held_out = record.has_held_out(digests)
    has_trained = record.has_trained_on(digests)
    has_trained |= record.has_trained_on(readable.digests("pixel_digest"))
    has_trained |= is_in_trained_group & ~is_guess
    has_trained |= looks_trained & readable.facts["is_distinct"] & ~was_held_out
    is_new = ~has_trained & ~was_held_out
    earlier = earlier_splits.recall(options)
    splits = np.array([earlier.splits.get(digest, "") for digest in digests])
    was_training = is_new & (is_in_trained_group | looks_trained | (splits == "train"))
    if count := np.count_nonzero(is_new & (splits != "")):
        # A note's second argument is the flag with which the user can change this.
        listing.note(f"{count} images keep their split from {earlier.source}", "--seed")
    return hold_out.History(has_trained, was_training, was_held_out | (splits == "val"))


def hold_out_groups(
    listing: Listing, readable: Readable, grouping: Grouping, record: Seen, options: Options
) -> None:
    """Move a share of the training images to the validation split.

    Groups of related images move as a whole. `record` says what the starting weights have seen. The
    entries are changed in place, and the listing gets a note for the user.
    """
    entries = readable.entries
    pool = hold_out.Pool(
        _number_labels(listing, entries),
        listing.classes,
        grouping.groups,
        grouping.originals,
        readable.facts["pixel_digest"].tolist(),
        about_groups=f"{grouping.named.finding.text}." if grouping.named.finding else "",
    )
    if options.score_seen:  # what the starting weights have seen may then be held out
        record = Seen()
    history = _recall_history(listing, readable, record, options)
    share = options.val_fraction or hold_out.DEFAULT_SHARE
    is_held = hold_out.choose(pool, history, share, options.seed)
    for item in np.flatnonzero(is_held):
        entries[item].split = "val"
    earlier_splits.remember(options, readable.digests(), [entry.split for entry in entries])
    text = f"No val/ folder: holding out {is_held.sum()} images, about the same share of each class"
    listing.note(text, "--val-fraction")


def leave_out_repeats(entries: Sequence[Entry], grouping: Grouping) -> None:
    """Mark as left out the validation and test images that repeat training data.

    Those are the copies of a training image, and the images that share a group id with one.
    """
    ids = grouping.named.keys if grouping.named.are_ids else [""] * len(entries)
    images = list(zip(entries, grouping.originals.tolist(), ids, strict=True))
    file_by_original: dict[int, str] = {}
    file_by_id: dict[str, str] = {}
    for entry, original, group_id in images:
        if entry.split == "train":
            file_by_original.setdefault(original, entry.file)
            file_by_id.setdefault(group_id, entry.file)
    for entry, original, group_id in images:
        if entry.split == "train":
            continue
        if original in file_by_original:
            entry.left_out = _COPY_OF + file_by_original[original]
        elif group_id and group_id in file_by_id:
            entry.left_out = _SAME_GROUP_AS + file_by_id[group_id]
