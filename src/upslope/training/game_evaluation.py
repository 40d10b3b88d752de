"""The evaluations of a run on a game. Where returns cancel, each side meets random play instead."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from upslope.core.game import OUTCOMES, is_zero_sum
from upslope.envs.spec import EnvSpec
from upslope.inference.evaluation import Evaluation
from upslope.inference.policy_data import PolicyData
from upslope.logging.metrics import Row
from upslope.training.games import self_play_in
from upslope.training.periodic_evaluation import PeriodicEvaluator
from upslope.training.run_config import RunConfig
from upslope.training.run_options import RunOptions
from upslope.training.setup import against_random


def evaluator_for(config: RunConfig, env_spec: EnvSpec, eval_spec: EnvSpec) -> PeriodicEvaluator:
    """A run's evaluator, of whichever kind."""
    options, is_separate = config.options, eval_spec is not env_spec
    if not config.game:
        limits = config.cost_limits
        return PeriodicEvaluator(options, eval_spec, is_separate=is_separate, costs=limits)
    return GameEvaluator(
        options,
        eval_spec,
        functools.partial(against_random, config, env_spec),
        is_separate=is_separate,
        is_self_play=bool(self_play_in(config)),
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
        self._is_contest = is_self_play
        self._sides: dict[Sequence[str], PeriodicEvaluator] = {}
        self._opened = contextlib.ExitStack()

    def score(self, trained: PolicyData, most_steps: float, stopping: Callable[[], bool]) -> Row:
        row: Row = {"eval/steps": 0}
        if not self._is_contest:
            row, result = self.scored(trained, most_steps, stopping)
            self._is_contest = result is not None and self._cancel(result)
            if not self._is_contest:
                return row
        steps, rows, found = row["eval/steps"], list[Row](), {}
        for side in self._game.sides:
            allowed = (most_steps - steps) / (len(self._game.sides) - len(rows))
            row, result = self._side(side).scored(trained, allowed, stopping)
            steps += row["eval/steps"]
            if result is None or not len(result.returns):
                return row | {"eval/steps": steps}
            rows.append(row)
            for agent in side:
                own = result.agents[agent]
                found[f"eval/vs_random/return/{agent}"] = own.mean
                for name in OUTCOMES:
                    found[f"eval/vs_random/{name}/{agent}"] = getattr(own, name)
        means = {x: float(np.mean([y[x] for y in rows])) for x in ("eval/return", "eval/length")}
        fewest = min(row.get("eval/episodes", math.inf) for row in rows)
        means |= {"eval/episodes": fewest} if math.isfinite(fewest) else {}
        return means | found | {"eval/steps": steps}

    def close(self) -> None:
        super().close()
        self._opened.close()
        self._sides = {}

    def _cancel(self, result: Evaluation) -> bool:
        """Returns of all zeros may be a string of draws, or a task that is not yet learned."""
        if self._game.learners != self._game.agents or not result.agents:
            return False
        returns = np.stack([x.returns for x in result.agents.values()], axis=-1)
        return is_zero_sum(returns) and bool(returns.any())

    def _side(self, side: Sequence[str]) -> PeriodicEvaluator:
        if side not in self._sides:
            spec = self._opened.enter_context(contextlib.closing(self._against_random(side)))
            self._sides[side] = PeriodicEvaluator(self._options, spec, is_separate=False)
            self._opened.callback(self._sides[side].close)
        return self._sides[side]
