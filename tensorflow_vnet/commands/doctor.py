"""The doctor command."""

from common import machine
from common.cli import doctor
from common.distributed import accelerators
from common.errors import UsageError, show
from tensorflow_vnet import FOLDER
from tensorflow_vnet.config import Config
from tensorflow_vnet.distributed import device, launch


def _check_data(config: Config, gpu: device.Gpu | None) -> list[str]:
    """Describe the data that `config` names, if any, and return its problems."""
    if not (config.data or config.images):
        return []
    try:
        from tensorflow_vnet.commands import check_data  # its libraries may be what is missing

        return check_data.check(config, gpu)
    except (ImportError, UsageError) as error:
        return [str(error)]


def run(config: Config) -> None:
    """Check the packages, the device, and any weights and data; then list every problem."""
    has_horovod = config.engine == "horovod" or machine.find_version("horovod")
    requirements = FOLDER / ("requirements-horovod.txt" if has_horovod else "requirements.txt")
    # The package tensorflow-cpu will do in place of tensorflow.
    problems = doctor.check_packages([requirements], {"tensorflow": "tensorflow-cpu"})
    if config.engine == "horovod":
        problems += launch.find_gloo_problems()
    gpu = None
    try:
        device_name = device.select_device(config.device, local_rank=0, local_size=1)
        show(f"this would run on {device_name}")
        if device_name == "cpu":
            problems += accelerators.describe_unused(config.device, device.describe_build())
        gpu = device.describe_gpu()
        if config.checkpoint:
            from tensorflow_vnet import resolve

            # Open the weights as an export would. Each warning about them counts as a problem.
            config, source = resolve.resolve_export(config, problems.append)
            show(f"{source.folder}: a V-Net for {source.modalities}, labels {source.labels}")
    except UsageError as error:
        problems.append(str(error))
    except (ImportError, OSError, RuntimeError) as error:
        problems.append(f"TensorFlow does not load ({error}): pip install -r {requirements}")
    doctor.conclude(problems + _check_data(config, gpu))
