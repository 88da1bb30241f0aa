"""Images and TIFF stacks as scans, and their masks in every form."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFilter, ImageOps
from scipy import ndimage

from common.data.seen import Seen
from common.errors import UsageError
from tensorflow_vnet import arguments
from tensorflow_vnet.dataloading import (
    cases,
    discovery,
    groups,
    hold_out,
    image_tasks,
    layouts,
    mask_conventions,
    uncorrected,
)
from tensorflow_vnet.dataloading.auto import planning, survey
from tensorflow_vnet.imaging.files import reading, search, volumes
from tensorflow_vnet.imaging.files.reading import Source
from tensorflow_vnet.imaging.label_map import UNKNOWN
from tensorflow_vnet.imaging.sequences import Channel
from tensorflow_vnet.modeling.known_outputs import match_labels

RED = (200, 0, 0)
BLUE = (0, 0, 200)
COLOURS = np.array([(0, 0, 0), RED, BLUE], np.uint8)


def draw_labels(seed=0, shape=(40, 56)):
    labels = np.zeros(shape, np.uint8)
    labels[4 + seed : 18 + seed, 6:22] = 1
    labels[24:36, 30 + seed : 46 + seed] = 2
    return labels


def draw_photo(seed=0, shape=(40, 56)):
    return np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def with_palette(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(np.array(colours, np.uint8).tobytes())
    return image


def write_pairs(folder, draw_mask, suffix=".png", count=3, **options):
    for seed in range(count):
        save(folder / "images" / f"photo{seed}.png", draw_photo(seed))
        save(folder / "masks" / f"photo{seed}{suffix}", draw_mask(draw_labels(seed)), **options)


def configure(folder, *flags):
    data = ["--images", str(folder / "images"), "--masks", str(folder / "masks")]
    return arguments.read(["doctor", "--recipe", "auto", *data, *flags]).config


def open_task(folder, *flags):
    return discovery.complete_task(layouts.read(configure(folder, *flags)))


def read_indices(task, item=0):
    """Return a case's label indices as (row, column)."""
    scan, mask = cases.read_case(task, task.cases[item])
    return scan.as_stored(mask.codes)[..., 0].T


def to_white(labels):
    return np.where(labels > 0, 255, 0).astype(np.uint8)


def blur(labels):
    return Image.fromarray(to_white(labels)).filter(ImageFilter.GaussianBlur(1))


BINARY_FORMS = {
    "0 and 255": (to_white, ".png"),
    "0 and 1": (lambda labels: np.minimum(labels, 1), ".png"),
    "one bit": (lambda labels: labels > 0, ".png"),
    "16 bits": (lambda labels: to_white(labels).astype(np.uint16) * 257, ".tif"),
    "RGB": (lambda labels: np.dstack([to_white(labels)] * 3), ".bmp"),
    "GIF": (to_white, ".gif"),
    "JPEG": (to_white, ".jpg"),
    "resized": (blur, ".png"),
    "white first": (lambda x: with_palette(np.uint8(x == 0), [[255] * 3, [0] * 3]), ".png"),
    "opacity": (lambda labels: np.dstack([0 * labels] * 3 + [to_white(labels)]), ".png"),
}


@pytest.mark.parametrize("flags", [(), ("--labels", "crack")])
@pytest.mark.parametrize("form", BINARY_FORMS)
def test_a_mask_of_one_structure_is_read_in_any_form(tmp_path, form, flags):
    write_pairs(tmp_path, *BINARY_FORMS[form])
    task = open_task(tmp_path, *flags)
    assert len(task.labels) == 2
    assert task.modalities == ["red", "green", "blue"]
    rounded_corners = 8 if form == "resized" else 0
    assert np.count_nonzero(read_indices(task, 1) != (draw_labels(1) > 0)) <= rounded_corners


