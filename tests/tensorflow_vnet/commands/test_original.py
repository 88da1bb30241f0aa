"""Checkpoints of NVIDIA's V-Net."""

import shutil

import numpy as np
import pytest
import tensorflow as tf

from common import checkpoints
from tensorflow_vnet.config import Config
from tensorflow_vnet.deploy import inference, stored_settings, weight_loader
from tensorflow_vnet.modeling.vnet import VNet
from tests.contract.driver import ROOT, contents, summary


def save_as_original(network, prefix, scope=""):
    """Name the variables as TensorFlow 1's layers do, with a slot of the optimiser beside each."""
    inner = [unit for one in (*network.down, *network.up) for unit in (one.entry, *one.block)]
    units = [network.first, *inner, network.last]
    convolutions = [*(unit.convolution for unit in units), network.output]
    kinds = {
        "conv3d": [{"kernel": c.kernel, "bias": c.bias} for c in convolutions if c.scale <= 1],
        "conv3d_transpose": [
            {"kernel": c.kernel, "bias": c.bias} for c in convolutions if c.scale > 1
        ],
        "batch_normalization": [
            {"gamma": u.gamma, "beta": u.beta, "moving_mean": u.mean, "moving_variance": u.variance}
            for u in units
        ],
    }
    named = {
        f"{scope}vnet/{kind}{f'_{number}' if number else ''}/{part}{slot}": variable
        for kind, layers in kinds.items()
        for number, layer in enumerate(layers)
        for part, variable in layer.items()
        for slot in ("", "/RMSProp")
    }
    names, slices = list(named), [""] * len(named)
    tf.raw_ops.SaveV2(
        prefix=prefix, tensor_names=names, shape_and_slices=slices, tensors=[*named.values()]
    )


def test_the_network_is_read_from_the_variables_shapes(run, task_folder, tmp_path):
    made = Config(downscale_blocks=(2, 3, 3), upscale_blocks=(3, 1), base_width=2)
    network, random = VNet(made, 1, 3), np.random.default_rng(0)
    for variable in network.variables:
        variable.assign_add(random.uniform(0, 0.02, variable.shape).astype(np.float32))
    save_as_original(VNet(made, 1, 3), str(tmp_path / "old" / "model.ckpt-99"))
    save_as_original(network, str(tmp_path / "old" / "model.ckpt-100"))
    config = Config(checkpoint=tmp_path / "old")
    source = weight_loader.load(config, print)
    volumes = tf.constant(random.standard_normal((1, 8, 8, 8, 1), np.float32))
    loaded = inference.load_network(stored_settings.adopt(config, source), source)
    np.testing.assert_array_equal(loaded(volumes), network(volumes))
    run("export --checkpoint old/model.ckpt-100 --to savedmodel --out new")
    assert "dice.ball" in run(f"eval --checkpoint new/export --data {task_folder}")
    (tmp_path / "old" / "model.ckpt-100.data-00000-of-00001").write_bytes(b"cut")
    assert "damaged" in run(f"eval --checkpoint old --data {task_folder}", status=2)


def test_weights_whose_names_all_lie_in_a_scope_load_alike(tmp_path):
    network = VNet(Config(downscale_blocks=(1, 1), upscale_blocks=(1,), base_width=2), 1, 3)
    manifests = []
    for folder, scope in (("plain", ""), ("scoped", "model/tower_0/")):
        save_as_original(network, str(tmp_path / folder / "model.ckpt-1"), scope)
        manifests.append(
            weight_loader.load(Config(checkpoint=tmp_path / folder), print).manifest.stored
        )
    assert manifests[0] == manifests[1]


def test_an_old_checkpoints_export_holds_no_digest_of_a_name(run, tmp_path):
    shutil.unpack_archive(ROOT / "tests/contract/stored/tensorflow_vnet-1.tar.xz", tmp_path)
    held_out = checkpoints.find_manifest(tmp_path / "run").held_out
    run("export --checkpoint run --to savedmodel --out new")
    exported = b"".join(contents(tmp_path / "new/export").values())
    digests = [held_out["sha256"], *held_out["cases"]]
    assert len(digests) > 1 and not any(digest.encode() in exported for digest in digests)


def test_an_old_checkpoints_export_knows_its_held_out_cases_inside_its_run(run, tmp_path):
    shutil.unpack_archive(ROOT / "tests/contract/stored/tensorflow_vnet-1.tar.xz", tmp_path)
    run("export --checkpoint run --to savedmodel --out run/again")
    exported = weight_loader.load(Config(checkpoint=tmp_path / "run/again/export"), print)
    held_out = checkpoints.find_manifest(tmp_path / "run").held_out
    assert held_out["cases"]
    assert exported.manifest.held_out == held_out


def test_the_originals_run_gives_its_own_scores(run, real_data, tmp_path):
    run(
        f"eval --checkpoint {real_data}/original-vnet-run --data {real_data}/Task04_Hippocampus "
        "--train-split 0.9 --shuffle-split false --out o"
    )
    found = list(summary(tmp_path / "o")["metrics"]["soft_dice"].values())
    assert found == pytest.approx([0.988114, 0.634106, 0.782689], abs=1e-5)


def test_a_smaller_network_than_the_recipes_is_all_that_departs_from_it(run, real_data, tmp_path):
    weights, data = real_data / "original-vnet-run", real_data / "Task04_Hippocampus"
    assert "0.8537" in run(f"eval --checkpoint {weights} --data {data} --recipe published --out o")
    departures = summary(tmp_path / "o")["departures"]
    assert [text.split()[0] for text in departures] == ["downscale_blocks", "upscale_blocks"]
