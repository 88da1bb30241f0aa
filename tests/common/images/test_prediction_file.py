"""predict replaces only a predictions.jsonl that nobody has touched."""

import json
import os

import pytest

from common.errors import UsageError
from common.images.results import prediction_file


def predict(out, file="a.jpg"):
    prediction_file.check_place(out)
    prediction_file.write(out, [{"file": file, "classes": ["cat"], "scores": [0.9]}])


def test_an_untouched_file_is_replaced_and_holds_any_name(tmp_path, monkeypatch):
    monkeypatch.setattr(prediction_file, "show", lambda text: None)
    name = os.fsdecode(b"caf\xe9\r.jpg")
    predict(tmp_path)
    predict(tmp_path, name)
    assert json.loads((tmp_path / "predictions.jsonl").read_bytes())["file"] == name


def test_a_corrected_label_is_not_lost(tmp_path):
    predict(tmp_path)
    path = tmp_path / "predictions.jsonl"
    corrected = path.read_text().replace("cat", "dog")
    path.write_text(corrected)
    with pytest.raises(UsageError, match=r"predictions\.jsonl may hold your work"):
        predict(tmp_path)
    with pytest.raises(UsageError, match="cannot write"):
        predict(path / "out")
    assert path.read_text() == corrected


def test_replacing_earlier_predictions_is_announced(tmp_path, monkeypatch):
    lines = []
    monkeypatch.setattr(prediction_file, "show", lines.append)
    for file, is_announced in (("a.jpg", False), ("b.jpg", True)):
        prediction_file.write(tmp_path, [{"file": file, "classes": ["cat"], "scores": [0.9]}])
        assert ("replaces the earlier" in lines[-1]) == is_announced
