"""The images and class names that a classifier's commands work on.

The *index* lists every image of --data with its labels and its split. A *manifest* describes stored
weights. A `Seen` record tells which images those weights were trained on. *Deep* files have more
than 8 bits per value.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from common import checkpoints, settings, watchdog
from common.data import fingerprints
from common.data.seen import NO_RECORD, Seen
from common.errors import UsageError
from common.images import class_lists, from_index, gone_files, unseen
from common.images.index import opening, storage, stored_runs
from common.images.index.record import Index
from common.images.index.request import BENCHMARK, SCORE, TRAIN, TRAIN_ONLY, Request
from common.images.predicting import choose_reading, find_output_names
from common.images.protocols import ClassifierConfig
from common.images.reading import inspection
from common.images.reading.contents import ImageFile
from common.images.reading.pixels import Reading
from common.images.splits import ImageData
from common.manifests import Manifest
from common.protocols import ProcessGroup
from common.run.weights import find_seen_record


def _is_multi_label(manifest: Manifest | None) -> bool:
    return bool(manifest and manifest.network.get("multi_label"))


def _says_multi_label(config: ClassifierConfig, manifest: Manifest | None) -> bool | None:
    """Return whether a table's cell may hold several labels, or None if nothing says.

    What the user or an earlier run has set counts first, and then how the weights were trained.
    """
    # `origins` says where each setting came from. "parent" is the run that made the weights.
    if config.origins.get("multi_label") in ("flags", "recipe", "parent"):
        return config.multi_label
    if _is_multi_label(manifest) or config.multi_label:
        return True
    return None  # nothing says, so the cells decide


def _find_weights(config: ClassifierConfig) -> Path | None:
    """Return the weights that the command starts from, unless they come from the hub."""
    for place in settings.get_starting_weights(config).values():
        if Path(place).exists():
            return Path(place)
    return None


def build_training_request(
    config: ClassifierConfig, manifest: Manifest | None, *, scoring: bool = True
) -> Request:
    """Return the request for a training's images.

    `manifest` is that of the weights that it starts from. Without `scoring`, no validation images
    are needed.
    """
    # A checkpoint in --out means that the run resumes, if it has stored its settings.
    resumed = checkpoints.find_manifest(config.out) if config.out else None
    if resumed and not resumed.has_settings:
        resumed = None
    if scoring:
        purpose = TRAIN
    elif config.out:
        purpose = TRAIN_ONLY
    else:  # only a benchmark has no folder for its results
        purpose = BENCHMARK
    return Request(
        config,
        purpose,
        choose_reading(config, resumed or manifest),
        weights=_find_weights(config),
        is_multi_label=_says_multi_label(config, resumed),
        resumed=resumed,
    )


def build_scoring_request(config: ClassifierConfig, manifest: Manifest | None) -> Request:
    """Return what is needed to score the weights of `manifest`."""
    return Request(
        config,
        SCORE,
        choose_reading(config, manifest),
        weights=_find_weights(config),
        classes=manifest.classes if manifest and manifest.classes else None,
        is_multi_label=_says_multi_label(config, manifest),
    )


def _choose_classes(request: Request, index: Index, earlier: Sequence[str]) -> list[str]:
    """Return the classes in the order of the outputs: --classes's, the network's or the index's.

    `earlier` has the classes of the run that resumes, or of the weights that are loaded.
    """
    classes = index.description.classes
    if request.resumed and set(classes) <= set(earlier):
        return class_lists.drop_unused(earlier)
    if request.config.classes:
        return class_lists.read_class_list(request.config.classes, {*classes, *earlier}).names
    if request.classes:
        return request.classes
    # Classes that are numbers are sorted by value (2 before 10), but the weights may have them in
    # another order, which wins.
    if classes != sorted(classes) and set(classes) <= set(earlier):
        return [name for name in earlier if name in set(classes)]
    return classes


def _choose_reading(request: Request, data: ImageData) -> Reading:
    """Return how to read the pixels, with the range of values that deep files are scaled from.

    A new training measures that range, unless --pixel-range gives it. Scoring keeps the range of
    the weights, and checks that the files fit it.
    """
    reading = request.reading
    if request.resumed:
        return reading
    if request.config.pixel_range:
        # `is_literal` reads deep files as early releases did. A new training drops that.
        return reading if request.purpose == SCORE else replace(reading, is_literal=False)
    if request.purpose != SCORE:
        sample = inspection.sample_deep_files(data.train.files, data.train.locate)
        return inspection.fit_range(reading, sample)
    for split in (data.train, data.val):
        inspection.check_range(reading, inspection.sample_deep_files(split.files, split.locate))
    return reading


def _warn_of_more_pages(data: ImageData) -> list[str]:
    """Return warnings about stacks and animations, of which only the first page is read."""
    files: list[ImageFile] = []
    for split in (data.train, data.val):
        # `facts` has a record for each file, from when it was first read.
        if split.facts is not None:
            files += map(split.file, np.flatnonzero(split.facts["has_more_pages"]).tolist())
    return inspection.describe_more_pages(files)


def require_one_label(index: Index) -> None:
    """Refuse an index in which an image may have several labels."""
    if index.description.is_multi_label:
        longest = max((row.labels for row in index.rows), key=len)
        raise class_lists.several_labels_error("the table", " ".join(longest))


def read_splits(request: Request, index: Index, manifest: Manifest | None) -> ImageData:
    """Return the index's readable images, among them any that the weights have seen."""
    config = request.config
    classes = _choose_classes(request, index, manifest.classes if manifest else ())
    training = request.purpose != SCORE
    data = from_index.make_splits(
        index, classes, request.reading, config.eval_split, training=training
    )
    reading = _choose_reading(request, data)
    if reading.pixel_range and not config.pixel_range and training:
        data.notes.append(f"Deep pixels are read with {reading.range_flag()}")
    data = from_index.drop_unreadable(
        data.read_as(reading), skips=config.skip_bad_files, resumes=bool(request.resumed)
    )
    return replace(data, warnings=(*data.warnings, *_warn_of_more_pages(data)))


