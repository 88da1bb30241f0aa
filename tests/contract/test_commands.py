"""Export, predict, benchmark, doctor, and bad input."""

import re
import shutil

import pytest

from tests.contract.driver import checkpoints, contents, summary
from tests.devices import DEVICE

ABSENT = "cuda" if DEVICE == "npu" else "npu"


@pytest.mark.slow
def test_an_export_alone_predicts_as_its_checkpoint(driver, unbroken, copy, tmp_path):
    driver.start("export", "--checkpoint", copy, "--out", tmp_path).finish()
    shutil.rmtree(copy)
    assert {path.suffix for path in contents(tmp_path / "export")} == driver.app.export_suffixes
    kind, outs = driver.app.kind, (tmp_path / "a", tmp_path / "b")
    for out, source in zip(outs, (tmp_path / "export", checkpoints(unbroken)[-1]), strict=True):
        words = (*kind.files(driver.data, "val"), "--checkpoint", source, "--out", out)
        assert driver.start("predict", *words).finish().err == ""
    kind.check_predictions(driver.data, *outs, summary(unbroken)["metrics"])


@pytest.mark.slow
@pytest.mark.in_one_app
def test_benchmark_needs_no_data_and_touches_no_run(driver):
    before = set(driver.home.rglob("*"))
    text = driver.start("benchmark", "--recipe", driver.recipe).finish().out
    for word in ("input alone", "model alone", "both", "The limit is", "p99", "Peak memory"):
        assert word in text
    assert set(driver.home.rglob("*")) == before


@pytest.mark.slow
@pytest.mark.protocol
def test_unreadable_files_are_named_or_skipped(driver, tmp_path):
    data = shutil.copytree(driver.data, tmp_path / "data")
    cut, empty = (driver.app.kind.files(data, split)[0] for split in ("train", "val"))
    cut.write_bytes(cut.read_bytes()[:-200])
    empty.write_bytes(b"")
    problems = driver.start("doctor", "--data", data).finish(2).err
    assert all(word in problems for word in ("2 problems", str(cut), str(empty)))
    out = tmp_path / "out"
    driver.train(out, "--data", data, "--nproc", 2).refused(cut, "--skip-bad-files")
    driver.train(out, "--data", data, "--skip-bad-files", "--epochs", 1).finish()
    assert summary(out)["examples"] == driver.app.kind.sizes["val"] - 1
    assert summary(out)["skipped_files"] == 2


@pytest.mark.protocol
@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--epoch", 3), "Did you mean --epochs"),
        (("--batch-size", 0), "--batch-size"),
        (("--recipe", "nothing"), "demo"),
        (("--data", "nowhere"), "nowhere"),
        (("--device", ABSENT), ABSENT),
        (("--nnodes", 2), "--node-rank"),
        (("--checkpoint", "a", "--checkpoint", "b"), "given twice"),
    ],
)
def test_wrong_flags_are_named_and_nothing_is_written(driver, tmp_path, flags, named):
    driver.train(tmp_path / "out", *flags).refused(named)
    assert not (tmp_path / "out").exists()


@pytest.mark.release
def test_a_profile_has_the_frameworks_trace_and_shows_the_convolutions(driver):
    text = driver.start("benchmark", "--recipe", driver.recipe, "--profile").finish().out
    rows = re.findall(r"^(\S.*?) +[\d.]+ +([\d.]+)%$", text, re.MULTILINE)
    assert sum(float(share) for _, share in rows) == pytest.approx(100, abs=1)
    assert any("conv" in name.lower() for name, _ in rows)
    files = (driver.home / re.search("Trace: (.*)", text)[1]).rglob("*.*")
    assert any(file.suffix in (".json", ".pb") and file.stat().st_size > 10_000 for file in files)


def test_clear_cache_needs_no_framework_and_spares_a_download(driver, tmp_path):
    (tmp_path / f"{driver.app.framework}.py").write_text("raise SystemExit('it was imported')")
    entry = tmp_path / "cache" / "derived" / f"decoded-{'0' * 32}"
    entry.mkdir(parents=True)
    (archive := tmp_path / "cache" / "imagenette2.tgz").touch()
    variables = {"REPRISE_CACHE": str(tmp_path / "cache"), "PYTHONPATH": str(tmp_path)}
    assert "Removed" in driver.start("clear-cache", variables=variables).finish().out
    assert archive.exists() and not entry.exists()


def test_fetch_prepares_a_training_without_its_framework(driver, tmp_path):
    (tmp_path / f"{driver.app.framework}.py").write_text("raise SystemExit('it was imported')")
    variables = {"REPRISE_CACHE": str(tmp_path / "cache"), "PYTHONPATH": str(tmp_path)}
    text = driver.start("fetch", "--recipe", "demo", variables=variables).finish().out
    (sample,) = (tmp_path / "cache").glob("sample-*")
    assert str(sample) in text and "needs no network" in text
