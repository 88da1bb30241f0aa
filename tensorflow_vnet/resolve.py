"""Why each setting has its value, for each command.

arguments.py gives the values of flags and recipe. The functions here add the other origins, and
return a config that no longer changes. `settings.ORIGINS` has the order in which origins win.
What stored weights decide is in deploy/stored_settings.py, since `Segmenter` needs it without
TensorFlow. The rules of the plan are in dataloading/auto/planning.py, and those of a warm start in
deploy/inherited_plan.py.

A `warn` parameter is a function that prints a message. In `settings.resolve` and
`settings.overrule`, the keyword names the origin of the values.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from common import checkpoints, settings
from common.cli import recipes
from common.distributed import sizing
from common.errors import UsageError
from common.run import resuming, run_folder
from common.run.weights import find_run_settings
from common.scratch import scratch_folder
from tensorflow_vnet import APP, FOLDER
from tensorflow_vnet.config import PLACES, PLAN, SPLIT, Config
from tensorflow_vnet.dataloading import cases, discovery, flips, layouts, sample, splits
from tensorflow_vnet.dataloading.auto import planning
from tensorflow_vnet.dataloading.task import Case, Task
from tensorflow_vnet.deploy import inherited_plan, stored_settings, weight_loader
from tensorflow_vnet.deploy.inherited_plan import Inheritance
from tensorflow_vnet.deploy.weight_loader import Weights
from tensorflow_vnet.distributed.process_group import ProcessGroup
from tensorflow_vnet.engine import parent_comparison, warm_start
from tensorflow_vnet.engine.warm_start import Parent

_BENCHMARK_ON_A_CPU = {"warmup_steps": 24}


def _restore_settings(config: Config, saved: dict[str, Any]) -> Config:
    """Return `config` with the `saved` settings that a run keeps when it resumes."""
    # --fit comes first, since it decides which settings describe the network.
    config = resuming.restore_settings(config, saved, ["fit"])
    names = (*config.stored_network, *config.stored_preprocessing)
    config = resuming.restore_settings(config, saved, names)
    # Whether 1024 is subtracted from CT stays as the run began, whatever the flags imply now.
    config = settings.overrule(config, checkpoint=settings.pick(saved, ["correct_ct"]))
    if config.lr_factor is None:  # a parent's score may have chosen it
        config = settings.overrule(config, checkpoint=settings.pick(saved, ["lr_factor"]))
    # The run may have turned off flips that would confuse its labels. They stay off.
    for name, value in settings.pick(saved, flips.list_open_settings(config)).items():
        if value != settings.to_json_value(getattr(config, name)):  # its data ruled out a flip
            config = settings.overrule(config, checkpoint={name: value})
    if config.uses_patches and saved.get("fit") == "patch":
        config = settings.resolve(config, checkpoint=settings.pick(saved, PLAN))
    return config


def _read_patch_training() -> dict[str, Any]:
    """Return how the recipe `auto` trains, without how it fits and divides the cases."""
    recipe = recipes.read_recipe(Config, FOLDER / "recipes" / "auto.yaml")
    return {name: value for name, value in recipe.items() if name not in ("fit", *SPLIT)}


def _offer_patch_training(config: Config, saved: dict[str, Any]) -> Config:
    """Let a warm start on patches that names no recipe train as `auto` does.

    The defaults are those of NVIDIA's network. A run that resumes keeps its `saved` settings.
    """
    if config.recipe or not (config.checkpoint and config.uses_patches):
        return config
    training = _read_patch_training()
    if saved:
        return settings.resolve(config, checkpoint=settings.pick(saved, training))
    if config.momentum:  # which asks for RMSProp
        del training["optimizer"]
    return settings.resolve(config, fallback=training)


def resolve_training(
    config: Config, group: ProcessGroup
) -> tuple[Config, splits.Data, Parent | None]:
    """Return the config, the data and, unless the run resumes, the network to start from."""
    saved = resuming.read_saved_settings(config, APP)
    config = _restore_settings(locate_dataset(config), saved)
    source = None
    if config.checkpoint and not saved:
        source = weight_loader.load(config, group.info)
        config = stored_settings.adopt(config, source, for_training=True)
    config = _offer_patch_training(config, saved)
    # Each process is one replica of the network, so a run must resume with as many as it had.
    config = sizing.resolve_replicas(config, saved, group.size, accumulates=False)
    selection = splits.select_cases(config, group, source.manifest if source else None)
    if config.uses_patches:
        train_and_val = (selection.chosen.train, selection.chosen.val)
        config, data, parent = _resolve_plan(config, selection.task, train_and_val, group, source)
    else:
        config, data, parent = _resolve_whole_scans(config, selection, group, source)
    if parent:
        config = _resolve_rate(config, parent)
    return config, splits.complete_data(data, selection, group), parent


def _resolve_rate(config: Config, parent: Parent) -> Config:
    """Lower the learning rate as far as the parent has learnt the task, unless it was chosen.

    A cosine's peak is made for random weights, while a constant rate is one that trainings end on.
    A rate counts as chosen if a flag gives it, or a recipe that also names the parent.
    """
    origin = config.origins.get("base_lr")
    is_chosen = origin in ("flags", config.origins.get("checkpoint"))
    is_factor_given = config.lr_factor is not None and config.origins["lr_factor"] != "plan"
    if is_chosen or is_factor_given or config.schedule != "cosine":
        return config
    factor = parent_comparison.choose_rate_factor(parent.trial_dice, parent.new_label_count)
    planned_factor = config.lr_factor or 1  # a flat plan has one
    return settings.overrule(config, plan={"lr_factor": round(factor * planned_factor, 2)})


def _resolve_whole_scans(
    config: Config, selection: splits.Selection, group: ProcessGroup, source: Weights | None
) -> tuple[Config, splits.Data, Parent | None]:
    """Choose the flips that are safe, load the cases whole, and score the starting weights."""
    task = selection.task
    chosen = selection.chosen
    if not selection.manifest:  # a run that resumes keeps its flips
        safe_flips = flips.find_safe_flips(config, task, chosen.train, group.info)
        config = settings.overrule(config, plan=safe_flips)
    data = splits.load_whole_scans(config, task, (chosen.train, chosen.val), group)
    if source is None:
        return config, data, None
    return config, data, warm_start.try_parent(config, source, task, data.train.cases, group)


def _resolve_plan(
    config: Config,
    task: Task,
    train_and_val: Sequence[Sequence[Case]],
    group: ProcessGroup,
    source: Weights | None = None,
) -> tuple[Config, splits.Data, Parent | None]:
    """Plan a training on patches, and prepare its cases for that plan.

    The starting weights `source` are scored first, since that decides how much of their plan stays.
    """
    surveyed = splits.survey_splits(config, task, train_and_val, group)
    gpu = group.find_smallest_gpu()
    parent = None
    if source:
        parent = warm_start.try_parent(config, source, surveyed.task, surveyed.train.cases, group)
        is_useful = parent_comparison.is_useful(parent.trial_dice)
        inheritance = Inheritance(source, surveyed.task, surveyed.measures, is_useful)
        config = inherited_plan.inherit(config, inheritance, gpu, group.info)
        if is_useful and config.origins.get("largest_component") != "flags":
            parent = replace(parent, whole_labels=inheritance.choose_whole_labels())
    config = planning.plan(config, surveyed.task, surveyed.measures, gpu)
    return config, splits.prepare_patches(config, surveyed, group), parent


def resolve_all_folds(config: Config) -> Config:
    """Return the config that all folds share, which agrees with the folds that have begun."""
    assert config.out
    begun_folds = weight_loader.find_fold_runs(config.out)
    before = settings.pick(run_folder.read_settings(config.out, APP) or {}, ["surface_tolerance"])
    config = settings.resolve(locate_dataset(config), checkpoint=before)
    tolerance = before.get("surface_tolerance")
    if tolerance not in (None, config.surface_tolerance):
        raise UsageError(
            f"the folds in {config.out} are scored at --surface-tolerance {tolerance}."
        )
    if begun_folds:  # all folds read the masks alike
        manifest = checkpoints.find_manifest(begun_folds[0])
        first = manifest.settings if manifest else {}
        reading_rules = settings.pick(first, ["dicom_rules", "structure_rules"])
        config = settings.resolve(config, checkpoint=reading_rules)
    return config


def resolve_export(config: Config, warn: Callable[[str], None]) -> tuple[Config, Weights]:
    """Return the config with the settings of --checkpoint's weights, and those weights."""
    source = weight_loader.load(config, warn)
    return stored_settings.adopt(config, source), source


