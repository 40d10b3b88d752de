"""Weights, gradients and activations, on separate rollouts that are never learned from."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from upslope.backend.jaxpr import bind, retraced
from upslope.backend.jit import jit
from upslope.core.interfaces import BuiltAgent, Hyperparameters, Params
from upslope.core.prng import Stream, as_key, env_seed, key_data
from upslope.core.transitions import Rollout
from upslope.envs.spec import EnvSpec
from upslope.io.checkpoint import SeedState
from upslope.learning.batch import Batch
from upslope.learning.net import Net
from upslope.learning.phase import Phase
from upslope.registry import build
from upslope.rules.pruning import by_name
from upslope.runners import collect_loop
from upslope.training.run_config import RunConfig

_PURPOSE = 3  # Among the streams of evaluation.
_MOST_VALUES = 2**16
_LAYERS = {"dot_general", "conv_general_dilated"}
_REARRANGEMENTS = {"reshape", "transpose", "broadcast_in_dim", "convert_element_type"}

DiagnosticArrays = dict[str, dict[str, Any]]
"""For each kind of thing that was asked for, arrays by name."""


class Diagnostics:
    """Weights, gradients, activations and predicted frames. Of a team, the first member's."""

    def __init__(self, config: RunConfig, env_spec: EnvSpec, kinds: Collection[str]) -> None:
        # Rematerialization changes no value, and would hide layers inside loops.
        self._agent = build(config.agent.changed(remat=None), env_spec.spaces, config.all_addons)
        self._env_spec, self._acts = env_spec, set(kinds) != {"weights"} and not config.is_offline
        self._act = collect_loop.jit_act(self._agent.actor, self._agent.spaces)
        self._examine = jit(functools.partial(_examine, self._agent, frozenset(kinds)))
        self._collectors: dict[int, collect_loop.Collector] = {}
        self._batches = contextlib.ExitStack()

    def __call__(
        self, seed_state: SeedState, hyperparameters: Hyperparameters, stopping: Callable[[], bool]
    ) -> DiagnosticArrays:
        seed, state = seed_state.seed, seed_state.state
        key = key_data(seed, Stream.EVALUATION, _PURPOSE, seed_state.iteration)
        rollout = None
        if self._acts:
            snapshot = self._agent.snapshot(state.agent)
            act = collect_loop.bound(self._act, self._agent.spaces, snapshot, key)  # type: ignore[arg-type]
            rollout = self._collector(seed).collect(act, stopping).rollout
        diagnostics: DiagnosticArrays = jax.device_get(
            self._examine(state.agent, state.detached().replay, rollout, hyperparameters, key)
        )
        return diagnostics

    def close(self) -> None:
        self._batches.close()

    def _collector(self, seed: int) -> collect_loop.Collector:
        """A seed's collector. It is kept between calls, or only episodes' starts would be seen."""
        if seed not in self._collectors:
            batch = self._env_spec.open(self._agent.rollout_shape[1])
            self._batches.callback(batch.close)
            start = env_seed(seed, Stream.EVALUATION, _PURPOSE)
            self._collectors[seed] = collect_loop.Collector(self._agent, batch, start)
        return self._collectors[seed]


def _examine(
    agent: BuiltAgent,
    kinds: Collection[str],
    state: Any,
    replay: Any,
    rollout: Rollout | None,
    hyperparameters: Hyperparameters,
    key: Any,
) -> DiagnosticArrays:
    def inspect(net: Net, batches: list[tuple[Phase, Batch]]) -> DiagnosticArrays:
        diagnostics: DiagnosticArrays = {kind: {} for kind in _PROBES.keys() & kinds}
        for (phase, batch), kind in itertools.product(batches, diagnostics):
            diagnostics[kind] = _PROBES[kind](phase, net, batch) | diagnostics[kind]
        return diagnostics

    examine = functools.partial(agent.examine, state, replay)
    diagnostics: DiagnosticArrays = examine(rollout, hyperparameters, as_key(key), inspect)
    if "weights" in kinds:  # With no rollout, as preparing one rescales a critic.
        diagnostics["weights"] = examine(
            None, hyperparameters, as_key(key), lambda net, _: by_name(net.params)
        )
    return diagnostics


def gradients(phase: Phase, net: Net, batch: Batch) -> dict[str, Array]:
    """Gradients of the sum of a phase's losses, before any fusion or clipping."""
    grads = jax.grad(phase.objective(net, batch).total, has_aux=True)(phase.trained(net.params))[0]
    return {f"{phase.name}/{name}": x for name, x in by_name(grads).items()}


def activations(phase: Phase, net: Net, batch: Batch) -> dict[str, Array]:
    """What each weight matrix or kernel is first applied to, found by following the weights."""
    names = {id(x): (name, x) for name, x in by_name(net.params).items()}  # x keeps its id.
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

    def losses(params: Params, batch: Batch) -> Any:
        return phase.evaluate(net.with_params(params), batch).losses

    retraced(losses, watch, net.params, batch)(net.params, batch)
    return found


def frames(phase: Phase, net: Net, batch: Batch) -> dict[str, Any]:
    """The first few target frames of a phase's decoder, each with its prediction."""
    pairs = phase.frames(net, batch) if phase.frames else {}
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:8], pairs)  # type: ignore[no-any-return]


def _thinned(values: Array) -> Array:
    """Whole rows are dropped: a stride through all entries could keep meeting one unit."""
    rows = values.reshape(-1, values.shape[-1]) if values.size else values.ravel()
    return rows[:: int(np.ceil(max(1, values.size / _MOST_VALUES))) | 1]


_PROBES = {"gradients": gradients, "activations": activations, "frames": frames}
