"""The set-up on a machine without a suitable Python."""

import hashlib
import json
import os
import platform
import shutil
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

from common import files, machine
from tests.common.setups import UNREACHABLE, run_script, serve
from tests.contract.driver import ROOT
from tests.devices import stand_in

PROGRAMS = """awk basename bash cat chmod cut dirname env flock grep gzip mkdir mktemp mv rm sed
    sha256sum tail tr uname"""
UV_VERSION = machine.read_pins(ROOT / "requirements-dev.txt")["uv"]
WHEEL_NAME = f"uv-{UV_VERSION}-py3-none-any.whl"
PYTHON = os.path.realpath(sys.executable)
RELEASES = "https://github.com/astral-sh/python-build-standalone/releases/download"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's programs")


@pytest.fixture
def bare(tmp_path):
    """The variables of a machine that has no Python, and an empty home and cache."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "home").mkdir()
    for name in PROGRAMS.split():
        add_program(tmp_path, name)
    return {
        "PATH": tmp_path / "bin",
        "HOME": tmp_path / "home",
        "REPRISE_CACHE": tmp_path / "my cache",
    }


def add_program(tmp_path, name):
    if name == "python3 without pip":
        stand_in(tmp_path / "bin", "python3", f'exec "{PYTHON}" -S "$@"')
    elif name == "python3 with pip":
        stand_in(tmp_path / "bin", "python3", f'exec "{sys.executable}" "$@"')
    elif program := shutil.which(name):
        (tmp_path / "bin" / name).symlink_to(program)
    else:
        pytest.skip(f"needs {name}")


def add_python(folder, name, change):
    """Add this Python, as it would be after a statement that changes it."""
    program = f"import sys; {change}; sys.argv.pop(0); exec(sys.argv[0])"
    stand_in(folder, name, f'exec "{PYTHON}" -I -c "{program}" "${{@:3}}"')


@pytest.mark.parametrize(
    ("change", "is_suitable"),
    [
        ("sys.version_info = (3, 11, 0)", True),
        ("sys.version_info = (3, 12, 0)", True),
        ("import ensurepip, ssl, venv; sys.version_info = (3, 13, 0)", False),
        ("import ensurepip, ssl, venv; sys.version_info = (3, 1, 0)", False),
        ("sys.modules['ensurepip'] = None", False),
        ("sys.modules['ssl'] = None", False),
        ("sys.modules['lzma'] = None", False),
    ],
)
def test_a_python_must_have_the_version_and_the_modules(tmp_path, bare, change, is_suitable):
    add_python(tmp_path / "bin", "python3", change)
    done = run_script("reprise_find_python", **bare)
    assert done.stdout == (f"{PYTHON}\n" if is_suitable else "")


def test_an_unsuitable_python_does_not_hide_a_later_one(tmp_path, bare):
    stand_in(tmp_path / "bin", "python3", "exit 1")
    add_python(tmp_path / "later", "python3", "pass")
    bare["PATH"] = f"{bare['PATH']}:{tmp_path / 'later'}"
    assert run_script("reprise_find_python", **bare).stdout == f"{PYTHON}\n"


@pytest.mark.parametrize(
    "variables",
    [{}, {"XDG_CACHE_HOME": "/xdg"}, {"XDG_CACHE_HOME": "/xdg", "REPRISE_CACHE": "mine"}],
)
def test_the_scripts_and_the_package_mean_the_same_cache(monkeypatch, variables):
    for name, value in ({"XDG_CACHE_HOME": "", "REPRISE_CACHE": ""} | variables).items():
        monkeypatch.setenv(name, value)
    assert run_script("reprise_cache_folder").stdout == f"{files.locate_cache()}\n"


def write_uv_index(folder):
    """Write an index with a small wheel under uv's name, and return that wheel's digest."""
    wheel = folder / "packages" / WHEEL_NAME
    wheel.parent.mkdir(parents=True)
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("uv/__init__.py", "")
        archive.writestr(f"uv-{UV_VERSION}.data/scripts/uv", "#!/bin/sh\necho uv\n")
        archive.writestr(f"uv-{UV_VERSION}.data/scripts/uvx", "#!/bin/sh\necho uvx\n")
        metadata = f"Metadata-Version: 2.1\nName: uv\nVersion: {UV_VERSION}\n"
        archive.writestr(f"uv-{UV_VERSION}.dist-info/METADATA", metadata)
        archive.writestr(f"uv-{UV_VERSION}.dist-info/WHEEL", "Wheel-Version: 1.0\n")
    (folder / "simple/uv").mkdir(parents=True)
    (folder / "simple/uv/index.html").write_text(f'<a href="../../packages/{WHEEL_NAME}">uv</a>')
    return hashlib.sha256(wheel.read_bytes()).hexdigest()


def get_uv(target, digest, **variables):
    script = f"reprise_choose_uv_wheel() {{ echo any {digest}; }}; "
    script += 'reprise_filter_pip_settings none; reprise_get_uv "$1"'
    return run_script(script, target, **variables)


@pytest.mark.parametrize(
    "programs", [["curl", "unzip"], ["wget"], ["python3 without pip"], ["python3 with pip"]]
)
def test_uv_comes_from_the_mirror_in_pips_file(tmp_path, bare, programs):
    for name in programs:
        add_program(tmp_path, name)
    digest = write_uv_index(tmp_path / "index")
    settings = tmp_path / "pip.conf"
    with serve(tmp_path / "index") as address:
        settings.write_text(f"[global]\nindex-url = {address}/simple\nrequire-virtualenv = true\n")
        done = get_uv(tmp_path / "uv/uv", digest, PIP_CONFIG_FILE=settings, PIP_NO_INDEX=0, **bare)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("uv\n")
    assert os.listdir(tmp_path / "uv") == ["uv"]


def test_a_wheel_with_another_digest_is_not_run(tmp_path, bare):
    write_uv_index(tmp_path / "index")
    done = get_uv(tmp_path / "uv/uv", "0" * 64, PIP_FIND_LINKS=tmp_path / "index/packages", **bare)
    assert done.returncode != 0
    assert "not the file that PyPI published" in done.stderr
    assert done.stdout == ""
    assert os.listdir(tmp_path / "uv") == []


@pytest.mark.parametrize(
    ("link", "address"),
    [
        ("https://files.invalid/a.whl", "https://files.invalid/a.whl"),
        ("/packages/a.whl", "https://mirror.invalid/packages/a.whl"),
        ("../../packages/a.whl", "https://mirror.invalid/pypi/packages/a.whl"),
        ("a.whl", "https://mirror.invalid/pypi/simple/uv/a.whl"),
    ],
)
def test_links_are_resolved_as_a_browser_does(link, address):
    done = run_script('reprise_resolve_link "$@"', "https://mirror.invalid/pypi/simple/uv/", link)
    assert done.stdout == f"{address}\n"


def put_uv_into(cache):
    """Use the real uv that the tests' requirements install."""
    uv = pytest.importorskip("uv")
    (cache / "uv").mkdir(parents=True)
    (cache / "uv" / f"uv-{UV_VERSION}").symlink_to(uv.find_uv_bin())


