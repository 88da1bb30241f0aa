"""The optimiser and its learning rate schedule."""

from typing import Any

import keras

from tensorflow_epl_resnet.config import Config

_SGD_MOMENTUM = 0.9


def create_schedule(config: Config, steps_per_epoch: int) -> Any:
    """Return the learning rate as a function of the step: a linear warm-up, then --schedule."""
    # An epoch that fits the classifier alone is not among the `gradient_epochs`.
    total_steps = max(1, len(config.gradient_epochs)) * steps_per_epoch
    warmup_steps = min(round(config.warmup_epochs * steps_per_epoch), total_steps - 1)
    # The constant schedule is a cosine that ends as high as it starts.
    final_share_of_peak = 1.0 if config.schedule == "constant" else 0.0
    return keras.optimizers.schedules.CosineDecay(
        initial_learning_rate=0.0 if warmup_steps else config.lr,
        decay_steps=total_steps - warmup_steps,
        alpha=final_share_of_peak,
        warmup_target=config.lr if warmup_steps else None,
        warmup_steps=warmup_steps,
    )


def create_optimizer(config: Config, steps_per_epoch: int | None = None) -> Any:
    """Create the optimiser. Without `steps_per_epoch`, its learning rate is constant."""
    learning_rate = create_schedule(config, steps_per_epoch) if steps_per_epoch else config.lr
    weight_decay = config.weight_decay or None
    if config.optimizer == "sgd":
        optimizer = keras.optimizers.SGD(learning_rate, _SGD_MOMENTUM, weight_decay=weight_decay)
    else:  # Keras's weight decay is decoupled, so with it Adam is AdamW
        optimizer = keras.optimizers.Adam(learning_rate, weight_decay=weight_decay)
    # gamma and beta are batch normalisation's scale and shift.
    optimizer.exclude_from_weight_decay(var_names=["gamma", "beta", "bias"])
    return optimizer
