import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

from tests.contract.apps import APPS, TINY_APP
from tests.contract.driver import EPOCHS, Driver, summary
from tests.devices import DEVICE

QUICKEST_APP = "paddle_resnet"
CHOSEN = os.environ.get("REPRISE_APP")
UNDER_TEST = [a for a in APPS if (a.name == CHOSEN if CHOSEN else find_spec(a.framework))]
assert UNDER_TEST, "the app needs an entry in tests/contract/apps.py"


def _choose_marks(test, app):
    """Return the marks that say when a real app runs a test."""
    protocol = test.get_closest_marker("protocol")
    if protocol and protocol.kwargs.get("in_each_app"):
        return pytest.mark.slow
    if protocol:
        return pytest.mark.release
    if test.get_closest_marker("in_one_app") and app.name != QUICKEST_APP:
        return pytest.mark.release
    return ()


def pytest_generate_tests(metafunc):
    if "driver" not in metafunc.fixturenames:
        return
    test = metafunc.definition
    apps = [pytest.param(app, id=app.name, marks=_choose_marks(test, app)) for app in UNDER_TEST]
    if test.get_closest_marker("protocol") and DEVICE == "cpu":
        apps.append(pytest.param(TINY_APP, id=TINY_APP.name, marks=pytest.mark.tiny_app))
    metafunc.parametrize("driver", apps, indirect=True, scope="session")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the real apps' contract tests, which the Makefile runs apart from the tiny app's."""
    for item in items:
        if item.path.parent == Path(__file__).parent and not item.get_closest_marker("tiny_app"):
            item.add_marker(pytest.mark.real_app)


@pytest.fixture(scope="session")
def driver(request, tmp_path_factory):
    app = request.param
    driver = Driver(app, tmp_path_factory.mktemp(app.name))
    app.kind.write(driver.data)

    def state(score, tolerance, **more):
        figure = {"metrics": {app.kind.score: score}, "tolerance": tolerance, "source": "<none>"}
        recipe = app.recipe | {
            "epochs": EPOCHS,
            "expected": figure | {"examples": app.kind.sizes, **more},
        }
        driver.recipe.write_text(yaml.safe_dump(recipe))

    # A first run misses a perfect score. Later ones must come within an image of its own.
    state(1.0, 0.0)
    driver.train("first").finish()
    first = summary(driver.home / "first")
    state(first["metrics"][app.kind.score], 0.04, kind="published", data=first["data_identity"])
    return driver


@pytest.fixture(autouse=True)
def _end_what_a_failed_test_left(request):
    driver = request.getfixturevalue("driver") if "driver" in request.fixturenames else None
    yield
    if driver:
        driver.end_all()


@pytest.fixture(scope="session")
def unbroken(driver):
    """A finished run in one process. Tests only read it."""
    driver.train("unbroken").finish()
    return driver.home / "unbroken"


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "copy", symlinks=True)
