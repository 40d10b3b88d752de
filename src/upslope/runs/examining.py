"""A look inside a run, on experience that is gathered for it alone and never learned from."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from upslope.agents.registry import build
from upslope.core.compiling import jit
from upslope.core.keys import Stream, as_key, env_seed, key_data
from upslope.core.protocols import Agent, Dials, Params
from upslope.core.retracing import bind, retraced
from upslope.core.rollout import Rollout
from upslope.envs.source import Source
from upslope.learning.phases import Batch, Phase
from upslope.rules.pruning import by_name
from upslope.runners import loop
from upslope.runs.checkpoint import Position
from upslope.runs.plan import Plan

_PURPOSE = 3  # Among the streams of evaluation.
_MOST_VALUES = 2**16
_LAYERS = {"dot_general", "conv_general_dilated"}
_REARRANGEMENTS = {"reshape", "transpose", "broadcast_in_dim", "convert_element_type"}

Sights = dict[str, dict[str, Any]]
"""For each kind of thing that was asked for, arrays by name."""


class Examiner:
    """Weights, gradients, activations and predicted frames. Of a team, the first member's."""

    def __init__(self, plan: Plan, source: Source, kinds: Collection[str]) -> None:
        # Rematerialisation changes no value, and would hide layers inside loops.
        self._agent = build(plan.agent.changed(remat=None), source.spaces, plan.addons)
        self._source, self._acts = source, set(kinds) != {"weights"}
        self._act = loop.jit_act(self._agent.actor)
        self._examine = jit(functools.partial(_examine, self._agent, frozenset(kinds)))
        self._collectors: dict[int, loop.Collector] = {}
        self._batches = contextlib.ExitStack()

    def __call__(self, position: Position, dials: Dials, stopping: Callable[[], bool]) -> Sights:
        """What there is to see of a seed as it stands."""
        seed, state = position.seed, position.state
        key = key_data(seed, Stream.EVALUATION, _PURPOSE, position.iteration)
        rollout = None
        if self._acts:
            act = loop.bound(self._act, self._agent.snapshot(state.agent), key)  # type: ignore[arg-type]
            rollout = self._collector(seed).collect(act, stopping).rollout
        sights: Sights = jax.device_get(
            self._examine(state.agent, state.replay, rollout, dials, key)
        )
        return sights

    def close(self) -> None:
        """Release the environments."""
        self._batches.close()

    def _collector(self, seed: int) -> loop.Collector:
        """Its episodes go on from one look to the next, or only their starts would be seen."""
        if seed not in self._collectors:
            batch = self._source.open(self._agent.rollout_shape[1])
            self._batches.callback(batch.close)
            start = env_seed(seed, Stream.EVALUATION, _PURPOSE)
            self._collectors[seed] = loop.Collector(self._agent, batch, start)
        return self._collectors[seed]


def _examine(
    agent: Agent,
    kinds: Collection[str],
    state: Any,
    replay: Any,
    rollout: Rollout | None,
    dials: Dials,
    key: Any,
) -> Sights:
    def look(params: Params, turns: list[tuple[Phase, Batch]]) -> Sights:
        sights: Sights = {kind: {} for kind in _LOOKS.keys() & kinds}
        for (phase, batch), kind in itertools.product(turns, sights):
            sights[kind] = _LOOKS[kind](phase, params, batch) | sights[kind]
        return sights

    examine = functools.partial(agent.examine, state, replay)
    sights: Sights = examine(rollout, dials, as_key(key), look)
    if "weights" in kinds:  # With no rollout, as preparing one rescales a critic.
        sights["weights"] = examine(None, dials, as_key(key), lambda params, _: by_name(params))
    return sights


def gradients(phase: Phase, params: Params, batch: Batch) -> dict[str, Array]:
    """Of the sum of a phase's losses, before any fusion or clip."""
    slopes = jax.grad(phase.objective(params, batch).total, has_aux=True)(phase.trained(params))[0]
    return {f"{phase.name}/{name}": x for name, x in by_name(slopes).items()}


def activations(phase: Phase, params: Params, batch: Batch) -> dict[str, Array]:
    """What each weight matrix or kernel is first applied to, found by following the weights."""
    names = {id(x): (name, x) for name, x in by_name(params).items()}  # Holding x keeps ids unique.
    found: dict[str, Array] = {}

    def watch(equation: JaxprEqn, operands: list[Any]) -> Any:
        results, kind = bind(equation, operands), equation.primitive.name
        weights = [names[id(x)][0] for x in operands if id(x) in names]
        if weights and kind in _REARRANGEMENTS:
            names[id(results[0])] = weights[0], results[0]
        elif len(weights) == 1 and kind in _LAYERS:
            (values,) = (x for x in operands if id(x) not in names)
            found.setdefault(weights[0], _thinned(values))
        return results

    retraced(phase.losses, watch, params, batch)(params, batch)
    return found


def frames(phase: Phase, params: Params, batch: Batch) -> dict[str, Any]:
    """The first few of what a phase's decoder should give, each beside what it does give."""
    pairs = phase.frames(params, batch) if phase.frames else {}
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:8], pairs)  # type: ignore[no-any-return]


def _thinned(values: Array) -> Array:
    """Whole rows are dropped: a stride through all entries could keep meeting one unit."""
    rows = values.reshape(-1, values.shape[-1]) if values.size else values.ravel()
    return rows[:: int(np.ceil(max(1, values.size / _MOST_VALUES))) | 1]


_LOOKS = {"gradients": gradients, "activations": activations, "frames": frames}
