"""One copy of a Python environment, with someone looking at what it really returns."""

import dataclasses
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from upslope.envs.copies import Copies
from upslope.envs.source import Source

Watch = Callable[[Any, Any, bool], None]
"""Is given the environment, the result of its reset or step, and whether that was a reset."""


class _Watched:
    def __init__(self, env: Any, watch: Watch) -> None:
        self._env, self._watch = env, watch
        self.unwrapped = getattr(env, "unwrapped", env)
        self.get_wrapper_attr = getattr(env, "get_wrapper_attr", env.__getattribute__)

    def reset(self, **options: Any) -> Any:
        self._watch(self._env, result := self._env.reset(**options), True)
        return result

    def step(self, action: Any) -> Any:
        self._watch(self._env, result := self._env.step(action), False)
        return result

    def close(self) -> None:
        self._env.close()


def watched(source: Source, env: Any, watch: Watch) -> Source | None:
    """The source that `env` resolved to, as one watched copy. A vector or JAX one has none."""
    factory, spaces = source.factory, source.spaces
    if not (factory or isinstance(env, gym.Env)):
        return None

    def open_copy(_: int) -> Copies:
        if factory:
            return Copies.make(lambda: _Watched(factory(), watch), spaces, 1)
        return Copies([_Watched(env, watch)], spaces, owned=False)

    return dataclasses.replace(source, open=open_copy, count=1)
