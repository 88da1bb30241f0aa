"""Which flips and crops a training without pretrained features keeps."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from common import settings
from common.cli import recipes
from common.deploy.predict import SingleProcess
from common.images.splits import Split
from common.images.tuning import augmentation_check
from paddle_resnet.config import Config

ROOT = Path(__file__).parents[3]


def arrows(pen, label, random):
    x, y = random.integers(16, 48, 2)
    way = 1 if label % 2 else -1
    pen.line((x - 12 * way, y, x, y), "black", 4)
    pen.polygon([(x, y - 8), (x, y + 8), (x + 12 * way, y)], "black")


def arrows_either_way(pen, label, random):
    """As in ordinary photos, each picture has a direction and no class has one."""
    pen.ellipse((12, 12, 52, 52), ("red", "green", "blue", "yellow")[label])
    arrows(pen, random.integers(2), random)


def arrows_among_others(pen, label, random):
    (arrows if label < 2 else arrows_either_way)(pen, label, random)


def spot_in_a_corner(pen, label, random):
    x, y = random.choice([3, 60], 2)
    pen.ellipse((x - 3, y - 3, x + 3, y + 3), "black" if label else "white")


def nothing(pen, label, random):
    pass


def draw(folder, paint, classes=2, count=30):
    random = np.random.default_rng(0)
    labels = np.repeat(np.arange(classes), count)
    for number, label in enumerate(labels):
        noise = random.integers(100, 160, (6, 6, 3), np.uint8)
        image = Image.fromarray(noise).resize((64, 64))
        paint(ImageDraw.Draw(image), label, random)
        image.save(folder / f"{number}.png")
    return Split(folder, [f"{number}.png" for number in range(len(labels))], labels)


def check(train, stored=None, config=None, **offers):
    config = settings.resolve(config or Config(), **offers)
    candidates = [augmentation_check.MIRROR, augmentation_check.build_crop_candidate(config)]
    group = SingleProcess()
    harmful = augmentation_check.find_harmful(config, group, train, stored or {}, candidates)
    return settings.overrule(settings.resolve(config, **harmful.offers), **harmful.overrides)


@pytest.fixture(scope="module")
def left_and_right(tmp_path_factory):
    return draw(tmp_path_factory.mktemp("arrows"), arrows, count=15)


@pytest.mark.parametrize(
    ("paint", "classes", "flips", "crops"),
    [
        (arrows, 2, False, True),
        (arrows_among_others, 4, False, True),
        (arrows_either_way, 4, True, True),
        (spot_in_a_corner, 2, True, False),
        (nothing, 2, False, True),
    ],
)
def test_only_what_keeps_the_labels_stays_on(tmp_path, paint, classes, flips, crops):
    config = check(draw(tmp_path, paint, classes))
    assert config.flip == flips
    assert config.crop_scale == (Config.crop_scale if crops else (1, 1))
    assert config.whole_picture != crops


@pytest.mark.parametrize(
    ("arguments", "flips"),
    [
        ({"flags": {"flip": True}}, True),
        ({"recipe": {"flip": True}}, True),
        ({"plan": {"flip": True}}, False),
        ({"flags": {"check_augmentation": False}}, True),
        ({"config": Config(expected="a figure")}, True),
        ({"config": Config(command=("python", "train.py"))}, True),
        ({"config": Config(expected="a figure"), "flags": {"check_augmentation": True}}, False),
        ({"recipe": {"flip": True, "check_augmentation": True}}, False),
        ({"parent": {"flip": True}}, False),
        ({"stored": {"flip": True}}, True),
    ],
)
def test_choices_and_reproductions_are_respected(left_and_right, arguments, flips):
    assert check(left_and_right, **arguments).flip == flips


def test_a_planned_flip_stays_where_the_probe_is_blind(tmp_path):
    assert check(draw(tmp_path, nothing), plan={"flip": True}).flip


def test_a_run_resumes_without_what_it_gave_up():
    stored = {"flip": False, "crop_scale": [1.0, 1.0], "whole_picture": True}
    recipe = {"crop_scale": (0.35, 1), "check_augmentation": True}
    config = check(None, stored, recipe=recipe)
    assert settings.pick(settings.to_dict(config), stored) == stored


def test_no_recipe_for_a_users_data_fixes_its_augmentation():
    for path in ROOT.glob("*/recipes/*.yaml"):
        recipe = recipes.read_yaml(path)
        is_for_named_data = recipe.keys() & {"dataset", "expected"}
        if recipe.keys() & {"flip", "crop_scale"} and not is_for_named_data:
            assert "check_augmentation" in recipe, path
