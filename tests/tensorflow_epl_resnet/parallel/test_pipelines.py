"""Pipelines on real worker processes, against accumulation in one process."""

import itertools
import subprocess
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from common.distributed.cluster import Cluster
from common.errors import UsageError
from tensorflow_epl_resnet import parallel
from tensorflow_epl_resnet.distributed import spawn
from tensorflow_epl_resnet.parallel.pipelines import costs, pipeline, stages
from tests.tensorflow_epl_resnet import problem
from tests.tensorflow_epl_resnet.cases import MICRO_BATCHES, PIPELINES
from tests.tensorflow_epl_resnet.plain_loop import by_name, plain_training

LAYOUTS = [(2, 1), (3, 1), (2, 2)]  # stages and copies
TOLERANCES = {"amp": 2e-3, "bfloat16": 3e-2}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The later layouts also read the first one's checkpoint, and write it again."""
    made = {layout: tmp_path_factory.mktemp("stages") for layout in LAYOUTS}
    for (count, copies), out in made.items():
        earlier = "" if (count, copies) == LAYOUTS[0] else made[LAYOUTS[0]] / "state"
        words = [Path(__file__).parents[1] / "stage_worker.py", out, str(count), earlier]
        command = spawn.build_command("127.0.0.1", Cluster(count * copies, 1, 0, None), words)
        subprocess.run(command, check=True, timeout=600)
    return made


def results(folders, layout, case):
    return [dict(np.load(folders[layout] / f"{case}-{n}.npz")) for n in range(np.prod(layout))]


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("case", PIPELINES)
def test_stages_give_the_weights_of_accumulation_and_hold_only_their_own(folders, case, layout):
    make = problem.network_in_scopes if case == "scopes" else problem.network
    network, dense, losses = plain_training(layout[1], MICRO_BATCHES, "summed" in case, make)
    expected, tolerance = by_name(network, dense), TOLERANCES.get(case, 1e-5)
    all_results = results(folders, layout, case)
    for result in all_results:
        np.testing.assert_allclose(result["losses"], losses, atol=tolerance)
        for name, values in expected.items():
            np.testing.assert_allclose(result[name], values, rtol=0, atol=tolerance, err_msg=name)
        trained = [f"optimizer/momentum/{name}" for name in result["held"] if "moving" not in name]
        assert trained and sorted(result["slots"]) == sorted(trained)
    held = itertools.chain(*(result["held"] for result in all_results))
    assert sorted(held) == sorted([*expected] * layout[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "by_stage"),
    [
        ("PreferForward", [4, 4, 4]),
        ("PreferBackward", [3, 2, 1]),
        ("PreferBackwardOptimizer", [4, 3, 1]),
    ],
)
def test_a_schedule_bounds_the_micro_batches_in_flight(folders, strategy, by_stage):
    assert [result["in_flight"] for result in results(folders, (3, 1), strategy)] == by_stage


def test_the_passes_are_in_epls_order():
    assert [pipeline.order_passes("PreferBackward", n, 2, 4) for n in (0, 1)] == [
        "FFBFBFBB",
        "FBFBFBFB",
    ]
    assert pipeline.order_passes("PreferBackwardOptimizer", 0, 2, 4) == "FFFBFBBB"


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_an_overflow_in_one_copy_skips_the_step_in_every_stage(folders, layout):
    for result in results(folders, layout, "amp"):
        assert result["skipped"] == 1
        for name in (name for name in result if name.startswith("network/")):
            np.testing.assert_array_equal(result[f"after/{name}"], result[name], err_msg=name)


@pytest.mark.slow
def test_a_checkpoint_passes_between_layouts(folders):
    first, *others = (
        tf.train.load_checkpoint(str(folders[layout] / "state")) for layout in LAYOUTS
    )
    names = first.get_variable_to_shape_map().keys()
    assert first.get_tensor("optimizer/momentum/network/network/stem/kernel").all()
    for other in others:
        assert other.get_variable_to_shape_map().keys() == names
        for name in names:
            np.testing.assert_array_equal(other.get_tensor(name), first.get_tensor(name))


def test_the_slowest_stage_is_as_fast_as_any_cut_allows():
    random = np.random.default_rng(0)
    for count in random.integers(1, 5, 30):
        sizes = random.integers(1, 100, 7)
        cuts = itertools.combinations(range(1, 7), count - 1)
        best = min(max(map(sum, np.split(sizes, cut))) for cut in cuts)
        sums = np.bincount(costs.balance_stages(sizes, count), sizes)
        assert len(sums) == count and sums.max() == best


def test_automatic_stages_follow_the_work_and_not_the_number_of_layers():
    parallel.init()
    wide = [keras.layers.Conv2D(32, 3, padding="same") for _ in range(2)]
    narrow = [keras.layers.GlobalAveragePooling2D(), *(keras.layers.Dense(8) for _ in range(6))]
    first, second = stages.cut_into_stages(
        keras.Sequential([keras.Input((16, 16, 32)), *wide, *narrow]), None, 2
    )
    assert (len(first.weights), len(second.weights)) == (2, 14)


def test_two_scopes_never_run_as_one_stage():
    parallel.init()
    with pytest.raises(UsageError, match="2 stages need a multiple of 2 workers, not 1"):
        parallel.Trainer(
            problem.network_in_scopes(), problem.sgd(), keras.losses.MeanSquaredError()
        )
