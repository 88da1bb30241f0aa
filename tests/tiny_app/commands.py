"""The train and eval commands."""

import time
from functools import partial
from itertools import islice

import numpy as np

from common import checkpoints, settings, watchdog
from common.data import order
from common.distributed import sizing
from common.errors import UsageError
from common.images import classification, sources
from common.images.results import class_report, diagnosis
from common.images.results.scoring import ClassificationMetrics
from common.run import exports, report, resuming
from common.run.evaluation_run import EvaluationRun
from common.run.training_run import CHECKPOINTS, TrainingRun
from common.run.training_state import TrainingState, keep_every
from common.run.weights import start_manifest
from tests.tiny_app import APP, PACKAGES
from tests.tiny_app.network import WEIGHTS_FILE, Network

NETWORK = ("image_size",)


def train(config, group):
    saved_settings = resuming.read_saved_settings(config, APP)
    config = resuming.restore_settings(config, saved_settings, NETWORK)
    start = None
    if config.checkpoint and not saved_settings:
        config, start = _open_weights(config, group)
    config = sizing.resolve_replicas(
        sources.resolve_data_folder(config), saved_settings, group.size
    )
    data = classification.load_for_training(config, group, start.manifest if start else None)
    with TrainingRun(APP, PACKAGES, config, data, group, TrainingState()) as run:
        if not run.is_finished():
            _run_epochs(run, _start(run, start))
    run.print_result("train --data DIR")


def evaluate(config, group):
    run = EvaluationRun(APP, PACKAGES, group)
    config, source = _open_weights(config, group)
    file = source.file(WEIGHTS_FILE)
    network = Network.load(file)
    outputs = len(network.weights["bias"])
    config, data = sources.load_for_evaluation(config, group, file, source.manifest, outputs)
    run.note(data)
    with run.open(config) as log:
        meter = _score(network, config, group, data.val)
        sections = partial(class_report.build_sections, meter, data.val, data.classes)
        log.info(run.finish(meter.scores(), len(data.val), network.digest(), sections))


def _open_weights(config, group):
    source = checkpoints.find(config.checkpoint, APP, group.info)
    if not source:
        raise UsageError(f"{config.checkpoint} holds no checkpoint.")
    return settings.resolve(config, weights=source.manifest.network), source


def _start(run, start):
    """Return the network of the run's checkpoint, of the weights `start`, or a new one."""
    config = run.config
    if run.checkpoint:
        run.progress.resume(run.checkpoint, config, run.group)
        network = Network.load(run.checkpoint.file(WEIGHTS_FILE))
    elif start:
        network = Network(Network.load(start.file(WEIGHTS_FILE)).weights)
    else:
        network = Network.create(config.image_size, len(run.data.classes), config.seed)
    run.start([WEIGHTS_FILE], {})
    run.log.record("PARAMETER", settings.to_dict(config, only_training=True))
    run.log.info(f"Training on {len(run.data.train)} images")
    return network


def _run_epochs(run, network):
    config = run.config
    per_step = config.batch_size * config.replicas
    steps = order.count_steps_per_epoch(len(run.data.train), config.batch_size, config.replicas)
    for epoch in run.epochs():
        with run.show_progress(steps, per_step):
            loss = _train_one_epoch(run, network, epoch, steps)
        scores = _score(network, config, run.group, run.data.val).scores()
        run.log.record([epoch], {"train.loss": loss, "val.loss": scores["loss"]})
        by_split = {"train": {"loss": loss}, "val": scores}
        run.end_epoch(steps * per_step, by_split, partial(_save_checkpoint, run, network))
    meter = _score(network, config, run.group, run.data.val)
    run.log.record([], meter.scores())
    if run.group.is_main:
        exports.save(run.export_folder, network.save, _describe(run, network))
        sections = {"Curves": report.draw_history(run.progress.history, "top1")}
        diagnosis.finish(run, config, run.data, meter, sections)


def _train_one_epoch(run, network, epoch, steps):
    """Do the epoch's remaining steps, and return the mean loss of all its steps."""
    config = run.config
    group = run.group
    batches = order.draw_training_batches(
        len(run.data.train),
        config.batch_size,
        config.replicas,
        config.seed,
        epoch,
        group.rank,
        group.size,
        run.data.train.labels if config.class_balanced else None,
        first=run.progress.step,
    )
    loss_sum = float(
        run.steps.restore_replica_state().get("loss_sum", 0)
    )  # over this rank's batches
    for _ in run.steps.begin(steps, config.batch_size * config.replicas):
        losses = _train_one_step(run, network, islice(batches, config.replicas // group.size))
        loss_sum += sum(losses)
        time.sleep(config.step_seconds)
        watchdog.heartbeat()
        if run.steps.end(np.mean(losses), config.lr):
            run.steps.save({"loss_sum": loss_sum}, partial(_save_checkpoint, run, network))
    return float(group.all_reduce_sum(loss_sum)) / (steps * config.replicas)


def _train_one_step(run, network, batches):
    """Update the weights by the mean gradient of all ranks' batches. Return this rank's losses."""
    config = run.config
    results = [network.differentiate(*_load(config, run.data.train, batch)) for batch in batches]
    mean_gradients = {}
    for name in network.weights:
        gradient_sum = sum(gradients[name] for _, gradients in results)
        mean_gradients[name] = run.group.all_reduce_sum(gradient_sum) / config.replicas
    network.update(mean_gradients, config.lr, config.momentum)
    return [loss for loss, _ in results]


def _load(config, split, batch):
    """Return a batch's normalised pixels and its labels. Half of a training's are mirrored."""
    transform = config.test_transform
    views = []
    for sample in batch:
        view = transform.view(split.image(sample.item))
        if config.flip and sample.draw and sample.generator().random() < 0.5:
            view = view[:, ::-1]
        views.append(view)
    inputs = (np.stack(views) - transform.mean) / transform.std
    return inputs, split.labels[[sample.item for sample in batch]]


def _score(network, config, group, split):
    meter = ClassificationMetrics(split.labels)
    for batch in order.list_evaluation_batches(
        len(split), config.batch_size, group.rank, group.size
    ):
        inputs, _ = _load(config, split, batch)
        meter.add([sample.item for sample in batch], network.logits(inputs))
    meter.table = group.all_reduce_sum(meter.table)
    return meter


def _describe(run, network):
    """Return the manifest that makes the weights usable alone."""
    manifest = start_manifest(APP, run.config, NETWORK, ()) | run.data.to_manifest()
    return manifest | {"classes": run.data.classes, "weights_sha256": network.digest()}


def _save_checkpoint(run, network):
    manifest = _describe(run, network) | run.progress.to_manifest(run.config, run.data)
    keep = keep_every(run.config.save_interval)
    run.progress.save(run.out / CHECKPOINTS, network.save, manifest, keep, score="val.top1")
