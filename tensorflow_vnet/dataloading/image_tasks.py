"""What a task of images leaves to its files: its labels' colours, its channels and its split."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from common.errors import UsageError
from common.manifests import Manifest
from tensorflow_vnet.dataloading import mask_conventions
from tensorflow_vnet.dataloading.cases import NO_FOREGROUND, map_cases, sample_evenly
from tensorflow_vnet.dataloading.mask_conventions import VOID
from tensorflow_vnet.dataloading.task import Case, Task, create_numbered_labels
from tensorflow_vnet.imaging.files import image_files, image_masks
from tensorflow_vnet.imaging.files.image_files import WHITE
from tensorflow_vnet.imaging.files.image_masks import BLACK_COLOUR, WHITE_COLOUR, Content
from tensorflow_vnet.imaging.files.volumes import BadFileError
from tensorflow_vnet.imaging.labels import Labels, fold_name

_MAX_SAMPLED_CASES = 64
_NAMES_OF_COLOUR = ("rgb", "colour", "color")  # for all three channels at once
_TRAINING_FOLDERS = {"train", "training"}
_VALIDATION_FOLDERS = {"val", "valid", "validation"}
_TEST_FOLDERS = {"test", "testing"}


def has_image_masks(cases: Sequence[Case]) -> bool:
    """Return whether the cases have masks, all of which are image files."""
    masks = [mask for case in cases for mask in case.masks]
    return bool(masks) and all(map(image_files.is_image, masks))


def _inspect_masks(cases: Sequence[Case]) -> list[Content]:
    """Return the content of the masks that can be read, or raise the first error if none can."""
    drawn = [case for case in cases if case.masks]
    results = list(map_cases(lambda case: image_masks.inspect(case.mask), drawn))
    contents = [result for result in results if isinstance(result, Content)]
    errors = [result for result in results if isinstance(result, BadFileError)]
    if errors and not any(len(content.colours) > 1 for content in contents):
        raise errors[0]
    return contents


def _number_grey_levels(contents: Sequence[Content]) -> set[int]:
    """Return the labels' values. Masks of 0 and 1 beside masks of 0 and 255 have one label."""
    levels_by_mask = [set(content.levels or ()) - {0} for content in contents]
    values = set().union(*levels_by_mask)
    is_binary = all(len(levels) <= 1 for levels in levels_by_mask)
    if values and is_binary and values <= set(image_masks.FOREGROUND_LEVELS):
        return {max(values)}
    return values


def _find_background(contents: Sequence[Content]) -> str:
    """Return the background's colour: black if any mask has it, and else the commonest one."""
    counts: Counter[str] = Counter()
    for content in contents:
        counts.update(dict(zip(content.colours, content.counts, strict=True)))
    return BLACK_COLOUR if BLACK_COLOUR in counts else counts.most_common(1)[0][0]


def _find_shared_palette(contents: Sequence[Content]) -> dict[int, str] | None:
    """Return the colour of each index, if all masks have one palette that starts at the background.

    Programs that shrink a PNG give each file a palette of its own, whose indices mean nothing.
    """
    if all(content.indices is None for content in contents):
        return None
    pairs = {(0, _find_background(contents))}
    for content in contents:
        if content.indices is not None:
            pairs |= set(zip(content.indices, content.colours, strict=True))
        elif content.levels != [0]:
            return None
    palette = dict(pairs)
    return palette if len(pairs) == len(set(palette.values())) else None


def _assign_colours(contents: Sequence[Content], labels: Labels) -> dict[int, str]:
    """Return the colour of each value: the labels' values in order or, without labels, 1, 2, ...

    The order is that of blue, then green, then red, in which red comes before green and blue.
    """
    background = _find_background(contents)
    colours = {colour for content in contents for colour in content.colours} - {background}
    ordered = sorted(colours, key=lambda colour: bytes.fromhex(colour[1:])[::-1])
    takes_any_value = not labels or labels.synonyms.label_for_the_rest
    values = range(len(ordered) + 1) if takes_any_value else labels.list_declared_values()
    if len(values) != len(ordered) + 1:
        raise UsageError(
            f"the masks have {len(ordered)} colours beside the background ({', '.join(ordered)}), "
            f"and there are {len(values) - 1} labels. Name each colour, as in "
            f"--labels '{ordered[0]}=NAME,...'."
        )
    return dict(zip(values, [background, *ordered], strict=True))


