"""Multi-agent games whose streams are known. An observation is [time, the agent's place]."""

import contextlib
from unittest import mock

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

import upslope as up
from upslope.runners.streams import Streams

SEEN, CHOICES = spaces.Box(0, 99, (2,)), spaces.Discrete(3)


class _Spaces:
    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012
    render_mode = "rgb_array"

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return CHOICES

    def observe(self, agent):
        return np.array([self.time, self.possible_agents.index(agent)], np.float32)

    def render(self):
        return np.full((8, 8, 3), 20 * self.time, np.uint8)


class Crowd(_Spaces, ParallelEnv):
    """Each agent acts from one time until another, for 1 a step. The last meets a time limit."""

    def __init__(self, lives=((0, 2), (0, 4), (1, 5)), render_mode=None):
        self.lives = {f"ant_{i}": life for i, life in enumerate(lives)}
        self.possible_agents = list(self.lives)

    def reset(self, seed=None, options=None):
        self.time = 0
        self.agents = [agent for agent, (start, _) in self.lives.items() if not start]
        return {x: self.observe(x) for x in self.agents}, {x: self.info() for x in self.agents}

    def info(self):
        return {"action_mask": np.arange(3) != self.time % 3, "time": self.time}

    def step(self, actions):
        assert sorted(actions) == self.agents
        assert self.time % 3 not in actions.values(), "a masked action was taken"
        self.time += 1
        shown = [x for x, (start, end) in self.lives.items() if start <= self.time <= end]
        self.agents = [x for x in shown if self.time < self.lives[x][1]]
        last = self.possible_agents[-1]
        return (
            {x: self.observe(x) for x in shown},
            {x: float(x in actions) for x in shown},
            {x: x not in self.agents and x != last for x in shown},
            {x: x not in self.agents and x == last for x in shown},
            {x: self.info() for x in shown},
        )


class JaxCrowd(_Spaces, up.JaxGame):
    def __init__(self, lives=((0, 2), (0, 4), (1, 5))):
        self.lives = {f"ant_{i}": life for i, life in enumerate(lives)}
        self.possible_agents = list(self.lives)

    def shown(self, time):
        observations = {x: jnp.array([time, i], float) for i, x in enumerate(self.lives)}
        info = {"action_mask": jnp.arange(3) != time % 3, "time": time}
        return observations, dict.fromkeys(self.lives, info)

    def reset(self, key):
        return jnp.int32(0), *self.shown(0)

    def to_act(self, state):
        return {x: state >= start for x, (start, _) in self.lives.items()}

    def step(self, key, state, actions):
        (observations, infos), last = self.shown(state + 1), self.possible_agents[-1]
        ended = {x: state + 1 >= end for x, (_, end) in self.lives.items()}
        terminations = {x: y & (x != last) for x, y in ended.items()}
        truncations = {x: y & (x == last) for x, y in ended.items()}
        return state + 1, observations, self.to_act(state), terminations, truncations, infos


