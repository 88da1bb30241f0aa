import errno
import io
import os
import signal
import time

import pytest

from common import errors
from common.errors import UsageError, run_for_exit_status
from common.logging import Log


def drop_a_generator_that_is_signalled(number):
    def generator():
        try:
            yield
        finally:
            signal.raise_signal(number)

    next(generator())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.filterwarnings("error")
def test_a_signal_inside_a_finaliser_still_stops_the_command(number, capsys):
    def command():
        drop_a_generator_that_is_signalled(number)
        time.sleep(20)

    assert run_for_exit_status(command) == 128 + number
    assert capsys.readouterr().err == f"stopped by {number.name}; the same command resumes\n"


@pytest.mark.filterwarnings("error")
def test_it_does_not_outlive_a_command_that_fails_first(capsys):
    def command():
        drop_a_generator_that_is_signalled(signal.SIGINT)
        raise UsageError("bad file")

    assert run_for_exit_status(command) in (2, 128 + signal.SIGINT)
    time.sleep(0.2)
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_a_name_that_the_locale_cannot_show_is_escaped(monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr("sys.stdout", console)
    assert run_for_exit_status(lambda: print("caf\xe9")) == 0
    assert console.buffer.getvalue() == b"caf\\xe9\n"


@pytest.mark.parametrize(
    ("code", "remedy"),
    [(errno.ENOSPC, "Free some space"), (errno.EACCES, "permissions"), (errno.EMFILE, "ulimit")],
)
def test_an_os_error_gets_its_own_remedy(code, remedy, capsys, monkeypatch):
    def fail():
        raise OSError(code, os.strerror(code), "a\x1b[2Jb")

    assert errors.run_for_exit_status(fail) == 2
    text = capsys.readouterr().err
    assert remedy in text and r"a\x1b[2Jb" in text and "Traceback" not in text
    monkeypatch.setenv("REPRISE_VERBOSE", "1")
    assert errors.run_for_exit_status(fail) == 2 and "in fail" in capsys.readouterr().err


def test_an_unforeseen_os_error_keeps_its_traceback():
    with pytest.raises(OSError, match="Bad file descriptor"):
        errors.run_for_exit_status(lambda: os.close(-1))


def test_names_cannot_steer_the_terminal(capsys):
    Log().info("\u732b\x1b]0;title\x07\r\x9b.jpg\n\tnext")
    assert capsys.readouterr().out == "\u732b\\x1b]0;title\\x07\\r\\x9b.jpg\n\tnext\n"
