"""The doctor command."""

from common.cli import doctor
from common.distributed import accelerators
from common.errors import UsageError, show
from common.images.doctor import check_images
from tensorflow_epl_resnet import FOLDER
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.deploy import weight_loader
from tensorflow_epl_resnet.deploy.manifest_part import WeightsPart
from tensorflow_epl_resnet.distributed import devices

_REQUIREMENTS = FOLDER / "requirements.txt"


def run(config: Config) -> None:
    """Check the packages, the device, and any weights and data, and report all problems."""
    # tensorflow-cpu may be installed in the place of tensorflow.
    problems = doctor.check_packages([_REQUIREMENTS], {"tensorflow": "tensorflow-cpu"})
    problems += _check_device(config)
    if config.checkpoint:
        problems += _check_weights(config)
    if config.data:
        problems += check_images(config)
    doctor.conclude(problems)


def _check_device(config: Config) -> list[str]:
    """Show the device that a run would use, and return the problems with it."""
    try:
        device = devices.select_device(config)
        show(f"this would run on {device}")
        if device != "cpu":
            return []
        return list(accelerators.describe_unused(config.device, devices.describe_build()))
    except UsageError as error:
        return [str(error)]
    except (ImportError, OSError) as error:
        return [f"TensorFlow does not load ({error}): pip install -r {_REQUIREMENTS}"]


def _check_weights(config: Config) -> list[str]:
    """Show what --checkpoint holds, and return the problems with it."""
    problems: list[str] = []
    try:
        source = weight_loader.find_weights(config, warn=problems.append)
        model = source.manifest.read_part(WeightsPart).network.model
        show(f"{source.folder}: a {model} with {len(source.manifest.classes)} classes")
    except UsageError as error:
        problems.append(str(error))
    return problems
