"""make device-report, on the tiny app and on stub programs."""

import importlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from common.cli import timing
from common.images.generated import write_sample
from common.logging import Log
from common.signals import Stopped
from tests import tiny_app
from tools.device_report import cli, environment, figures, page, privacy, processes, report
from tools.device_report.parts import PARTS, TOTAL_SECONDS, Part
from tools.device_report.request import ROOT, Request

APPS = sorted(script.parent.name for script in ROOT.glob("*/run.sh"))
ON_A_GPU = "print('Timing resnet50 at 224 px on 1 x NVIDIA H100 (bfloat16), batch 256')"


@pytest.fixture
def run_stubs(tmp_path, monkeypatch):
    """Return a function that reports on parts, each of which is a benchmark given as Python."""
    app = tmp_path / "stub"
    app.mkdir()
    (app / "__main__.py").write_text("import sys; exec(sys.argv[2])")
    monkeypatch.setattr(environment, "describe", lambda _: {})

    def run(*programs, seconds=60, device="cuda"):
        parts = [
            Part(f"part {number}", seconds, f'benchmark "{program}"')
            for number, program in enumerate(programs)
        ]
        report.write(Request(app, device), parts, tmp_path / "report.json")
        return json.loads((tmp_path / "report.json").read_text())

    return run


def list_statuses(stored):
    return [part["status"] for part in stored["parts"]]


@pytest.mark.slow
def test_a_real_apps_report_has_its_figures_and_reaches_the_table(tmp_path):
    data = tmp_path / "ann's photos"
    write_sample(data, train=4, val=2)
    parts = [
        Part("self-test", 300, "doctor --self-test"),
        Part("mistake", 300, "train --checkpoint /no/such/run"),
        Part("training", 300, "train --epochs 1"),
    ]
    file = tmp_path / "reports" / "tiny.json"
    assert report.write(Request(tiny_app.FOLDER, "cpu", data), parts, file) == ["mistake"]

    stored = json.loads(file.read_text())
    self_test, mistake, training = stored["parts"]
    assert stored["status"] == "failed"
    assert stored["data"] == "a folder given as DATA"
    assert "numpy" in stored["versions"]
    assert [row["result"] for row in self_test["figures"]["rows"]] == ["ok"]
    assert ".../run" in "".join(mistake["output"])
    assert training["command"] == "bash run.sh train --epochs 1 --device cpu --out run --data DATA"
    assert training["figures"]["examples"] == 8
    assert str(tmp_path) not in file.read_text()

    rows = page.build_table(file.parent)
    assert [row[1] for row in rows] == ["cpu", "none", "cpu"]
    assert rows[0][-1] == "passed; ok: `defaults`"
    assert rows[1][-1] == "failed"
    assert f"top1 {training['figures']['metrics']['top1']:.4f} on real data" in rows[2][-1]


def test_it_goes_on_past_a_failure_and_keeps_the_end_of_its_output(run_stubs):
    stored = run_stubs("print(*range(999), sep=chr(10)); sys.exit('no kernel')", ON_A_GPU)
    assert list_statuses(stored) == ["failed", "passed"]
    assert stored["status"] == "failed"
    assert stored["data"] == "generated"
    assert stored["parts"][0]["output"][-2:] == ["998", "no kernel"]
    assert len(stored["parts"][0]["output"]) < 100
    assert stored["parts"][1]["device"] == "NVIDIA H100"
    assert stored["parts"][1]["limit_seconds"] > 60  # it has what the first part left over


def test_a_run_on_the_cpu_or_on_an_unnamed_device_is_not_a_gpus(run_stubs):
    on_the_cpu = "print('Timing V-Net at 32 x 32 x 32 on 1 x cpu, batch 2')"
    assert list_statuses(run_stubs(on_the_cpu, "pass")) == ["failed", "failed"]
    assert list_statuses(run_stubs(on_the_cpu, ON_A_GPU, device="cpu")) == ["passed", "failed"]


def test_a_late_part_is_ended_with_a_process_that_left_its_group(run_stubs, monkeypatch):
    monkeypatch.setattr(processes, "GRACE_SECONDS", 0.1)
    stubborn = (
        "import signal, subprocess; signal.signal(signal.SIGTERM, signal.SIG_IGN); "
        "rank = subprocess.Popen(['sleep', '60'], start_new_session=True); "
        "print(rank.pid); rank.wait()"
    )
    stored = run_stubs(stubborn, ON_A_GPU, seconds=2)
    assert list_statuses(stored) == ["timed out", "passed"]
    rank = int(stored["parts"][0]["output"][0])
    deadline = time.monotonic() + 10
    while is_running(rank):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_an_interruption_keeps_what_was_measured(run_stubs, tmp_path, monkeypatch):
    def stop_at_second_part(words, folder, seconds):
        if "second" in words:
            raise Stopped(2)
        return run_limited(words, folder, seconds)

    run_limited = processes.run_limited
    monkeypatch.setattr(processes, "run_limited", stop_at_second_part)
    with pytest.raises(Stopped):
        run_stubs(ON_A_GPU, "second", "third")
    stored = json.loads((tmp_path / "report.json").read_text())
    assert list_statuses(stored) == ["passed", "interrupted", "not run"]
    assert stored["status"] == "incomplete"