def _list_values_by_mask(contents: Sequence[Content]) -> list[set[int]]:
    """Return each mask's values but 0: its indices into a shared palette, or its grey levels."""
    if _find_shared_palette(contents):
        return [set(content.indices or ()) - {0} for content in contents]
    return [set(content.levels or ()) - {0} for content in contents]


def _find_void(contents: Sequence[Content], labels: Labels) -> int | None:
    """Return the value of the pixels that nobody has labelled, unless the labels give it a use."""
    is_taken = VOID in labels.list_declared_values() or labels.synonyms.label_for_the_rest
    if labels.ignore is not None or is_taken:
        return labels.ignore
    return VOID if mask_conventions.has_void(_list_values_by_mask(contents)) else None


def mark_void(task: Task) -> Task:
    """Return a task that has a network's labels with the void value of its masks, if any."""
    if not has_image_masks(task.cases):
        return task
    void = _find_void(_inspect_masks(task.cases), task.labels)
    return replace(task, labels=replace(task.labels, ignore=void))


def _refuse_numbered_objects(contents: Sequence[Content], labels: Labels, origin: Path) -> None:
    """Refuse instance masks, unless the user has said what their values stand for."""
    is_settled = len(labels) > 2 or labels.synonyms.merges_values
    if not is_settled and mask_conventions.are_objects_numbered(_list_values_by_mask(contents)):
        raise UsageError(
            f"the masks in {origin} seem to give each object a number, and this network finds "
            "classes. To take all objects as one label, give a --names-file with the line object: "
            '["*"]. If the values are classes, name them with --labels.'
        )


def _are_told_by_colour(contents: Sequence[Content], labels: Labels) -> bool:
    """Return whether masks have colours, or a palette of greys that are not the labels' values."""
    if any(content.levels is None for content in contents):
        return True
    has_grey_palette = any(content.indices not in (None, content.levels) for content in contents)
    undeclared = _number_grey_levels(contents) - {*labels.list_declared_values()}
    return has_grey_palette and len(labels) > 2 and bool(undeclared)


def complete_labels(cases: Sequence[Case], labels: Labels) -> Labels:
    """Return the labels with their colours and void value. If `labels` is empty, they are found."""
    if labels.colours:
        return labels
    contents = _inspect_masks(cases)
    origin = next(case.mask.parent for case in cases if case.masks)
    _refuse_numbered_objects(contents, labels, origin)
    void = _find_void(contents, labels)
    colours: dict[int, str] = {}
    if _are_told_by_colour(contents, labels):
        colours = _find_shared_palette(contents) or _assign_colours(contents, labels)
    values = set(colours) or _number_grey_levels(contents)
    if not labels:
        if not values:
            raise UsageError(NO_FOREGROUND)
        labels = create_numbered_labels(values - {void}, origin)
    elif len(labels) == 2 and values == {WHITE} and WHITE not in labels.list_declared_values():
        colours = {0: BLACK_COLOUR, labels.values[1]: WHITE_COLOUR}
    return replace(labels, ignore=void, colours=tuple(sorted(colours.items())))


@dataclass(frozen=True)
class _StoredColours:
    """The key of a checkpoint's manifest that has the colour of each of its labels' values."""

    label_colours: dict[str, str] | None = None


def require_same_colours(labels: Labels, manifest: Manifest, run: Path) -> None:
    """Refuse to resume a run if its masks' colours would now stand for other labels."""
    stored = manifest.read_part(_StoredColours).label_colours
    if stored != labels.to_manifest().get("label_colours"):
        raise UsageError(
            f"{run} holds a run in which the masks' colours stood for other labels. Restore its "
            "--labels to resume it, or choose another --out."
        )


