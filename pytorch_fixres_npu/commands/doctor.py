"""The doctor command."""

from common import machine
from common.cli import doctor
from common.distributed import accelerators
from common.errors import UsageError, show
from common.images.doctor import check_images
from pytorch_fixres_npu import FOLDER
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.distributed import toolchain


def run(config: Config) -> None:
    files = [FOLDER / "requirements.txt"]
    if config.device == "npu" or machine.find_version("torch-npu"):
        files.append(FOLDER / "requirements-npu.txt")
    problems = doctor.check_packages(files)
    try:
        from pytorch_fixres_npu.dataloading import loader
        from pytorch_fixres_npu.deploy import weight_loader
        from pytorch_fixres_npu.distributed import device, process_group

        chosen = device.select(config.device)
        workers = loader.worker_count(config, process_group.ProcessGroup(chosen))
        show(f"this would run on {chosen.name}, with {workers} loader processes")
        if chosen.kind == "cpu":
            problems += accelerators.describe_unused(config.device, device.build())
        if chosen.compiles(config):
            problems += toolchain.problems(chosen.kind)
        if source := weight_loader.load(config, problems.append):
            show(f"{source.path}: a {source.architecture} with {source.outputs} classes")
    except UsageError as error:
        problems.append(str(error))
    except (ImportError, OSError, RuntimeError) as error:
        problems.append(f"PyTorch does not load ({error}): pip install -r {files[0]}")
    if config.data:
        problems += check_images(config, takes_several=True)
    doctor.conclude(problems)
