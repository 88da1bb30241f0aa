"""Telling which folder layout a task is kept in, and listing its cases.

*Literal* reading is that of early releases, which take each file as it is, without today's checks
and corrections.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from common import watchdog
from common.data.folders import list_entries, walk
from common.errors import UsageError
from tensorflow_vnet.config import INDEX, ORGANS, Config
from tensorflow_vnet.dataloading import (
    case_folders,
    dataset_json,
    dicom_task,
    image_tasks,
    names_file,
    pairing,
)
from tensorflow_vnet.dataloading.pairing import MaskFinder as MaskFinder
from tensorflow_vnet.dataloading.pairing import index_by_stem as index_by_stem
from tensorflow_vnet.dataloading.task import Case, Task, parse_labels
from tensorflow_vnet.imaging.files import dicom, image_files, volumes
from tensorflow_vnet.imaging.files.reading import Rules
from tensorflow_vnet.imaging.labels import NO_LABELS, Labels
from tensorflow_vnet.imaging.sequences import Channel


@watchdog.suspend_timeout()
def read(
    config: Config, trained: Labels = NO_LABELS, network_channels: Sequence[Channel] = ()
) -> Task:
    """List the task that --images and --masks, or else --data, name. No voxels are read.

    `trained` are the labels of the network that is to be scored on the task, if there is one.
    Without --modality, `network_channels` choose among a study's series or a case's files.
    """
    wanted = names_file.choose_labels(config, trained)
    if folders := _find_named_masks(config):
        _refuse_missing_masks(config)
        task = case_folders.read(config, folders, network_channels)
    elif config.masks:
        task = _read_images_and_masks(config, config.masks, wanted, network_channels)
    elif config.data:
        task = _read_data_folder(config, config.data, wanted, network_channels)
    else:
        raise UsageError(f"give --data DIR, a folder with a {INDEX}; or --images and --masks.")
    rules = Rules.from_config(config)
    task = image_tasks.expand_colour_name(task)
    task = image_tasks.follow_network_colours(task, [channel.name for channel in network_channels])
    labels = task.labels
    is_from_dataset_json = labels not in (NO_LABELS, wanted, parse_labels(config.labels))
    if wanted.synonyms and is_from_dataset_json:
        labels = names_file.merge_listed(wanted, labels, keep_values=bool(trained))
    elif wanted.synonyms:
        labels = wanted
    # A label called "ignore" marks unlabelled voxels, and is taken out of the list.
    if not rules.is_literal:
        labels = labels.separate_ignore_label()
    return replace(task, labels=labels, rules=rules)


def _find_named_masks(config: Config) -> list[case_folders.CaseFolder]:
    """Return the cases' folders if --mask-name is given, and refuse it for any other layout."""
    if not config.mask_name:
        return []
    top = config.data or config.masks
    is_one_folder = config.images == config.masks
    folders = []
    if top and top.is_dir() and is_one_folder:
        folders = case_folders.find(top, config.mask_name)
    if not folders:
        raise UsageError(
            f"--mask-name is for --data with a folder for each case, and no folder in {top} has a "
            f"scan beside a file called {config.mask_name}."
        )
    return folders


def _refuse_missing_masks(config: Config) -> None:
    """Refuse --missing-masks, for a layout in which it would have no effect."""
    if config.missing_masks != "skip":
        raise UsageError(pairing.ONLY_FOR_TWO_FOLDERS)


def _read_images_and_masks(
    config: Config, masks: Path, labels: Labels, network_channels: Sequence[Channel]
) -> Task:
    """List DICOM series with their structure sets, or else scans with masks of their names.

    Without --images, the masks stand in for the scans, which is enough to score predictions.
    """
    if not config.images:
        if masks.is_dir() and any(entry.is_dir() for entry in list_entries(masks)):
            raise UsageError(f"{masks} holds folders. Give --images too, to name the cases.")
        return _pair_by_name(config, masks, masks)
    structure_sets = _find_structure_sets(masks)
    if structure_sets:
        slices = dicom_task.list_files(config.images)
        if slices:
            _refuse_missing_masks(config)
            files = list(dict.fromkeys(slices + structure_sets))
            return dicom_task.read(config, config.images.name, files, labels, network_channels)
    if config.images == masks and masks.is_dir():
        folders = case_folders.find(masks)
        is_paired_by_name = any(folder.has_masks_named_after_scans for folder in folders)
        if len(folders) > 1 and not is_paired_by_name:
            _refuse_missing_masks(config)
            return case_folders.read(config, folders, network_channels)
    return _pair_by_name(config, config.images, masks)


