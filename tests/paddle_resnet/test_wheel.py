"""The wheel, installed away from the checkout. It borrows this environment's dependencies."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from PIL import Image

from common.images.generated import write_sample
from tests.contract.driver import ROOT, summary


@pytest.mark.slow
def test_the_wheel_has_every_app_and_its_command_runs_the_demo(tmp_path):
    apps = [run.parent.name for run in ROOT.glob("*/run.sh")]
    source, site = tmp_path / "source", tmp_path / "site"
    patterns = ["*.py", "recipes/*.yaml", "requirements*.txt", "constraints*.txt", "py.typed"]
    inits = [*ROOT.glob("*/*/__init__.py"), *ROOT.glob("*/[!.]*/*/__init__.py")]
    patterns += {"/".join([*file.relative_to(ROOT).parts[1:-1], "*.py"]) for file in inits}
    files = [
        f
        for p in ("common", "prepare_images", *apps)
        for glob in patterns
        for f in (ROOT / p).glob(glob)
    ]
    names = [str(file.relative_to(ROOT)) for file in files]
    for name in (*names, "pyproject.toml", "README.md"):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, source], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert set(names) <= set(archive.namelist())
        metadata = archive.read(next(n for n in archive.namelist() if n.endswith("/METADATA")))
    assert b'mindspore==2.10.0; extra == "slb"' in metadata
    assert metadata.count(b"Provides-Extra:") == len(apps) + 2

    subprocess.run([*pip, "install", "--no-deps", "--target", site, wheel], check=True)
    shutil.rmtree(source)
    assert len(list(site.glob("bin/reprise-*"))) == len(apps) + 2
    demo = [site / "bin/reprise-paddle", "--epochs", "1", "--device", "cpu", "--nproc", "2"]
    env = os.environ | {"PYTHONPATH": str(site)}
    printed = subprocess.check_output(demo, cwd=tmp_path, env=env, text=True)
    assert "reprise-paddle predict" in printed and "run.sh" not in printed
    assert summary(tmp_path / "runs/demo")["status"] == "complete"

    write_sample(tmp_path / "photos", train=3, val=1)
    prepare = [site / "bin/reprise-prepare", "--data", "photos", "--out", "prepared"]
    assert "12 train, 4 val" in subprocess.check_output(prepare, cwd=tmp_path, env=env, text=True)

    Image.new("RGB", (40, 30)).save(tmp_path / "one.png")
    predict = [site / "bin/reprise-predict", "one.png", "--checkpoint", "runs/demo/export"]
    assert "one.png: " in subprocess.check_output(predict, cwd=tmp_path, env=env, text=True)
