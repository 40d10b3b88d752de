"""The entry point: choose a command, and show an error as one message."""

import importlib
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from types import ModuleType

import upslope
from upslope.core.errors import UpslopeError, UpslopeWarning, unknown_name
from upslope.core.machine import paused_collection

COMMANDS = {
    "check": "Look for what would spoil a run in an environment or a data set.",
    "collect": "Play a policy or a function, and save its episodes as a data set.",
    "tune": "Search for good hyperparameters and write them as a config.",
    "train": "Train an agent and write a run folder.",
    "resume": "Continue the run in a folder.",
    "eval": "Play a saved policy and print its return, or estimate its value from data.",
    "report": "Compare runs in one HTML page, picture or table.",
    "record": "Record a saved policy as a GIF or an MP4.",
    "export": "Write a saved policy as an ONNX model.",
    "options": "Draw a gridworld's eigenvectors and options, or those that a run learned.",
    "list": "Show the agents, compiled environments and presets.",
}

_MODULES = {
    "options": "options",
    **dict.fromkeys(("check", "collect", "tune", "report", "record", "export"), "tools"),
}
"""Where a command is, if it is not in `commands`."""

_HELP = """usage: upslope COMMAND [ARGUMENTS]

Deep reinforcement learning in JAX.

commands:
{commands}

`upslope COMMAND --help` describes a command. To begin: upslope train CartPole-v1"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The exit code is 0, 1 for an error, or 130 after Ctrl-C."""
    command, *arguments = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows has no Greek letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    if command in ("-h", "--help", "help"):
        print(_HELP.format(commands="\n".join(f"  {x:9}{text}" for x, text in COMMANDS.items())))
        return 0
    if command == "--version":
        print(f"upslope {upslope.__version__}")
        return 0
    # Before JAX starts: by default it takes most of a GPU's memory, and a second run would fail.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        if command not in COMMANDS:
            raise unknown_name("command", command, COMMANDS)
        with warnings.catch_warnings():
            _show_warnings_plainly()
            getattr(_module(_MODULES.get(command, "commands")), f"run_{command}")(arguments)
    except UpslopeError as error:
        print(f"upslope: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _module(name: str) -> ModuleType:
    """Import some commands. Meanwhile Ctrl-C ends the process, since JAX would swallow it."""
    if threading.current_thread() is not threading.main_thread():
        return importlib.import_module(f"upslope.cli.{name}")
    previous = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        with paused_collection():
            return importlib.import_module(f"upslope.cli.{name}")
    finally:
        signal.signal(signal.SIGINT, previous)


def _show_warnings_plainly() -> None:
    show = warnings.showwarning

    def show_plainly(message: Warning | str, category: type[Warning], *where: object) -> None:
        if issubclass(category, UpslopeWarning):
            print(f"upslope: warning: {message}", file=sys.stderr)
        else:
            show(message, category, *where)  # type: ignore[arg-type]

    warnings.showwarning = show_plainly  # type: ignore[assignment]
