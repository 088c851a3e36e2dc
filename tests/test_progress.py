import io
import sys
from types import SimpleNamespace

import pytest

from pyro_em import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


def report(monkeypatch, stream, seconds, enabled=True):
    """What a job writes that takes ten steps a second, by a clock of our own."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(sys, "stderr", stream)
    with progress.Progress("EM", enabled, 1000) as bar:
        for step in range(1, int(10 * seconds) + 1):
            clock.now = step / 10
            bar.show(step, -float(step))
    return stream and stream.getvalue()


@pytest.mark.parametrize("kind", [Terminal, Notebook, io.StringIO])
def test_quick_or_silenced_work_writes_nothing(kind, monkeypatch):
    assert report(monkeypatch, kind(), 0.9) == report(monkeypatch, kind(), 50, enabled=False) == ""


@pytest.mark.parametrize("kind", [Terminal, Notebook])
def test_a_bar_redraws_one_line(kind, monkeypatch):
    text = report(monkeypatch, kind(), 100)
    assert text.count("\n") == 1 and "1000/1000" in text.split("\r")[-1] and "objective -1000.000" in text


def test_a_log_gets_a_few_plain_lines(monkeypatch):
    text = report(monkeypatch, io.StringIO(), 100)
    assert "\r" not in text and len(text.splitlines()) == 5
    assert text.endswith("EM: 1000 of 1000 steps in 100 s, objective -1000.000\n")


def test_a_process_without_stderr_carries_on(monkeypatch, capsys):
    report(monkeypatch, None, 5)
    assert capsys.readouterr().out == ""
