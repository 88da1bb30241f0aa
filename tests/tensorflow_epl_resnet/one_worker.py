"""One worker: does each case, and saves what it ends with. Arguments: out, a checkpoint or none."""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from tensorflow_epl_resnet.distributed import devices

tf = devices.import_tensorflow()
tf.config.threading.set_intra_op_parallelism_threads(1)

import keras  # noqa: E402

from tensorflow_epl_resnet import parallel  # noqa: E402
from tensorflow_epl_resnet.parallel import shards  # noqa: E402
from tests.tensorflow_epl_resnet import problem  # noqa: E402
from tests.tensorflow_epl_resnet.cases import CASES, SHARDED  # noqa: E402


def build(keys, optimizer):
    keys = dict(keys)
    is_split = keys.pop("split", False)
    parallel.init(parallel.Config(keys))
    cluster = parallel.Env.get().cluster
    network = problem.network(seed=cluster.worker_index)  # the first worker's weights must win
    parallel.mark_for_recomputation(network.get_layer("second"))
    with (parallel.split if is_split else parallel.replicate)(cluster.total_gpu_num):
        classifier = parallel.Classifier(problem.FEATURES, problem.CLASSES)
    return parallel.Trainer(network, optimizer, classifier), cluster.worker_index


def state(trainer):
    return {name: entry.variable.numpy() for name, entry in shards.collect_entries(trainer).items()}


def train(keys):
    trainer, index = build(keys, problem.sgd())
    losses = [trainer.step(*problem.batch(step, index)) for step in range(problem.STEPS)]
    trainer.average_statistics()
    result = state(trainer) | {"losses": losses}
    images, labels = problem.batch(9, index)
    features = tf.cast(trainer.model(images), tf.float32)
    result["best"], result["val_losses"] = trainer.loss.compute_top_k_and_losses(features, labels)
    if trainer.may_overflow:
        images[0, 0, 0, 0] = 1e30 if index == 1 else 0
        trainer.step(images, labels)
        result |= {f"after/{name}": values for name, values in state(trainer).items()}
    return result


def adam_on_given_gradients(level):
    trainer, index = build({"zero.level": level}, keras.optimizers.Adam(0.01))
    for step in range(problem.STEPS):
        local_gradients = [
            tf.constant(problem.given_gradient(step, index, v.shape))
            for v in trainer.replicated_variables
        ]
        trainer.optimizer.apply(trainer.reducer.reduce(local_gradients), trainer.owned_variables)
        trainer.reducer.share_updated_variables()
    return state(trainer)


def collectives_of_zero():
    trainer, _ = build({"zero.level": "v1"}, problem.sgd())
    ones = [tf.ones(variable.shape) for variable in trainer.replicated_variables]
    graph = tf.function(trainer.reducer.reduce).get_concrete_function(ones).graph
    return {"kinds": sorted({op.type for op in graph.get_operations() if "Collective" in op.type})}


def sharded_checkpoint(out, earlier):
    trainer, index = build(SHARDED, keras.optimizers.Adam(0.01))
    if earlier:
        shards.restore(Path(earlier), shards.collect_entries(trainer))
    else:
        trainer.step(*problem.batch(0, index))
        trainer.average_statistics()
        shards.write(trainer, out / "state")
        trainer.cluster.sum(tf.zeros(1))
        if index == 0:
            shards.merge(out / "state", trainer.cluster.worker_num)
    return state(trainer)


def main(out, earlier):
    parallel.init(timeout=120)
    results = {name: train(keys) for name, keys in CASES.items()}
    results |= {f"adam {level}": adam_on_given_gradients(level) for level in ("v0", "v1")}
    results["collectives"] = collectives_of_zero()
    results["checkpoint"] = sharded_checkpoint(out, earlier)
    cluster = parallel.Env.get().cluster
    for name, arrays in results.items():
        np.savez(out / f"{name}-{cluster.worker_index}", **arrays)
    cluster.sum(tf.zeros(1))


main(Path(sys.argv[1]), sys.argv[2])
