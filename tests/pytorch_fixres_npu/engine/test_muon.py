"""The recipe fast: Muon, its schedule and its growing crops."""

import numpy as np
import pytest
import timm
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pytorch_fixres_npu import arguments, resolve
from pytorch_fixres_npu.distributed.device import Device
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import optimizers
from pytorch_fixres_npu.engine.muon import Muon, open_residual_branches


@pytest.mark.parametrize("shape", [(8, 4, 3, 3), (16, 4, 1, 1)], ids=["wide", "tall"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_two_steps_follow_the_formula(shape, layout):
    random = np.random.default_rng(0)
    expected, velocity = random.standard_normal(shape), 0
    kernel = torch.tensor(expected, dtype=torch.float32).to(memory_format=layout).requires_grad_()
    bias = torch.zeros(3, requires_grad=True)
    optimizer = Muon([kernel, bias], 0.8, torch.float32, weight_decay=0.0)
    for group in optimizer.param_groups:
        group["lr"] = 0.1 * group.get("lr_scale", 1)
    for gradient in random.standard_normal((2, *shape)):
        kernel.grad, bias.grad = torch.tensor(gradient, dtype=torch.float32), torch.full([3], 7.0)
        optimizer.step()
        velocity = 0.8 * velocity + gradient
        left, values, right = np.linalg.svd(
            (gradient + 0.8 * velocity).reshape(shape[0], -1), False
        )
        values /= np.linalg.norm(values)
        for _ in range(3):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        expected *= shape[0] ** 0.5 / np.linalg.norm(expected)
        expected -= 0.1 * (left * values @ right).reshape(shape)
    np.testing.assert_allclose(kernel.detach(), expected, atol=1e-4)
    np.testing.assert_allclose(bias.detach(), -0.04, rtol=1e-4)  # AdamW, at a fifth of the rate


def test_only_the_scales_that_start_at_zero_are_opened():
    network = timm.create_model("resnet10t")
    torch.nn.init.constant_(network.bn1.weight, 0.5)
    assert not network.layer1[0].bn2.weight.any()
    open_residual_branches(network)
    assert network.layer1[0].bn2.weight.eq(1).all()
    assert network.bn1.weight.eq(0.5).all()


def test_the_rate_is_a_triangle_and_the_crops_grow_to_the_test_size():
    config = arguments.read(["train", "--recipe", "fast", "--data", "x", "--epochs", "8"])[1]
    rates = [optimizers.learning_rate(config, step, 1) for step in range(8)]
    assert rates == pytest.approx(np.array([3, 6, 6, 5, 4, 3, 2, 1]) / 60)
    assert list(map(config.crop_side, range(8))) == [40] * 4 + [56] * 2 + [72] * 2


@pytest.mark.parametrize(
    ("flags", "epochs"), [("--min-steps 7", 3), ("--min-steps 7 --epochs 1", 1), ("", 2)]
)
def test_a_small_set_gets_enough_steps_unless_its_epochs_are_given(sample, tmp_path, flags, epochs):
    recipe = tmp_path / "short.yaml"
    images = len(list(sample.glob("train/*/*")))
    recipe.write_text(f"epochs: 2\nrepeats: 1\nbatch_size: {-(-images // 3)}\nmodel: resnet10t")
    words = f"train --recipe {recipe} --data {sample} --out {tmp_path}/run --device cpu {flags}"
    request = arguments.read(words.split())[1]
    assert resolve.resolve_training(request, ProcessGroup(Device("cpu")))[0].epochs == epochs


def test_the_imagenette_recipe_has_the_settings_of_fast():
    imagenette, usual = (
        vars(arguments.read(["train", "--recipe", name, "--data", "x"])[1])
        for name in ("imagenette-fast", "fast")
    )
    differences = {name for name in imagenette if imagenette[name] != usual[name]}
    # A reproduction's augmentation is never checked, so only fast asks for that.
    differences.remove("check_augmentation")
    differences.remove("max_batch_size")  # a recipe with a figure keeps its batch on any device
    assert differences == {"name", "out", "replicas", "expected", "origins", "command"}


class OperatorCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


def test_kernels_of_one_shape_share_their_operators():
    """One kernel after another would take more than 20 operators for each of these 55."""
    with torch.device("meta"):
        network = timm.create_model("resnet50d")
    kernels = [parameter for parameter in network.parameters() if parameter.ndim == 4]
    for kernel in kernels:
        kernel.grad = torch.ones_like(kernel)
    optimizer = Muon([*kernels, network.fc.bias], 0.8, torch.bfloat16)
    optimizer.step()
    with OperatorCounter() as counter:
        optimizer.step()
    assert counter.count < 8 * len(kernels)


def test_stacked_kernels_get_the_updates_that_each_would_get_alone():
    torch.manual_seed(0)
    shapes = [(8, 4, 3, 3), (16, 4, 1, 1), (8, 4, 3, 3), (4, 16, 1, 1), (16, 4, 1, 1)]
    together = [torch.randn(shape) for shape in shapes]
    alone = [kernel.clone() for kernel in together]
    groups = [together, *([kernel] for kernel in alone)]
    muons = [Muon([*kernels, torch.zeros(1)], 0.8, torch.float32) for kernels in groups]
    for _ in range(2):
        for scale, (first, second) in enumerate(zip(together, alone, strict=True)):
            first.grad = second.grad = 10**scale * torch.randn_like(first)
        for muon in muons:
            muon.param_groups[0]["lr"] = 0.1
            muon.step()
    torch.testing.assert_close(together, alone)
