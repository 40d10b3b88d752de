"""Finding an environment's goal functions for `Hindsight`, and checking them on real steps."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import jax
import numpy as np

from upslope.addons.goal_functions import GoalFunctions
from upslope.addons.hindsight import ACHIEVED, DESIRED, Hindsight, goal_leaf
from upslope.core.errors import CrashError, UpslopeError, wrap_user_error
from upslope.core.leaf import Leaf
from upslope.core.spaces import Spaces
from upslope.envs.random_play import random_steps
from upslope.envs.spec import EnvSpec, made
from upslope.envs.wrappers import attribute_getter, innermost
from upslope.learning.addon import Addon

_NAMES = "compute_reward", "compute_terminated"
_STEPS = 4


class _Methods:
    """The methods of one Python environment. A copy sent to another process makes its own."""

    def __init__(self, env: Any, make: Callable[[], Any] | None) -> None:
        self._env, self._make = _single(env), make

    def __getstate__(self) -> dict[str, Any]:
        return {"_env": None, "_make": self._make}

    def find(self, name: str) -> Any:
        if self._env is None:
            assert self._make
            self._env = _single(made(self._make))
        with contextlib.suppress(AttributeError):
            return attribute_getter(self._env)(name)


class _Method:
    def __init__(self, methods: _Methods, name: str) -> None:
        self._methods, self._name = methods, name
        self._found: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_found": None}

    def __call__(self, *arguments: Any) -> Any:
        self._found = self._found or self._methods.find(self._name)
        return self._found(*arguments)


def with_goal_functions(
    addons: Sequence[Addon], spaces: Spaces, env_spec: EnvSpec | None = None
) -> tuple[Addon, ...]:
    """The add-ons, with any `Hindsight` bound to its own functions or to the environment's."""
    return tuple(_bound(x, spaces, env_spec) if isinstance(x, Hindsight) else x for x in addons)


def _bound(addon: Hindsight, spaces: Spaces, env_spec: EnvSpec | None) -> Hindsight:
    leaf = goal_leaf(spaces.observation)
    theirs = _functions_of(env_spec) if env_spec else [None, None]
    reward, terminated = addon.compute_reward or theirs[0], addon.compute_terminated or theirs[1]
    if not reward:
        raise UpslopeError(
            "Hindsight needs the environment's method compute_reward(achieved_goal, desired_goal, "
            "info). Add it, or pass such a function as Hindsight(compute_reward=...)."
        )
    functions = GoalFunctions(reward, terminated, is_traced=bool(env_spec and env_spec.compiled))
    blank = np.zeros((2, *leaf.shape), leaf.stored)
    achieved, *desired, rewards = _real_steps(env_spec) if env_spec else (blank, blank, None)
    try:
        functions = _batched_if_sound(functions, leaf, achieved, desired[0])
        found = np.array([_rewards(functions, leaf, achieved, x) for x in desired])
    except Exception as error:
        who = "compute_reward or compute_terminated, given two goals and an empty info,"
        raise UpslopeError(str(wrap_user_error(who, error))) from error
    if rewards is not None and not (agrees := np.isclose(found, rewards, 1e-3, 1e-5).any(0)).all():
        raise UpslopeError(
            f"A step paid {rewards[~agrees][0]:g}, but compute_reward gives "
            f"{found[0][~agrees][0]:g} for its goals, so Hindsight would teach another task. Make "
            "the reward a function of the two goals alone, and add anything else with up.Reward."
        )
    return addon.with_functions(functions)


def _functions_of(env_spec: EnvSpec) -> list[Any]:
    if env_spec.compiled:
        return [getattr(env_spec.compiled.env, name, None) for name in _NAMES]
    env = made(env_spec.take)
    env_spec.spares[:0] = [env] if env_spec.make else []
    methods = _Methods(env, env_spec.make)
    return [_Method(methods, name) if methods.find(name) else None for name in _NAMES]


def _single(env: Any) -> Any:
    inner = innermost(env)
    if isinstance(inner, gym.vector.SyncVectorEnv):
        return inner.envs[0]
    return inner.env_fns[0]() if isinstance(inner, gym.vector.AsyncVectorEnv) else env


def _real_steps(env_spec: EnvSpec) -> tuple[Any, ...]:
    """A few steps' achieved goals, desired goals before and after, and rewards."""
    rows = []
    with contextlib.closing(env_spec.open(1)) as batch, contextlib.suppress(CrashError):
        before = batch.reset(0)
        for _, stepped, _ in itertools.islice(
            random_steps(env_spec.spaces, batch, before, 0), _STEPS
        ):
            after, reward = stepped.step_result.next_obs, stepped.step_result.reward
            row = after[ACHIEVED], before.obs[DESIRED], after[DESIRED], reward
            rows.append([x[np.broadcast_to(stepped.real, reward.shape)] for x in row])
            before = stepped.timestep
    if not rows:
        blank = env_spec.spaces.observation.blank(2)[ACHIEVED]
        return blank, blank, None
    return tuple(map(np.concatenate, zip(*rows, strict=True)))


def _batched_if_sound(
    functions: GoalFunctions, leaf: Leaf, achieved: Any, desired: Any
) -> GoalFunctions:
    """Batches are used only if they give what single rows give, on the goal and off it."""
    if functions.is_traced:
        return functions
    goals = (
        np.concatenate([achieved, desired, achieved[:1]]),
        np.concatenate([desired, desired, achieved[:1]]),
    )
    by_row = dataclasses.replace(functions, takes_batches=False)
    batched, single = (_attempt(x, leaf, goals) for x in (functions, by_row))
    is_sound = batched is not None and (single is None or np.allclose(batched, single))
    return functions if is_sound else by_row


def _attempt(functions: GoalFunctions, leaf: Leaf, goals: tuple[Any, Any]) -> Any:
    with contextlib.suppress(Exception):
        return _rewards(functions, leaf, *goals)


def _rewards(functions: GoalFunctions, leaf: Leaf, achieved: Any, desired: Any) -> Any:
    compute = functions if functions.is_traced else functions.on_host
    return jax.device_get(compute(leaf, achieved, desired)[0])
