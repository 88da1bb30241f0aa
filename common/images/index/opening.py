"""Getting the index that a command works on: the user's, a resuming run's, or a new one.

An *index* is the table of a data set's images, with a row for each. Its `description.folders` has
each split's folder. `request.resumed` is the manifest of the run that resumes, or None. A *shard*
is a tar or Parquet file that holds many images.
"""

import os
import re
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from common import settings
from common.data import folders
from common.errors import UsageError
from common.images.index import plain_folders, program, sharing, storage, stored_runs
from common.images.index.record import Index, Row, choose_scored_split
from common.images.index.request import (
    BENCHMARK,
    LABEL_SETTINGS,
    SCORE,
    SPLIT_SETTINGS,
    TRAIN_ONLY,
    Request,
)
from common.images.reading import inspection, survey
from common.images.reading.decoding import EXTENSIONS
from common.images.reading.pixels import Reading
from common.scratch import scratch_folder

_SHARD = re.compile(r".*?\.(?:tar|parquet)(?=/)", re.IGNORECASE)  # at the start of a row's file


def open_index(request: Request) -> Index:
    """Return the index of the requested data, which is made only once for all ranks.

    Its `facts` (each file's size, digest and so on) are up to date for the files that the command
    uses.
    """
    if request.config.data is None:
        raise UsageError("give --data DIR, a folder with the images.")
    index = sharing.make_once(request.key(), partial(_make_index, request))
    if request.purpose == BENCHMARK:  # no file has been read
        index = replace(index, facts=None)
    sources = request.digest_label_sources(index.root, index.description.folders)
    # With this digest of the label tables, a run can tell on resuming whether they changed.
    return replace(index, description=replace(index.description, label_sources=sources))


def _make_index(request: Request, folder: Path) -> Index:
    """Write the index into an empty folder, and return it.

    It is the first of these that applies: the index that --data names, that of the resuming run, a
    new one from prepare_images, or a plain listing of train/ and val/.
    """
    if request.is_for_an_index:
        index = _read_given(request)
    elif not request.data.is_dir():
        raise UsageError(
            f"--data {request.data} is not a folder. Give one with a folder for each class, an "
            "index.csv, or the images' folder with their table as --train-labels."
        )
    elif request.resumed and (index_of_run := _read_index_of_run(request)):
        index = index_of_run
    elif program.is_installed():
        return _prepare(request, folder)
    else:
        index = _list_plain_folders(request)
    index = _update_facts(request, _locate_shards(index))
    storage.write(folder, index)
    if index.members:
        storage.write_members(folder, index.members)
    return index


def _prepare(request: Request, folder: Path) -> Index:
    """Have prepare_images write a new index into the folder, and return it."""
    options = request.collect_options()
    if request.classes:
        # The classes of the network to score are passed in a file, parted by NUL characters.
        options["network_classes"] = folder / "classes.txt"
        options["network_classes"].write_bytes(os.fsencode("\0".join(request.classes)))
    return program.prepare(options, folder)


def _find_preparation_flags(request: Request) -> list[str]:
    """Return the flags that only prepare_images reads, and that differ from their defaults."""
    flags = []
    for name in (*LABEL_SETTINGS, *SPLIT_SETTINGS):
        default = getattr(type(request.config), name)
        if getattr(request.config, name) != default:
            flags.append(settings.flag(name))
    return flags


def _read_given(request: Request) -> Index:
    """Read the index that --data names or, if that is gone, the copy in the resuming run."""
    if flags := _find_preparation_flags(request):
        raise UsageError(f"{flags[0]} has no effect beside an index. Pass it to prepare instead.")
    path = request.data
    if request.resumed and request.config.out and not path.exists():
        path = request.config.out / storage.TABLE
    index = storage.read(path)
    if not index.root.is_dir():
        raise UsageError(
            f"the images of {path} were in {index.root}, which is gone. Write their present folder "
            f'as "data" into {path.with_name(storage.DESCRIPTION)}.'
        )
    return replace(index, page=b"")  # it may show other rows than the corrected table has


def _list_plain_folders(request: Request) -> Index:
    """List train/ and val/ without prepare_images, and refuse data that would need it.

    `program.require` raises an error here, which says that its argument needs prepare_images.
    """
    config = request.config
    needed = ["train"] if request.purpose in (TRAIN_ONLY, BENCHMARK) else ["train", "val"]
    if request.purpose == SCORE:
        needed = [config.eval_split]
    index = plain_folders.list_folders(request.data, needed)
    if flags := _find_preparation_flags(request):
        program.require(flags[0])
    if index is None:
        program.require(f"The layout of {request.data}")
    assert index
    note = f"{program.NAME} is not installed, so only exact copies of training images are noticed"
    return replace(index, description=replace(index.description, notes=[note]))


def _read_index_of_run(request: Request) -> Index | None:
    """Return the index of the run that resumes, or None if the data must be prepared anew.

    It must be if the label tables have changed, or if the run has finished its epochs and new files
    have been added. The run then compares the new index with the files that it began with.
    """
    run = request.config.out
    assert run
    if not (run / storage.TABLE).exists():
        return _migrate(request, run)
    index = replace(storage.read(run / storage.TABLE), root=request.data)
    sources = request.digest_label_sources(index.root, index.description.folders)
    if sources != index.description.label_sources:
        return None
    added = _find_added(index)
    assert request.resumed
    # `training.epoch` is the last finished epoch, counted from 0.
    has_ended = request.resumed.training.epoch + 1 >= request.resumed.settings["epochs"]
    return None if added and has_ended else _add_note_on_new_files(added, index)


