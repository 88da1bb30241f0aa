"""The heads, the choice between them, the cache of features and the plan's rules."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from common.images.reading import survey
from common.images.splits import ImageData, Split
from common.logging import Log
from pytorch_fixres_npu import arguments
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.distributed.device import Device
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import extraction, head_fitting, plan_rules, plan_search, suspects
from pytorch_fixres_npu.engine.cross_validation import HeldOut
from pytorch_fixres_npu.modeling import calibration, heads, networks, patch_head, ridge
from pytorch_fixres_npu.modeling.stages import Features

GROUP = ProcessGroup(Device("cpu"))


def read_config(flags=""):
    return arguments.read(f"train --recipe own-data --data d {flags}".split())[1]


@pytest.mark.parametrize(
    ("model", "grid"),
    [
        ("test_convnext", (4, 4)),
        ("test_vit", (4, 4)),
        ("pit_ti_224", (4, 4)),
        ("ResNet18", (4, 4)),
        ("ResNet8", (16, 16)),
    ],
)
def test_any_backbone_gets_a_heat_map_and_keeps_its_tensors_names(model, grid):
    backbone = networks.create(model, 3, size=64).eval()
    network = heads.add_heads(model, backbone, 64).eval()
    images = torch.randn(2, 3, 64, 64)
    weights = networks.copy_weights(network)
    assert networks.remove_heads(weights).keys() == backbone.state_dict().keys()
    assert network.explain(images).heat_map.shape == (2, 3, *grid)
    assert heads.restore_network(model, 3, weights, 64).eval()(images).equal(network(images))
    network.heads.defer_to_classifier()
    assert torch.allclose(network(images), backbone(images), atol=1e-6)


@pytest.mark.parametrize("width", [10, 80])  # fewer features than images, and more
def test_the_pooled_head_is_ridge_regression_on_standardised_features(width):
    random = np.random.default_rng(0)
    features = (random.normal(size=(40, width)) * random.uniform(0.1, 50, width)).astype("f")
    targets = np.arange(40)[:, None] % 4 == np.arange(4)
    standardised = (features - features.mean(0)) / features.std(0)
    narrow, wide = np.split(standardised, [2], axis=1)  # two layers, which weigh the same
    inputs = np.hstack([narrow / 2**0.5, wide / (width - 2) ** 0.5]) / 2**0.5
    weight = np.linalg.solve(inputs.T @ inputs + 0.1 * np.eye(width), inputs.T @ targets)
    outputs = ridge.fit_wide(features, [2, width - 2], targets, balanced=False)(features)
    assert outputs == pytest.approx(inputs @ weight + 0.25, abs=1e-3)


def draw_features(count, seed):
    """Noise, in which each image of class 1 has one odd patch that pooling does not show."""
    random = torch.Generator().manual_seed(seed)
    labels = np.arange(count) % 2
    patches = torch.randn(count, 16, 8, generator=random)
    places = torch.randint(16, (count,), generator=random)
    patches[labels == 1, places[labels == 1], 0] += 8
    noise = torch.randn(2, count, 32, generator=random)
    return labels, places, Features(*noise, patches.view(count, 4, 4, 8) * 3 + 20)


def fit_heads(labels, features):
    split = Split(Path(), [""] * len(labels), labels)
    trial = head_fitting.try_heads(Config(), split, features, [32, 32], 2, Log())
    fitted = heads.Heads(64, 8, heads.PATCH_HEAD_MEMBERS * heads.MEMBER_UNITS, 2)
    head_fitting.set_heads(Config(), fitted, trial, calibration.Scaling(5, 0))
    return trial, fitted


@pytest.mark.parametrize("most_plain_values", [0, 1000])  # with components, and with channels
def test_a_small_defect_is_located_from_the_images_labels_alone(monkeypatch, most_plain_values):
    monkeypatch.setattr(patch_head, "_MOST_PLAIN_VALUES", most_plain_values)
    labels, _, features = draw_features(120, seed=0)
    trial, fitted = fit_heads(labels, features)
    assert trial.mix == head_fitting.PATCHES and trial.scores[head_fitting.POOLED] < 0.7
    labels, places, features = draw_features(200, seed=1)
    explanation = fitted(features)
    assert (explanation.logits.argmax(1).numpy() == labels).mean() > 0.95
    peaks = explanation.heat_map[:, 1].flatten(1).argmax(1)
    assert (peaks == places)[labels == 1].float().mean() > 0.95


def test_a_flawless_pooled_head_decides_alone_and_the_heat_map_is_still_fitted():
    labels, places, features = draw_features(120, seed=0)
    features.statistics[labels == 1] += 3
    trial, fitted = fit_heads(labels, features)
    assert trial.scores == {head_fitting.POOLED: 1} and fitted.patch_weight == 0
    peaks = fitted(features).heat_map[:, 1].flatten(1).argmax(1)
    assert (peaks == places)[labels == 1].float().mean() > 0.95


def test_one_head_alone_needs_a_clear_lead():
    losses = {head_fitting.POOLED: 0.3, head_fitting.BOTH: 0.2}
    assert head_fitting.choose_mix(losses | {head_fitting.PATCHES: 0.19}) == head_fitting.BOTH
    assert head_fitting.choose_mix(losses | {head_fitting.PATCHES: 0.1}) == head_fitting.PATCHES


def write_images(folder, seeds, size=(40, 40)):
    folder.mkdir(exist_ok=True)
    for seed in seeds:
        pixels = np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{seed}.png")
    return Split(folder, [f"{seed}.png" for seed in seeds], np.arange(len(seeds)) % 2)


def test_features_are_cached_by_the_content_of_images_and_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("REPRISE_CACHE", str(tmp_path / "cache"))
    config = Config(model="ResNet8", image_size=32, precision="float32")
    backbone = networks.create("ResNet8", 2)
    computed = []
    backbone.register_forward_pre_hook(lambda _, inputs: computed.append(len(inputs[0])))

    def extract(split, config=config):
        computed.clear()
        extractor = extraction.Extractor(config, GROUP, backbone, Log(), uses_cache=True)
        return extractor.extract(split), sum(computed)

    split = write_images(tmp_path / "first", [0, 1, 2, 3])
    first, count = extract(split)
    assert count == 4
    moved, count = extract(write_images(tmp_path / "second", [3, 9, 0, 0]))
    assert count == 1
    assert all(new[[0, 2, 3]].equal(old[[3, 0, 0]]) for new, old in zip(moved, first, strict=True))
    assert extract(split, replace(config, image_size=40))[1] == 4
    for shard in tmp_path.glob("cache/**/features-*"):
        shutil.rmtree(shard)
    assert extract(split)[1] == 4
    backbone.conv1.weight.data += 1
    assert extract(split)[1] == 4


def test_thousands_of_classes_do_not_grow_past_the_memory_bound():
    at_160_px = Features(torch.zeros(1, 768), torch.zeros(1, 2880), torch.zeros(1, 10, 10, 576))
    assert extraction.can_grow(at_160_px, classes=100, area_ratio=2.56)
    assert not extraction.can_grow(at_160_px, classes=5000, area_ratio=2.56)


def test_a_large_sets_sample_is_bounded_keeps_rare_classes_and_outlasts_new_labels():
    labels = np.repeat([0, 1, 2, 3], [150_000, 49_900, 96, 4])
    facts = np.zeros(len(labels), survey.FACTS)
    facts["digest"] = np.frombuffer(
        np.random.default_rng(0).bytes(8 * 200_000).hex().encode(), "S16"
    )
    train = Split(Path(), list(map(str, range(len(labels)))), labels, facts=facts)
    sample = extraction.draw_sample(train, 5000, seed=0)
    assert 4990 < len(sample) <= 5000 and np.bincount(sample.labels)[2:].tolist() == [96, 4]
    labels[:10] = 1
    assert len(set(extraction.draw_sample(train, 5000, seed=0).files) - set(sample.files)) <= 12


def test_larger_sizes_are_for_images_that_have_the_pixels():
    sizes = [plan_rules.list_sizes(side) for side in (20, 64, 170, 224, 320, 3000)]
    assert sizes == [[64], [128], [160], [160, 224], [160, 256], [160, 256, 384]]


def test_only_images_that_are_long_in_one_direction_keep_their_shape():
    def choose(*sizes):
        return plan_rules.choose_aspect_ratio(*np.array(sizes).T)

    assert choose((600, 400), (400, 300), (500, 400)) == 1
    assert choose((900, 300), (300, 900)) == 1
    assert choose((100, 400), (100, 400), (300, 300)) == 0.25
    assert Config(whole_picture=True, image_size=160, aspect_ratio=4).test_transform.shape == (
        64,
        320,
    )


def hold_out(unsure_share, slips=()):
    """Outputs for 100 images of each of two classes.

    Twice the `unsure_share` is a toss-up, half of which goes wrong. The others are plain, and the
    images at `slips` have the wrong label.
    """
    labels = np.arange(200) % 2
    margins = np.ones(200, "f")
    count = round(200 * unsure_share)
    margins[200 - 2 * count :] = np.repeat([0.01, -0.01], count)
    outputs = np.eye(2, dtype="f")[labels] * margins[:, None]
    labels[list(slips)] ^= 1
    targets = np.eye(2, dtype=bool)[labels]
    return HeldOut(np.arange(200), targets, outputs, np.zeros(200, "f"), np.zeros(2, "f"))


def test_wrong_labels_do_not_count_in_the_error_that_the_plan_goes_by():
    held_out = hold_out(0.02, slips=range(20))
    assert held_out.score(Config()) == pytest.approx(0.88)
    error = suspects.measure_error_without_slips(Config(), held_out)
    assert error == pytest.approx(4 / 180)


def test_a_class_that_is_mostly_missed_is_not_put_down_to_wrong_labels():
    held_out = hold_out(0, slips=range(0, 20, 2))
    # Class 1 keeps 30 images, of which those ten look just like class 0.
    held_out = held_out.select(held_out.targets[:, 0] | (held_out.items < 40))
    error = suspects.measure_error_without_slips(Config(), held_out)
    assert error == 1 - held_out.score(Config()) > 0.05


@pytest.mark.parametrize(
    ("scores", "tried", "size"),
    [
        ([0.98], 1, 160),
        ([0.8, 0.98], 2, 256),
        ([0.8, 0.79], 2, 160),
        ([0.8, 0.81], 2, 256),
        ([0.7, 0.8, 0.9], 3, 384),
    ],
)
def test_the_size_grows_while_the_error_is_high_and_falls(monkeypatch, scores, tried, size):
    mix = head_fitting.POOLED
    features = Features(torch.zeros(1, 8), torch.zeros(1, 8), torch.zeros(1, 2, 2, 8))
    trials = [
        head_fitting.Trial(None, features, [], None, mix, hold_out(1 - score), {mix: score})
        for score in scores
    ]
    asked = []
    monkeypatch.setattr(
        plan_search.Search,
        "_try_size",
        lambda _, size: asked.append(size) or trials[len(asked) - 1],
    )
    search = plan_search.Search(
        read_config(), GROUP, ImageData([], None, None), None, plan_search.Plan()
    )
    assert search._choose_size([160, 256, 384])[0] == size and len(asked) == tried


def test_the_heads_error_the_budget_and_the_device_decide_the_effort():
    def effort(error, flags="", has_accelerator=False, **found):
        config = read_config(flags)
        chosen = plan_rules.choose_effort(
            config, 500, error, has_accelerator=has_accelerator, **found
        )
        return chosen["epochs"], chosen["frozen_stages"]

    assert [effort(error) for error in (0.06, 0.1, 0.6)] == [(1, 2), (7, 2), (9, 1)]
    assert effort(0.6, "--budget 0")[0] == 1 and effort(0.06, "--budget 2")[0] == 12
    assert effort(0.6, has_accelerator=True) == (30, 0)
    assert effort(0.6, is_local=True)[0] == 1 and effort(0.6, "--budget 2", is_local=True)[0] == 16
    large = plan_rules.choose_effort(read_config(), 200_000, 0.6, has_accelerator=False)
    assert large["max_epoch_samples"] == 10_000
