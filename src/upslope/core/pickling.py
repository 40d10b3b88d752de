"""Users' code as bytes, for another process with the same Python."""

import contextlib
import dataclasses
import io
import marshal
import pickle
import sys
import sysconfig
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np

ModuleState = dict[str, list[tuple[str, str, bytes]]]
"""By module: the name of a class or "", the name of a variable there, and its pickled value."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        """Code keeps the name of its file, which cloudpickle drops and a traceback needs."""
        if isinstance(obj, CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


def pickled(content: Any) -> bytes:
    """Pickle an object for `pickle.loads`, even a lambda or a script's own class."""
    file = io.BytesIO()
    _Pickler(file).dump(content)
    return file.getvalue()


def is_installed(path: str) -> bool:
    """Whether a file belongs to an installed package or to Python itself."""
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
    return in_packages or Path(path).is_relative_to(sysconfig.get_path("stdlib"))


def own_modules() -> dict[str, ModuleType]:
    """The imported modules that are the user's own, and that travel by name."""
    by_value = cloudpickle.list_registry_pickle_by_value()
    return {
        name: module
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType)
        and name == vars(module).get("__name__")
        and name not in by_value
        and name.partition(".")[0] != "upslope"
        and (file := str(vars(module).get("__file__"))).endswith(".py")
        and not is_installed(file)
    }


def module_state() -> ModuleState:
    """The data in the user's modules and classes, which a script may have set since import."""
    state: ModuleState = {}
    for name, module in own_modules().items():
        classes = {x: y for x, y in vars(module).items() if isinstance(y, type)}
        owners = {"": module} | {x: y for x, y in classes.items() if y.__module__ == name}
        for label, owner in owners.items() if name != "__main__" else ():
            for key, value in list(vars(owner).items()):
                with contextlib.suppress(Exception):  # A worker makes the others as it imports.
                    if not key.startswith("__") and _is_data(value):
                        state.setdefault(name, []).append((label, key, pickled(value)))
    return state


def restore_module_state(state: ModuleState) -> None:
    """Give the modules that this process has imported the data that they have in its parent."""
    for name in state.keys() & sys.modules.keys():
        for label, key, value in state[name]:
            owner = getattr(sys.modules[name], label, None) if label else sys.modules[name]
            if owner is not None:
                setattr(owner, key, pickle.loads(value))


def _is_data(value: Any) -> bool:
    if type(value) in (list, tuple, set, dict):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    if dataclasses.is_dataclass(type(value)) or isinstance(value, SimpleNamespace):
        return _is_data(vars(value))
    is_table = type(value).__name__ in ("DataFrame", "Series")
    is_plain = value is None or type(value) in (bool, int, float, str, bytes)
    return is_plain or is_table or isinstance(value, np.ndarray | np.generic | Path)
