"""What the parts of the engine share during one training.

The *search* is the training that chooses a level for each low-bit weight.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common.errors import RunError
from common.images.splits import ImageData
from common.run.training_state import TrainingState
from mindspore_slb.config import Config
from mindspore_slb.distributed.process_group import ProcessGroup
from mindspore_slb.engine.schedules import Schedule
from mindspore_slb.packed.structure import Arrays


@dataclass
class Training:
    config: Config
    group: ProcessGroup
    data: ImageData
    schedule: Schedule
    network: Any
    progress: TrainingState  # the position in the run, and each finished epoch's scores
    first_epoch: int = 0  # that takes gradient steps; above 0 after --pre-trained or --pretrained
    optimizer_state: Arrays = field(default_factory=dict)  # as last loaded or saved
    # Under --pretrained, the float network that a search starts from, and learns from if --distill.
    float_weights: Arrays = field(default_factory=dict)

    @property
    def checkpoint_folder(self) -> Path:
        assert self.config.out
        return self.config.out / self.config.checkpoint_path


class DivergedError(RunError):
    """A loss or a weight is not finite. `subject` starts the message, as in "the weights are"."""

    def __init__(self, subject: str) -> None:
        super().__init__(
            f"{subject} not finite, so the training has diverged; earlier checkpoints are kept. "
            "Start a run with a lower --lr."
        )
