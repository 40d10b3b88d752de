"""An environment whose every reset is given the same options."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from upslope.envs.wrappers import attribute_getter, innermost


class WithResetOptions:
    """Passes `options` to every reset. It wraps any object with `reset` and `step`."""

    def __init__(self, env: Any, options: Mapping[str, Any]) -> None:
        self.env, self._options = env, dict(options)
        self.step, self.unwrapped = env.step, innermost(env)
        self.get_wrapper_attr = attribute_getter(env)
        self.set_wrapper_attr = getattr(env, "set_wrapper_attr", env.__setattr__)

    @classmethod
    def made(cls, make: Callable[[], Any], options: Mapping[str, Any]) -> "WithResetOptions":
        return cls(make(), options)

    def reset(self, **arguments: Any) -> Any:
        return self.env.reset(**arguments, options=copy.copy(self._options))

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("env"), name)