def require_existing(data: Path) -> None:
    if not data.exists():
        raise UsageError(f"{data} does not exist. Give a task's folder.")


def _read_data_folder(
    config: Config, data: Path, labels: Labels, network_channels: Sequence[Channel]
) -> Task:
    """List a task by its dataset.json, as TotalSegmentator's folders, as DICOM or by folder."""
    require_existing(data)
    is_literal = Rules.from_config(config).is_literal
    if data.is_file():
        return dataset_json.read(data, is_literal=is_literal, missing_masks=config.missing_masks)
    children = sorted(data.glob("*"))
    for path in children:
        if path.name.lower() == INDEX:
            return dataset_json.read(
                path, is_literal=is_literal, missing_masks=config.missing_masks
            )
    _refuse_missing_masks(config)
    # In TotalSegmentator's layout, each case's folder has a subfolder of masks, ORGANS.
    organ_cases = [folder for folder in (data, *children) if (folder / ORGANS).is_dir()]
    if organ_cases:
        return _read_organ_folders(config, data.name, organ_cases)
    dicom_files = dicom_task.list_files(data) if data.is_dir() else []
    if dicom_files:
        return dicom_task.read(config, data.name, dicom_files, labels, network_channels)
    if folders := case_folders.find(data):
        return case_folders.read(config, folders, network_channels)
    raise UsageError(
        f"{data} has no {INDEX}, no DICOM files and no folders with a scan and its mask. Give a "
        "task's folder, or --images DIR --masks DIR. If each case has a folder, --mask-name says "
        "which of its files is the mask."
    )


def _find_structure_sets(masks: Path) -> list[Path]:
    """Return the DICOM files at --masks, or none if it holds masks of another format."""
    has_volumes = masks.is_dir() and any(walk(masks, volumes.SUFFIXES, others=Counter()))
    return [] if has_volumes else dicom_task.list_files(masks)


def _pair_by_name(config: Config, images: Path, masks: Path) -> Task:
    """List a folder of scans with a folder of masks, or one scan with its mask."""
    modalities = config.channel_names
    notes: list[str] = []
    if images.is_file() or dicom.is_series(images):
        cases = [Case(volumes.strip_extension(images.name), images, masks)]
    else:
        cases, notes = pairing.pair_folders(
            images, masks, len(modalities), missing_masks=config.missing_masks
        )
    is_own_mask = cases[0].image == cases[0].mask and image_files.is_image(cases[0].image)
    if is_own_mask and not config.predictions:
        raise UsageError(
            f"nothing tells the masks in {images} from the images. Put them into two folders, or "
            "end the masks' names in _mask."
        )
    # This counts nnU-Net's numbered files. Channels that --modality does not name are taken for
    # MRI.
    channels = len(pairing.find_channel_files(cases[0]))
    are_assumed = channels > 1 and not modalities
    task = Task(
        name=images.name,
        labels=parse_labels(config.labels),
        modalities=["MRI"] * channels if are_assumed else modalities,
        cases=cases,
        notes=notes,
        are_modalities_assumed=are_assumed,
    )
    return image_tasks.follow_split_folders(task)


def _find_only_scan(folder: Path) -> Path:
    """Return the file in a case's folder that is named after a modality, or else its only one."""
    paths = map(Path, list_entries(folder))
    files = [path for path in paths if path.name.lower().endswith(volumes.SUFFIXES)]
    named = [
        file for file in files if volumes.strip_extension(file.name).lower() in ("ct", "mr", "mri")
    ]
    scans = named or files
    if len(scans) != 1:
        raise UsageError(f"{folder} must hold one scan beside {ORGANS}, such as ct.nii.gz.")
    return scans[0]


def _read_organ_folders(config: Config, name: str, folders: list[Path]) -> Task:
    """List a task in TotalSegmentator's layout.

    Each case is a folder with its scan, and with a subfolder that has a mask for each organ.
    """
    cases = [Case(path.name, _find_only_scan(path), path / ORGANS) for path in folders]
    modalities = config.channel_names
    if not modalities and all(
        volumes.strip_extension(case.image.name).lower() == "ct" for case in cases
    ):
        modalities = ["CT"]
    return Task(name, parse_labels(config.labels), modalities, cases)
