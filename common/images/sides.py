"""Which of the listed images train, and which are scored."""

import posixpath
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from common import watchdog
from common.data import copies, separation
from common.data.groups import Clues
from common.data.seen import Overlap, Seen
from common.data.separation import WAYS_ON, Examples, Mask
from common.errors import UsageError
from common.images.protocols import ClassifierConfig
from common.images.reading.decoding import BadImageError
from common.images.splits import ImageData, Split

DIVISION = ("val_fraction", "seed", "folder_rules", "score_seen")  # these divide one folder
_DEFAULT_VAL_FRACTION = 0.2
_LARGEST_SHARE = 0.6  # that groups may push the validation split to


def _values(first: Split, second: Split, item: int) -> copies.Values | None:
    """Return an image's brightness and, unless it is grey, its colours."""
    try:
        image = first.preview(item) if item < len(first) else second.preview(item - len(first))
    except BadImageError:
        return None  # it is reported where it is used
    image = image.convert("YCbCr")
    is_grey = np.ptp(image.getextrema()[1:]) <= 1
    return np.asarray(image)[..., : 1 if is_grey else 3]


def _clues(splits: Sequence[Split], classes: Sequence[str]) -> Clues:
    def paths(split: Split) -> list[str]:
        packed = split.columns.get("", [""] * len(split))
        return [posixpath.splitext(a or b)[0] for a, b in zip(packed, split.files, strict=True)]

    titles = dict.fromkeys(title for split in splits for title in split.columns if title)
    return Clues(
        [path for split in splits for path in paths(split)],
        [classes[label] for split in splits for label in split.labels.tolist()],
        {t: [cell for s in splits for cell in s.columns.get(t, [""] * len(s))] for t in titles},
    )


def examine(config: ClassifierConfig, data: ImageData, record: Seen) -> Examples:
    """Relate the images of both splits, the training split's first."""
    train, val = data.train, data.val
    contents = train.contents() + val.contents()

    def look(is_exact: bool) -> copies.Looks:
        if is_exact:
            return copies.unlooked(len(contents))
        reading = repr(train.reading)
        keys = [content and content + reading for content in contents]
        return copies.find(config.data or train.root, keys, partial(_values, train, val))

    clues = _clues([train, val], data.classes)
    return separation.examine(contents, clues, config.group_by, record, look, len(val) > 0)


def _held_out(
    config: ClassifierConfig, data: ImageData, examples: Examples, seen: Mask, record: Seen
) -> Mask:
    labels, share = data.train.labels, config.val_fraction or _DEFAULT_VAL_FRACTION
    if config.score_seen:
        units, nothing = examples.named_units(), np.zeros(len(labels), bool)
        return separation.hold_out(labels, units, nothing, nothing, share, config.seed)
    pinned, limit = examples.held_out_in(record), max(_LARGEST_SHARE, share + 0.1)
    # Data that is mostly the weights' former validation images is divided anew.
    pinned &= (pinned.mean() <= limit) & np.isin(labels, labels[~pinned])
    held = separation.hold_out(labels, examples.units, seen, pinned, share, config.seed)
    distinct = np.bincount(np.unique([labels, examples.originals], axis=1)[0])
    lost = np.flatnonzero((distinct > 1) & (np.bincount(labels, held) == 0))
    is_joined = len(np.unique(examples.units)) < len(labels)
    if len(lost) or (is_joined and not held.any()):
        label = lost[0] if len(lost) else labels[0]
        cause = "are one group, or copies of one another"
        if seen[labels == label].any():
            cause = "have trained the starting weights, or are related to some that have"
        raise UsageError(
            f"no image of {data.classes[label]!r} can be held out, since all {cause}. "
            f"{examples.groups.describe()}\nAdd other images. {WAYS_ON}."
        )
    if is_joined and (held & ~pinned).mean() > limit:
        raise UsageError(
            f"whole groups would put {held.mean():.0%} of the images into the validation split. "
            f"{examples.groups.describe()}\n{WAYS_ON}."
        )
    return held


def _keeps_whole(config: ClassifierConfig, data: ImageData, is_same_val: bool) -> bool:
    """A split that a figure is stated for stays whole, and so does one that a run has scored."""
    sizes = {"train": len(data.train), "val": len(data.val)}
    has_figure = config.expected and config.expected.examples == sizes
    return bool(config.score_seen or (len(data.val) and (has_figure or is_same_val)))


@watchdog.busy()
def divide(
    config: ClassifierConfig, data: ImageData, record: Seen, training: bool, scoring: bool = True
) -> ImageData:
    """Follow the data's own splits, or hold out a share, and leave what was seen out of the score.

    `record` is that of the weights. Outside a training, data with no splits is scored as a whole.
    """
    examples, pool, val, held_out = examine(config, data, record), data.train, data.val, None
    seen, scored = examples.seen_in(record), np.arange(len(pool) + len(val)) >= len(pool)
    holds_out = not len(val) and (config.val_fraction is not None or (training and scoring))
    if holds_out:
        scored = _held_out(config, data, examples, seen, record)
    elif not (len(val) or training):
        scored = ~seen if config.eval_split == "train" and seen.any() else ~scored
    trained = ~scored
    if training:
        seen |= examples.related_to(trained)
    if config.eval_split == "train":
        own = pool.subset(trained[: len(pool)]) if trained.any() else pool
        return replace(data, train=own, val=own, overlap=Overlap(scored=int(seen[trained].sum())))
    leaks, count = scored & seen, int((scored & seen).sum())
    if _keeps_whole(config, data, not training and examples.are_held_out(scored, record)):
        overlap = Overlap(scored=count)
    else:
        overlap, scored = Overlap(left_out=count), scored & ~seen
    if scoring and not scored.any():
        _refuse_empty(val if len(val) else pool, count, examples)
    val = val.subset(scored[len(pool) :]) if len(val) else pool.subset(scored)
    notes = examples.describe() if training or config.group_by else []
    if holds_out:
        held_out = {name: getattr(config, name) for name in DIVISION}
        held_out["val_fraction"] = config.val_fraction or _DEFAULT_VAL_FRACTION
        held_out["sha256"] = val.fingerprint(data.classes)
        notes.append(
            f"No val/ folder: holding out {len(val)} images, about the same share of each class"
        )
    train = pool.subset(trained[: len(pool)]).changed(units=examples.units[trained])
    return replace(
        data,
        train=train,
        val=val,
        notes=[*data.notes, *notes, *overlap.notes()],
        held_out=held_out,
        record=examples.record(trained | leaks, scored, record),
        overlap=overlap,
    )


def _refuse_empty(split: Split, seen: int, examples: Examples) -> None:
    if not seen:
        raise UsageError(
            f"{split.root} has no validation images. Add val/, or more images to a class."
        )
    groups = f" {examples.groups.describe()}" if examples.groups.joins_any else ""
    raise UsageError(
        f"all {seen} images to be scored in {split.root} are training data, copies of it, or from "
        f"its groups.{groups}\nGive other images to score. {WAYS_ON}."
    )
