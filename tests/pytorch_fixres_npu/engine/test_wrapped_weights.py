"""Weights that PyTorch saved from a compiled or wrapped network."""

import pytest
import torch
from torch import nn

from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.deploy import weight_loader
from pytorch_fixres_npu.modeling import networks


@pytest.mark.parametrize("model", ["ResNet8", "test_convnext"])
def test_a_compiled_network_inside_others_loads_as_the_plain_one(tmp_path, model):
    network = networks.create(model, 3)
    wrapped = nn.DataParallel(nn.ModuleDict({"backbone": torch.compile(network, backend="eager")}))
    torch.save({"state_dict": wrapped.state_dict()}, tmp_path / "weights.pth")
    config = Config(checkpoint=tmp_path / "weights.pth", model=model, origins={"model": "flags"})
    loaded = weight_loader.load(config, print)
    assert loaded.architecture == model
    assert weight_loader.digest(loaded.weights) == weight_loader.digest(
        networks.copy_weights(network)
    )
