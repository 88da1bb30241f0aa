"""Starting a training from scratch or from weights, saving it, and resuming it."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor

from common.checkpoints import Checkpoint
from common.errors import RunError, UsageError
from common.images.splits import ImageData
from common.metrics import weights_sha256
from common.run.training_state import TrainingState
from mindspore_slb.config import FLOAT, Config
from mindspore_slb.deploy import weight_loader
from mindspore_slb.deploy.weight_loader import OPTIMIZER, Weights
from mindspore_slb.distributed.process_group import ProcessGroup
from mindspore_slb.engine.schedules import Schedule
from mindspore_slb.modeling import resnet
from mindspore_slb.modeling.quant_types import Arrays


@dataclass
class Run:
    config: Config
    group: ProcessGroup
    data: ImageData
    schedule: Schedule
    network: Any
    progress: TrainingState
    first_epoch: int = 0  # of the gradient steps; above 0 after --pre-trained or --pretrained
    optimizer_state: Arrays = field(default_factory=dict)
    teacher: Arrays = field(default_factory=dict)  # the float weights that a search starts from

    @property
    def checkpoints(self) -> Path:
        assert self.config.out
        return self.config.out / self.config.checkpoint_path


def _optimizer_state(arrays: Arrays) -> Arrays:
    return {n.removeprefix(OPTIMIZER): a for n, a in arrays.items() if n.startswith(OPTIMIZER)}


def only_momentum(state: Arrays) -> Arrays:
    """Drop the step counters from an optimiser's state, for one that starts at another step."""
    return {name: values for name, values in state.items() if name.startswith("moments.")}


def resume(run: Run, last: Checkpoint) -> None:
    if run.teacher and last.manifest.stored["teacher_sha256"] != weights_sha256(run.teacher):
        raise UsageError(
            f"the float weights that {run.config.out} started from have changed. Restore them, or "
            "choose another --out."
        )
    arrays = weight_loader.from_stored(last).arrays
    resnet.load(run.network, arrays)
    run.optimizer_state, run.first_epoch = (
        _optimizer_state(arrays),
        last.manifest.stored["first_epoch"],
    )
    run.progress.resume(last, run.config, run.group)


def start_from(run: Run, source: Weights) -> None:
    config, classes = run.config, run.data.classes
    if source.is_packed and config.quant_type != FLOAT:
        raise UsageError(
            f"{source.path} has no scores. Training starts from a run or a checkpoint."
        )
    same = source.outputs == len(classes) and source.classes in ([], classes)
    if config.pre_trained and not (same or config.filter_weight):
        raise UsageError(f"{source.path} has other classes. Pass --filter-weight True.")
    keeps = same and not config.filter_weight
    arrays = {name: a for name, a in source.arrays.items() if keeps or "end_point." not in name}
    fresh = {p.name: p.asnumpy() for p in run.network.end_point.get_parameters()}
    resnet.load(run.network, fresh | arrays)
    classifier = "its classifier" if keeps else f"a new classifier for {len(classes)} classes"
    run.group.info(f"Starting from {source.path}, with {classifier}")
    if config.pre_trained:
        done = int(arrays["epoch_num"]) if "epoch_num" in arrays else config.has_trained_epoch
        if done >= config.epochs:
            raise UsageError(f"{source.path} has had {done} epochs. Raise --epoch-size to go on.")
        run.optimizer_state = only_momentum(_optimizer_state(arrays))
        run.first_epoch = run.progress.next_epoch = done


def save_checkpoint(run: Run, weights: Arrays) -> None:
    """Write a checkpoint, and remove the checkpoints that are no longer kept."""
    config, done = run.config, run.progress.next_epoch
    arrays = {p.name: p.asnumpy() for p in run.network.get_parameters()} | weights
    arrays |= {OPTIMIZER + name: values for name, values in run.optimizer_state.items()}
    if not all(np.isfinite(values).all() for values in arrays.values()):
        raise diverged("the weights are")
    steps, step = run.schedule.steps_per_epoch, run.progress.step
    file = f"resnet-{done + 1}_{step}.ckpt" if step else f"resnet-{done}_{steps}.ckpt"
    manifest = weight_loader.describe(config, run.data.classes, weights)
    manifest |= run.data.to_manifest() | {"first_epoch": run.first_epoch}
    manifest |= run.progress.to_manifest(config, run.data)
    manifest |= {"teacher_sha256": weights_sha256(run.teacher)} if run.teacher else {}
    counters, interval = (
        {"epoch_num": done, "step_num": done * steps + step},
        config.save_checkpoint_epochs,
    )
    periodic = range(interval - 1, done if config.save_checkpoint else 0, interval)
    saved = run.progress.save(
        run.checkpoints,
        lambda folder: _write(folder / file, arrays, counters),
        manifest,
        keep=periodic[-config.keep_checkpoint_max :].__contains__,
        score="val.top1",
        is_lasting=False,
    )
    if not step:
        _link(run, saved.folder / file)


def diverged(what: str) -> RunError:
    return RunError(
        f"{what} not finite, so the training has diverged; earlier checkpoints are kept. "
        "Start a run with a lower --lr."
    )


def _write(path: Path, arrays: Arrays, counters: dict[str, int]) -> None:
    entries = [{"name": name, "data": Tensor.from_numpy(a)} for name, a in arrays.items()]
    ms.save_checkpoint(entries, str(path), append_dict=counters)
    path.chmod(path.parent.stat().st_mode & 0o666)  # MindSpore makes it private and read-only


def _link(run: Run, file: Path) -> None:
    """Link the kept checkpoints under the reference's file names."""
    folder = run.checkpoints / "ckpt_0" if run.group.size > 1 else run.checkpoints
    folder.mkdir(exist_ok=True)
    for link in folder.glob("resnet-*.ckpt"):
        is_ours = link.is_symlink() and re.fullmatch(
            rf"(\.\./)?\d+/{re.escape(link.name)}", os.readlink(link)
        )
        if is_ours and not link.exists():
            link.unlink()
    try:
        (folder / file.name).symlink_to(os.path.relpath(file, folder))
    except FileExistsError:
        pass
    except OSError as error:
        run.group.info(f"Cannot link {folder / file.name} ({error.strerror}); the file is {file}")
