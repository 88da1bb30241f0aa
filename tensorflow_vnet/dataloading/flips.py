"""Turning off the flips that would confuse a user's labels, in a training on whole scans.

If only its side tells a label from another, as with the kidneys, a flipped scan teaches the wrong
one.
"""

from collections.abc import Callable, Sequence
from typing import Any

from common import settings
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import cases
from tensorflow_vnet.dataloading.auto import planning, survey, symmetry
from tensorflow_vnet.dataloading.task import Case, Task
from tensorflow_vnet.imaging.files.volumes import BadFileError

_AXES = "xyz"
_MAX_MEASURED_CASES = 16
_READERS = 2  # each holds a whole scan


def list_open_settings(config: Config) -> list[str]:
    """Return those of "flip_axes" and "mirror" that may be changed to suit the data.

    A setting stays as it is if the user, or the author of a recipe, chose it for this very data.
    """
    is_from_main_py = bool(config.exec_mode)  # which has the reference's command line
    is_published_recipe = config.expected and config.expected.kind == "published"
    # A training on patches plans its own flips, and --dataset names data whose flips are known.
    if config.uses_patches or config.dataset or is_from_main_py or is_published_recipe:
        return []
    # A recipe with an expected score was made for the data that has that score.
    # `config.origins` says where each setting came from, and these origins count as a choice.
    chosen = ("flags",) if config.expected else ("flags", "recipe")
    return [name for name in ("flip_axes", "mirror") if config.origins.get(name) not in chosen]


def find_safe_flips(
    config: Config, task: Task, train: Sequence[Case], info: Callable[[str], None]
) -> dict[str, Any]:
    """Return settings that turn off the flips along any axis where a label keeps to one side.

    The result is empty if nothing needs to change. `info` prints which flips are turned off.
    """
    names = list_open_settings(config)
    axes: set[int] = set()
    if config.augment and "flip_axes" in names:
        axes.update(config.flipped_axes)
    if config.mirror and "mirror" in names:
        axes.add(0)  # --mirror flips along x
    if not axes:
        return {}
    sample = cases.sample_evenly(train, _MAX_MEASURED_CASES)
    results = cases.map_cases(lambda case: survey.measure(task, case), sample, max_threads=_READERS)
    measures = [result for result in results if not isinstance(result, BadFileError)]
    if not measures:
        return {}  # loading the cases says what is wrong with them
    are_scribbles = planning.are_scribbles(measures)
    # `find_twins` gives [] only if no label keeps to one side. A pair that could swap, such as the
    # kidneys, rules out a flip too, since a training on whole scans swaps no labels.
    harmful = [
        _AXES[axis]
        for axis in sorted(axes)
        if symmetry.find_twins(measures, axis, are_scribbles=are_scribbles) != []
    ]
    if not harmful:
        return {}
    info(f"Nothing is flipped along {' or '.join(harmful)}, since a label keeps to one side there.")
    changes = {
        "flip_axes": [axis for axis in config.flip_axes if axis not in harmful] or ["none"],
        "mirror": config.mirror and "x" not in harmful,
    }
    return settings.pick(changes, names)