def _check_trainable(data: ImageData, *, scoring: bool) -> ImageData:
    """Return the data, with a note on any classes that have no training images.

    Data with fewer than two classes to learn is refused, and so is data without validation images
    if the training is `scoring` its result.
    """
    counts = data.train.counts(len(data.classes))
    if not len(data.train):
        raise UsageError(f"{data.train.root} has no training images. Mark some rows as train.")
    if np.count_nonzero(counts) < 2:
        raise class_lists.one_class_error(data.train.root, data.classes[counts.argmax()])
    if scoring and not len(data.val):
        raise UsageError(
            f"{data.train.root} has no validation images. Add val/, more images to a class, or "
            "rows with the split val."
        )
    empty = [name for name, count in zip(data.classes, counts, strict=True) if not count]
    if not empty:
        return data
    note = f"{len(empty)} classes have no training images, such as {empty[0]!r}"
    return replace(data, notes=[*data.notes, note])


def _fill_outputs(config: ClassifierConfig, data: ImageData) -> ImageData:
    """Return the data with a class name for each of the --num-of-class outputs.

    Spare outputs get made-up names. Fewer outputs than classes are refused.
    """
    outputs = config.num_of_class or len(data.classes)
    if outputs < len(data.classes):
        raise UsageError(f"--num-of-class is {outputs}, but there are {len(data.classes)} classes.")
    return replace(data, classes=class_lists.add_unused(data.classes, outputs))


def _redivide(request: Request, index: Index, manifest: Manifest | None) -> Index | None:
    """Return the index with the validation images that an earlier release's run held out.

    Such a run held out single files, whatever their groups, and its division is repeated here.
    Returns None if the weights are not of such a run, or if it divided other images.
    """
    if not manifest or not stored_runs.was_divided_by_file(manifest) or request.is_for_an_index:
        return None
    # Two listings are tried: today's with no validation split, and release 0.1's.
    undivided = [row._replace(split="train") if row.split == "val" else row for row in index.rows]
    for listed in (
        replace(index, rows=undivided),
        stored_runs.rebuild_from_folders(index.root, manifest),
    ):
        if rows := stored_runs.repeat_hold_out(listed, manifest):
            # Both splits lie in the training folder.
            both = dict.fromkeys(("train", "val"), listed.description.folders.get("train", ""))
            return replace(listed, rows=rows, description=replace(listed.description, folders=both))
    return None


def _report(group: ProcessGroup, data: ImageData) -> None:
    for note in data.notes:
        group.info(note)
    for text in (*data.warnings, *data.overlap.warnings()):
        group.info(f"Warning: {text}")


