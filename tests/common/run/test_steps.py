"""Saving inside an epoch, and stopping on a signal, in an app whose weight sums its steps."""

import os
import signal
from dataclasses import replace
from types import SimpleNamespace

import pytest

from common import errors
from common.data import fingerprints
from common.data.seen import Overlap, Seen
from common.deploy.predict import SingleProcess
from common.distributed import sizing
from common.errors import RunError
from common.run import resuming
from common.run.training_run import TrainingRun
from common.run.training_state import TrainingState, keep_every
from tests.common.run.test_training_run import Config
from tests.contract.driver import logged

STEPS = 25


def train(config, act=lambda number: None):
    """Return the exit status, the numbers of the steps that were done, and the weight."""
    progress, group, done, weight = TrainingState(), SingleProcess(), [], [0]
    data = SimpleNamespace(train=[1], val=[1], warnings=(), used_classes=[], record=Seen())
    data.overlap, data.list_files = Overlap(), lambda: {"train": {}, "val": {}}
    data.identity = lambda: fingerprints.hash_splits(data.list_files())

    def save():
        manifest = {"app": "toy", "weight": weight[0]} | progress.to_manifest(config, data)
        progress.save(config.out / "checkpoints", lambda _: act("save"), manifest, keep_every(0))

    def epochs():
        with TrainingRun("toy", (), config, data, group, progress) as run:
            if run.checkpoint:
                progress.resume(run.checkpoint, config, group)
                weight[0] = run.checkpoint.manifest.stored["weight"]
            run.start([], {})
            for epoch in run.epochs():
                losses = list(run.steps.restore_replica_state().get("losses", ()))
                for step in run.steps.time_batches(run.steps.begin(STEPS, 4)):
                    act(number := epoch * STEPS + step)
                    done.append(number)
                    weight[0] += number
                    losses.append(1 / (1 + number))
                    run.log.record([epoch, step], {"weight": weight[0]})
                    if run.steps.end(losses[-1], 0.1):
                        run.steps.save({"losses": losses}, save)
                run.end_epoch(4 * STEPS, {"train": {"loss": sum(losses)}}, save)

    return errors.run_for_exit_status(epochs), done, weight[0]


@pytest.fixture
def config(tmp_path):
    return Config(out=tmp_path / "run", epochs=2)


def folders(config):
    return sorted(path.name for path in (config.out / "checkpoints").iterdir())


def signals(moments):
    return lambda moment: moment in moments and os.kill(os.getpid(), moments[moment])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_saves_the_step_and_the_run_ends_as_an_unbroken_one(config, tmp_path, number):
    assert train(config, signals({12: number}))[:2] == (128 + number, [*range(13)])
    assert folders(config) == ["0-step-13"]
    assert train(config, signals({24: number}))[:2] == (128 + number, [*range(13, 25)])
    assert folders(config) == ["0"]
    assert train(config) == (0, [*range(25, 50)], sum(range(50)))
    train(replace(config, out=tmp_path / "unbroken"))
    records, scalars = logged(config.out)
    assert (records, scalars) == logged(tmp_path / "unbroken")
    losses = {step: value for tag, step, value in scalars if tag == "step/loss"}
    assert losses == pytest.approx({step: 1 / step for step in (10, 20, 30, 40, 50)})


def test_a_second_ctrl_c_ends_the_saving_and_a_repeated_sigterm_does_not(config, monkeypatch):
    monkeypatch.setattr(os, "isatty", lambda _: False)
    train(config, signals({3: signal.SIGTERM, "save": signal.SIGTERM}))
    assert train(config, signals({7: signal.SIGINT, "save": signal.SIGINT}))[0] == 130
    assert folders(config) == ["0-step-4"]


def test_the_last_two_checkpoints_inside_an_epoch_are_kept(config):
    def fail(moment):
        if moment == 30:
            raise RunError("a node has failed")

    assert train(replace(config, save_minutes=0), fail)[0] == 1
    assert folders(config) == ["0", "1-step-4", "1-step-5"]
    (config.out / "checkpoints/1-step-5/progress.npz").write_text("damaged")
    assert train(config)[1:] == ([*range(29, 50)], sum(range(50)))
    assert folders(config) == ["0", "1"]


def test_a_pipe_is_told_the_time_left_for_the_whole_run(config, monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr("common.run.steps.time", SimpleNamespace(perf_counter=lambda: clock[0]))
    train(config, lambda moment: clock.__setitem__(0, clock[0] + 10 * (moment != "save")))
    assert "Step 7 of 50: about 07:10 left" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("cards", "offers", "unit", "before", "nproc"),
    [
        (8, {}, 1, {}, 8),
        (6, {"recipe": {"name": "r", "replicas": 8}}, 1, {}, 4),
        (8, {"recipe": {"name": "r"}}, 1, {}, 1),
        (8, {"recipe": {"name": "r", "replicas": 3}}, 2, {}, 6),
        (8, {"flags": {"nproc": 2}}, 1, {}, 2),
        (8, {"flags": {"device": "cpu"}}, 1, {}, 1),
        (8, {}, 1, {"nproc": 2, "replicas": 8}, 2),
        (0, {}, 1, {"nproc": 2, "replicas": 2}, 2),
        (3, {}, 1, {"nproc": 8, "replicas": 8}, 2),
    ],
)
def test_a_training_takes_the_cards_that_its_batch_allows(
    monkeypatch, capsys, cards, offers, unit, before, nproc
):
    from paddle_resnet.arguments import configure

    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(resuming, "read_saved_settings", lambda *_: before)
    request = configure(**offers)
    assert (
        sizing.resolve_nproc(
            request,
            resuming.read_saved_settings(request, "toy"),
            lambda _: cards,
            is_rank=False,
            processes_per_replica=unit,
        ).nproc
        == nproc
    )
    assert (
        sizing.resolve_nproc(
            request, resuming.read_saved_settings(request, "toy"), pytest.fail, is_rank=True
        ).nproc
        == nproc
    )  # in a rank
    assert (f" {nproc}" in capsys.readouterr().out) == ("flags" not in offers)
