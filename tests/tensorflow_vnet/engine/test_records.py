"""V-Net's own keys of a manifest, among them what a training has found."""

import pytest

from common import settings
from common.manifests import Manifest
from common.records import DamagedError
from tensorflow_vnet import APP, arguments
from tensorflow_vnet.config import Config
from tensorflow_vnet.deploy.weight_loader import Weights


def make_weights(folder, **preprocessing):
    stored = {
        "app": APP,
        "loss": "dice",
        "classes": ["background", "liver", "tumour"],
        "label_values": [0, 1, 4],
        "preprocessing": {"modalities": ["CT"], **preprocessing},
    }
    return Weights(folder, Manifest.read(stored, folder / "manifest.json"))


def test_stored_whole_labels_count_unless_a_flag_decides(tmp_path):
    weights = make_weights(tmp_path, whole_labels=[0, 2])
    assert weights.choose_whole_labels(Config()) == (0, 2)
    decided = settings.resolve(Config(), flags={"largest_component": False})
    assert weights.choose_whole_labels(decided) == ()
    assert make_weights(tmp_path, whole_labels=None).whole_labels == ()
    assert make_weights(tmp_path).whole_labels == ()


def test_a_key_of_the_wrong_type_is_named(tmp_path):
    with pytest.raises(DamagedError, match="invalid 'whole_labels'"):
        make_weights(tmp_path, whole_labels="liver").choose_whole_labels(Config())


def test_an_old_runs_config_is_still_a_recipe(tmp_path):
    recipe = tmp_path / "config.yaml"
    recipe.write_text("epochs: 7\nwhole_labels: null\n")
    assert arguments.read(["train", "--recipe", str(recipe), "--data", "D"]).config.epochs == 7