def _require_same_on_all_ranks(group: ProcessGroup, data: ImageData) -> None:
    """Refuse to train unless all ranks have the same training images.

    Each machine prepares the data itself, and may know of another earlier split.
    """
    if group.size == 1:
        return
    digest = bytes.fromhex(data.train.fingerprint(data.classes))[:4]
    bits = np.unpackbits(np.frombuffer(digest, np.uint8)).astype(np.float64)
    # If the ranks agree, each bit of the digest sums to 0 or to the number of ranks.
    if not np.array_equal(group.all_reduce_sum(bits), bits * group.size):
        raise UsageError(
            "the machines have found different training images. Give them all the same data, or "
            "run prepare once and give its index.csv as --data."
        )


@watchdog.suspend_timeout()
def _load_for_training(
    request: Request, manifest: Manifest | None, *, takes_several: bool
) -> ImageData:
    """Read the splits, and keep images that the weights have seen out of the validation.

    With `takes_several`, an image may have several labels.
    """
    config = request.config
    index = opening.open_index(request)
    if not takes_several:
        require_one_label(index)
    record = find_seen_record(config, resumes=bool(request.resumed))
    # The weights' run held images out, but left no record of which.
    lacks_record = record is None and not request.resumed and manifest and manifest.held_out
    divided = _redivide(request, index, manifest) if lacks_record else None
    data = read_splits(request, divided or index, request.resumed or manifest)
    data = _check_trainable(data, scoring=request.purpose == TRAIN)
    if request.purpose == BENCHMARK:  # it keeps no weights
        return _fill_outputs(config, data)
    if lacks_record and not divided:
        data = replace(data, warnings=(*data.warnings, NO_RECORD))
    data = unseen.exclude_seen_from_validation(
        config, data, record or Seen(), resumes=bool(request.resumed)
    )
    data = replace(data, held_out=request.resumed.held_out if request.resumed else None)
    if config.out and request.data == config.out / storage.TABLE:
        # --data names the run's own index, which must not be written over.
        data = replace(data, is_in_run=True)
    data = _fill_outputs(config, data)
    if config.out and request.resumed and data.identity() != request.resumed.training.data:
        # The data differs from the run's, perhaps only by files that have gone since it began.
        began_with = fingerprints.read_file_list(config.out)
        data = gone_files.restore_identity(
            data, began_with, request.resumed, skips=config.skip_bad_files
        )
    return data


def load_for_training(
    config: ClassifierConfig,
    group: ProcessGroup,
    manifest: Manifest | None = None,
    *,
    scoring: bool = True,
    takes_several: bool = False,
) -> ImageData:
    """Return the images of --data for a training from the weights of `manifest`.

    A run that resumes gets the splits that it began with. Without `scoring`, no validation images
    are needed. Images with several labels are refused, unless the app `takes_several`.
    """
    request = build_training_request(config, manifest, scoring=scoring)
    data = _load_for_training(request, manifest, takes_several=takes_several)
    _require_same_on_all_ranks(group, data)
    _report(group, data)
    return data


@watchdog.suspend_timeout()
def _load_for_scoring(config: ClassifierConfig, manifest: Manifest | None) -> ImageData:
    """Return the data with the images to score as `val`, chosen by what the weights have seen."""
    request = build_scoring_request(config, manifest)
    index = opening.open_index(request)
    if not _is_multi_label(manifest):
        require_one_label(index)
    record = find_seen_record(config, resumes=False)
    # Whether the flags ask for the same validation images as the weights' run had.
    is_as_trained = config.val_fraction is None and config.eval_split != "test"
    divided = _redivide(request, index, manifest) if is_as_trained else None
    data = read_splits(request, divided or index, manifest)
    # The run's own division is restored, and no record tells of other seen images.
    if divided and record is None:
        return replace(data, val=data.train) if config.eval_split == "train" else data
    # `held_out` is set if the weights' run took its validation images out of its training folder.
    if record is None and manifest and manifest.held_out:
        data = replace(data, warnings=(*data.warnings, NO_RECORD))
    return unseen.select_for_scoring(config, data, record or Seen())


def load_for_scoring(
    config: ClassifierConfig,
    group: ProcessGroup,
    manifest: Manifest | None,
    outputs: int | None = None,
) -> ImageData:
    """Return the images of --data on which to score the weights of `manifest`, as `val`.

    If the network's number of `outputs` is given, there must be as many classes.
    """
    if outputs:
        find_output_names(config, manifest, outputs)  # it refuses a list of another length
    data = _fill_outputs(config, _load_for_scoring(config, manifest))
    _report(group, data)
    if outputs and len(data.classes) != outputs:
        raise UsageError(
            f"the network has {outputs} classes and {config.data} has {len(data.classes)}. "
            "Give --classes FILE, with the network's classes in order."
        )
    return data
