"""own-data from end to end, on timm's small test models and with no download."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from common import checkpoints
from common.deploy.classifier import Classifier
from pytorch_fixres_npu import api, arguments
from pytorch_fixres_npu.engine.extraction import Extractor
from pytorch_fixres_npu.modeling import networks
from tests import examples
from tests.contract.driver import summary
from tests.contract.test_deployment import predictions
from tests.devices import DEVICE

COLOURS = {"=red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}
FLAGS = f"--recipe own-data --image-size 32 --device {DEVICE} --precision float32"


def draw(path, seed, *colours):
    noise = np.random.default_rng(seed).normal(0, 25, (6, 6, 3))
    stripes = np.array([colours[row * len(colours) // 6] for row in range(6)])[:, None]
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((stripes + noise).clip(0, 255).astype(np.uint8)).resize((50, 41)).save(path)


def save_random_weights(folder, name):
    torch.manual_seed(0)
    save_file(timm.create_model(name).state_dict(), file := folder / f"{name}.safetensors")
    return file


def table(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A probe of three colours, of which one image is in the wrong folder."""
    home = tmp_path_factory.mktemp("own")
    for number, name in enumerate(list(COLOURS) * 40):
        split = "train" if number < 90 else "val"
        draw(home / f"photos/{split}/{name}/{number}.png", number, COLOURS[name])
    draw(home / "photos/train/green/wrong.png", 999, COLOURS["blue"])
    start = {"model": "test_convnext", "pretrained": save_random_weights(home, "test_convnext")}
    result = api.train(home / "photos", home / "run", image_size=32, device=DEVICE, **start)
    assert result.metrics["balanced_accuracy"] == 1 and result.report.exists()
    return home


def test_a_good_probe_is_kept_and_names_the_wrong_label(home):
    assert checkpoints.find_manifest(home / "run").training.epoch == 0
    (row,) = table(home / "run/suspect-labels.csv")
    assert list(row.values())[:3] == ["green/wrong.png", "green", "blue"]
    assert "perhaps blue" in (home / "run/report.html").read_text()
    stored, timm_config = (
        Classifier(home / "run").inference,
        networks.find_timm_config("test_convnext"),
    )
    assert stored.filter == timm_config.interpolation == "bicubic"
    assert stored.mean == pytest.approx(np.multiply(timm_config.mean, 255))


def test_a_warm_start_from_a_frozen_export_checks_every_label(run, home):
    run(f"train {FLAGS} --checkpoint {home}/run/export --data {home}/photos --budget 0 --out run")
    assert checkpoints.find_manifest(Path("run")).stored["set_aside"] == []
    assert table("run/suspect-labels.csv")[0]["file"] == "green/wrong.png"
    assert "training labels were checked" not in Path("run/report.html").read_text()


@pytest.mark.slow
def test_too_few_images_are_not_fine_tuned_and_finetune_keeps_the_balance(run, home):
    for number, name in enumerate(["a"] * 4 + ["b"]):
        for split, seed in (("train", number), ("val", 10 + number)):
            draw(Path(f"few/{split}/{name}/{number}.png"), seed, (120, 120, 120))
    start = f"--model test_convnext --pretrained {home}/test_convnext.safetensors"
    run(f"train {FLAGS} {start} --data few --budget 2 --out run")
    assert any("too few" in reason for reason in summary(Path("run"))["plan"])
    assert checkpoints.find_manifest(Path("run")).training.epoch == 0
    for number, weights in enumerate(["run", "run/export"]):
        run(f"finetune --checkpoint {weights} --data few --image-size 40 --out tuned{number}")
        assert checkpoints.find_manifest(Path(f"tuned{number}")).settings["class_balanced"]