LABEL_FORMS = {
    "values": lambda labels: labels,
    "greys": lambda labels: np.array([0, 128, 255], np.uint8)[labels],
    "palette": lambda labels: with_palette(labels, COLOURS),
    "black palette": lambda labels: with_palette(labels, 0 * COLOURS),
    "palette in another order": lambda labels: with_palette(2 - labels, COLOURS[::-1]),
    "colours": lambda labels: COLOURS[labels],
    "colours on white": lambda labels: np.array([[255] * 3, RED, BLUE], np.uint8)[labels],
}


@pytest.mark.parametrize("form", LABEL_FORMS)
def test_several_labels_are_read_in_any_form(tmp_path, form):
    write_pairs(tmp_path, LABEL_FORMS[form])
    assert np.array_equal(read_indices(open_task(tmp_path)), draw_labels())


def test_a_colour_means_one_label_in_masks_with_palettes_of_their_own(tmp_path):
    write_pairs(tmp_path, LABEL_FORMS["palette"])
    save(tmp_path / "masks/photo1.png", with_palette(draw_labels(1) // 2, [(0, 0, 0), BLUE]))
    assert np.array_equal(read_indices(open_task(tmp_path), 1), draw_labels(1) // 2 * 2)


def test_colours_are_named_by_the_flag(tmp_path):
    write_pairs(tmp_path, LABEL_FORMS["colours"])
    task = open_task(tmp_path, "--labels", "#0000C8=water,#c80000=roof")
    assert task.labels.names == ("background", "water", "roof")
    assert np.array_equal(read_indices(task), np.array([0, 2, 1])[draw_labels()])
    with pytest.raises(UsageError, match="2 colours beside the background"):
        open_task(tmp_path, "--labels", "roof")


def test_many_small_values_beside_255_are_no_blur(tmp_path):
    stripes = np.repeat([*range(20), 255], 3)[:56].astype(np.uint8)
    stripes[-2:] = 255
    write_pairs(tmp_path, lambda labels: np.broadcast_to(stripes, labels.shape).copy())
    labels = open_task(tmp_path).labels
    assert (*labels.values, labels.ignore) == tuple(np.unique(stripes))


@pytest.mark.parametrize("form", ["values", "greys", "colours"])
def test_a_jpeg_of_several_labels_is_refused(tmp_path, form):
    write_pairs(tmp_path, LABEL_FORMS[form], ".jpg")
    with pytest.raises(UsageError, match="Save it as a PNG"):
        open_task(tmp_path)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_turned_upright_and_so_is_its_predicted_mask(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save(tmp_path / "photo.png", draw_photo(), exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(path)))
    scan = volumes.read(path)
    assert np.array_equal(scan.as_stored(scan.voxels)[:, :, 0].swapaxes(0, 1), upright)

    mask = (scan.voxels[..., 0] > 127).astype(np.uint8)
    written = tmp_path / "mask.png"
    written.write_bytes(volumes.encode_mask_as_image(written.name, mask, scan, {1: "#ff0000"}))
    assert np.array_equal(ImageOps.exif_transpose(Image.open(written)), upright[..., 0] > 127)
    assert uncorrected.is_uncorrected(written)
    assert list(search.find_scans([tmp_path], [Channel("grey")])[0]) == [path]


def test_a_mask_that_fits_only_the_stored_image_is_turned_with_it(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    save(tmp_path / "images/photo.jpg", draw_photo(), exif=exif)
    save(tmp_path / "masks/photo.png", draw_labels())
    assert np.array_equal(read_indices(open_task(tmp_path)), np.rot90(draw_labels(), -1))


def test_grey_and_colour_images_stand_in_for_each_other(tmp_path):
    photo = draw_photo()
    grey = np.asarray(Image.fromarray(photo).convert("L"))
    as_grey = reading.read_scan(Source(save(tmp_path / "colour.png", photo)), ["grey"])
    as_colour = reading.read_scan(Source(save(tmp_path / "grey.png", grey)), ["R", "G", "B"])
    assert as_colour.voxels.shape == (56, 40, 1, 3)
    assert np.abs(as_grey.voxels - as_colour.voxels).max() <= 0.51


def test_16_bits_are_kept(tmp_path):
    values = np.arange(40 * 56, dtype=np.uint16).reshape(40, 56)
    scan = volumes.read(save(tmp_path / "deep.png", values))
    assert np.array_equal(scan.as_stored(scan.voxels)[..., 0, 0].T, values)


def test_images_without_masks_are_listed_or_are_background(tmp_path):
    write_pairs(tmp_path, to_white)
    for name in ("spare.png", "free/a.png", "free/b.png"):
        save(tmp_path / "images" / name, draw_photo(9))
    task = open_task(tmp_path)
    assert len(task.cases) == 3
    assert "Scans with no mask, left out (3): all of free/, spare.png" in task.notes

    task = cases.add_digests(open_task(tmp_path, "--missing-masks", "background"))
    has_label = [read_indices(task, item).any() for item in range(len(task.cases))]
    assert has_label == [False, False, True, True, True, False]


def test_masks_of_other_names_pair_by_their_numbers(tmp_path):
    for number in (1, 2, 11):
        save(tmp_path / f"images/{number}_training.tif", draw_photo(number))
        save(tmp_path / f"masks/{number}_manual1.gif", to_white(draw_labels()))
    pairs = {case.image.stem: case.mask.stem for case in open_task(tmp_path).cases}
    assert pairs == {f"{number}_training": f"{number}_manual1" for number in (1, 2, 11)}
    save(tmp_path / "masks/7_manual1.gif", to_white(draw_labels()))
    with pytest.raises(UsageError, match="has a mask of its name"):
        open_task(tmp_path)


def test_nnunets_layout_has_three_channels_in_one_file(tmp_path):
    save(tmp_path / "imagesTr/road_0000.png", draw_photo())
    save(tmp_path / "labelsTr/road.png", draw_labels())
    index = {
        "channel_names": {"0": "R", "1": "G", "2": "B"},
        "labels": {"background": 0, "road": 1, "car": 2},
        "file_ending": ".png",
    }
    (tmp_path / "dataset.json").write_text(json.dumps(index))
    config = arguments.read(["doctor", "--data", str(tmp_path)]).config
    task = discovery.complete_task(layouts.read(config))
    assert [case.name for case in task.cases] == ["road"]
    assert np.array_equal(read_indices(task), draw_labels())


def write_appended(path, stack):
    for page in stack:
        tifffile.imwrite(path, page, append=True)


def write_with_json(path, stack):
    tifffile.imwrite(path, stack)
    path.with_name("cells.json").write_text('{"spacing": [2, 0.5, 0.25]}')


def write_for_imagej(path, stack):
    metadata = {"axes": "ZYX", "spacing": 2, "unit": "micron"}
    tifffile.imwrite(path, stack, imagej=True, resolution=(4, 2), metadata=metadata)


def write_ome(path, stack):
    sides = {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 2}
    tifffile.imwrite(path, stack, ome=True, metadata={"axes": "ZYX", **sides})


@pytest.mark.parametrize(
    ("write", "unit_mm"),
    [(write_appended, None), (write_with_json, 1), (write_for_imagej, 1e-3), (write_ome, 1e-3)],
)
def test_a_tiff_stack_is_a_volume_with_the_spacing_that_it_states(tmp_path, write, unit_mm):
    stack = np.random.default_rng(0).integers(0, 4000, (5, 8, 12), np.uint16)
    write(tmp_path / "cells_0000.tif", stack)
    scan = volumes.read(tmp_path / "cells_0000.tif")
    assert np.array_equal(scan.as_stored(scan.voxels)[..., 0].T, stack)
    assert scan.has_spacing == bool(unit_mm)
    assert np.allclose(scan.spacing, np.multiply([0.25, 0.5, 2], unit_mm) if unit_mm else 1)

    written = tmp_path / "mask.tif"
    mask = (scan.voxels[..., 0] > 2000).astype(np.uint8)
    written.write_bytes(volumes.encode_mask_as_image(written.name, mask, scan, {}))
    assert np.array_equal(tifffile.imread(written), stack > 2000)
    assert np.allclose(volumes.read(written).spacing, scan.spacing)
    assert uncorrected.is_uncorrected(written)


def divide(folder, *flags):
    task = cases.add_digests(open_task(folder, *flags))
    return hold_out.divide_for_training(configure(folder, *flags), task, Seen())


def draw_scene(seed):
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.uniform(40, 200, (6, 6)).astype(np.float32))
    scene = np.asarray(coarse.resize((96, 96), Image.Resampling.BICUBIC))
    return (scene + random.normal(0, 8, scene.shape)).clip(0, 255).astype(np.uint8)


def test_a_copy_in_another_format_and_size_stays_with_its_original(tmp_path):
    for seed, letter in enumerate("abcde"):
        scene = Image.fromarray(draw_scene(seed))
        for name, image in ((f"{letter}.png", scene), (f"z{letter}.jpg", scene.resize((120, 120)))):
            save(tmp_path / "images" / name, image, quality=85)
            mask = draw_labels(shape=image.size)
            save((tmp_path / "masks" / name).with_suffix(".png"), mask)
    for fold in "01":
        original, copy = (case.name for case in divide(tmp_path, "--fold", fold).val)
        assert copy == f"z{original}"


def test_folders_of_classes_are_no_patients_and_train_and_val_are_a_split(tmp_path):
    kinds = ("blowhole", "break", "crack", "fray", "uneven")
    names = [f"{kind}/{kind}{letter}" for kind in kinds for letter in "ab"]
    for seed, name in enumerate([*(f"train/{name}" for name in names), "val/crack/a"]):
        save(tmp_path / f"images/{name}.png", draw_photo(seed))
        save(tmp_path / f"masks/{name}.png", draw_labels())
    split = divide(tmp_path)
    assert [case.name for case in split.val] == ["val/crack/a"]
    assert "Groups: none" in " ".join(divide(tmp_path, "--fold", "1").notes)


def test_a_test_folder_beside_train_and_val_neither_trains_nor_scores(tmp_path):
    for seed, name in enumerate(["train/a", "train/b", "valid/c", "test/d"]):
        save(tmp_path / f"images/{name}.png", draw_photo(seed))
        save(tmp_path / f"masks/{name}.png", draw_labels())
    split = divide(tmp_path)
    assert [case.name for case in split.train] == ["train/a", "train/b"]
    assert [case.name for case in split.val] == ["valid/c"]


def add_void(labels):
    with_void = labels.copy()
    with_void[0] = 255
    return with_void


VOID_FORMS = {
    "values": add_void,
    "palette": lambda x: with_palette(add_void(x), [*COLOURS, *[(224, 224, 192)] * 253]),
}


@pytest.mark.parametrize("flags", [(), ("--labels", "cat,dog")])
@pytest.mark.parametrize("form", VOID_FORMS)
def test_255_beside_class_numbers_is_void(tmp_path, form, flags):
    write_pairs(tmp_path, VOID_FORMS[form])
    task = open_task(tmp_path, *flags)
    assert task.labels.values == (0, 1, 2)
    as_stored_with_weights = replace(task, labels=replace(task.labels, ignore=None))
    for each in (task, image_tasks.mark_void(as_stored_with_weights)):
        _, mask = cases.read_case(each, each.cases[0])
        assert np.count_nonzero(mask.table[mask.codes, 1] == UNKNOWN) == 56
    assert open_task(tmp_path, "--labels", "cat,dog,255=rim").labels.ignore is None


def test_masks_of_1_beside_masks_of_255_have_no_void(tmp_path):
    write_pairs(tmp_path, to_white)
    save(tmp_path / "masks/photo0.png", np.minimum(draw_labels(), 1))
    save(tmp_path / "masks/photo2.png", np.full((40, 56), 255, np.uint8))
    task = open_task(tmp_path)
    assert np.array_equal(read_indices(task), draw_labels() > 0)
    assert read_indices(task, 2).all()


def test_numbered_objects_are_refused_until_they_are_given_one_label(tmp_path):
    write_pairs(tmp_path, to_white)
    for seed in range(3):
        objects = np.zeros((40, 56), np.uint16)
        objects[10:20, : 4 * (7 + seed)] = np.arange(1, 8 + seed).repeat(4)
        save(tmp_path / f"masks/photo{seed}.png", objects)
    for flags in ((), ("--labels", "nucleus")):
        with pytest.raises(UsageError, match="give each object a number"):
            open_task(tmp_path, *flags)
    (tmp_path / "names.yaml").write_text('object: ["*"]')
    task = open_task(tmp_path, "--names-file", str(tmp_path / "names.yaml"))
    assert np.array_equal(read_indices(task, 2), objects > 0)


def test_classes_that_some_masks_lack_are_no_numbered_objects():
    values_by_mask = [{*range(1, 8)}, {1, 2}, {1}, {2, 5}, {1, 7}]
    assert not mask_conventions.are_objects_numbered(values_by_mask)


def test_a_value_that_a_file_of_names_leaves_out_is_not_the_only_label(tmp_path):
    write_pairs(tmp_path, LABEL_FORMS["values"])
    save(tmp_path / "masks/photo0.png", draw_labels() % 2)
    (tmp_path / "names.yaml").write_text('tumour: [2]\nbackground: ["*"]')
    task = open_task(tmp_path, "--names-file", str(tmp_path / "names.yaml"))
    assert not read_indices(task).any()
    assert np.array_equal(read_indices(task, 1), draw_labels(1) == 2)


def test_an_index_of_an_unnamed_colour_is_no_label(tmp_path):
    write_pairs(tmp_path, lambda labels: with_palette(labels % 2, [(0, 0, 0), BLUE]))
    with pytest.raises(UsageError, match="#0000c8, which stand for no label"):
        read_indices(open_task(tmp_path, "--labels", "#c80000=roof"))


def test_a_grey_means_one_label_in_masks_with_palettes_of_their_own(tmp_path):
    write_pairs(tmp_path, lambda labels: with_palette(labels, [[0] * 3, [128] * 3, [255] * 3]))
    save(tmp_path / "masks/photo1.png", with_palette(draw_labels(1) // 2, [[0] * 3, [255] * 3]))
    task = open_task(tmp_path, "--labels", "disc,cup")
    assert np.array_equal(read_indices(task, 1), draw_labels(1) // 2 * 2)


@pytest.mark.parametrize("colour", [(255, 255, 255), RED])
def test_a_soft_brush_on_a_transparent_page_does_not_widen_a_mask(tmp_path, colour):
    page = np.broadcast_to(np.array(colour, np.uint8), (40, 56, 3))
    write_pairs(tmp_path, lambda labels: np.dstack([page, blur(labels)]))
    save(tmp_path / "masks/photo1.png", np.dstack([page, 0 * draw_labels()]))
    task = open_task(tmp_path)
    assert np.count_nonzero(read_indices(task) != (draw_labels() > 0)) <= 8
    assert not read_indices(task, 1).any()


def test_a_few_shades_at_a_colours_border_are_no_labels(tmp_path):
    red = np.zeros((40, 56, 3), np.uint8)
    red[:, 10:, 0] = [64, 128, 191, *[255] * 43]
    write_pairs(tmp_path, lambda labels: red)
    with pytest.raises(UsageError, match="blurred at their borders"):
        open_task(tmp_path)


def test_black_on_white_is_named_by_its_colours(tmp_path):
    write_pairs(tmp_path, lambda labels: 255 - to_white(labels))
    task = open_task(tmp_path, "--labels", "#ffffff=background,#000000=crack")
    assert np.array_equal(read_indices(task), draw_labels() > 0)


def test_one_folder_holds_jpeg_photos_with_png_masks(tmp_path):
    one_folder = ("--masks", str(tmp_path / "images"))
    for name in "ab":
        save(tmp_path / f"images/{name}.JPG", draw_photo())
    with pytest.raises(UsageError, match="nothing tells the masks"):
        open_task(tmp_path, *one_folder)
    save(tmp_path / "images/a.png", draw_labels())
    (case,) = open_task(tmp_path, *one_folder).cases
    assert (case.image.name, case.mask.name) == ("a.JPG", "a.png")


def test_a_warm_start_reads_images_as_its_parent_does(tmp_path):
    write_pairs(tmp_path, to_white)
    for flags, expected in (((), ["grey"]), (("--modality", "RGB"), ["red", "green", "blue"])):
        task = layouts.read(configure(tmp_path, *flags), network_channels=[Channel("grey")])
        assert discovery.complete_task(task).modalities == expected


def test_unnamed_labels_keep_their_outputs_by_colour(tmp_path):
    write_pairs(tmp_path / "both", LABEL_FORMS["colours"])
    write_pairs(tmp_path / "blue", lambda labels: COLOURS[labels // 2 * 2])
    parent, child = (open_task(tmp_path / name).labels for name in ("both", "blue"))
    assert match_labels(parent, child) == {1: 2}


def test_masks_with_a_void_rim_are_no_scribbles(tmp_path):
    def add_rim(labels):
        return np.where(ndimage.binary_dilation(labels) & (labels == 0), np.uint8(255), labels)

    write_pairs(tmp_path, add_rim)
    task = open_task(tmp_path)
    assert task.labels.ignore == 255
    assert not planning.are_scribbles([survey.measure(task, task.cases[0])])


@pytest.mark.parametrize(("title", "rule"), [("tile", ":tile"), ("patient", "")])
def test_a_table_of_groups_may_begin_with_images_that_are_left_out(tmp_path, title, rule):
    rows = [
        f"file,label,{title}",
        "free/x.jpg,free,7",
        "crack/a.jpg,crack,8",
        "crack/b.jpg,crack,9",
    ]
    (tmp_path / "groups.csv").write_text("\n".join(rows))
    by_table = groups.find_groups(["crack/a", "crack/b"], ["", ""], f"{tmp_path}/groups.csv{rule}")
    assert by_table.keys == ["8", "9"]


@pytest.mark.parametrize("quality", [95, 100])
def test_the_specks_of_a_jpeg_that_was_saved_as_png_are_no_labels(tmp_path, quality):
    def compress(labels):
        return Image.open(save(tmp_path / "mask.jpg", to_white(labels), quality=quality))

    write_pairs(tmp_path, compress)
    assert np.array_equal(read_indices(open_task(tmp_path)), draw_labels() > 0)


@pytest.mark.parametrize(
    ("draw_mask", "suffix", "options"),
    [
        (LABEL_FORMS["values"], ".webp", {}),
        (LABEL_FORMS["values"], ".tif", {"compression": "jpeg"}),
        (lambda labels: np.asarray(blur(labels)) // 2, ".png", {}),
    ],
)
def test_values_that_were_mixed_up_are_refused(tmp_path, draw_mask, suffix, options):
    write_pairs(tmp_path, draw_mask, suffix, **options)
    with pytest.raises(UsageError, match="mixed up its values"):
        open_task(tmp_path)


def test_a_lossless_webp_holds_values(tmp_path):
    write_pairs(tmp_path, LABEL_FORMS["values"], ".webp", lossless=True)
    assert np.array_equal(read_indices(open_task(tmp_path)), draw_labels())


@pytest.mark.parametrize("folder", ["images", "masks"])
def test_a_second_object_in_a_file_of_its_own_is_joined(tmp_path, folder):
    save(tmp_path / "images/a.png", draw_photo())
    save(tmp_path / folder / "a_mask.png", draw_labels() == 1)
    save(tmp_path / folder / "a_mask_1.png", draw_labels() == 2)
    task = open_task(tmp_path, "--masks", str(tmp_path / folder), "--missing-masks", "background")
    assert len(task.cases) == 1
    assert np.array_equal(read_indices(task), draw_labels() > 0)


def test_a_thin_line_beside_void_is_no_speck(tmp_path):
    write_pairs(tmp_path, lambda labels: add_void(np.eye(40, 56, dtype=np.uint8)))
    assert open_task(tmp_path).labels.ignore == 255
