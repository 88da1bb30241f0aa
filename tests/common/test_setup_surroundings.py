"""The user's variables, pip's settings and git's do not break an app's own environment."""

import ast
import shutil
import subprocess
import sys

import pytest

from tests.common.setups import UNREACHABLE, environment, run_script, serve, write_wheel
from tests.contract.driver import ROOT
from tests.devices import stand_in

FOREIGN_VARIABLES = {
    "PYTHONHOME": "/another/python",
    "PYTHONPLATLIBDIR": "lib128",
    "PYTHONOPTIMIZE": "2",
    "PYTHONWARNINGS": "error",
    "MPLBACKEND": "module://matplotlib_inline.backend_inline",
    "TF_USE_LEGACY_KERAS": "1",
}


def copy_scripts(root, app):
    """Copy an app's run.sh with what it sources, and return the app's new folder."""
    for script in [ROOT / app / "run.sh", *ROOT.glob("common/*.sh")]:
        (root / script.parent.name).mkdir(exist_ok=True)
        shutil.copy(script, root / script.parent.name)
    return root / app


def test_an_app_installs_and_runs_amid_another_environments_settings(tmp_path):
    app = copy_scripts(tmp_path, "tensorflow_epl_resnet")
    (app / "requirements.txt").write_text("# size: 1 MB\nfirst\n")
    (app / "__main__.py").write_text("import first, second; print(second.__file__)")
    write_wheel(tmp_path / "wheels", "first", requires=["second"])
    write_wheel(tmp_path / "wheels", "second")
    (tmp_path / "foreign/second-1.dist-info").mkdir(parents=True)
    (tmp_path / "foreign/second-1.dist-info/METADATA").write_text("Name: second\nVersion: 1\n")
    for module in ("foreign/second.py", "pip.py", "venv.py"):
        (tmp_path / module).write_text("raise SystemExit('a foreign module')")
    (tmp_path / "constraints.txt").write_text("second==2\n")
    (tmp_path / "pip.conf").write_text(
        f"[global]\nfind-links = {tmp_path}/wheels\ntarget = {tmp_path}/elsewhere\n"
        f"constraint = {tmp_path}/constraints.txt\n[install]\nno-deps = true\ndry-run = true\n"
    )
    env = environment(
        PYTHONPATH=tmp_path / "foreign",
        PIP_CONFIG_FILE=tmp_path / "pip.conf",
        PIP_USER=1,
        PIP_PREFIX=tmp_path / "elsewhere",
        PIP_REQUIRE_HASHES=1,
        CDPATH=tmp_path,
        REPRISE_CUDA="none",
        **FOREIGN_VARIABLES,
    )
    command = ["bash", f"{app.name}/run.sh"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.stdout.startswith(f"{app}/.venv/lib/"), done.stderr
    assert not (tmp_path / "elsewhere").exists()


def variables_of_the_app(tmp_path, **variables):
    """Return the variables with which an app that is already installed would run."""
    stand_in(tmp_path / ".venv/bin", "python", "env")
    for name in ("requirements.txt", ".venv/installed-requirements.txt"):
        (tmp_path / name).write_text("absent==1\n")
    printed = run_script('reprise_setup "$1"; "$PYTHON"', tmp_path, **variables).stdout
    return dict(line.split("=", 1) for line in printed.splitlines() if "=" in line)


def test_only_canns_modules_stay_on_the_path(tmp_path):
    path = "/modules/numpy:/opt/cann/python/site-packages::/opt/cann-tools:/opt/cann/opp/tbe"
    variables = variables_of_the_app(
        tmp_path, PYTHONPATH=path, ASCEND_HOME_PATH="/opt/cann", PYTHONUTF8=1, **FOREIGN_VARIABLES
    )
    assert variables["PYTHONPATH"] == "/opt/cann/python/site-packages:/opt/cann/opp/tbe"
    assert variables["PYTHONUTF8"] == "1"
    assert not variables.keys() & FOREIGN_VARIABLES.keys()


def test_a_given_python_keeps_its_surroundings(tmp_path):
    given = FOREIGN_VARIABLES | {"PYTHONPATH": "/modules/numpy", "PYTHON": "env"}
    assert given.items() <= variables_of_the_app(tmp_path, **given).items()


def read_pips_settings(command, **variables):
    printed = run_script(f"{command} config list", sys.prefix, sys.executable, **variables).stdout
    pairs = (line.split("=", 1) for line in printed.splitlines())
    return {key: ast.literal_eval(value).split() for key, value in pairs}


def test_mirrors_and_certificates_are_read_as_pip_reads_them(tmp_path):
    files = {
        "site/pip/pip.conf": "[global]\ncert = /site.pem\nretries = 1\nproxy = http://site.invalid",
        "home/.config/pip/pip.conf": (
            "# Mine.\r\n[global]\r\nIndex_URL: https://me:a%40b=@mirror.invalid/simple\r\n"
            "extra-index-url =\r\n    https://one.invalid\r\n  ; off\r\n    https://two.invalid\r\n"
            "retries = 2\r\nno-deps = true\r\n\r\n[install]\r\n  trusted-host = one.invalid\r\n"
            "  retries = 3\r\n[list]\r\ncert = /list.pem\r\n"
        ),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    script_variables = {
        "HOME": tmp_path / "home",
        "XDG_CONFIG_HOME": "",
        "XDG_CONFIG_DIRS": tmp_path / "site",
        "PIP_CONFIG_FILE": "",
        "PIP_PROXY": "http://variable.invalid",
    }
    pips = read_pips_settings('"$2" -m pip', **script_variables)
    ours = read_pips_settings('reprise_pip "$1"', **script_variables)
    winners = "global.index-url global.extra-index-url global.cert install.trusted-host"
    for key in [*winners.split(), "install.retries", ":env:.proxy"]:
        assert ours[f":env:.{key.rpartition('.')[2]}"] == pips[key]
    assert not [key for key in ours if key.endswith(".no-deps")]


def explain_failed_install(tmp_path, *words, **variables):
    """Let this environment's pip fail at a dry run, and return what the user would be told."""
    script = 'reprise_pip "$1" install --dry-run "${@:3}" >"$2" 2>&1 || '
    script += 'reprise_explain_failure "$2" "Run fetch."'
    return run_script(script, sys.prefix, tmp_path / "log", *words, **variables).stdout


def test_a_network_that_is_down_is_not_reported_as_a_missing_package(tmp_path):
    variables = {"PIP_NO_INDEX": 0, "PIP_INDEX_URL": UNREACHABLE, "PIP_RETRIES": 1}
    explanation = explain_failed_install(tmp_path, "first", **variables)
    assert "Connection refused" in explanation
    assert "cannot be reached. Run fetch." in explanation


def test_an_index_that_wants_a_login_is_named(tmp_path):
    with serve(tmp_path) as address:
        variables = {"PIP_NO_INDEX": 0, "PIP_INDEX_URL": f"{address}/private"}
        assert "refused access" in explain_failed_install(tmp_path, "first", **variables)


def test_a_conflict_is_shown_with_its_parties_and_not_blamed_on_the_network(tmp_path):
    write_wheel(tmp_path / "wheels", "first", requires=["second==2"])
    write_wheel(tmp_path / "wheels", "second")
    variables = {"PIP_NO_INDEX": 0, "PIP_INDEX_URL": UNREACHABLE, "PIP_RETRIES": 1}
    explanation = explain_failed_install(
        tmp_path, "first", "second==1", PIP_FIND_LINKS=tmp_path / "wheels", **variables
    )
    assert "first 1 depends on second==2" in explanation
    assert "cannot be reached" not in explanation


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("ERROR: Could not install packages: [Errno 28] No space left on device", "TMPDIR"),
        (
            "Retrying (Retry(total=0)) after SSLError('[SSL: CERTIFICATE_VERIFY_FAILED]')",
            "PIP_CERT",
        ),
        ("ERROR: Could not find a version of first (from versions: none)", "no build"),
    ],
)
def test_a_cause_is_found_far_from_the_end_of_the_log(tmp_path, line, remedy):
    (tmp_path / "log").write_text(line + "\nsomething else" * 40)
    explanation = run_script('reprise_explain_failure "$1" ""', tmp_path / "log").stdout
    assert line in explanation
    assert remedy in explanation


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_clone_made_on_windows_runs(tmp_path):
    origin = tmp_path / "origin"
    origin.mkdir()
    copy_scripts(origin, "paddle_resnet")
    shutil.copy(ROOT / ".gitattributes", origin)
    env = environment(PYTHON="echo", REPRISE_CUDA="none")
    env = {name: value for name, value in env.items() if not name.startswith("GIT_")}
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in ("init", "add .", "commit -m first", "clone -c core.autocrlf=true . ../clone"):
        subprocess.run([*git, *words.split()], cwd=origin, env=env, check=True, capture_output=True)
    command = ["bash", tmp_path / "clone/paddle_resnet/run.sh", "doctor"]
    assert subprocess.check_output(command, env=env, text=True).endswith("__main__.py doctor\n")
