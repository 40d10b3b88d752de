import io
import sys

import pytest

from tests.support import drive


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_progress_is_a_bar_on_a_terminal_and_lines_elsewhere(stream, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream())
    drive.train(drive.small(), "CartPole-v1", progress=None)
    shown = sys.stderr.getvalue()
    for words in ("jax port", "compiling", "256/256 steps, return", "steps/s", "00:00 left"):
        assert words in shown.lower()
    assert ("\r" in shown) == ("100% |" in shown) == (stream is Terminal)


def test_progress_can_be_silenced(capsys):
    drive.train(drive.small(), "CartPole-v1", progress=False)
    assert capsys.readouterr() == ("", "")
