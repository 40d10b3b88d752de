"""A policy's probabilities and values at one observation, in the environment's units."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from upslope.backend.jit import jit
from upslope.core.errors import UpslopeError
from upslope.core.masks import MaskLayout
from upslope.core.transitions import TimeStep
from upslope.inference.policy_data import PolicyData, critic_names
from upslope.learning.batch import Step
from upslope.learning.net import Net
from upslope.nets.critics import QHead

Query = tuple[PolicyData, Any, TimeStep]
"""A policy, its carry, and a timestep of one environment."""


def probabilities(trained: PolicyData, carry: Any, timestep: TimeStep) -> Any:
    """Nested like the action: [*shape, choices] for a discrete leaf, and `None` for a Box."""
    space = trained.spaces.action
    if not (slices := MaskLayout(space).slices):
        raise UpslopeError("The actions are continuous. Use log_prob(obs, action).")
    flat = _run_query(_marginals, trained, carry, timestep)

    def table(leaf: Any) -> Any:
        counts = leaf.counts.ravel()
        padded = np.zeros((len(counts), counts.max()))
        padded[np.arange(counts.max()) < counts[:, None]] = flat[slices[leaf]]
        return padded.reshape(*leaf.shape, -1)

    return space.map(lambda leaf: table(leaf) if leaf in slices else None)


def log_prob(trained: PolicyData, carry: Any, timestep: TimeStep, action: Any) -> float:
    space = trained.spaces.action
    internal = space.map(lambda leaf, x: leaf.from_env(x, ())[None], action)
    for leaf in (x for x in space.leaves if x.kind == "box"):
        if ((abs(leaf.pick(internal)) > 1 + 1e-6) & leaf.bounded).any():
            raise UpslopeError(f"{leaf.name} is outside its space, {leaf.low} to {leaf.high}.")
    widths = [x for leaf in space.leaves if leaf.kind == "box" for x in leaf.unit[1].flat if x > 0]
    found = float(_run_query(_log_prob, trained, carry, timestep, internal))
    return -np.inf if found < -1e8 else found - float(np.log(widths).sum())


def value(trained: PolicyData, carry: Any, timestep: TimeStep) -> float:
    return float(_run_query(_value, _with_critics(trained), carry, timestep))


def q_values(trained: PolicyData, carry: Any, timestep: TimeStep) -> Any:
    """With an axis for each discrete entry of the action."""
    actor: Any = trained.agent.actor
    if not any(isinstance(x, QHead) for x in actor.networks.groups.values()):
        raise UpslopeError(
            f"{trained.settings.name} has no value for each action here. Use value(obs)."
        )
    counts = [count for leaf in trained.spaces.action.leaves for count in leaf.counts.flat]
    return _run_query(_q_values, _with_critics(trained), carry, timestep).reshape(counts)


def _with_critics(trained: PolicyData) -> PolicyData:
    if trained.critics is None and critic_names(trained.agent):
        raise UpslopeError(
            "This policy's file holds no critic: it was pruned, trained with critic_only, or "
            "saved by upslope 0.1. Take the policy from up.resume(folder), which has it."
        )
    return trained._replace(snapshot=trained.with_critics())


def _run_query(query: Callable[..., Any], trained: PolicyData, *arguments: Any) -> Any:
    program = _program(query, trained.agent.actor)
    final = {name: np.float32(x.end) for name, x in trained.settings.schedules().items()}
    return np.asarray(program(trained.snapshot, final, *arguments), np.float64)[0]


@functools.lru_cache(maxsize=32)
def _program(query: Callable[..., Any], actor: Any) -> Any:
    def answer(snapshot: Any, final: Any, carry: Any, timestep: TimeStep, *more: Any) -> Any:
        net = actor.acting_net(snapshot)
        net = actor.net(net.model, final | net.hyperparameters)
        step = actor.encode(net, carry, timestep)[0]
        return query(net.on_encoded(step), step, *more)

    return jit(answer)


def _policy(net: Net, step: Step) -> Any:
    if "actor" not in net.networks.groups:
        raise UpslopeError(f"{net.agent.name} has no probabilities. Use policy.q_values(obs).")
    return net.policy(step)


def _marginals(net: Net, step: Step) -> Any:
    return _policy(net, step).marginals()


def _log_prob(net: Net, step: Step, action: Any) -> Any:
    return _policy(net, step).log_prob(action)


def _value(net: Net, step: Step) -> Any:
    greedy = dataclasses.replace(step, action=net.agent.act(net, step, None)[0])
    return net.unscale_value(net.on_encoded(greedy).value(greedy))


def _q_values(net: Net, step: Step) -> Any:
    return net.unscale_value(net.q_values(step))
