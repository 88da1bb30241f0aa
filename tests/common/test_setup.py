import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.common.setups import SETUP, environment, run_script, set_up
from tests.contract.driver import contents
from tests.devices import stand_in


@pytest.mark.parametrize(
    ("requirements", "remedy"),
    [
        ("# size: 999999999 MB\n", "REPRISE_VENVS"),
        ("# platforms: Plan9-mips\n", "set PYTHON"),
        ("# library: libabsent.so.1 libabsent1\n", "apt install libabsent1"),
    ],
)
def test_set_up_stops_before_it_installs(tmp_path, requirements, remedy):
    result = set_up(tmp_path, requirements)
    assert result.returncode == 2 and remedy in result.stderr
    assert not (tmp_path / ".venv").exists()


def test_a_given_python_is_used_as_it_is(tmp_path):
    assert set_up(tmp_path, "absent==1\n", PYTHON=sys.executable).stdout == f"{sys.executable}\n"
    assert not (tmp_path / ".venv").exists()


@pytest.mark.slow
def test_a_failed_install_is_finished_by_the_next_call(tmp_path):
    failed = set_up(tmp_path, "# size: 1 MB\n./absent.whl\n")
    assert failed.returncode == 2 and "run the command again" in failed.stderr
    assert "about 1 MB" in set_up(tmp_path, "# size: 1 MB\npip\n").stderr
    again = set_up(tmp_path, "# size: 1 MB\npip\n")
    assert (again.stdout, again.stderr) == (f"{tmp_path}/.venv/bin/python\n", "")


@pytest.mark.parametrize("files", [["thesis.tex"], ["pyvenv.cfg", "bin/python", "lib/mine.py"]])
def test_a_folder_that_it_did_not_make_is_left_alone(tmp_path, files):
    mine = tmp_path / "venvs" / tmp_path.name
    for name in files:
        (mine / name).parent.mkdir(parents=True, exist_ok=True)
        (mine / name).write_text("mine")
    before = contents(mine)
    refused = set_up(tmp_path, "pip\n", REPRISE_VENVS=str(mine.parent))
    assert refused.returncode == 2 and "left alone" in refused.stderr
    assert contents(mine) == before


@pytest.mark.slow
def test_only_changed_requirements_rebuild_an_environment_and_other_files_stay(tmp_path):
    set_up(tmp_path, "# size: 1 MB\npip\n")
    notes, package = tmp_path / ".venv/notes.txt", tmp_path / ".venv/lib/package"
    notes.touch()
    package.touch()
    assert set_up(tmp_path, "# Why.\r\n# size: 2 MB\r\n\r\npip  # needed\r\n").stderr == ""
    assert package.exists()
    assert "Installing" in set_up(tmp_path, "pip>=1\n").stderr
    assert notes.exists() and not package.exists()


def test_an_environment_of_the_first_release_is_used_as_it_is(tmp_path):
    stand_in(tmp_path / ".venv/bin", "python", "exit 1")
    (tmp_path / ".venv/installed-requirements.txt").write_text("# size: 1 MB\nabsent==1\n")
    result = set_up(tmp_path, "# A comment.\nabsent==1\n")
    assert (result.returncode, result.stderr) == (0, "")


def test_the_lock_is_a_plain_file_open_for_writing_as_nfs_needs(tmp_path):
    check = f"[[ -f /dev/fd/$1 ]] && echo >&$1 && touch {tmp_path}/locked"
    set_up(tmp_path, "# size: 999999999 MB\n", PATH=stand_in(tmp_path / "bin", "flock", check))
    assert (tmp_path / "locked").exists()


@pytest.mark.slow
def test_two_calls_at_once_install_once(tmp_path):
    (tmp_path / "requirements.txt").write_text("pip\n")
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: set_up(tmp_path, None), range(2)))
    assert [result.returncode for result in results] == [0, 0]
    assert sum("Installing" in result.stderr for result in results) == 1


def test_an_environment_whose_python_comes_back_is_not_built_again(tmp_path):
    """As after the cache is deleted, with the downloaded Python in it."""
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/python").symlink_to(tmp_path / "downloaded")
    for name in ("requirements.txt", ".venv/installed-requirements.txt", ".venv/made-by-reprise"):
        (tmp_path / name).write_text("absent==1\n")
    script = f'reprise_get_python() {{ ln -sv "{sys.executable}" "{tmp_path}/downloaded"; }}; '
    done = run_script(script + 'reprise_setup "$1"', tmp_path)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_compiled_package_gets_its_variables(tmp_path):
    horovod = SETUP.parents[1] / "tensorflow_vnet" / "requirements-horovod.txt"
    stand_in(tmp_path / "bin", "python", 'echo "$CXXFLAGS"')
    line = 'source "$1"; reprise_compile "$2" "$3" horovod'
    command = ["bash", "-c", line, "bash", SETUP, horovod, tmp_path]
    printed = subprocess.check_output(command, text=True)
    assert printed.splitlines()[-1] == "-includestdexcept"  # GCC 13 needs it


@pytest.mark.parametrize(
    ("offered", "requirements", "packages"),
    [
        ("python3.10 python3.11-venv python3.11", "", "python3.11 python3.11-venv"),
        ("python3.11", "requirements-npu.txt", "python3.11 python3.11-venv g++ python3.11-dev"),
        ("python3.13", "", "curl"),
    ],
)
def test_an_image_gets_a_python_on_a_base_without_one(tmp_path, offered, requirements, packages):
    # The stand-in fails to install, which stops the script before it changes this machine.
    stand_in(tmp_path, "apt-get", '[[ $1 == update ]] || { echo "$@"; exit 9; }')
    stand_in(tmp_path, "apt-cache", f"printf '%s\\n' {offered}")
    for name in ("dirname", "grep", "sort", "sed"):
        (tmp_path / name).symlink_to(shutil.which(name))
    command = [shutil.which("bash"), SETUP.with_name("image.sh"), "app", requirements]
    done = subprocess.run(command, env={"PATH": tmp_path}, capture_output=True, text=True)
    assert done.returncode == 9
    assert set(packages.split()) <= set(done.stdout.split())


@pytest.mark.parametrize("index", ["", "--extra-index-url file:///vendor\n"])
def test_the_lock_reaches_pip_and_leaves_cuda_to_a_vendors_build(tmp_path, index):
    (tmp_path / "requirements.txt").write_text("base\n")
    (tmp_path / "more.txt").write_text(f"{index}more\n")
    (tmp_path / "constraints.txt").write_text("# A lock.\nnvidia-cublas==13\nsix==1.17.0\n")
    pip = 'while (($#)); do [[ $1 != -c ]] || cat "$2"; shift; done'
    stand_in(tmp_path / ".venv/bin", "python", pip)
    (tmp_path / ".venv/installed-requirements.txt").write_text("base\n")
    (tmp_path / ".venv/made-by-reprise").touch()
    env = environment()
    subprocess.run(["bash", SETUP, tmp_path, "more.txt"], env=env, check=True, capture_output=True)
    given = (tmp_path / ".venv/install.log").read_text()
    assert "six==1.17.0" in given and ("nvidia-cublas" in given) == (not index)
