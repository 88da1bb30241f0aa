"""Programs that were written against a release keep working. The lists here never change."""

import ast
import importlib
import inspect
import subprocess
import sys
import textwrap
from dataclasses import fields, is_dataclass
from pathlib import Path

import pytest

from tests.contract.conftest import UNDER_TEST
from tests.contract.driver import ROOT
from tests.released import interface

RELEASES = sorted(Path(__file__).parent.glob("*.txt"))
LINES = [line.split() for file in RELEASES for line in file.read_text().splitlines()]
APPS = [app.name for app in UNDER_TEST]


def check(module, name, parameters):
    *owners, last = name.split(".")
    owner = importlib.import_module(module)
    owner = getattr(owner, owners[0]) if owners else owner
    if owners and not hasattr(owner, last):
        tree = ast.parse(textwrap.dedent(inspect.getsource(owner)))
        typed = {field for base in owner.__mro__ for field in inspect.get_annotations(base)}
        assert last in typed | interface.instance_attributes(tree)
        return
    found = getattr(owner, last)
    if not parameters or not callable(found):
        return
    if is_dataclass(found) and is_dataclass(base := found.__base__):  # only its own are listed
        parameters = [field.name for field in fields(base) if not field.kw_only] + parameters
    signature, names = inspect.signature(found), [p.rstrip("=") for p in parameters]
    if inspect.ismethod(found):  # a class method, which has its first argument already
        parameters, names = parameters[1:], names[1:]
    by_place = names[: names.index("*")] if "*" in names else names
    assert list(signature.parameters)[: len(by_place)] == by_place
    signature.bind(**{name: None for name in names if name != "*"})
    signature.bind(**{name: None for name in parameters if name[-1] not in "*="})


@pytest.mark.parametrize("package", ["common", *APPS])
def test_every_released_name_imports_and_takes_its_old_arguments(package):
    own = [line for line in LINES if line[0].partition(".")[0] == package]
    assert len(own) > 100
    broken = []
    for module, name, *parameters in own:
        try:
            check(module, name, parameters)
        except (AssertionError, AttributeError, ImportError, TypeError) as error:
            broken.append(f"{module} {name}: {error}")
    assert broken == []


@pytest.mark.parametrize("app", APPS)
def test_every_released_flag_keeps_its_commands_and_its_default(app):
    released = {" ".join(line[2:]) for line in LINES if line[:2] == ["flag", app]}
    assert released and released - set(interface.flags(app)) == set()


@pytest.mark.parametrize("app", APPS)
def test_an_old_path_is_the_same_module_and_loads_no_framework(app):
    program = f"""
import sys, {app}.cli, {app}.launch, {app}.distributed.launch
from common import runs
from common.run import run_folder
assert {app}.launch is {app}.distributed.launch and runs is run_folder
assert runs.__spec__.name == "common.run.run_folder"
assert not {{"paddle", "torch", "tensorflow", "mindspore"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def test_a_programs_own_group_with_the_released_methods_still_works(sample):
    from types import SimpleNamespace

    from common import classification

    said = []
    ranks = SimpleNamespace(rank=0, size=1, sum=lambda values: values, say=said.append)
    config = SimpleNamespace(data=sample / "train", skip_bad_files=True, seed=0)
    vars(config).update(dict.fromkeys(("classes", "val_labels", "val_fraction", "num_of_class")))
    data = classification.load(config, ranks=ranks)
    assert (len(data.train), len(data.val)) == (16, 4)
    assert said == data.notes != []
