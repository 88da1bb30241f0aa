"""Starting a training from scratch or from weights, saving it, and resuming it.

*Heads* are small classifiers on the backbone's features. *Suspects* are training images whose
labels are probably wrong. The *reference* is the original FixRes code.
"""

import io
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from common.checkpoints import Checkpoint
from common.errors import UsageError
from common.images.splits import ImageData
from common.run import run_folder
from common.run.training_state import TrainingState, keep_every
from pytorch_fixres_npu import APP
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.deploy import weight_loader
from pytorch_fixres_npu.deploy.stored_parts import BackbonePart, CheckpointPart
from pytorch_fixres_npu.deploy.weight_loader import Weights
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import compiling, muon, optimizers, scores
from pytorch_fixres_npu.engine.head_fitting import Trial
from pytorch_fixres_npu.engine.out_of_fold import OutOfFold
from pytorch_fixres_npu.engine.suspects import Suspect
from pytorch_fixres_npu.engine.trainer import Trainer
from pytorch_fixres_npu.modeling import fine_tuning, heads, networks
from pytorch_fixres_npu.modeling.confidence import Confidence
from pytorch_fixres_npu.modeling.networks import StateDict

CHECKPOINTS = "checkpoints"  # the folder inside a run
LATEST = "checkpoint.pth"  # the link to the newest checkpoint, under the reference's name


@dataclass
class State:
    """All that a checkpoint is written from, and that resuming restores."""

    trainer: Trainer
    data: ImageData
    progress: TrainingState
    # Only in fine-tuning: the tensors that it changes as they were, and the size they were for.
    before_finetuning: StateDict = field(default_factory=dict)
    size_before_finetuning: int | None = None
    top1_before: float | None = None  # at the new size; measured again after a resume
    # Only with --calibrate: the results of the first and of the last fit of the classifier.
    # The suspects are the probe's, so they are None once the run has ended with another network.
    suspects: list[Suspect] | None = field(default_factory=list)
    confidence: Confidence | None = None
    out_of_fold: OutOfFold | None = None  # on the main rank, after the last fit
    plan: list[str] = field(default_factory=list)  # with --budget, its decisions and their reasons
    trial: Trial | None = None  # of the heads, from the plan, until the first fit has used it


def _build_trainer(
    config: Config, group: ProcessGroup, data: ImageData, network: torch.nn.Module
) -> Trainer:
    compiles = compiling.prepare(config, group, len(data.finetune_split))
    return Trainer(config, group, network, compiles=compiles)


def start(
    config: Config,
    group: ProcessGroup,
    data: ImageData,
    source: Weights | None,
    progress: TrainingState,
) -> State:
    """Begin a training from `source`, or from random weights.

    The classifier of `source` is used only if it is for the data's classes.
    """
    weights: StateDict = {}
    class_count = len(data.classes)
    if source:
        if source.has_classifier_for(data.classes):
            weights = source.weights
            classifier = "its classifier"
        else:
            weights = networks.remove_classifier(config.model, source.weights)
            classifier = f"a new classifier for {class_count} classes"
        group.info(f"Starting from {config.pretrained or source.path}, with {classifier}")
    network = networks.create(
        config.model, class_count, config.seed, networks.remove_heads(weights), config.image_size
    )
    if config.optimizer == "muon" and not source:
        muon.open_residual_branches(network)
    if config.heads and heads.has_heads(weights):
        network = heads.restore_heads(config.model, network, weights)
    elif config.heads:
        network = heads.add_heads(config.model, network, config.image_size)
        # Until the new heads are fitted, the backbone's own classifier gives the logits.
        network.heads.defer_to_classifier()
    state = State(_build_trainer(config, group, data, network), data, progress)
    if source and config.is_finetune:
        state.before_finetuning = fine_tuning.copy_changing_tensors(config.model, network)
        state.size_before_finetuning = source.description.preprocessing.image_size
    return state


def check_precision(config: Config, group: ProcessGroup, last: Checkpoint) -> None:
    """Refuse to resume the checkpoint `last` in another precision than it was trained in.

    If --precision was and is auto, only the device has changed, and that gets a warning.
    """
    assert config.out
    run_settings = run_folder.read_settings(config.out, APP) or {}
    asked_before = run_settings.get("precision", "auto")
    # Checkpoints of earlier releases do not say which precision auto had chosen.
    stored = last.manifest.read_part(CheckpointPart).precision or asked_before
    # `precision` turns auto into what this device uses.
    used_before = group.device.precision(replace(config, precision=stored))
    used_now = group.device.precision(config)
    if used_before == used_now:
        return
    if config.precision != "auto" or asked_before != "auto":
        raise UsageError(
            f"{config.out} holds a run with --precision {used_before} (now {used_now}). "
            "Restore that to resume it, or choose another --out."
        )
    group.info(
        f"Warning: the run began in {used_before}, and on this device it goes on in {used_now}."
    )


def resume(
    config: Config, group: ProcessGroup, data: ImageData, last: Checkpoint, progress: TrainingState
) -> State:
    """Restore a training from the checkpoint `last`, and move `progress` to where it stopped."""
    source = weight_loader.from_stored(last)
    content = source.content
    trainer = _build_trainer(config, group, data, source.build_network(config.image_size))
    optimizers.restore(trainer.optimizer, content["optimizer"]["state"])
    if trainer.average:  # the network was saved with the average, and the trained weights apart
        # `spare` is whichever of the two is not in the network.
        trainer.average.spare = [tensor.to(group.device.place) for tensor in content["trained"]]
    if content["scaler"]:
        trainer.scaler.load_state_dict(trainer.scaler.state_dict() | content["scaler"])
    trainer.skipped_steps = content["skipped_steps"]
    progress.resume(last, config, group)
    suspect_rows = content.get("suspects", ())
    return State(
        trainer,
        data,
        progress,
        before_finetuning=content["before"],
        size_before_finetuning=last.manifest.read_part(CheckpointPart).trained_at,
        suspects=None if suspect_rows is None else [Suspect(*row) for row in suspect_rows],
        confidence=source.confidence,
        out_of_fold=OutOfFold.from_tensors(content.get("out_of_fold")),
        plan=last.manifest.read_part(CheckpointPart).plan,
    )