def test_the_benchmarks_table_is_read_as_it_is_printed(capsys):
    seconds = {"input": [0.0001], "model": [0.04], "whole": [0.05]}
    timing.report(Log(), seconds, per_step=256, device_bytes=None, per_core=800)
    measured = figures.COMMANDS["benchmark"].read(Path(), capsys.readouterr().out)
    speeds = {"input alone": 2_560_000, "model alone": 6400, "both": 5120}
    assert measured.figures == {"samples_per_second": speeds}


@pytest.mark.parametrize(
    ("printed", "stored"),
    [
        (f'File "{ROOT}/common/files.py", line 3', 'File "common/files.py", line 3'),
        ("cannot read /mnt/St Mary/scans/a/1.png", "cannot read DATA/a/1.png"),
        ("in /home/ann and /tmp/torchinductor_ann", "in .../USER and .../torchinductor_USER"),
        ("[/opt/lab/x.cc:12] -I/opt/lab/include", "[.../x.cc:12] -I.../include"),
        ("PATH=a:/opt/lab/bin file:///opt/lab/x", "PATH=a:.../bin .../x"),
        ("ann@node7.lab.example:29500 NODE7:12", "USER@HOST:29500 HOST:12"),
        ("4 channels, 12 samples/s, node70", "4 channels, 12 samples/s, node70"),
        ("see https://pytorch.org/docs/a.html", "see https://pytorch.org/docs/a.html"),
    ],
)
def test_names_and_absolute_paths_are_hidden(printed, stored, monkeypatch):
    monkeypatch.setattr(privacy.getpass, "getuser", lambda: "ann")
    monkeypatch.setattr(privacy.platform, "node", lambda: "node7.lab.example")
    record = {"figures": {"rows": [{"note": printed}], "warnings": [printed]}}
    hidden = privacy.hide_in_record(record, Path("/mnt/St Mary/scans"))
    assert hidden == {"figures": {"rows": [{"note": stored}], "warnings": [stored]}}


def test_outside_a_checkout_the_commit_is_the_given_one(tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "ROOT", ROOT / "tests")  # it has no .git, unlike its parent
    monkeypatch.setattr(environment, "_find_versions", lambda _: {})
    assert environment.describe(Request(tmp_path, "cpu"))["commit"] is None
    assert environment.describe(Request(tmp_path, "cpu", commit="abc"))["commit"] == "abc"


@pytest.mark.parametrize("app", APPS)
@pytest.mark.parametrize("has_data", [False, True])
def test_each_app_takes_its_parts_flags_and_has_ten_minutes(app, has_data, tmp_path):
    seconds = sum(part.seconds for part in PARTS[app])
    assert seconds <= TOTAL_SECONDS
    assert seconds + len(PARTS[app]) * 2 * processes.GRACE_SECONDS < 600
    request = Request(ROOT / app, "cuda", tmp_path if has_data else None)
    for part in PARTS[app]:
        if not part.command.startswith("doctor --self-test"):
            arguments = importlib.import_module(f"{app}.arguments")
            config = arguments.read(report.list_words(request, part)).config
            assert config.device == "cuda"
            assert config.data == request.data
            if part.command.startswith("train"):
                assert config.dataset == (None if has_data else "sample")


def test_a_file_that_is_no_report_is_not_replaced(tmp_path, capsys):
    notes = tmp_path / "notes.json"
    notes.write_text('"my device_report"')
    assert cli.main([APPS[0], "--device=cpu", f"--out={notes}"]) == 2
    assert "Choose another OUT" in capsys.readouterr().err
    assert notes.read_text() == '"my device_report"'


@pytest.mark.parametrize(
    ("folder", "variables", "message"),
    [
        (".", [], "set APP to one of: mindspore_slb paddle_resnet"),
        (".", [f"APP={APPS[0]}", "DEVICE=auto"], "DEVICE is cuda, npu or cpu"),
        (APPS[0], ["DATA=my photos"], "DATA=my photos is not a folder"),
    ],
)
def test_make_names_a_wrong_variable(folder, variables, message):
    words = ["make", "device-report", f"PYTHON={sys.executable}", *variables]
    only_path = {"PATH": os.environ["PATH"]}  # an outer make would pass on its own variables
    made = subprocess.run(words, cwd=ROOT / folder, env=only_path, capture_output=True, text=True)
    assert made.returncode != 0
    assert message in made.stderr
