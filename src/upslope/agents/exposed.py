"""What a user's own loss is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import Array

from upslope.core.errors import UpslopeError
from upslope.core.interfaces import Params
from upslope.core.spaces import Space, Tree
from upslope.learning.phases import Batch


class Exposed(NamedTuple):
    """An agent's outputs [T, B, ...]. One that it does not have is `None`."""

    policy: Any
    value: Array
    features: Array
    q_values: Array | None = None


@dataclass(frozen=True)
class Acts:
    """The actor of DDPG, TD3 or SAC. Continuous actions carry gradients."""

    choose: Callable[[Array | None], Tree]

    def mode(self) -> Tree:
        """The action that evaluation takes."""
        return self.choose(None)

    def sample(self, key: Array) -> Tree:
        """A drawn action; from a deterministic actor, the same one."""
        return self.choose(key)


@dataclass(frozen=True, kw_only=True)
class Minibatch:
    """Rows [T, B, ...]; T is 1 without memory. Observations and rewards are raw."""

    obs: Tree
    mask: Array
    action: Tree
    """Choices are indices from 0, and Box actions are on the scale of -1 to 1."""
    reward: Array
    terminated: Array
    truncated: Array
    next_obs: Tree
    next_mask: Array
    log_prob: Array | None = None
    advantage: Array | None = None
    """Only PPO, TRPO and A2C have these two."""
    value_target: Array
    """In the units of `Net.value`."""
    weight: Array
    """0 for rows that only pad the minibatch, and 1 for the rest."""
    key: Array


class Net:
    """The networks at the weights being differentiated.

    Each method reads the minibatch's own observations, or raw ones of the same shape.
    """

    def __init__(
        self, params: Params, outputs: Callable[[Tree, Any], Exposed], batch: Minibatch
    ) -> None:
        self.params = params
        self._outputs, self._batch = outputs, batch

    def policy(self, obs: Tree = None, mask: Array | None = None) -> Any:
        """Has `mode` and `sample`; for PPO, TRPO and A2C, `log_prob`, `entropy` and `kl` too."""
        if (policy := self._at(obs, mask).policy) is None:
            raise UpslopeError("A Q-learner has no policy network. Use net.q_values().")
        return policy

    def q_values(self, obs: Tree = None) -> Array:
        """The value of every action [T, B, actions]."""
        if (values := self._at(obs, None).q_values) is None:
            raise UpslopeError("Only DQN and PQN have q_values. Use net.value() or net.policy().")
        return values

    def value(self, obs: Tree = None) -> Array:
        """The critic's output [T, B]: of the state, or for an off-policy agent of the action."""
        return self._at(obs, None).value

    def features(self, obs: Tree = None) -> Array:
        """The output of the group "encoder" [T, B, n]."""
        return self._at(obs, None).features

    def _at(self, obs: Tree, mask: Array | None) -> Exposed:
        return self._outputs(obs, self._batch.mask if mask is None else mask)


def expose(
    space: Space,
    params: Params,
    batch: Batch,
    outputs: Callable[[Batch], Exposed],
    **targets: Array,
) -> tuple[Net, Minibatch]:
    """The two arguments of a user's loss, given an algorithm's outputs on any batch."""
    rows = batch.rows

    def shifted(obs: Tree, sign: int) -> Tree:
        return space.map(lambda leaf, x: leaf.shifted(x, sign), obs)

    def outputs_at(raw: Tree, mask: Any) -> Exposed:
        obs = rows.senses.obs if raw is None else shifted(raw, -1)
        changed = rows._replace(senses=rows.senses._replace(obs=obs), mask=mask)
        return outputs(batch._replace(rows=changed))

    minibatch = Minibatch(
        obs=shifted(rows.senses.obs, 1),
        mask=rows.mask,
        action=rows.action,
        weight=batch.weights,
        key=batch.key,
        **rows.step_result._replace(next_obs=shifted(rows.step_result.next_obs, 1))._asdict(),
        **targets,
    )
    return Net(params, outputs_at, minibatch), minibatch
