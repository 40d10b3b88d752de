"""Ctrl-C, SIGTERM and a closed terminal, held back until the run has been saved."""

import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

_ECHO_SECONDS = 1.0  # Launchers often deliver one signal twice: to the process, and to its group.


class HeldSignals:
    """Notes the first signal, and raises it again on leaving. A later one interrupts at once."""

    def __init__(self, acknowledge: Callable[[], None]) -> None:
        self._acknowledge = acknowledge
        self._number: int | None = None
        self._arrived = 0.0
        self._previous: dict[int, Any] = {}

    def arrived(self) -> bool:
        """Whether the run has been asked to stop."""
        return self._number is not None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _held():
                self._previous[number] = signal.signal(number, self._hold)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self._number is not None and kind is None:
            signal.raise_signal(self._number)

    def _hold(self, number: int, _: FrameType | None) -> None:
        if self._number is None:
            self._number, self._arrived = number, time.monotonic()
            self._acknowledge()
        elif time.monotonic() - self._arrived > _ECHO_SECONDS:
            raise KeyboardInterrupt


def _held() -> list[int]:
    """Not a handler set outside Python, which could not be put back, nor a hang-up under nohup."""
    numbers: list[int] = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    return [number for number in numbers if signal.getsignal(number) is not None]
