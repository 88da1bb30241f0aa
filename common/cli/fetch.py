"""The fetch command: it gets all that a training with the same flags would download."""

from collections.abc import Callable, Sequence
from pathlib import Path

from common.errors import show
from common.protocols import RunConfig


def is_asked_for(argv: Sequence[str]) -> bool:
    return list(argv[:1]) == ["fetch"]


def run(
    config: RunConfig,
    locate: Callable[[str], Path],
    download: Callable[[str], Path] | None = None,
    pretrained: str | None = None,
) -> None:
    """Download the config's data set and the pretrained weights, and print where they are.

    `locate` takes a data set's name and `download` the name `pretrained`. Each fetches what is
    missing and returns its path. No framework is imported, since a build for GPUs may not load on a
    machine without one.
    """
    if config.dataset:
        show(f"Data:     {locate(config.dataset)}")
    if download and pretrained and not Path(pretrained).exists():
        show(f"Weights:  {download(pretrained)}")
    show("A training with these flags now needs no network.")
