"""Starting a training from scratch or from weights, saving it, and resuming it."""

import io
from dataclasses import dataclass, field, replace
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
from pytorch_fixres_npu.deploy.weight_loader import Weights
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import optimizers, scores
from pytorch_fixres_npu.engine.suspects import Suspect
from pytorch_fixres_npu.engine.trainer import Trainer
from pytorch_fixres_npu.modeling import fine_tuning, networks
from pytorch_fixres_npu.modeling.confidence import Confidence
from pytorch_fixres_npu.modeling.networks import StateDict

CHECKPOINTS, LATEST = "checkpoints", "checkpoint.pth"


@dataclass
class State:
    engine: Trainer
    data: ImageData
    progress: TrainingState
    # Only in fine-tuning: the tensors that it changes as they were, and the size they were for.
    before: StateDict = field(default_factory=dict)
    trained_at: int | None = None
    top1_before: float | None = None  # at the new size; measured again after a resume
    # Only with --calibrate: what the first and the last fit of the classifier have found.
    # The suspects are the probe's, so they are None once the run has ended with another network.
    suspects: list[Suspect] | None = field(default_factory=list)
    confidence: Confidence | None = None


def start(
    config: Config,
    group: ProcessGroup,
    data: ImageData,
    source: Weights | None,
    progress: TrainingState,
) -> State:
    weights: StateDict = {}
    classes = data.classes
    if source:
        same = source.has_classifier_for(classes)
        weights = (
            source.weights if same else networks.without_classifier(config.model, source.weights)
        )
        classifier = "its classifier" if same else f"a new classifier for {len(classes)} classes"
        group.info(f"Starting from {config.pretrained or source.path}, with {classifier}")
    network = networks.create(config.model, len(classes), config.seed, weights, config.image_size)
    state = State(Trainer(config, group, network), data, progress)
    if source and config.is_finetune:
        state.before = fine_tuning.head(config.model, network)
        state.trained_at = (source.manifest.preprocessing if source.manifest else {}).get(
            "image_size"
        )
    return state


def check_precision(config: Config, group: ProcessGroup, last: Checkpoint) -> None:
    """Refuse to resume in another precision. With auto, the device may have changed, so warn."""
    assert config.out
    written = (run_folder.read_settings(config.out, APP) or {}).get("precision", "auto")
    before = last.manifest.stored.get("precision") or written
    before, now = (
        group.device.precision(replace(config, precision=p)) for p in (before, config.precision)
    )
    if before == now:
        return
    if config.precision != "auto" or written != "auto":
        raise UsageError(
            f"{config.out} holds a run with --precision {before} (now {now}). "
            "Restore that to resume it, or choose another --out."
        )
    group.info(f"Warning: the run began in {before}, and on this device it goes on in {now}.")


def resume(
    config: Config, group: ProcessGroup, data: ImageData, last: Checkpoint, progress: TrainingState
) -> State:
    source = weight_loader.from_stored(last)
    trainer, content = Trainer(config, group, source.network(config.image_size)), source.content
    optimizers.restore(trainer.optimizer, content["optimizer"]["state"])
    if trainer.average:
        trainer.average.other = [t.to(group.device.place) for t in content["trained"]]
    if content["scaler"]:
        trainer.scaler.load_state_dict(trainer.scaler.state_dict() | content["scaler"])
    trainer.skipped = content["skipped_steps"]
    progress.resume(last, config, group)
    state = State(trainer, data, progress, content["before"], last.manifest.stored["trained_at"])
    rows = content.get("suspects", ())
    state.suspects = None if rows is None else [Suspect(*row) for row in rows]
    return replace(state, confidence=source.confidence)


def _content(state: State, weights: StateDict) -> dict[str, Any]:
    """The reference's five keys, then ours."""
    trainer, progress = state.engine, state.progress
    optimizer = trainer.optimizer.state_dict()
    optimizer["state"] = {
        index: {name: t if t is None else t.cpu() for name, t in values.items()}
        for index, values in optimizer["state"].items()
    }
    schedule = {"step_size": trainer.config.step_epochs, "gamma": 0.1}
    return {
        "epoch": progress.next_epoch - 1,
        "accuracy": None if progress.step else progress.history[-1].get("val.top1"),
        "model": weights,
        "optimizer": optimizer,
        "lr_scheduler": schedule | {"last_epoch": progress.next_epoch},
        "scaler": trainer.scaler.state_dict(),
        "skipped_steps": trainer.skipped,
        "before": state.before,
        "suspects": None if state.suspects is None else list(map(list, state.suspects)),
        "trained": [t.cpu() for t in trainer.average.other] if trainer.average else [],
    }


def save_checkpoint(state: State) -> None:
    """Write a checkpoint, and remove the checkpoints that are no longer kept."""
    config, name = state.engine.config, state.progress.name
    assert config.out
    weights, content = networks.weights_of(state.engine.network), io.BytesIO()
    torch.save(_content(state, weights), content)  # on a file, it would not report a full disk

    def write(folder: Path) -> None:
        (folder / f"checkpoint_{name}.pth").write_bytes(content.getbuffer())
        if state.confidence:
            state.confidence.save(folder)

    manifest = weight_loader.describe(config, state.data.classes, weights)
    manifest |= state.data.to_manifest() | {"trained_at": state.trained_at}
    manifest["set_aside"] = check.file_digests() if (check := state.data.calibration_split) else []
    manifest["precision"] = state.engine.group.device.precision(config)
    manifest |= state.progress.to_manifest(config, state.data)
    keep = keep_every(config.save_interval)
    saved = state.progress.save(config.out / CHECKPOINTS, write, manifest, keep, _ranking(state))
    if not state.progress.step:
        link(config.out, saved)


def _ranking(state: State) -> str:
    """Return the score that chooses the best checkpoint: the lead, if each evaluation has it."""
    lead = "val." + scores.lead_of_validation(state.engine.config, state.data.val)
    evaluated = [entry for entry in state.progress.history if "val.top1" in entry]
    return lead if all(lead in entry for entry in evaluated) else "val.top1"


def link(out: Path, last: Checkpoint) -> None:
    """Give the checkpoints the reference's names in the run's folder."""
    file, partial = last.file(".pth"), out / ".link"
    partial.unlink(missing_ok=True)
    try:
        for name in (file.name, LATEST):
            if (out / name).is_symlink() or not (out / name).exists():
                partial.symlink_to(file.relative_to(out))
                partial.replace(out / name)
    except OSError:
        return  # a file system without links still has the checkpoints themselves
    for path in out.glob("checkpoint_*.pth"):
        if path.is_symlink() and not path.exists() and path.readlink().parts[0] == CHECKPOINTS:
            path.unlink()
