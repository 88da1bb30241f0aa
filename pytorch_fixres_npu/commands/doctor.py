"""The doctor command."""

from common import machine
from common.cli import doctor
from common.distributed import accelerators
from common.errors import UsageError, show
from common.images.doctor import check_images
from pytorch_fixres_npu import FOLDER
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.distributed import toolchain


def _check_framework(config: Config, problems: list[str]) -> None:
    """Show the device and the weights that a command would use, and add to `problems`."""
    # Imported here, since a PyTorch that does not load is one of the problems to report.
    from pytorch_fixres_npu.dataloading import workers
    from pytorch_fixres_npu.distributed import device, process_group

    selected = device.select(config.device)
    worker_count = workers.count_workers(config, process_group.ProcessGroup(selected))
    show(f"this would run on {selected.name}, with {worker_count} loader processes")
    if selected.kind == "cpu":
        problems += accelerators.describe_unused(config.device, device.describe_build())
    if config.compile:
        problems += toolchain.find_problems(selected.kind)
    elif config.compile is None and selected.gains_by_compiling():
        for problem in toolchain.find_problems(selected.kind):
            show(f"a long training would be slower than it could be: {problem}")
    if config.checkpoint or config.pretrained:
        from pytorch_fixres_npu.deploy import weight_loader  # torchvision takes two seconds

        source = weight_loader.load(config, warn=problems.append)
        assert source
        show(f"{source.path}: a {source.architecture} with {source.class_count} classes")


def run(config: Config) -> None:
    """Check the packages, the device, the weights and the data, and report all their problems."""
    requirements = [FOLDER / "requirements.txt"]
    if config.device == "npu" or machine.find_version("torch-npu"):
        requirements.append(FOLDER / "requirements-npu.txt")
    problems = doctor.check_packages(requirements)
    try:
        _check_framework(config, problems)
    except UsageError as error:
        problems.append(str(error))
    except (ImportError, OSError, RuntimeError) as error:
        problems.append(f"PyTorch does not load ({error}): pip install -r {requirements[0]}")
    if config.data:
        problems += check_images(config, takes_several=True)
    doctor.conclude(problems)
