"""The protocol of a run, over an app whose one weight counts the epochs."""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from common import checkpoints
from common.cli.options import reuse
from common.data import fingerprints
from common.data.seen import Overlap, Seen
from common.distributed import sizing
from common.errors import RunError, UsageError
from common.logging import Log
from common.run import exports, resuming, run_folder
from common.run.training_run import TrainingRun
from common.run.training_state import TrainingState, keep_every
from tests.contract.driver import checkpoints as saved
from tests.contract.driver import contents, logged, summary


@dataclass(frozen=True)
class Config:
    out: Path | None = reuse("out")
    epochs: int = reuse("epochs", default=6)
    replicas: int | None = reuse("replicas", default=1)
    save_interval: int = reuse("save_interval", default=0)
    save_minutes: float = reuse("save_minutes")
    origins: dict = field(default_factory=dict)
    data_name = "sample"
    name, dataset, data, skip_bad_files, expected, command = "toy", "sample", None, False, None, ()


def train(config, fail_at=None, rank=0, size=1, examples=3, val="a"):
    """Return the epochs that were trained, and what was shown."""
    lines, trained, progress = [], [], TrainingState()
    group = SimpleNamespace(rank=rank, size=size, is_main=rank == 0, device_name="cpu", warnings=())
    group.barrier, group.info, group.all_reduce_sum = lambda: None, lines.append, lambda own: own
    data = SimpleNamespace(train=range(examples), val=range(2), warnings=(), used_classes=[])
    data.record, data.overlap = Seen(), Overlap()
    data.list_files = lambda: {"train": dict.fromkeys(map(str, data.train), ""), "val": {"v": val}}
    data.identity = lambda: {"train": examples} | fingerprints.hash_splits(data.list_files())

    def write(folder):
        (folder / "weight").write_text(str(weight))

    def save():
        manifest = {"app": "toy", "weights_sha256": str(weight)} | progress.to_manifest(
            config, data
        )
        keep = keep_every(config.save_interval)
        progress.save(run.out / "checkpoints", write, manifest, keep, score="val.top1")

    own = resuming.read_saved_settings(config, "toy")
    config = sizing.resolve_replicas(
        resuming.restore_settings(config, own, ()), own, size, accumulates=False
    )
    with TrainingRun("toy", (), config, data, group, progress) as run:
        if not run.is_finished():
            weight = int(run.checkpoint.file("weight").read_text()) if run.checkpoint else 0
            if run.checkpoint:
                progress.resume(run.checkpoint, config, group)
            run.start(["weight"], {"kind": "toy"})
            run.log.record("PARAMETER", {"epochs": config.epochs})
            for epoch in run.epochs():
                run.log.record([epoch, 0], {"weight": weight})
                if epoch == fail_at:
                    raise RunError(f"{run.out}/file broke")
                trained.append(epoch)
                weight += 1
                run.end_epoch(
                    examples, {"val": {"top1": 0.9 if epoch == 0 else 0.5, "top5": 1.0}}, save
                )
            if group.is_main:
                digest = run.last_checkpoint().manifest.weights_sha256
                exports.save(run.export_folder, write, {"app": "toy", "weights_sha256": digest})
                run.finish({"top1": 0.5}, {}, extra=1)
    run.print_result("train --data DIR")
    return trained, "\n".join(lines)


@pytest.fixture
def config(tmp_path):
    return Config(out=tmp_path / "run")


def test_a_run_keeps_the_best_the_periodic_and_the_last_two_checkpoints(config):
    trained, text = train(replace(config, save_interval=3))
    assert trained == [0, 1, 2, 3, 4, 5]
    assert [folder.name for folder in saved(config.out)] == ["0", "2", "4", "5"]
    expected = {
        "status": "complete",
        "weights_sha256": "6",
        "examples": 2,
        "kind": "toy",
        "extra": 1,
    }
    assert expected.items() <= summary(config.out).items()
    assert "top1 0.5000" in text and "train --data DIR" in text


def test_a_failure_is_recorded_and_the_same_call_resumes(config):
    with pytest.raises(RunError):
        train(config, fail_at=4)
    failure = {"status": "failed", "error": ".../file broke", "kind": "toy"}
    assert failure.items() <= summary(config.out).items()
    trained, text = train(config)
    assert trained == [4, 5] and "4 of 6 epochs done" in text
    assert summary(config.out)["weights_sha256"] == "6"


def test_a_finished_run_shows_its_result_and_changes_nothing(config):
    train(config)
    before = contents(config.out)
    trained, text = train(config)
    assert trained == [] and "already finished" in text and "top1 0.5000" in text
    assert contents(config.out) == before


