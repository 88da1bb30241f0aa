import copy
import functools
import itertools
import sys
from dataclasses import replace

import pytest
import torch

from common.errors import UsageError
from common.images.tuning.augmentation import MixedLabels
from pytorch_fixres_npu import arguments
from pytorch_fixres_npu.commands import doctor
from pytorch_fixres_npu.config import ARCHITECTURES, Config
from pytorch_fixres_npu.dataloading import sampler
from pytorch_fixres_npu.dataloading.augment import Augment
from pytorch_fixres_npu.dataloading.batches import Batch
from pytorch_fixres_npu.distributed import device, toolchain
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import optimizers
from pytorch_fixres_npu.engine.trainer import Trainer
from pytorch_fixres_npu.modeling import fine_tuning, networks
from tests import mixed_loss, parity
from tests.devices import nvidia_smi

TINY = Config(model="ResNet8", precision="float32", batch_size=6)
PIXELS = torch.randint(256, (6, 32, 32, 3), generator=torch.manual_seed(0), dtype=torch.uint8)
BATCH = Batch(torch.arange(6), PIXELS, torch.tensor([0, 1, 2, 2, 1, 0]), None)


def engine(**changes):
    config = replace(TINY, **changes)
    group = ProcessGroup(device.Device("cpu"))
    trainer = Trainer(
        config, group, networks.create(config.model, 3), compiles=bool(config.compile)
    )
    trainer.set_training()
    return trainer


def trained(trainer, steps=3):
    for _ in range(steps):
        trainer.step(itertools.repeat(BATCH), lr=0.01)
    return {
        n: t for n, t in networks.copy_weights(trainer.network).items() if t.is_floating_point()
    }


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_fast_step_equals_a_plain_loop(replicas):
    network = networks.create("ResNet8", 3)
    optimizer = torch.optim.SGD(network.parameters(), 0.01, 0.9, weight_decay=0.1, foreach=False)
    inputs = Augment(torch.contiguous_format)(PIXELS)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(inputs), BATCH.labels).backward()
        optimizer.step()
    for name, tensor in trained(engine(replicas=replicas, weight_decay=0.1)).items():
        torch.testing.assert_close(tensor, network.state_dict()[name], atol=1e-4, rtol=1e-4)


