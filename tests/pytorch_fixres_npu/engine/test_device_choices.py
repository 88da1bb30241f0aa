"""What a training chooses on an accelerator: whether to compile, and the size of its batch."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from common.errors import UsageError
from pytorch_fixres_npu import arguments, resolve
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.distributed import device, toolchain
from pytorch_fixres_npu.distributed.device import Device
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import batch_sizing, compiling

IMAGENET = 1_281_167
GPU = ProcessGroup(Device("cuda"))
CPU = ProcessGroup(Device("cpu"))


def read_recipe(name, flags=""):
    return arguments.read(f"train --recipe {name} --data x {flags}".split()).config


@pytest.fixture
def recent_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))


@pytest.mark.parametrize(
    ("recipe", "flags", "images", "compiles"),
    [
        ("imagenet", "", IMAGENET, True),
        ("imagenet-fast", "", IMAGENET, True),
        ("fast", "", IMAGENET, True),
        ("fast", "", 50_000, False),
        ("imagenette-fast", "", 9469, False),
        ("demo", "", 768, False),
        ("demo", "--compile", 768, True),
        ("imagenet", "--compile false", IMAGENET, False),
    ],
)
def test_only_a_long_training_compiles(recent_gpu, monkeypatch, recipe, flags, images, compiles):
    monkeypatch.setattr(toolchain, "find_problems", lambda kind: [])
    config = read_recipe(recipe, flags)
    assert compiling.prepare(config, GPU, images) == compiles
    assert compiling.prepare(config, CPU, images) == (flags == "--compile")


def test_without_a_compiler_a_long_training_says_so_and_goes_on(recent_gpu, monkeypatch, capsys):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert not compiling.prepare(read_recipe("imagenet"), GPU, IMAGENET)
    assert "no-such-compiler" in capsys.readouterr().out


def test_a_precision_that_an_npu_lacks_is_refused(monkeypatch):
    older_npu = SimpleNamespace(
        get_amp_supported_dtype=lambda: [torch.float16], get_device_name=lambda index: "Ascend910"
    )
    monkeypatch.setattr(device, "_device_module", lambda kind: older_npu)
    Device("npu").check_precision(Config())
    with pytest.raises(UsageError, match="Ascend910 has no bfloat16"):
        Device("npu").check_precision(Config(precision="bfloat16"))


def test_the_batch_is_halved_until_its_activations_fit(monkeypatch):
    config = Config(image_size=10, precision="float32")
    network = torch.nn.Sequential(
        torch.nn.Conv2d(3, 5, 1), torch.nn.ReLU(), torch.nn.Conv2d(5, 1, 1)
    )
    # The input is kept, and once the ReLU's output, although two layers need it.
    bytes_per_image = (3 + 5) * 10 * 10 * 4
    assert batch_sizing.measure_bytes_per_image(config, CPU, network) == bytes_per_image
    for images_that_fit, expected in [(1000, 64), (64, 64), (63, 32), (9, 8), (1, 2)]:
        memory = 2 * images_that_fit * bytes_per_image
        monkeypatch.setattr(Device, "total_bytes", lambda self, memory=memory: memory)
        assert batch_sizing.fit_to_memory(config, CPU, network, 64) == expected


class ImitatedGpu(Device):
    """A device that settings are chosen for as for a GPU, and whose tensors are on the CPU."""

    place = torch.device("cpu")

    def total_bytes(self):
        return 2**34


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize(
    ("flags", "images", "saved_batch", "expected"),
    [
        ("", 5000, None, 128),
        ("", 60_000, None, 256),
        ("", IMAGENET, None, 512),
        ("--batch-size 100", IMAGENET, None, 100),
        ("", IMAGENET, 128, 128),  # a run that began on a CPU, or with an earlier release
    ],
)
def test_fast_grows_its_batch_on_an_accelerator(flags, images, saved_batch, expected):
    config = read_recipe("fast", f"--precision float32 {flags}")
    data = SimpleNamespace(finetune_split=range(images), classes=range(10))
    saved_settings = {"batch_size": saved_batch} if saved_batch else {}
    gpu = replace(GPU, device=ImitatedGpu("cuda"))
    grown = resolve._grow_batch(config, gpu, data, saved_settings)
    assert grown.batch_size == expected
    assert grown.max_batch_size is None  # or the run's config.yaml would grow it again
    assert resolve._grow_batch(config, CPU, data, {}).batch_size == config.batch_size
    moved_to_a_cpu = resolve._grow_batch(read_recipe("fast"), CPU, data, {"batch_size": 512})
    assert moved_to_a_cpu.batch_size == 512


def test_own_data_is_planned_with_a_batch_that_fits(sample, tmp_path, monkeypatch):
    flags = f"--data {sample} --out {tmp_path} --model ResNet8 --image-size 32 --budget 1"
    request = arguments.read(
        f"train {flags} --precision float32 --check-augmentation false".split()
    )
    gpu = replace(GPU, device=ImitatedGpu("cuda"))
    assert resolve.resolve_training(request.config, CPU).config.batch_size == 16
    assert resolve.resolve_training(request.config, gpu).config.batch_size == 32
    monkeypatch.setattr(ImitatedGpu, "total_bytes", lambda self: 2**21)
    assert resolve.resolve_training(request.config, gpu).config.batch_size < 16
