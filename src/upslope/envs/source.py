"""Everything that `env` may be, behind one type."""

import contextlib
import functools
import inspect
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import jax
import numpy as np

from upslope.core.errors import UpslopeError, blame, brief
from upslope.core.spaces import Spaces
from upslope.envs import atari
from upslope.envs.classic import TWINS
from upslope.envs.compiled import CompiledEnv, SteppedFromPython
from upslope.envs.copies import Copies
from upslope.envs.gymnax import Gymnax, is_gymnax
from upslope.envs.host import HostBatch
from upslope.envs.jax_env import JaxEnv
from upslope.envs.naming import factory_for
from upslope.envs.pool import Pool
from upslope.envs.vector import Vector, autoreset_mode

# Workers take about a second to start, and each exchange with them costs a fraction of this step.
_LEAST_STEP_SAVING_SECONDS = 5e-4
_LEAST_RUN_SAVING_SECONDS = 3.0


@dataclass(frozen=True)
class Source:
    """An environment's spaces, and the way to get a batch of it."""

    spaces: Spaces
    open: Callable[[int], HostBatch]
    """A batch of so many copies, in this process."""
    compiled: CompiledEnv | None = None
    is_twin: bool = False
    factory: Callable[[], Any] | None = None
    """Makes one Python environment. Only with this can copies go to workers."""
    count: int | None = None
    """The number of copies, if the environment fixes it."""
    is_borrowed: bool = False
    """Whether this is the user's own object, which is never cloned or closed."""
    time_limit: int | None = None
    """The most steps in an episode, where the environment states it."""
    preprocessing: str | None = None
    """What upslope does to the observations."""

    @property
    def frame_stack(self) -> int:
        """How many observations are usually seen at once."""
        return atari.FRAME_STACK if self.preprocessing == atari.NAME else 1

    def open_with_workers(self, count: int, workers: int | None, steps: int) -> HostBatch:
        """A batch for about `steps` transitions. With `workers=None`, timing a step decides."""
        if self.factory and workers:
            return Pool(self.factory, self.spaces, count, workers)
        most = min(count, usable_cores())
        if self.factory and workers is None and most > 1:
            # What fails here would fail in the run too, where it is reported properly.
            with contextlib.suppress(UpslopeError):
                saving = self._seconds_per_step() * (1 - 1 / most)
                if (
                    saving * count > _LEAST_STEP_SAVING_SECONDS
                    and saving * steps > _LEAST_RUN_SAVING_SECONDS
                ):
                    return Pool(self.factory, self.spaces, count, most)
        return self.open(count)

    def open_share(self, count: int, first_copy: int) -> HostBatch:
        """So many of a run's copies, or all those of an environment that fixes their number."""
        if self.factory:
            return Copies.make(self.factory, self.spaces, count, first_copy)
        return self.open(count)

    def _seconds_per_step(self) -> float:
        """Timed on a copy of its own, so that the run's copies are the same either way."""
        action = self.spaces.action
        times: list[float] = []
        with contextlib.closing(self.open(1)) as batch:
            view = batch.reset(0)
            while len(times) < 50 and sum(times) < 0.2:  # The first steps are slow for any code.
                legal = action.to_env(_first_legal(self.spaces, view.mask[0]))
                started = time.perf_counter()
                view = batch.step(legal).view
                times.append(time.perf_counter() - started)
        return min(times)


def _first_legal(spaces: Spaces, mask: Any) -> Any:
    """A batch of one action: the first legal choices, and the middle of each Box."""
    flags = iter(mask)

    def first(leaf: Any) -> Any:
        if leaf.kind == "box":
            return np.zeros((1, *leaf.shape))
        choices = [np.argmax([next(flags) for _ in range(count)]) for count in leaf.counts.flat]
        return np.reshape(choices, (1, *leaf.shape))

    return spaces.action.map(first)


