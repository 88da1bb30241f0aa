import re
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from common import machine
from tests.contract.conftest import UNDER_TEST
from tests.contract.driver import ROOT
from tools import lock

FOLDERS = [*(run.parent for run in ROOT.glob("*/run.sh")), ROOT / "tools/peers"]
LOCKS = {k: v for folder in FOLDERS for k, v in lock.find_requirements(folder).items()}


def versions(file):
    return {canonicalize_name(name): version for name, version in machine.read_pins(file).items()}


@pytest.mark.parametrize("file", sorted(LOCKS), ids=lambda file: str(file.relative_to(ROOT)))
def test_a_lock_has_every_requirement_and_nothing_but_versions(file):
    assert all(re.fullmatch(r"[\w.-]+==[\w.]+", line) for line in file.read_text().splitlines()[1:])
    for requirements in LOCKS[file]:
        assert versions(requirements).items() <= versions(file).items(), "run: make lock"


def test_the_lock_has_what_the_installed_requirements_need_in_turn():
    app = ROOT / UNDER_TEST[0].name
    locked = versions(app / "constraints.txt")
    for name in filter(machine.find_version, versions(app / "requirements.txt")):
        needed = [Requirement(line) for line in metadata.requires(name) or ()]
        names = [r.name for r in needed if not r.marker or r.marker.evaluate({"extra": ""})]
        assert set(map(canonicalize_name, names)) <= locked.keys()
