"""A container image gets all the source, and common/ names no app."""

from fnmatch import fnmatch

import pytest

from tests.contract.driver import ROOT

APPS = sorted(run.parent.name for run in ROOT.glob("*/run.sh"))


def modules(package):
    inits = [
        init for depth in ("*", "[!.]*/*") for init in ROOT.glob(f"{package}/{depth}/__init__.py")
    ]
    folders = [ROOT / package, *(init.parent for init in inits)]
    return {folder: sorted(folder.glob("*.py")) for folder in folders}


@pytest.mark.parametrize("package", ["common", "prepare_images", *APPS])
def test_an_image_gets_every_folder_of_source(package):
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    let_in = [line[1:] for line in lines if line.startswith("!")]
    folders = [f"{package}/{f.name}" for f in modules(package) if f.parent == ROOT / package]
    assert len(folders) > 3
    assert [f for f in folders if not any(fnmatch(f, pattern) for pattern in let_in)] == []


@pytest.mark.parametrize("app", ["paddle_resnet", "pytorch_fixres_npu"])
def test_an_image_that_decodes_on_the_gpu_asks_for_the_drivers_decoder(app):
    lines = (ROOT / app / "Dockerfile").read_text().splitlines()
    assert "ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video" in lines


def test_common_names_no_app():
    files = ROOT.glob("common/**/*.py")
    assert [(f.name, app) for f in files for app in APPS if app in f.read_text()] == []
