"""Removing what wrappers, such as data parallelism or torch.compile, add to weights' names."""

from collections.abc import Collection, Iterator, Mapping
from typing import TypeVar

Tensor = TypeVar("Tensor")

RESNET_STEM = ("conv1.weight",)  # enough to find where a ResNet's own names begin
# PyTorch's wrappers hold a network, or any of its layers, under these names.
_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_DATA_PARALLEL = "module"  # which may also be the name of a real layer

Parts = list[str]  # a name, cut at its dots


def unwrap(tensors: Mapping[str, Tensor], known: Collection[str]) -> dict[str, Tensor]:
    """Return the tensors under the network's own names, some or all of which are `known`.

    Any prefix that all names share may be a wrapper's or the network's own, so the spelling with
    the most known names wins. If no spelling has one, the names stay as they are.
    """
    wanted = set(known)
    best = list(tensors)
    most_matches = 0
    for names in _list_spellings(list(tensors)):
        matches = len(wanted.intersection(names))
        are_distinct = len(set(names)) == len(tensors)
        if matches > most_matches and are_distinct:
            best = names
            most_matches = matches
    return dict(zip(best, tensors.values(), strict=True))


def _list_spellings(names: list[str]) -> Iterator[list[str]]:
    """Yield the names without wrappers, each time with one more part of their shared prefix cut.

    All of that is done twice: with "module" dropped as a wrapper, and with it kept as a layer.
    """
    for dropped in (_WRAPPERS | {_DATA_PARALLEL}, _WRAPPERS):
        paths = [[part for part in name.split(".") if part not in dropped] for name in names]
        for start in range(_count_shared_parts(paths) + 1):
            yield [".".join(path[start:]) for path in paths]


def _count_shared_parts(paths: list[Parts]) -> int:
    """Return how many leading parts all the names have in common."""
    count = 0
    for parts in zip(*paths, strict=False):
        if len(set(parts)) > 1:
            break
        count += 1
    return count
