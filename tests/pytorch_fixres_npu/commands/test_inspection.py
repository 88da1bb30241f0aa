"""A target recall from its flag to the predictions, and eval's row for each image."""

import json
import re
from pathlib import Path

import onnxruntime
import pytest

from common.deploy import predict
from common.deploy.classifier import Classifier
from common.images.results import heat_maps
from pytorch_fixres_npu import api
from tests.contract.driver import summary
from tests.contract.test_deployment import predictions
from tests.devices import DEVICE
from tests.pytorch_fixres_npu.commands.test_own_data import draw, save_random_weights, table


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run on two classes that overlap, so that a high recall costs false alarms."""
    home = tmp_path_factory.mktemp("inspection")
    for number in range(140):
        split = "train" if number < 90 else "val"
        name = "defect" if number % 2 else "good"
        red = 100 + 20 * (number % 2) + 7 * (number % 7)
        draw(home / f"data/{split}/{name}/{number}.png", number, (red, 90, 90))
    start = {"model": "test_convnext", "pretrained": save_random_weights(home, "test_convnext")}
    flags = {"image_size": 32, "device": DEVICE, "budget": 0, "target_recall": "defect=0.95"}
    return api.train(home / "data", home / "run", **start, **flags)


def test_every_way_to_predict_flags_the_images_that_the_summary_counts(run, trained):
    outcome = trained.summary["target_recall"]["defect"]
    assert "25 scored images of defect are too few" in "".join(trained.summary["warnings"])
    val = trained.folder.parent / "data/val"
    run(f"predict {val} --checkpoint {trained.folder} --out app --batch-size 8")
    assert predict.main([str(val), "--checkpoint", str(trained.export), "--out", "alone"]) == 0
    for records in (predictions(Path("app")), predictions(Path("alone"))):
        flagged = [record for record in records if record["flagged"]]
        assert flagged == [record for record in records if record["classes"][0] == "defect"]
        assert min(record["scores"][0] for record in flagged) < 0.5
        folders = [Path(record["file"]).parent.name for record in flagged]
        assert folders.count("defect") == outcome["recall"]["flagged"]
        assert folders.count("good") == outcome["false_alarms"]["flagged"] > 0
    session = onnxruntime.InferenceSession(trained.export / "classifier.onnx")
    stored = session.get_modelmeta().custom_metadata_map["recall_thresholds"]
    assert json.loads(stored) == [outcome["threshold"], None]


def test_eval_writes_a_row_for_each_image_and_the_same_outcome(run, trained):
    assert "Flagging defect from" in run(f"eval --checkpoint {trained.export} --out scored")
    assert summary(Path("scored"))["target_recall"] == trained.summary["target_recall"]
    rows = table("scored/images.csv")
    assert len(rows) == 50 and all(row["file"].startswith(row["label"]) for row in rows)
    right = [row for row in rows if row["correct"] == "True"]
    assert len(right) / 50 == trained.metrics["top1"] < 1
    assert right == [row for row in rows if row["label"] == row["predicted"]]
    caught = sum(row["label"] == row["flagged"] for row in rows)
    assert caught == trained.summary["target_recall"]["defect"]["recall"]["flagged"]
    Path("scored/images.csv").write_text("my notes")
    assert "may hold your work" in run(f"eval --checkpoint {trained.export} --out scored", 2)


def test_the_report_has_the_curve_and_no_empty_figures(trained):
    page = trained.report.read_text()
    assert page.count("image/svg") == page.count('alt="recall"') == 1
    assert "Accepting images unseen" in page and "top5" not in page
    assert page.count('alt="its heat map"') == page.count('type="checkbox"') > 8
    assert "<h2>The plan</h2><ul><li>" in page


def test_the_heat_maps_kept_in_scoring_are_those_of_the_export(run, trained, monkeypatch):
    drawn = []

    def keep(image, heat_map, _transform):
        drawn.append(heat_map)
        return image

    monkeypatch.setattr(heat_maps, "draw_overlay", keep)
    run(f"eval --checkpoint {trained.export} --batch-size 7 --out scored")
    names = re.findall(r'alt="(\S+\.png)"', Path("scored/report.html").read_text())
    files = [trained.folder.parent / "data/val" / name for name in names]
    answers = Classifier(trained.export).predict(files, heat_maps=True)
    likeliest = [
        (answer.heat_map, heat_map)
        for answer, heat_map in zip(answers, drawn, strict=True)
        if answer.scores[0] > 0.5
    ]
    assert len(likeliest) > 8
    for exported, recorded in likeliest:
        assert recorded == pytest.approx(exported, abs=0.05)  # resizing rounds differently


def test_a_warm_start_keeps_the_target(run, trained):
    run(f"finetune --checkpoint {trained.folder} --image-size 40 --out larger")
    assert summary(Path("larger"))["target_recall"]["defect"]["target"] == 0.95


def test_a_training_without_cross_validation_refuses_a_target(run, tiny):
    assert "needs the cross-validation" in run(f"train {tiny} --target-recall a=0.9", 2)