@pytest.mark.parametrize("lost", ["export/weight", "report.html", "summary.json"])
def test_a_lost_result_is_written_again_without_training(config, lost):
    train(config)
    (config.out / lost).unlink()
    assert train(config)[0] == [] and (config.out / lost).exists()


@pytest.mark.parametrize(
    ("epochs", "options", "named"),
    [(7, {}, "--epochs 6"), (6, {"examples": 4}, "other training"), (6, {"size": 2}, "--nproc")],
)
def test_another_training_is_refused_and_changes_nothing(config, epochs, options, named):
    train(config)
    before = contents(config.out)
    with pytest.raises(UsageError, match=named):
        train(replace(config, epochs=epochs), **options)
    assert contents(config.out) == before


def test_damaged_checkpoints_are_trained_again_and_kept_aside(config):
    train(config)
    for folder in saved(config.out)[-2:]:
        (folder / "weight").write_text("9")
    trained, text = train(config)
    assert trained == [1, 2, 3, 4, 5] and text.count("is damaged") == 2
    assert summary(config.out)["weights_sha256"] == "6"
    assert len(list(config.out.glob("checkpoints/*.damaged-1"))) == 2


def test_a_live_run_and_a_users_files_are_guarded(config):
    with run_folder.lock(config.out, "toy", "train"), pytest.raises(UsageError, match="live run"):
        train(config)
    for name in ("checkpoints/mine", "export/weight"):
        (config.out / name).parent.mkdir()
        (config.out / name).write_text("mine")
        with pytest.raises(UsageError, match=name.partition("/")[0]):
            train(config)
        assert (config.out / name).read_text() == "mine"
        shutil.rmtree((config.out / name).parent)


def test_another_rank_trains_and_writes_nothing(config):
    assert train(config, rank=1, size=2)[0] == [0, 1, 2, 3, 4, 5]
    assert not config.out.exists()


@pytest.mark.parametrize("failures", [[0], [0, 0, 3], [2, 5]])
def test_a_resumed_runs_logs_are_an_unbroken_runs(config, tmp_path, failures):
    for epoch in failures:
        with pytest.raises(RunError):
            train(config, fail_at=epoch)
        for events in config.out.glob("tensorboard/*"):
            events.write_bytes(events.read_bytes()[:60])
    train(config)
    train(replace(config, out=tmp_path / "unbroken"))
    records, scalars = logged(config.out)
    assert (records, scalars) == logged(tmp_path / "unbroken")
    assert len(records) == 7 and [step for tag, step, _ in scalars if tag == "val/top5"] == [
        *range(6)
    ]


def test_resuming_keeps_what_others_wrote_in_the_log(config):
    def other(name):
        Log(config.out / "log.json").record("PARAMETER", {"other": name})
        Log(config.out / "log.json").record([0, 0], {"other": name})

    other("before")
    for epoch in (0, 2):
        with pytest.raises(RunError):
            train(config, fail_at=epoch)
        other(epoch)
    train(config)
    records = [data for _, data in logged(config.out)[0]]
    assert [data["other"] for data in records if "other" in data] == [
        "before",
        "before",
        0,
        0,
        2,
        2,
    ]
    assert [data["weight"] for data in records if "weight" in data] == [*range(6)]


@pytest.mark.parametrize(
    ("again", "kept"),
    [({}, "013567"), ({"save_interval": 5}, "013467")],
)
def test_periodic_checkpoints_outlast_a_resume(config, again, kept):
    config = replace(config, epochs=8)
    with pytest.raises(RunError):
        train(replace(config, save_interval=2), fail_at=4)
    train(replace(config, **again, origins=dict.fromkeys(again, "flags")))
    assert "".join(folder.name for folder in saved(config.out)) == kept


def test_changed_validation_files_are_refused_midway_and_scored_at_the_end(config):
    with pytest.raises(RunError):
        train(config, fail_at=2)
    with pytest.raises(UsageError, match=r"other validation files \(1 changed, such as v\)"):
        train(config, val="b")
    train(config)
    trained, text = train(config, val="b")
    assert trained == [] and "scored again" in text
    assert "already finished" in train(config, val="b")[1]


def test_a_comment_above_the_settings_does_not_stop_a_resume(config):
    train(config)
    file = config.out / "config.yaml"
    file.write_text("# my first try\n\n" + file.read_text())
    assert "already finished" in train(config)[1]


def test_an_export_with_a_cut_manifest_is_kept_aside_and_written_again(config):
    train(config)
    manifest = config.out / "export/manifest.json"
    manifest.write_bytes(manifest.read_bytes()[:50])
    assert train(config)[0] == []
    assert checkpoints.verify(config.out / "export", "toy").file("weight").read_text() == "6"
    assert (config.out / "export/export.damaged-1/weight").exists()
