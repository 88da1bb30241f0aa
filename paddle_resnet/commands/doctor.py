"""The doctor command."""

from common import machine
from common.cli import doctor
from common.distributed import accelerators
from common.errors import UsageError, show
from common.images.doctor import check_images
from paddle_resnet import FOLDER
from paddle_resnet.config import Config
from paddle_resnet.distributed import devices

# For a pinned package, the one that may be installed in its place.
_GPU_BUILDS = {"paddlepaddle": "paddlepaddle-gpu", "onnxruntime": "onnxruntime-gpu"}
_DALI_FOR_CUDA_12 = "nvidia-dali-cuda120"


def run(config: Config) -> None:
    """Check the packages, the device, and any named weights and data; then list the problems."""
    requirements = FOLDER / "requirements.txt"
    problems = doctor.check_packages([requirements], _GPU_BUILDS)
    _show_dali_version()
    try:
        device = devices.import_paddle(config)
        show(f"devices: cpu and {devices.count_gpus()} GPUs; this would run on {device}")
        if device == "cpu":
            problems += accelerators.describe_unused(config.device, devices.describe_build())
        if config.checkpoint or config.pretrained:
            from paddle_resnet.deploy import weight_loader

            source = weight_loader.load(config, warn=problems.append)
            assert source
            show(f"{source.path}: a {source.architecture} with {source.output_count} classes")
    except UsageError as error:
        problems.append(str(error))
    except (ImportError, OSError) as error:
        problems.append(f"Paddle does not load ({error}): pip install -r {requirements}")
    if config.data:
        problems += check_images(config)
    doctor.conclude(problems)


def _show_dali_version() -> None:
    """Print the installed and the pinned version. DALI is optional, so it may be absent."""
    for package, pinned in machine.read_pins(FOLDER / "requirements-dali.txt").items():
        installed = machine.find_version(package) or machine.find_version(_DALI_FOR_CUDA_12)
        show(f"{package} {installed or 'is not installed'} (needed for --loader dali: {pinned})")
