"""What a classifier's report says of its classes and pictures."""

import base64
import io
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from common.images.results import gallery, wrong_labels
from common.images.results.class_report import build_sections
from common.images.results.scoring import ClassificationMetrics, mean_interval
from common.images.splits import Split
from common.run import report


class Blank(Split):
    def image(self, index):
        return Image.new("RGB", (8, 8))


def sections(labels, probabilities, classes):
    labels = np.array(labels)
    meter = ClassificationMetrics(labels)
    meter.add(list(range(len(labels))), np.log(probabilities))
    val = Blank(Path(), [f"<{item}>.jpg" for item in range(len(labels))], labels)
    return build_sections(meter, val, classes)


def rows(html):
    cells = (re.findall(r"<t[dh][^>]*>(.*?)</t[dh]>", row) for row in html.split("<tr>")[1:])
    return [[re.sub("<.*?>", "", cell) for cell in row] for row in cells]


def captions(html):
    found = re.findall("<figcaption>(.*?)</figcaption>", html)
    return [re.sub("<.*?>", "", text.replace("<br>", "|")) for text in found]


@pytest.fixture(scope="module")
def small():
    probabilities = [
        [0.90, 0.05, 0.05],
        [0.40, 0.30, 0.30],
        [0.02, 0.97, 0.01],  # sure of another class
        [0.45, 0.50, 0.05],  # wrong, but less of a loss than the second
        [0.10, 0.80, 0.10],
        [0.60, 0.10, 0.30],
    ]
    return sections([0, 0, 0, 0, 1, 2], probabilities, ["cat", "<dog>", "eel"])


def test_recall_precision_and_balanced_accuracy(small):
    assert rows(small["Scores by class"])[1:] == [
        ["eel", "1", "0.000", "never predicted", "cat"],
        ["cat", "4", "0.500", "0.667", "&lt;dog&gt;"],
        ["&lt;dog&gt;", "1", "1.000", "0.333", ""],
    ]
    assert "recall, is 0.500" in small["Scores by class"]
    assert "0.188 to 0.812" in small["Scores by class"]


def test_the_matrix_has_labels_in_rows(small):
    assert rows(small["Confusion matrix"]) == [
        ["", "cat", "&lt;dog&gt;", "eel"],
        ["cat", "2", "2", ""],
        ["&lt;dog&gt;", "", "1", ""],
        ["eel", "1", "", ""],
    ]


def test_pictures_have_confidences_and_no_mistake_is_easy(small):
    assert captions(small["Easiest examples"]) == [
        "cat 90%|&lt;0&gt;.jpg",
        "&lt;dog&gt; 80%|&lt;4&gt;.jpg",
        "cat 40%|&lt;1&gt;.jpg",
    ]
    assert captions(small["Likeliest wrong labels"]) == [
        "cat 2%|taken for &lt;dog&gt; 97%|&lt;2&gt;.jpg",
    ]
    assert captions(small["Hardest examples"])[0] == "eel 30%|taken for cat 60%|&lt;5&gt;.jpg"
    assert "&lt;2&gt;" not in small["Hardest examples"]


def test_a_label_is_doubted_only_for_a_far_likelier_class_that_is_likely_itself():
    for_label = np.array([0.9, 0.1, 0.3, 0.001, 0.01, 0.01])
    for_suggestion = np.array([0.9, 0.9, 0.7, 0.1, 0.49, np.nan])  # a split classifier gives NaN
    margins = wrong_labels.find_suspects(for_label, for_suggestion)
    assert list(margins) == [4, 1] and list(margins.values()) == pytest.approx([0.96, 0.8])


def test_a_model_that_is_mostly_right_is_believed_at_lower_odds():
    def count_suspects(agreements):
        for_label = np.array([0.2] + [0.9] * agreements)
        for_suggestion = np.array([0.7] + [0.9] * agreements)
        return len(wrong_labels.find_suspects(for_label, for_suggestion))

    assert [count_suspects(2), count_suspects(9)] == [0, 1]


def test_of_a_thousand_classes_the_matrix_shows_the_most_confused():
    labels = np.repeat(np.arange(1000), 3)
    guesses = labels.copy()
    guesses[::3] = (labels[::3] + 1) % 1000
    guesses[labels == 700] = 42
    found = sections(labels, np.eye(1000)[guesses] + 1e-6, [f"c{n}" for n in range(1000)])
    head, *body = rows(found["Confusion matrix"])
    assert (head[1:3], head[-1], len(body)) == (["c700", "c42"], "(others)", 20)
    assert body[0][:3] == ["c700", "", "3"]
    assert {sum(int(cell or 0) for cell in row[1:]) for row in body} == {3}


def test_the_lead_score_has_its_interval_and_few_classes_have_no_top5(small):
    tiles = small[report.SCORE_TILES]
    assert "0.5000</b>top1<small>95% interval: 0.188 to 0.812" in tiles and "top5" not in tiles
    assert "top5" in sections(range(6), np.eye(6) + 1e-6, list("abcdef"))[report.SCORE_TILES]


def test_the_interval_of_a_mean_recall_covers_the_truth_with_a_rare_class():
    recalls = np.array([0.95, 0.6, 0.8])
    counts = np.array([500, 8, 30])
    hits = np.random.default_rng(0).binomial(counts, recalls, size=(1000, 3))
    intervals = np.array([mean_interval(row / counts, counts) for row in hits])
    is_covered = (intervals[:, 0] <= recalls.mean()) & (recalls.mean() <= intervals[:, 1])
    assert 0.93 < is_covered.mean() < 0.98


def test_a_long_image_is_shown_whole_beside_its_heat_map(tmp_path):
    Image.new("RGB", (1536, 96)).save(tmp_path / "long.png")
    split = Split(tmp_path, ["long.png"], np.zeros(1, int))
    html = gallery.format_gallery(split, [gallery.Figure(0, "a")], lambda _item, image: image)
    files = [base64.b64decode(text) for text in re.findall('base64,([^"]*)', html)]
    assert [Image.open(io.BytesIO(file)).size for file in files] == [(768, 48), (320, 20)]


def test_one_point_is_no_curve():
    history = [{"epoch": 0, "train.loss": 2.0}, {"epoch": 1, "train.loss": 1.0, "val.top1": 0.5}]
    assert re.findall(r'alt="(\w+)"', report.draw_history(history, "top1")) == ["loss"]
    assert report.draw_history(history[1:], "top1") == ""