def usable_cores() -> int:
    """The cores that this process may run on."""
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def resolve(env: Any, kwargs: Mapping[str, Any] | None, compiled: bool | None) -> Source:
    """Read the `env`, `env_kwargs` and `compiled` arguments."""
    if isinstance(env, str) and compiled is not False and not kwargs and has_twin(env):
        return _twin(env)
    named = factory_for(env, in_python=compiled is False) if isinstance(env, str) else env
    if _is_environment(named):
        if kwargs:
            raise UpslopeError(
                "env_kwargs cannot apply to an environment that is already made. Pass its class "
                "or a factory, or leave env_kwargs out."
            )
        source = _of_object(named, None)
    elif callable(named):
        factory = functools.partial(named, **(kwargs or {}))
        source = _of_object(_make(factory), factory)
    else:
        raise _not_an_environment(named)
    if compiled and not source.compiled:
        raise UpslopeError(
            "compiled=True needs a JAX environment, or one of these ids as Gymnasium registers "
            f"it and with no env_kwargs: {', '.join(TWINS)}. Leave compiled out to step the "
            "environment in Python."
        )
    return source


def has_twin(env_id: str) -> bool:
    """Whether an id is still Gymnasium's own registration of a task that has a twin."""
    twin, spec = TWINS.get(env_id), gym.registry.get(env_id)
    if not (twin and spec) or spec.kwargs or spec.additional_wrappers:
        return False
    return (spec.entry_point, spec.max_episode_steps) == (twin.entry_point, twin.time_limit)


@functools.cache
def _twin(env_id: str) -> Source:
    return _of_compiled(CompiledEnv(TWINS[env_id], jax.random.split), is_twin=True)


def _of_compiled(env: CompiledEnv, *, is_twin: bool = False) -> Source:
    return Source(env.spaces, functools.partial(SteppedFromPython, env), env, is_twin)


def _make(factory: Callable[[], Any]) -> Any:
    try:
        env = factory()
    except Exception as error:
        raise blame("Making the environment", error) from error
    if not _is_environment(env):
        raise _not_an_environment(env)
    return env


def _of_object(env: Any, factory: Callable[[], Any] | None) -> Source:
    """The source for `env`, which is the user's own or else a sample that `factory` made."""
    if is_gymnax(env):
        return _of_compiled(CompiledEnv(Gymnax(env)))
    if isinstance(env, JaxEnv) or "key" in inspect.signature(env.reset).parameters:
        _spaces(env, "")
        return _of_compiled(CompiledEnv(env))
    try:
        if hasattr(env, "single_action_space") or isinstance(env, gym.vector.VectorEnv):
            return _of_vector(env, factory)
        spaces = _spaces(env, "")
        return Source(
            spaces,
            functools.partial(Copies.make, factory, spaces)
            if factory
            else lambda _: Copies([env], spaces, owned=False),
            factory=factory,
            count=None if factory else 1,
            is_borrowed=not factory,
            time_limit=_time_limit(env),
            preprocessing=atari.NAME if isinstance(env, atari.Atari) else None,
        )
    finally:
        if factory:
            with contextlib.suppress(Exception):  # It was never reset, which `close` may count on.
                env.close()


def _of_vector(env: Any, factory: Callable[[], Any] | None) -> Source:
    spaces = _spaces(env, "single_")
    autoreset_mode(env)
    borrowed = None if factory else env  # A sample is closed, and must not travel to a worker.
    return Source(
        spaces,
        lambda _: Vector(_make(factory) if factory else borrowed, spaces, owned=bool(factory)),
        count=env.num_envs,
        is_borrowed=not factory,
        time_limit=_time_limit(env),
    )


def _time_limit(env: Any) -> int | None:
    registered = getattr(getattr(env, "spec", None), "max_episode_steps", None)
    return registered or getattr(env, "_max_episode_steps", None)


def _spaces(env: Any, prefix: str) -> Spaces:
    if hasattr(env, "step_async") and hasattr(env, "env_method"):
        raise UpslopeError(
            "This is a Stable-Baselines3 VecEnv. Pass the environment's class or a factory, or "
            "a Gymnasium vector environment."
        )
    names = [f"{prefix}observation_space", f"{prefix}action_space"]
    for name in names:
        if getattr(env, name, None) is None:
            raise UpslopeError(f"{type(env).__name__} has no {name}. Set it in __init__.")
    return Spaces.of(*(getattr(env, name) for name in names))


def _is_environment(env: Any) -> bool:
    has_methods = hasattr(env, "reset") and hasattr(env, "step")
    return is_gymnax(env) or (has_methods and not isinstance(env, type))


def _not_an_environment(value: Any) -> UpslopeError:
    return UpslopeError(
        f"{brief(value)} is not an environment. Give a Gymnasium id, file.py:Name, a class or a "
        "factory, an instance, a vector environment or a JAX environment."
    )
