"""The doctor command."""

from dataclasses import replace

from common import machine
from common.cli import doctor
from common.data.seen import Seen
from common.distributed import accelerators
from common.errors import UsageError, show
from tensorflow_vnet import FOLDER
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import layouts
from tensorflow_vnet.distributed import device, launch


def _check_cases(config: Config, gpu: device.Gpu | None) -> list[str]:
    from tensorflow_vnet.dataloading import cases, discovery, hold_out, task
    from tensorflow_vnet.dataloading.auto import intensities, planning, survey
    from tensorflow_vnet.imaging import grid
    from tensorflow_vnet.imaging.files import profiles, reading
    from tensorflow_vnet.imaging.files.volumes import BadFileError

    found = cases.add_digests(discovery.complete_task(layouts.read(config), config.regions))
    counts = f"{len(found.cases)} cases and {len(found.tests)} test scans"
    show(f"{found.name}: {counts} of {', '.join(found.modalities)}, labels {found.labels}")
    for note in (*found.notes, *discovery.describe_labels(found)):
        show(note)
    tests = [task.Case(path.name, path, path) for path in found.tests]
    read = list(
        cases.map_cases(
            lambda case: survey.measure(found, case), found.cases, show_progress=True, max_threads=2
        )
    )
    shapes = list(
        cases.map_cases(
            lambda c: reading.read_scan(c.source, found.modalities, found.rules).shape, tests
        )
    )
    problems = [str(result) for result in (*read, *shapes) if isinstance(result, BadFileError)]
    pairs = zip(found.cases, read, strict=True)
    sound = {case.name: one for case, one in pairs if not isinstance(one, BadFileError)}
    measures = list(sound.values())
    sizes = {c.name: s for c, s in zip(tests, shapes, strict=True) if isinstance(s, tuple)}
    try:
        split = hold_out.for_training(
            replace(config, fold=0) if config.fold == "all" else config, found, Seen()
        )
        counts = f"{len(split.train)} training and {len(split.val)} held-out cases"
        show("\n".join([*split.notes, *split.overlap.warnings(), counts]))
    except UsageError as error:
        show(f"Warning: this cannot be trained on, since {error}")
    try:
        grid.check_fit(config, {**{name: tuple(one.shape) for name, one in sound.items()}, **sizes})
        if measures:
            for text in discovery.check_presence(found.labels, [m.presence for m in measures]):
                show(f"Warning: {text}")
        if measures and config.uses_patches:
            found = intensities.with_modalities(found, measures, show)
            show(planning.describe(planning.plan(config, found, measures, gpu)))
    except UsageError as error:
        problems.append(str(error))
    for note in profiles.describe_reading([one.profile for one in measures], found.modalities):
        show(note)
    return problems


def run(config: Config) -> None:
    is_horovod = config.engine == "horovod" or machine.find_version("horovod")
    file = FOLDER / ("requirements-horovod.txt" if is_horovod else "requirements.txt")
    problems = doctor.check_packages([file], {"tensorflow": "tensorflow-cpu"})
    problems += launch.gloo_problems() if config.engine == "horovod" else []
    as_trained, gpu = config, None
    try:
        show(f"this would run on {(chosen := device.select_device(config.device, 0, 1))}")
        problems += (
            accelerators.describe_unused(config.device, device.build()) if chosen == "cpu" else ()
        )
        gpu = device.own_gpu()
        if config.checkpoint:
            from tensorflow_vnet import resolve

            as_trained, source = resolve.for_export(config, problems.append)
            show(f"{source.folder}: a V-Net for {source.modalities}, labels {source.labels}")
    except UsageError as error:
        problems.append(str(error))
    except (ImportError, OSError, RuntimeError) as error:
        problems.append(f"TensorFlow does not load ({error}): pip install -r {file}")
    try:
        problems += _check_cases(as_trained, gpu) if config.data or config.images else []
    except (ImportError, UsageError) as error:
        problems.append(str(error))
    doctor.conclude(problems)
