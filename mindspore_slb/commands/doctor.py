"""The doctor command. Each check prints what it finds, and returns the problems as messages.

`request` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

from pathlib import Path

from common.cli import doctor
from common.distributed import accelerators
from common.errors import UsageError, show
from common.images.doctor import check_images
from mindspore_slb import FOLDER
from mindspore_slb.config import Config
from mindspore_slb.dataloading import cifar
from mindspore_slb.distributed import devices, framework


def run(config: Config) -> None:
    """Check the packages, the device, and any weights and data, and report all problems."""
    requirements = FOLDER / "requirements.txt"
    problems = doctor.check_packages([requirements])
    try:
        framework.import_mindspore()
        problems += _check_devices(config)
        if config.checkpoint or config.pretrained:
            _check_weights(config, problems)
    except UsageError as error:
        problems.append(str(error))
    except (ImportError, OSError) as error:
        problems.append(f"MindSpore does not load ({error}): pip install -r {requirements}")
    if config.data and cifar.has_cifar_files(config.data):
        problems += _check_cifar(config.data)
    elif config.data:
        problems += check_images(config)
    doctor.conclude(problems)


def _check_devices(config: Config) -> list[str]:
    """Show the usable devices and the chosen one. Return a problem for an idle accelerator."""
    show(f"devices: {', '.join(devices.list_available())}")
    device = devices.choose_device(config)
    show(f"this would run on {device}")
    if device != "cpu":
        return []
    return list(accelerators.describe_unused(config.device, devices.describe_build()))


def _check_weights(request: Config, problems: list[str]) -> None:
    """Load the named weights, and add to `problems` any warning that this gives."""
    from mindspore_slb import resolve  # it imports MindSpore, which may be what is broken

    config, source = resolve.resolve_inference(request, warn=problems.append)
    show(f"{source.path}: a {config.quant_type} {config.model}, {source.output_count} classes")


def _check_cifar(root: Path) -> list[str]:
    """Show the number of images in each CIFAR-10 file, and return a problem for each bad file."""
    train_files, test_files = cifar.find_train_and_test_files(root)
    problems = []
    for path in train_files + test_files:
        try:
            show(f"{path}: {len(cifar.read_records(path))} images")
        except UsageError as error:
            problems.append(str(error))
    return problems
