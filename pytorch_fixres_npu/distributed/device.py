"""All that differs between Ascend, CUDA and the CPU."""

import importlib
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

from common import machine
from common.distributed import accelerators
from common.errors import UsageError
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.distributed import toolchain

BACKENDS = {"npu": "hccl", "cuda": "nccl", "cpu": "gloo"}
_VOLTA = (7,)  # the first compute capability for which Triton writes kernels
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def _import_torch_npu() -> Any:
    if not find_spec("torch_npu"):
        raise UsageError("--device npu needs torch-npu: install CANN and requirements-npu.txt.")
    try:
        return importlib.import_module("torch_npu")
    except (ImportError, RuntimeError) as error:
        raise UsageError(
            f"torch-npu does not load: {' '.join(str(error).split())[:300]} It needs "
            "requirements-npu.txt and CANN's set_env.sh; --device cpu or cuda does without it."
        ) from error


def _device_module(kind: str) -> Any:
    """Return torch.cuda, or its counterpart for Ascend."""
    return _import_torch_npu().npu if kind == "npu" else torch.cuda


@dataclass(frozen=True)
class Device:
    """The CPU, or one GPU or NPU. `kind` is cpu, cuda or npu."""

    kind: str
    index: int = 0

    @property
    def place(self) -> torch.device:
        return torch.device("cpu") if self.kind == "cpu" else torch.device(self.kind, self.index)

    @property
    def name(self) -> str:
        return (
            "cpu"
            if self.kind == "cpu"
            else str(_device_module(self.kind).get_device_name(self.index))
        )

    @property
    def layout(self) -> torch.memory_format:
        """The memory format of images and kernels: channels-last, except on Ascend."""
        return torch.contiguous_format if self.kind == "npu" else torch.channels_last

    def place_network(self, network: torch.nn.Module) -> Any:
        """Move a network to this device and into its memory format."""
        module: Any = network.to(self.place)
        return module if self.kind == "npu" else module.to(memory_format=self.layout)

    def dtype(self, config: Config) -> torch.dtype:
        """Return the type that training computes in: --precision, or the fastest one here."""
        if config.precision != "auto":
            return _DTYPES[config.precision]
        if self.kind == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
            return torch.bfloat16
        if self.kind == "cpu":  # without its own instructions, bfloat16 is far slower
            return torch.bfloat16 if machine.cpu_has("avx512_bf16") else torch.float32
        return torch.float16

    def check_precision(self, config: Config) -> None:
        """Refuse a --precision that an NPU lacks, where autocast would stay in float32."""
        dtype = self.dtype(config)
        if self.kind != "npu" or dtype == torch.float32:
            return
        if dtype not in _device_module(self.kind).get_amp_supported_dtype():
            raise UsageError(f"{self.name} has no {config.precision}. Leave out --precision.")

    def precision(self, config: Config) -> str:
        """Return the name of `dtype`, as --precision spells it."""
        return str(self.dtype(config)).removeprefix("torch.")

    def create_loss_scaler(self, config: Config) -> Any:
        """Return a GradScaler, which is enabled only for float16."""
        is_needed = self.dtype(config) == torch.float16
        if self.kind == "npu":
            return _import_torch_npu().npu.amp.GradScaler(enabled=is_needed)
        return torch.amp.GradScaler(self.kind, enabled=is_needed)

    def can_fuse_optimizer(self, config: Config) -> bool:
        """Whether torch's fused optimisers are safe. Under a loss scaler they skip steps unseen."""
        return self.kind != "npu" and self.dtype(config) != torch.float16

    def create_sgd(
        self, config: Config, parameters: Iterable[torch.Tensor], **options: Any
    ) -> torch.optim.Optimizer:
        """Return this device's fastest SGD. The caller sets the learning rate at each step."""
        if self.kind == "npu":
            npu_optimizers = _import_torch_npu().optim
            sgd: torch.optim.Optimizer = npu_optimizers.NpuFusedSGD(parameters, 0.0, **options)
            return sgd
        fused = True if self.can_fuse_optimizer(config) else None  # None lets torch choose
        return torch.optim.SGD(parameters, lr=0.0, fused=fused, **options)

    def gains_by_compiling(self) -> bool:
        """Whether this is a GPU for which torch.compile can write kernels."""
        return self.kind == "cuda" and torch.cuda.get_device_capability() >= _VOLTA

    def compile(self, module: torch.nn.Module) -> Any:
        """Return the module compiled as one graph."""
        if problems := toolchain.find_problems(self.kind):
            raise UsageError(f"{problems[0]} Or pass --compile false.")
        warnings.filterwarnings("ignore", "TensorFloat32")  # only the classifier could use it
        warnings.filterwarnings("ignore", r"\s*Online softmax")  # a remark on a tiny kernel
        mode = "reduce-overhead" if self.kind == "cuda" else None  # that mode is CUDA graphs
        return torch.compile(module, mode=mode, fullgraph=True, dynamic=False)

    def wait(self) -> None:
        """Block until the device has done the work that is queued on it."""
        if self.kind != "cpu":
            _device_module(self.kind).synchronize()

    def total_bytes(self) -> int:
        """Return the size of the accelerator's memory."""
        return int(_device_module(self.kind).get_device_properties(self.index).total_memory)

    def peak_bytes(self) -> int | None:
        """Return the most memory that tensors have taken on the accelerator; None on a CPU."""
        return None if self.kind == "cpu" else int(_device_module(self.kind).max_memory_allocated())


