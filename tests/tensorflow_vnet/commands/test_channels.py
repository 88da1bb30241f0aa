"""A network gets each channel by its name, wherever the data has it."""

import json

import nibabel
import numpy as np
import pytest
import tensorflow as tf

from common import checkpoints
from common.errors import UsageError
from tensorflow_vnet import Segmenter, cli
from tensorflow_vnet.imaging import channels
from tests.contract.driver import summary
from tests.tensorflow_vnet.scans import save


@pytest.mark.parametrize(
    ("network", "data", "order"),
    [
        ("T1,T2,FLAIR", "flair,t1,T2", (1, 2, 0)),
        ("CT,MRI", "PET,CT", (1, 0)),
        ("CT,MRI", "MRI,MRI", (0, 1)),
        ("MRI,MRI", "T2,ADC", (0, 1)),
        ("T2,ADC", "zscore,zscore", (0, 1)),
        ("cine", "T1", (0,)),
        ("FLAIR,T1c", "T1,FLAIR", None),
        ("FLAIR,T1c", "FLAIR", None),
    ],
)
def test_channels_are_matched_by_name_and_others_are_refused(network, data, order):
    if order:
        assert channels.find_order(network.split(","), data.split(",")) == order
    else:
        with pytest.raises(UsageError, match="the network takes FLAIR, T1c"):
            channels.find_order(network.split(","), data.split(","))


def write_task(root, order):
    for number in range(6):
        random = np.random.default_rng(number)
        start = random.integers(1, 7, 3)
        mask = np.zeros((16, 16, 16), np.uint8)
        mask[tuple(map(slice, start, start + 8))] = 1
        bright = random.normal(200, 20, mask.shape).astype(np.float32) + 200 * mask
        voxels = {"FLAIR": bright, "T1c": 900 - bright}
        for index, name in enumerate(order):
            save(root / f"imagesTr/c{number}_{index:04}.nii.gz", voxels[name])
        save(root / f"labelsTr/c{number}.nii.gz", mask)
    index = {"channel_names": dict(enumerate(order)), "labels": {"background": 0, "gland": 1}}
    (root / "dataset.json").write_text(json.dumps(index))


@pytest.fixture(scope="module")
def home(tmp_path_factory, tiny):
    root = tmp_path_factory.mktemp("channels")
    write_task(root / "same", ["FLAIR", "T1c"])
    write_task(root / "swapped", ["T1c", "FLAIR"])
    schedule = "--train-split 0.7 --epochs 12 --eval-interval 12"
    assert cli.main(f"train --data {root}/same --out {root}/run {schedule} {tiny}".split()) == 0
    return root


def test_eval_scores_the_same_unseen_cases_alike_in_either_order(run, home, tmp_path):
    run(f"eval --checkpoint {home}/run --data {home}/swapped --out scores")
    swapped = summary(tmp_path / "scores")
    trained = summary(home / "run")["metrics"]["mean_dice"]
    assert swapped["examples"] == 2 and trained > 0.7
    assert swapped["metrics"]["mean_dice"] == pytest.approx(trained, abs=1e-3)


def test_predictions_are_the_same_in_either_order(run, home, tmp_path):
    segmenter = Segmenter(home / "run")
    expected = segmenter.predict(home / "same/imagesTr/c0_0000.nii.gz").mask
    files = sorted(home.glob("swapped/imagesTr/c0_*"))
    array = np.stack([nibabel.load(file).get_fdata() for file in files], axis=-1)
    assert (segmenter.predict(array, np.eye(4)).mask != expected).mean() > 0.05
    named = segmenter.predict(array, np.eye(4), channels=["T1c", "FLAIR"])
    np.testing.assert_array_equal(named.mask, expected)
    np.testing.assert_array_equal(segmenter.predict(files[0]).mask, expected)
    loose = save(tmp_path / "loose.nii", array)
    run(f"predict {loose} --checkpoint {home}/run --modality T1c,FLAIR")
    assert (nibabel.load("predictions/loose.nii").get_fdata() == expected).mean() > 0.999


def test_a_warm_start_gives_each_channel_its_weights(run, home, tiny, tmp_path):
    start = f"--checkpoint {home}/run --data {home}/swapped --train-split 0.7"
    run(f"train {start} {tiny} --base-lr 0 --out next")

    def first_kernel(out):
        reader = tf.train.load_checkpoint(tf.train.latest_checkpoint(out))
        return reader.get_tensor("network/first/convolution/kernel/.ATTRIBUTES/VARIABLE_VALUE")

    np.testing.assert_array_equal(first_kernel("next"), first_kernel(home / "run")[..., ::-1, :])
    manifest = checkpoints.find_manifest(tmp_path / "next").stored
    assert manifest["preprocessing"]["modalities"] == ["T1c", "FLAIR"]
    both = f"--checkpoint next --checkpoint {home}/run"
    assert "differ in channels" in run(f"predict {home}/same/imagesTr {both}", status=2)
