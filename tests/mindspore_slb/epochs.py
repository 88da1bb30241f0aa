from functools import partial

from common.logging import Log
from common.run.steps import Steps
from mindspore_slb.engine import checkpointing
from mindspore_slb.engine.trainer import Trainer


def train_the_rest(run, log=None):
    """Train and save the remaining epochs, with no run folder around them."""
    trainer = Trainer(run, Steps(run.config, run.group, log or Log(active=False), run.progress))

    def end_epoch(losses):
        weights, scores = trainer.evaluate_epoch(losses)
        run.progress.finish_epoch(trainer.samples_per_epoch, **scores)
        trainer.steps.save({}, partial(checkpointing.save_checkpoint, run, weights))

    trainer.train(end_epoch)