def _find_added(index: Index) -> list[str]:
    """Return the images or shards in the splits' folders that the index does not know."""
    is_packed = _has_shards(index)
    listed = {_get_file_on_disk(row) if is_packed else row.file for row in index.rows}
    suffixes = tuple({os.path.splitext(name)[1] for name in listed} if is_packed else EXTENSIONS)
    added = []
    for folder in sorted(set(index.description.folders.values())):
        if (index.root / folder).is_dir():
            names = folders.walk(index.root / folder, suffixes, others=Counter(), loops=[])
            paths = (os.path.join(folder, name) for name in names)
            added += [path for path in paths if path not in listed]
    return added


def _add_note_on_new_files(added: list[str], index: Index) -> Index:
    """Return the index with a note that the run does not use the `added` files, if any."""
    if not added:
        return index
    note = (
        f"The run keeps the images that it began with. It does not use {len(added)} other files "
        f"in {index.root}, such as {added[0]}; to train on new ones, choose another --out."
    )
    description = replace(index.description, notes=[*index.description.notes, note])
    return replace(index, description=description)


def _migrate(request: Request, run: Path) -> Index | None:
    """Return the index of a run of an earlier release, or None if it must be prepared anew."""
    manifest = request.resumed
    assert manifest
    index = stored_runs.rebuild_from_file_list(run, request.data, manifest)
    if index is None:
        # Only release 0.1 listed no files, and its runs are read with `score_seen` on.
        return _migrate_first_release(request) if manifest.settings["score_seen"] else None
    # The calibration split was made of whole groups, so the groups must be found again.
    has_calibration_split = any(map(manifest.settings.get, ("keep_probe", "calibrate")))
    if has_calibration_split and program.is_installed():
        groups = {row.file: row.group for row in _try_to_prepare(request, TRAIN_ONLY)}
        rows = [row._replace(group=groups.get(row.file, "")) for row in index.rows]
        index = replace(index, rows=rows)
    return _add_note_on_new_files(_find_added(index), index)


def _migrate_first_release(request: Request) -> Index | None:
    """Rebuild the index of a run of release 0.1, which stored no list of its files.

    Return None if the run's validation split cannot be reproduced.
    """
    assert request.resumed
    index = stored_runs.rebuild_from_folders(request.data, request.resumed)
    rows: list[Row] | None = index.rows
    # `held_out` is set if the run took its validation images out of the training folder.
    if request.resumed.held_out:
        rows = stored_runs.repeat_hold_out(index, request.resumed)
        split_folders = dict.fromkeys(("train", "val"), index.description.folders["train"])
        index = replace(index, description=replace(index.description, folders=split_folders))
    elif request.config.val_labels:
        rows = [row for row in index.rows if row.split == "train"]
        rows += _try_to_prepare(replace(request, classes=index.description.classes), SCORE)
    return replace(index, rows=rows) if rows else None


def _try_to_prepare(request: Request, purpose: str) -> list[Row]:
    """Return the rows that prepare_images lists for `purpose`, or [] if it refuses the data.

    This is for an old run, whose split is known: options that shape a new split are turned off.
    """
    config = replace(request.config, group_similar=False, val_fraction=None, score_seen=False)
    with scratch_folder() as scratch:
        try:
            return _prepare(replace(request, config=config, purpose=purpose), scratch).rows
        except UsageError:
            return []


def _get_file_on_disk(row: Row) -> str:
    """Return the shard that holds a row's image, or else the image's file."""
    shard = _SHARD.match(row.file)
    return shard[0] if shard else row.file


def _has_shards(index: Index) -> bool:
    """Whether any image lies in a shard. A folder may also have a name that ends in .tar."""
    matches = (_SHARD.match(row.file) for row in index.rows)
    shards = {match[0] for match in matches if match}
    return any((index.root / shard).is_file() for shard in shards)


def _locate_shards(index: Index) -> Index:
    """Return the index with the places of its images in their shards, if it has any."""
    members = program.locate_members(index.root) if _has_shards(index) else None
    return replace(index, members=members)


def _choose_used_splits(request: Request, index: Index) -> set[str]:
    """Return the splits whose files the command reads."""
    scored = choose_scored_split(index.splits(), request.config.eval_split)
    if request.purpose != SCORE or request.config.eval_split == "train":
        return {"train", scored}
    # Data that has no split to score is scored whole, and its rows are all marked train.
    return {scored} if scored in index.splits() else {"train"}


def _update_facts(request: Request, index: Index) -> Index:
    """Return the index with fresh facts (size, digest and so on) of the files that are used.

    Only files that have changed since the index was written are read again.
    """
    if request.purpose == BENCHMARK:
        return index
    splits = _choose_used_splits(request, index)
    used = [item for item, row in enumerate(index.rows) if row.split in splits and row.is_listed]
    names = [index.rows[item].file for item in used]
    images = survey.Images(index.root, index.members, request.reading)
    # Decode as when the index was made. Otherwise, files of over 8 bits need a range of values.
    if stored := index.description.reading:
        images = replace(images, reading=Reading.from_stored(stored))
    elif not request.reading.pixel_range:
        files = inspection.sample_deep_files(names, images.file)
        images = replace(images, reading=inspection.fit_range(request.reading, files))
    facts = np.zeros(len(index.rows), survey.FACTS) if index.facts is None else index.facts.copy()
    facts[used] = survey.survey(images, names, earlier=survey.Surveyed(names, facts[used]))
    return replace(index, facts=facts)
