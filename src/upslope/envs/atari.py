"""Atari games through ale-py, with the standard preprocessing (Mnih et al. 2015).

Rewards stay raw and a lost life ends nothing (Machado et al. 2018), so returns are game scores.
Stacking frames and clipping rewards are the agent's settings. This module imports no JAX.
"""

import functools
import importlib
import re
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

NAME = "atari"
"""The name under which a saved policy records this preprocessing."""
FRAME_STACK = 4
SIDE = 84
_MAX_STEPS = 27_000
_WIDTH = 160
SCREEN = 210, _WIDTH, 3
_MAX_NO_OPS = 30
_BATCH_SETTINGS = {
    *("game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode")
}
_LUMINANCE = np.array([0.2989, 0.5870, 0.1140], np.float32)


def is_named(env_id: str) -> bool:
    """Whether an id can be told to be ale-py's without importing it."""
    return bool(re.search(r"^(ale_py:)?ALE/|^ale_py:|NoFrameskip-v[04]$", env_id))


def registered(spec: Any) -> dict[str, Any]:
    """What an id's registration asks of the preprocessing.

    Every id has colour screens unless it says otherwise, so only another `obs_type` is a request.
    A NoFrameskip id leaves the skipping to preprocessing, by convention.
    """
    asked = {name: spec.kwargs[name] for name in spec.kwargs.keys() & {"obs_type", "frameskip"}}
    usual = {"obs_type": "rgb", "frameskip": 1 if "NoFrameskip" in spec.id else None}
    return {name: value for name, value in asked.items() if value != usual[name]}


def reads_ram(env_id: str, kwargs: Mapping[str, Any]) -> bool:
    """Whether a game's observations will be its RAM, and not its screen."""
    spec = gym.registry.get(env_id.rpartition(":")[2])
    usual = spec.kwargs.get("obs_type") if spec else "ram" * ("-ram" in env_id)
    return bool(kwargs.get("obs_type", usual) == "ram")


def make_game(make: Any, **kwargs: Any) -> Any:
    """A preprocessed game, unless its observations are its RAM."""
    ale_py = importlib.import_module("ale_py")
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # Or each game prints a banner.
    return make(**kwargs) if kwargs.get("obs_type") == "ram" else Atari(make, **kwargs)


class Atari(gym.Wrapper[Any, Any, Any, Any]):
    """Repeats each action, takes the brighter of the last two screens, and shrinks it.

    A pair as `frameskip` is a range to draw from, without its upper end, as in ale-py.
    """

    def __init__(
        self,
        make: Any,
        frameskip: int | Sequence[int] = 4,
        max_episode_steps: int = _MAX_STEPS,
        obs_type: str = "grayscale",
        **kwargs: Any,
    ) -> None:
        self.skips = tuple(frameskip) if isinstance(frameskip, list | tuple) else (frameskip,)
        counts = [("frameskip", x) for x in self.skips]
        for name, count in (*counts, ("max_episode_steps", max_episode_steps)):
            if not isinstance(count, int) or count < 1:
                raise ValueError(f"{name} must be a whole number from 1, not {count!r}")
        super().__init__(make(**kwargs, frameskip=1, obs_type=obs_type))
        shape = self.env.observation_space.shape or ()
        self.screen, self._in_colour = (*shape[:2], 3), len(shape) == 3
        self.observation_space = gym.spaces.Box(0, 255, (SIDE, SIDE, *shape[2:]), np.uint8)
        self._max_episode_steps, self._steps = max_episode_steps, 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        """Start a game and idle for up to 30 frames, so that starts differ."""
        screen, info = self.env.reset(seed=seed, options=options)
        self._steps = 0
        if isinstance(self.action_space, gym.spaces.Discrete):
            for _ in range(self.np_random.integers(1, _MAX_NO_OPS + 1)):
                screen, _, terminated, truncated, info = self.env.step(0)
                if terminated or truncated:
                    screen, info = self.env.reset(options=options)
        return shrink(screen, in_colour=self._in_colour), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        """Repeat an action, and sum its rewards."""
        total, screens = 0.0, []
        skips: Any = self.skips
        for _ in range(self.np_random.integers(*skips) if len(skips) > 1 else skips[0]):
            screen, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            screens.append(screen)
            if terminated or truncated:
                break
        frame = shrink(functools.reduce(np.maximum, screens[-2:]), in_colour=self._in_colour)
        self._steps += 1
        return frame, total, terminated, truncated or self._steps >= self._max_episode_steps, info


class AtariBatch(gym.vector.VectorEnv[Any, Any, Any]):
    """Games with the same frames as `Atari` gives, stepped in ale-py's own threads."""

    def __init__(self, settings: Mapping[str, Any], count: int, threads: int, first: int) -> None:
        self._games = importlib.import_module("ale_py.vector_env").AtariVectorEnv(
            num_envs=count,
            num_threads=min(count, threads),
            stack_num=1,
            noop_max=_MAX_NO_OPS,
            reward_clipping=False,
            use_fire_reset=False,
            **settings,
        )
        self.num_envs, self._first = count, first
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.DISABLED}

    @classmethod
    def like(cls, game: Atari) -> Callable[[int, int, int], "AtariBatch"] | None:
        """What makes a batch of a game, if that has the usual settings."""
        made_with = dict(game.env.spec.kwargs) if game.env.spec else {}
        settings = {name: made_with.pop(name) for name in made_with.keys() & _BATCH_SETTINGS}
        is_usual = made_with == {"frameskip": 1, "obs_type": "grayscale"} and game.skips == (4,)
        return functools.partial(cls, settings) if is_usual else None

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        seed = None if seed is None else seed + self._first
        frames, info = self._games.reset(seed=seed, options=options)
        return frames[:, 0], info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        frames, reward, terminated, truncated, info = self._games.step(actions)
        del info["env_id"]
        return frames[:, 0], reward, terminated, truncated, info


def is_screen(shape: tuple[int, ...]) -> bool:
    """Whether one observation has the shape of the console's own screen, in colour or grey."""
    return len(shape) >= 2 and shape[0] >= 210 and shape[1:] in ((_WIDTH,), (_WIDTH, 3))


def shrink(screens: Any, xp: ModuleType = np, *, in_colour: bool = False) -> Any:
    """Screens [..., H, 160] or [..., H, 160, 3] as frames [..., 84, 84], averaged by area.

    They are grey, unless they are wanted `in_colour`, on a last axis.
    """
    if in_colour:
        return xp.moveaxis(shrink(xp.moveaxis(screens, -1, -3), xp), -3, -1)
    if screens.shape[-1] == 3:
        screens = xp.round(screens @ _LUMINANCE)
    for _ in range(2):  # Rows, and then columns as rows.
        rows, shares = _overlaps(screens.shape[-2])
        lead = (None,) * (screens.ndim - 2)
        screens = (screens[..., rows, :] * shares[(*lead, ..., None)]).sum(-3).swapaxes(-1, -2)
    return xp.round(screens).astype(np.uint8)


@functools.cache
def _overlaps(size: int) -> tuple[NDArray[Any], NDArray[np.float32]]:
    """The old rows [taps, 84] that each new one covers, and its share from each."""
    edges = np.arange(SIDE + 1) * size / SIDE
    rows = edges[:-1].astype(int) + np.arange(-(-size // SIDE) + 1)[:, None]
    covered = np.minimum(rows + 1, edges[1:]) - np.maximum(rows, edges[:-1])
    shares = (covered.clip(0) * SIDE / size).astype(np.float32)
    used = shares.any(axis=1)
    return rows.clip(max=size - 1)[used], shares[used]
