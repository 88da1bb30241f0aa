"""The doctor command."""

from common.cli import doctor
from common.distributed import accelerators
from common.errors import UsageError, show
from common.images.doctor import check_images
from tensorflow_epl_resnet import FOLDER
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.deploy import weight_loader
from tensorflow_epl_resnet.distributed import launch


def run(config: Config) -> None:
    requirements = FOLDER / "requirements.txt"
    problems = doctor.check_packages([requirements], {"tensorflow": "tensorflow-cpu"})
    try:
        show(f"this would run on {(chosen := launch.select_device(config))}")
        problems += (
            accelerators.describe_unused(config.device, launch.build()) if chosen == "cpu" else ()
        )
    except UsageError as error:
        problems.append(str(error))
    except (ImportError, OSError) as error:
        problems.append(f"TensorFlow does not load ({error}): pip install -r {requirements}")
    try:
        if config.checkpoint:
            source = weight_loader.load(config, problems.append)
            classes = len(source.manifest.classes)
            show(f"{source.folder}: a {source.manifest.network['model']} with {classes} classes")
    except UsageError as error:
        problems.append(str(error))
    if config.data:
        problems += check_images(config)
    doctor.conclude(problems)
