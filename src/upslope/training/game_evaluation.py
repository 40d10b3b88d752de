"""The evaluations of a run on a game. In a zero-sum game, each side plays random opponents."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from upslope.core.game import OUTCOMES
from upslope.envs.spec import EnvSpec
from upslope.inference.policy_data import PolicyData
from upslope.logging.metrics import Row
from upslope.training.games import returns_cancel
from upslope.training.periodic_evaluation import PeriodicEvaluator
from upslope.training.run_config import RunConfig
from upslope.training.run_options import RunOptions
from upslope.training.setup import against_random


def evaluator_for(config: RunConfig, env_spec: EnvSpec, eval_spec: EnvSpec) -> PeriodicEvaluator:
    """The evaluator for a run on a single agent's environment or on a game."""
    options, is_separate = config.options, eval_spec is not env_spec
    if not config.game:
        limits = config.cost_limits
        return PeriodicEvaluator(options, eval_spec, is_separate=is_separate, costs=limits)
    return GameEvaluator(
        options,
        eval_spec,
        functools.partial(against_random, config, env_spec),
        is_separate=is_separate,
        is_self_play=bool(config.self_play),
    )


class GameEvaluator(PeriodicEvaluator):
    """`against_random` gives the game in which random play stands in for all but one side."""

    def __init__(
        self,
        options: RunOptions,
        env_spec: EnvSpec,
        against_random: Callable[[Sequence[str]], EnvSpec],
        *,
        is_separate: bool,
        is_self_play: bool,
    ) -> None:
        super().__init__(options, env_spec, is_separate=is_separate)
        assert env_spec.game
        self._game, self._against_random = env_spec.game, against_random
        self._is_self_play = is_self_play
        self._sides: dict[Sequence[str], PeriodicEvaluator] = {}
        self._opened = contextlib.ExitStack()

    def allowance(self, rows: Sequence[Row], total: float, num_envs: int) -> float:
        """A run's steps are decisions, and an evaluation's are steps of the whole game."""
        latest = next((row for row in reversed(rows) if row["episode/count"]), None)
        decisions = (
            sum(latest[f"episode/decisions/{x}"] for x in self._game.learners) if latest else 0
        )
        per_step = max(1, decisions / latest["episode/length"] if latest else 1)
        last = rows[-1] | {"steps": rows[-1]["steps"] / per_step}
        return super().allowance([*rows[:-1], last], total / per_step, num_envs)

    def score(
        self,
        trained: PolicyData,
        rows: Sequence[Row],
        most_steps: float,
        stopping: Callable[[], bool],
    ) -> Row:
        if not (self._is_self_play or returns_cancel(rows, self._game)):
            return super().score(trained, rows, most_steps, stopping)
        steps, by_side, found = 0, list[Row](), {}
        for side in self._game.sides:
            allowed = (most_steps - steps) / (len(self._game.sides) - len(by_side))
            row, result = self._side(side).score_with_episodes(trained, allowed, stopping)
            steps += row["eval/steps"]
            if result is None or not len(result.returns):
                return row | {"eval/steps": steps}
            by_side.append(row)
            for agent in side:
                own = result.agents[agent]
                found[f"eval/vs_random/return/{agent}"] = own.mean
                for name in OUTCOMES:
                    found[f"eval/vs_random/{name}/{agent}"] = getattr(own, name)
        means = {x: float(np.mean([y[x] for y in by_side])) for x in ("eval/return", "eval/length")}
        fewest = min(row.get("eval/episodes", math.inf) for row in by_side)
        means |= {"eval/episodes": fewest} if math.isfinite(fewest) else {}
        return means | found | {"eval/steps": steps}

    def close(self) -> None:
        super().close()
        self._opened.close()
        self._sides = {}

    def _side(self, side: Sequence[str]) -> PeriodicEvaluator:
        if side not in self._sides:
            spec = self._opened.enter_context(contextlib.closing(self._against_random(side)))
            self._sides[side] = PeriodicEvaluator(self._options, spec, is_separate=False)
            self._opened.callback(self._sides[side].close)
        return self._sides[side]
