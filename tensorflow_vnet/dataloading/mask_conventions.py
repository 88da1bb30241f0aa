"""Two conventions of image masks in which a value is no label: void pixels, and numbered objects.

Each function takes the set of values of each mask, without the background's.
"""

from collections.abc import Sequence

VOID = 255  # in Pascal VOC, Cityscapes and their like: borders, and whatever nobody has labelled
_MAX_SPARSE_VALUE = 32  # up to which values are class numbers, however few of them are in use
_MIN_OBJECTS = 6  # in the fullest mask
_MIN_OBJECT_COUNTS = 3  # different ones, among the masks
_MIN_NUMBERED_SHARE = 0.9  # of the masks that are not empty


def has_void(values_by_mask: Sequence[set[int]]) -> bool:
    """Return whether 255 stands beside class numbers, and not beside greys such as 128."""
    if not any(VOID in values and len(values) > 1 for values in values_by_mask):
        return False
    others = set().union(*values_by_mask) - {VOID}
    highest = max(others)
    return highest < VOID - 1 and highest <= max(_MAX_SPARSE_VALUE, 2 * len(others))


def are_objects_numbered(values_by_mask: Sequence[set[int]]) -> bool:
    """Return whether each mask counts its own objects from 1, as instance masks do.

    Masks of classes have the same values, or else leave gaps where a class is absent.
    """
    drawn = [values for values in values_by_mask if values]
    counts = [len(values) for values in drawn if max(values) == len(values)]
    if len(set(counts)) < _MIN_OBJECT_COUNTS or max(counts) < _MIN_OBJECTS:
        return False
    return len(counts) >= _MIN_NUMBERED_SHARE * len(drawn)
