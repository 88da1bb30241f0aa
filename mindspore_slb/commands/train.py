"""The train command: resume or start, run the epochs, then export, score the export and report.

Under --pretrained, the search for low-bit weights starts from float weights for the data's classes.
If the given ones are for other classes, a *float stage* first fine-tunes them, as a run of its own.

`request` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

from functools import partial

from common import checkpoints, settings
from common.data import datasets, order
from common.images.splits import ImageData
from common.images.tuning import plan, probe_guard
from common.run.run_folder import EXPORT
from common.run.summaries import shorten_path
from common.run.training_run import TrainingRun
from common.run.training_state import TrainingState
from mindspore_slb import APP, PACKAGES, resolve
from mindspore_slb.config import Config
from mindspore_slb.deploy import exporting, weight_loader
from mindspore_slb.deploy.saved_weights import SavedWeights
from mindspore_slb.distributed.process_group import ProcessGroup
from mindspore_slb.engine import checkpointing, results, transfer
from mindspore_slb.engine.schedules import Schedule
from mindspore_slb.engine.trainer import ScoresByMode, Trainer
from mindspore_slb.engine.training import Training
from mindspore_slb.modeling import networks
from mindspore_slb.modeling.parameters import load_parameters
from mindspore_slb.packed.structure import Arrays, is_classifier

_REAL_DATA_COMMAND = "train --recipe own-data --data CLASS_FOLDERS"  # suggested after the demo


def train(request: Config, group: ProcessGroup) -> None:
    """Settle the settings, train the run in --out to its end, and print its result."""
    config, data, source = resolve.resolve_training(request, group)
    if source and config.pretrained:
        group.info(_describe_plan(config, source, data))
    run = _run_training(config, group, data, source)
    if group.is_main:
        run.print_result(_REAL_DATA_COMMAND, after=results.describe(run.summary))


def _run_training(
    config: Config, group: ProcessGroup, data: ImageData, source: SavedWeights | None
) -> TrainingRun:
    """Start or resume the run in --out, train it to its end, and return it.

    `source` holds the weights to start from, if a flag names any. A finished run is left as it is.
    """
    # --keep-probe needs some images that are not fine-tuned on, to compare with the linear probe.
    data = probe_guard.hold_out_if_needed(config, data)
    progress = TrainingState()
    with TrainingRun(APP, PACKAGES, config, data, group, progress, [config.checkpoint_path]) as run:
        if not run.is_finished():
            training = _set_up(run, config, group, data, source)
            trainer = Trainer(training, run.steps)
            _run_epochs(run, trainer)
            results.finish(run, trainer)
    return run


def _set_up(
    run: TrainingRun,
    config: Config,
    group: ProcessGroup,
    data: ImageData,
    source: SavedWeights | None,
) -> Training:
    """Build the network from the run's checkpoint, from `source` or from scratch. Open the log."""
    # These are the training images, less any that were held out for --keep-probe.
    image_count = len(data.finetune_split)
    # `replicas` is the number of batches that make one step, on all ranks together.
    steps_per_epoch = order.count_steps_per_epoch(
        image_count, config.batch_size, config.replicas or 1
    )
    schedule = Schedule(config, steps_per_epoch)
    schedule.check()
    network = networks.build_for_training(config, len(data.classes))
    training = Training(
        config, group, data, schedule, network, run.progress, first_epoch=schedule.fitting_epochs
    )
    # A low-bit network is fitted to these float weights in its first epoch.
    if source and config.pretrained and not config.is_float:
        training.float_weights = _obtain_float_weights(run, training, source)

    if run.checkpoint:
        checkpointing.resume(training, run.checkpoint)
    elif source and not config.pretrained:  # from --checkpoint or --pre-trained
        checkpointing.start_from(training, source)
    elif source and config.is_float:  # the first epoch fits a new classifier
        body = {name: values for name, values in source.arrays.items() if not is_classifier(name)}
        load_parameters(network, body, strict=False)

    summary_details = {"quant_type": config.quant_type}
    run.start(
        exporting.list_file_names(config), summary_details, checkpoint_folder=config.checkpoint_path
    )
    run.log.record("PARAMETER", settings.to_dict(config), line="")  # to the log file alone
    run.log.info(_describe_training(config, group, data))
    return training


def _obtain_float_weights(run: TrainingRun, training: Training, source: SavedWeights) -> Arrays:
    """Return float weights for the data's classes, running the float stage if that is needed."""
    if resolve.is_ready_for_search(training.config, source, training.data):
        return _reorder_classifier(source, training.data.classes)
    stage = resolve.resolve_float_stage(training.config)
    assert stage.out
    export_folder = stage.out / EXPORT
    has_search_begun = run.checkpoint is not None and export_folder.exists()
    if not has_search_begun:
        training.group.info(f"The float network is a run of its own, in {shorten_path(stage.out)}")
        _run_training(stage, training.group, training.data, source)
        training.group.barrier()
    return weight_loader.load_folder(checkpoints.verify(export_folder, APP)).inference_weights


