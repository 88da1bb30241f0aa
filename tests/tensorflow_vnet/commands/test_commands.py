"""Prediction, export and the reference's scripts, on one trained network."""

import pickle
import shutil
import tarfile

import nibabel
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from nibabel import orientations

from tensorflow_vnet import FOLDER, arguments, scripts
from tests.contract.driver import checkpoints, contents, log_records, summary


def test_a_scan_in_another_orientation_gets_the_same_mask_in_space(
    run, trained, task_folder, tmp_path
):
    scan, names = (
        nibabel.load(task_folder / "imagesTs" / "sample_014.nii.gz"),
        ("RAS", "PIL", "SLA"),
    )
    (tmp_path / "scans").mkdir()
    for name in names:
        turned = scan.as_reoriented(orientations.axcodes2ornt(name))
        nibabel.save(turned, tmp_path / "scans" / f"{name}.nii")
    run(f"predict scans --checkpoint {trained}")
    masks = [nibabel.load(tmp_path / "predictions" / f"{name}.nii") for name in names]
    assert np.unique(masks[0].get_fdata()).tolist() == [0, 1, 2]
    for name, mask in zip(names, masks, strict=True):
        source = nibabel.load(tmp_path / "scans" / f"{name}.nii")
        assert mask.shape == source.shape and (mask.affine == source.affine).all()
        upright = nibabel.as_closest_canonical(mask)
        np.testing.assert_array_equal(upright.get_fdata(), masks[0].get_fdata())


def test_predict_wipes_nothing(run, trained, task_folder, tmp_path):
    scans = shutil.copytree(task_folder / "imagesTs", tmp_path / "scans")
    before = contents(scans)
    assert "would replace" in run(f"predict scans --checkpoint {trained} --out scans", status=2)
    assert contents(scans) == before
    run(f"predict scans --checkpoint {trained}")
    first = {file.read_bytes() for file in tmp_path.glob("predictions/[!.]*")}
    assert "earlier/1" in run(f"predict scans --checkpoint {trained} --input-shape 8 8 8")
    assert set(contents(tmp_path / "predictions" / "earlier").values()) == first


def test_main_trains_evaluates_and_predicts_with_the_references_keys(
    run, task_folder, tiny, tmp_path
):
    common = f"--data_dir {task_folder} --model_dir model --batch_size 2"
    text = run(
        f"main.py --exec_mode train_and_evaluate {common} --train_split 0.75 --train_epochs 3 "
        f"--log_dir log.json --log_every 4 {tiny}"
    )
    assert "- PARAMETER use_amp : False" in text and "- (12,) total_loss : " in text
    records = log_records(tmp_path)
    assert [r["step"] for r in records if "total_loss" in r["data"]] == [[0], [4], [8], [12]]
    soft = summary(tmp_path / "model")["metrics"]["soft_dice"]
    assert {f"{k}_dice": str(v) for k, v in soft.items()}.items() <= records[-1]["data"].items()
    assert tf.train.latest_checkpoint(str(tmp_path / "model")).endswith("model.ckpt-15")
    assert f"ball_dice : {soft['ball']} " in run(f"main.py --exec_mode evaluate {common}")

    run(f"main.py --exec_mode predict {common}")
    folder = tmp_path / "model" / "predictions"
    assert len(list(folder.glob("*.nii.gz"))) == 3  # the last batch is not whole
    on_grid = pickle.loads((folder / "predictions.pkl").read_bytes())
    assert [mask.shape for mask in on_grid] == [(16, 16, 16)] * 3


@pytest.mark.slow
def test_main_trains_on_every_case_then_predicts_with_amp_and_xla(run, task_folder, tiny, tmp_path):
    mode = "--exec_mode train_and_predict --amp --xla --batch_size 7"
    assert "14 training" in run(f"main.py {mode} --data_dir {task_folder} --model_dir m {tiny}")
    assert summary(tmp_path / "m")["skipped_steps"] in (0, 1, 2)
    assert len(list(tmp_path.glob("m/predictions/*.nii.gz"))) == 3


@pytest.mark.parametrize("mode", ["train", "predict"])
def test_the_benchmark_example_logs_the_references_keys(task_folder, tiny, tmp_path, mode):
    line = f"--mode {mode} --gpus 1 --batch_size 2 --data_dir {task_folder} --warmup_steps 3"
    line += f" --model_dir {tmp_path}/model --log_dir {tmp_path}/log.json {tiny}"
    assert scripts.run_example("benchmark", line.split()) == 0
    record = log_records(tmp_path)[-1]["data"]
    assert list(record)[2:] == ["Latency_90%:", "Latency_95%:", "Latency_99%:"]
    assert float(record["Throughput Avg"]) == pytest.approx(2000 / float(record["Latency Avg:"]))
    assert not (tmp_path / "model").exists()


