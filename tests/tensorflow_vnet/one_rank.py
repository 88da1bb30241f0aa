"""Started by test_engines.py as each rank: one step, then what this rank saw and holds."""

import sys
from pathlib import Path

import numpy as np

from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import layouts, whole_scans
from tensorflow_vnet.distributed import device


def first_step(data, group=None, engine="strategy", rank=0):
    """With no group, the step that `rank` of two would take alone."""
    from tensorflow_vnet.distributed.process_group import ProcessGroup
    from tensorflow_vnet.engine.step import TrainStep
    from tensorflow_vnet.modeling.vnet import VNet

    network = {"downscale_blocks": (1,), "upscale_blocks": (), "input_shape": (8, 8, 8)}
    config = Config(data=Path(data), engine=engine, gradient_clipping="none", **network)
    found = layouts.read(config)
    (loaded,) = whole_scans.load_splits(config, found, [found.cases], print)
    volumes, masks = next(whole_scans.load_training_batches(config, loaded, 0, rank, world=2))
    step = TrainStep(config, group or ProcessGroup(), VNet(config, 1, 3))
    step(volumes, masks, 0.1)

    def joined(variables):
        return np.concatenate([variable.numpy().ravel() for variable in variables])

    gradients = joined(step.optimizer.mean) * 10
    return {"volumes": volumes, "gradients": gradients, "weights": joined(step.variables)}


if __name__ == "__main__":
    engine, data, out = sys.argv[1:]
    device.load()
    from tensorflow_vnet.distributed import process_group

    with process_group.init(Config(engine=engine, device="cpu")) as group:
        np.savez(Path(out, f"{group.rank}.npz"), **first_step(data, group, engine, group.rank))
