"""Pairing the scans in one folder with the masks in another, by their names.

A file's *stem* is its path below its folder, without the extension.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

from common.data.folders import ANY_SUFFIX, describe_others, is_clutter, walk
from common.data.names import NameIndex
from common.errors import UsageError
from tensorflow_vnet.config import ORGANS, PROBABILITIES
from tensorflow_vnet.dataloading.task import NO_MASK, Case
from tensorflow_vnet.imaging.files import dicom, image_files, reading, volumes
from tensorflow_vnet.imaging.files.reading import FIRST_CHANNEL

ONLY_FOR_TWO_FOLDERS = "--missing-masks is for a folder of scans with a folder of masks."
_MASK_ENDING = re.compile(r"[_.-](seg|segmentation|masks?|labels?|gt|(ground_?)?truth)$", re.I)
_PREDICTION_ENDING = re.compile(r"[_.-](pred|prediction|seg|segmentation|masks?|labels?)$", re.I)
_SCAN_ENDING = re.compile(r"(_0000|[_.-](image|img))$", re.I)
_PART_ENDING = re.compile(r"(?<=mask)_\d+$", re.I)
_PHOTO_SUFFIXES = (".jpg", ".jpeg")
_MAX_CHANNELS = 10  # that are looked for, if their number is not known
_WORD_BORDER = re.compile(r"(?<=[ _.-])|(?=[ _.-])|(?<=\D)(?=\d)|(?<=\d)(?=\D)")


def _is_skipped(name: str) -> bool:
    """Return whether a name is that of clutter, or of a folder of predicted probabilities."""
    return is_clutter(name) or name.endswith(PROBABILITIES)


def index_by_stem(folder: Path, other_files: Counter[str] | None = None) -> dict[str, Path]:
    """Return the volumes, or else the images, below a folder by their stems. Count other files.

    The counts are added to `other_files`, if it is given.
    """
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Give a folder of scans or of images.")
    if other_files is None:
        other_files = Counter()
    files: dict[str, Path] = {}
    for name in volumes.list_files(folder, other_files, skips=_is_skipped):
        stem = volumes.strip_extension(name)
        if volumes.is_segmentation(Path(name)) and not _MASK_ENDING.search(stem):
            stem += "_seg"  # Slicer saves CASE.seg.nrrd beside CASE.nrrd
        if stem in files:
            raise UsageError(f"{files[stem]} and {folder / name} have the same name. Keep one.")
        files[stem] = folder / name
    return files


def _find_series_folders(folder: Path) -> dict[str, Path]:
    """Return the folders with DICOM files, by their paths below `folder`."""
    parents = dict.fromkeys(
        (folder / name).parent for name in walk(folder, ANY_SUFFIX, others=Counter())
    )
    return {str(path.relative_to(folder)): path for path in parents if dicom.is_series(path)}


def _index_by_folder(files: Mapping[str, Path]) -> dict[str, Path]:
    """Map the name of each subfolder to its mask, given the files by their stems.

    Where each has a single file, that is the mask. Else the folder is, with a file for each organ.
    """
    file_by_folder = {str(Path(stem).parent): file for stem, file in files.items()}
    has_organ_folders = any(name.endswith(ORGANS) for name in file_by_folder)
    if len(file_by_folder) == len(files) and not has_organ_folders:
        return file_by_folder
    return {name.removesuffix(f"/{ORGANS}"): file.parent for name, file in file_by_folder.items()}


class MaskFinder:
    """Finds a case's mask: of its name, with an ending such as _seg, or in a folder of its name."""

    def __init__(
        self, folder: Path, files: Mapping[str, Path], *, are_predictions: bool = False
    ) -> None:
        """Index the masks below `folder`, which `files` has by their stems.

        With `are_predictions`, they are a program's output, and may also have endings such as
        _pred.
        """
        ending = _MASK_ENDING
        if are_predictions:
            ending = _PREDICTION_ENDING
            # A .seg.nrrd keeps the overlaps that the plain mask beside it has lost.
            layered = {stem for stem, file in files.items() if volumes.is_segmentation(file)}
            files = {stem: file for stem, file in files.items() if f"{stem}_seg" not in layered}
        without_endings = {ending.sub("", stem): file for stem, file in files.items()}
        mask_counts = Counter(ending.sub("", stem) for stem in files)

        self._folder = folder
        self._are_predictions = are_predictions
        # Names that several masks have once their endings are cut off, and that none has exactly.
        self._ambiguous_names = {name for name, n in mask_counts.items() if n > 1} - set(files)
        self._mask_by_name = _index_by_folder(files) | without_endings | dict(files)  # last wins
        self._names = list(self._mask_by_name)
        self._index = NameIndex(self._names)

    def find(self, case_name: str) -> Path | None:
        """Return the mask of a case, trying its whole name first and then without its ending."""
        bare_name = _SCAN_ENDING.sub("", case_name)
        candidates = [case_name, bare_name]
        if self._are_predictions:  # they are named after scans, and the case may be after its mask
            bare_name = _MASK_ENDING.sub("", bare_name)
            candidates += [bare_name, bare_name + FIRST_CHANNEL]
        for candidate in candidates:
            position = self._index.find(candidate)
            if position is None:
                continue
            name = self._names[position]
            if name in self._ambiguous_names:
                raise UsageError(f"{self._folder} has several masks for {case_name}. Keep one.")
            return self._mask_by_name[name]
        return None


