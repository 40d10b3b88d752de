"""PettingZoo's two interfaces, parallel and turn by turn (AEC), behind one."""

import copy
import importlib.util
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from upslope.core.errors import UpslopeError, brief
from upslope.core.extras import import_extra
from upslope.envs.sync_vector import as_reward
from upslope.envs.vector_env import unpack_reset, unpack_step


class Turn(NamedTuple):
    """What a game shows after a reset or a step. Each mapping is by agent, and may lack some."""

    observations: Mapping[Any, Any]
    rewards: Mapping[Any, Any]
    terminations: Mapping[Any, Any]
    truncations: Mapping[Any, Any]
    infos: Mapping[Any, Any]
    to_act: Sequence[Any]
    living: Sequence[Any]
    state: Any
    unread: Mapping[Any, Any]
    """Rewards that agents will be shown at their next turn."""


class Parallel:
    """All living agents act at once."""

    def __init__(self, env: Any, reads_state: bool) -> None:
        self.env, self._reads_state = env, reads_state

    def reset(self, **arguments: Any) -> Turn:
        observations, infos = unpack_reset(self.env.reset(**arguments))
        return self._turn(observations, {}, {}, {}, infos or {})

    def step(self, actions: Mapping[Any, Any]) -> Turn:
        turn = self._turn(*unpack_step(self.env.step(actions)))
        for name in ("rewards", "terminations", "truncations"):
            for agent in actions.keys() - getattr(turn, name).keys():
                raise UpslopeError(
                    f"{agent} acted, and is missing from the {name} of that step. Each dict must "
                    "hold every agent that acted, even one that has just ended."
                )
        return turn

    def _turn(self, *values: Any) -> Turn:
        for name, value in zip(Turn._fields, values, strict=False):
            if not isinstance(value, Mapping):
                raise UpslopeError(f"{name} must be a dict by agent, not {brief(value)}.")
        living = list(self.env.agents)
        return Turn._make([*values, living, living, self._state(), {}])

    def _state(self) -> Any:
        return copy.deepcopy(self.env.state()) if self._reads_state else None


class TurnByTurn(Parallel):
    """One agent acts at a time. The turns on which ended agents learn their fate are taken here."""

    def reset(self, **arguments: Any) -> Turn:
        self.env.reset(**arguments)
        self._unread = defaultdict[Any, float](float)
        self._collect_rewards()
        others = {agent: copy.deepcopy(self.env.observe(agent)) for agent in self.env.agents}
        turn = self._next_decision()
        return turn._replace(observations={**others, **turn.observations})

    def step(self, actions: Mapping[Any, Any]) -> Turn:
        self.env.step(*actions.values())
        self._collect_rewards()
        return self._next_decision()

    def _collect_rewards(self) -> None:
        for agent, reward in self.env.rewards.items():
            self._unread[agent] += as_reward(reward)

    def _check_reward(self, agent: Any, shown: Any) -> None:
        paid = self._unread.pop(agent, 0.0)
        if abs(as_reward(shown) - paid) > 1e-4 * max(1, abs(paid)):
            raise UpslopeError(
                f"{agent}: last() gives the reward {shown}, and `rewards` add up to {paid} since "
                "its last turn. In step, set the mover's _cumulative_rewards to 0, set `rewards` "
                "for every agent, and then call _accumulate_rewards()."
            )

    def _next_decision(self) -> Turn:
        env, state, seen = self.env, self._state(), dict[Any, Any]()
        to_act: list[Any] = []
        while not to_act and (living := list(env.agents)):
            if (agent := env.agent_selection) in seen:
                raise UpslopeError(
                    f"{agent} has ended, and its turn comes again after step(None). Begin step "
                    "with `return self._was_dead_step(action)` for an agent that has ended, and "
                    "never select one that has left."
                )
            obs, *rest = env.last()
            self._check_reward(agent, rest[0])
            if rest[1] or rest[2]:
                seen[agent] = copy.deepcopy(obs), *rest  # Observing another may reuse the array.
                env.step(None)
            else:
                seen[agent], to_act = (obs, *rest), [agent]
        columns = [{agent: x[i] for agent, x in seen.items()} for i in range(5)]
        unread = {agent: x for agent, x in self._unread.items() if agent in living}
        return Turn._make([*columns, to_act, living, state, unread])


def has_agents(env: Any) -> bool:
    """Whether an environment has PettingZoo's form, in which spaces are asked for by agent."""
    is_by_agent = callable(getattr(env, "action_space", None))
    return is_by_agent and not {"possible_agents", "agents", "num_agents"}.isdisjoint(dir(env))


def adapter_for(env: Any, reads_state: bool) -> Parallel:
    return (TurnByTurn if hasattr(env, "agent_iter") else Parallel)(env, reads_state)


def agents_of(env: Any) -> list[Any]:
    """`possible_agents`; or where a game leaves that out, those of a first episode."""
    if not hasattr(env, "possible_agents"):
        env.reset(seed=0)
        return list(env.agents)
    return list(env.possible_agents)


def registered(env_id: str) -> Callable[..., Any] | None:
    """What makes the game of a PettingZoo id, in its parallel form if it has one."""
    if "/" not in env_id or not importlib.util.find_spec("pettingzoo"):
        return None
    library = import_extra("pettingzoo", "pettingzoo", env_id)
    for kind in ("parallel", "aec"):
        if spec := getattr(library, f"{kind}_registry", {}).get(env_id):
            return partial(library.make, kind, spec)  # A worker's registry may lack the id.
    return None
