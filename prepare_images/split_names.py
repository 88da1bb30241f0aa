"""The words that stand for the splits, in the names of folders and shards and in tables."""

import re

from common.images.index.plain_folders import VAL_NAMES

NAMES = {
    "train": ("train", "training", "trainset", "trainingset", "trainval", "trn"),
    "val": (*VAL_NAMES, "valset", "validset", "validationset", "dev", "eval", "evaluation"),
    "test": ("test", "testing", "testset", "tst"),
}
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def parse_split_name(name: str) -> str | None:
    """Return the split for which the whole name is a word, such as "val" for Validation."""
    return next((split for split, names in NAMES.items() if name.lower() in names), None)


def find_split_in_name(name: str) -> str | None:
    """Return the one split that a name such as Training, seg_test or val2017 has a word for."""
    splits = {parse_split_name(word) for word in _WORD.findall(name)} - {None}
    return splits.pop() if len(splits) == 1 else None
