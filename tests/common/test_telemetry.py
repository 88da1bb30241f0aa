"""The libraries' telemetry is off however Reprise is entered, and the watch on it can fail."""

import importlib.util
import re
import subprocess
import sys

import pytest

from tests import sealed_network
from tests.contract.driver import ROOT

APPS = sorted(run.parent.name for run in ROOT.glob("*/run.sh"))
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("*/README.md"), *ROOT.glob("docs/**/*.md")]

pytestmark = pytest.mark.skipif(
    bool(sealed_network.why_unavailable()), reason=str(sealed_network.why_unavailable())
)


def run_sealed(folder, program, *variables):
    command = [*sealed_network.wrapper(folder), "env", *variables, sys.executable, "-c", program]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def has_device_id(folder):
    return any(name.endswith("deviceid") for name in sealed_network.home_files(folder))


def test_the_watch_sees_names_and_addresses_but_not_loopback(tmp_path):
    program = """
import contextlib, socket
for host in ("192.0.2.1", "reports.invalid", "localhost", "127.0.0.1"):
    with contextlib.suppress(OSError):
        socket.create_connection((host, 443), timeout=5)
"""
    run_sealed(tmp_path, program)
    attempts = sealed_network.attempts(tmp_path)
    assert {"192.0.2.1", "reports.invalid"} <= set(attempts)
    assert all(target.startswith(("192.0.2.1", "reports.invalid")) for target in attempts)


def test_the_watch_sees_what_onnxruntime_does_by_default(tmp_path):
    run_sealed(tmp_path, "import onnxruntime")
    assert has_device_id(tmp_path)


@pytest.mark.parametrize("package", ["common", *APPS])
def test_importing_any_package_is_enough(tmp_path, package):
    done = run_sealed(tmp_path, f"import {package}, onnxruntime")
    assert sealed_network.home_files(tmp_path) == []
    assert done.stderr == ""


@pytest.mark.parametrize(("value", "reports"), [("0", True), ("", False)])
def test_a_users_value_is_respected_and_an_empty_one_is_none(tmp_path, value, reports):
    run_sealed(tmp_path, "import common, onnxruntime", f"ORT_DISABLE_TELEMETRY={value}")
    assert has_device_id(tmp_path) == reports


@pytest.mark.parametrize(
    "variables", [[], ["ORT_DISABLE_TELEMETRY=0"], ["ORT_DISABLE_TELEMETRY=1"]]
)
def test_a_host_that_imported_onnxruntime_first_is_told_unless_it_has_chosen(tmp_path, variables):
    program = """
import onnxruntime
disable = onnxruntime.disable_telemetry_events
onnxruntime.disable_telemetry_events = lambda: print("disabled", disable())
import common
"""
    done = run_sealed(tmp_path, program, *variables)
    assert ("disabled" in done.stdout) == (not variables)
    assert ("ORT_DISABLE_TELEMETRY=1" in done.stderr) == (not variables)


@pytest.mark.parametrize(
    ("imports", "reports"),
    [
        ("huggingface_hub.utils", True),
        ("common, huggingface_hub.utils", False),
        ("huggingface_hub.utils, common", False),
    ],
)
def test_the_hubs_client_makes_no_request_of_its_own(tmp_path, imports, reports):
    pytest.importorskip("huggingface_hub")
    program = f"import {imports}; huggingface_hub.utils.build_hf_headers()"
    run_sealed(tmp_path, program, "HF_ENDPOINT=http://192.0.2.1")
    assert bool(sealed_network.attempts(tmp_path)) == reports


@pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="needs openvino")
def test_openvino_neither_reports_nor_writes_into_the_home(tmp_path):
    run_sealed(tmp_path, "import common, openvino")
    assert sealed_network.home_files(tmp_path) == []
    assert sealed_network.attempts(tmp_path) == []


def test_examples_that_import_onnxruntime_turn_its_telemetry_off(tmp_path):
    pattern = r"```python\n((?:(?!```).)*?^(?:import|from) onnxruntime[^\n]*)"
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    openings = re.findall(pattern, text, re.DOTALL | re.MULTILINE)
    assert openings
    for opening in openings:
        run_sealed(tmp_path, opening)
        assert sealed_network.home_files(tmp_path) == [], opening
