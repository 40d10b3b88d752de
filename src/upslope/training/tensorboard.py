"""TensorBoard's event files, which lie in each seed's folder."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from upslope.core.errors import UpslopeError, UpslopeWarning
from upslope.core.extras import import_extra
from upslope.envs.spec import EnvSpec
from upslope.io import container
from upslope.io.run_folder import RunFolder
from upslope.logging.metrics import Row
from upslope.runners.base import Abandoned
from upslope.training.diagnostics import Diagnostics
from upslope.training.run_config import RunConfig
from upslope.training.trainer import Trainer

_HISTOGRAMS_PER_RUN, _BINS = 20, 64
_LEAST_SIDE = 64


class TensorBoardLogger:
    """Scalars at every row. Histograms and frames at the first, and then 20 times in a run."""

    def __init__(self, config: RunConfig, env_spec: EnvSpec, folder: RunFolder | None) -> None:
        if not folder:
            raise UpslopeError("tensorboard writes into the run folder. Name one with out=.")
        self._folder, self._kinds = folder, config.options.tensorboard_details
        self._summary, self._writing, self._events = (
            import_extra(f"tensorboardX.{name}", "tensorboard", "TensorBoard")
            for name in ("summary", "event_file_writer", "proto.event_pb2")
        )
        _check_conflicts(config, env_spec)
        self._diagnostics = Diagnostics(config, env_spec, self._kinds) if self._kinds else None
        self._writers: dict[int, Any] = {}
        self._last_period: dict[int, int] = {}

    def begin(self, trainer: Trainer) -> None:
        """Have TensorBoard forget the rows that a kill undid, or catch up with a resumed run."""
        for seed_state in trainer.positions:
            rows = trainer.rows_of(seed_state.seed)
            steps = rows[-1]["steps"] if rows else 0
            prefix = self._folder.file(seed_state.seed, "events")
            with container.writing(prefix):
                is_first = not any(prefix.parent.glob("events.*"))
                writer = self._writing.EventsWriter(str(prefix), f".{time.time_ns()}")
            self._writers[seed_state.seed] = writer
            restart = self._events.SessionLog(status=self._events.SessionLog.START)
            self._write(seed_state.seed, steps + 1, session_log=restart)
            for row in rows * is_first:
                self._write_scalars(row)

    def write(self, rows: Sequence[Row], trainer: Trainer, stopping: Callable[[], bool]) -> None:
        for row in rows:
            self._write_scalars(row)
            period = _HISTOGRAMS_PER_RUN * row["steps"] // trainer.intervals.expected_steps
            if self._diagnostics and period != self._last_period.get(row["seed"]):
                self._last_period[row["seed"]] = period
                seed_state = next(x for x in trainer.positions if x.seed == row["seed"])
                with contextlib.suppress(Abandoned):
                    self._write_diagnostics(
                        row,
                        self._diagnostics(
                            seed_state, trainer.hyperparameters(seed_state), stopping
                        ),
                    )

    def close(self) -> None:
        for writer in self._writers.values():
            with contextlib.suppress(OSError):  # Writing has reported it.
                writer.close()
        if self._diagnostics:
            self._diagnostics.close()

    def _write_scalars(self, row: Row) -> None:
        numbers = {name: x for name, x in row.items() if name not in ("seed", "steps")}
        self._write_all(row, (self._summary.scalar(*pair) for pair in numbers.items()))

    def _write_diagnostics(self, row: Row, diagnostics: dict[str, dict[str, Any]]) -> None:
        if diagnostics.get("frames") == {}:
            warnings.warn(
                "There are no frames for TensorBoard: only eigenoption-critic and "
                "Auxiliary(autoencoder=...) predict any.",
                UpslopeWarning,
                stacklevel=1,
            )
        pictures = [
            self._summary.image(f"frames/{name}", _picture(*pair), dataformats="HWC")
            for name, pair in diagnostics.pop("frames", {}).items()
        ]
        histograms = [
            self._summary.histogram(f"{kind}/{name}", finite, _BINS)
            for kind, arrays in diagnostics.items()
            for name, x in arrays.items()
            if (finite := x[np.isfinite(x)]).size
        ]
        self._write_all(row, [*pictures, *histograms])

    def _write_all(self, row: Row, summaries: Iterable[Any]) -> None:
        values = [value for summary in summaries for value in summary.value]
        self._write(row["seed"], row["steps"], summary={"value": values})

    def _write(self, seed: int, steps: int, **content: Any) -> None:
        with container.writing(self._folder.file(seed, "events")):
            self._writers[seed].write_event(
                self._events.Event(wall_time=time.time(), step=steps, **content)
            )
            self._writers[seed].flush()


def _check_conflicts(config: RunConfig, env_spec: EnvSpec) -> None:
    kinds = config.options.tensorboard_details
    if env_spec.is_borrowed and (needy := [kind for kind in kinds if kind != "weights"]):
        raise UpslopeError(
            f"TensorBoard's {needy[0]} are taken on episodes of their own, and an instance is "
            "never cloned. Pass the environment's class or a factory."
        )


def _picture(real: NDArray[Any], predicted: NDArray[Any]) -> NDArray[np.uint8]:
    """Frames [n, H, W, C] side by side, with each prediction below the real one."""
    both, low = np.nan_to_num([real, predicted]), real.min()
    both = ((both - low) / ((real.max() - low) or 1)).clip(0, 1)
    both = both if both.shape[-1] == 3 else both.mean(axis=-1, keepdims=True).repeat(3, axis=-1)
    zoom = -(-_LEAST_SIDE // max(real.shape[1:3]))
    both = both.repeat(max(zoom, 8 // real.shape[1]), axis=2).repeat(zoom, axis=3)
    framed = np.pad(both, [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)], constant_values=0.5)
    return np.asarray(255 * np.vstack([np.hstack(list(row)) for row in framed])).astype(np.uint8)
