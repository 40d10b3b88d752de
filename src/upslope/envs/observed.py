"""A Python environment whose raw results are passed to a callback."""

from collections.abc import Callable
from typing import Any

from upslope.envs.wrappers import attribute_getter, innermost

Watch = Callable[[Any, Any, bool], None]
"""Called with the environment, the result of its reset or step, and whether that was a reset."""


class ObservedEnv:
    """Passes each result to `watch`. It wraps any object with `reset` and `step`."""

    def __init__(self, env: Any, watch: Watch) -> None:
        self._env, self._watch = env, watch
        self.unwrapped = innermost(env)
        self.get_wrapper_attr = attribute_getter(env)

    def reset(self, **options: Any) -> Any:
        self._watch(self._env, result := self._env.reset(**options), True)
        return result

    def step(self, action: Any) -> Any:
        self._watch(self._env, result := self._env.step(action), False)
        return result
