"""The export of a network with heads: its size, its heat maps and its INT8 file."""

import csv
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

from common import checkpoints
from common.deploy import predict
from common.deploy.classifier import Classifier
from common.errors import UsageError
from pytorch_fixres_npu import arguments
from pytorch_fixres_npu.deploy import exporting
from pytorch_fixres_npu.deploy.weight_loader import Weights
from pytorch_fixres_npu.modeling import heads, networks
from pytorch_fixres_npu.modeling.confidence import Confidence, RecallTarget
from tests.contract.driver import summary
from tests.contract.test_deployment import predictions

COLOURS = {"blue": (40, 40, 200), "red": (200, 40, 40)}


def draw(seed, colour):
    noise = np.random.default_rng(seed).normal(0, 25, (6, 9, 3))
    return Image.fromarray((noise + colour).clip(0, 255).astype(np.uint8)).resize((150, 70))


def write_export(folder, model):
    """A random backbone on long images, whose pooled head tells the colours by their centres."""
    flags = {
        "model": model,
        "image_size": 64,
        "whole_picture": True,
    }
    flags["aspect_ratio"] = 1.0 if networks.has_fixed_size(model) else 3.0
    config = arguments.configure(flags=flags)
    network = heads.add_heads(model, networks.create(model, 2, size=64), 64).eval()
    views = np.stack([config.test_transform.view(draw(0, colour)) for colour in COLOURS.values()])
    inputs = (views - config.test_transform.mean) / config.test_transform.std
    with torch.no_grad():
        features = network.explain(torch.tensor(inputs).float().permute(0, 3, 1, 2)).features
        direction = 8 * (features[1] - features[0]) / (features[1] - features[0]).square().sum()
        network.heads.pooled.weight.zero_()[1, : len(direction)] = direction
        network.heads.pooled.bias.zero_()[1] = -direction @ features.mean(0)
    centres = torch.nn.functional.normalize(features).numpy()
    radius = np.float32(np.square(centres[0] - centres[1]).sum() / 8)
    confidence = Confidence(centres, radius, np.zeros(0, np.float32))
    confidence = confidence.with_recall_targets({1: RecallTarget(recall=0.9, threshold=0.5)})
    source = Weights(folder, model, networks.copy_weights(network), {}, confidence=confidence)
    exporting.export(config, source, list(COLOURS), folder)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("deploying")
    for number, name in enumerate(list(COLOURS) * 12):
        folder = home / "photos" / ("train" if number < 12 else "val") / name
        folder.mkdir(parents=True, exist_ok=True)
        draw(number, COLOURS[name]).save(folder / f"{number}.png")
    write_export(home / "export", "test_convnext")
    return home


def test_the_weights_are_stored_twice_and_the_standalone_file_needs_no_other(home, tmp_path):
    sizes = {file.name: file.stat().st_size for file in (home / "export").iterdir()}
    assert sum(sizes.values()) < 2.3 * sizes["model.safetensors"]
    session = onnxruntime.InferenceSession(shutil.copy(home / "export/classifier.onnx", tmp_path))
    image = draw(99, COLOURS["red"])
    probabilities, unknown = session.run(None, {"pixels": np.asarray(image)[None]})
    (answer,) = Classifier(home / "export").predict(image)
    assert (answer.label, answer.unknown) == ("red", unknown[0])
    assert answer.scores[0] == pytest.approx(probabilities[0, 1], abs=5e-3)


def test_damage_to_the_shared_weights_is_found(home, tmp_path):
    export = shutil.copytree(home / "export", tmp_path / "export")
    (export / "model.safetensors").unlink()  # a program that only predicts need not ship it
    assert Classifier(export).logits(draw(1, COLOURS["red"])).argmax() == 1
    (export / "classifier.onnx").write_bytes((export / "classifier.onnx").read_bytes()[::-1])
    with pytest.raises(UsageError, match=r"classifier\.onnx is missing or fails its checksum"):
        Classifier(export)


def test_an_export_whose_files_are_links_into_a_store_opens(home, tmp_path):
    (tmp_path / "export").mkdir()
    for number, file in enumerate((home / "export").iterdir()):
        (tmp_path / str(number)).mkdir()
        (tmp_path / "export" / file.name).symlink_to(shutil.copy(file, tmp_path / f"{number}/blob"))
    image = draw(1, COLOURS["red"])
    assert Classifier(tmp_path).predict(image) == Classifier(home / "export").predict(image)


