"""Preparing a command's images before its framework loads and before its ranks start.

Unusable data is then refused at once, and the ranks find the index ready.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from common import checkpoints, settings
from common.errors import show
from common.images import classification, sets, sources
from common.images.index import opening, sharing
from common.images.index.record import Index
from common.images.protocols import ClassifierConfig


def _open_and_check(
    command: str, config: ClassifierConfig, *, scoring: bool, takes_several: bool
) -> Index | None:
    """Open the index of the command's images, and raise if the command could not use them.

    Returns None for an eval whose weights have no manifest with class names: their classes are
    known only once the framework has loaded them.

    `scoring` says whether a training validates, and `takes_several` whether the app can learn
    several labels for an image.
    """
    starting_weights = settings.get_starting_weights(config).values()
    manifests = (checkpoints.find_manifest(Path(place)) for place in starting_weights)
    manifest = next(filter(None, manifests), None)
    if command == "train":
        request = classification.build_training_request(config, manifest, scoring=scoring)
    elif manifest and manifest.classes:
        request = classification.build_scoring_request(config, manifest)
    else:
        return None
    index = opening.open_index(request)
    if not takes_several:
        classification.require_one_label(index)
    classification.read_splits(request, index, request.resumed or manifest)  # for its refusals
    return index


@contextmanager
def prepare_index(
    command: str,
    config: ClassifierConfig,
    locate: sources.Locate = sets.locate,
    *,
    scoring: bool = True,
    takes_several: bool = False,
) -> Iterator[None]:
    """Build the index of the images before a train or eval command runs inside the block.

    This process and the ranks that it starts then reuse the index. A command that reads weights
    is refused here if they do not exist.
    `locate` returns the folder of a named data set, and `scoring` says whether a training
    validates. Images with several labels are refused, unless `takes_several` is set.
    """
    if config.checkpoint and command in ("eval", "export", "predict"):
        checkpoints.require_existing(config.checkpoint)
    if command not in ("train", "eval"):
        yield
        return
    with sharing.share_indexes():
        # A mistyped --checkpoint should be named before the images are read, which can take long.
        # That is left to a training, since a run that resumes no longer needs its first weights.
        lacks_weights = config.checkpoint is not None and not config.checkpoint.exists()
        has_data = config.data or config.dataset
        if has_data and not lacks_weights:
            config_with_data = sources.resolve_data_folder(config, locate)
            _open_and_check(command, config_with_data, scoring=scoring, takes_several=takes_several)
        yield


def read_ahead(config: ClassifierConfig, *, takes_several: bool = False) -> None:
    """Read and check the images of --data, for the fetch command.

    The results are cached, so a later training does not keep its devices waiting for them. Images
    with several labels are refused, unless `takes_several` is set.
    """
    if config.data and not config.dataset:
        index = _open_and_check("train", config, scoring=True, takes_several=takes_several)
        assert index
        show(f"Read:     {len(index.rows)} images in {index.root}")