def test_every_way_to_predict_agrees_and_tells_a_foreign_image(run, home, capfd):
    shutil.copytree(home / "photos/val/=red", "new")
    Image.new("RGB", (300, 90), "yellow").save("new/z.png")
    run(f"predict new --checkpoint {home}/run")
    records, rows = predictions(Path()), table("predictions.csv")
    assert records[-1]["unknown"] and sum(record["unknown"] for record in records) <= 3
    assert (rows[0]["label"], rows[-1]["unknown"]) == ("'=red", "True")
    answers = Classifier(home / "run").predict(
        Path(record["file"]).read_bytes() for record in records
    )
    for record, answer in zip(records, answers, strict=True):
        assert (answer.classes, answer.unknown) == (record["classes"], record["unknown"])
        assert answer.scores == pytest.approx(record["scores"], abs=5e-3)
    shutil.copytree(home / "run/export", "runs/own-data/export")
    shutil.copy(records[0]["file"], "rose.jpg")
    examples.run("docs/deployment.md", 1)
    label, score, unknown = capfd.readouterr().out.splitlines()[-1].split()
    assert (label, unknown) == ("=red", str(records[0]["unknown"]))
    assert float(score) == pytest.approx(records[0]["scores"][0], abs=5e-3)
    run(f"predict new/z.png --checkpoint {home}/run")
    Path("predictions.csv").write_bytes(Path("predictions.csv").read_bytes() + b"a.png,red,,\n")
    assert "may hold your work" in run(f"predict new --checkpoint {home}/run", status=2)


def test_long_images_keep_their_shape_and_a_second_run_needs_no_features(run, home, monkeypatch):
    for file in home.glob("photos/*/*/*.png"):
        long = Path("long", *file.parts[-3:])
        long.parent.mkdir(parents=True, exist_ok=True)
        Image.open(file).resize((80, 20)).save(long)
    start = f"--model test_convnext --pretrained {home}/test_convnext.safetensors"
    line = f"train --recipe own-data --device {DEVICE} --precision float32 {start} --data long"
    run(f"{line} --out first")
    assert Classifier("first").inference.shape == (32, 128)
    assert any("images are long" in reason for reason in summary(Path("first"))["plan"])
    run("eval --checkpoint first/export --out scored")
    metrics = summary(Path("first"))["metrics"]
    assert summary(Path("scored"))["metrics"] == pytest.approx(metrics, abs=1e-4)
    assert "needs a square input" in run(f"{line} --aspect-ratio 4 --cutmix 1", status=2)

    Path("long/train/green/wrong.png").rename("long/train/blue/wrong.png")
    monkeypatch.delattr(Extractor, "_compute_shards")
    run(f"{line} --out second")
    assert table("first/suspect-labels.csv") and not table("second/suspect-labels.csv")


@pytest.mark.slow
def test_fine_tuning_that_does_harm_is_undone(run, home):
    start = f"--model test_convnext --pretrained {home}/test_convnext.safetensors"
    run(f"train {FLAGS} {start} --data {home}/photos --epochs 3 --lr 1 --keep-probe --out run")
    undone = summary(Path("run"))
    assert "undoes it" in undone["plan"][-1] and undone["metrics"]["top1"] == 1
    assert table("run/suspect-labels.csv")[0]["file"] == "green/wrong.png"
    assert Classifier("run").is_calibrated
    exported = json.loads(Path("run/export/manifest.json").read_text())
    assert exported["set_aside"] == checkpoints.find_manifest(Path("run")).stored["set_aside"] != []


@pytest.mark.slow
def test_a_centre_crop_and_another_size_stay_calibrated(run, home):
    crop = "--image-size 40 --whole-picture false --crop-fraction 0.8"
    run(f"finetune --checkpoint {home}/run {crop}")
    classifier, file = Classifier("runs/finetune"), home / "photos/val/green/91.png"
    plain = torch.from_numpy(classifier.logits(file)).softmax(1).max().item()
    assert classifier.is_calibrated
    assert classifier.predict(file)[0].scores[0] == pytest.approx(plain, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "effort"), [("test_vit", "--budget 0.25"), ("test_efficientnet", "--epochs 5")]
)
def test_a_weak_probe_is_fine_tuned_and_resumes_exactly(run, sample, tmp_path, model, effort):
    start = save_random_weights(tmp_path, model)
    line = f"train {FLAGS} --data {sample} --model {model} --pretrained {start} {effort}"
    line += " --save-interval 1 --keep-probe false --out run"
    assert "so most of it is fine-tuned" in run(line)
    first = summary(Path("run"))
    before, after = load_file(start), load_file("run/export/model.safetensors")
    is_moved = [not before[n].equal(after[n]) for n in before if n.endswith("weight")]
    assert 0 < sum(is_moved) < len(is_moved)
    for folder in ("checkpoints/2", "checkpoints/3", "checkpoints/4", "export"):
        shutil.rmtree(f"run/{folder}")
    printed = run(line)
    assert "2 of 5" in printed and "No training labels are listed as suspect" in printed
    assert not Path("run/suspect-labels.csv").exists()
    assert "perhaps" not in Path("run/report.html").read_text()
    assert summary(Path("run"))["weights_sha256"] == first["weights_sha256"] or DEVICE != "cpu"
    run("eval --checkpoint run/export --sizes 48 --out scored")
    assert summary(Path("scored"))["metrics"] == pytest.approx(first["metrics"], abs=1e-4)


