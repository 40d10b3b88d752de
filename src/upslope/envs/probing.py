"""A few steps before training, to find what an environment does not say about itself.

A crash here is tried again. One that lasts is left for the run, which reports it properly.
"""

import contextlib
import dataclasses
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from upslope.core import offsets
from upslope.core.errors import CrashError, UpslopeError
from upslope.core.leaf import Tree
from upslope.core.observation_keys import nodes
from upslope.core.spaces import Spaces
from upslope.envs.gymnasium_vector import GymnasiumVectorEnv
from upslope.envs.random_play import random_steps
from upslope.envs.spec import EnvSpec, made
from upslope.envs.subproc_vector import in_worker
from upslope.envs.sync_vector import SyncVectorEnv
from upslope.envs.vector_env import VectorEnv
from upslope.envs.wrappers import overlap, same_state, state_of

_MIN_STEPS, _MAX_STEPS, _MAX_SECONDS = 3, 12, 0.5
_TRIES, _CONFIRMATIONS = 3, 10
"""Unseeded noise passes a confirmation with probability 1/4 at most. More numbers need more."""


class Probe(NamedTuple):
    """What probing found."""

    env_spec: EnvSpec
    """The spec with any offsets in its spaces, and any reason for `only_one` instance."""
    seconds_per_step: float = 0.0
    has_one_start: bool = False
    """Whether the seed leaves the start, or the course of some reading, as it is."""
    crash: str | None = None
    """The message of the first crash, if there was one."""


class _Play:
    """Random steps from a seed.

    Environments may harmlessly share the global generators, and those of their class's spaces.
    Each play has its own of those.
    """

    def __init__(self, batch: VectorEnv, spaces: Spaces, seed: int) -> None:
        self._spaces = [node for space in spaces for _, node in nodes(space.gym)]
        self._generators = [
            random.Random(seed).getstate(),
            np.random.RandomState(seed).get_state(),
            *(np.random.default_rng(seed) for _ in self._spaces),
        ]
        with self._own_generators():
            timestep = batch.reset(seed)
        self._steps = random_steps(spaces, batch, timestep, seed)
        self.obs, self.seconds = [timestep.obs], list[float]()
        self._results: list[Any] = [(timestep.obs, *np.zeros((3, batch.size)))]

    def step(self) -> None:
        with self._own_generators():
            _, (step_result, *_), seconds = next(self._steps)
        self.obs.append(step_result.next_obs)
        self.seconds.append(seconds)
        self._results.append((step_result.next_obs, *step_result[:3]))

    def run(self, steps: int | None = None, between: Callable[[], None] = lambda: None) -> "_Play":
        """Take `steps` steps, or with `None` as many as are quick."""
        deadline = time.monotonic() + _MAX_SECONDS
        for turn in range(steps or _MAX_STEPS):
            if not steps and turn >= _MIN_STEPS and time.monotonic() > deadline:
                break
            between()
            self.step()
        return self

    @property
    def table(self) -> NDArray[Any]:
        """Each observation, with the reward and the two flags that came with it, as one row."""
        rows = (jax.tree.leaves(result) for result in self._results)
        return np.array([np.concatenate([x.ravel() for x in row]) for row in rows])

    @contextlib.contextmanager
    def _own_generators(self) -> Iterator[None]:
        others = self._swap(self._generators)
        try:
            yield
        finally:
            self._generators = self._swap(others)

    def _swap(self, generators: list[Any]) -> list[Any]:
        before = [random.getstate(), np.random.get_state()]  # noqa: NPY002
        before += [space._np_random for space in self._spaces]  # noqa: SLF001
        random.setstate(generators[0])
        np.random.set_state(generators[1])  # noqa: NPY002
        for space, generator in zip(self._spaces, generators[2:], strict=True):
            space._np_random = generator  # noqa: SLF001
        return before