def test_the_step_compiles_as_one_graph(monkeypatch):
    # Inductor would need a C++ compiler and a minute; this backend traces the same graph.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    monkeypatch.setattr(toolchain, "find_problems", lambda kind: [])
    compiled = engine(compile=True, replicas=2)
    assert hasattr(compiled.objective, "_orig_mod")
    torch.testing.assert_close(trained(compiled), trained(engine(replicas=2)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("kind", "name"), [("cpu", "CXX"), ("cuda", "CC")])
def test_compiling_without_a_compiler_is_refused(monkeypatch, kind, name):
    monkeypatch.setenv(name, "no-such-compiler")
    with pytest.raises(UsageError, match=r"no-such-compiler.*--compile false"):
        device.Device(kind).compile(torch.nn.Identity())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems keep the headers elsewhere")
def test_the_doctor_names_missing_headers(monkeypatch, tmp_path):
    monkeypatch.setattr(toolchain.sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(UsageError, match="Python's headers"):
        doctor.run(replace(TINY, device="cpu", compile=True))


def test_bfloat16_stays_near_float32():
    half, full = trained(engine(precision="bfloat16"), 1), trained(engine(), 1)
    assert not torch.equal(half["fc.weight"], full["fc.weight"])
    torch.testing.assert_close(half, full, atol=5e-3, rtol=1e-2)


def test_float16_skips_and_counts_an_overflow():
    trainer = engine(precision="float16")
    trainer.scaler.load_state_dict(trainer.scaler.state_dict() | {"scale": 2.0**40})
    before = copy.deepcopy(trainer.network.fc.weight)
    assert torch.equal(trained(trainer, 2)["fc.weight"], before)
    assert (trainer.skipped_steps, trainer.scaler.get_scale()) == (2, 2.0**38)
    trainer.scaler.update(new_scale=8.0)
    assert not torch.equal(trained(trainer, 1)["fc.weight"], before) and trainer.skipped_steps == 2


def test_fine_tuning_changes_the_classifier_and_the_last_statistics_alone():
    trainer = engine(model="ResNet50", stage="finetune")
    before = networks.copy_weights(trainer.network)
    changed = {name for name, t in trained(trainer, 1).items() if not torch.equal(t, before[name])}
    statistics = {"layer4.2.bn3.running_mean", "layer4.2.bn3.running_var"}
    assert (
        changed
        == {"fc.weight", "fc.bias"} | statistics
        == fine_tuning.copy_changing_tensors("ResNet50", trainer.network).keys()
    )


def test_every_architecture_is_recognised_from_its_tensors():
    for name in ARCHITECTURES[:2] + ARCHITECTURES[5:6] + ARCHITECTURES[-2:]:
        with torch.device("meta"):
            weights = networks.create(name, 7).state_dict()
        assert networks.recognise(weights) == name
    del weights["bn1.bias"]
    assert networks.recognise(weights) is None


@pytest.mark.parametrize(("kind", "named"), [("npu", "torch-npu"), ("cuda", "nvidia-smi")])
def test_an_absent_device_is_named(kind, named):
    if torch.cuda.is_available() or device.find_spec("torch_npu"):
        pytest.skip("there is an accelerator")
    with pytest.raises(UsageError, match=named):
        device.select(kind)


def test_only_npu_and_auto_import_torch_npu(tmp_path, monkeypatch):
    (tmp_path / "torch_npu.py").write_text("raise RuntimeError('two accelerators')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch_npu", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert device.select("cpu").kind == "cpu"
    for wanted in ("npu", "auto"):
        with pytest.raises(UsageError, match="does not load: two accelerators"):
            device.select(wanted)
    assert device.Device("npu").layout == torch.contiguous_format


def test_a_v100_is_not_chosen_by_the_cuda_13_build(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", nvidia_smi(tmp_path, "580.65.06", "7.0"))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 0))
    with pytest.raises(UsageError, match="requirements-cu126"):
        device.select("cuda")


def test_the_loss_of_mixed_images_follows_its_definition():
    trainer = engine(label_smoothing=0.1)
    mixed = MixedLabels(BATCH.labels, BATCH.labels.roll(1), torch.linspace(0, 1, 6))
    with torch.no_grad():
        logits = trainer.network(Augment(torch.contiguous_format)(PIXELS))
        loss, _ = trainer.objective(PIXELS, mixed, None)
    expected = mixed_loss.expected(logits, *mixed, smoothing=0.1)
    assert float(loss) == pytest.approx(expected, rel=1e-5)


def test_torchvisions_second_recipe_has_its_rate_sizes_and_epoch():
    config = arguments.read(["train", "--recipe", "imagenet-torchvision-v2", "--data", "d"])[1]
    steps = sampler.count_steps(config, 1_281_167)
    assert (steps, config.train_size, config.test_transform.resize_to) == (1251, 176, 232)
    assert optimizers.learning_rate(config, 5 * steps, steps) == 0.5
    decayed, spared = engine(bn_weight_decay=False).optimizer.param_groups
    assert (len(decayed["params"]), len(spared["params"]), spared["weight_decay"]) == (11, 18, 0)


def test_three_updates_are_those_of_the_other_frameworks():
    config = replace(TINY, model="ResNet18", batch_size=8, weight_decay=0)
    first = {name: torch.from_numpy(values) for name, values in parity.first_weights().items()}
    network = networks.create("ResNet18", parity.CLASSES, weights=first)
    trainer, losses = Trainer(config, ProcessGroup(device.Device("cpu")), network), []
    trainer.set_training()
    for pixels, labels in zip(*map(torch.from_numpy, (parity.PIXELS, parity.LABELS)), strict=True):
        batch = Batch(torch.arange(8), pixels, labels, None)
        losses.append(float(trainer.step(iter([batch]), lr=parity.RATE).flatten()[0]))
    parity.check(losses, {name: t.numpy() for name, t in networks.copy_weights(network).items()})
