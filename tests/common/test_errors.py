import io
import signal
import time

import pytest

from common.errors import UsageError, exit_status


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

    assert exit_status(command) == 128 + number
    assert capsys.readouterr().err == f"error: stopped by {number.name}; the same command resumes\n"


@pytest.mark.filterwarnings("error")
def test_it_does_not_outlive_a_command_that_fails_first(capsys):
    def command():
        drop_a_generator_that_is_signalled(signal.SIGINT)
        raise UsageError("bad file")

    assert exit_status(command) in (2, 128 + signal.SIGINT)
    time.sleep(0.2)
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_a_name_that_the_locale_cannot_show_is_escaped(monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr("sys.stdout", console)
    assert exit_status(lambda: print("caf\xe9")) == 0
    assert console.buffer.getvalue() == b"caf\\xe9\n"