def describe_build() -> accelerators.Build:
    """Return this PyTorch's CUDA version, and the likely causes if it sees no GPU or NPU."""
    cuda_major = int(torch.version.cuda.split(".")[0]) if torch.version.cuda else None
    gpu_cause = "this build has no CUDA. Install requirements.txt or requirements-cu126.txt"
    if cuda_major:
        gpu_cause = (
            "its CUDA runtime does not start. Check CUDA_VISIBLE_DEVICES and LD_LIBRARY_PATH"
        )
    npu_cause = "torch-npu is missing. Install CANN and requirements-npu.txt, as run.sh does"
    if find_spec("torch_npu"):
        npu_cause = "torch-npu counts no device. Check CANN's set_env.sh and the access to the NPU"
    return accelerators.Build("PyTorch", cuda_major, gpu_cause, npu_cause)


def _has_gpu() -> bool:
    """Whether there is a GPU that this build of PyTorch has kernels for."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # an unfit driver or GPU is reported with its remedy
        return torch.cuda.is_available() and accelerators.has_kernels_for(
            describe_build().cuda, torch.cuda.get_device_capability()
        )


def _choose_kind(wanted: str) -> str:
    """Turn --device into cpu, cuda or npu. Refuse a device that is named and cannot be used."""
    if wanted == "auto":
        if _has_gpu():
            return "cuda"
        return "npu" if find_spec("torch_npu") and _device_module("npu").is_available() else "cpu"
    if wanted == "cuda" and not _has_gpu():
        raise UsageError(f"--device cuda: {accelerators.explain_missing_gpu(describe_build())}")
    if wanted == "npu" and not _device_module(wanted).is_available():
        raise UsageError(f"--device npu: {accelerators.explain_missing_npu(describe_build())}")
    return wanted


def count_accelerators(wanted: str) -> int:
    """Return the number of GPUs or NPUs that --device gives."""
    kind = _choose_kind(wanted)
    if kind == "cpu":
        return 0
    return int(_device_module(kind).device_count())


def select(wanted: str, index: int = 0) -> Device:
    """Make the device that --device names the current one of this process, and return it."""
    kind = _choose_kind(wanted)
    if kind == "cpu":
        machine.keep_freed_memory()
        return Device(kind)
    visible = count_accelerators(kind)
    if index >= visible:
        raise UsageError(
            f"--device {kind} needs device {index}, and {visible} are visible. "
            "Lower --nproc or --local-rank."
        )
    _device_module(kind).set_device(index)
    return Device(kind, index)
