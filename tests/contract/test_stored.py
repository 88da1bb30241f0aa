"""Runs that earlier releases wrote still open and go on. The archives in stored/ never change.

For a new format, add one: python -m tests.contract.test_stored APP
"""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
import yaml

from common.checkpoints import FORMAT_VERSION
from tests.contract.apps import APPS
from tests.contract.driver import Driver, checkpoints, summary

STORED = Path(__file__).with_name("stored")


def test_a_stored_run_scores_as_it_did_and_resumes(driver, tmp_path):
    assert (STORED / f"{driver.app.name}-{FORMAT_VERSION}.tar.xz").exists()
    for archive in STORED.glob(f"{driver.app.name}-*.tar.xz"):
        old = Driver(driver.app, tmp_path / archive.name)
        old.started = driver.started
        shutil.unpack_archive(archive, old.home)
        scores = json.loads((old.home / "scores.json").read_text())
        for number, (weights, loss) in enumerate(scores["losses"].items()):
            flags = ("--checkpoint", weights, "--data", old.data)
            old.start("eval", *flags, "--out", number).finish()
            assert summary(old.home / str(number))["metrics"]["loss"] == pytest.approx(loss, 1e-3)
        assert "1 of 2" in old.train("run").finish().out
        assert summary(old.home / "run")["metrics"]["loss"] == pytest.approx(scores["end"], 2e-3)


def store(app, home):
    """Keep a two-epoch run as it was after the first, with its data and SLB's packed file."""
    driver, run = Driver(app, home), home / "run"
    app.kind.write(driver.data)
    driver.recipe.write_text(yaml.safe_dump(app.recipe | {"epochs": 2}))
    driver.train("run").finish()
    first, end = checkpoints(run)[0], summary(run)["metrics"]["loss"]
    history = json.loads((first / "manifest.json").read_text())["history"]
    packed = [Path(shutil.copy(file, home)) for file in run.glob("export/*.slb")]
    losses = {"run": history[0]["val.loss"], **{file.name: end for file in packed}}
    (home / "scores.json").write_text(json.dumps({"losses": losses, "end": end}))
    settings = run / "config.yaml"
    settings.write_text(settings.read_text().replace(f"{home}/", ""))
    with tarfile.open(STORED / f"{app.name}-{FORMAT_VERSION}.tar.xz", "x:xz") as archive:
        for path in (driver.data, driver.recipe, home / "scores.json", settings, first, *packed):
            archive.add(path, path.relative_to(home))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        store(next(app for app in APPS if app.name == sys.argv[1]), Path(scratch))
