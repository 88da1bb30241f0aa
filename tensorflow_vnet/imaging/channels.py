"""Matching the channels of some data to those of a network, by their names.

Names are compared *folded*: without letter case, separators and synonyms such as T1ce for T1c.
"""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from common.errors import UsageError
from common.files import read_text
from tensorflow_vnet.config import INDEX
from tensorflow_vnet.imaging.files.image_files import are_colours
from tensorflow_vnet.imaging.labels import fold_name
from tensorflow_vnet.imaging.sequences import fold_channel_name

# These do not tell one channel from another: this app's default, nnU-Net's normalisations, numbers.
_GENERIC = re.compile(r"mri?|grey|zscore|nonorm|rescaleto\w+|rgbto\w+|(channel)?\d*")
_INDEX_DEPTH = 2  # a task's scans lie in its folder, or in one such as imagesTs


def _is_generic(name: str) -> bool:
    return bool(_GENERIC.fullmatch(fold_name(name)))


def parse_index_names(index: Mapping[str, Any]) -> list[str]:
    """Return the channels that a dataset.json lists. Its keys must be in lower case."""
    names = index.get("modality") or index.get("channel_names") or {}
    return [names[key].strip() for key in sorted(names, key=int)]


def read_names_beside(scan: Path) -> list[str]:
    """Return the channels by the dataset.json of the task that a scan lies in, if there is one."""
    for folder in scan.absolute().parents[:_INDEX_DEPTH]:
        if (folder / INDEX).is_file():
            try:
                index = json.loads(read_text(folder / INDEX))
                return parse_index_names({key.strip().lower(): index[key] for key in index})
            except (AttributeError, RecursionError, TypeError, ValueError) as error:
                raise UsageError(
                    f"{folder / INDEX} should name the channels of {scan.name}, but cannot be "
                    f"read ({error}). Mend it, or name the channels yourself."
                ) from error
    return []


def align(wanted: Sequence[str], given: Sequence[str]) -> tuple[int, ...]:
    """For each wanted channel, return the index of the given one that has its name.

    The channels that have no such match, or a generic name, pair up in order.
    """
    unused = list(range(len(given)))
    matches = {}
    for position, name in enumerate(wanted):
        folded = fold_channel_name(name)
        namesakes = [index for index in unused if fold_channel_name(given[index]) == folded]
        # A network may take both PET and SUV, so an exact name comes before a synonym.
        namesakes.sort(key=lambda index: fold_name(given[index]) != fold_name(name))
        if namesakes and not _is_generic(name):
            matches[position] = namesakes[0]
            unused.remove(namesakes[0])
    for position in range(len(wanted)):
        if position not in matches:
            matches[position] = unused.pop(0)
    return tuple(matches[position] for position in range(len(wanted)))


def find_order(network: Sequence[str], data: Sequence[str]) -> tuple[int, ...]:
    """Return the index of the data's channel for each of the network's, or refuse the data.

    Both arguments list channel names. With a single channel the names may differ, since it cannot
    be in the wrong place and one MRI sequence goes by many names.
    """
    description = f"the network takes {', '.join(network)}, and the data has {', '.join(data)}."
    if are_colours(network) and are_colours(data):  # under any of their names
        return tuple(range(len(network)))
    if len(network) != len(data):
        raise UsageError(description)
    order = align(network, data)
    for name, index in zip(network, order, strict=True):
        is_unnamed = _is_generic(name) or _is_generic(data[index])
        is_same = fold_channel_name(name) == fold_channel_name(data[index])
        if len(network) > 1 and not is_unnamed and not is_same:
            raise UsageError(f"{description} If they mean the same, give them the network's names.")
    return order
