"""A PettingZoo game as one Gymnasium environment, in the form that `core/game.py` describes."""

import copy
import math
from typing import Any

import numpy as np

from upslope.core.errors import UpslopeError, brief, wrap_user_error
from upslope.core.game import (
    ACTS,
    DECISIONS,
    HAS_ACTED,
    INFO,
    OBSERVATION,
    RETURN,
    STATE,
    TERMINATED,
    TRUNCATED,
)
from upslope.core.masks import mask_in
from upslope.core.spaces import Space
from upslope.envs.games.lineup import Seating
from upslope.envs.games.pettingzoo import Turn, adapter_for
from upslope.envs.sync_vector import as_flag, as_reward
from upslope.envs.wrappers import innermost, layers

_NO_FAULT = np.zeros(1, np.int32)


class JointEnv:
    """A PettingZoo game as one environment, whose step is a move by every agent that is to act.

    Fixed agents are played here. Their parts of the joint action are ignored, as are those of
    agents that are not to act.
    """

    def __init__(self, env: Any, seating: Seating) -> None:
        self.env, self.unwrapped, self._seating = env, innermost(env), seating
        self.observation_space, self.action_space = (x.gym for x in seating.spaces)
        self.metadata = getattr(env, "metadata", {})
        self._names = seating.game.agents
        self._places, self._scored = {x: i for i, x in enumerate(seating.ids)}, seating.scored
        whole: Any = self.observation_space
        self._game = adapter_for(env, STATE in whole.spaces)
        self._layouts = seating.mask_layouts()
        self._blank = {x: _blank(whole[OBSERVATION][x]) for x in seating.game.learners}
        self._faults = dict.fromkeys(whole["fault"].spaces, _NO_FAULT)
        self._policies = {x: copy.copy(y.source) for x, y in seating.players.items() if y.is_policy}
        self._random = np.random.default_rng()

    def reset(self, *, seed: int | None = None, **options: Any) -> tuple[Any, dict[str, Any]]:
        turn = self._game.reset(**options, **({} if seed is None else {"seed": seed}))
        self._random = self._random if seed is None else np.random.default_rng([seed, 1])
        for policy in self._policies.values():
            policy.reset(int(self._random.integers(2**31)))
        count, self._moves = len(self._names), 0
        self._observations, self._infos = dict(self._blank), dict[str, Any]()
        self._rewards, self._totals = np.zeros((2, count))
        self._decisions, self._living, self._ended = np.zeros(count, int), set[int](), set[int]()
        obs, _, *_, info = self._read(turn)
        if not self._to_act:
            raise UpslopeError("no agent is in `agents` after reset, so there is nobody to act.")
        return obs, info

    def step(self, joint: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions, players = {}, self._seating.players
        for i in self._to_act:
            name = self._names[i]
            actions[self._seating.ids[i]] = (
                self._fixed_action(i) if name in players else joint[name]
            )
            self._rewards[i] = 0
            self._decisions[i] += 1
        self._moves += 1
        try:
            turn = self._game.step(actions)
        except UpslopeError:
            raise
        except Exception as error:
            error.add_note(f"The actions were {brief(actions)}.")
            raise
        return self._read(turn)

    def action_masks(self) -> dict[str, Any] | None:
        """The masks of the agents that the joint action controls, or `None` if there are none."""
        masks = {
            name: self._layouts[name].nested(flat)
            for name, flat in self._masks.items()
            if name not in self._seating.players
        }
        return dict.fromkeys(self._names) | masks if self._masks else None

    def get_wrapper_attr(self, name: str) -> Any:
        return self.action_masks if name == "action_masks" else getattr(self._owner(name), name)

    def set_wrapper_attr(self, name: str, value: Any) -> None:
        setattr(self._owner(name), name, value)

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _owner(self, name: str) -> Any:
        """PettingZoo's wrappers pass on reading an attribute, and not setting it."""
        candidates = *layers(self.env), self.unwrapped
        return next((x for x in candidates if name in dir(x)), self.env)

    def _read(self, turn: Turn) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """What the joint `step` returns after a turn."""
        flags, paid = np.zeros((4, len(self._names)), np.int32), np.zeros(len(self._names))
        self._masks: dict[str, Any] = {}
        self._to_act: list[int] = []
        present = dict.fromkeys([*turn.to_act, *turn.observations, *turn.rewards])
        for agent in (x for x in turn.to_act if x not in self._places):
            raise UpslopeError(f"{agent} is in the game, and not in its possible_agents. Add it.")
        for agent in (x for x in present if x in self._places):
            try:
                self._read_agent(turn, agent, flags, paid)
            except UpslopeError as error:
                raise UpslopeError(f"{agent}: {error}") from None
        living = {self._places.get(agent) for agent in turn.living}
        for i in self._living - living - self._ended:
            raise UpslopeError(
                f"{self._names[i]} has left `agents`, and was neither terminated nor truncated."
            )
        self._living.update(self._to_act)
        self._rewards += paid
        self._totals += paid
        flags[HAS_ACTED] = self._decisions > 0
        rewards, totals = self._rewards.astype(np.float32), self._totals.astype(np.float32)
        obs = self._seating.game.observation(
            self._observations, rewards, flags, totals, self._faults, turn.state
        )
        returns = dict(zip(self._names, self._totals.tolist(), strict=True))
        for agent, unread in turn.unread.items():  # An evaluation may cut the episode here.
            returns[str(agent)] += unread
        info = {
            RETURN: returns,
            DECISIONS: dict(zip(self._names, self._decisions.tolist(), strict=True)),
            INFO: self._infos,
        }
        is_over = not self._to_act
        is_truncated = is_over and bool(flags[TRUNCATED].any())
        reward = float(paid[self._scored].sum()) / len(self._scored)
        return obs, reward, is_over and not is_truncated, is_truncated, info

    def _read_agent(self, turn: Turn, agent: Any, flags: Any, paid: Any) -> None:
        i = self._places[agent]
        name = self._names[i]
        terminated = as_flag(turn.terminations.get(agent))
        truncated = as_flag(turn.truncations.get(agent))
        acts = agent in turn.to_act and not (terminated or truncated)
        if i in self._ended:
            if acts:
                raise UpslopeError("it has ended, and is back. Give a newcomer a name of its own.")
            return
        paid[i] = reward = as_reward(turn.rewards.get(agent, 0))
        if not math.isfinite(reward):
            raise UpslopeError(f"the reward is {reward}.")
        if agent in turn.observations:
            self._observations[name] = turn.observations[agent]
        elif acts or (truncated and not terminated):
            raise UpslopeError("it has no observation, which it needs to act or at a time limit.")
        self._infos[name] = turn.infos.get(agent)
        if acts:
            flags[ACTS, i] = True
            self._to_act.append(i)
        elif terminated or truncated:
            flags[TERMINATED, i], flags[TRUNCATED, i] = terminated, truncated
            self._ended.add(i)
        if acts or truncated:
            self._read_mask(name, acts=acts)

    def _read_mask(self, name: str, *, acts: bool) -> None:
        layout = self._layouts[name]
        given = mask_in(self._infos[name], self._observations.get(name))
        if layout.size and given is not None:
            if not layout.nothing_legal(flat := layout.read(given)).any():
                self._masks[name] = flat
            elif acts:
                raise UpslopeError("it is to act, and its mask leaves no legal action.")

    def _fixed_action(self, i: int) -> Any:
        """The action of a fixed agent. Its player sees the opening too, for its memory."""
        name = self._names[i]
        player, layout = self._seating.players[name], self._layouts[name]
        obs, mask, space = self._observations[name], self._masks.get(name), layout.action
        try:
            if player.is_policy:
                nested = True if mask is None else layout.nested(mask)
                reward = self._rewards[i]
                policy = self._policies[name]
                action = policy.act(obs, mask=nested, sample=player.sample, reward=reward)
            elif callable(player.source):
                action = player.source(obs)
                internal = space.map(lambda leaf, x: leaf.from_env(x, ()), action)
                if mask is not None and layout.rules_out(mask, internal):
                    raise UpslopeError(f"it chose {brief(action)}, which the mask rules out.")
        except Exception as error:
            raise UpslopeError(str(wrap_user_error(f"The player of {name}", error))) from error
        if isinstance(player.source, str) or self._moves < self._seating.opening_moves:
            legal = layout.read(mask)[None]
            return space.unbatch(space.to_env(layout.drawn(2.0 * legal, self._random.random)))[0]
        return action


def _blank(space: Any) -> Any:
    """A valid observation, for an agent that has not yet appeared."""
    return Space(space, "observation").map(
        lambda leaf: np.clip(np.zeros(leaf.shape), leaf.low, leaf.high).astype(leaf.dtype)
    )
