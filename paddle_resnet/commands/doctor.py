"""The doctor command."""

from common import machine
from common.cli import doctor
from common.distributed import accelerators
from common.errors import UsageError, show
from common.images.doctor import check_images
from paddle_resnet import FOLDER
from paddle_resnet.config import Config
from paddle_resnet.distributed import launch


def run(config: Config) -> None:
    requirements = FOLDER / "requirements.txt"
    gpu_builds = {name: f"{name}-gpu" for name in ("paddlepaddle", "onnxruntime")}
    problems = doctor.check_packages([requirements], gpu_builds)
    for package, needed in machine.read_pins(FOLDER / "requirements-dali.txt").items():
        found = machine.find_version(package) or machine.find_version("nvidia-dali-cuda120")
        show(f"{package} {found or 'is not installed'} (needed for --loader dali: {needed})")
    try:
        device = launch.import_paddle(config)
        show(f"devices: cpu and {launch.gpu_count()} GPUs; this would run on {device}")
        problems += (
            accelerators.describe_unused(config.device, launch.build()) if device == "cpu" else ()
        )
        if config.checkpoint or config.pretrained:
            from paddle_resnet.deploy import weight_loader

            source = weight_loader.load(config, problems.append)
            assert source
            show(f"{source.path}: a {source.architecture} with {source.outputs} classes")
    except UsageError as error:
        problems.append(str(error))
    except (ImportError, OSError) as error:
        problems.append(f"Paddle does not load ({error}): pip install -r {requirements}")
    if config.data:
        problems += check_images(config)
    doctor.conclude(problems)
