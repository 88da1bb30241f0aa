"""Which images a command reads where flags leave that open: a data set's, a run's or a sample."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from common import settings
from common.errors import UsageError
from common.images import classification, generated, sets
from common.images.index.request import LABEL_SETTINGS
from common.images.protocols import AnyClassifierConfig as Config
from common.images.splits import ImageData
from common.manifests import Manifest
from common.protocols import ProcessGroup
from common.run.weights import find_run_settings
from common.scratch import scratch_folder

# The settings that name a run's images.
DATA_SETTINGS = ("data", "dataset", *LABEL_SETTINGS, "group_by", "skip_bad_files")
# The settings that divide one folder.
SPLIT_SETTINGS = ("val_fraction", "seed", "group_similar", "score_seen")
Locate = Callable[[str], Path]  # from a data set's name to its folder

# The benchmark's generated images are as much larger than the input as ImageNet's usually are.
_IMAGENET_WIDTH = 500
_IMAGENET_HEIGHT = 375
_IMAGENET_INPUT_SIZE = 224


def resolve_data_folder(config: Config, locate: Locate = sets.locate) -> Config:
    """Return the configuration with --data set, if it names a data set."""
    return replace(config, data=locate(config.dataset)) if config.dataset else config


def pick_data_details(manifest: Manifest | None) -> dict[str, Any]:
    """Return the manifest's entries on how its images were split and read, for an export."""
    # "held_out" says how the validation images were drawn, "reading" how pixels were decoded.
    stored = manifest.stored if manifest else {}
    return {name: stored.get(name) for name in ("held_out", "reading")}


def resolve_data_of_run(
    config: Config,
    weights: Path,
    manifest: Manifest | None,
    locate: Locate = sets.locate,
) -> Config:
    """Return the configuration with --data set, by default as in the run that wrote `weights`.

    The run's settings are offered as `parent`, which fills only what flags and recipes leave open.
    """
    is_test = config.eval_split == "test"  # then the run's val split is not used
    if manifest and not (config.data or config.dataset):
        names = set(DATA_SETTINGS) - {"val_labels"} if is_test else DATA_SETTINGS
        run_settings = find_run_settings(weights, manifest.app)
        if run_settings.get("multi_label") is False:
            # The run read each cell of its table as one label, even one such as "a, b".
            config = settings.resolve(config, parent={"multi_label": False})
        config = settings.resolve(config, parent=settings.pick(run_settings, names))
    config = resolve_data_folder(config, locate)
    if config.data is None:
        raise UsageError("these weights come with no run, so give --data DIR.")
    return config


def load_for_evaluation(
    config: Config, group: ProcessGroup, weights: Path, manifest: Manifest | None, outputs: int
) -> tuple[Config, ImageData]:
    """Return the config with --data settled, and the images to score the weights on.

    `manifest` is that of the `weights`, if they have one, and `outputs` their number of classes.
    """
    config = resolve_data_of_run(config, weights, manifest)
    return config, classification.load_for_scoring(config, group, manifest, outputs)


@contextmanager
def provide_benchmark_data(config: Config, processes: int) -> Iterator[tuple[Config, str]]:
    """Yield a config with data, generated if it names none, and a description of that data.

    The config has one replica for each of the `processes`. Generated images last only for the
    block.
    """
    config = replace(config, replicas=processes)
    if config.data:
        yield config, f"the images of {config.data}"
        return
    width = config.image_size * _IMAGENET_WIDTH // _IMAGENET_INPUT_SIZE
    height = config.image_size * _IMAGENET_HEIGHT // _IMAGENET_INPUT_SIZE
    with scratch_folder() as scratch:
        generated.write_sample(scratch, train=32, val=1, size=(width, height))
        # These settings describe the user's data, and do not fit the generated images.
        unset: dict[str, Any] = dict.fromkeys(
            ("classes", "train_labels", "val_labels", "val_fraction")
        )
        with_sample = replace(config, data=scratch, **unset)
        yield with_sample, f"a generated sample of {width} x {height} JPEG files"