def describe_masks(task: Task) -> list[str]:
    """Return lines on which colour is taken for which label, and on the void value."""
    labels = task.labels
    colours = dict(labels.colours)
    names = dict(zip(labels.values, labels.names, strict=True)) | labels.synonyms.label_by_value
    entries = [f"{colours[value]}={name}" for value, name in names.items() if value in colours]
    lines = [f"The masks' colours are taken as --labels '{','.join(entries)}'"] if entries else []
    if labels.ignore == VOID and has_image_masks(task.cases):
        lines.append(
            f"Pixels of the value {VOID} are void, so they neither train nor score. If they are a "
            f"label, name it in --labels, as {VOID}=NAME."
        )
    return lines


def _number_channels(count: int) -> list[str]:
    return [f"channel {number}" for number in range(count)]


def _name_channels(case: Case) -> list[str]:
    """Return the names of an image's channels. Three equal colours are one grey channel."""
    scan = case.source.read()
    assert scan.image_info
    count = scan.voxels.shape[3]
    if scan.image_info.is_colour and count == len(image_files.COLOUR_CHANNELS):
        has_colour = np.ptp(scan.voxels, axis=3).any()
        return list(image_files.COLOUR_CHANNELS if has_colour else [image_files.GREY_CHANNEL])
    if count == 1:
        return [image_files.GREY_CHANNEL]
    return _number_channels(count)


def expand_colour_name(task: Task) -> Task:
    """Return the task with red, green and blue in place of a single channel called RGB."""
    if len(task.modalities) == 1 and fold_name(task.modalities[0]) in _NAMES_OF_COLOUR:
        return replace(task, modalities=list(image_files.COLOUR_CHANNELS))
    return task


def _select_by_folder(cases: Sequence[Case], folders: set[str]) -> list[Case]:
    """Return the cases that lie in a top folder of one of these names."""
    return [case for case in cases if case.name.partition("/")[0].lower() in folders]


def follow_split_folders(task: Task) -> Task:
    """Return a task of images in the folders train/ and val/ with that split as its own.

    The images in test/ are left out, or stand in for val/ if there is none.
    """
    train = _select_by_folder(task.cases, _TRAINING_FOLDERS)
    val = _select_by_folder(task.cases, _VALIDATION_FOLDERS)
    test = _select_by_folder(task.cases, _TEST_FOLDERS)
    is_split = train and (val or test) and len(train + val + test) == len(task.cases)
    if not (is_split and image_files.is_image(task.cases[0].image)):
        return task
    if val and test:
        note = f"The {len(test)} test images are left out. To score them, give eval their folders."
        task = replace(task, notes=[*task.notes, note])
    return replace(task, cases=train + (val or test), validation=val or test)


def follow_network_colours(task: Task, network_channels: Sequence[str]) -> Task:
    """Return a task of images in grey or in colour, as a trained network takes them.

    A task that names its channels keeps them, and so does one of TIFF stacks, which may have more.
    """
    if task.modalities or not image_files.are_photo_channels(network_channels):
        return task
    first = task.cases[0].image
    if not image_files.is_image(first) or image_files.has_more_than_a_photo(first):
        return task
    return replace(task, modalities=list(network_channels))


def complete_channels(task: Task) -> Task:
    """Return a task of images with its channels named. They are in colour if any image is."""
    first = task.cases[0]
    if not image_files.is_image(first.image):
        return task
    if task.modalities and not task.are_modalities_assumed:
        return task
    file_count = max(len(task.modalities), 1 + len(first.channels))
    if file_count > 1:
        return replace(task, modalities=_number_channels(file_count), are_modalities_assumed=False)
    results = map_cases(_name_channels, sample_evenly(task.cases, _MAX_SAMPLED_CASES))
    names = [result for result in results if not isinstance(result, BadFileError)]
    return replace(task, modalities=max(names, key=len, default=[image_files.GREY_CHANNEL]))
