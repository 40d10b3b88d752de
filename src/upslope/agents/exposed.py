"""What a user's own loss is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jax import Array

from upslope.core.protocols import Params
from upslope.core.spaces import Tree
from upslope.maths.distributions import Joint
from upslope.nets.actor_critic import Outputs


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
    log_prob: Array
    advantage: Array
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
        self, params: Params, outputs: Callable[[Tree, Any], Outputs], batch: Minibatch
    ) -> None:
        self.params = params
        self._outputs, self._batch = outputs, batch

    def policy(self, obs: Tree = None, mask: Array | None = None) -> Joint:
        """The distribution over actions, with `mode`, `sample`, `log_prob`, `entropy` and `kl`."""
        return self._at(obs, mask).policy

    def value(self, obs: Tree = None) -> Array:
        """The critic's output [T, B]."""
        return self._at(obs, None).value

    def features(self, obs: Tree = None) -> Array:
        """The output of the group "encoder" [T, B, n]."""
        return self._at(obs, None).features

    def _at(self, obs: Tree, mask: Array | None) -> Outputs:
        batch = self._batch
        return self._outputs(
            batch.obs if obs is None else obs, batch.mask if mask is None else mask
        )
