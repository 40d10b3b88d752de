"""The scores that the progress bar shows."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from upslope.inference.evaluation import SUCCESS_KEYS
from upslope.io.checkpoint import SeedState
from upslope.logging.metrics import Row

_SHOWN = {
    "return": (["episode/return"], ".5g"),
    "validation loss": (["validation/loss"], ".4g"),
    "eval": (["eval/return"], ".5g"),
    "success": ([f"{x}info/{key}" for x in ("eval/", "") for key in SUCCESS_KEYS], ".0%"),
}
"""The metrics that each score may come from, in order of preference, and its format."""


class Scoreboard:
    """The latest value of each metric, as a mean over seeds."""

    def __init__(self) -> None:
        self._latest: dict[str, dict[int, float]] = defaultdict(dict)

    @property
    def has_return(self) -> bool:
        return "episode/return" in self._latest

    def add(self, rows: Sequence[Row], seed_states: Sequence[SeedState]) -> None:
        for row in rows:
            for name, value in row.items():
                self._latest[name][row["seed"]] = value
        for seed_state in seed_states:
            if (mean := seed_state.metrics.mean_return) is not None:
                self._latest["episode/return"][seed_state.seed] = mean

    def scores(self) -> dict[str, str]:
        scores = {}
        for label, (names, form) in _SHOWN.items():
            if name := next((x for x in names if x in self._latest), None):
                scores[label] = format(fmean(self._latest[name].values()), form)
        return scores or {"return": "-"}
