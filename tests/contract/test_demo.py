"""The demo and predictions with its export: they work, and report to nobody."""

import os
import pty
import re
import subprocess
import sys
import termios
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

import pytest

from tests import sealed_network
from tests.contract.driver import ROOT, summary

pytestmark = pytest.mark.slow

# What libraries may leave in a home: nothing in these names the machine or waits to be sent.
HARMLESS_FILES = (
    ".cache/matplotlib/fontlist-*.json",
    ".cache/fontconfig/*",
    ".keras/keras.json",
    ".nv/ComputeCache/*",
    "ascend/log/*",
)
PROGRAMS = {
    "reprise-predict": """
import sys
from common.deploy.predict import main
sys.exit(main([sys.argv[1], "--checkpoint", sys.argv[2], "--out", sys.argv[3]]))
""",
    "Classifier": """
import sys
from common.deploy.classifier import Classifier
Classifier(sys.argv[2]).predict(sys.argv[1])
""",
    "reprise-predict for scans": """
import sys
from tensorflow_vnet.commands.predict_export import main
sys.exit(main([sys.argv[1], "--checkpoint", sys.argv[2], "--out", sys.argv[3]]))
""",
    "Segmenter": """
import sys
from tensorflow_vnet import Segmenter
Segmenter(sys.argv[2]).predict(sys.argv[1])
""",
}
PROGRAMS_BY_SCORE = {
    "top1": ("reprise-predict", "Classifier"),
    "mean_dice": ("reprise-predict for scans", "Segmenter"),
}

needs_a_namespace = pytest.mark.skipif(
    bool(sealed_network.why_unavailable()), reason=str(sealed_network.why_unavailable())
)


@dataclass(frozen=True)
class Demo:
    run: Path
    screen: str
    errors: str
    watch_folder: Path


@pytest.fixture(scope="module")
def demo(driver, tmp_path_factory):
    """One demo on a terminal, in a sealed network where this user can make one."""
    watch_folder = tmp_path_factory.mktemp("watch")
    wrapper = [] if sealed_network.why_unavailable() else sealed_network.wrapper(watch_folder)
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    command = driver.start(stdout=terminal, wrapper=wrapper)
    os.close(terminal)
    shown = b""
    with suppress(OSError):  # how Linux ends a terminal's output
        while block := os.read(screen, 1 << 16):
            shown += block
    command.finish()
    return Demo(driver.home / "runs" / "demo", shown.decode(), command.err, watch_folder)


def assert_nothing_is_reported(watch_folder):
    assert sealed_network.attempts(watch_folder) == []
    files = sealed_network.home_files(watch_folder)
    assert [f for f in files if not any(fnmatch(f, name) for name in HARMLESS_FILES)] == []


@pytest.mark.slow
def test_the_demo_learns_and_shows_a_bar_on_a_terminal(driver, demo):
    assert demo.errors == ""
    assert summary(demo.run)["metrics"][driver.app.kind.score] >= driver.app.demo_score
    assert summary(demo.run)["verdict"] is None
    assert "near chance" not in demo.screen and "say little" not in demo.screen
    assert re.search(r"\d+%.*<\d\d:\d\d.*/s, loss \d", demo.screen)
    assert "DLL" not in demo.screen
    for word in ("sample", "runs/demo/report.html", "runs/demo/export", "--data"):
        assert word in demo.screen


@needs_a_namespace
@pytest.mark.slow
def test_the_demo_reports_to_nobody(demo):
    assert_nothing_is_reported(demo.watch_folder)


@needs_a_namespace
@pytest.mark.slow
def test_predictions_report_to_nobody(driver, demo, tmp_path):
    wrapper = sealed_network.wrapper(tmp_path)
    example = driver.app.kind.files(driver.data, "val")[0]
    export = demo.run / "export"
    flags = ("--checkpoint", export, "--out", tmp_path / "app")
    driver.start("predict", example, *flags, wrapper=wrapper).finish()
    for name in PROGRAMS_BY_SCORE[driver.app.kind.score]:
        program = [sys.executable, "-c", PROGRAMS[name], example, export, tmp_path / "alone"]
        subprocess.run([*wrapper, *program], cwd=ROOT, check=True)
    assert_nothing_is_reported(tmp_path)
