"""The interface of a batch of environments that is stepped from Python."""

import math
import traceback
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from upslope.core.errors import CrashError, UpslopeError, brief, unknown_name, wrap_user_error
from upslope.core.leaf import Tree
from upslope.core.masks import MASK_KEYS
from upslope.core.transitions import StepResult, TimeStep
from upslope.envs.wrappers import attribute_getter, innermost

_MAX_INFO_DEPTH = 3
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MISSING = object()


class VectorStep(NamedTuple):
    """One step of every environment. Those whose episode ended have been reset."""

    step_result: StepResult
    timestep: TimeStep
    infos: dict[int, dict[str, float]]
    """The numbers in the last info of each environment whose episode ended."""
    real: NDArray[np.bool_] | bool = True
    """False where an environment made no transition: it spent the step on a reset, or crashed."""
    crashes: tuple[str, ...] = ()
    """The message of each crash after which an environment was rebuilt."""

    @classmethod
    def crashed(
        cls, timestep: TimeStep, crashes: tuple[str, ...], info_keys: tuple[str, ...]
    ) -> "VectorStep":
        """A step in which every environment was rebuilt, and now shows `timestep`."""
        no = np.zeros(len(timestep.first), bool)
        info = blank_info(info_keys, len(no))
        result = StepResult(np.zeros(len(no)), no, no, timestep.obs, timestep.mask, info)
        return cls(result, timestep, {}, no, crashes)


class EnvCall(NamedTuple):
    """A method to call on each environment, or if `kwargs` is None, an attribute to set."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any] | None

    def on(self, env: Any) -> Any:
        """Apply it through any wrappers. As in Gymnasium, what is not callable is only read."""
        try:
            found = attribute_getter(env)(self.name)
        except AttributeError:
            raise unknown_name("attribute", self.name, dir(innermost(env)), " ") from None
        if self.kwargs is None:
            return getattr(env, "set_wrapper_attr", env.__setattr__)(self.name, *self.args)
        return found(*self.args, **self.kwargs) if callable(found) else found


class Restarts:
    """The allowance of restarts after crashes, and the crashes not yet reported."""

    def __init__(self, allowed: int) -> None:
        self.allowed, self.made, self._crashes = allowed, 0, list[str]()

    def spend(self, error: UpslopeError) -> None:
        """Raise the error, unless it is a crash and a restart is left."""
        if not (isinstance(error, CrashError) and self.allowed):
            raise error
        if self.made == self.allowed:
            raise CrashError(f"All env_restarts={self.allowed} have been used. {error}")
        self.made += 1
        self._crashes.append(str(error))

    def report(self) -> tuple[str, ...]:
        """The crashes since the last report."""
        crashes, self._crashes = tuple(self._crashes), []
        return crashes


def restart_seed(seed: int, restarts: int) -> int:
    """A seed for a rebuilt environment, so that it does not replay its way to the crash."""
    return int(np.random.SeedSequence([seed, restarts]).generate_state(1)[0]) >> 2


class VectorEnv(Protocol):
    """Instances of one environment, stepped together."""

    @property
    def size(self) -> int:
        """The number of environments."""

    def reset(self, seed: int | None) -> TimeStep:
        """Start new episodes everywhere. Environment i is seeded with `seed + i`."""

    def step(self, actions: Tree, info_keys: tuple[str, ...] = ()) -> VectorStep:
        """Apply a batch of environment-ready actions. `StepResult.info` holds the `info_keys`."""

    def call(self, request: EnvCall) -> list[Any]:
        """Each environment's result. One that is rebuilt is given the same requests again."""

    def close(self) -> None:
        """Release whatever the batch itself opened."""


class Episode(NamedTuple):
    """A finished episode."""

    env_index: int
    total_reward: float
    length: int
    info: dict[str, float]


class EpisodeStatistics:
    """Keeps each environment's return and length until its episode ends."""

    def __init__(self, size: int) -> None:
        self.returns = np.zeros(size)
        self.lengths = np.zeros(size, np.int64)

    def record(self, stepped: VectorStep) -> list[Episode]:
        """Count a step and return the episodes that it ended."""
        self.returns += stepped.step_result.reward
        self.lengths += stepped.real
        if stepped.crashes:  # The open episodes of those environments are dropped.
            self.returns *= stepped.real
            self.lengths *= stepped.real
        return [self.close(index, info) for index, info in stepped.infos.items()]

    def close(self, index: int, info: dict[str, float]) -> Episode:
        """End an environment's episode."""
        episode = Episode(index, float(self.returns[index]), int(self.lengths[index]), info)
        self.returns[index] = self.lengths[index] = 0
        return episode


