"""Ctrl-C and SIGTERM, held back until the run has been saved."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

_ECHO_SECONDS = 1.0  # Launchers often deliver one signal twice: to the process, and to its group.


class HeldSignals:
    """Notes the first signal, and raises it again on leaving. A later one interrupts at once."""

    def __init__(self) -> None:
        self._number: int | None = None
        self._arrived = 0.0
        self._previous: dict[int, Any] = {}

    def arrived(self) -> bool:
        """Whether the run has been asked to stop."""
        return self._number is not None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is not None:  # None is a handler set outside Python.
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
        elif time.monotonic() - self._arrived > _ECHO_SECONDS:
            raise KeyboardInterrupt