def probe(env_spec: EnvSpec, *, needs_several: bool = True, apart: bool = False) -> Probe:
    """Take a few random steps, to find an environment's offsets, speed and limits.

    Instances whose past does not show after a reset are left for the run, as spares. An environment
    that the run will keep `apart`, in workers, is probed in a worker too: it might crash.
    """
    crash = None
    for _ in range(_TRIES):
        try:
            found = _probe_once(env_spec, needs_several, apart)
        except CrashError as error:
            crash = crash or str(error)
        except UpslopeError:
            break
        else:
            return found._replace(crash=crash)
    return Probe(env_spec, crash=crash)


def _probe_once(env_spec: EnvSpec, needs_several: bool, apart: bool) -> Probe:
    if env_spec.compiled:
        return Probe(_with_compiled_offsets(env_spec))
    if not env_spec.factory:
        return _probe_instance(env_spec)
    if not apart:
        return _probe_factory(env_spec, needs_several)
    if env_spec.is_standard:
        return Probe(env_spec)
    env_spec.close()
    spaces, only_one, *rest = in_worker(partial(_probe_in_worker, env_spec, needs_several))
    return Probe(dataclasses.replace(env_spec.with_spaces(spaces), only_one=only_one), *rest)


def _probe_in_worker(env_spec: EnvSpec, needs_several: bool) -> tuple[Any, ...]:
    """The findings of `_probe_factory`, in a form that holds none of the user's code."""
    with contextlib.closing(env_spec):
        first = made(env_spec.take)  # Its spaces are the ones that all instances here share.
        env_spec.spares.append(first)
        here = env_spec.with_spaces(
            Spaces.of(first.observation_space, first.action_space, env_spec.keys)
        )
        found, *rest = _probe_factory(here, needs_several)
    return found.spaces, found.only_one, *rest


def interfere(env_spec: EnvSpec, one: Any, other: Any) -> bool:
    """Whether stepping one single environment changes what another returns."""
    spaces = _precise(env_spec)
    with contextlib.suppress(UpslopeError):
        ours, theirs = SyncVectorEnv([one], spaces), SyncVectorEnv([other], spaces)
        return _interfere(_Play(ours, spaces, 0).run(), ours, theirs, spaces)[0]
    return False


def has_one_start(env_spec: EnvSpec) -> bool:
    """`Probe.has_one_start` for a compiled environment, which costs a compilation."""
    with contextlib.closing(env_spec.open(1)) as batch, contextlib.suppress(UpslopeError):
        return _ignores_seed(*(_Play(batch, env_spec.spaces, x).run(_MAX_STEPS) for x in range(2)))
    return False


def _precise(env_spec: EnvSpec) -> Spaces:
    return env_spec.spaces._replace(observation=offsets.precise(env_spec.spaces.observation))


def _with_offsets(env_spec: EnvSpec, batches: list[Tree]) -> EnvSpec:
    space = offsets.with_offsets(env_spec.spaces.observation, batches)
    return env_spec.with_spaces(env_spec.spaces._replace(observation=space))


def _with_compiled_offsets(env_spec: EnvSpec) -> EnvSpec:
    assert env_spec.compiled
    space = _precise(env_spec).observation
    boxes = [leaf.dtype for leaf in space.leaves if leaf.kind == "box"]
    if all(np.can_cast(jax.dtypes.canonicalize_dtype(x), np.float32) for x in boxes):
        return env_spec
    starts = env_spec.compiled.raw_starts(8)
    return _with_offsets(env_spec, [space.map(lambda leaf, x: leaf.conform(x, (8,)), starts)])


def _probe_instance(env_spec: EnvSpec) -> Probe:
    """An instance or a vector environment takes steps only if float32 might be too coarse."""
    env, spaces = made(env_spec.take), _precise(env_spec)
    env_spec.spares.extend([env] if env_spec.make else ())
    play = _Play(
        GymnasiumVectorEnv(env, spaces) if env_spec.is_vector else SyncVectorEnv([env], spaces),
        spaces,
        0,
    )
    leaves = spaces.observation.leaves
    starts = np.hstack([x.pick(play.obs[0]).reshape(env_spec.count or 1, -1) for x in leaves])
    if any(offsets.is_wide(leaf, leaf.pick(play.obs[0])) for leaf in leaves):
        env_spec = _with_offsets(env_spec, play.run(2 * _MIN_STEPS).obs)
    return Probe(env_spec, has_one_start=len(starts) > 1 and bool((starts == starts[:1]).all()))