def info_entries(info: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values of an info, with the keys of nested dicts joined by slashes."""
    if isinstance(info, Mapping) and prefix.count("/") < _MAX_INFO_DEPTH:
        for key, value in info.items():
            if isinstance(value, Mapping):
                yield from info_entries(value, f"{prefix}{key}/")
            elif key not in MASK_KEYS:
                yield f"{prefix}{key}", value


def numbers_in(info: Any) -> dict[str, float]:
    """The finite numbers and flags of an info."""
    numbers = {}
    for name, value in info_entries(info):
        if isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()  # noqa: PLW2901
        if isinstance(value, Real) and math.isfinite(value):
            numbers[name] = float(value)
    return numbers


def blank_info(keys: tuple[str, ...], size: int) -> dict[str, NDArray[np.float32]] | None:
    """A `StepResult.info` of zeros, which stay for an environment that makes no transition."""
    return {key: np.zeros(size, np.float32) for key in keys} if keys else None


def write_info(values: Mapping[str, NDArray[np.float32]], index: int, info: Any) -> None:
    """Copy one environment's entries into the arrays of `blank_info`."""
    for key, array in values.items():
        array[index] = np.asarray(info_value(info, key, _is_finite_number)).item()


def info_value(info: Any, key: str, is_valid: Callable[[Any], bool]) -> Any:
    """The entry of a step's info at `key`, in which slashes join the keys of nested dicts."""
    value = _find(info, key)
    if value is not _MISSING and is_valid(value):
        return value
    found = "is missing" if value is _MISSING else f"is {brief(value)}"
    present = ", ".join(name for name, _ in info_entries(info)) or "none"
    raise UpslopeError(
        f'info["{key}"] {found}, but the agent, an add-on or the call reads it. Return one '
        f"finite number or flag under that key at every step. "
        f"The keys of this step's info: {present}."
    )


def _find(info: Any, key: str) -> Any:
    if not isinstance(info, Mapping):
        return _MISSING
    if key in info:
        return info[key]
    nested = (
        _find(value, key.removeprefix(f"{name}/"))
        for name, value in info.items()
        if key.startswith(f"{name}/")
    )
    return next((value for value in nested if value is not _MISSING), _MISSING)


def _is_finite_number(value: Any) -> bool:
    if not (isinstance(value, int | float) or hasattr(value, "dtype")):
        return False
    array = np.asarray(value)
    return array.size == 1 and array.dtype.kind in "biuf" and abs(array.item()) <= _FLOAT32_MAX


def unpack_step(result: Any) -> tuple[Any, Any, Any, Any, Any]:
    """The five values of Gymnasium's `step`. Anything else is an error."""
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise _wrong_step(describe_count(result))
    return result[0], result[1], result[2], result[3], result[4]


def wrap_env_error(who: str, error: Exception) -> UpslopeError:
    """`wrap_user_error`, naming the old Gym API where a Gymnasium wrapper tripped over it."""
    frames = traceback.walk_tb(error.__traceback__)
    in_gymnasium = [frame.f_globals.get("__name__", "") for frame, _ in frames][-1:]
    is_theirs = any(name.startswith("gymnasium.") for name in in_gymnasium)
    is_short = is_theirs and "(expected 5, got 4)" in str(error)
    wrapped = wrap_user_error(who, _wrong_step("4 values") if is_short else error)
    wrapped.__cause__ = error
    return wrapped


def _wrong_step(returned: str) -> UpslopeError:
    return UpslopeError(
        "step must return 5 values (observation, reward, terminated, truncated, info), but "
        f"returned {returned}. The old Gym API's `done` cannot tell a time limit from a true "
        "ending: split it into terminated and truncated."
    )


def unpack_reset(result: Any) -> tuple[Any, Any]:
    """The observation and info of Gymnasium's `reset`. Anything else is an error."""
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise UpslopeError(
            f"reset must return (observation, info), but returned {describe_count(result)}. "
            "Returning the observation alone is the old Gym API."
        )
    if not isinstance(result[1], Mapping | None):
        raise UpslopeError(
            f"reset must return (observation, info), with a dict as info, not {brief(result[1])}."
        )
    return result[0], result[1]


def describe_count(result: Any) -> str:
    """How many values a call returned, for a message."""
    if isinstance(result, tuple | list):
        return f"{len(result)} values"
    return f"one {type(result).__name__}"
