"""What a policy or a function would have done at each step of logged episodes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from upslope.backend.jit import jit
from upslope.core.errors import UpslopeError, wrap_user_error
from upslope.core.leaf import Tree
from upslope.core.masks import MaskLayout
from upslope.core.prng import Stream, as_key, key_data
from upslope.core.transitions import TimeStep
from upslope.data.dataset import Dataset, contents_of, steps_for
from upslope.inference.players import Controller, checked_action
from upslope.inference.policy_data import PolicyData

_ROWS_AT_ONCE = 1_024


def actions_along(
    policy: PolicyData | Controller, data: Dataset, *, sample: bool = False, seed: int = 0
) -> Tree:
    """Internal actions within their bounds. A policy's memory follows what the log did."""
    space = contents_of(data).spaces.action
    actions = (
        _scan_over_data(_program(policy.agent.actor, sample), policy, data, seed)
        if isinstance(policy, PolicyData)
        else _of_function(policy, data)
    )
    return space.map(lambda leaf, x: leaf.from_env(leaf.to_env(x, np), (len(x),)), actions)


def probabilities_along(policy: PolicyData, data: Dataset) -> Any:
    """The probability of each logged action, or `None` for a policy that has no actor."""
    actor: Any = policy.agent.actor
    if "actor" not in actor.networks.groups:
        return None
    return np.exp(_scan_over_data(_program(actor, None), policy, data, 0), dtype=np.float64)


def _scan_over_data(program: Any, policy: PolicyData, data: Dataset, seed: int) -> Tree:
    steps = steps_for(data, policy.spaces)
    if policy.metadata.saw_masks and steps.mask.all():
        raise UpslopeError(
            "This policy was trained with action masks, and the data have none. Read them "
            "with mask=."
        )
    last_reward = np.where(steps.first, 0, np.roll(steps.reward, 1))
    timestep = policy.completed(TimeStep(steps.obs, steps.mask, steps.first, last_reward))
    count, actor = len(steps.first), policy.agent.actor
    rows, carry, parts = (timestep, steps.action, np.arange(count)), actor.init_carry(1), []
    for start in range(0, count, _ROWS_AT_ONCE):
        places = np.arange(start, start + _ROWS_AT_ONCE)[:, None] % count
        part = jax.tree.map(lambda x, places=places: x[places], rows)
        key = key_data(seed, Stream.SAMPLING)
        carry, actions = program(policy.snapshot, carry, part, key)
        parts.append(actions)
    return jax.tree.map(lambda *x: np.concatenate(x)[:count, 0], *parts)


@functools.lru_cache(maxsize=16)
def _program(actor: Any, sample: bool | None) -> Any:
    """A scan that gives greedy or sampled actions, or for `None` logged ones' log-probabilities."""

    def follow(snapshot: Any, carry: Any, rows: Any, root: Any) -> Any:
        def step(carry: Any, row: Any) -> tuple[Any, Tree]:
            timestep, logged, number = row
            key = jax.random.fold_in(as_key(root), number[0])
            action, after, _ = actor.act(snapshot, carry, timestep, key, explore=bool(sample))
            if sample is None:
                net = actor.acting_net(snapshot)
                action = net.policy(actor.encode(net, carry, timestep)[0]).log_prob(logged)
            inputs = actor.encoder.acting_inputs(timestep, carry)
            last_action = actor.encoder.next_carry(inputs, after.memory, logged).last_action
            return after._replace(last_action=last_action), action

        return jax.lax.scan(step, jax.tree.map(jnp.asarray, carry), rows)

    return jit(follow)


def _of_function(function: Controller, data: Dataset) -> Tree:
    spaces, steps, _ = contents_of(data)
    obs = spaces.observation.map(
        lambda leaf, x: x if x.dtype == "f8" else x.astype(leaf.dtype), steps.obs
    )
    is_asked, actions = ~np.roll(steps.terminated, 1), jax.tree.map(np.copy, steps.action)
    for row in np.flatnonzero(is_asked):
        try:
            seen = spaces.observation.map(lambda _, x, row=row: x[row].copy(), obs)
            chosen = spaces.action.map(checked_action, function(seen))
        except Exception as error:
            raise UpslopeError(str(wrap_user_error("The function", error))) from error
        for leaf in spaces.action.leaves:
            leaf.pick(actions)[row] = leaf.from_env(leaf.pick(chosen), ())
    if (MaskLayout(spaces.action).rules_out(steps.mask, actions) & steps.acted).any():
        raise UpslopeError("The function chose an action that the data's mask rules out.")
    return actions
