"""What a task of images leaves to its files: its labels' colours, its channels and its split."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from common.errors import UsageError
from tensorflow_vnet.dataloading.cases import NO_FOREGROUND, map_cases, sample_evenly
from tensorflow_vnet.dataloading.task import Case, Task, create_numbered_labels
from tensorflow_vnet.imaging.files import image_files, image_masks
from tensorflow_vnet.imaging.files.image_masks import BLACK_COLOUR, WHITE_COLOUR, Content
from tensorflow_vnet.imaging.files.volumes import BadFileError
from tensorflow_vnet.imaging.labels import Labels, fold_name

_MAX_SAMPLED_CASES = 64
_NAMES_OF_COLOUR = ("rgb", "colour", "color")  # for all three channels at once
_VALIDATION_FOLDERS = ("val", "valid", "validation", "test")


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
    values = labels.list_declared_values() if labels else range(len(ordered) + 1)
    if len(values) != len(ordered) + 1:
        raise UsageError(
            f"the masks have {len(ordered)} colours beside the background ({', '.join(ordered)}), "
            f"and there are {len(values) - 1} labels. Name each colour, as in "
            f"--labels '{ordered[0]}=NAME,...'."
        )
    return dict(zip(values, [background, *ordered], strict=True))


def complete_labels(cases: Sequence[Case], labels: Labels) -> Labels:
    """Return the labels with the colours that show them. If `labels` is empty, they are found."""
    if labels.colours:
        return labels
    contents = _inspect_masks(cases)
    origin = next(case.mask.parent for case in cases if case.masks)
    if any(content.levels is None for content in contents):
        colours = _find_shared_palette(contents) or _assign_colours(contents, labels)
        labels = labels or create_numbered_labels(colours, origin)
        return replace(labels, colours=tuple(sorted(colours.items())))

    values = _number_grey_levels(contents)
    if not labels:
        if not values:
            raise UsageError(NO_FOREGROUND)
        return create_numbered_labels(values, origin)
    declared = labels.list_declared_values()
    if len(labels) == 2 and values == {image_files.WHITE} and image_files.WHITE not in declared:
        return replace(labels, colours=((0, BLACK_COLOUR), (labels.values[1], WHITE_COLOUR)))
    return labels


def describe_colours(labels: Labels) -> list[str]:
    """Return a line that says which colour is taken for which label, if masks have colours."""
    colours = dict(labels.colours)
    pairs = zip(labels.values, labels.names, strict=True)
    entries = [f"{colours[value]}={name}" for value, name in pairs if value in colours]
    return [f"The masks' colours are taken as --labels '{','.join(entries)}'"] if entries else []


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


def follow_split_folders(task: Task) -> Task:
    """Return a task of images in the folders train/ and val/ with that split as its own."""
    tops = [case.name.partition("/")[0].lower() for case in task.cases]
    is_split = any(set(tops) == {"train", name} for name in _VALIDATION_FOLDERS)
    if not (is_split and image_files.is_image(task.cases[0].image)):
        return task
    train = [case for case, top in zip(task.cases, tops, strict=True) if top == "train"]
    val = [case for case, top in zip(task.cases, tops, strict=True) if top != "train"]
    return replace(task, cases=train + val, validation=val)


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