def find_channel_files(case: Case, max_channels: int = _MAX_CHANNELS) -> list[Path]:
    """Return the files of a scan's channels, which nnU-Net numbers _0000, _0001 and so on.

    Where the mask is numbered too, the numbers count cases and not channels, so there are none.
    """
    if case.mask.name.count(FIRST_CHANNEL) >= case.image.name.count(FIRST_CHANNEL):
        return []
    return [file for file in reading.find_channel_files(case.image, max_channels) if file.exists()]


def _describe_unpaired(title: str, files: Mapping[str, Path], paired: set[Path]) -> list[str]:
    """Return a note under `title` on the files that belong to no case, if there are any.

    A subfolder that has several of them and no other is named in their place.
    """
    # A file is also in use if its folder is, as a case's folder with a mask for each organ.
    unpaired = [stem for stem, path in files.items() if paired.isdisjoint({path, path.parent})]
    folder_sizes = Counter(map(posixpath.dirname, files))
    unpaired_counts = Counter(map(posixpath.dirname, unpaired))
    names = {}  # an ordered set
    for stem in unpaired:
        folder = posixpath.dirname(stem)
        is_whole_folder = folder and unpaired_counts[folder] == folder_sizes[folder] > 1
        key = folder if is_whole_folder else stem
        names[key] = f"all of {folder}/" if is_whole_folder else files[stem].name
    return [f"{title} ({len(unpaired)}): {', '.join(names.values())}"] if unpaired else []


def _are_images(files: Mapping[str, Path]) -> bool:
    return all(map(image_files.is_image, files.values()))


def _index_by_varying_words(files: Mapping[str, Path]) -> dict[str, str]:
    """Return the stems by what is left without the words that all names begin or end with.

    So 21_training pairs with 21_manual1, and image_7 with mask_7. A number is never cut in two.
    """
    names = [list(filter(None, _WORD_BORDER.split(posixpath.basename(stem)))) for stem in files]
    start = len(posixpath.commonprefix(names))
    end = len(posixpath.commonprefix([words[start:][::-1] for words in names]))
    return {
        posixpath.join(posixpath.dirname(stem), "".join(words[start : len(words) - end])): stem
        for stem, words in zip(files, names, strict=True)
    }


def _pair_by_varying_words(images: Mapping[str, Path], masks: Mapping[str, Path]) -> list[Case]:
    """Pair images with masks of other names, provided that every mask then has its image."""
    image_stems = _index_by_varying_words(images)
    mask_stems = _index_by_varying_words(masks)
    if len(masks) < 2 or not mask_stems.keys() <= image_stems.keys():
        return []
    return [
        Case(stem, images[stem], masks[mask_stems[words]])
        for words, stem in image_stems.items()
        if words in mask_stems
    ]


def _list_background_cases(
    images: Mapping[str, Path], paired: set[Path], drawn: list[Case]
) -> list[Case]:
    """Return a case without a mask for each scan that is not `paired`, as the `drawn` ones are."""
    cases = [Case(name, image, NO_MASK) for name, image in images.items() if image not in paired]
    are_numbered = len(find_channel_files(drawn[0])) > 1
    later_channels = {file for case in cases for file in find_channel_files(case)[1:]}
    return [case for case in cases if not (are_numbered and case.image in later_channels)]