@pytest.mark.slow
def test_several_labels_get_a_sigmoid_and_thresholds(run, home):
    random, rows = np.random.default_rng(0), ["file,labels"]
    for number in range(120):
        names = random.choice(list(COLOURS), 2).tolist()
        draw(Path(f"images/{number}.png"), number, *map(COLOURS.get, names))
        rows.append(f"{number}.png,{'|'.join(set(names))}")
    Path("labels.csv").write_text("\n".join(rows))
    start = f"--model test_convnext --pretrained {home}/test_convnext.safetensors"
    run(f"train {FLAGS} {start} --data images --train-labels labels.csv --epochs 3 --mixup 0.2")
    metrics = summary(out := Path("runs/own-data"))["metrics"]
    assert next(iter(metrics)) == "mean_ap" and metrics["mean_ap"] > 0.95
    run(f"eval --checkpoint {out} --out scored")
    assert summary(Path("scored"))["metrics"] == pytest.approx(metrics, abs=1e-4)
    draw(Path("new.png"), 500, COLOURS["green"], COLOURS["blue"])
    run(f"predict new.png --checkpoint {out}")
    (record,), (answer,) = predictions(Path()), Classifier(out).predict("new.png")
    assert sorted(record["labels"]) == sorted(answer.labels) == ["blue", "green"]
    facts = onnxruntime.InferenceSession(out / "export/classifier.onnx").get_modelmeta()
    assert len(json.loads(facts.custom_metadata_map["thresholds"])) == 3


@pytest.mark.parametrize(
    ("flags", "model", "weights"),
    [
        ("--recipe own-data", "ResNet50", "timm/convnext_tiny.fb_in22k"),  # they bring their model
        ("--recipe own-data --model resnet18", "ResNet18", "timm/resnet18.a1_in1k"),
        ("--recipe own-data --model efficientnet_b0", "efficientnet_b0", "timm/efficientnet_b0"),
        ("--model timm/resnet50.tv2_in1k", "ResNet50", "timm/resnet50.tv2_in1k"),
        ("--pretrained convnext_pico.d1_in1k", "ResNet50", "timm/convnext_pico.d1_in1k"),
        ("--model mobilenetv3_small_100", "mobilenetv3_small_100", None),
    ],
)
def test_timms_names_in_either_flag(flags, model, weights):
    config = arguments.read(f"train --data d {flags}".split())[1]
    assert (config.model, config.pretrained) == (model, weights)


def test_a_wrong_name_or_file_is_explained(run, sample, home):
    assert "Did you mean convnext_tiny?" in run(f"train --data {sample} --model convnxt_tiny", 2)
    file = home / "test_convnext.safetensors"
    assert "name that with --model" in run(f"eval --data {sample} --pretrained {file}", 2)
    assert "every tensor of a test_vit" in run(f"eval --pretrained {file} --model test_vit", 2)


def test_the_example_for_notebooks(home, tmp_path, monkeypatch, capsys):
    def train(data, **flags):
        start = {"model": "test_convnext", "pretrained": home / "test_convnext.safetensors"}
        return real(home / data, image_size=32, device=DEVICE, **flags | start)

    real = api.train
    monkeypatch.setattr(api, "train", train)
    monkeypatch.chdir(tmp_path)
    shutil.copy(home / "photos/val/green/91.png", "rose.jpg")
    examples.run("docs/photos.md")
    assert capsys.readouterr().out.splitlines()[-2:] == ["1.0", "green"]
