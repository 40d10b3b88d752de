"""Looking through the wrappers around a Python environment."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from upslope.core.errors import UpslopeError

_NORMALIZERS = {
    "obs_rms": "NormalizeObservation keeps running statistics that would not be saved with the "
    "policy, which would then act wrongly without them",
    "return_rms": "NormalizeReward rescales rewards by running statistics, so every reported "
    "return would be distorted",
}
_MAX_DEPTH = 3


def innermost(env: Any) -> Any:
    """The environment inside Gymnasium's wrappers."""
    return getattr(env, "unwrapped", env)


def attribute_getter(env: Any) -> Callable[[str], Any]:
    """`get_wrapper_attr`, or plain attribute access for an object that lacks it."""
    getter: Callable[[str], Any] = getattr(env, "get_wrapper_attr", env.__getattribute__)
    return getter


def layers(env: Any) -> Iterator[Any]:
    """An environment and all that it wraps or holds, from the outside in."""
    waiting, seen = [env], set()
    while waiting:
        if id(layer := waiting.pop(0)) not in seen:
            seen.add(id(layer))
            yield layer
            waiting += layer.envs if isinstance(layer, gym.vector.SyncVectorEnv) else []
            attributes = getattr(layer, "__dict__", {}).values()
            waiting += [x for x in attributes if isinstance(x, gym.Env | gym.vector.VectorEnv)]


def overlap(one: Any, other: Any) -> bool:
    """Whether stepping one would step a part of the other."""
    return not set(map(id, layers(one))).isdisjoint(map(id, layers(other)))


def close_all(envs: Iterable[Any]) -> None:
    """Close environments, ignoring errors: a broken one must not hide why a run ended."""
    for env in envs:
        with contextlib.suppress(Exception):
            env.close()


def time_limit(env: Any) -> int | None:
    """The most steps in an episode, where the environment states it."""
    own = (getattr(x, "__dict__", {}).get("_max_episode_steps") for x in layers(env))
    return getattr(getattr(env, "spec", None), "max_episode_steps", None) or next(
        filter(None, own), None
    )


def check_no_normalizers(env: Any) -> None:
    """Raise for Gymnasium's wrappers with running statistics, unless those have been frozen."""
    for layer in layers(env):
        for name, reason in _NORMALIZERS.items():
            if isinstance(layer, gym.vector.AsyncVectorEnv):
                is_running = all(layer.call("has_wrapper_attr", name))
                is_running = is_running and any(layer.call("update_running_mean"))
            else:
                is_running = name in getattr(layer, "__dict__", {})
                is_running = is_running and getattr(layer, "update_running_mean", False)
            if is_running:
                raise UpslopeError(
                    f"{reason}. Remove the wrapper: upslope standardizes observations and scales "
                    "rewards itself."
                )


def state_of(env: Any) -> dict[str, str]:
    """The plain data among an environment's attributes, to see whether its past shows in them."""
    attributes = getattr(innermost(env), "__dict__", {}).items()
    return {name: _plain(value, 0) for name, value in attributes}


def same_state(before: dict[str, str], now: dict[str, str]) -> bool:
    """Whether two results of `state_of` agree, apart from attributes that were added since."""
    return all(now.get(name) == value for name, value in before.items())


def _plain(value: Any, depth: int) -> str:
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.flat[:1_000].tobytes().hex()
    if isinstance(value, list | tuple | dict) and depth < _MAX_DEPTH:
        items = list(value.values() if isinstance(value, dict) else value)
        return f"{len(items)}:" + ",".join(_plain(x, depth + 1) for x in items[:30])
    return repr(value) if isinstance(value, int | float | str | np.generic) else ""
