"""The manifests of each app's demo in format 1, as release 0.2 wrote them, read today."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from common import checkpoints, settings, upgrade
from common.deploy.inference import Inference
from common.errors import UsageError
from common.run import resuming

STORED = Path(__file__).with_name("stored")
APPS = sorted(folder.name for folder in STORED.iterdir())
CLASSIFIERS = [app for app in APPS if app != "tensorflow_vnet"]


def raw(app, kind):
    return json.loads((STORED / app / kind / "manifest.json").read_text())


def demo(app, *flags):
    arguments = importlib.import_module(f"{app}.arguments")
    return arguments.read(["train", "--recipe", "demo", *flags])[1]


@pytest.mark.parametrize("app", APPS)
def test_a_stored_demo_is_the_training_of_todays_recipe(app):
    manifest = checkpoints.find_manifest(STORED / app / "checkpoint")
    own = manifest.settings
    assert own.keys() <= settings.get_rules(demo(app)).keys() and "revision" not in manifest.stored
    resuming.check_same_training(
        resuming.restore_settings(demo(app), own, ()), manifest, manifest.training.data
    )
    with pytest.raises(UsageError, match=r"lr .* \(now 0.123\)"):
        other = resuming.restore_settings(demo(app, "--lr", "0.123"), own, ())
        resuming.check_same_training(other, manifest, manifest.training.data)


@pytest.mark.parametrize("app", CLASSIFIERS)
def test_an_export_without_its_test_transform_gets_the_one_that_was_stored_later(app):
    export = raw(app, "export")
    stated = Inference(**export.pop("inference"))
    assert Inference(**upgrade.upgrade_manifest(export, 1)["inference"]) == stated
    assert vars(demo(app).test_transform).items() <= vars(stated).items()


@pytest.mark.parametrize("app", CLASSIFIERS)
def test_a_run_of_the_first_release_keeps_its_rules_as_settings(app):
    first = {k: v for k, v in raw(app, "checkpoint").items() if k not in ("revision", "reading")}
    manifest = upgrade.upgrade_manifest(first, 1)
    config = resuming.restore_settings(demo(app), manifest["settings"], ())
    assert (config.score_seen, config.recalibrate_short) == (True, False)
    assert manifest["reading"]["alpha"] == "drop"


@pytest.mark.parametrize("app", APPS)
def test_an_old_export_is_read_without_its_framework(app):
    program = (
        "import sys; from pathlib import Path; from common import checkpoints\n"
        "checkpoints.read_manifest(Path(sys.argv[1]))\n"
        "assert f'{sys.argv[2]}.upgrade' in sys.modules\n"
        "assert not {'paddle', 'torch', 'tensorflow', 'mindspore'} & sys.modules.keys()"
    )
    command = [sys.executable, "-c", program, STORED / app / "export", app]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize("app", CLASSIFIERS)
def test_an_old_export_of_an_absent_app_is_read_as_it_was_trained(app, tmp_path, monkeypatch):
    with_app = checkpoints.read_manifest(STORED / app / "export").stored
    monkeypatch.setattr(upgrade, "_ROOT", tmp_path)
    without_app = checkpoints.read_manifest(STORED / app / "export").stored
    assert upgrade.lacks_rules_for(without_app)
    for key in ("inference", "reading", "held_out", "classes"):
        assert without_app[key] == with_app[key]
