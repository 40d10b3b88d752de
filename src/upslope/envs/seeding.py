"""Seeding each of an environment's successive episodes, so that all policies meet the same ones.

Some environments take a seed as the sign to go back to their first test case. Those get only one.
"""

import pickle
import random
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import jax
import numpy as np

from upslope.envs.vector_env import unpack_reset
from upslope.envs.wrappers import innermost, state_of

_GENERATORS = np.random.Generator, np.random.RandomState, random.Random, gym.Env
_CONFIRMATIONS = 8


class Seeding:
    """Resets an environment with a seed for each episode.

    A later episode gets its seed through `np_random` alone, unless more needs seeding.
    """

    def __init__(self, env: Any) -> None:
        self._env, self._inner = env, innermost(env)
        self._passes_seeds: bool | None = None
        """Whether later episodes call `reset(seed=)`. `None` until the second episode shows it."""
        self._has_other_generators = False
        self._first_seed, self._first = 0, dict[str, Any]()

    def reset(self, seed: int, is_first: bool) -> Any:
        """What the environment's `reset` returns for the first episode, or for the next."""
        if is_first:
            return self._begin(seed)
        if self._passes_seeds is None:
            return self._second(seed)
        if self._passes_seeds:
            return self._env.reset(seed=seed)
        if isinstance(self._inner, gym.Env):
            gym.Env.reset(self._inner, seed=seed)
        return self._env.reset()

    def _begin(self, seed: int) -> Any:
        result, uses_globals = _watching_globals(lambda: self._env.reset(seed=seed))
        self._first_seed, self._first = seed, self._start(result)
        self._has_other_generators = uses_globals or _holds_generator(self._inner)
        is_seeded = getattr(self._inner, "_np_random_seed", None) == seed
        self._passes_seeds = False if is_seeded and not self._has_other_generators else None
        return result

    def _second(self, seed: int) -> Any:
        """Start the second episode, and find out whether a seed rewinds the environment.

        More resets would skip test cases, so they are made only if it seems not to move on.
        """
        before, result = state_of(self._env), self._env.reset(seed=seed)
        start = self._start(result).items()
        steady, moved = (
            start & self._first.items(),
            dict(start - self._first.items() - before.items()),
        )
        is_noise = self._has_other_generators and not any(
            isinstance(getattr(self._inner, name, None), int | np.integer) for name in moved
        )
        self._passes_seeds = True
        if moved and not is_noise:
            return result
        if rewound := steady - self._start(self._env.reset()).items():
            for other in range(seed + 1, seed + 1 + _CONFIRMATIONS):
                rewound &= self._start(self._env.reset(seed=other)).items()
        if rewound:
            self._passes_seeds = False
            self._env.reset(seed=self._first_seed)
        return self.reset(seed, is_first=False)

    def _start(self, result: Any) -> dict[str, Any]:
        """The plain attributes after a reset, and under "" its observation."""
        leaves = jax.tree.leaves(unpack_reset(result)[0])
        state = {name: x for name, x in state_of(self._env).items() if name != "_np_random_seed"}
        return state | {"": b"".join(np.asarray(x).tobytes() for x in leaves)}


def _watching_globals(function: Callable[[], Any]) -> tuple[Any, bool]:
    """The result, and whether the global generators were used. A draw makes any seeding show."""
    legacy: Any = np.random

    def states() -> bytes:
        return pickle.dumps((random.getstate(), legacy.get_state()))

    python, numpy = random.getstate(), legacy.get_state()
    random.random(), legacy.random()
    marked, result = states(), function()
    if not (are_used := states() != marked):
        random.setstate(python)
        legacy.set_state(numpy)
    return result, are_used


def _holds_generator(env: Any) -> bool:
    """Whether a generator besides `np_random` is an attribute, or an attribute's attribute."""
    values = [x for x in getattr(env, "__dict__", {}).values() if not isinstance(x, gym.Space)]
    values += [x for part in values for x in getattr(part, "__dict__", {}).values()]
    own = env, getattr(env, "_np_random", None)
    return any(isinstance(x, _GENERATORS) and all(x is not y for y in own) for x in values)
