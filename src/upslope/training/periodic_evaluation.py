"""The evaluations of a run in progress."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from upslope.core.errors import UpslopeError, UpslopeWarning
from upslope.core.prng import Stream, env_seed
from upslope.envs.spec import EnvSpec
from upslope.inference.evaluation import EvalOptions, Evaluation, by_metric
from upslope.inference.evaluator import Evaluator
from upslope.inference.policy_data import PolicyData
from upslope.logging.metrics import Row
from upslope.training.run_options import RunOptions

_SCORING, _CHOOSING, _CONFIRMING = 1, 2, 4
"""Separate sets of episodes, and other ones than `evaluate` plays."""


class PeriodicEvaluator:
    """Every seed of every run meets the same episodes. A failure never stops the training."""

    def __init__(
        self, options: RunOptions, env_spec: EnvSpec, *, is_separate: bool, costs: Any = ()
    ) -> None:
        self._options, self._env_spec, self._is_separate = options, env_spec, is_separate
        playing = EvalOptions(
            episodes=options.eval_episodes,
            sample=options.eval_sample,
            max_episode_steps=options.max_episode_steps,
            costs=tuple(costs),
        )
        self._evaluator = Evaluator(env_spec, playing, 1 if options.eval_share else None)
        self._failures: set[str] = set()

    def compile(self, trained: PolicyData) -> None:
        """Compile by playing one step. The first real evaluation reports any error."""
        sample, episodes = self._options.eval_sample, self._options.eval_episodes
        options = EvalOptions(episodes=episodes, sample=sample, max_episode_steps=1)
        Evaluator(self._env_spec, options, 1 if self._options.eval_share else None).play(trained, 0)

    def allowance(self, rows: Sequence[Row], total: float, num_envs: int) -> float:
        """The steps that an evaluation may take after a seed's rows, or 0 if it should be skipped.

        Evaluations are spaced over the run, with enough kept back for the last.
        """
        if not (share := self._options.eval_share):
            return math.inf
        steps, spent = rows[-1]["steps"], sum(row.get("eval/steps", 0) for row in rows)
        latest = [
            next((row[name] for row in reversed(rows) if name in row), 0)
            for name in ("episode/length", "eval/length")
        ]
        limit = min(
            self._env_spec.time_limit or math.inf, self._options.max_episode_steps or math.inf
        )
        length = min(limit, max(latest) or (steps / num_envs if math.isinf(limit) else limit))
        left = share * total - spent
        if steps >= total:
            return left if length <= left else 0
        cost, last = (self._options.eval_episodes * x for x in (length, min(limit, 2 * length)))
        return left - last if spent + cost <= share * steps and cost + last <= left else 0

    def score(
        self,
        trained: PolicyData,
        rows: Sequence[Row],
        most_steps: float,
        stopping: Callable[[], bool],
    ) -> Row:
        """The entries that an evaluation adds to a seed's last row; no return if it failed."""
        return self.score_with_episodes(trained, most_steps, stopping)[0]

    def score_with_episodes(
        self, trained: PolicyData, most_steps: float, stopping: Callable[[], bool]
    ) -> tuple[Row, Evaluation | None]:
        """What `score` returns, and the evaluation behind it unless that failed."""
        before = self._evaluator.steps
        result = self._play(trained, _SCORING, stopping, most_steps)
        row: Row = {"eval/steps": self._evaluator.steps - before}
        if result is None:
            return row | {"eval/failed": 1}, None
        if (count := len(result.returns)) < self._options.eval_episodes:
            row["eval/episodes"] = count
        if count:
            row |= _means(result)
        return row, result

    def choose(
        self, members: Sequence[PolicyData], most_steps: float, stopping: Callable[[], bool]
    ) -> Row:
        """Pick a team's best member, on separate episodes: a maximum of scores is biased upward."""
        before = self._evaluator.steps
        results = [self._play(x, _CHOOSING, stopping, most_steps / len(members)) for x in members]
        row: Row = {"eval/steps": self._evaluator.steps - before}
        if count := min(0 if x is None else len(x.returns) for x in results):
            means = [x.returns[:count].mean() for x in results if x]
            row |= {"eval/member": int(np.argmax(means)), "eval/team_return": float(np.mean(means))}
        return row

    def confirm(self, trained: PolicyData) -> Row:
        """The means on episodes that have had no part in any choice, or none if that failed."""
        result = self._play(trained, _CONFIRMING, lambda: False, math.inf)
        return {} if result is None else _means(result)

    def close(self) -> None:
        self._evaluator.close()

    def _play(
        self, trained: PolicyData, purpose: int, stopping: Callable[[], bool], most_steps: float
    ) -> Evaluation | None:
        seed, restarts = env_seed(0, Stream.EVALUATION, purpose), self._options.env_restarts
        try:
            result = self._evaluator.play(
                trained, seed, stopping, most_steps=most_steps, restarts=restarts
            )
            if self._is_separate:
                self._evaluator.require_masks(trained)
        except UpslopeError as error:
            self._evaluator.close()
            if (cause := str(error).partition("\n")[0]) not in self._failures:
                self._failures.add(cause)
                message = f"The evaluation at step {trained.metadata.steps:,} failed, and training "
                warnings.warn(f"{message}goes on. {error}", UpslopeWarning, stacklevel=1)
            return None
        return result


def _means(result: Evaluation) -> Row:
    return {f"eval/{name}": float(np.nanmean(x)) for name, x in by_metric(result).items()}
