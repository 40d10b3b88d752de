"""What a run shows on standard error: a bar on a terminal or in a notebook, else plain lines."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

_LOG = logging.getLogger("upslope")
_SECONDS_BETWEEN_LINES = 5.0


class Progress:
    """Steps, scores, speed and time left. Notes also go to the "upslope" logger."""

    def __init__(self, total_steps: int, *, shown: bool) -> None:
        self._total = total_steps
        self._shown = shown and sys.stderr is not None
        self._bar: Any = None
        self._last_line = -_SECONDS_BETWEEN_LINES
        self._started: tuple[float, int] | None = None

    def note(self, text: str) -> None:
        _LOG.info("%s", text)
        if self._shown:
            with contextlib.suppress(OSError):  # The terminal may have been closed.
                tqdm.write(text, file=sys.stderr)
                sys.stderr.flush()

    def stopping(self) -> None:
        """Answer a signal. A handler may interrupt a write, so this one goes around the buffer."""
        if self._shown:
            with contextlib.suppress(OSError):
                os.write(2, b"\nStopping. Interrupt again to stop at once.\n")

    def compiling(self) -> None:
        """Show that the run is compiling."""
        if self._shown and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            self._bar = tqdm(
                desc="compiling...",
                total=self._total,
                bar_format="{percentage:3.0f}% |{bar}| {desc}",
                dynamic_ncols=True,
                miniters=0,
                file=sys.stderr,
            )
        else:
            self.note("Compiling...")

    def start(self, steps: int) -> None:
        """Start the clock, after compiling."""
        self._started = time.monotonic(), steps

    def update(self, steps: int, total: int, scores: Mapping[str, str]) -> None:
        """Show the steps made, of a `total` that may have changed, and some named scores."""
        self._total = total
        if not self._shown or self._started is None:
            return
        now = time.monotonic()
        speed = (steps - self._started[1]) / max(now - self._started[0], 1e-9)
        left = tqdm.format_interval((self._total - steps) / speed) if speed else "?"
        named = ", ".join(f"{name} {score}" for name, score in scores.items())
        text = f"{steps:,}/{self._total:,} steps, {named}, {speed:,.0f} steps/s, {left} left"
        if self._bar is not None:
            self._bar.total = total
            self._bar.set_description_str(text, refresh=False)
            self._bar.update(steps - self._bar.n)
        elif now - self._last_line >= _SECONDS_BETWEEN_LINES or steps >= self._total:
            self._last_line = now
            print(text, file=sys.stderr, flush=True)  # noqa: T201

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