class Turns(_Spaces, AECEnv):
    """Agents move in an `order`, and whoever moves last wins. Each move costs all a `toll`."""

    possible_agents = ["x", "o"]  # noqa: RUF012

    def __init__(self, order="xox", toll=0.0, is_cut_short=False, render_mode=None):
        super().__init__()
        self.order, self.toll, self.is_cut_short = order, toll, is_cut_short

    def reset(self, seed=None, options=None):
        self.time, self.agents, self.agent_selection = 0, ["x", "o"], self.order[0]
        self.rewards, self._cumulative_rewards = (dict.fromkeys("xo", 0.0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys("xo", False) for _ in range(2))
        self.infos = {agent: {} for agent in "xo"}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            return self._was_dead_step(action)
        self._cumulative_rewards[mover], self.time = 0.0, self.time + 1
        self.rewards = dict.fromkeys("xo", -self.toll)
        if self.time < len(self.order):
            self.agent_selection = self.order[self.time]
        elif self.is_cut_short:
            self.truncations = dict.fromkeys("xo", True)
        else:
            self.terminations = dict.fromkeys("xo", True)
            self.rewards = {x: (1 if x == self.winner(action) else -1) - self.toll for x in "xo"}
        return self._accumulate_rewards()

    def winner(self, action):
        return self.agent_selection


class LastWord(Turns):
    """X wins only if its last action is 2."""

    def winner(self, action):
        return "x" if action == 2 else "o"


class Differ(_Spaces, ParallelEnv):
    """Two agents see a constant, and each gets 1 if their binary actions differ."""

    possible_agents = ["left", "right"]  # noqa: RUF012

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.zeros(2, np.float32)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {x: self.observe(x) for x in self.agents}, {}

    def step(self, actions):
        (observations, _), self.agents = self.reset(), []
        values = float(actions["left"] != actions["right"]), True, False, {}
        return observations, *(dict.fromkeys(actions, x) for x in values)


class Anonymous(Differ):
    """Its own "agent_id", which is the same for both, takes the place of a team's."""

    def observation_space(self, agent):
        return spaces.Dict(agent_id=spaces.Discrete(2))

    def observe(self, agent):
        return {"agent_id": 0}


class Signal(ParallelEnv):
    """Unequal, nested spaces. Only the speaker, and the state, see the sign that pays both."""

    possible_agents, metadata = ["speaker", "pusher"], {}
    state_space = spaces.Box(-1, 1, (1,))

    def observation_space(self, agent):
        heard = spaces.Dict(word=spaces.Discrete(3), note=spaces.Box(0, 1, (2,)))
        return spaces.Box(-1, 1, (1,)) if agent == "speaker" else heard

    def action_space(self, agent):
        return spaces.Discrete(2) if agent == "speaker" else spaces.Box(-2, 2, (1,))

    def state(self):
        return np.array([self.sign], np.float32)

    def shown(self, word):
        return {"speaker": self.state(), "pusher": {"word": word, "note": np.zeros(2, np.float32)}}

    def reset(self, seed=None, options=None):
        self.random = self.random if seed is None else np.random.default_rng(seed)
        self.agents, self.time = list(self.possible_agents), 0
        self.sign = self.random.choice([-1, 1])
        return self.shown(2), {}

    def step(self, actions):
        self.time += 1
        is_over = self.time == 2
        self.agents = [] if is_over else self.agents
        values = is_over * self.sign * float(actions["pusher"][0]) / 2, is_over, False, {}
        return self.shown(actions["speaker"]), *(dict.fromkeys(actions, x) for x in values)


class Alone(ParallelEnv):
    """A Gymnasium environment as a game of one."""

    possible_agents, metadata = ["me"], {}

    def __init__(self, make=lambda: gym.make("CartPole-v1")):
        self.env = make()

    def observation_space(self, agent):
        return self.env.observation_space

    def action_space(self, agent):
        return self.env.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["me"]
        return tuple({"me": x} for x in self.env.reset(seed=seed, options=options))

    def step(self, actions):
        result = self.env.step(actions["me"])
        self.agents = [] if result[2] or result[3] else self.agents
        return tuple({"me": x} for x in result)


def first_legal(obs):
    """A script for `Crowd`, in NumPy or JAX."""
    return (obs[0] % 3 == 0).astype(int)


@contextlib.contextmanager
def rollouts():
    """A list that gains each rollout that a team learns from."""
    seen, take = [], Streams.take

    def noted(self):
        seen.append(take(self))
        return seen[-1]

    with mock.patch.object(Streams, "take", noted):
        yield seen


def rows_in(seen):
    """The distinct (place, time, reward, next time, first, terminated, truncated)."""
    rows = set()
    for x in seen:
        obs, after = (y["observation"] if isinstance(y, dict) else y for y in (x.obs, x.next_obs))
        columns = obs[..., 1], obs[..., 0], x.reward, after[..., 0], x.first
        flat = jax.tree.map(lambda y: y.ravel().tolist(), (*columns, x.terminated, x.truncated))
        rows |= set(zip(*flat, strict=True))
    return sorted(rows)
