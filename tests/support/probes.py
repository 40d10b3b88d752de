"""Environments with known answers, each written for Gymnasium and, separately, for JAX."""

import functools

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import upslope as up
from tests.support.strategies import EVERY_KIND

UNIT = spaces.Box(-np.inf, np.inf, (1,))


class Constant(gym.Env):
    """Pays 1 for ever. Every `limit` steps it raises the flags named in `ending`."""

    observation_space, action_space = UNIT, spaces.Discrete(2)

    def __init__(self, limit=5, ending=("truncated",)):
        self.limit, self.ending = limit, ending

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def observe(self):
        return np.zeros(1, np.float32)

    def pay(self, action):
        return 1.0

    def step(self, action):
        self.time += 1
        flags = [self.time == self.limit and x in self.ending for x in ("terminated", "truncated")]
        return self.observe(), self.pay(action), *flags, {}


class JaxConstant(up.JaxEnv):
    observation_space, action_space = UNIT, spaces.Discrete(2)

    def __init__(self, limit=5, ending=("truncated",)):
        self.limit, self.ending = limit, ending

    def reset(self, key):
        return 0, self.observe(0), {}

    def observe(self, time):
        return jnp.zeros(1)

    def pay(self, time, action):
        return 1.0

    def step(self, key, state, action):
        time = state + 1
        flags = [(time == self.limit) & (x in self.ending) for x in ("terminated", "truncated")]
        return time, self.observe(time), self.pay(time, action), *flags, {}


class Counter(Constant):
    """Shows the steps taken in the episode."""

    def observe(self):
        return np.array([self.time], np.float32)


class JaxCounter(JaxConstant):
    def observe(self, time):
        return jnp.array([time], jnp.float32)


class Lottery(Constant):
    """Shows noise and pays for matching its sign, so every random stream matters."""

    def observe(self):
        self.last, self.shown = getattr(self, "shown", 0), self.np_random.normal()
        return np.array([self.shown], np.float32)

    def pay(self, action):
        return float(action == (self.last > 0))


class Track(gym.Env):
    """Deterministic, with nesting, masks, both kinds of ending and an info. All sums are exact."""

    observation_space = spaces.Dict(
        [("place", spaces.Box(-8, 8, (1,))), ("clock", spaces.Discrete(8, start=1))]
    )
    action_space = spaces.Dict(move=spaces.Discrete(3, start=-1), tip=spaces.Box(0, 4, (1,)))

    def reset(self, *, seed=None, options=None):
        self.place, self.time = 0, 0
        return self.show()

    def show(self):
        obs = {"place": np.array([self.place], np.float32), "clock": self.time + 1}
        return obs, {"action_mask": [self.place > -1, True, True], "place": self.place}

    def step(self, action):
        assert self.action_space.contains(action)
        move, tips = self.read(action, self.place)
        self.place += int(move)
        self.time += 1
        assert self.place >= -1, "a masked move was taken"
        obs, info = self.show()
        return obs, self.place + float(tips), self.place == 2, self.time == 7, info

    def read(self, action, place):
        return action["move"], action["tip"][0] > 2


class JaxTrack(up.JaxEnv):
    observation_space, action_space = Track.observation_space, Track.action_space

    def reset(self, key):
        return (0, 0), *self.show(0, 0)

    def show(self, place, time):
        obs = {"place": jnp.array([place]), "clock": time + 1}
        return obs, {"action_mask": jnp.array([place > -1, True, True]), "place": place}

    def step(self, key, state, action):
        move, tips = self.read(action, state[0])
        place, time = state[0] + move, state[1] + 1
        obs, info = self.show(place, time)
        return (place, time), obs, place + tips, place == 2, time == 7, info

    read = Track.read


