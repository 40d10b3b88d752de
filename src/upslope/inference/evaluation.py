"""How to evaluate, and what an evaluation found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from upslope.config.fields import Config, setting
from upslope.core.errors import UpslopeError
from upslope.core.game import DECISIONS, INFO, OUTCOMES, RETURN, Game, is_zero_sum, outcomes
from upslope.core.observation_keys import Key

SUCCESS_KEYS = "is_success", "success"


@dataclass(frozen=True, kw_only=True)
class EvalOptions(Config):
    """How to evaluate."""

    episodes: int = setting(100, "Episodes to play.", least=1, most=10_000_000)
    seed: int = setting(0, "Seed of the episodes.", least=0)
    sample: bool = setting(False, "Sample actions instead of acting greedily.")
    max_episode_steps: int | None = setting(None, "Truncate episodes at this length.", least=1)
    compiled: bool | None = setting(False, "Play on the environment's JAX port.")
    costs: tuple[Key, ...] = setting((), "Keys of each step's info to sum over each episode.")
    opening_moves: int = setting(0, "In a game, the first moves that are made at random.", least=0)


class Setting(NamedTuple):
    """All that decides which episodes are played."""

    env: Any
    env_kwargs: Mapping[str, Any] | None
    reset_options: Mapping[str, Any] | None
    options: EvalOptions


class PlayedEpisode(NamedTuple):
    total_reward: float
    length: int
    info: dict[str, float]
    costs: NDArray[np.float64]


@dataclass(frozen=True)
class Evaluation:
    """The raw return and the length of each episode."""

    returns: NDArray[np.float64]
    lengths: NDArray[np.int64]
    info: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    """Each number in the episodes' last `info`. It is NaN for an episode that lacks it."""
    costs: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    """For each key that was asked for, each episode's sum."""
    first_episode: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    """The first episode's observations, actions and rewards by step, apart from large arrays."""
    setting: Setting | None = None
    """With which `report` plays the same episodes. A pickled copy loses it."""
    agents: dict[str, "Evaluation"] = field(default_factory=dict)
    """In a game, each agent's returns, decisions and last `info`. `returns` is then their mean,
    over those that are not `Fixed`."""
    outcomes: NDArray[np.float64] | None = None
    """For an agent of a game: 1, 0 or -1, as its return was above, at or below the agents' mean."""

    @property
    def mean(self) -> float:
        """The mean return."""
        return float(self.returns.mean())

    @property
    def wins(self) -> float:
        """For an agent of a game, the share of episodes that it won."""
        return self._share("wins")

    @property
    def draws(self) -> float:
        """The share that it drew."""
        return self._share("draws")

    @property
    def losses(self) -> float:
        """The share that it lost."""
        return self._share("losses")

    def _share(self, name: str) -> float:
        if self.outcomes is None:
            raise UpslopeError(f'Only an agent of a game has {name}, as in agents["player_0"].')
        return float(np.mean(self.outcomes == OUTCOMES[name]))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "setting": None}

    def __repr__(self) -> str:
        return f"Evaluation(mean={self.mean:.6g}, episodes={len(self.returns)})"


def evaluation_of(
    played: Sequence[PlayedEpisode], costs: Sequence[str], first_episode: dict[str, Any]
) -> Evaluation:
    """The `Evaluation` of some episodes, whose sums of `info` values are those of `costs`."""
    names = dict.fromkeys(name for episode in played for name in episode.info)
    return Evaluation(
        np.array([x.total_reward for x in played], np.float64),
        np.array([x.length for x in played], np.int64),
        {name: np.array([x.info.get(name, np.nan) for x in played]) for name in names},
        {key: np.array([x.costs[i] for x in played]) for i, key in enumerate(costs)},
        first_episode,
    )


def by_agent(joint: Evaluation, game: Game) -> Evaluation:
    """An evaluation of a game's joint environment, with its info shared out to `agents`."""
    if not len(joint.returns):
        return joint
    returns = np.stack([joint.info[f"{RETURN}/{agent}"] for agent in game.agents], axis=-1)
    agents, results = {}, outcomes(returns)
    for i, agent in enumerate(game.agents):
        lengths, own = joint.info[f"{DECISIONS}/{agent}"].astype(np.int64), f"{INFO}/{agent}/"
        info = {x.removeprefix(own): y for x, y in joint.info.items() if x.startswith(own)}
        agents[agent] = Evaluation(returns[:, i], lengths, info, outcomes=results[:, i])
    return replace(joint, info={}, first_episode={}, agents=agents)


def by_metric(result: Evaluation) -> dict[str, NDArray[np.float64]]:
    """Each quantity with one value per episode, under the name that metrics give it."""
    returns = np.array([own.returns for own in result.agents.values()]).T
    contestants = result.agents if is_zero_sum(returns) else {}
    return {
        "return": result.returns,
        "length": result.lengths.astype(np.float64),
        **{f"info/{name}": values for name, values in result.info.items()},
        **{f"cost/{key}": values for key, values in result.costs.items()},
        **{f"return/{agent}": own.returns for agent, own in result.agents.items()},
        **{
            f"{name}/{agent}": np.asarray(own.outcomes == value, np.float64)
            for agent, own in contestants.items()
            for name, value in OUTCOMES.items()
        },
    }
