"""make benchmark's method, on programs whose pace is known."""

import json
import signal
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

from common.errors import RunError
from tools.benchmark import accuracy, own_data, page, programs, turns
from tools.benchmark.accuracy import Run
from tools.benchmark.programs import Command, Program

# A step each 20 ms, beside a helper process, as a rank would be.
STEPS = """
import subprocess, time
print("helper", subprocess.Popen(["sleep", "600"], start_new_session=True).pid, flush=True)
while True:
    time.sleep(0.02)
    print("step", flush=True)
"""


def python_command(code, line):
    return Command([sys.executable, "-c", code], line)


def becomes(process, *states):
    for _ in range(500):
        try:
            if process.status() in states:
                return True
        except psutil.NoSuchProcess:
            return "gone" in states
        time.sleep(0.01)
    return False


def test_between_its_turns_a_program_is_frozen_whole_and_its_clock_stands():
    with closing(Program(python_command(STEPS, r"^step|^helper (\d+)"))) as program:
        helper = psutil.Process(int(next(program.read_matches())[1]))
        program.take_turn(2)
        assert becomes(helper, psutil.STATUS_STOPPED)
        time.sleep(0.5)
        started = time.perf_counter()
        seconds = program.take_turn(5)
        assert 0 < 5 * seconds <= time.perf_counter() - started
    assert becomes(helper, psutil.STATUS_ZOMBIE, "gone")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_ending_the_benchmark_leaves_no_frozen_helper(number, tmp_path):
    code = f"""
import sys, time
from contextlib import closing
from tools.benchmark import __main__ as tool, programs

def compare(_):
    command = programs.Command([sys.executable, "-c", {STEPS!r}], "^step|^helper (.+)")
    with closing(programs.Program(command)) as program:
        helper = next(program.read_matches())[1]
        program.take_turn(1)
        print(helper, flush=True)
        time.sleep(60)

tool.COMPARISONS = dict(frozen=(compare, tool.Dataset(".", "")))
tool.main()
"""
    command = ["env", f"REPRISE_DATA={tmp_path}", sys.executable, "-c", code]
    with subprocess.Popen(command, cwd=programs.ROOT, stdout=subprocess.PIPE, text=True) as tool:
        helper = psutil.Process(next(int(line) for line in tool.stdout if line.strip().isdigit()))
        tool.send_signal(number)
    assert becomes(helper, psutil.STATUS_ZOMBIE, "gone")


@pytest.mark.parametrize(
    ("ending", "cause"), [("exit('no memory')", "(?s)failed.*no memory\n"), ("", "ended before")]
)
def test_a_program_that_stops_early_gives_no_figure(ending, cause):
    with pytest.raises(RunError, match=cause):
        turns.time_steps({"a": python_command(f"print('step'); {ending}", "^step")}, 1, 1, 1)


def test_ratios_are_taken_within_a_turn():
    assert turns.summarise_ratios([2, 12, 4], [1, 4, 4]) == {"median": 2, "lowest": 1, "highest": 3}


def test_a_program_is_timed_until_its_score():
    code = "import time; time.sleep(0.3); print('top1 0.5', flush=True); time.sleep(60)"
    seconds, score = accuracy.time_until_score("a", python_command(code, r"^top1 (.+)"))
    assert 0.3 <= seconds < 30 and score == 0.5


@pytest.mark.parametrize(
    ("target", "most_seconds", "score"), [(0.7, 60, 0.8), (0.99, 60, 0.9), (0.99, 0, 0.6)]
)
def test_fine_tuning_ends_at_our_score_or_when_its_time_is_up(target, most_seconds, score):
    code = "for top1 in (0.6, 0.8, 0.9, 0.85): print('top1', top1, 'uncounted 0', flush=True)"
    command = python_command(code, own_data.EPOCH_SCORE)
    assert own_data.time_until_reached(command, target, most_seconds).score == score


def test_the_earlier_scorings_of_fine_tuning_do_not_count():
    code = "import time; time.sleep(0.3); print('top1 1 uncounted 0.3', flush=True)"
    started = time.perf_counter()
    run = own_data.time_until_reached(python_command(code, own_data.EPOCH_SCORE), 1, 60)
    assert 0 <= run.seconds < time.perf_counter() - started - 0.2


def test_each_of_our_runs_is_held_against_a_peer_that_ran_once():
    times, scores = accuracy.build_rows(
        "fast", {"fast": [Run(1, 0.7), Run(2, 0.8), Run(4, 0.9)], "a": [Run(8, 0.6)]}
    )
    assert (times["lowest"], times["median"], times["highest"]) == (0.125, 0.25, 0.5)
    assert scores["scores"] == [0.8, 0.6]


def test_stored_results_name_no_folder_of_the_machine():
    files = list(page.RESULTS.glob("*.json"))
    assert files
    for file in files:
        words = " ".join(json.loads(file.read_bytes())["commands"].values()).split()
        assert not [word for word in words if word.startswith("/")], file


def test_the_second_training_has_the_same_images_and_ten_other_labels(tmp_path):
    for number in range(35):
        file = tmp_path / "images" / "train" / "abc"[number % 3] / f"{number}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(str(number))
    own_data.copy_with_changed_labels(tmp_path / "images", tmp_path / "copy")
    labels = {int(file.read_text()): file.parent.name for file in tmp_path.glob("copy/train/*/*")}
    assert sum(labels[number] != "abc"[number % 3] for number in range(35)) == 10
