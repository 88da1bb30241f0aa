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
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def _torch_npu() -> Any:
    if not find_spec("torch_npu"):
        raise UsageError("--device npu needs torch-npu: install CANN and requirements-npu.txt.")
    try:
        return importlib.import_module("torch_npu")
    except (ImportError, RuntimeError) as error:
        raise UsageError(
            f"torch-npu does not load: {' '.join(str(error).split())[:300]} It needs "
            "requirements-npu.txt and CANN's set_env.sh; --device cpu or cuda does without it."
        ) from error


def _api(kind: str) -> Any:
    return _torch_npu().npu if kind == "npu" else torch.cuda


@dataclass(frozen=True)
class Device:
    kind: str
    index: int = 0

    @property
    def place(self) -> torch.device:
        return torch.device("cpu") if self.kind == "cpu" else torch.device(self.kind, self.index)

    @property
    def name(self) -> str:
        return "cpu" if self.kind == "cpu" else str(_api(self.kind).get_device_name(self.index))

    @property
    def layout(self) -> torch.memory_format:
        """Ascend rejects channels-last."""
        return torch.contiguous_format if self.kind == "npu" else torch.channels_last

    def adopt(self, network: torch.nn.Module) -> Any:
        module: Any = network.to(self.place)
        return module if self.kind == "npu" else module.to(memory_format=self.layout)

    def dtype(self, config: Config) -> torch.dtype:
        if config.precision != "auto":
            return _DTYPES[config.precision]
        if self.kind == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
            return torch.bfloat16
        if self.kind == "cpu":  # without its own instructions, bfloat16 is far slower
            return torch.bfloat16 if machine.cpu_has("avx512_bf16") else torch.float32
        return torch.float16

    def precision(self, config: Config) -> str:
        return str(self.dtype(config)).removeprefix("torch.")

    def scaler(self, config: Config) -> Any:
        is_needed = self.dtype(config) == torch.float16
        if self.kind == "npu":
            return _torch_npu().npu.amp.GradScaler(enabled=is_needed)
        return torch.amp.GradScaler(self.kind, enabled=is_needed)

    def fused_sgd(
        self, config: Config, parameters: Iterable[torch.Tensor], **rates: Any
    ) -> torch.optim.Optimizer:
        if self.kind == "npu":
            fused: torch.optim.Optimizer = _torch_npu().optim.NpuFusedSGD(parameters, 0.0, **rates)
            return fused
        # Under a loss scaler the fused kernel would skip steps without anyone knowing.
        is_fused = self.dtype(config) != torch.float16
        return torch.optim.SGD(parameters, 0.0, fused=is_fused or None, **rates)

    def compiles(self, config: Config) -> bool:
        if config.compile is not None:
            return config.compile
        # Triton, which writes the kernels, starts with Volta.
        return self.kind == "cuda" and not (
            _has_gpu() and torch.cuda.get_device_capability() < (7,)
        )

    def compiled(self, config: Config, module: torch.nn.Module) -> Any:
        if not self.compiles(config):
            return module
        if problems := toolchain.problems(self.kind):
            raise UsageError(problems[0])
        warnings.filterwarnings("ignore", "TensorFloat32")  # only the classifier could use it
        mode = "reduce-overhead" if self.kind == "cuda" else None  # that mode is CUDA graphs
        return torch.compile(module, mode=mode, fullgraph=True, dynamic=False)

    def wait(self) -> None:
        if self.kind != "cpu":
            _api(self.kind).synchronize()

    def peak_bytes(self) -> int | None:
        return None if self.kind == "cpu" else int(_api(self.kind).max_memory_allocated())


def build() -> accelerators.Build:
    cuda = int(torch.version.cuda.split(".")[0]) if torch.version.cuda else None
    gpu_cause = "this build has no CUDA. Install requirements.txt or requirements-cu126.txt"
    if cuda:
        gpu_cause = (
            "its CUDA runtime does not start. Check CUDA_VISIBLE_DEVICES and LD_LIBRARY_PATH"
        )
    npu_cause = "torch-npu is missing. Install CANN and requirements-npu.txt, as run.sh does"
    if find_spec("torch_npu"):
        npu_cause = "torch-npu counts no device. Check CANN's set_env.sh and the access to the card"
    return accelerators.Build("PyTorch", cuda, gpu_cause, npu_cause)


def _has_gpu() -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # an unfit driver or card is reported with its remedy
        return torch.cuda.is_available() and accelerators.has_kernels_for(
            build().cuda, torch.cuda.get_device_capability()
        )


def _kind(wanted: str) -> str:
    if wanted == "auto":
        if _has_gpu():
            return "cuda"
        return "npu" if find_spec("torch_npu") and _api("npu").is_available() else "cpu"
    if wanted == "cuda" and not _has_gpu():
        raise UsageError(f"--device cuda: {accelerators.explain_missing_gpu(build())}")
    if wanted == "npu" and not _api(wanted).is_available():
        raise UsageError(f"--device npu: {accelerators.explain_missing_npu(build())}")
    return wanted


def count(wanted: str) -> int:
    """Return the number of cards that --device gives."""
    return 0 if (kind := _kind(wanted)) == "cpu" else int(_api(kind).device_count())


def select(wanted: str, index: int = 0) -> Device:
    if (kind := _kind(wanted)) == "cpu":
        machine.keep_freed_memory()
        return Device(kind)
    if index >= (visible := count(kind)):
        raise UsageError(
            f"--device {kind} needs device {index}, and {visible} are visible. "
            "Lower --nproc or --local-rank."
        )
    _api(kind).set_device(index)
    if kind == "cuda":
        torch.backends.cudnn.benchmark = True
    return Device(kind, index)
