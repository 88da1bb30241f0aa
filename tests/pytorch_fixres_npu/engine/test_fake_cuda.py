"""The forward pass on tensors that have CUDA's rules for devices and types, and no values."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from common.images.tuning.augmentation import MixedLabels
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.distributed.device import Device
from pytorch_fixres_npu.modeling import networks
from pytorch_fixres_npu.modeling.objective import Objective


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_every_tensor_of_the_forward_pass_is_on_the_gpu(monkeypatch, precision, is_mixed):
    # Without a GPU, autocast would turn itself off.
    monkeypatch.setattr("torch.cuda.amp.common.amp_definitely_not_available", lambda: False)
    monkeypatch.setattr("torch.cuda.is_bf16_supported", lambda **_: True)
    config, device = Config(precision=precision, label_smoothing=0.1), Device("cuda")
    with FakeTensorMode(), torch.no_grad():
        with torch.device(device.place):
            network = networks.create("ResNet50", 10)
            objective = Objective(config, network, device)
            pixels, draws = torch.zeros(4, 64, 64, 3, dtype=torch.uint8), torch.zeros(4, 10)
            labels = torch.zeros(4, dtype=torch.int64)
            targets = MixedLabels(labels, labels, torch.zeros(4)) if is_mixed else labels
        types = []
        network.fc.register_forward_hook(lambda _, inputs, output: types.append(output.dtype))
        loss, scores = objective(pixels, targets, draws)
        assert (loss.device.type, loss.dtype, scores.shape) == ("cuda", torch.float32, (2,))
        assert types == [getattr(torch, precision)]
        with pytest.raises(RuntimeError, match="device"):
            objective(pixels, targets, torch.zeros(4, 10))
