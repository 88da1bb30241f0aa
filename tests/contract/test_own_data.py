"""Data as people have it, and little of it."""

import numpy as np
import pytest
from PIL import Image

from tests.contract.driver import summary


@pytest.mark.protocol
def test_deep_and_transparent_files_in_a_test_folder_score_as_their_twins(
    driver, unbroken, tmp_path
):
    if driver.app.kind.score != "top1":
        pytest.skip("for classifiers")
    tifffile = pytest.importorskip("tifffile")  # V-Net's environment lacks it

    (tmp_path / "data/Testing").mkdir(parents=True)
    (tmp_path / "data/val").symlink_to(driver.data / "train")
    rows = [",image,target"]
    for number, file in enumerate(driver.app.kind.files(driver.data, "val")):
        pixels, twin = np.asarray(Image.open(file)), tmp_path / f"data/Testing/p{number}"
        if number % 2:
            deep = np.rint(pixels * (4095 / 255)).astype(np.uint16)
            tifffile.imwrite(twin.with_suffix(".tif"), deep, photometric="rgb")
        else:
            Image.fromarray(pixels).convert("RGBA").save(twin.with_suffix(".png"))
        rows.append(f"{number},{twin.name},{file.parent.name}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    flags = (
        "--data",
        tmp_path / "data",
        "--val-labels",
        tmp_path / "labels.csv",
        "--split",
        "test",
    )
    flags += ("--checkpoint", unbroken, "--pixel-range", "0,4095", "--out", tmp_path / "out")
    driver.start("eval", *flags).finish()
    assert summary(tmp_path / "out")["metrics"] == pytest.approx(summary(unbroken)["metrics"], 1e-4)


@pytest.mark.slow
@pytest.mark.in_one_app
def test_after_few_steps_the_statistics_are_recomputed_and_nothing_else_changes(
    driver, unbroken, tmp_path
):
    lagging = tmp_path / "lagging"
    driver.train(lagging, "--recalibrate-bn", "false").finish()
    ours, theirs = driver.weights(unbroken), driver.weights(lagging)
    changed = {name for name in ours if not np.allclose(ours[name], theirs[name], atol=1e-6)}
    statistics = {name for name in ours if "mean" in name or "var" in name}
    assert changed and changed <= statistics
