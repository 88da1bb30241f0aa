"""Plans for data sets of each kind, resampling, patches, and scans that do not fit."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from common.errors import UsageError
from tensorflow_vnet import arguments
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading.auto import capacity, patches, planning, prepared_cases, survey
from tensorflow_vnet.dataloading.auto.survey import Measures
from tensorflow_vnet.dataloading.targets import Targets
from tensorflow_vnet.dataloading.task import Case, Task
from tensorflow_vnet.distributed.device import Gpu
from tensorflow_vnet.imaging import resampling
from tensorflow_vnet.imaging.files import profiles
from tensorflow_vnet.imaging.files.profiles import Profile
from tests.tensorflow_vnet.scans import indexed, labels_of, save

MRI, CT = [[0, 80, 250]], [[-1000, -100, 700]]


def case(shape, spacing, intensities=MRI, thickness=1.0, **others):
    labels = [[5, thickness, 9, 9, 9, 20, 20, 20, 0]]
    foreground = [np.linspace(-50, 150, 2001).tolist()]
    rest = [[[0, 50, 100]]], [[9, 9]] * 3, [[1, 0], [0, 1]], [1, 1]
    return Measures(shape, spacing, intensities, foreground, 1.0, labels, {}, *rest)._replace(
        **others
    )


def measured(folder, *boxes):
    """Measure a mask with a cube for each label, corner and side."""
    mask = np.zeros((40, 30, 20), np.uint8)
    for label, corner, side in boxes:
        mask[tuple(slice(start, start + side) for start in corner)] = label
    path, labels = save(folder / "a.nii", mask), labels_of("a", "b")
    return survey.measure(Task("", labels, ["MRI"], []), Case("a", path, path))


def plan(measures, names=("organ",), modality="MRI", flags="", gpu=None):
    config = arguments.read(f"train --recipe auto --data D {flags}".split()).config
    found = Task("", labels_of(*names), [modality], [])
    return planning.plan(config, found, measures, gpu)


def test_small_scans_are_seen_whole():
    config = plan([case([35, 50, 36], [1, 1, 1])])
    assert (config.input_shape, config.batch_size) == ((40, 56, 40), 2)
    assert (config.strides, config.kernels) == (("222",) * 3, ("333",) * 4)
    assert config.epochs * config.epoch_steps == capacity.STEPS


def test_thick_slices_are_handled_apart_whichever_way_they_tilt():
    upright = [case([216, 256, 10], [1.5, 1.5, z]) for z in (5, 5, 10, 10, 10, 10)]
    config = plan([*upright, *[case([216, 10, 256], [1.5, 10, 1.5])] * 4])
    assert config.spacing == (1.5, 1.5, 5) and config.slice_axis == 2
    assert config.strides[:2] == ("221", "221") and config.kernels[0] == "331"
    assert config.input_shape[2] <= 8 and config.kernels[-1] == "333"


def test_a_large_ct_is_coarsened_only_as_far_as_its_thinnest_label_allows():
    def planned(thickness):
        return plan([case([512, 512, 300], [0.8, 0.8, 1.5], CT, thickness)], modality="ct")

    assert planned(1).spacing == (0.8, 0.8, 1.5)
    assert 2 < min(planned(4.5).spacing) == max(planned(4.5).spacing) <= 2.25
    assert max(planned(50).spacing) < 3.5
    config = planned(1)
    assert (config.normalization, config.ct_window) == (("ct",), (-49, 149))
    assert config.ct_statistics == pytest.approx((50, 200 / 12**0.5), rel=0.01)


def test_soft_tissue_keeps_its_contrast_beside_labelled_bone():
    values = [[*np.linspace(0, 60, 1000), *np.linspace(300, 1500, 1000)]]
    quartiles = [[[10, 20, 30]], [[25, 40, 55]], [[600, 900, 1200]]]
    config = plan(
        [case([64] * 3, [2] * 3, CT, foreground=values, quartiles=quartiles)], modality="CT"
    )
    voxels = np.array([-1000, 10, 70, 1500], np.float32).reshape(4, 1, 1, 1)
    air, gland, muscle, bone = resampling.prepare_scan(config, voxels, config.spacing).ravel()
    assert muscle - gland == pytest.approx(2 * np.arcsinh(1)) and -5 < air < -4 < 4 < bone < 5


def test_the_plan_follows_the_device_and_the_structures():
    def planned(length, gb=0, labels=1, has_tensor_cores=True, flags=""):
        row, names = [5, 1, 9, 9, 9, length, 20, 20, 0], [f"organ {n}" for n in range(labels)]
        gpu = Gpu(gb << 30, has_tensor_cores) if gb else None
        config = plan([case([400] * 3, [1] * 3, labels=[row])], names, flags=flags, gpu=gpu)
        return config, config.batch_size * np.prod(config.input_shape)

    (small, _), (large, on_cpu) = planned(10), planned(200)
    assert small.input_shape < large.input_shape and small.batch_size > large.batch_size
    (config, on_8), (_, on_32) = planned(200, 8), planned(200, 32)
    assert 3 * on_cpu < on_8 < on_32 / 3 and config.use_amp and not large.use_amp
    assert config.widths[0] > large.widths[0] and config.epochs > large.epochs
    many, voxels = planned(200, 32, labels=100)
    assert voxels < on_32 / 1.5 and many.epochs > 3 * config.epochs
    for config, voxels in (
        planned(200, 32, has_tensor_cores=False),
        planned(200, 32, flags="--amp false"),
    ):
        assert not config.use_amp and voxels < on_32 / 1.5


def test_skull_stripped_scans_are_normalised_inside_the_brain():
    assert plan([case([240, 240, 155], [1, 1, 1], filled=0.4)]).normalization == ("nonzero",)


def test_only_a_label_that_is_always_one_piece_may_lose_its_other_parts(tmp_path):
    boxes = (1, (2, 2, 2), 10), (2, (20, 2, 2), 6)
    one, two = measured(tmp_path, *boxes), measured(tmp_path, *boxes, (2, (30, 20, 9), 2))
    assert one.labels[0][:2] == pytest.approx([1, 1000 / 600])  # mL; volume over surface
    assert planning.find_single_part_labels([one] * 30) == [1, 2]
    assert planning.find_single_part_labels([one] * 28 + [two] * 2) == [1]
    assert (
        planning.find_single_part_labels([one] * 5) == [] and not plan([one] * 30).largest_component
    )


@pytest.mark.parametrize(
    ("boxes", "is_mirrored", "twins"),
    [
        ([(1, (5, 9, 5), 8), (2, (27, 10, 5), 8)], True, (1, 2)),
        ([(1, (5, 9, 5), 8), (2, (27, 10, 5), 7)], False, ()),  # too unlike to swap
        ([(1, (3, 9, 5), 8)], False, ()),  # its twin has no label
        ([(1, (16, 2, 5), 8), (2, (17, 18, 5), 8)], True, ()),
        ([(1, (10, 9, 2), 16), (2, (20, 12, 5), 4)], True, ()),
    ],
)
def test_the_masks_decide_whether_left_and_right_differ(tmp_path, boxes, is_mirrored, twins):
    config = plan([measured(tmp_path, *boxes)] * 5, ("riñón izquierdo", "riñón derecho"))
    assert (config.mirror, config.flipped_axes) == (is_mirrored, [0] * is_mirrored)
    assert config.twins == twins


def test_flags_override_a_part_and_the_rest_follows():
    measures = [case([100, 100, 100], [1, 1, 1])]
    assert plan(measures, flags="--spacing 4 4 4").input_shape == (28, 28, 28)
    assert plan(measures, flags="--input-shape 32 32 6").strides == ("221",) * 3
    assert len(plan(measures, flags="--widths 8 16").kernels) == 2
    config = plan(measures, flags="--budget 0.25")
    assert config.epochs * config.epoch_steps == pytest.approx(capacity.STEPS / 4, abs=3)
    flags = " ".join(planning.describe(config).splitlines()[1:])
    assert planning.to_json(plan([case([9] * 3, [3] * 3)], flags=flags)) == planning.to_json(config)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--recipe fast --spacing 1 1 1", "is for --recipe auto"),
        ("--recipe auto --base-width 8", "has --widths"),
        ("--recipe auto --strides 22", "as in 221"),
        ("--recipe auto --budget 2 --epochs 3", "no effect with --epochs"),
        ("--recipe auto --fold some", "a whole number or all"),
    ],
)
def test_flags_that_do_not_fit_are_refused(run, flags, cause):
    assert cause in run(f"train --data D {flags}", status=2)


def test_resampling_keeps_places_in_the_world_and_comes_back():
    config = Config(spacing=(1.0, 1.0, 1.0), normalization=("ct",), ct_window=(-1e4, 1e4))
    shape, spacing = (12, 30, 10), (2.0, 0.5, 1.0)

    def ramp(shape, spacing):
        return sum((index + 0.5) * s for index, s in zip(np.indices(shape), spacing, strict=True))

    voxels = ramp(shape, spacing).astype(np.float32)[..., None]
    prepared, inner = resampling.prepare_scan(config, voxels, spacing), np.s_[6:-6, 3:-3, :, 0]
    np.testing.assert_allclose(prepared[inner], ramp((24, 15, 10), (1, 1, 1))[inner[:3]], atol=0.05)
    parts = resampling.restore_planes(iter(prepared), 24, shape, lambda plane: plane[..., 0] > -1)
    back = np.stack([plane for _, plane in parts])
    np.testing.assert_allclose(back[3:-3, 6:-6], voxels[3:-3, 6:-6], atol=0.05)


def test_a_resampled_mask_has_no_label_between_two_others():
    mask = np.zeros((6, 4, 4), np.uint8)
    mask[1:3], mask[3:5] = 1, 3
    assert (
        resampling.prepare_mask(indexed(mask, 4), (12, 2, 4)).codes[:, 0, 0].tolist()
        == np.repeat(mask[:, 0, 0], 2).tolist()
    )


def test_thick_slices_near_the_plans_are_kept():
    config = Config(spacing=(1.0, 1.0, 10.0))
    shapes = [resampling.compute_planned_shape(config, (8, 8, 20), (2, 2, z)) for z in (7, 15, 2)]
    assert shapes == [(16, 16, 20), (16, 16, 20), (16, 16, 4)]


def test_patches_favour_a_tiny_label_and_move_with_their_masks(tmp_path):
    config = Config(
        input_shape=(12, 16, 8), spacing=(1.0, 1.0, 1.0), normalization=("ct",), epoch_steps=50
    )
    config = replace(config, augment=True, flip_axes=("x",))
    mask = np.zeros((60, 50, 40), np.uint8)
    mask[40:46, 5:12, 30:35] = 1
    prepared_cases.write_case(
        config, 10 * mask[..., None].astype(np.float32), config.spacing, indexed(mask, 2), tmp_path
    )
    train = survey.SurveyedCases(
        [None], [], 0, [tmp_path], Targets(labels_of("a"), [np.eye(2, dtype=int)])
    )
    batches = list(patches.load_training_batches(config, train, epoch=0, rank=0, world=1))
    scans, masks = (np.concatenate(part) for part in zip(*batches, strict=True))
    assert 0.55 < masks.any((1, 2, 3)).mean() < 0.85
    bright = scans[..., 0] > 5
    assert 2 * (bright & (masks == 1)).sum() / (bright.sum() + masks.sum()) > 0.92
    assert len({int(own.sum()) for own in masks}) > 20
    (second, *_) = patches.load_training_batches(config, train, epoch=0, rank=1, world=2)
    np.testing.assert_array_equal(second[0], batches[1][0])


@pytest.mark.parametrize(
    ("modality", "fit", "spacing", "intensities", "words"),
    [
        ("MRI", "resize", [1.1, 1, 2], [[0, 200, 900]], None),
        ("MRI", "resize", [1.5, 1.5, 3], MRI, "1.5 x 1.5 x 3 mm, and the network trained on 1 x"),
        ("MRI", "patch", [1.5, 1.5, 3], [[0, 0.3, 1]], None),
        ("MRI", "patch", [1, 1, 2], CT, "Check the modality"),
        ("CT", "pad", [1, 1, 2], [[-3024, -900, 1400]], None),
        ("CT", "pad", [1, 1, 2], [[0, 900, 1700]], "from 0 to 1700"),
        ("CT", "patch", [1, 1, 2], [[0, 0.3, 1]], "Check the modality"),
    ],
)
def test_a_scan_that_would_get_a_wrong_mask_is_refused(modality, fit, spacing, intensities, words):
    config = Config(fit=fit)
    trained = profiles.summarise_ranges(
        config, [Profile([1, 1, 2], CT if modality == "CT" else MRI)]
    )
    scan = (Path("a"), Profile(spacing, intensities), [modality], trained)
    with pytest.raises(UsageError, match=words) if words else nullcontext():
        assert profiles.check_fit(config, *scan) == []
    assert len(profiles.check_fit(replace(config, allow_misfits=True), *scan)) == bool(words)


def test_slices_in_another_plane_get_a_warning_and_a_wrong_unit_a_refusal():
    config = Config(fit="patch", spacing=(1.0, 1.0, 5.0))
    trained = profiles.summarise_ranges(config, [Profile([1, 1, 5], MRI)])
    (text,) = profiles.check_fit(config, Path("a"), Profile([1, 5, 1], MRI), ["MRI"], trained)
    assert "closest to coronal" in text
    with pytest.raises(UsageError, match=r"1e\+03 mm.*units"):
        resampling.check_size(config, "a.nii", (35, 50, 35), (1000, 1000, 1000))