class CueAndRecall(up.JaxEnv):
    """Shows a cue, then nothing for `delay` steps, then pays 1 for naming it. Chance is 0.5."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def __init__(self, delay=5):
        self.delay = delay

    def reset(self, key):
        cue = jax.random.randint(key, (), 0, 2)
        return (cue, 0), jnp.array([2.0 * cue - 1, 0]), {}

    def step(self, key, state, action):
        cue, time = state
        asked = time == self.delay
        obs = jnp.array([0.0, time + 1 == self.delay])
        return (cue, time + 1), obs, asked & (action == cue), asked, False, {}


class Everything(gym.Env):
    """Every kind of leaf, in the observation and in the action, with an image and a mask."""

    def __init__(self):
        image = spaces.Box(0, 255, (2, 6, 5), np.uint8)
        self.observation_space = spaces.Tuple([EVERY_KIND, image])
        self.action_space = spaces.Dict(rest=EVERY_KIND, pick=spaces.Discrete(3, start=5))
        self.mask = {"pick": [1, 0, 1], "rest": {"z": [None] * 11, "a/b": {2: None}}}
        self.mask["rest"]["a"] = {"b": (None, None)}

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {"action_mask": self.mask}

    def step(self, action):
        assert self.action_space.contains(action)
        assert action["pick"] != 6
        self.time += 1
        info = {"action_mask": self.mask}
        return self.observation_space.sample(), float(action["pick"]), False, self.time == 3, info


class _SignOfABox:
    action_space = spaces.Box(-1, 1, (1,))

    def step(self, *arguments):
        return super().step(*arguments[:-1], 1 * (arguments[-1][0] > 0))


class _TrackOfChoices:
    action_space = spaces.Dict(move=spaces.Discrete(3, start=-1), tip=spaces.Discrete(2))

    def show(self, *arguments):
        obs, info = super().show(*arguments)
        return obs, {**info, "action_mask": {"move": info["action_mask"], "tip": None}}

    def read(self, action, place):
        return action["move"], action["tip"] == 1


class _TrackOfBoxes:
    action_space = spaces.Dict(move=spaces.Box(-3, 3, ()), tip=spaces.Box(0, 4, (1,)))

    def show(self, *arguments):
        obs, info = super().show(*arguments)
        return obs, {"place": info["place"]}

    def read(self, action, place):
        move = 1 * (action["move"] > 1) - 1 * ((action["move"] < -1) & (place > -1))
        return move, action["tip"][0] > 2


class _EveryChoice:
    def __init__(self):
        super().__init__()
        rest = spaces.Tuple([spaces.MultiDiscrete([[2], [3]]), spaces.MultiBinary(2)])
        self.action_space = spaces.Dict(rest=rest, pick=spaces.Discrete(3, start=5))
        self.mask = {"pick": [1, 0, 1], "rest": None}


class _EveryBox:
    def __init__(self):
        super().__init__()
        rest = spaces.Tuple([spaces.Box(-5, 100, (2, 2), np.float64), spaces.Box(3, 3, (1,))])
        self.action_space, self.mask = spaces.Dict(rest=rest, pick=spaces.Box(0, 1, ())), None


@functools.cache
def fitted(env, actions):
    """A probe for an agent whose `actions` must all be "choices" or all "boxes"; or "any"."""
    if isinstance(env, str):
        return "Pendulum-v1" if actions == "boxes" else env
    if env in (Track, JaxTrack):
        changes = {"choices": _TrackOfChoices, "boxes": _TrackOfBoxes}
    elif env is Everything:
        changes = {"choices": _EveryChoice, "boxes": _EveryBox}
    else:
        changes = {"boxes": _SignOfABox}
    return type(env.__name__, (changes[actions], env), {}) if actions in changes else env


class Meters(gym.Env):
    """Readings as a plant gives them: 64 bits, an offset, a constant, a rare alarm, and frames."""

    observation_space = spaces.Dict(
        meters=spaces.Box(-np.inf, np.inf, (4,), np.float64),
        count=spaces.Box(0, 10**9, (1,), np.int64),
        flags=spaces.MultiBinary(2),
        film=spaces.Box(0, 1, (2, 4, 4, 1)),
    )
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, site="north", gain=1.0):
        self.gain = gain if site == "north" else -gain

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def observe(self):
        self.level, alarm = self.np_random.normal(), self.np_random.random() < 0.004
        return {
            "meters": np.array([self.level, 1e5 + self.np_random.normal(), 20.0, alarm]),
            "count": np.array([10**6 + 100 * self.time]),
            "flags": np.array([self.time % 2, 0], np.int8),
            "film": self.np_random.random((2, 4, 4, 1), np.float32),
        }

    def step(self, action):
        reward, self.time = self.gain * self.level * float(action[0]), self.time + 1
        return self.observe(), reward, False, self.time == 20, {}
