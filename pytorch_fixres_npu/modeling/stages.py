"""Reading the stages of any backbone in one forward pass.

A stage is a feature map [images, channels, rows, columns] at the end of a part of the backbone.
A patch is one cell of a stage's grid.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_MOST_STAGES = 4
_EPSILON = 1e-6  # under the root of a variance


class Features(NamedTuple):
    """What the heads read of a batch of images."""

    last: Tensor  # [images, channels]: the input of the backbone's own classifier
    statistics: Tensor  # [images, channels]: each stage's mean and deviation over its grid
    patches: Tensor  # [images, rows, columns, channels], of the two middle stages


def run_backbone(backbone: Any, images: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Return the backbone's logits, and up to four of its stages; none if it exposes none."""
    if hasattr(backbone, "forward_intermediates"):
        final, stages = backbone.forward_intermediates(images)
        logits = backbone.forward_head(final)
    else:
        logits, stages = _run_with_hooks(backbone, images)
    stages = [stage for stage in stages if isinstance(stage, Tensor) and stage.ndim == 4]
    return logits, _choose_stages(stages)


def _run_with_hooks(backbone: Any, images: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Run the backbone, and return its logits and the outputs of its stages.

    The stages are the modules that timm lists as such, or else a ResNet's layers.
    """
    names = [stage["module"] for stage in getattr(backbone, "feature_info", ())]
    if not names:
        names = [name for name, _ in backbone.named_children() if name.startswith("layer")]
    outputs: list[Tensor] = []

    def record(_module: Any, _inputs: Any, output: Tensor) -> None:
        outputs.append(output)

    with ExitStack() as hooks:
        for name, module in backbone.named_modules(remove_duplicate=False):
            if name in names:
                hooks.enter_context(module.register_forward_hook(record))
        return backbone(images), outputs


def _choose_stages(stages: list[Tensor]) -> list[Tensor]:
    """Return at most four of the stages.

    A convolutional network has up to five, and loses its stem. A transformer has one for each
    block, and keeps the last of each quarter.
    """
    if len(stages) <= _MOST_STAGES + 1:
        return stages[-_MOST_STAGES:]
    ends = [len(stages) * quarter // _MOST_STAGES for quarter in range(1, _MOST_STAGES + 1)]
    return [stages[end - 1] for end in ends]


def list_pooled_widths(last: Tensor, stages: Sequence[Tensor]) -> list[int]:
    """Return how many values `Features.last` has, and then each stage in `Features.statistics`."""
    channels = [int(stage.shape[1]) for stage in stages or [last]]
    return [int(last.shape[1]), *(2 * count for count in channels)]  # a mean and a deviation each


def summarise(last: Tensor, stages: Sequence[Tensor]) -> Features:
    """Reduce the stages to what the heads read. Without stages, the image is a single patch."""
    stages = [stage.float() for stage in stages] or [last[:, :, None, None]]
    statistics = []
    for stage in stages:
        mean = stage.mean((2, 3), keepdim=True)
        variance = (stage - mean).square().mean((2, 3))
        statistics += [mean.flatten(1), (variance + _EPSILON).sqrt()]
    # The patches come from the two stages before the last, both on the coarser one's grid.
    middle = stages[-3:-1] if len(stages) > 2 else stages
    coarsest = middle[-1]
    patches = torch.cat([_pool_to_grid(stage, coarsest) for stage in middle], dim=1)
    return Features(last, torch.cat(statistics, dim=1), patches.permute(0, 2, 3, 1))


def _pool_to_grid(stage: Tensor, target: Tensor) -> Tensor:
    """Bring a stage to the grid of `target`, by the maximum so that a tiny detail survives."""
    grid = [int(side) for side in target.shape[2:]]
    factor = round(int(stage.shape[2]) / grid[0])
    if factor > 1:
        stage = functional.max_pool2d(stage, factor, ceil_mode=True)
    if [int(side) for side in stage.shape[2:]] != grid:
        stage = functional.interpolate(stage, grid)
    return stage
