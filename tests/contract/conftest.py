import os
import shutil
from importlib.util import find_spec

import pytest
import yaml

from tests.contract.apps import APPS
from tests.contract.driver import EPOCHS, Driver, summary

CHOSEN = os.environ.get("REPRISE_APP")
UNDER_TEST = [a for a in APPS if (a.name == CHOSEN if CHOSEN else find_spec(a.framework))]
assert UNDER_TEST, "the app needs an entry in tests/contract/apps.py"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """What common/ does alike for all apps runs in the quickest, and in the rest for a release."""
    for item in items:
        if item.get_closest_marker("in_one_app"):
            app = item.callspec.params["driver"]
            if app.name != "paddle_resnet":
                item.add_marker(pytest.mark.release)


@pytest.fixture(scope="session", params=UNDER_TEST, ids=lambda app: app.name)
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
