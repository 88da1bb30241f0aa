"""Runs of the first release still open and go on. The archives in stored/ never change."""

import json
import shutil
from pathlib import Path

import pytest

from tests.contract.driver import Driver, summary


@pytest.mark.slow
def test_a_stored_run_scores_as_it_did_and_resumes(driver, tmp_path):
    old = Driver(driver.app, tmp_path)
    old.started = driver.started
    shutil.unpack_archive(Path(__file__).parent / f"stored/{driver.app.name}-1.tar.xz", tmp_path)
    scores = json.loads((old.home / "scores.json").read_text())
    for number, (weights, loss) in enumerate(scores["losses"].items()):
        old.start("eval", "--checkpoint", weights, "--data", old.data, "--out", number).finish()
        assert summary(old.home / str(number))["metrics"]["loss"] == pytest.approx(loss, 1e-3)
    assert "1 of 2" in old.train("run").finish().out
    assert summary(old.home / "run")["metrics"]["loss"] == pytest.approx(scores["end"], 2e-3)
