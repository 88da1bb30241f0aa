"""The settings of the inference command, and its command line."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common import settings
from common.cli import command_line
from common.cli.flags import parse_flags
from common.cli.options import reuse
from common.errors import UsageError
from common.run import summaries
from common.settings import setting
from paddle_resnet.config import Config

_ABOUT = "Time an export, and score it on real images: on a CPU, or in TensorRT on a GPU."
TENSORRT_ONLY = ("workspace_size", "min_subgraph_size", "use_static")


# fmt: off
@dataclass(frozen=True)
class ServingConfig(Config):
    inference_dir: Path = setting(
        Path("inference"), "the export to time, or the run that holds it", "serving",
        aliases=("trt_inference_dir",))
    report_file: Path = setting(
        Path("inference.json"), "file to write the log to", "serving", metavar="FILE",
        aliases=("trt_log_path",))
    device: str = setting(
        "auto", "device to run on: auto, cpu, cuda or the number of a GPU", "serving",
        metavar="DEVICE")
    engine: str = setting(
        "auto", "inference engine; auto is TensorRT on a GPU and, on a CPU, Paddle for FP32 and "
        "onnxruntime for INT8", "serving", choices=("auto", "paddle", "onnxruntime", "tensorrt"))
    precision: str = setting(
        "FP32", "precision of inference; INT8 needs the export of a run with --qat", "serving",
        choices=("FP32", "FP16", "INT8"), aliases=("trt_precision",))
    use_synthetic: bool = setting(
        False, "time --benchmark-steps batches of random images instead of --data", "serving",
        aliases=("trt_use_synthetic",))
    compare: tuple[int, ...] = setting(  # type: ignore[assignment]  # benchmark's is a switch
        (), "batch sizes at which to time every engine and precision, on random images", "serving",
        low=1)
    benchmark_steps: int = reuse("benchmark_steps", group="serving")
    benchmark_warmup_steps: int = reuse("benchmark_warmup_steps", group="serving")
    dali_output_fp16: bool = setting(
        False, "accepted and unused, since exports take float32", "serving")

    workspace_size: int = setting(
        2**30, "memory that TensorRT may use while it builds an engine", "tensorrt",
        metavar="BYTES", low=1, aliases=("trt_workspace_size",))
    min_subgraph_size: int = setting(
        3, "smallest number of nodes that TensorRT builds an engine for", "tensorrt", low=1,
        aliases=("trt_min_subgraph_size",))
    use_static: bool = setting(
        False, "cache TensorRT's engines between runs", "tensorrt", aliases=("trt_use_static",))
    use_calib_mode: bool = setting(
        False, "not supported, since INT8 scales come from training with --qat", "tensorrt",
        aliases=("trt_use_calib_mode",))
    # fmt: on

    @property
    def gpu(self) -> int:
        """The number of the GPU to use, if one is used."""
        return int(self.device) if self.device.isdecimal() else 0

    @property
    def batch_sizes(self) -> tuple[int, ...]:
        """The batch sizes to time."""
        return self.compare or (self.batch_size,)

    @property
    def reads_images(self) -> bool:
        return not (self.use_synthetic or self.compare)

    def to_plain_config(self) -> Config:
        """Return a copy for the rest of the app, which knows no GPU numbers in --device.

        The copy also asks the loader for float32 images, since exports take no others.
        """
        device = "cuda" if self.device.isdecimal() else self.device
        return dataclasses.replace(self, device=device, dali_output_fp16=False)


def read(argv: Sequence[str]) -> ServingConfig:
    """Parse and check the flags of the inference command."""
    usage = f"{summaries.find_program_name()} inference [flags], or python inference.py [flags]"
    groups = ("serving", "tensorrt", "data", "input", "network", "log")
    flags, words = parse_flags(ServingConfig, argv, usage, _ABOUT, groups)
    if words:
        raise UsageError(f"unexpected argument {words[0]!r}. An export goes after --inference-dir.")
    config = command_line.configure(ServingConfig, flags=flags)

    problems = []
    if config.device not in ("auto", "cpu", "cuda") and not config.device.isdecimal():
        problems.append(
            f"--device is auto, cpu, cuda or the number of a GPU; not {config.device!r}"
        )
    if config.use_calib_mode:
        problems.append(
            "--use-calib-mode: INT8 scales come from training. Use the export of a run with --qat"
        )
    varied_by_compare = ("engine", "precision", "batch_size")
    choices = [settings.flag(name) for name in varied_by_compare if name in flags]
    if config.compare and choices:
        problems.append(f"--compare goes through all choices: leave out {' and '.join(choices)}")
    if not config.reads_images and (config.data or config.dataset):
        problems.append("--use-synthetic and --compare read no images: leave out --data")
    if problems:
        raise UsageError(".\n".join(problems) + ".")
    return config
