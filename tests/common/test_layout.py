"""The layout of docs/architecture.md: imports go down the layers, and folders stay small."""

import ast
from fnmatch import fnmatch

import pytest

from tests.contract.driver import ROOT

APPS = sorted(run.parent.name for run in ROOT.glob("*/run.sh"))
FRAMEWORKS = {"paddle", "torch", "torchvision", "tensorflow", "keras", "mindspore", "horovod"}
# From the top down. Other modules are above all of an app's layers, and below all of common's.
APP_LAYERS = ["commands", "engine", "deploy", "modeling", "dataloading", "distributed", "parallel"]
COMMON_LAYERS = ["cli", "deploy", "tuning", "run", "data", "distributed"]


def modules(package):
    inits = [
        init for depth in ("*", "[!.]*/*") for init in ROOT.glob(f"{package}/{depth}/__init__.py")
    ]
    folders = [ROOT / package, *(init.parent for init in inits)]
    return {folder: sorted(folder.glob("*.py")) for folder in folders}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            parent = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((parent + name.name).split(".") for name in node.names)


def depth(package, name):
    if package == "common":
        return COMMON_LAYERS.index(name) if name in COMMON_LAYERS else len(COMMON_LAYERS)
    if name == "config" or name.isupper():
        return len(APP_LAYERS)
    layer = "modeling" if name == "slb" else name
    return APP_LAYERS.index(layer) if layer in APP_LAYERS else -1


@pytest.mark.parametrize("package", ["common", *APPS])
def test_imports_go_down_and_never_to_another_app_or_an_old_path(package):
    foreign = set(APPS) - {package} | (FRAMEWORKS if package == "common" else set())
    wrong = []
    for file in (file for files in modules(package).values() for file in files):
        own = file.relative_to(ROOT / package).parts[0].removesuffix(".py")
        for first, second, *_ in ([*name, ""] for name in imports(file)):
            is_up = first == package and depth(package, second) < depth(package, own)
            is_ours = first in ("common", package) and second.islower() and second[0] != "_"
            is_old = is_ours and not any((ROOT / first).glob(second + ".py"))
            is_old = is_old and not (ROOT / first / second / "__init__.py").exists()
            # The reference's example scripts call its main.py.
            if first in foreign or is_old or (is_up and file.name != "scripts.py"):
                wrong.append(f"{file.relative_to(ROOT)} imports {first}.{second}")
    assert wrong == []


@pytest.mark.parametrize("package", ["common", *APPS])
def test_no_folder_has_more_than_twelve_modules_besides_its_init(package):
    assert max(len(files) - 1 for files in modules(package).values()) <= 12


@pytest.mark.parametrize("app", APPS)
def test_each_function_of_a_train_command_fits_on_a_screen(app):
    functions = ast.parse((ROOT / app / "commands/train.py").read_text()).body
    lengths = {f.name: f.end_lineno - f.lineno + 1 for f in functions if hasattr(f, "name")}
    assert "train" in lengths and max(lengths.values()) <= 40


@pytest.mark.parametrize("package", ["common", *APPS])
def test_an_image_gets_every_folder_of_source(package):
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    let_in = [line[1:] for line in lines if line.startswith("!")]
    folders = [f"{package}/{f.name}" for f in modules(package) if f.parent == ROOT / package]
    assert len(folders) > 3
    assert [f for f in folders if not any(fnmatch(f, pattern) for pattern in let_in)] == []
