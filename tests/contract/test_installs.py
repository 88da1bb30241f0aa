"""Each extra in a fresh environment, from a wheel and from a git URL, away from the checkout.

Both are made from the last commit, so changes that are not committed are not tested.
"""

import os
import shutil
import subprocess
import sys

import pytest

from tests.contract.driver import ROOT, summary

pytestmark = pytest.mark.release

# For each app, its own extra and the one that predicts with its export.
EXTRAS = {
    "paddle_resnet": ("paddle", "predict"),
    "pytorch_fixres_npu": ("fixres", "predict"),
    "tensorflow_vnet": ("vnet", "segment"),
    "mindspore_slb": ("slb", "predict"),
    "tensorflow_epl_resnet": ("epl", "predict"),
}


def run(*words, folder):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(words, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    run("git", "clone", ROOT, "clone", folder=folder)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "./clone", folder=folder)
    (wheel,) = folder.glob("*.whl")
    return {"wheel": wheel.as_uri(), "git": f"git+file://localhost{folder}/clone"}


@pytest.fixture
def environments(tmp_path):
    """A folder for environments, which is deleted at once since they take gigabytes."""
    folder = tmp_path / "environments"
    folder.mkdir()
    yield folder
    shutil.rmtree(folder)


def install(extra, url, environments):
    """Return the extra's folder of commands. A second install keeps the first's dependencies."""
    commands = environments / extra / "bin"
    if commands.exists():
        run(commands / "pip", "uninstall", "--yes", "reprise", folder=environments)
    else:
        run(sys.executable, "-m", "venv", extra, folder=environments)
    run(commands / "pip", "install", f"reprise[{extra}] @ {url}", folder=environments)
    return commands


def test_an_app_trains_and_its_export_predicts(driver, urls, environments, tmp_path):
    app = driver.app
    training_extra, predicting_extra = EXTRAS[app.name]
    example = app.kind.files(driver.data, "val")[0]
    for source, url in urls.items():
        folder = tmp_path / source
        folder.mkdir()
        commands = install(training_extra, url, environments)
        run(commands / f"reprise-{training_extra}", "--device", "cpu", folder=folder)
        assert summary(folder / "runs/demo")["metrics"][app.kind.score] >= app.demo_score

        commands = install(predicting_extra, url, environments)
        flags = ["--checkpoint", "runs/demo/export", "--out", "answers"]
        run(commands / "reprise-predict", example, *flags, folder=folder)
        table = "volumes.csv" if predicting_extra == "segment" else "predictions.jsonl"
        answers = (folder / "answers" / table).read_text(encoding="utf-8")
        assert example.name.partition(".")[0] in answers
