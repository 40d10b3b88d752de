"""Users' code on its way to another machine, where its files may not be."""

import contextlib
import pickle
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import cloudpickle

import upslope
from upslope.core.errors import UpslopeError, wrap_user_error
from upslope.core.pickling import (
    ModuleState,
    is_installed,
    module_state,
    own_modules,
    pickled,
    restore_module_state,
)


class SerializedCode(NamedTuple):
    """An object in two forms. The first names its modules, and the second holds the user's own."""

    version: str
    search_path: list[str]
    forms: list[bytes]
    state: ModuleState

    @classmethod
    def of(cls, content: Any) -> "SerializedCode":
        """Raises for what cannot be pickled."""
        try:
            forms = [pickled(content)]
        except Exception as error:
            raise UpslopeError(
                f"The environment, encoder or add-ons cannot be sent to a Ray worker ({error}). "
                "Create what they hold, such as files and connections, inside a class or factory."
            ) from error
        # A module may hold what cannot be pickled, and must then be on every node.
        with contextlib.suppress(Exception), _own_modules_by_value():
            forms.append(pickled(content))
        return cls(upslope.__version__, list(sys.path), forms, module_state())

    def open(self) -> Any:
        """The object, from this machine's modules if it has them."""
        if self.version != upslope.__version__:
            raise UpslopeError(
                f"this node has upslope {upslope.__version__}, and the learner {self.version}. "
                "Install the same version on every node."
            )
        sys.path += [x for x in self.search_path if x not in sys.path and not is_installed(x)]
        content = self._loaded()
        restore_module_state(self.state)
        return content

    def _loaded(self) -> Any:
        for form in self.forms[:-1]:
            with contextlib.suppress(ImportError):
                return pickle.loads(form)
        try:
            return pickle.loads(self.forms[-1])
        except Exception as error:
            raise wrap_user_error(
                "Loading your code, whose packages every node needs,", error
            ) from error


@contextlib.contextmanager
def _own_modules_by_value() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in own_modules().values():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
