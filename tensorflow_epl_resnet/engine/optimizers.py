"""The optimiser with its learning rate schedule, and the `parallel.Trainer` that uses it."""

from typing import Any

import keras

from tensorflow_epl_resnet import parallel
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.modeling import resnet


def schedule(config: Config, steps_per_epoch: int) -> Any:
    """Return the learning rate, as a function of the optimiser's step."""
    steps = max(1, len(config.gradient_epochs)) * steps_per_epoch
    warm_up = min(round(config.warmup_epochs * steps_per_epoch), steps - 1)
    return keras.optimizers.schedules.CosineDecay(
        0.0 if warm_up else config.lr,
        steps - warm_up,
        alpha=float(config.schedule == "constant"),
        warmup_target=config.lr if warm_up else None,
        warmup_steps=warm_up,
    )


def optimizer(config: Config, steps_per_epoch: int | None = None) -> Any:
    """Create the optimiser. Without `steps_per_epoch`, its learning rate is constant."""
    rate = schedule(config, steps_per_epoch) if steps_per_epoch else config.lr
    options = {"learning_rate": rate, "weight_decay": config.weight_decay or None}
    is_adam = config.optimizer != "sgd"
    made = (
        keras.optimizers.Adam(**options)
        if is_adam
        else keras.optimizers.SGD(momentum=0.9, **options)
    )
    made.exclude_from_weight_decay(var_names=["gamma", "beta", "bias"])
    return made


def build(config: Config, classes: int, steps_per_epoch: int | None = None) -> parallel.Trainer:
    """Build the trainer. With fewer copies than replicas, it uses gradient accumulation."""
    copies = max(1, parallel.Env.get().cluster.worker_num // config.stages)
    shares, keys = (config.replicas or copies) // copies, config.epl_keys()
    keys["pipeline.num_micro_batch"] *= shares
    parallel.init(parallel.Config(keys))
    backbone, classifier = resnet.create(config, classes)
    shape = (*[config.train_size or config.image_size] * 2, 3)
    trainer = parallel.Trainer(backbone, optimizer(config, steps_per_epoch), classifier, shape)
    if config.averages_micro_batches:
        trainer.micro_batch_factor = shares
    return trainer


def describe(config: Config) -> str:
    """Name the switches that are on."""
    switches = {
        "split classifier": config.split,
        f"ZeRO {config.zero_level}": config.zero_level,
        f"{config.stages} stages under {config.pipeline_strategy}": config.stages > 1,
        "recomputation": config.gradient_checkpoint_type,
        "AMP": config.amp_level,
        "float16 transfer": config.communication_fp16,
    }
    return ", ".join(name for name, is_on in switches.items() if is_on) or "data parallel"