def resolve_evaluation(config: Config, group: ProcessGroup) -> tuple[Config, list[Weights]]:
    """Return the config and the networks. Where no data is named, their run's is scored."""
    config, sources = stored_settings.resolve_inference(config, group.info)
    if not (config.data or config.images or config.dataset):
        run_settings = find_run_settings(sources[0].folder / checkpoints.MANIFEST, APP)
        if not run_settings:
            raise UsageError("these weights come with no run, so give --data DIR.")
        config = settings.resolve(config, parent=settings.pick(run_settings, (*PLACES, "modality")))
        stored_rules = settings.pick(sources[0].manifest.settings, ["structure_rules"])
        config = settings.resolve(config, parent=stored_rules)
    # The loss that is reported is the one that the weights were trained with.
    loss = {"loss": sources[0].record.loss}
    return settings.overrule(locate_dataset(config), weights=loss), sources


def resolve_timing(config: Config, group: ProcessGroup) -> Config:
    """Return the config for timing, which by default has fewer steps on a CPU."""
    if config.exec_mode:  # only main.py sets it
        config = locate_dataset(config)
    if group.device == "cpu":
        config = settings.resolve(config, fallback=_BENCHMARK_ON_A_CPU)
    return config


def resolve_benchmark(config: Config, group: ProcessGroup) -> tuple[Config, Task, splits.Split]:
    """Return a benchmark's config, task and cases. Without data, a sample is generated."""
    config = resolve_timing(config, group)
    if config.data or config.images:
        return _load_all_cases(config, group)
    with scratch_folder() as scratch:
        sample.write(scratch, cases=8, tests=0, largest=config.input_shape)
        config, task, split = _load_all_cases(replace(config, data=scratch), group)
    return config, replace(task, name="a generated sample"), split


def _load_all_cases(config: Config, group: ProcessGroup) -> tuple[Config, Task, splits.Split]:
    """Load every case as the training split. For patches, this also makes the plan."""
    task = cases.add_digests(discovery.complete_task(layouts.read(config), regions=config.regions))
    if config.uses_patches:
        config, data, _ = _resolve_plan(config, task, (task.cases, ()), group)
        return config, data.task, data.train
    return config, task, splits.load_split(config, task, task.cases, group)


def locate_dataset(config: Config) -> Config:
    """Return the configuration with --data set, if it names a data set."""
    return replace(config, data=sample.locate(config.dataset)) if config.dataset else config
