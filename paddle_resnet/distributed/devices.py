"""Importing Paddle, and choosing the device and the loader that suits it.

Paddle reads its environment variables once, on import. So nothing here imports it at the top.
"""

import logging
import os
import warnings
from importlib.util import find_spec

from common import machine
from common.distributed import accelerators
from common.errors import UsageError
from common.images.tuning.augmentation import Augmentation
from common.logging import silence_output
from common.run import resuming
from common.signals import stop_on_signals
from paddle_resnet import APP, FOLDER
from paddle_resnet.config import Config
from paddle_resnet.distributed import extras

# Values of MKL_DEBUG_CPU_TYPE.
_MKL_AVX2 = "5"
_MKL_AVX512 = "7"
_GLOG_ERRORS_ONLY = "2"
# Paddle's kernel of the residual unit takes no strided 1 x 1 convolution on Volta, and refuses
# Hopper and later GPUs, for which cuDNN lacks the functions that it calls.
_FIRST_CAPABILITY_OF_UNITS = 7.5
_LAST_CAPABILITY_OF_UNITS = 8.9
_VOLTA = (7, 0)  # the lowest compute capability at which Paddle's AMP uses float16


def count_local_ranks() -> int:
    """Return the number of ranks on this machine, as Paddle's launcher states it."""
    return int(os.environ.get("PADDLE_LOCAL_SIZE", 1))


def _set_cpu_variables() -> None:
    """Share the cores among the ranks, and let MKL use the processor's vector instructions."""
    threads = max(1, machine.count_cores() // count_local_ranks())
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    # Paddle's MKL 2019 uses its slowest kernels on AMD processors unless it is told what they have.
    is_amd = machine.read_cpu_info("vendor_id") == "AuthenticAMD"
    if is_amd and machine.cpu_has("avx2", "fma"):
        has_avx512 = machine.cpu_has("avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl")
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", _MKL_AVX512 if has_avx512 else _MKL_AVX2)


def import_paddle(config: Config) -> str:
    """Load Paddle quietly, with the settings that it reads only once; return the device to use."""
    if not find_spec("paddle"):
        raise UsageError(f"Paddle is not installed: pip install -r {FOLDER / 'requirements.txt'}")
    # Paddle's compiler would take its headers from there, and a cluster may name another CUDA.
    os.environ.pop("CUDA_PATH", None)
    _set_cpu_variables()
    is_verbose = bool(os.environ.get("REPRISE_VERBOSE"))
    if not is_verbose:
        os.environ.setdefault("GLOG_minloglevel", _GLOG_ERRORS_ONLY)
    with silence_output():
        import paddle
        import paddle.distributed.fleet
    if not is_verbose:
        warnings.filterwarnings("ignore", module=r"paddle|nvidia")
        logging.disable(logging.WARNING)
    paddle.disable_signal_handler()  # it answers SIGTERM with a C++ stack dump
    # Our own handlers take the place of Paddle's.
    stop_on_signals()
    return choose_device(config)


def describe_build() -> accelerators.Build:
    """Return the installed Paddle's CUDA version, and the likely cause if it finds no GPU."""
    import paddle

    if paddle.is_compiled_with_cuda():
        cuda_major = int(str(paddle.version.cuda()).split(".")[0])
        cause = "its CUDA runtime counts no device. Check CUDA_VISIBLE_DEVICES and LD_LIBRARY_PATH"
        return accelerators.Build("Paddle", cuda_major, cause)
    cause = (
        "this is its CPU build. Install requirements-gpu.txt (driver 580 or later) or "
        "requirements-cu126.txt (up to Hopper), as run.sh does"
    )
    return accelerators.Build("Paddle", None, cause)


def count_gpus() -> int:
    """Return the number of visible GPUs, or 0 if this build of Paddle has no kernels for them."""
    import paddle

    if not paddle.is_compiled_with_cuda():
        return 0
    count = paddle.device.cuda.device_count()
    if count == 0:
        return 0
    capability = paddle.device.cuda.get_device_capability(0)
    return count if accelerators.has_kernels_for(describe_build().cuda, capability) else 0


def count_gpus_for(config: Config) -> int:
    """Import Paddle, and return the number of GPUs that a run with this config may use."""
    device = import_paddle(config)
    return count_gpus() if device == "cuda" else 0


def explain_no_float16(gpu_count: int) -> str:
    """Return why --amp has no effect on one of the first `gpu_count` GPUs, or "" if it has."""
    import paddle

    for gpu in range(gpu_count):
        major, minor = paddle.device.cuda.get_device_capability(gpu)
        if (major, minor) < _VOLTA:
            return (
                f"--amp needs Volta or later: on GPU {gpu}, whose compute capability is "
                f"{major}.{minor}, Paddle stays in float32"
            )
    return ""


def _require_float16(config: Config) -> None:
    """Refuse --amp on GPUs that are too old for it, of which Paddle would only warn.

    A run that began with --amp is let through, since it cannot resume without that flag.
    """
    obstacle = explain_no_float16(config.nproc)
    if not obstacle:
        return
    saved = resuming.read_saved_settings(config, APP) if config.out else {}
    if not saved.get("amp"):
        raise UsageError(f"{obstacle}. Leave it out.")


def are_all_gpus_too_old_for_amp() -> bool:
    """Return whether nvidia-smi lists only GPUs before Volta. This does not import Paddle."""
    capabilities = [gpu.capability for gpu in accelerators.list_gpus() if gpu.capability]
    volta_major, _ = _VOLTA
    return bool(capabilities) and max(capabilities) < volta_major


def choose_device(config: Config) -> str:
    """Return "cuda" or "cpu", and refuse settings that need more or later GPUs than there are."""
    gpus = 0 if config.device == "cpu" else count_gpus()
    if gpus:
        if config.nproc > gpus:
            raise UsageError(f"--nproc {config.nproc} needs as many GPUs, and {gpus} are visible.")
        if config.amp:
            _require_float16(config)
        return "cuda"
    if config.device == "cuda":
        raise UsageError(f"--device cuda: {accelerators.explain_missing_gpu(describe_build())}")
    if config.amp:
        refusal = "--amp needs a GPU: on a CPU Paddle would stay in float32. Leave it out."
        hints = accelerators.describe_unused(config.device, describe_build())
        raise UsageError("\n".join([refusal, *hints]))
    return "cpu"


def explain_no_residual_unit(capability: float) -> str:
    """Return why a GPU of this compute capability cannot run --fuse-resunit, or "" if it can."""
    if _FIRST_CAPABILITY_OF_UNITS <= capability <= _LAST_CAPABILITY_OF_UNITS:
        return ""
    return (
        f"needs a GPU of compute capability {_FIRST_CAPABILITY_OF_UNITS} to "
        f"{_LAST_CAPABILITY_OF_UNITS}, and this one has {capability}"
    )


def require_loader(config: Config, device: str) -> str:
    """Return the name of the loader to use, "plain" or "dali", and install DALI if need be."""
    # DALI's pipeline has one image size, and no augmentation but the crop and the mirror.
    needs_pillow = config.train_size or Augmentation(config, config.image_size).is_on
    if config.loader == "plain":
        return "plain"
    if config.loader == "auto" and (device == "cpu" or needs_pillow):
        return "plain"
    if needs_pillow:
        raise UsageError(
            "--train-size, mixup, CutMix, TrivialAugment and random erasing need --loader plain."
        )
    if not extras.is_dali_installed():
        extras.install(FOLDER / "requirements-dali.txt", "--loader dali")
    return "dali"
