"""From the text that names an environment to something that makes it."""

import ast
import dataclasses
import importlib.util
import re
import runpy
import sys
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from upslope.core.errors import UpslopeError, unknown_name, wrap_user_error
from upslope.core.extras import import_extra, missing_extra
from upslope.core.pickling import is_installed
from upslope.envs import atari, bsuite
from upslope.envs.adapters.table import ADAPTERS, factory_for_id
from upslope.envs.games import pettingzoo
from upslope.envs.grid_task import GridTask, is_map, pinned
from upslope.envs.gridworld import GridWorld, GymGridWorld

_EXTRAS = ("box2d", "mujoco")


def names_code(name: str) -> bool:
    """Whether using this name imports the user's code: "file.py:Name" or "module:Id-v0"."""
    return ":" in name.removeprefix("ale_py:") and not is_map(name)


def factory_for(name: str, *, in_python: bool = False) -> Any:
    """A callable that takes the environment's keyword arguments, or the object a file names.

    A gridworld is the compiled one, unless it is wanted `in_python`.
    """
    if kind := gridworld_for(name, GymGridWorld if in_python else GridWorld):
        return kind
    if name not in gym.registry and (make := factory_for_id(name)):
        return make
    if name in bsuite.TASKS and name not in gym.registry:
        return bsuite.TASKS[name]
    if name.rpartition(":")[0].endswith(".py") or name.endswith(".py"):
        return load_object(name)
    return _registered(name)


def gridworld_for(name: str, kind: type[GridTask]) -> Callable[..., GridTask] | None:
    """What makes the gridworld that a name stands for, if it stands for one."""
    if is_map(name):
        return partial(kind, pinned(name)[0])
    spec = gym.registry.get(name.removeprefix(f"{GridWorld.__module__}:"))
    is_ours = spec and spec.entry_point == f"{GymGridWorld.__module__}:GymGridWorld"
    is_plain = spec and not (spec.max_episode_steps or spec.additional_wrappers)
    return partial(kind, **spec.kwargs) if spec and is_ours and is_plain else None


def load_object(reference: str) -> Any:
    """The object that "file.py:Name" names. The file can import its neighbours."""
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py"):
        raise UpslopeError(f"{reference!r} must have the form file.py:Name.")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise UpslopeError(f"There is no file {file} (looked for {path}).")
    try:
        module = _imported(path)
    except Exception as error:
        raise wrap_user_error(f"Importing {file}", error) from error
    if not hasattr(module, name):
        public = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise unknown_name(f"name in {file}:", name, public)
    return getattr(module, name)


def package_of(name: str, kwargs: Mapping[str, Any]) -> str | None:
    """The module behind an id, if that is installed and is given nothing that could change."""
    if not (spec := gym.registry.get(name.rpartition(":")[2])) or spec.additional_wrappers:
        return None
    entry = spec.entry_point
    module = entry.partition(":")[0] if isinstance(entry, str) else getattr(entry, "__module__", "")
    file = getattr(sys.modules.get(module), "__file__", None)
    values = [*spec.kwargs.values(), *kwargs.values()]
    is_fixed = all(x is None or isinstance(x, bool | int | float | str | tuple) for x in values)
    return module if file and is_installed(file) and is_fixed else None


def _imported(path: Path) -> ModuleType:
    """A file with relative imports is a part of its package. Any other stands alone."""
    root = path.parent
    while (root / "__init__.py").exists() and root.parent != root:
        root = root.parent
    imports = [x for x in ast.walk(ast.parse(path.read_bytes())) if isinstance(x, ast.ImportFrom)]
    if depth := max((x.level for x in imports), default=0):
        root = min(root, path.parents[depth], key=lambda x: len(x.parts))
        _search(root)
        parts = path.relative_to(root).with_suffix("").parts
        module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
        if Path(module.__file__ or "").resolve() != path:
            raise UpslopeError(f"another package is already called {parts[0]}. Rename the folder.")
        return module
    _search(path.parent)
    _search(root)
    spec = importlib.util.spec_from_file_location(f"{path.stem}_{zlib.crc32(bytes(path)):x}", path)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)  # Workers could not import it by this name.
    return module


def is_patched(entry_point: str) -> bool:
    """Whether the class at "module:Name" has other methods or constants than its file gives it."""
    module_name, _, name = entry_point.partition(":")
    if not (module := sys.modules.get(module_name)):
        return False
    current, original = (
        {
            key: getattr(member, "__code__", None) or repr(member)
            for key, member in vars(kind).items()
            if key == "__init__" or not key.startswith(("__", "metadata"))
        }
        for kind in (getattr(module, name), runpy.run_path(str(module.__file__))[name])
    )
    return current != original


def _search(folder: Path) -> None:
    """Last, so that nothing in the folder hides an installed package."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _registered(name: str) -> Callable[..., Any]:
    env_id = name.rpartition(":")[2]
    _import_package_of(name)
    if env_id not in gym.registry:
        if game := pettingzoo.registered(env_id):
            return game
        for meant in (f"ALE/{env_id}-v5", f"gymnax/{env_id}"):
            if meant in gym.registry or meant.endswith("-MinAtar"):
                raise unknown_name("environment", env_id, [], otherwise=f"Did you mean {meant!r}?")
        forms = "Give a registered id, module:Id-v0 to import its package first, or file.py:Name."
        if "/" in env_id:
            forms += (
                f" The adapters in this process are {', '.join(sorted(ADAPTERS))}; "
                "up.register_adapter adds one."
            )
        raise unknown_name("environment", env_id, [*gym.registry, *bsuite.TASKS], otherwise=forms)
    spec = gym.spec(env_id)
    is_atari = str(spec.entry_point).startswith("ale_py.")
    spec = dataclasses.replace(spec, order_enforce=False)  # A call saved per step; we always reset.
    if isinstance(spec.entry_point, str):
        # Resolved here, because a worker has neither this registry nor this `__main__`.
        try:
            creator: Any = load_env_creator(spec.entry_point)
            spec = dataclasses.replace(spec, entry_point=creator)
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            if extras := [x for x in _EXTRAS if f"envs.{x}" in str(spec.entry_point)]:
                raise missing_extra(extras[0], env_id) from error
            raise UpslopeError(f"{env_id} needs a package that is missing. {error}") from error
    make = partial(gym.make, spec, disable_env_checker=True)
    return partial(atari.make_game, make, **atari.registered(spec)) if is_atari else make


def _import_package_of(name: str) -> None:
    module, _, env_id = name.rpartition(":")
    if atari.is_named(name):
        import_extra("ale_py", "atari", env_id)
    if module:
        if module != "ale_py":
            _search(Path.cwd())
        try:
            importlib.import_module(module)
        except Exception as error:
            raise wrap_user_error(f"Importing {module}", error) from error
        file = f"{module.replace('.', '/')}.py"
        if env_id not in gym.registry and Path(file).is_file() and not re.search(r"-v\d+$", env_id):
            raise UpslopeError(f"{module} registers no id {env_id}. Did you mean {file}:{env_id}?")
