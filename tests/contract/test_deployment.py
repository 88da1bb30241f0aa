"""An export without its framework: reprise-predict, the Classifier class and export --int8."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from common import checkpoints
from common.deploy import float_export
from common.deploy.classifier import Classifier
from common.distributed import accelerators
from common.errors import UsageError
from tests import examples
from tests.contract.driver import ROOT, summary
from tests.contract.driver import checkpoints as list_checkpoints

WITHOUT_FRAMEWORKS = """
import sys
sys.modules.update(dict.fromkeys(["paddle", "torch", "tensorflow", "mindspore", "yaml", "tqdm"]))
sys.modules["filelock"] = None
from common.deploy.predict import main
sys.exit(main())
"""


@pytest.fixture(autouse=True)
def _for_classifiers(driver):
    if driver.app.kind.score != "top1":
        pytest.skip("for classifiers")


@pytest.fixture
def photos(driver, tmp_path):
    """Of several shapes, since a crop's rounding shows only where the sides differ."""
    (tmp_path / "photos").mkdir()
    sizes = [(50, 37), (37, 50), (91, 40), (23, 64), (9, 11)]
    for number, file in enumerate(driver.app.kind.files(driver.data, "val")):
        Image.open(file).resize(sizes[number % 5]).save(tmp_path / f"photos/{number:02}.jpg")
    return tmp_path / "photos"


def predictions(folder):
    return [json.loads(line) for line in (folder / "predictions.jsonl").read_text().splitlines()]


def both_predictions(driver, export, photos, *flags):
    words = [photos, "--checkpoint", export, "--out"]
    in_framework = ["--batch-size", "8"] if "--float" in flags else []
    driver.start("predict", *in_framework, *words, photos.parent / "app").finish()
    command = [sys.executable, "-c", WITHOUT_FRAMEWORKS, *flags, *words, photos.parent / "alone"]
    subprocess.run(command, cwd=ROOT, check=True)
    return predictions(photos.parent / "app"), predictions(photos.parent / "alone")


def test_reprise_predict_answers_as_the_app(driver, unbroken, photos):
    theirs, ours = both_predictions(driver, unbroken / "export", photos, "--float")
    assert len(ours) == 28
    for one, other in zip(ours, theirs, strict=True):
        assert (one["file"], one["classes"][0]) == (other["file"], other["classes"][0])
        assert one["scores"] == pytest.approx(other["scores"], abs=5e-3)


def test_predict_uses_the_export_only_if_that_has_the_weights_asked_for(driver, copy, monkeypatch):
    def is_chosen(place, device="auto", given="checkpoint"):
        config = SimpleNamespace(checkpoint=place, device=device, origins={given: "flags"})
        return float_export.is_chosen(summary(copy)["app"], "predict", config)

    monkeypatch.setattr(accelerators, "list_gpus", list)
    monkeypatch.setattr(accelerators, "_has_npu", lambda: False)
    newest = list_checkpoints(copy)[-1]
    assert is_chosen(copy)
    assert is_chosen(copy / "export")
    assert not is_chosen(newest)
    assert not is_chosen(copy, given="image_size")
    assert not is_chosen(copy, device="cuda")

    monkeypatch.setattr(accelerators, "_has_npu", lambda: True)
    assert not is_chosen(copy)
    assert is_chosen(copy, device="cpu")

    shutil.rmtree(newest)  # the export now has other weights than the run's newest checkpoint
    assert not is_chosen(copy, device="cpu")


def test_the_class_takes_paths_images_and_pixels(copy, photos):
    file, classifier = photos / "00.jpg", Classifier(copy, int8=False)
    forms = [file, str(file), Image.open(file), np.asarray(Image.open(file))]
    (alone,) = classifier.predict(file)
    assert [classifier.predict(form) for form in forms] == [[alone]] * 4
    assert [one.label for one in classifier.predict(forms)] == [alone.label] * 4
    assert classifier.logits([]).shape == (0, 4)
    assert Classifier(copy, False, 1, True).predict(file)[0].label == alone.label
    classifier.file.write_bytes(b"other")
    faults = {copy: "checksum", photos: "holds no export", photos / "gone": "does not exist"}
    for place, named in faults.items():
        with pytest.raises(UsageError, match=named):
            Classifier(place, int8=False)


def test_a_generator_may_reuse_its_image(copy, photos):
    frames = [np.asarray(Image.open(file).resize((40, 30))) for file in photos.glob("*.jpg")]

    def film():
        buffer = np.empty_like(frames[0])
        for frame in frames:
            buffer[...] = frame
            yield buffer

    expected = Classifier(copy, int8=False, threads=1).logits(frames)
    assert len(np.unique(expected, axis=0)) > 8  # more than a batch
    assert Classifier(copy, int8=False, threads=2).logits(film()) == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.slow
@pytest.mark.in_one_app
def test_int8_is_calibrated_scored_and_then_used(driver, copy, photos, tmp_path):
    driver.start("export", "--checkpoint", copy, "--data", driver.data).refused("--int8")
    printed = driver.start("export", "--checkpoint", copy, "--int8").finish().out
    export, trained = copy / "export", summary(copy)["metrics"]
    stated = checkpoints.verify(export, driver.app.name).manifest.stored["int8"]
    assert stated["float_metrics"]["top1"] == trained["top1"] and stated["calibration_images"] == 44
    assert stated["metrics"]["loss"] == pytest.approx(trained["loss"], rel=0.1)
    assert f"top1 {stated['metrics']['top1']:.4f} in INT8" in printed
    (file,) = export.glob("*.int8.onnx")
    is_default = stated["metrics"]["top1"] >= trained["top1"] - 0.01
    assert (Classifier(export).file == file) == is_default
    integers, floats = Classifier(file), Classifier(export, int8=False)
    assert b"QuantizeLinear" in integers.file.read_bytes() and floats.file != integers.file
    theirs, ours = both_predictions(driver, file, photos)
    assert theirs == ours
    driver.start("eval", "--checkpoint", file, "--out", tmp_path / "scores").finish()
    assert summary(tmp_path / "scores")["metrics"] == stated["metrics"]
    driver.start("eval", "--checkpoint", file, "--nproc", 2).refused("--nproc", "INT8")


def test_the_example_of_the_docs(unbroken, photos, tmp_path, monkeypatch, capsys):
    shutil.copytree(unbroken / "export", tmp_path / "runs/own-data/export")
    image = Image.open(shutil.copy(photos / "00.jpg", tmp_path / "rose.jpg"))
    monkeypatch.chdir(tmp_path)
    names = examples.run("docs/deployment.md", pillow_image=image, rgb_pixels=np.asarray(image))
    first, *others = capsys.readouterr().out.splitlines()
    assert others == [first] * 2 and first.split()[0] in names["classifier"].classes
