"""The tutorials' commands and Python, in their order, on little data."""

import pytest

from tests import examples
from tests.contract.driver import Command, summary
from tests.contract.test_readmes import commands_on, read, shortened, write_photos, write_scans

PAGES = {"pytorch_fixres_npu": "photos", "tensorflow_vnet": "scans"}


def commands(app):
    if app not in PAGES:
        pytest.skip("no tutorial uses this app")
    return [words for _, words in commands_on(f"docs/tutorials/{PAGES[app]}.md", app)]


def test_a_tutorial_trains_and_then_predicts(driver):
    names = [read(driver.app.name, words)[0] for words in commands(driver.app.name)]
    assert names[-2:] == ["train", "predict"]


@pytest.mark.release
def test_a_tutorial_runs_to_its_end(driver, tmp_path, monkeypatch):
    app, lines = driver.app.name, commands(driver.app.name)
    is_photos = PAGES[app] == "photos"
    write = write_photos if is_photos else write_scans
    new = "rose.jpg" if is_photos else "hippocampus_009.nii.gz"
    write(tmp_path)
    first = min((tmp_path / f"new-{PAGES[app]}").iterdir())
    first.rename(first.with_name(new))
    for words in lines:
        driver.started.append(Command(driver.app, shortened(app, words), tmp_path))
        driver.started[-1].finish(seconds=600)
    assert {summary(run)["status"] for run in (tmp_path / "runs").iterdir()} == {"complete"}
    if not is_photos:
        (tmp_path / "new-scans" / new).rename(tmp_path / "scans" / new)  # as the page's mv does
    monkeypatch.chdir(tmp_path)
    names = examples.run(f"docs/tutorials/{PAGES[app]}.md")
    if is_photos:
        assert names["prediction"].label in names["classifier"].classes
    else:
        assert set(names["result"].volumes_ml) == {"anterior", "posterior"}
