"""From the app's settings to a `parallel.Trainer` under EPL's strategies."""

from tensorflow_epl_resnet import parallel
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.engine import optimizers
from tensorflow_epl_resnet.modeling import resnet


def build_trainer(
    config: Config, classes: int, steps_per_epoch: int | None = None
) -> parallel.Trainer:
    """Build the network, the optimiser and their trainer.

    A step takes one batch for each of --replicas. Where the workers hold fewer copies of the
    network than that, each copy takes several of those batches, as further micro-batches.
    """
    worker_count = parallel.Env.get().cluster.worker_num
    # A copy of the network takes one worker for each of the pipeline's stages.
    copy_count = max(1, worker_count // config.stages)
    replicas_per_copy = config.replicas // copy_count if config.replicas else 1
    epl_values = config.to_epl_values()
    epl_values["pipeline.num_micro_batch"] *= replicas_per_copy
    parallel.init(parallel.Config(epl_values))

    backbone, classifier = resnet.create(config, classes)
    optimizer = optimizers.create_optimizer(config, steps_per_epoch)
    input_shape = (config.training_image_size, config.training_image_size, 3)
    trainer = parallel.Trainer(backbone, optimizer, classifier, input_shape)
    # Runs of release 0.1 summed the replicas' gradients, but averaged those of one replica's
    # micro-batches. The factor turns the trainer's mean over all micro-batches into that.
    if config.averages_micro_batches:
        trainer.micro_batch_factor = replicas_per_copy
    return trainer


def describe(config: Config) -> str:
    """Return the strategies that are on, as text for the log, such as "ZeRO v1, AMP"."""
    names = []
    if config.split:
        names.append("split classifier")
    if config.zero_level:
        names.append(f"ZeRO {config.zero_level}")
    if config.stages > 1:
        names.append(f"{config.stages} stages under {config.pipeline_strategy}")
    if config.gradient_checkpoint_type:
        names.append("recomputation")
    if config.amp_level:
        names.append("AMP")
    if config.communication_fp16:
        names.append("float16 transfer")
    return ", ".join(names) if names else "data parallel"