def write_python_mirror(folder):
    """Write an archive whose Python starts this one, and return uv's variables for it."""
    tree = folder / "python"
    stand_in(tree / "bin", "python3.11", f'exec "{PYTHON}" "$@"')
    (tree / "bin/python3").symlink_to("python3.11")
    (tree / "lib/python3.11").mkdir(parents=True)
    build_data = "# system configuration generated and used by the sysconfig module\n"
    build_data += 'build_time_vars = {"prefix": "/install"}\n'
    data_name = f"_sysconfigdata__linux_{sysconfig.get_config_var('MULTIARCH')}.py"
    (tree / "lib/python3.11" / data_name).write_text(build_data)
    with tarfile.open(folder / "python.tar.gz", "w:gz") as archive:
        archive.add(tree, "python")
    download = {
        "name": "cpython",
        "arch": {"family": platform.machine(), "variant": None},
        "os": "linux",
        "libc": "gnu",
        "major": 3,
        "minor": 11,
        "patch": 0,
        "url": f"{RELEASES}/python.tar.gz",
        "sha256": hashlib.sha256((folder / "python.tar.gz").read_bytes()).hexdigest(),
    }
    (folder / "downloads.json").write_text(json.dumps({"cpython-3.11.0": download}))
    return {
        "UV_PYTHON_INSTALL_MIRROR": folder.as_uri(),
        "UV_PYTHON_DOWNLOADS_JSON_URL": folder / "downloads.json",
    }


def test_uv_downloads_a_python_into_the_cache_once_and_again_if_it_is_damaged(tmp_path, bare):
    cache = bare["REPRISE_CACHE"]
    put_uv_into(cache)
    mirror = write_python_mirror(tmp_path / "mirror")
    first = run_script("reprise_get_python", **bare, **mirror)
    assert first.stdout == f"{PYTHON}\n", first.stderr
    assert f"Downloading Python 3.11 with uv into {cache}/python" in first.stderr
    assert sorted(os.listdir(cache)) == ["python", "uv"]
    assert os.listdir(bare["HOME"]) == []

    offline = run_script("reprise_get_python", **bare)
    assert (offline.stdout, offline.stderr) == (first.stdout, "")

    next(cache.glob("python/cpython-3.11.0-*/bin/python3.11")).write_text("#!/bin/false\n")
    assert run_script("reprise_get_python", **bare, **mirror).stdout == first.stdout


@pytest.mark.parametrize(
    ("has_uv", "remedy"), [(False, "PIP_INDEX_URL"), (True, "UV_PYTHON_INSTALL_MIRROR")]
)
def test_offline_the_error_names_the_cause_and_the_way_on(tmp_path, bare, has_uv, remedy):
    add_program(tmp_path, "python3 without pip")
    if has_uv:
        put_uv_into(bare["REPRISE_CACHE"])
    # No installed Python has this version, and uv knows it.
    done = run_script("reprise_get_python 3.10", PIP_NO_INDEX=0, PIP_INDEX_URL=UNREACHABLE, **bare)
    assert done.returncode == 2
    for words in ("no Python 3.10", "cannot be reached", "run.sh fetch", remedy, "set PYTHON"):
        assert words in done.stderr


def test_a_cache_that_cannot_be_written_is_named(bare):
    Path(bare["REPRISE_CACHE"]).touch()
    done = run_script("reprise_get_python", **bare)
    assert done.returncode == 2
    assert "Set REPRISE_CACHE" in done.stderr
