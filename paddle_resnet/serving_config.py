"""The settings of the inference command, and its command line."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common import commands, runs, settings
from common.errors import UsageError
from common.settings import setting
from paddle_resnet.config import Config

_ABOUT = "Time an export, and score it on real images: on a CPU, or in TensorRT on a GPU."
TENSORRT_ONLY = ("workspace_size", "min_subgraph_size", "use_static")


# fmt: off
@dataclass(frozen=True)
class ServingConfig(Config):
    inference_dir: Path = setting(
        Path("inference"), "an export, or the run that holds it", "serving",
        aliases=("trt_inference_dir",))
    report_file: Path = setting(
        Path("inference.json"), "the log", "serving", aliases=("trt_log_path",))
    device: str = setting("auto", "auto, cpu, cuda or the number of a GPU", "serving")
    engine: str = setting(
        "auto", "auto is TensorRT on a GPU; on a CPU, Paddle for FP32 and onnxruntime for INT8",
        "serving", choices=("auto", "paddle", "onnxruntime", "tensorrt"))
    precision: str = setting(
        "FP32", "INT8 needs the export of a run with --qat", "serving",
        choices=("FP32", "FP16", "INT8"), aliases=("trt_precision",))
    use_synthetic: bool = setting(
        False, "time --benchmark-steps of random images", "serving",
        aliases=("trt_use_synthetic",))
    compare: tuple[int, ...] = setting(
        (), "batch sizes at which to time every engine and precision, on random images",
        "serving", low=1)
    benchmark_steps: int = setting(100, "timed steps", "serving", low=1)
    benchmark_warmup_steps: int = setting(100, "steps before them", "serving", low=0)
    dali_output_fp16: bool = setting(False, "unused: exports take float32", "serving")

    workspace_size: int = setting(
        2**30, "bytes that an engine's build may use", "tensorrt", low=1,
        aliases=("trt_workspace_size",))
    min_subgraph_size: int = setting(
        3, "the fewest nodes that get an engine", "tensorrt", low=1,
        aliases=("trt_min_subgraph_size",))
    use_static: bool = setting(
        False, "keep built engines in the cache", "tensorrt", aliases=("trt_use_static",))
    use_calib_mode: bool = setting(
        False, "refused: INT8 scales come from --qat", "tensorrt", aliases=("trt_use_calib_mode",))
    # fmt: on

    @property
    def gpu(self) -> int:
        return int(self.device) if self.device.isdecimal() else 0

    def for_loader(self) -> Config:
        device = "cuda" if self.device.isdecimal() else self.device
        return dataclasses.replace(self, device=device, dali_output_fp16=False)


def read(argv: Sequence[str]) -> ServingConfig:
    usage = f"{runs.program()} inference [flags], or python inference.py [flags]"
    groups = ("serving", "tensorrt", "data", "input", "network", "log")
    flags, words = settings.parse_flags(ServingConfig, argv, usage, _ABOUT, groups)
    if words:
        raise UsageError(f"unexpected argument {words[0]!r}. An export goes after --inference-dir.")
    config = commands.configure(ServingConfig, flags)
    is_synthetic = config.use_synthetic or config.compare
    chosen = [settings.flag(n) for n in ("engine", "precision", "batch_size") if n in flags]
    problems = {
        f"--device is auto, cpu, cuda or the number of a GPU; not {config.device!r}": (
            config.device not in ("auto", "cpu", "cuda") and not config.device.isdecimal()
        ),
        "--use-calib-mode: INT8 scales come from training. Use the export of a run with --qat": (
            config.use_calib_mode
        ),
        f"--compare goes through all choices: leave out {' and '.join(chosen)}": (
            config.compare and chosen
        ),
        "--use-synthetic and --compare read no images: leave out --data": (
            is_synthetic and (config.data or config.dataset)
        ),
    }
    commands.refuse(problems)
    return config
