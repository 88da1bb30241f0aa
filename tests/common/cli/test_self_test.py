import numpy as np
import pytest

from common.cli import self_test, trials
from common.cli.trials import Plan, Result, Switch
from common.errors import UsageError
from common.images import generated


def result(losses, kernel, bias):
    return Result({}, losses, {"kernel": np.reshape(kernel, (1, 1, 2)), "bias": np.array(bias)})


def test_errors_are_relative_to_the_loss_and_to_the_way_that_the_weights_moved():
    start, reference = result([9], [100, 100], [0]), result([2, 1], [103, 104], [1000])
    trial = result([2.1, 0.9], [103, 105], [1001])
    assert trials.compare(trial, reference, start) == pytest.approx((0.1, 0.2))


def test_frozen_kernels_must_not_move():
    start, reference = result([9], [1, 1], [0]), result([2], [1, 1], [5])
    assert trials.compare(reference, reference, start) == (0, 0)
    assert trials.compare(result([2], [1, 1.000001], [5]), reference, start).weights > 1


@pytest.mark.parametrize(
    ("flags", "named"),
    [("--switches amp", "some of defaults"), ("--data x", "--data"), ("", "not written by")],
)
def test_wrong_flags_and_a_file_of_the_users_are_refused(tmp_path, monkeypatch, flags, named):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "self-test.json").write_text("mine")
    plan = Plan(tmp_path, (), "", "", [Switch("defaults")], dict, generated.write_self_test_images)
    with pytest.raises(UsageError, match=named):
        self_test.run(plan, ["doctor", "--self-test", *flags.split()])
    assert (tmp_path / "self-test.json").read_text() == "mine"
