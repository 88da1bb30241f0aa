"""CIFAR-10's files, the transforms, and the reference's YAML files."""

import mindspore.dataset as ds
import numpy as np
import pytest
from PIL import Image

from common.data.order import Sample
from common.errors import UsageError
from mindspore_slb import FOLDER, arguments
from mindspore_slb.config import Config
from mindspore_slb.dataloading import cifar, loader, splits, transforms
from mindspore_slb.distributed.process_group import ProcessGroup
from tests.mindspore_slb.files import USERS_FILE, write_cifar


@pytest.mark.parametrize(
    ("train", "test", "given"),
    [
        ("", "", ""),
        ("cifar-10-batches-bin", "cifar-10-batches-bin", ""),
        ("cifar-10-batches-bin", "cifar-10-verify-bin", ""),
        ("cifar-10-batches-bin", "cifar-10-verify-bin", "cifar-10-batches-bin"),
        ("Train", "Test", "Train"),
    ],
)
def test_cifar_layouts(tmp_path, group, train, test, given):
    write_cifar(tmp_path / train / "data_batch_1.bin", 7)
    write_cifar(tmp_path / train / "DATA_BATCH_3.BIN", 5)
    write_cifar(tmp_path / test / "test_batch.bin", 4)
    images = splits.load_for_training(Config(data=tmp_path / given, class_num=11), group)
    assert (len(images.train), len(images.val)) == (12, 4)
    assert images.classes[0] == "airplane" and len(images.classes) == 11


@pytest.mark.parametrize("content", [b"", bytes(3074), bytes([10]) * 3073])
def test_a_bad_cifar_file_is_named_or_skipped(tmp_path, content):
    write_cifar(tmp_path / "data_batch_1.bin", 3)
    (tmp_path / "data_batch_2.bin").write_bytes(content)
    with pytest.raises(UsageError, match=r"data_batch_2\.bin.*--skip-bad-files"):
        cifar.read_splits(tmp_path, training=True, skip_bad_files=False)
    images = cifar.read_splits(tmp_path, training=True, skip_bad_files=True)
    assert (len(images.train), images.skipped) == (3, 1)


def test_real_cifar_is_read_as_mindspore_reads_it(real_data):
    ours = cifar.read_splits(real_data / "cifar10", training=False, skip_bad_files=False).val
    theirs = ds.Cifar10Dataset(str(ours.root), "test", 50, shuffle=False, num_parallel_workers=1)
    rows = list(theirs.create_tuple_iterator(num_epochs=1, output_numpy=True))
    np.testing.assert_array_equal(ours.pixels[:50], [image for image, _ in rows])
    np.testing.assert_array_equal(ours.labels[:50], [label for _, label in rows])


def test_cifar_views_are_shifts_and_flips_and_evaluation_is_neither():
    config = Config(transforms="cifar10", image_size=32, eval_image_size=32)
    pixels = np.random.default_rng(0).integers(1, 256, (32, 32, 3), np.uint8)
    image = Image.fromarray(pixels)
    padded = np.pad(pixels, [(4, 4), (4, 4), (0, 0)])
    windows = [padded[y : y + 32, x : x + 32] for y in range(9) for x in range(9)]
    possible = {view.tobytes() for window in windows for view in (window, window[:, ::-1])}
    seen = {
        transforms.crop_image(config, image, Sample(0, (1, 0, p))).tobytes() for p in range(2000)
    }
    assert seen == possible
    batch = transforms.normalise(config, [transforms.crop_image(config, image, Sample(0))])
    expected = (pixels / 255 - [0.4914, 0.4822, 0.4465]) / [0.2023, 0.1994, 0.2010]
    np.testing.assert_allclose(batch[0].transpose(1, 2, 0), expected, atol=1e-5)


def test_ranks_see_different_images_and_together_all():
    plans = [
        loader.create_training_sampler(Config(batch_size=4), ProcessGroup(r, 2), 40, range(1))
        for r in (0, 1)
    ]
    first, second = ({sample.item for batch in plan() for sample in batch} for plan in plans)
    assert not first & second and first | second == set(range(40))


@pytest.mark.parametrize(
    "form", [str.encode, lambda t: t.replace("\n", "\r\n").encode("utf-8-sig")]
)
def test_a_users_file_loads_unchanged(tmp_path, form):
    (tmp_path / "mine.yaml").write_bytes(form(USERS_FILE))
    words = ["--config_path", str(tmp_path / "mine.yaml"), "--data_path", "x", "--run_eval", "True"]
    _, config, _ = arguments.read([*words, "--use_label_smooth", "False"], "train.py")
    assert (config.epochs, config.weight_decay, config.use_label_smooth) == (100, 1e-4, False)
    assert (config.device, config.transforms, config.checkpoint) == ("cuda", "cifar10", None)
    assert (str(config.out), config.checkpoint_path) == ("/cache/train", "checkpoint")
    assert {"enable_modelarts", "lars_epsilon", "run_eval"} <= set(config.unused)
    _, config, _ = arguments.read([*words, "--checkpoint_file_path", "/a.ckpt"], "eval.py")
    assert (str(config.checkpoint), config.out) == ("/a.ckpt", None)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["--optimizer", "Thor"], "Momentum"),
        (["--lr-decay-mode", "cosin"], "cosine"),
        (["--conv-init", "TruncatedNormal"], "--score-init"),
        (["--act-quant-delay", "5"], "without A8"),
        (["--quant-type", "float", "--t-factor", "2"], "--t-factor has no effect"),
        (["--t-start-time", "0.7"], "--t-end-time"),
        (["--checkpoint-path", "/elsewhere"], "--output-path"),
        (["--budget", "2"], "without --pretrained"),
        (["--freeze-bn"], "without trained float weights"),
        (["--search-lr", "1"], "with Momentum"),
        (["--search", "latent", "--optimizer", "Momentum"], "needs --optimizer AdamW"),
        (["--pretrained", "auto", "--boost-mode", "O1"], "--boost-mode"),
    ],
)
def test_flags_that_cannot_take_effect_are_refused(words, named):
    with pytest.raises(UsageError, match=named):
        arguments.read(["train", "--data", "x", *words])


@pytest.mark.parametrize("recipe", sorted(FOLDER.glob("recipes/*.yaml")), ids=lambda p: p.stem)
def test_recipes_keep_their_transforms_wherever_the_data_is(recipe):
    _, config, _ = arguments.read(["train", "--recipe", recipe.stem, "--data", "x"])
    assert config.transforms == {"imagenet": "imagenet", "photos": "auto", "own": "auto"}.get(
        recipe.stem.partition("-")[0], "cifar10"
    )
