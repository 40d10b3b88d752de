"""A limit on the mean cost of an episode, held by a Lagrange multiplier."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from upslope.addons.cost_critics import Penalty, Price, penalty_class_for
from upslope.addons.named import NamedAddon
from upslope.config.fields import setting
from upslope.config.schedules import Linear
from upslope.core.errors import UpslopeError
from upslope.core.interfaces import Mean, MetricMeans, Params
from upslope.core.transitions import Rollout
from upslope.learning.addon import PROGRESS, PROGRESS_SCHEDULE
from upslope.learning.batch import Batch
from upslope.learning.net import Net
from upslope.learning.normalizers import including_rewards, typical_reward
from upslope.learning.phase import Phase
from upslope.learning.streams import scan_streams
from upslope.maths.lagrange import Multiplier
from upslope.maths.reward_range import RewardRange
from upslope.maths.running_stats import RunningMeanStd


@dataclass(frozen=True)
class CostLimit(NamedAddon):
    """Hold the mean over episodes of the sum of `info[key]` at or under `limit`."""

    name: ClassVar[str] = "cost_limit"
    example: ClassVar[str] = "key=cost limit=0.5"
    stage: ClassVar[int] = 1
    changes_rewards: ClassVar[bool] = True
    is_repeatable: ClassVar[bool] = True
    refuses_teams: ClassVar[str | None] = "one multiplier could not hold each member to the limit"
    refuses_games: ClassVar[str | None] = "it holds the episodes of one agent to a limit"
    refuses_offline: ClassVar[str | None] = "its multiplier follows the costs of new episodes"

    key: str = setting("cost", "The key of each step's cost in info.")
    limit: float | None = setting(None, "The most that an episode may cost on average.")
    _: KW_ONLY
    proportional_gain: float = setting(
        1.0, "Proportional gain of the multiplier's PID controller.", least=0
    )
    integral_gain: float = setting(
        20.0, "Integral gain, with time as a fraction of the run.", least=0
    )
    derivative_gain: float = setting(
        0.5, "Derivative gain, which acts only on a rising cost.", least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.limit is None:
            raise UpslopeError('CostLimit needs a key and a limit, as in CostLimit("cost", 0.5).')

    @property
    def info_keys(self) -> tuple[str, ...]:
        return (self.key,)

    @property
    def cost_limits(self) -> dict[str, float]:
        assert self.limit is not None
        return {self.key: self.limit}

    def schedules(self) -> dict[str, Linear]:
        return PROGRESS_SCHEDULE

    def init(self, net: Net, key: Array) -> Params:
        sizes = RewardRange.empty(), RunningMeanStd.empty((2,))
        state = {
            "multiplier": Multiplier.start(),
            "open": jnp.zeros(net.agent.rollout_shape[1], jnp.float32),
            "clock": jnp.zeros(2, jnp.float32),
            "rewards": sizes,
            "costs": sizes,
        }
        return {self._group: state, **self._critic(net).init(net, key)}

    def track(self, net: Net, batch: Batch, rollout: Rollout) -> tuple[Params, MetricMeans]:
        """Move the multiplier by the episodes that have ended."""
        state, cost = dict(net.params[self._group]), batch.info[self.key]
        state["rewards"] = _including(state["rewards"], batch.reward)
        state["costs"] = _including(state["costs"], cost)
        rows = cost, rollout.first, batch.ended
        state["open"], totals = scan_streams(_summed, state["open"], rows, rollout)
        # Once the schedules have run out, time goes on at their mean pace.
        (before, rollouts), now = state["clock"], net.hyperparameters[PROGRESS]
        state["clock"] = jnp.stack([jnp.maximum(now, before), rollouts + (before < 1)])
        elapsed = jnp.where(before < 1, jnp.maximum(now - before, 0), 1 / rollouts)
        total, episodes = totals.sum(), batch.ended.sum(dtype=jnp.float32)
        gains = self.proportional_gain, self.integral_gain, self.derivative_gain
        state["multiplier"] = state["multiplier"].updated(
            total, episodes, self.limit, elapsed, gains
        )
        metrics: MetricMeans = {
            f"cost/{self.key}": Mean(total / jnp.maximum(episodes, 1), episodes),
            f"multiplier/{self.key}": _price(state).multiplier,
        }
        return {self._group: state}, metrics

    def shape_reward(self, net: Net, batch: Batch, reward: Array) -> Array:
        return self._critic(net).shape_reward(net, batch, reward)

    def prepare(self, net: Net, batch: Batch, key: Array) -> Batch:
        return self._critic(net).prepare(net, batch, key)

    def apply(self, phases: dict[str, Phase], net: Net) -> list[Phase]:
        return self._critic(net).apply(phases)

    def final_warnings(self, rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
        """Judged by the last evaluation, or else by the last tenth of training."""
        limit, name = self.cost_limits[self.key], f"cost/{self.key}"
        if (cost := rows[-1].get(f"eval/{name}")) is not None:
            where = "in the last evaluation"
        elif scored := [row for row in rows if name in row]:
            last, where = scored[-max(1, len(scored) // 10) :], "at the end of training"
            counts = [max(1, row["episode/count"]) for row in last]
            cost = sum(n * row[name] for n, row in zip(counts, last, strict=True)) / sum(counts)
        else:
            yield f"the limit on {self.key} had no effect, since no episode ended."
            return
        if cost > limit:
            yield (
                f"the limit on {self.key} is not met: an episode costs {cost:.4g} {where}, and "
                f"the limit is {limit:g}. Train for longer, or aim below the limit to leave a "
                "margin. If an evaluation was within it, run.best has that policy."
            )

    @property
    def _group(self) -> str:
        return f"cost_limit_{self.key}"

    def _critic(self, net: Net) -> Penalty:
        return penalty_class_for(net)(self.key, lambda net: _price(net.params[self._group]))


def _price(state: Params) -> Price:
    """The multiplier in real units. The controller's own is in typical rewards per typical cost."""
    reward, cost = (typical_reward(state[name][1]) for name in ("rewards", "costs"))
    return Price(jnp.exp(state["multiplier"].log_value) * reward / cost, cost)


def _including(sizes: tuple[RewardRange, RunningMeanStd], values: Array) -> Any:
    extent = sizes[0].including(values)
    return extent, including_rewards(sizes[1], extent.clipped(values), extent.shrinkage(sizes[0]))


def _summed(total: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
    """The cost of each open episode, and that of each one which has just ended.

    A resumed run starts new episodes, which must not inherit the cost of those left open.
    """
    cost, first, ended = row
    total = jnp.where(first, 0, total) + cost
    return jnp.where(ended, 0, total), jnp.where(ended, total, 0)
