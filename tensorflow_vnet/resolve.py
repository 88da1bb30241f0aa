"""Why each setting has its value, for each command.

arguments.py gives the values of flags and recipe. The functions here add the other origins, and
return a config that no longer changes. `settings.ORIGINS` has the order in which origins win.
The rules of the plan are in dataloading/auto/planning.py.
"""

from collections.abc import Callable
from dataclasses import replace

from common import checkpoints, settings
from common.distributed import sizing
from common.errors import UsageError
from common.run import resuming, run_folder, summaries
from common.run.weights import find_run_settings
from common.scratch import scratch_folder
from tensorflow_vnet import APP
from tensorflow_vnet.config import PLACES, PLAN, Config
from tensorflow_vnet.dataloading import cases, discovery, flips, layouts, sample, splits
from tensorflow_vnet.dataloading.task import Task
from tensorflow_vnet.deploy import weight_loader
from tensorflow_vnet.deploy.weight_loader import Weights
from tensorflow_vnet.distributed.process_group import ProcessGroup

_BENCHMARK_ON_A_CPU = {"warmup_steps": 24}


def for_training(config: Config, group: ProcessGroup) -> tuple[Config, splits.Data, Weights | None]:
    """Return the config, the data and, unless the run resumes, the weights to start from."""
    own, source = resuming.read_saved_settings(config, APP), None
    config = resuming.restore_settings(
        located(config), own, ["fit"]
    )  # it decides which the others are
    config = resuming.restore_settings(
        config, own, (*config.stored_network, *config.stored_preprocessing)
    )
    config = settings.overrule(config, checkpoint=settings.pick(own, ["correct_ct"]))
    for name, value in settings.pick(own, flips.open_settings(config)).items():
        if value != settings.to_json_value(getattr(config, name)):  # its data ruled out a flip
            config = settings.overrule(config, checkpoint={name: value})
    if config.uses_patches and own.get("fit") == "patch":  # a run keeps the plan that it began with
        config = settings.resolve(config, checkpoint=settings.pick(own, PLAN))
    if config.checkpoint and not own:
        source = weight_loader.load(config, group.info)
        config = source.configure(config, trains=True)
    config = sizing.resolve_replicas(config, own, group.size, accumulates=False)
    return *splits.load(config, group, source.manifest if source else None), source


def for_all_folds(config: Config) -> Config:
    assert config.out
    begun_folds = weight_loader.fold_runs(config.out)
    before = settings.pick(run_folder.read_settings(config.out, APP) or {}, ["surface_tolerance"])
    config = settings.resolve(located(config), checkpoint=before)
    if (tolerance := before.get("surface_tolerance")) not in (None, config.surface_tolerance):
        raise UsageError(
            f"the folds in {config.out} are scored at --surface-tolerance {tolerance}."
        )
    if begun_folds:  # all folds read the masks alike
        manifest = checkpoints.find_manifest(begun_folds[0])
        first = manifest.settings if manifest else {}
        config = settings.resolve(config, checkpoint=settings.pick(first, ["dicom_rules"]))
    return config


def for_export(config: Config, warn: Callable[[str], None]) -> tuple[Config, Weights]:
    source = weight_loader.load(config, warn)
    return source.configure(config), source


def for_inference(config: Config, warn: Callable[[str], None]) -> tuple[Config, list[Weights]]:
    assert config.checkpoint
    places = weight_loader.members([config.checkpoint, *config.ensemble], warn)
    sources = [weight_loader.load(replace(config, checkpoint=place), warn) for place in places]
    if places != [config.checkpoint]:
        folders = ", ".join(str(summaries.shorten_path(one.folder)) for one in sources)
        warn(f"An ensemble of {folders}")
    return weight_loader.shared_config(config, sources), sources


def for_evaluation(config: Config, group: ProcessGroup) -> tuple[Config, list[Weights]]:
    config, sources = for_inference(config, group.info)
    if not (config.data or config.images or config.dataset):
        if not (run := find_run_settings(sources[0].folder / checkpoints.MANIFEST, APP)):
            raise UsageError("these weights come with no run, so give --data DIR.")
        config = settings.resolve(config, parent=settings.pick(run, PLACES))
    loss = {"loss": sources[0].manifest.stored["loss"]}
    return settings.overrule(located(config), weights=loss), sources


def for_timing(config: Config, group: ProcessGroup) -> Config:
    """Return the config of main.py's --benchmark, and the benchmark command's before its plan."""
    on_device = _BENCHMARK_ON_A_CPU if group.device == "cpu" else {}
    return settings.resolve(located(config) if config.exec_mode else config, fallback=on_device)


def for_benchmark(config: Config, group: ProcessGroup) -> tuple[Config, Task, splits.Split]:
    """Return the config and the cases to train on, which are generated if it names none."""
    config = for_timing(config, group)
    if config.data or config.images:
        return _with_all_cases(config, group)
    with scratch_folder() as scratch:
        sample.write(scratch, cases=8, tests=0, largest=config.input_shape)
        config, found, loaded = _with_all_cases(replace(config, data=scratch), group)
    return config, replace(found, name="a generated sample"), loaded


def _with_all_cases(config: Config, group: ProcessGroup) -> tuple[Config, Task, splits.Split]:
    found = cases.add_digests(discovery.complete_task(layouts.read(config), config.regions))
    if config.uses_patches:
        config, data = splits.plan_and_prepare(config, found, (found.cases, ()), group)
        return config, data.task, data.train
    return config, found, splits.load_split(config, found, found.cases, group)


def located(config: Config) -> Config:
    """Return the configuration with --data set, if it names a data set."""
    return replace(config, data=sample.locate(config.dataset)) if config.dataset else config
