"""Leaving out of a score what the weights have seen, and recording what they are about to see.

That needs proof: equal content, or the id of a group. A group that was only guessed is no proof.

A group is a set of related images, such as one patient's. A `record` (`Seen`) comes with weights,
and has the digests and groups of the images that they trained on or were validated on.
"""

from dataclasses import replace
from itertools import compress

import numpy as np

from common.data import perceptual_hashes
from common.data.perceptual_hashes import Hashes
from common.data.seen import Mask, Overlap, Seen
from common.errors import UsageError
from common.images import stratify
from common.images.index.record import GUESSED, normalise_id
from common.images.protocols import ClassifierConfig
from common.images.splits import ImageData, Split

_REMEDY = "Give other images to score, or pass --score-seen to score these on purpose."


def _normalise_groups(split: Split) -> list[str]:
    """Return each image's group in one spelling, or "". A guessed one begins with `GUESSED`."""
    if split.group_names is None:
        return [""] * len(split)
    names = split.group_names.tolist()
    keys = {name: normalise_id(name) for name in set(names)}
    return [keys[name] for name in names]


def _blank_guesses(keys: list[str]) -> list[str]:
    """Return the keys that are ids, with "" in place of each guessed group."""
    return ["" if key.startswith(GUESSED) else key for key in keys]


def _select_distinct_hashes(split: Split) -> Hashes:
    """Return the hashes of the images that look like no other of their set, and zeros for the rest.

    Among such images, only a copy that was saved again has nearly the same hash.
    """
    if split.facts is None:
        return perceptual_hashes.create_blank_hashes(len(split))
    # `facts` has a record for each image, whose perceptual hash is a row of four numbers.
    return np.where(split.facts["is_distinct"][:, None], split.facts["hash"], np.uint64(0))


def _find_seen(split: Split, record: Seen) -> Mask:
    """Return the images that trained the weights, their copies, and the others of their groups."""
    contents = split.file_digests()
    is_seen = record.has_trained_on(contents) | record.has_trained_on(split.pixel_digests())
    is_seen |= record.has_trained_on_groups(_blank_guesses(_normalise_groups(split)))
    # Only images that the record does not know at all are judged by their looks.
    is_new = ~is_seen & ~record.has_held_out(contents)
    is_seen[is_new] = record.resembles(_select_distinct_hashes(split)[is_new])
    return is_seen


def _find_repeats(val: Split, train: Split) -> Mask:
    """Return the validation images that have a training image's pixels, or its group's id."""
    pixels = set(train.pixel_digests()) - {""}
    ids = set(_blank_guesses(_normalise_groups(train))) - {""}
    pairs = zip(val.pixel_digests(), _normalise_groups(val), strict=True)
    return np.array([digest in pixels or key in ids for digest, key in pairs], bool)


def _warn_of_guessed_groups(val: Split, train: Split, record: Seen) -> list[str]:
    """Return a warning if scored images are in a guessed group that has training images too."""
    keys = _normalise_groups(val)
    trained = set(_normalise_groups(train))
    is_recorded = record.has_trained_on_groups(keys)
    matching_keys = [
        key
        for key, was_trained in zip(keys, is_recorded, strict=True)
        if key.startswith(GUESSED) and (was_trained or key in trained)
    ]
    if not matching_keys:
        return []
    example = matching_keys[0].removeprefix(GUESSED)
    return [
        f"{len(matching_keys)} of the scored images have names or folders like those of training "
        f"images, such as {example}. If they show the same subjects, the score is "
        "too high; name the subjects with --group-by to leave those images out."
    ]


def _must_stay_whole(config: ClassifierConfig, data: ImageData, *, is_same_val: bool) -> bool:
    """Whether seen images stay in the validation split.

    They do with --score-seen, in a split for which a recipe states a score, and in the very split
    that the weights' run has scored (`is_same_val`).
    """
    sizes = {"train": len(data.train), "val": len(data.val)}
    # `expected` is the score that the recipe states, with the splits' sizes that it holds for.
    has_figure = bool(config.expected and config.expected.examples == sizes)
    return config.score_seen or has_figure or is_same_val


