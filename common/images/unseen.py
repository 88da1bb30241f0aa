"""Leaving out of a score what the weights have seen, and recording what they are about to see.

That needs proof: equal content, or the id of a group. A group that was only guessed is no proof.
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

_WAY_ON = "Give other images to score, or pass --score-seen to score these on purpose."


def _group_keys(split: Split) -> list[str]:
    """Return each image's group in one spelling, with its mark if it is a guess, or ""."""
    if split.group_names is None:
        return [""] * len(split)
    names = split.group_names.tolist()
    keys = {name: normalise_id(name) for name in set(names)}
    return [keys[name] for name in names]


def _only_ids(keys: list[str]) -> list[str]:
    return ["" if key.startswith(GUESSED) else key for key in keys]


def _distinct_hashes(split: Split) -> Hashes:
    """Return the hashes of the images that look like no other of their set, and zeros for the rest.

    Among such images, only a copy that was saved again has nearly the same hash.
    """
    if split.facts is None:
        return perceptual_hashes.no_hashes(len(split))
    return np.where(split.facts["is_distinct"][:, None], split.facts["hash"], np.uint64(0))


def _find_seen(split: Split, record: Seen) -> Mask:
    """Return the images that trained the weights, their copies, and the others of their groups."""
    contents = split.file_digests()
    is_seen = record.has_trained_on(contents) | record.has_trained_on(split.pixel_digests())
    is_seen |= record.has_trained_on_groups(_only_ids(_group_keys(split)))
    is_new = ~is_seen & ~record.has_held_out(contents)
    is_seen[is_new] = record.resembles(_distinct_hashes(split)[is_new])
    return is_seen


def _find_repeats(val: Split, train: Split) -> Mask:
    """Return the validation images that have a training image's pixels, or its group's id."""
    pixels = set(train.pixel_digests()) - {""}
    ids = set(_only_ids(_group_keys(train))) - {""}
    pairs = zip(val.pixel_digests(), _group_keys(val), strict=True)
    return np.array([digest in pixels or key in ids for digest, key in pairs], bool)


def _warn_of_guessed_groups(val: Split, train: Split, record: Seen) -> list[str]:
    keys = _group_keys(val)
    trained = set(_group_keys(train))
    is_recorded = record.has_trained_on_groups(keys)
    shared = [
        key
        for key, is_old in zip(keys, is_recorded, strict=True)
        if key.startswith(GUESSED) and (is_old or key in trained)
    ]
    if not shared:
        return []
    return [
        f"{len(shared)} of the scored images have names or folders like those of training images, "
        f"such as {shared[0].removeprefix(GUESSED)}. If they show the same subjects, the score is "
        "too high; name the subjects with --group-by to leave those images out."
    ]


def _keeps_whole(config: ClassifierConfig, data: ImageData, *, is_same_val: bool) -> bool:
    """A split that a figure is stated for stays whole, and so does one that the run has scored."""
    sizes = {"train": len(data.train), "val": len(data.val)}
    has_figure = bool(config.expected and config.expected.examples == sizes)
    return config.score_seen or has_figure or is_same_val


def _split_off_seen(data: ImageData, is_seen: Mask, *, keeps_whole: bool) -> tuple[Split, Overlap]:
    """Return the validation images to score, and what became of the seen ones."""
    val = data.val
    count = int(is_seen.sum())
    if keeps_whole:
        return val, Overlap(scored=count)
    if len(val) and is_seen.all():
        refusal = (
            f"all {count} images to be scored in {val.root} are training data, copies of it, or "
            f"from its groups. {_WAY_ON}"
        )
        # A warning may have the cause: blank first pages, for one, are all equal.
        raise UsageError("\nAlso, ".join([refusal, *data.warnings]))
    return val.subset(~is_seen), Overlap(left_out=count)


def _flagged(split: Split) -> Mask:
    if split.repeats_training is None:
        return np.zeros(len(split), bool)
    return split.repeats_training


def for_training(
    config: ClassifierConfig, data: ImageData, record: Seen, *, resumes: bool
) -> ImageData:
    """Return the data with an honest validation split. `record` is that of the starting weights."""
    train = data.train
    is_seen = _flagged(data.val) | _find_repeats(data.val, train) | _find_seen(data.val, record)
    is_same_val = resumes and record.has_held_out_exactly(data.val.file_digests())
    keeps_whole = _keeps_whole(config, data, is_same_val=is_same_val)
    val, overlap = _split_off_seen(data, is_seen, keeps_whole=keeps_whole)
    group_keys = _group_keys(train)
    pixel_digests = train.pixel_digests()
    pairs = stratify.pair_equal_keys(group_keys) + stratify.pair_equal_keys(pixel_digests)
    hashes = _distinct_hashes(train)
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
            hashes=hashes[hashes.any(1)],
            group_by=config.group_by or record.group_by,
        ),
    )


def for_scoring(config: ClassifierConfig, data: ImageData, record: Seen) -> ImageData:
    """Return the images to score weights on. Data without splits is scored as a whole."""
    nothing = data.train.take(np.zeros(0, np.intp))
    if config.eval_split == "train":
        is_seen = _find_seen(data.train, record)
        is_own_folder = is_seen.any() and record.has_held_out(data.train.file_digests()).any()
        train = data.train.subset(is_seen) if is_own_folder else data.train
        return replace(data, train=train, val=train, overlap=Overlap(scored=int(is_seen.sum())))
    val = data.val if len(data.val) else data.train
    is_seen = _flagged(val) | _find_seen(val, record)
    is_held_out = record.has_held_out(val.file_digests())
    if not (len(data.val) or config.score_seen) and is_held_out.any():
        # In the folder that their run divided, the rest is no loss to the score.
        is_rest = is_seen & ~is_held_out
        val = val.subset(~is_rest)
        is_seen = is_seen[~is_rest]
    is_same_val = record.has_held_out_exactly(val.file_digests())
    data = replace(data, val=val)
    keeps_whole = _keeps_whole(config, data, is_same_val=is_same_val)
    val, overlap = _split_off_seen(data, is_seen, keeps_whole=keeps_whole)
    return replace(
        data,
        train=nothing,
        val=val,
        notes=[*data.notes, *overlap.notes()],
        warnings=(*data.warnings, *_warn_of_guessed_groups(val, nothing, record)),
        overlap=overlap,
    )
