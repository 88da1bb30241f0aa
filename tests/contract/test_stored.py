"""A run of each release still opens and goes on. The archives in stored/ never change."""

import json
import shutil

import pytest

from tests.contract.conftest import UNDER_TEST
from tests.contract.driver import Driver, summary
from tests.contract.store_run import DATA, SCORES, STORED
from tests.contract.test_releases import RELEASES


def unpack(app, release, home):
    """Unpack a release's run. The data of all of them is in the first one's archive."""
    first = home / "first release"
    shutil.unpack_archive(STORED / f"{app}-1.tar.xz", first)
    shutil.unpack_archive(STORED / f"{app}-{RELEASES.index(release) + 1}.tar.xz", home)
    shutil.copytree(first / DATA, home / DATA, dirs_exist_ok=True)


@pytest.fixture(params=UNDER_TEST, ids=lambda app: app.name)
def old(request, tmp_path):
    driver = Driver(request.param, tmp_path)
    yield driver
    driver.end_all()


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_run_scores_as_it_did_and_resumes(old, release):
    unpack(old.app.name, release, old.home)
    scores = json.loads((old.home / SCORES).read_text())
    for number, (weights, loss) in enumerate(scores["losses"].items()):
        old.start("eval", "--checkpoint", weights, "--data", old.data, "--out", number).finish()
        assert summary(old.home / str(number))["metrics"]["loss"] == pytest.approx(loss, 1e-3)
    assert "1 of 2" in old.train("run").finish().out
    assert summary(old.home / "run")["metrics"]["loss"] == pytest.approx(scores["end"], 2e-3)