def _probe_factory(env_spec: EnvSpec, needs_several: bool) -> Probe:
    spaces, envs, are_reusable = _precise(env_spec), [made(env_spec.take)], False
    try:
        ours = SyncVectorEnv(envs, spaces)
        first = _Play(ours, spaces, 0)
        state = state_of(envs[0])
        seconds = min(first.run().seconds)  # The first steps are slow for any code.
        if env_spec.is_standard:
            are_reusable = True
            return Probe(env_spec, seconds)
        only_one, second = _add_second(env_spec, envs, first) if needs_several else (None, None)
        second = second or _Play(ours, spaces, 1).run(len(first.seconds))
        are_reusable = np.array_equal(_Play(ours, spaces, 0).table[0], first.table[0])
        are_reusable &= same_state(state, state_of(envs[0])) and not only_one
        # Only the steps that are always made count, or offsets would depend on the clock.
        batches = [obs for x in (first, second) for obs in x.obs[: 1 + _MIN_STEPS]]
        env_spec = dataclasses.replace(_with_offsets(env_spec, batches), only_one=only_one)
        return Probe(env_spec, seconds, _ignores_seed(first, second))
    finally:
        (env_spec.spares.extend if are_reusable else env_spec.release)(envs)


def _add_second(
    env_spec: EnvSpec, envs: list[Any], first: _Play
) -> tuple[str | None, _Play | None]:
    """Add a second instance to `envs`. Gives the reason why two cannot coexist, or its play."""
    spaces = _precise(env_spec)
    for _ in range(2):  # It may have failed by chance.
        try:
            if overlap(envs[0], other := env_spec.take()):
                return None, None  # The run raises an error for this.
            envs.append(other)
            theirs = SyncVectorEnv([other], spaces)
            _Play(theirs, spaces, 1)
            break
        except Exception as error:
            env_spec.release(envs[1:])
            del envs[1:]
            cause = error.__cause__ or error
            reason = f"a second instance fails while one is open ({type(cause).__name__}: {cause})"
    else:
        return reason, None
    are_shared, second = _interfere(first, SyncVectorEnv(envs[:1], spaces), theirs, spaces)
    if are_shared:
        return "its instances share one simulator, so a step of one changes the others", None
    return None, second


def _interfere(
    alone: _Play, ours: SyncVectorEnv, theirs: SyncVectorEnv, spaces: Spaces
) -> tuple[bool, _Play | None]:
    """Whether `theirs` disturbs `ours`, and a play of `theirs` if one ran to its end.

    Some number must always repeat when one environment plays alone, and never beside another.
    A fault counts as a change of them all: an action may be legal only in the other's state.
    """
    steps, expected = len(alone.seconds), alone.table
    suspect, whole = np.ones(expected.shape, bool), None
    for _ in range(_CONFIRMATIONS + expected.size.bit_length() // 2):
        with contextlib.suppress(UpslopeError):
            disturbed, other = _Play(ours, spaces, 0), _Play(theirs, spaces, 1)
            suspect &= disturbed.run(steps, other.step).table != expected
            whole = other
        if suspect.any():
            suspect &= _Play(ours, spaces, 0).run(steps).table == expected
        if not suspect.any():
            break
    return bool(suspect.any()), whole


def _ignores_seed(one: _Play, other: _Play) -> bool:
    """Whether plays from two seeds start alike, or some reading changes alike in both."""
    ours, theirs = one.table[:, :-3], other.table[:, :-3]
    is_scripted = (ours == theirs).all(axis=0) & (ours != ours[:1]).any(axis=0)
    return bool(np.array_equal(ours[0], theirs[0]) or is_scripted.any())