def restore_probe(state: State, first: Checkpoint) -> None:
    """Go back to the network and the calibration in `first`, the first epoch's checkpoint.

    That epoch is the probe: it fitted the classifier alone, and left the backbone as it was.
    """
    source = weight_loader.from_stored(first)
    state.trainer.network.load_state_dict(source.weights)
    state.confidence = source.confidence
    state.out_of_fold = OutOfFold.from_tensors(source.content.get("out_of_fold"))


def _copy_optimizer_to_cpu(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    state_dict = optimizer.state_dict()
    on_cpu = {}
    for index, tensors in state_dict["state"].items():
        on_cpu[index] = {
            name: None if tensor is None else tensor.cpu() for name, tensor in tensors.items()
        }
    return state_dict | {"state": on_cpu}


def _collect_content(state: State, weights: StateDict) -> dict[str, Any]:
    """Return what the .pth file holds: the reference's five keys, then ours."""
    trainer = state.trainer
    progress = state.progress
    is_inside_epoch = progress.step > 0
    return {
        "epoch": progress.next_epoch - 1,
        "accuracy": None if is_inside_epoch else progress.history[-1].get("val.top1"),
        "model": weights,
        "optimizer": _copy_optimizer_to_cpu(trainer.optimizer),
        "lr_scheduler": {
            "step_size": trainer.config.step_epochs,
            "gamma": optimizers.STEP_FACTOR,
            "last_epoch": progress.next_epoch,
        },
        "scaler": trainer.scaler.state_dict(),
        "skipped_steps": trainer.skipped_steps,
        "before": state.before_finetuning,
        "suspects": None if state.suspects is None else list(map(list, state.suspects)),
        "out_of_fold": state.out_of_fold.to_tensors() if state.out_of_fold else [],
        "trained": [tensor.cpu() for tensor in trainer.average.spare] if trainer.average else [],
    }


def _build_manifest(state: State, weights: StateDict) -> dict[str, Any]:
    """Return a checkpoint's manifest: the network, its data and the training's progress."""
    config = state.trainer.config
    calibration_split = state.data.calibration_split
    backbone_part = BackbonePart(
        set_aside=calibration_split.file_digests() if calibration_split else [],
        # A run from a fine-tuned backbone has a calibration split, even without gradient steps.
        never_fine_tuned=config.heads and not config.gradient_epochs and not calibration_split,
    )
    checkpoint_part = CheckpointPart(
        trained_at=state.size_before_finetuning,
        precision=state.trainer.group.device.precision(config),
        plan=state.plan,
    )
    manifest = weight_loader.describe(config, state.data.classes, weights)
    manifest |= state.data.to_manifest()
    manifest |= asdict(backbone_part)
    manifest |= asdict(checkpoint_part)
    manifest |= state.progress.to_manifest(config, state.data)
    return manifest


def save_checkpoint(state: State) -> None:
    """Write a checkpoint, and remove the checkpoints that are no longer kept."""
    config = state.trainer.config
    assert config.out
    file_name = f"checkpoint_{state.progress.name}.pth"
    weights = networks.copy_weights(state.trainer.network)
    content = io.BytesIO()  # writing to a file, torch.save would not report a full disk
    torch.save(_collect_content(state, weights), content)

    def write(folder: Path) -> None:
        (folder / file_name).write_bytes(content.getbuffer())
        if state.confidence:
            state.confidence.save(folder)

    saved = state.progress.save(
        config.out / CHECKPOINTS,
        write,
        _build_manifest(state, weights),
        keep_every(config.save_interval),
        _name_ranking_score(state),
    )
    is_end_of_epoch = state.progress.step == 0
    if is_end_of_epoch:
        update_links(config.out, saved)


def _name_ranking_score(state: State) -> str:
    """Return the key in the history that chooses the best checkpoint.

    That is the score that suits the data, unless an earlier release recorded epochs without it.
    """
    # Such as "val.balanced_accuracy", for unequal classes.
    lead = "val." + scores.name_validation_lead(state.trainer.config, state.data.val)
    evaluations = [entry for entry in state.progress.history if "val.top1" in entry]
    return lead if all(lead in entry for entry in evaluations) else "val.top1"


def update_links(out: Path, last: Checkpoint) -> None:
    """Link to `last` under the reference's names in the run's folder, and remove dead links.

    A file of such a name that is no link is the user's, and stays.
    """
    file = last.file(".pth")
    new_link = out / ".link"  # renamed into place, so that the old link never goes missing
    new_link.unlink(missing_ok=True)
    try:
        for name in (file.name, LATEST):
            if (out / name).is_symlink() or not (out / name).exists():
                new_link.symlink_to(file.relative_to(out))
                new_link.replace(out / name)
    except OSError:
        return  # a file system without links still has the checkpoints themselves
    for path in out.glob("checkpoint_*.pth"):
        is_dead_link = path.is_symlink() and not path.exists()
        if is_dead_link and path.readlink().parts[0] == CHECKPOINTS:
            path.unlink()