def test_the_examples_have_the_references_settings_and_pass_on_a_failure(tmp_path):
    line = f"--gpus 8 --data_dir {tmp_path} --model_dir {tmp_path}/model".split()
    config = arguments.read(scripts.translate_example("train_and_evaluate", line), "main.py").config
    assert (config.nproc, config.epochs, config.batch_size, config.augment) == (8, 40, 1, True)
    assert (config.train_split, config.shuffle_split) == (0.9, False)
    assert config.gradient_clipping == "none"
    assert scripts.run_example("train", [*line, "--gpus", "1"]) == 2


def test_both_exports_serve_any_size_alike(run, trained, task_folder, tmp_path):
    run(f"export.py --to savedmodel --checkpoint_dir {trained} --compress")
    with tarfile.open(tmp_path / "saved_model.tar.gz") as archive:
        assert "saved_model/saved_model.pb" in archive.getnames()
    run("export.py --to onnx --savedmodel_dir saved_model --out onnx")
    volumes = np.random.default_rng(1).standard_normal((3, 20, 8, 12, 1), np.float32)
    saved = tf.saved_model.load(str(tmp_path / "saved_model"))
    logits = saved.signatures["serving_default"](tf.constant(volumes))["logits"]
    session = onnxruntime.InferenceSession(tmp_path / "onnx" / "export" / "model.onnx")
    np.testing.assert_allclose(session.run(["logits"], {"volumes": volumes})[0], logits, atol=1e-3)
    run(f"eval --checkpoint onnx/export --data {task_folder} --out scored")
    scored, stored = (summary(folder)["metrics"] for folder in (tmp_path / "scored", trained))
    assert scored["dice"] == pytest.approx(stored["dice"], abs=1e-3)


def test_a_warm_start_for_other_labels_keeps_all_but_the_last_layer(
    run, trained, task_folder, tmp_path
):
    data = f"--images {task_folder}/imagesTr --masks {task_folder}/labelsTr --labels a,b,c"
    assert "a new last layer" in run(f"train {data} --checkpoint {trained} --lr 0 --out warm")
    ours, theirs = (
        tf.train.load_checkpoint(str(next(checkpoints(folder)[-1].glob("*.index")).with_suffix("")))
        for folder in (tmp_path / "warm", trained)
    )
    name = "network/first/convolution/kernel/.ATTRIBUTES/VARIABLE_VALUE"
    np.testing.assert_array_equal(ours.get_tensor(name), theirs.get_tensor(name))


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("export.py --to tftrt --checkpoint_dir x", "--to onnx"),
        ("train --data x --input-shape 30 44 32", "32 48 32"),
        ("train --data x --upscale-blocks 3", "needs 2 values"),
        ("main.py --exec_mode train_and_evaluate --data_dir x", "--train_split 0.9"),
        ("main.py --exec_mode predict --data_dir {data} --model_dir .", "no checkpoint"),
        ("train --data {data} --fit pad --input-shape 8 8 8", "--input-shape 16 16 16"),
    ],
)
def test_refusals_come_before_any_work(run, task_folder, tmp_path, line, named):
    assert named in run(line.format(data=task_folder), status=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("recipe", sorted(path.stem for path in FOLDER.glob("recipes/*")))
def test_every_recipe_reads(recipe):
    config = arguments.read(["train", "--recipe", recipe, "--data", "D"]).config
    assert config.name == recipe and (config.expected or recipe in ("demo", "auto"))


@pytest.mark.slow
def test_the_reports_legend_is_text_in_any_script(run, task_folder, tiny, tmp_path):
    pairs = f"--images {task_folder}/imagesTr --masks {task_folder}/labelsTr"
    text = run(f"train {pairs} --labels '\u809d\u81d3,<b>' {tiny} --epochs 1 --out a")
    page = (tmp_path / "a/report.html").read_text()
    assert "</span> \u809d\u81d3" in page and "</span> &lt;b&gt;" in page and "Glyph" not in text


def test_predict_checks_first_that_it_can_write(run, task_folder, tmp_path):
    (tmp_path / "taken").touch()
    (tmp_path / "empty").mkdir()
    line = f"predict {task_folder}/imagesTs --checkpoint empty --out taken/masks"
    assert "cannot write" in run(line, status=2)
