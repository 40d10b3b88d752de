"""What a callback is given."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from upslope.core.errors import UpslopeError, brief
from upslope.envs.vector_env import EnvCall
from upslope.inference.policy import Policy
from upslope.logging.metrics import Row


class Envs:
    """One seed's parallel training environments, in this process, in workers or on Ray."""

    def __init__(self, send: Callable[[EnvCall], list[Any]], is_open: Callable[[], bool]) -> None:
        self._send, self._is_open = send, is_open

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """What a method of each environment returns, or the value of an attribute."""
        return self._request(EnvCall(name, args, kwargs))

    def set_attr(self, name: str, value: Any) -> None:
        """Set an attribute that each environment, or one of its wrappers, already has."""
        self._request(EnvCall(name, (value,), None))

    def _request(self, request: EnvCall) -> list[Any]:
        if not self._is_open():
            raise UpslopeError(
                "The run is over and its environments are closed. Use row.envs in the callback."
            )
        return self._send(request)


class CallbackRow(dict[str, Any]):
    """A row of the history, with its seed's training environments as `envs`, and its `policy`."""

    def __init__(self, row: Row, envs: Envs, policy: Callable[[], Policy]) -> None:
        super().__init__(row)
        self.envs, self._policy = envs, policy

    @functools.cached_property
    def policy(self) -> Policy:
        """The policy as it was at this row. Later updates do not change it."""
        return self._policy()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


Callback = Callable[[CallbackRow], Any]


def listed_callbacks(given: Any) -> list[Callback]:
    """Read the `callback` argument."""
    is_several = isinstance(given, Sequence) and not isinstance(given, str)
    callbacks = [] if given is None else list(given) if is_several else [given]
    for wrong in (x for x in callbacks if not callable(x)):
        raise UpslopeError(
            f"callback must be a function of one row of metrics, or a list of them, not "
            f"{brief(wrong)}."
        )
    return callbacks
