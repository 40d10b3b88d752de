"""Ctrl-C, SIGTERM and a closed terminal, held back until the run has been saved."""

import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

_ECHO_SECONDS = 1.0  # Launchers often deliver one signal twice: to the process, and to its group.
_GRACE_SECONDS, _LAST_SECONDS = 3.0, 4.0


class Stuck(BaseException):
    """Raised inside an environment that has not returned after a signal, to get out of it."""


class HeldSignals:
    """Notes the first signal, and raises it again on leaving. A later one interrupts at once.

    A thread watches for an environment that hangs. It has `Stuck` raised there. If the environment
    is in native code, where Python raises nothing, the thread calls `save` and ends the process.
    """

    def __init__(self, acknowledge: Callable[[], None], save: Callable[[], None]) -> None:
        self._acknowledge, self._save = acknowledge, save
        self._number: int | None = None
        self._arrived = 0.0
        self._previous: dict[int, Any] = {}
        self._is_stuck, self._left = False, threading.Event()

    def arrived(self) -> bool:
        """Whether the run has been asked to stop."""
        return self._number is not None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _held():
                self._previous[number] = signal.signal(number, self._hold)
            self._alarm, self._listener = socket.socketpair()
            self._alarm.setblocking(False)
            self._earlier_fd = signal.set_wakeup_fd(self._alarm.fileno(), warn_on_full_buffer=False)
            self._watcher = threading.Thread(target=self._watch, daemon=True)
            self._watcher.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        self._left.set()
        if threading.current_thread() is threading.main_thread():
            signal.set_wakeup_fd(self._earlier_fd)
            with self._alarm:
                self._alarm.shutdown(socket.SHUT_WR)  # A forked child may hold it open too.
            self._watcher.join()
            self._listener.close()
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self._number is not None and kind in (None, Stuck):
            signal.raise_signal(self._number)
        return kind is Stuck

    def _hold(self, number: int, _: FrameType | None) -> None:
        if self._number is None:
            self._number, self._arrived = number, time.monotonic()
            self._acknowledge()
        elif time.monotonic() - self._arrived > _ECHO_SECONDS and not self._is_stuck:
            raise KeyboardInterrupt
        if self._is_stuck:
            self._is_stuck = False
            raise Stuck

    def _watch(self) -> None:
        """Python writes each signal's number to the socket, whatever the main thread is doing."""
        while (number := self._listener.recv(1)) and number[0] not in self._previous:
            pass
        if not (number and (name := self._await_hang(_GRACE_SECONDS))):
            return
        os.write(2, f"{name} is stuck, so its episode is abandoned.\n".encode())
        if hasattr(signal, "pthread_kill"):
            self._is_stuck = True
            signal.pthread_kill(threading.main_thread().ident or 0, number[0])
        if self._await_hang(_LAST_SECONDS):
            self._save()
            if number[0] != signal.SIGINT:  # Ctrl-C must not end a notebook's kernel.
                os._exit(128 + number[0])

    def _await_hang(self, seconds: float) -> str | None:
        """The environment that the main thread is waiting for, once `seconds` have passed."""
        while not self._left.wait(seconds):
            top = sys._current_frames()[threading.main_thread().ident or 0]  # noqa: SLF001
            for frame, _ in traceback.walk_stack(top):
                is_ours = frame.f_globals.get("__name__", "").startswith("upslope.")
                if is_ours and hasattr(owner := frame.f_locals.get("self"), "waiting_for"):
                    return str(owner.waiting_for())  # type: ignore[union-attr]
            seconds = 0.5
        return None


if hasattr(os, "register_at_fork"):  # A child's signals are not for the watching thread.
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


def _held() -> list[int]:
    """The signals to hold back.

    Left out are SIGHUP under nohup, and any whose handler was set outside Python and so could not
    be put back.
    """
    numbers: list[int] = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    return [number for number in numbers if signal.getsignal(number) is not None]