def test_an_export_of_an_earlier_release_predicts_from_its_standalone_file(home, tmp_path):
    """There, model.onnx has only the logits."""
    export = shutil.copytree(home / "export", tmp_path / "export")
    details = checkpoints.open_export(export).details
    del details["confidence"]["holds_weights"], details["has_heads"]
    (export / "manifest.json").unlink()
    model = onnx.load(export / "model.onnx")
    del model.graph.output[1:]
    onnx.save(model, export / "model.onnx")
    checkpoints.seal(export, "export", details)
    images = [draw(50, COLOURS["red"]), draw(52, (0, 255, 0)).resize((31, 90))]
    known, foreign = Classifier(export).predict(images)
    assert (known.label, known.unknown, foreign.unknown) == ("red", False, True)
    assert Classifier(export).logits(images) == pytest.approx(
        Classifier(home / "export").logits(images), abs=1e-4
    )


def test_every_way_to_a_heat_map_gives_the_same_peak_in_the_upright_image(run, home):
    shutil.copytree(home / "photos/val", "new")
    turned = draw(12, COLOURS["blue"]).transpose(Image.Transpose.ROTATE_90)
    exif = turned.getexif()
    exif[0x0112] = 6  # turn it back
    turned.save("new/turned.png", exif=exif)
    assert "heat-maps" in run(f"predict new --checkpoint {home}/export --heat-maps")
    assert predict.main(f"new --checkpoint {home}/export --heat-maps --out alone".split()) == 0
    records = predictions(Path())
    answers = Classifier(home / "export").predict([r["file"] for r in records], heat_maps=True)
    peaks = [record["peak"] for record in records]
    assert peaks == [record["peak"] for record in predictions(Path("alone"))]
    assert peaks == [answer.peak for answer in answers]
    assert records[0]["file"] == "new/blue/12.png" and peaks[0] == peaks[-1]
    for answer in answers:
        assert answer.heat_map.shape == (2, 6)  # the input has 32 x 96 pixels
        row, column = divmod(answer.heat_map.argmax(), 6)
        assert answer.peak == [25 * column + 12, 35 * row + 17]
    assert Image.open(records[-1]["overlay"]).size == (256, 119)


def test_a_network_without_heads_has_no_heat_maps(run, sample, tiny):
    run(f"train {tiny} --epochs 1 --out run")
    assert "no heat maps" in run(f"predict {sample}/val --checkpoint run --heat-maps", status=2)
    assert predict.main([f"{sample}/val", "--checkpoint", "run", "--heat-maps"]) == 2
    assert not Path("heat-maps").exists()


@pytest.mark.parametrize("model", ["test_convnext", "test_resnet", "test_vit"])
def test_int8_stays_calibrated_and_answers_alike_in_any_batch(run, home, model):
    write_export(Path("export"), model)
    images = [draw(50, COLOURS["red"]), draw(51, COLOURS["blue"]), draw(52, (0, 255, 0))]
    in_float = Classifier("export").predict(images)
    run(f"export --checkpoint export --int8 --data {home}/photos --out small")
    classifier = Classifier("small")
    assert classifier.file.name == "model.int8.onnx"
    in_int8 = classifier.predict(images)
    assert [answer.unknown for answer in in_int8] == [False, False, True]
    for answer, expected in zip(in_int8[:2], in_float, strict=False):
        assert answer.scores == pytest.approx(expected.scores, abs=0.02)
    alone = np.concatenate([classifier.logits(image) for image in images])
    assert classifier.logits(images) == pytest.approx(alone, abs=1e-5)

    run(f"predict {home}/photos/val --checkpoint small/export --heat-maps")
    assert {"peak", "unknown"} <= predictions(Path())[0].keys()
    assert len(list(csv.reader(Path("predictions.csv").read_text().splitlines()))) == 13
    run(f"eval --checkpoint small/export --data {home}/photos --out scored")
    metrics = summary(Path("scored"))["metrics"]
    assert metrics == checkpoints.read_manifest(Path("small/export")).stored["int8"]["metrics"]
    assert "calibration_error" in metrics
    assert len(Path("scored/images.csv").read_text().splitlines()) == 13
    assert 'alt="its heat map"' in Path("scored/report.html").read_text()
    outcome = summary(Path("scored"))["target_recall"]["red"]
    assert (outcome["recall"]["flagged"], outcome["false_alarms"]["flagged"]) == (6, 0)
