"""Choosing among an NPU, a GPU and the CPU, and saying why one cannot be used.

MindSpore is imported inside the functions, since its environment must be set up first.
"""

from typing import Any

from common.distributed import accelerators
from common.errors import UsageError
from common.logging import silence_output
from mindspore_slb.config import Config
from mindspore_slb.distributed import framework

# MindSpore's name for each --device, in the order that auto prefers.
DEVICE_TARGETS = {"npu": "Ascend", "cuda": "GPU", "cpu": "CPU"}
_CUDA_MAJOR_VERSION = 11  # the only one that MindSpore is built for


def list_available() -> list[str]:
    """Return the devices that MindSpore can use here, the best first."""
    with silence_output():
        devices = [device for device in DEVICE_TARGETS if _get_context(device).is_available()]
    if "cuda" in devices and _are_all_gpus_too_old():
        devices.remove("cuda")
    return devices


def _are_all_gpus_too_old() -> bool:
    """Return whether MindSpore has kernels for no GPU. It would use one, and may get zeros."""
    capabilities = [gpu.capability for gpu in accelerators.list_gpus() if gpu.capability]
    if not capabilities:
        return False
    major, minor = divmod(round(10 * max(capabilities)), 10)
    return not accelerators.has_kernels_for(_CUDA_MAJOR_VERSION, (major, minor))


def choose_device(config: Config) -> str:
    """Return the device that --device asks for, or refuse with the reason why it is unusable."""
    available = list_available()
    if config.device == "auto":
        return available[0]
    if config.device in available:
        return config.device
    if config.device == "cuda":
        reason = accelerators.explain_missing_gpu(describe_build())
    else:
        reason = accelerators.explain_missing_npu(describe_build())
    target = DEVICE_TARGETS[config.device]
    raise UsageError(f"--device {config.device} (device_target {target}): {reason}")


def count_accelerators(config: Config) -> int:
    """Return the number of GPUs or NPUs that the command could use, or 0 if it runs on the CPU."""
    framework.import_mindspore()
    device = choose_device(config)
    if device == "cpu":
        return 0
    return int(_get_context(device).device_count())


def describe_build() -> accelerators.Build:
    """Return what to tell a user whose GPU or NPU the installed MindSpore does not see."""
    cuda_home = framework.find_cuda_11()
    if cuda_home:
        gpu_cause = (
            f"its GPU back end does not load{_quote_load_error('gpu')}. "
            f"Put {cuda_home / 'lib64'} and cuDNN 8 on LD_LIBRARY_PATH"
        )
    else:
        gpu_cause = (
            "it needs CUDA 11.6 to 11.8 with nvcc, and cuDNN 8. Install them, and set CUDA_HOME"
        )
    npu_cause = (
        f"its Ascend back end does not load{_quote_load_error('ascend')}. "
        "Install CANN 9.1 and source its set_env.sh, as run.sh does"
    )
    return accelerators.Build("MindSpore", _CUDA_MAJOR_VERSION, gpu_cause, npu_cause)


def _quote_load_error(back_end: str) -> str:
    """Return why MindSpore could not load a back end, "gpu" or "ascend", for use in a message.

    The result is the loader's error in brackets after a space, or "" if there was no error.
    """
    from mindspore._c_expression import MSContext

    for line in MSContext.get_instance().load_plugin_error().splitlines():
        if f"libmindspore_{back_end}.so" in line:
            return f" ({line.strip()})"
    return ""


def _get_context(device: str) -> Any:
    """Return MindSpore's module for a kind of device."""
    from mindspore import device_context

    contexts = {"npu": device_context.ascend, "cuda": device_context.gpu, "cpu": device_context.cpu}
    return contexts[device]