def _index_photos_beside_masks(folder: Path) -> tuple[dict[str, Path], dict[str, Path]] | None:
    """Return a folder's JPEG files and its PNG files by their stems, if they share any.

    Such a folder holds photos with their masks, since a JPEG makes a poor mask.
    """
    photos = {}
    masks = {}
    for name in volumes.list_files(folder, Counter(), skips=_is_skipped):
        stem = volumes.strip_extension(name)
        if name.lower().endswith(_PHOTO_SUFFIXES) and stem not in photos:
            photos[stem] = folder / name
        elif name.lower().endswith(".png") and stem not in masks:
            masks[stem] = folder / name
        else:
            return None
    return (photos, masks) if masks.keys() & photos.keys() else None


def _index_scans_and_masks(
    image_folder: Path, mask_folder: Path, other_files: Counter[str]
) -> tuple[dict[str, Path], dict[str, Path]]:
    """Return the scans and the masks by their stems, and count the `other_files`."""
    is_one_folder = image_folder == mask_folder and image_folder.is_dir()
    if is_one_folder and (photos_and_masks := _index_photos_beside_masks(image_folder)):
        return photos_and_masks
    images = index_by_stem(image_folder, other_files)
    if _are_images(images) and (series := _find_series_folders(image_folder)):
        images = series
        other_files.clear()  # the slices were counted as files of unknown types
    masks = index_by_stem(mask_folder, other_files)
    named_as_masks = {stem: file for stem, file in masks.items() if _MASK_ENDING.search(stem)}
    # In a folder with both, an ending such as _seg tells the masks from the scans.
    if is_one_folder and 0 < len(named_as_masks) < len(masks):
        masks = named_as_masks
        images = {stem: file for stem, file in images.items() if stem not in masks}
    return images, masks


def _add_mask_parts(cases: list[Case], files: Mapping[str, Path]) -> list[Case]:
    """Give each case the images that continue its mask, as NAME_mask_1 does NAME_mask."""
    parts_by_mask: dict[Path, list[Path]] = defaultdict(list)
    for stem, file in files.items():
        first = files.get(_PART_ENDING.sub("", stem))
        if first and first != file and image_files.is_image(file):
            parts_by_mask[first].append(file)
    return [case._replace(more_masks=tuple(parts_by_mask[case.mask])) for case in cases]


def pair_folders(
    image_folder: Path, mask_folder: Path, channels: int, *, missing_masks: str = "skip"
) -> tuple[list[Case], list[str]]:
    """Return a case for each scan that has a mask, and notes on the files that are left out.

    `channels` is the number of channels of a scan, or 0 if that is not known. If `missing_masks` is
    "background", the scans without a mask are cases too.
    """
    other_files: Counter[str] = Counter()
    images, masks = _index_scans_and_masks(image_folder, mask_folder, other_files)
    finder = MaskFinder(mask_folder, masks)
    cases = []
    for name, image in images.items():
        if mask := finder.find(name):
            cases.append(Case(name, image, mask))
    notes = describe_others(other_files, "scans or masks")
    if not cases and _are_images(images):
        cases = _pair_by_varying_words(images, masks)
        if cases:
            notes.append(f"Masks are paired as {cases[0].mask.name} is with {cases[0].image.name}")
    if not cases:
        raise UsageError(f"no scan in {image_folder} has a mask of its name in {mask_folder}.")
    most_used, count = Counter(case.mask for case in cases).most_common(1)[0]
    if count > 1:  # it could be trained on and scored
        raise UsageError(f"{most_used} is the mask of {count} scans in {image_folder}. Keep one.")

    cases = _add_mask_parts(cases, images | masks)
    if joined := [part for case in cases for part in case.more_masks]:
        notes.append(f"{len(joined)} files such as {joined[0].name} are joined with their masks.")
    paired: set[Path] = set()
    for case in cases:
        paired |= {case.image, *case.masks, *find_channel_files(case, channels or _MAX_CHANNELS)}
    lone_masks = _describe_unpaired("Masks with no scan, left out", masks, paired)
    if missing_masks == "background":
        if lone_masks:  # their scans would be taught as empty
            raise UsageError(f"{lone_masks[0]}. With --missing-masks background, rename them.")
        notes += _describe_unpaired("Scans with no mask, taken as background", images, paired)
        cases += _list_background_cases(images, paired, cases)
        position_by_name = {name: position for position, name in enumerate(images)}
        return sorted(cases, key=lambda case: position_by_name[case.name]), notes
    if lone_scans := _describe_unpaired("Scans with no mask, left out", images, paired):
        notes += [*lone_scans, "If those are all background, pass --missing-masks background."]
    return cases, [*notes, *lone_masks]
