"""The self-test, and cards that a framework cannot use."""

import json
import shutil
import subprocess

import pytest

from tests.contract.driver import ROOT, other_warnings
from tests.devices import DEVICE, nvidia_smi

SELF_TEST = ("doctor", "--self-test", "--nproc", 2, "--switches", "defaults", "--out")


@pytest.mark.slow
@pytest.mark.protocol
def test_the_self_test_passes_on_two_processes(driver, tmp_path):
    done = driver.start(*SELF_TEST, tmp_path).finish(seconds=900)
    assert [line.split()[1] for line in done.out.splitlines() if "defaults" in line] == ["ok"]
    assert [file.name for file in tmp_path.iterdir()] == ["self-test.json"]
    report = json.loads((tmp_path / "self-test.json").read_text())
    assert (report["self_test"], report["hardware"]["processes"]) == ("passed", 2)
    assert len(report["versions"]) > 1 and report["hardware"]["cpu"]
    (row,) = report["rows"]
    assert len(row["losses"]) >= 4
    assert row["losses"] == pytest.approx(row["expected_losses"], rel=row["limits"]["loss"])


@pytest.mark.protocol
@pytest.mark.slow
def test_the_self_test_fails_when_a_collective_is_wrong(driver, tmp_path):
    for folder in ("common", driver.app.folder):
        others = shutil.ignore_patterns(".*", "runs")
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=others)
    name, right, wrong = driver.app.wrong_collective
    file = tmp_path / driver.app.folder / name
    assert file.read_text().count(right) == 1
    file.write_text(file.read_text().replace(right, wrong))
    failed = driver.start(*SELF_TEST, tmp_path, root=tmp_path).finish(1, seconds=900)
    assert "failed for defaults" in failed.err
    report = json.loads((tmp_path / "self-test.json").read_text())
    (row,) = report["rows"]
    assert (report["self_test"], row["result"]) == ("failed", "mismatch")
    assert row["errors"]["weights"] > row["limits"]["weights"]


@pytest.mark.slow
@pytest.mark.protocol
@pytest.mark.skipif(DEVICE != "cpu", reason="the framework would use the real card")
def test_a_card_that_cannot_be_used_is_named_before_and_after_training(driver, tmp_path):
    variables = {"PATH": nvidia_smi(tmp_path / "bin", "470.256.02", "3.7")}
    variables["CUDA_VISIBLE_DEVICES"] = "99"  # not a real card either
    cause, out = "cannot use Card 3.7: its compute capability is 3.7", tmp_path / "run"
    flags = ("--device", "auto", "--epochs", 1, "--nproc", 2)
    run = driver.train(out, *flags, variables=variables, stderr=subprocess.STDOUT)
    text = run.process.communicate(timeout=240)[0]
    assert run.process.returncode == 0, text
    assert text.index(cause) < text.index("Training") < text.rindex(cause)
    assert text.count(cause) == 2
    (warning,) = other_warnings(out)
    assert cause in warning and "--device cpu" in warning
    assert cause in (out / "report.html").read_text()
    driver.start("doctor", "--device", "auto", variables=variables).refused("1 problem", cause)
    driver.train(tmp_path / "no", "--device", "cuda", variables=variables).refused(cause)
    driver.start("doctor", "--device", "cpu", variables=variables).finish()
