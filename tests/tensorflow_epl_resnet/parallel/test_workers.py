"""Real worker processes, against a plain loop in one process."""

import itertools
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from common.distributed.cluster import Cluster
from tensorflow_epl_resnet.distributed import spawn
from tensorflow_epl_resnet.parallel.classifier import slice_evenly
from tests.tensorflow_epl_resnet import problem
from tests.tensorflow_epl_resnet.cases import CASES
from tests.tensorflow_epl_resnet.plain_loop import by_name, losses_of, plain_network, plain_training

EXACT, IN_FLOAT16, IN_BFLOAT16 = 1e-5, 2e-3, 3e-2


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Three workers start from the checkpoint that two have written."""
    made = {count: tmp_path_factory.mktemp(f"workers{count}") for count in (2, 3)}
    for count, out in made.items():
        words = [
            Path(__file__).parents[1] / "one_worker.py",
            out,
            made[2] / "state" if count > 2 else "",
        ]
        command = spawn.build_command("127.0.0.1", Cluster(count, 1, 0, None), words)
        subprocess.run(command, check=True, timeout=600)
    return made


def results(folders, workers, case):
    return [dict(np.load(folders[workers] / f"{case}-{index}.npz")) for index in range(workers)]


def assert_holds(result, expected, worker, workers, tolerance):
    for name, values in expected.items():
        if result[name].shape != values.shape:
            classes = slice_evenly(problem.CLASSES, worker, workers)
            values = values[classes.start : classes.stop]
        np.testing.assert_allclose(result[name], values, rtol=0, atol=tolerance, err_msg=name)


def test_the_cases_hold_every_pair_of_switches():
    def switches(keys):
        precision = {"precision": keys.get("amp.dtype", "float16")} if "amp.level" in keys else {}
        return {s for s in (keys | precision).items() if not re.match("amp|.*max_splits", s[0])}

    cases = [switches(keys) for keys in CASES.values()]
    for pair in itertools.combinations(set().union(*cases), 2):
        assert pair[0][0] == pair[1][0] or any(set(pair) <= case for case in cases), pair


@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_each_strategy_gives_the_plain_loops_weights_and_scores(folders, case, workers):
    keys = CASES[case]
    is_summed = "communication.gradients_reduce_method" in keys
    network, dense, losses = plain_training(
        workers, keys.get("pipeline.num_micro_batch", 1), is_summed
    )
    tolerance = IN_FLOAT16 if keys.keys() & {"communication.fp16", "amp.level"} else EXACT
    tolerance = IN_BFLOAT16 if "amp.dtype" in keys else tolerance
    for worker, result in enumerate(results(folders, workers, case)):
        assert_holds(result, by_name(network, dense), worker, workers, tolerance)
        assert (len(result["network/logits/kernel"]) < problem.CLASSES) == ("split" in keys)
        np.testing.assert_allclose(result["losses"], losses, atol=tolerance)
        images, labels = problem.batch(9, worker)
        logits = dense(network(images)).numpy()
        np.testing.assert_allclose(result["val_losses"], losses_of(labels, logits), atol=tolerance)
        if tolerance == EXACT:
            np.testing.assert_array_equal(result["best"], np.argsort(-logits)[:, :5])


@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.slow
def test_an_overflow_on_one_worker_skips_the_step_on_all(folders, workers):
    for result in results(folders, workers, "together with amp"):
        assert (result["amp/skipped_steps"], result["after/amp/skipped_steps"]) == (0, 1)
        assert (result["amp/scale"], result["after/amp/scale"]) == (2**15, 2**14)
        for name in [name for name in result if name.startswith(("network/", "optimizer/"))]:
            np.testing.assert_array_equal(result[f"after/{name}"], result[name], err_msg=name)


@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.parametrize("level", ["v0", "v1"])
@pytest.mark.slow
def test_sharded_adam_is_adam_and_each_state_has_one_owner(folders, level, workers):
    expected, all_results = by_name(*plain_network()), results(folders, workers, f"adam {level}")
    trained = [name for name in expected if "moving" not in name]
    for name in trained:
        first = second = 0
        for step in range(problem.STEPS):
            shape = expected[name].shape
            gradient = np.mean([problem.given_gradient(step, w, shape) for w in range(workers)], 0)
            first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
            rate = 0.01 * np.sqrt(1 - 0.999 ** (step + 1)) / (1 - 0.9 ** (step + 1))
            expected[name] = expected[name] - rate * first / (np.sqrt(second) + 1e-7)
        assert sum(f"optimizer/velocity/{name}" in result for result in all_results) == 1
    for worker, result in enumerate(all_results):
        assert_holds(result, expected, worker, workers, EXACT)


@pytest.mark.slow
def test_a_checkpoint_of_two_workers_is_read_by_three_and_by_tensorflow(folders):
    def joined(workers):
        all_results, whole = results(folders, workers, "checkpoint"), {}
        for name in {name for result in all_results for name in result}:
            parts = [result[name] for result in all_results if name in result]
            whole[name] = np.concatenate(parts) if "/logits/" in name else parts[0]
        return whole

    written, read = joined(2), joined(3)
    reader = tf.train.load_checkpoint(str(folders[2] / "state"))
    assert written.keys() == read.keys() == reader.get_variable_to_shape_map().keys()
    assert written["optimizer/velocity/network/logits/kernel"].all()
    for name, values in written.items():
        np.testing.assert_array_equal(read[name], values, err_msg=name)
        np.testing.assert_array_equal(reader.get_tensor(name), values, err_msg=name)


@pytest.mark.slow
def test_zero_uses_no_collective_that_nccl_keeps_within_one_process(folders):
    assert list(results(folders, 2, "collectives")[0]["kinds"]) == ["CollectiveReduceV2"]
