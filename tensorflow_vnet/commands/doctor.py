"""The doctor command."""

from common import machine
from common.cli import doctor
from common.distributed import accelerators
from common.errors import UsageError, show
from tensorflow_vnet import FOLDER
from tensorflow_vnet.config import Config
from tensorflow_vnet.distributed import device, launch


def _check_cases(config: Config) -> list[str]:
    from tensorflow_vnet.dataloading import cases, grid, task
    from tensorflow_vnet.dataloading.volumes import BadFileError

    found = cases.completed(task.read(config))
    counts = f"{len(found.cases)} cases and {len(found.tests)} test scans"
    show(f"{found.name}: {counts} of {', '.join(found.modalities)}, labels {found.labels}")
    for note in found.notes:
        show(note)
    tests = [task.Case(path.name, path, path) for path in found.tests]
    results = [
        *cases.each(lambda case: cases.read_case(found, case)[0].shape, found.cases, show=True),
        *cases.each(lambda case: cases.read_scan(case.image, found.modalities).shape, tests),
    ]
    problems = [str(result) for result in results if isinstance(result, BadFileError)]
    named = zip([*found.cases, *tests], results, strict=True)
    try:
        grid.check_fit(config, {c.name: r for c, r in named if not isinstance(r, BadFileError)})
    except UsageError as error:
        problems.append(str(error))
    return problems


def run(config: Config) -> None:
    is_horovod = config.engine == "horovod" or machine.installed("horovod")
    file = FOLDER / ("requirements-horovod.txt" if is_horovod else "requirements.txt")
    problems = doctor.check_packages([file], {"tensorflow": "tensorflow-cpu"})
    problems += launch.gloo_problems() if config.engine == "horovod" else []
    try:
        show(f"this would run on {(chosen := device.select_device(config.device, 0, 1))}")
        problems += accelerators.unused(config.device, device.build()) if chosen == "cpu" else ()
        if config.checkpoint:
            from tensorflow_vnet.deploy import weight_loader

            source = weight_loader.load(config, problems.append)
            config = weight_loader.adopt(config, source)
            show(f"{source.folder}: a V-Net for {source.modalities}, labels {source.labels}")
    except UsageError as error:
        problems.append(str(error))
    except (ImportError, OSError, RuntimeError) as error:
        problems.append(f"TensorFlow does not load ({error}): pip install -r {file}")
    try:
        problems += _check_cases(config) if config.data or config.images else []
    except (ImportError, UsageError) as error:
        problems.append(str(error))
    doctor.conclude(problems)
