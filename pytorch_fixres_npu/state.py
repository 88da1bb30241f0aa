"""A training run's state: where it starts, and its checkpoints."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from common import checkpoints, settings
from common.checkpoints import Stored
from common.image_folders import ImageData
from common.progress import Progress
from pytorch_fixres_npu import model, sources
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.model import Weights
from pytorch_fixres_npu.runtime import Group
from pytorch_fixres_npu.sources import Source
from pytorch_fixres_npu.step import Engine

CHECKPOINTS, LATEST = "checkpoints", "checkpoint.pth"


@dataclass
class State:
    engine: Engine
    data: ImageData
    progress: Progress
    # Only in fine-tuning: the tensors that it changes as they were, and the size they were for.
    before: Weights = field(default_factory=dict)
    trained_at: int | None = None
    top1_before: float | None = None  # at the new size; measured again after a resume


def start(
    config: Config, group: Group, data: ImageData, source: Source | None, progress: Progress
) -> State:
    weights, classes = {}, data.classes
    if source:
        same = source.outputs == len(classes) and source.manifest.get("classes", classes) == classes
        weights = {n: t for n, t in source.weights.items() if same or not n.startswith("fc.")}
        classifier = "its classifier" if same else f"a new classifier for {len(classes)} classes"
        group.say(f"Starting from {config.pretrained or source.path}, with {classifier}")
    network = model.create(config.architecture, len(classes), config.seed, weights)
    state = State(Engine(config, group, network), data, progress)
    if source and config.is_finetune:
        state.before = model.head(network)
        state.trained_at = source.manifest.get("preprocessing", {}).get("input_size")
    return state


def resume(
    config: Config, group: Group, data: ImageData, last: Stored, progress: Progress
) -> State:
    source = sources.from_stored(last)
    engine, content = Engine(config, group, source.network()), source.content
    # Not load_state_dict: that would bring along another device's layout and optimiser options.
    for index, stored in content["optimizer"]["state"].items():
        if (momentum := stored.get("momentum_buffer")) is not None:
            parameter = engine.trained[index]
            buffer = torch.empty_like(parameter).copy_(momentum)
            engine.optimizer.state[parameter]["momentum_buffer"] = buffer
    if content["scaler"]:
        engine.scaler.load_state_dict(engine.scaler.state_dict() | content["scaler"])
    engine.skipped = content["skipped_steps"]
    progress.restore(last.manifest)
    group.say(f"Resuming from {last.folder}: {progress.next_epoch} of {config.epochs} epochs done")
    return State(engine, data, progress, content["before"], last.manifest["trained_at"])


def _content(state: State, weights: Weights) -> dict[str, Any]:
    """The reference's five keys, then ours."""
    engine, progress = state.engine, state.progress
    optimizer = engine.optimizer.state_dict()
    optimizer["state"] = {
        index: {name: t if t is None else t.cpu() for name, t in values.items()}
        for index, values in optimizer["state"].items()
    }
    schedule = {"step_size": engine.config.step_epochs, "gamma": 0.1}
    return {
        "epoch": progress.next_epoch - 1,
        "accuracy": progress.history[-1].get("val.top1"),
        "model": weights,
        "optimizer": optimizer,
        "lr_scheduler": schedule | {"last_epoch": progress.next_epoch},
        "scaler": engine.scaler.state_dict(),
        "skipped_steps": engine.skipped,
        "before": state.before,
    }


def save(state: State) -> None:
    """Write the epoch that has just ended, and remove the checkpoints that are no longer kept."""
    config, epoch = state.engine.config, state.progress.next_epoch - 1
    assert config.out
    weights, content = model.weights_of(state.engine.network), io.BytesIO()
    torch.save(_content(state, weights), content)  # on a file, it would not report a full disk

    def write(folder: Path) -> None:
        (folder / f"checkpoint_{epoch}.pth").write_bytes(content.getbuffer())

    details = {
        **sources.describe(config, state.data.classes, weights),
        "settings": settings.plain(config, only_training=True),
        "data": state.data.identity(),
        "held_out": state.data.held_out,
        "trained_at": state.trained_at,
        **state.progress.stored(),
    }
    saved = checkpoints.save(config.out / CHECKPOINTS / str(epoch), write, details)
    best, interval = state.progress.best_epoch("val.top1"), config.save_interval
    checkpoints.prune(
        config.out / CHECKPOINTS, lambda e: e == best or (interval > 0 and (e + 1) % interval == 0)
    )
    link(config.out, saved)


def link(out: Path, last: Stored) -> None:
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
