"""One worker of pipelines: trains each case. Arguments: out, stages, and a checkpoint or none."""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from tensorflow_epl_resnet.distributed import devices

tf = devices.import_tensorflow()
tf.config.threading.set_intra_op_parallelism_threads(1)

from tensorflow_epl_resnet import parallel  # noqa: E402
from tensorflow_epl_resnet.parallel import shards  # noqa: E402
from tests.tensorflow_epl_resnet import problem  # noqa: E402
from tests.tensorflow_epl_resnet.cases import PIPELINES  # noqa: E402


def build(keys, stages):
    keys = dict(keys)
    has_scopes = keys.pop("scopes", False)
    parallel.init(parallel.Config(keys | {"pipeline.num_stages": stages}))
    seed = parallel.Env.get().cluster.worker_index  # the first worker's weights must win
    network = problem.network_in_scopes(seed) if has_scopes else problem.network(seed)
    if has_scopes and stages == 3:
        parallel.set_default_strategy(parallel.replicate(1, name="the classifier alone"))
    classifier = parallel.Classifier(problem.FEATURES, problem.CLASSES)
    return parallel.Trainer(network, problem.sgd(), classifier)


def state(entries):
    return {name: entry.variable.numpy() for name, entry in entries.items()}


def train(trainer):
    losses = [trainer.step(*problem.batch(n, trainer.copy_index)) for n in range(problem.STEPS)]
    trainer.average_statistics()
    every = shards.collect_weight_entries(trainer.model, trainer.loss)
    with trainer.whole_model():
        result = state(every)
    result |= {"losses": losses, "in_flight": trainer.step.pipeline.most_in_flight}
    result["held"] = [name for name, values in state(every).items() if values.size]
    result["slots"] = [name for name in shards.collect_entries(trainer) if "/momentum/" in name]
    if trainer.may_overflow:
        images, labels = problem.batch(9, trainer.copy_index)
        images[0, 0, 0, 0] = np.inf if trainer.copy_index == 0 else 0
        trainer.step(images, labels)
        with trainer.whole_model():
            result |= {f"after/{name}": values for name, values in state(every).items()}
        result["skipped"] = trainer.loss_scale.skipped_steps.numpy()
    return result


def main(out, stages, earlier):
    parallel.init(timeout=120)
    cluster = parallel.Env.get().cluster
    for name, keys in PIPELINES.items():
        np.savez(out / f"{name}-{cluster.worker_index}", **train(build(keys, stages)))
    trainer = build(PIPELINES["PreferBackward"], stages)
    if earlier:
        shards.restore(Path(earlier), shards.collect_entries(trainer))
    else:
        train(trainer)
    shards.write(trainer, out / "state")
    cluster.sum(tf.zeros(1))
    if cluster.worker_index == 0:
        shards.merge(out / "state", cluster.worker_num)
    cluster.sum(tf.zeros(1))


main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
