"""Mixed precision. Without --amp every method leaves things in float32."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import paddle

from paddle_resnet.config import Config
from paddle_resnet.deploy.records import LossScalerState


def cast_network(config: Config, network: paddle.nn.Layer) -> None:
    """With --use-pure-fp16, convert the network's weights to float16 in place."""
    if config.use_pure_fp16:
        paddle.amp.decorate(network, level="O2", dtype="float16")


def autocast(config: Config) -> AbstractContextManager[Any]:
    """Return the context in which a forward pass uses float16, if --amp is on."""
    # O2 computes nearly all in float16, and O1 only the operators that are safe in it.
    level: Any = "O2" if config.use_pure_fp16 else "O1"
    return paddle.amp.auto_cast(enable=config.amp, level=level, dtype="float16")


class LossScaler:
    """Paddle's scaler, counting the steps that it skips."""

    def __init__(self, config: Config) -> None:
        self._scaler: Any = paddle.amp.GradScaler(
            enable=config.amp,
            init_loss_scaling=config.scale_loss,
            use_dynamic_loss_scaling=config.use_dynamic_loss_scaling,
            # The next three are the defaults of paddle.distributed.fleet, as in NVIDIA's code.
            incr_every_n_steps=1000,
            decr_every_n_nan_or_inf=2,
            decr_ratio=0.8,
        )
        self.skipped_steps = 0

    def backward(self, loss: paddle.Tensor) -> None:
        self._scaler.scale(loss).backward()

    def step(self, optimizer: Any) -> bool:
        """Update the weights, unless a gradient overflowed. Return whether they were updated."""
        self._scaler.step(optimizer)
        overflowed = self._scaler.is_enable() and bool(self._scaler._found_inf)
        self._scaler.update()
        if overflowed:
            self.skipped_steps += 1
        return not overflowed

    def get_state(self) -> LossScalerState:
        """Return the state with plain numbers and lists, which JSON can hold."""
        scaler_state = self._scaler.state_dict()
        values = {name: np.asarray(value).tolist() for name, value in scaler_state.items()}
        return LossScalerState(skipped=self.skipped_steps, scaler=values)

    def restore(self, state: LossScalerState) -> None:
        """Continue from the state that `get_state` returned."""
        self.skipped_steps = state.skipped
        if state.scaler:
            self._scaler.load_state_dict(state.scaler)
