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

    source: EnvSpec
    """With any offsets in its spaces, and with the reason if there can be only one instance."""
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


def probe(source: EnvSpec, *, needs_several: bool = True, apart: bool = False) -> Probe:
    """Environments whose past does not show after a reset are left for the run, as spares.

    One that the run will keep `apart`, in workers, is probed in a worker too: it might crash.
    """
    crash = None
    for _ in range(_TRIES):
        try:
            found = _once(source, needs_several, apart)
        except CrashError as error:
            crash = crash or str(error)
        except UpslopeError:
            break
        else:
            return found._replace(crash=crash)
    return Probe(source, crash=crash)


def _once(source: EnvSpec, needs_several: bool, apart: bool) -> Probe:
    if source.compiled:
        return Probe(_with_compiled_offsets(source))
    if not source.factory:
        return _probe_instance(source)
    if not apart:
        return _probe_factory(source, needs_several)
    if source.is_standard:
        return Probe(source)
    source.close()
    spaces, only_one, *rest = in_worker(partial(_probe_in_worker, source, needs_several))
    return Probe(dataclasses.replace(source.with_spaces(spaces), only_one=only_one), *rest)


def _probe_in_worker(source: EnvSpec, needs_several: bool) -> tuple[Any, ...]:
    """The findings of `_probe_factory`, in a form that holds none of the user's code."""
    with contextlib.closing(source):
        first = made(source.take)  # Its spaces are the ones that all instances here share.
        source.spares.append(first)
        here = source.with_spaces(
            Spaces.of(first.observation_space, first.action_space, source.keys)
        )
        found, *rest = _probe_factory(here, needs_several)
    return found.spaces, found.only_one, *rest


def interfere(source: EnvSpec, one: Any, other: Any) -> bool:
    """Whether stepping one single environment changes what another returns."""
    spaces = _precise(source)
    with contextlib.suppress(UpslopeError):
        ours, theirs = SyncVectorEnv([one], spaces), SyncVectorEnv([other], spaces)
        return _interfere(_Play(ours, spaces, 0).run(), ours, theirs, spaces)[0]
    return False


def has_one_start(source: EnvSpec) -> bool:
    """`Probe.has_one_start` for a compiled environment, which costs a compilation."""
    with contextlib.closing(source.open(1)) as batch, contextlib.suppress(UpslopeError):
        return _agree(*(_Play(batch, source.spaces, x).run(_MAX_STEPS) for x in range(2)))
    return False


def _precise(source: EnvSpec) -> Spaces:
    return source.spaces._replace(observation=offsets.precise(source.spaces.observation))


def _with_offsets(source: EnvSpec, batches: list[Tree]) -> EnvSpec:
    space = offsets.with_offsets(source.spaces.observation, batches)
    return source.with_spaces(source.spaces._replace(observation=space))


def _with_compiled_offsets(source: EnvSpec) -> EnvSpec:
    assert source.compiled
    space = _precise(source).observation
    boxes = [leaf.dtype for leaf in space.leaves if leaf.kind == "box"]
    if all(np.can_cast(jax.dtypes.canonicalize_dtype(x), np.float32) for x in boxes):
        return source
    starts = source.compiled.raw_starts(8)
    return _with_offsets(source, [space.map(lambda leaf, x: leaf.conform(x, (8,)), starts)])


def _probe_instance(source: EnvSpec) -> Probe:
    """An instance or a vector environment takes steps only if float32 might be too coarse."""
    env, spaces = made(source.take), _precise(source)
    source.spares.extend([env] if source.make else ())
    play = _Play(
        GymnasiumVectorEnv(env, spaces) if source.is_vector else SyncVectorEnv([env], spaces),
        spaces,
        0,
    )
    leaves = spaces.observation.leaves
    starts = np.hstack([x.pick(play.obs[0]).reshape(source.count or 1, -1) for x in leaves])
    if any(offsets.is_wide(leaf, leaf.pick(play.obs[0])) for leaf in leaves):
        source = _with_offsets(source, play.run(2 * _MIN_STEPS).obs)
    return Probe(source, has_one_start=len(starts) > 1 and bool((starts == starts[:1]).all()))


def _probe_factory(source: EnvSpec, needs_several: bool) -> Probe:
    spaces, envs, are_reusable = _precise(source), [made(source.take)], False
    try:
        ours = SyncVectorEnv(envs, spaces)
        first = _Play(ours, spaces, 0)
        state = state_of(envs[0])
        seconds = min(first.run().seconds)  # The first steps are slow for any code.
        if source.is_standard:
            are_reusable = True
            return Probe(source, seconds)
        only_one, second = _add_second(source, envs, first) if needs_several else (None, None)
        second = second or _Play(ours, spaces, 1).run(len(first.seconds))
        are_reusable = np.array_equal(_Play(ours, spaces, 0).table[0], first.table[0])
        are_reusable &= same_state(state, state_of(envs[0])) and not only_one
        # Only the steps that are always made count, or offsets would depend on the clock.
        batches = [obs for x in (first, second) for obs in x.obs[: 1 + _MIN_STEPS]]
        source = dataclasses.replace(_with_offsets(source, batches), only_one=only_one)
        return Probe(source, seconds, _agree(first, second))
    finally:
        (source.spares.extend if are_reusable else source.release)(envs)


def _add_second(source: EnvSpec, envs: list[Any], first: _Play) -> tuple[str | None, _Play | None]:
    """Add a second instance to `envs`. Gives the reason why two cannot coexist, or its play."""
    spaces = _precise(source)
    for _ in range(2):  # It may have failed by chance.
        try:
            if overlap(envs[0], other := source.take()):
                return None, None  # The run raises an error for this.
            envs.append(other)
            theirs = SyncVectorEnv([other], spaces)
            _Play(theirs, spaces, 1)
            break
        except Exception as error:
            source.release(envs[1:])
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
    """Some number must always repeat when one environment plays alone, and never beside another.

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


def _agree(one: _Play, other: _Play) -> bool:
    ours, theirs = one.table[:, :-3], other.table[:, :-3]
    is_scripted = (ours == theirs).all(axis=0) & (ours != ours[:1]).any(axis=0)
    return bool(np.array_equal(ours[0], theirs[0]) or is_scripted.any())
