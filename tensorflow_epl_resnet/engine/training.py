"""What the passes of one training share on a worker."""

from dataclasses import dataclass
from functools import cached_property

from common.data import order
from common.errors import RunError
from common.images.splits import ImageData
from common.run.training_state import TrainingState
from tensorflow_epl_resnet import parallel
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.distributed.process_group import ProcessGroup
from tensorflow_epl_resnet.engine.weight_average import WeightAverage
from tensorflow_epl_resnet.parallel import shards


@dataclass
class Training:
    config: Config
    group: ProcessGroup
    data: ImageData
    trainer: parallel.Trainer
    progress: TrainingState

    @cached_property
    def average(self) -> WeightAverage | None:
        """The moving average of --ema-decay, which is made at its first use."""
        return WeightAverage(self.trainer) if self.config.ema_decay else None

    @property
    def average_entries(self) -> dict[str, shards.Entry]:
        """What the moving average adds to a checkpoint."""
        return self.average.entries if self.average else {}


def count_steps_per_epoch(config: Config, data: ImageData) -> int:
    """Return the steps of one pass over the training images, less any that are held out."""
    return order.count_steps_per_epoch(
        len(data.finetune_split), config.batch_size, config.replicas or 1
    )


class DivergedError(RunError):
    """`finding` says what is not finite, such as "the weights are not finite"."""

    def __init__(self, finding: str) -> None:
        super().__init__(
            f"{finding}, so the training has diverged; earlier checkpoints are kept. "
            "Start a run with a lower --lr."
        )
