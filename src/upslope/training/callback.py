"""What a callback is given."""

from collections.abc import Callable
from typing import Any

from upslope.core.errors import UpslopeError
from upslope.envs.vector_env import EnvCall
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
    """A row of the history, with access to the training environments as `envs`."""

    def __init__(self, row: Row, envs: Envs) -> None:
        super().__init__(row)
        self.envs = envs

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


Callback = Callable[[CallbackRow], Any]
