"""From the text that names an environment to something that makes it."""

import dataclasses
import importlib.util
import sys
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from upslope.core.errors import UpslopeError, blame, unknown
from upslope.core.extras import import_extra, missing_extra
from upslope.envs import atari, bsuite, gymnax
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
    if name.startswith(gymnax.PREFIX):
        return partial(gymnax.make_gymnax, name)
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
    spec = importlib.util.spec_from_file_location(f"{path.stem}_{zlib.crc32(bytes(path)):x}", path)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise blame(f"Importing {file}", error) from error
    cloudpickle.register_pickle_by_value(module)  # Workers could not import it by this name.
    if not hasattr(module, name):
        public = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise unknown(f"name in {file}:", name, public)
    return getattr(module, name)


def _registered(name: str) -> Callable[..., Any]:
    env_id = name.rpartition(":")[2]
    _import_package_of(name)
    if env_id not in gym.registry:
        for meant in (f"ALE/{env_id}-v5", gymnax.PREFIX + env_id):
            if meant in gym.registry or meant.endswith("-MinAtar"):
                raise unknown("environment", env_id, [], otherwise=f"Did you mean {meant!r}?")
        forms = "Give a registered id, module:Id-v0 to import its package first, or file.py:Name."
        raise unknown("environment", env_id, [*gym.registry, *bsuite.TASKS], otherwise=forms)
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
    return partial(atari.make_game, make) if is_atari else make


def _import_package_of(name: str) -> None:
    module, _, env_id = name.rpartition(":")
    if atari.is_named(name):
        import_extra("ale_py", "atari", env_id)
    if module:
        try:
            importlib.import_module(module)
        except Exception as error:
            if getattr(error, "name", None) == module and Path(f"{module}.py").is_file():
                raise UpslopeError(
                    f"There is no module {module}. Did you mean {module}.py:{env_id}?"
                ) from None
            raise blame(f"Importing {module}", error) from error