def _reorder_classifier(source: SavedWeights, classes: list[str]) -> Arrays:
    """Return the weights with their classifier's outputs in the order of `classes`."""
    rows = [source.classes.index(name) for name in classes]
    return {
        name: values[rows] if is_classifier(name) else values
        for name, values in source.arrays.items()
    }


def _run_epochs(run: TrainingRun, trainer: Trainer) -> None:
    """Train the remaining epochs, each of which `_end_epoch` evaluates and saves.

    Under --pretrained, the first epoch takes no gradient steps. It fits a low-bit network to the
    float weights, or fits the classifier of a float network. In the other epochs, MindSpore's
    `ms.Model` owns the loop and calls back after each.
    """
    training = trainer.training
    if run.progress.next_epoch < training.schedule.fitting_epochs:  # fitted, without gradients
        if training.float_weights:
            baselines = transfer.fit_levels(training, run.log)
            _end_epoch(run, trainer, train_results={}, baselines=baselines)
        else:
            _end_epoch(run, trainer, train_results=transfer.fit_classifier(training))
    trainer.train(end_epoch=partial(_end_epoch, run, trainer))


def _end_epoch(
    run: TrainingRun,
    trainer: Trainer,
    train_results: dict[str, float],
    baselines: ScoresByMode | None = None,
) -> None:
    """Evaluate the network after an epoch, record the scores, and save a checkpoint.

    `baselines` are the scores of other networks, which are recorded too. If this is the last epoch
    of a fine-tuning and it scores below the linear probe that it began with, the network first gets
    the probe's weights back.
    """
    training = trainer.training
    last_epoch = training.config.epochs - 1
    probe_checkpoint = probe_guard.find_better_probe(run, training.data, last_epoch, trainer.score)
    if probe_checkpoint:
        probe_weights = weight_loader.load_folder(probe_checkpoint).inference_weights
        load_parameters(training.network, probe_weights)
        transfer.fit_classifier(training)
    weights, scores = trainer.evaluate_epoch(train_results)
    if baselines:
        scores |= baselines
    save = partial(checkpointing.save_checkpoint, training, weights)
    run.end_epoch(trainer.samples_per_epoch, scores, save)


def _describe_training(config: Config, group: ProcessGroup, data: ImageData) -> str:
    """Return the first lines of the log: the network, the data, the devices and the batch.

    The second line reads as in "2 x cpu, GRAPH mode, batches of 8 x 32": two processes, and eight
    batches of 32 images in each step.
    """
    data_name = "the generated sample" if config.dataset == datasets.SAMPLE else config.data
    lines = [
        f"Training {config.model} ({config.quant_type}) on {data_name}: {len(data.train)} "
        f"training and {len(data.val)} validation images of {len(data.classes)} classes",
        f"{group.size} x {group.device}, {config.mode_name} mode, "
        f"batches of {config.replicas} x {config.batch_size}",
    ]
    # A YAML file of Huawei's original code is known by its key comp_algo. Such a file also names an
    # initialiser, conv_init. A low-bit network trains a score for each level that a weight can
    # take, and by default those scores start from a normal distribution instead.
    is_reference_file = "comp_algo" in config.origins
    if is_reference_file and not config.is_float and config.score_init == "normal":
        lines.append("Unused: conv_init. With --score-init conv_init it would draw the scores.")
    return "\n".join(lines)


def _describe_plan(config: Config, source: SavedWeights, data: ImageData) -> str:
    """Return a sentence that lists the stages of a training under --pretrained.

    The float training and the search each spend their first epoch on fitting without gradients, so
    each trains for one epoch less than its number of epochs.
    """
    stages = []
    if not resolve.is_ready_for_search(config, source, data):
        stages.append("fit the classifier to features that are computed once")
        float_config = config if config.is_float else resolve.resolve_float_stage(config)
        if float_config.epochs > 1:
            stages.append(
                f"fine-tune for {float_config.epochs - 1} epochs with {config.frozen_stages} "
                "stages frozen"
            )
    if not config.is_float:
        stages.append(f"fit {config.quant_type} weights layer by layer")
        if config.epochs > 1:
            stages.append(f"search for {config.epochs - 1} epochs")
    origin = f"from {config.pretrained}"
    if config.teacher:
        origin += f" and taught by {shorten_path(config.teacher)}"
    listed = ", then ".join(stages)
    return f"Plan for {len(data.train)} images, {origin}: {listed}, {plan.describe_views(config)}."
