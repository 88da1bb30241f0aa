"""The doctor command."""

from common.cli import doctor
from common.distributed import accelerators
from common.errors import UsageError, show
from common.images.doctor import check_images
from mindspore_slb import FOLDER
from mindspore_slb.config import Config
from mindspore_slb.dataloading import cifar
from mindspore_slb.distributed import launch


def run(config: Config) -> None:
    requirements = FOLDER / "requirements.txt"
    problems = doctor.check_packages([requirements])
    try:
        launch.import_mindspore()
        show(f"devices: {', '.join(launch.available_devices())}")
        show(f"this would run on {(chosen := launch.choose_device(config))}")
        problems += (
            accelerators.describe_unused(config.device, launch.build()) if chosen == "cpu" else ()
        )
        if config.checkpoint or config.pretrained:
            from mindspore_slb import resolve

            found, source = resolve.for_inference(config, problems.append)
            show(f"{source.path}: a {found.quant_type} {found.model}, {source.outputs} classes")
    except UsageError as error:
        problems.append(str(error))
    except (ImportError, OSError) as error:
        problems.append(f"MindSpore does not load ({error}): pip install -r {requirements}")
    if config.data:
        problems += _check_cifar(config) if cifar.is_in(config.data) else check_images(config)
    doctor.conclude(problems)


def _check_cifar(config: Config) -> list[str]:
    assert config.data
    problems = []
    for path in (path for split in cifar.files(config.data) for path in split):
        try:
            show(f"{path}: {len(cifar.read_file(path))} images")
        except UsageError as error:
            problems.append(str(error))
    return problems
