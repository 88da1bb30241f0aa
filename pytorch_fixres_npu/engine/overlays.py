"""The heat maps that a report shows beside its images.

Scoring keeps each image's map, so the report seldom runs the network again.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from common.images.results import heat_maps
from common.images.results.gallery import DrawOverlay
from common.images.splits import Split
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading.augment import Augment
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine.scores import HeatMaps
from pytorch_fixres_npu.modeling.heads import Explanation, NetworkWithHeads

# From a batch's positions in the split, and its logits, to the images' heat maps.
PickHeatMaps = Callable[[Sequence[int], NDArray[Any]], HeatMaps]


@contextmanager
def record_heat_maps(network: torch.nn.Module) -> Iterator[PickHeatMaps]:
    """Yield a function that returns the heat maps of the network's latest batch.

    It gives none if the network has no heads.
    """
    if not isinstance(network, NetworkWithHeads):
        yield lambda _items, _logits: {}
        return
    latest: list[torch.Tensor] = []

    def keep(_module: Any, _inputs: Any, explanation: Explanation) -> None:
        latest[:] = [explanation.heat_map]

    def pick(items: Sequence[int], logits: NDArray[Any]) -> HeatMaps:
        maps = map(heat_maps.merge_classes, latest[0].cpu().numpy(), logits)
        return dict(zip(items, maps, strict=True))

    with network.heads.register_forward_hook(keep):
        yield pick


def make_drawer(
    config: Config,
    group: ProcessGroup,
    network: torch.nn.Module,
    split: Split,
    recorded: HeatMaps | None = None,
    shown_classes: Mapping[int, int] | None = None,
) -> DrawOverlay | None:
    """Return a function that draws an image's heat map, if the network gives one.

    A map that was not `recorded` is computed. An image in `shown_classes` gets the map of that
    class alone.
    """
    if not isinstance(network, NetworkWithHeads):
        return None
    device = group.device
    transform = config.test_transform
    normalise = Augment(device.layout, config.mean, config.std).to(device.place)
    explain = network.eval().explain

    @torch.no_grad()
    def compute(item: int) -> NDArray[Any]:
        pixels = torch.tensor(transform.view(split.image(item)), device=device.place)
        explanation = explain(normalise(pixels[None]))
        class_maps: NDArray[Any] = explanation.heat_map[0].cpu().numpy()
        if shown_classes and item in shown_classes:
            return np.asarray(class_maps[shown_classes[item]])
        return heat_maps.merge_classes(class_maps, explanation.logits[0].cpu().numpy())

    def draw(item: int, image: Image.Image) -> Image.Image:
        heat_map = recorded[item] if recorded and item in recorded else compute(item)
        return heat_maps.draw_overlay(image, heat_map, transform)

    return draw