def _split_off_seen(data: ImageData, is_seen: Mask, *, keeps_whole: bool) -> tuple[Split, Overlap]:
    """Return the validation images to score, and a count of the seen ones that stay or go.

    `is_seen` marks the validation images that are training data. They are left out, unless
    `keeps_whole` is set.
    """
    val = data.val
    count = int(is_seen.sum())
    if keeps_whole:
        return val, Overlap(scored=count)
    if len(val) and is_seen.all():
        refusal = (
            f"all {count} images to be scored in {val.root} are training data, copies of it, or "
            f"from its groups. {_REMEDY}"
        )
        # A warning may have the cause: blank first pages, for one, are all equal.
        raise UsageError("\nAlso, ".join([refusal, *data.warnings]))
    return val.subset(~is_seen), Overlap(left_out=count)


def _get_known_repeats(split: Split) -> Mask:
    """Return the images that the index lists as repeats of training data."""
    if split.repeats_training is None:
        return np.zeros(len(split), bool)
    return split.repeats_training


def exclude_seen_from_validation(
    config: ClassifierConfig, data: ImageData, record: Seen, *, resumes: bool
) -> ImageData:
    """Return the data without seen validation images, and with the record of the new weights.

    `record` is that of the starting weights. The training images get group ids, which join those
    of one group and those with equal pixels.

    `resumes` says that the weights are the run's own, in which case an unchanged validation split
    stays whole.
    """
    train = data.train
    is_seen = _get_known_repeats(data.val) | _find_repeats(data.val, train)
    is_seen |= _find_seen(data.val, record)
    is_same_val = resumes and record.has_held_out_exactly(data.val.file_digests())
    keeps_whole = _must_stay_whole(config, data, is_same_val=is_same_val)
    val, overlap = _split_off_seen(data, is_seen, keeps_whole=keeps_whole)
    group_keys = _normalise_groups(train)
    pixel_digests = train.pixel_digests()
    pairs = stratify.pair_equal_keys(group_keys) + stratify.pair_equal_keys(pixel_digests)
    hashes = _select_distinct_hashes(train)
    return replace(
        data,
        train=replace(train, group_ids=stratify.join_groups(len(train), pairs)),
        val=val,
        notes=[*data.notes, *overlap.notes()],
        warnings=(*data.warnings, *_warn_of_guessed_groups(val, train, record)),
        overlap=overlap,
        record=record.extend(
            trained=[
                *train.file_digests(),
                *pixel_digests,
                *compress(data.val.file_digests(), is_seen),
            ],
            held_out=val.file_digests(),
            group_ids=set(group_keys),
            # Rows of zeros stand for no hash.
            hashes=hashes[hashes.any(1)],
            group_by=config.group_by or record.group_by,
        ),
    )


def _select_training_images(data: ImageData, record: Seen) -> ImageData:
    """Return the data for a score on the training split.

    In a folder that the weights' run has divided, only the images that trained them count.
    """
    is_seen = _find_seen(data.train, record)
    is_divided_folder = is_seen.any() and record.has_held_out(data.train.file_digests()).any()
    train = data.train.subset(is_seen) if is_divided_folder else data.train
    return replace(data, train=train, val=train, overlap=Overlap(scored=int(is_seen.sum())))


def select_for_scoring(config: ClassifierConfig, data: ImageData, record: Seen) -> ImageData:
    """Return the images to score weights on. Data without splits is scored as a whole."""
    no_images = data.train.take(np.zeros(0, np.intp))
    if config.eval_split == "train":
        return _select_training_images(data, record)
    val = data.val if len(data.val) else data.train
    is_seen = _get_known_repeats(val) | _find_seen(val, record)
    is_held_out = record.has_held_out(val.file_digests())
    # `data.val` is empty if the data has no splits.
    if not len(data.val) and not config.score_seen and is_held_out.any():
        # This is the folder that the weights' run divided. Its training part is dropped without a
        # note, since nobody expects it in the score.
        is_training_part = is_seen & ~is_held_out
        val = val.subset(~is_training_part)
        is_seen = is_seen[~is_training_part]
    is_same_val = record.has_held_out_exactly(val.file_digests())
    data = replace(data, val=val)
    keeps_whole = _must_stay_whole(config, data, is_same_val=is_same_val)
    val, overlap = _split_off_seen(data, is_seen, keeps_whole=keeps_whole)
    return replace(
        data,
        train=no_images,
        val=val,
        notes=[*data.notes, *overlap.notes()],
        warnings=(*data.warnings, *_warn_of_guessed_groups(val, no_images, record)),
        overlap=overlap,
    )
