"""The heat maps that a report shows beside its images."""

import torch
from PIL import Image

from common.images.results import heat_maps
from common.images.results.gallery import DrawOverlay
from common.images.splits import Split
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading.augment import Augment
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.modeling.heads import NetworkWithHeads


def make_drawer(
    config: Config, group: ProcessGroup, network: torch.nn.Module, split: Split
) -> DrawOverlay | None:
    """Return a function that draws the predicted class's heat map, if the network gives one."""
    if not isinstance(network, NetworkWithHeads):
        return None
    device = group.device
    transform = config.test_transform
    normalise = Augment(device.layout, config.mean, config.std).to(device.place)
    explain = network.eval().explain

    @torch.no_grad()
    def draw(item: int, image: Image.Image) -> Image.Image:
        pixels = torch.tensor(transform.view(split.image(item)), device=device.place)
        explanation = explain(normalise(pixels[None]))
        heat_map = explanation.heat_map[0, explanation.logits[0].argmax()]
        return heat_maps.draw_overlay(image, heat_map.cpu().numpy(), transform)

    return draw
