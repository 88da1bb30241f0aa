"""--ema-decay: the schedule of the exponential moving average of the weights."""

from common.images.protocols import TuningConfig


def compute_decay(config: TuningConfig, update: int) -> float:
    """Return the decay for an update, counted from 0.

    It rises from 0.1 towards --ema-decay, so that the average soon forgets the starting weights.
    """
    warm_up_decay = (1 + update) / (10 + update)
    return min(config.ema_decay, warm_up_decay)
