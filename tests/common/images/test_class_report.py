"""What a classifier's report says of its classes and pictures."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from common.images.results.class_report import build_sections
from common.images.results.scoring import ClassificationMetrics
from common.images.splits import Split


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
        "eel 30%|taken for cat 60%|&lt;5&gt;.jpg",
    ]
    assert "&lt;2&gt;" not in small["Hardest examples"]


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
