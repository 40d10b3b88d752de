"""Behaviour cloning into the networks of any agent, which then starts from them."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from upslope.config.fields import with_default
from upslope.config.schedules import Linear, Scheduled
from upslope.core.leaf import Leaf, Tree
from upslope.core.spaces import Spaces
from upslope.learning.agent import Agent
from upslope.learning.batch import Batch, Step
from upslope.learning.net import Net
from upslope.learning.offline import Offline
from upslope.learning.phase import LossOutput, Phase
from upslope.maths.td import large_margin_loss
from upslope.nets.action_spaces import DiscreteActions
from upslope.nets.batch_norm import has_statistics, with_batch_statistics
from upslope.nets.critics import QHead
from upslope.nets.encoder import EncoderConfig
from upslope.nets.networks import Networks
from upslope.nets.policies import Deterministic, PolicyHead, uniform_action

_NOISE, _RANDOM_SHARE, _MARGIN = 0.2, 0.05, 0.8
_SQUASHED_BOUND = 0.99


def acting_head(networks: Networks) -> str | None:
    """The group that chooses actions, if it is one that can be cloned into."""
    heads = [name for name in networks.acting if name not in networks.encoders]
    is_known = len(heads) == 1 and (
        heads == ["actor"] or isinstance(networks.groups[heads[0]], QHead)
    )
    return heads[0] if is_known else None


@dataclass(frozen=True, kw_only=True)
class Cloning(Offline):
    """Fits a student's policy to the extra `label`, with noise so that the clone still explores."""

    learning_rate: Scheduled = with_default(Offline, "learning_rate", Linear(2e-3, 1e-5))
    student: Any = None
    head: Any = "actor"

    @classmethod
    def of(cls, student: Agent, head: str) -> "Cloning":
        settings = {x.name: getattr(student, x.name) for x in dataclasses.fields(EncoderConfig)}
        starts = {name: line.start for name, line in student.schedules().items()}
        size = 32 if student.memory else 256
        return cls(**settings, batch_size=size, student=student.with_values(starts), head=head)

    def networks(self, spaces: Spaces, key: Array) -> Networks:
        networks = self.student.networks(spaces, key)
        return Networks(
            **{name: networks.groups[name] for name in networks.acting}, acting=[self.head]
        )

    def act(self, net: Net, step: Step, key: Array | None) -> tuple[Any, ...]:
        return self.student.act(net, step, None)[0], {}

    def initial_state(self, spaces: Spaces) -> dict[str, Any]:
        return dict(self.student.initial_state(spaces))

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        features, head = net.features(batch), net[self.head]
        if isinstance(head, QHead):
            actions = DiscreteActions(net.spaces.action)
            taken, legal = actions.flat(batch.label), actions.legal(batch.mask)
            return LossOutput(
                {"margin": large_margin_loss(head.values(features), taken, legal, _MARGIN)}
            )
        policy, state = head(features, batch.mask), {}
        if has_statistics(net.params["actor"]):
            policy, state["actor"] = with_batch_statistics(
                head, lambda actor: actor(features, batch.mask), batch.valid
            )
        if isinstance(policy, Deterministic):
            error = policy.vector - policy.actions.flat(batch.label)
            return LossOutput({"policy": jnp.square(error).sum(axis=-1)}, {}, state)
        action = _noisy_labels(net, batch, is_squashed=not isinstance(head, PolicyHead))
        return LossOutput({"policy": -policy.log_prob(action)}, {}, state)

    def phases(self) -> list[Phase]:
        return [Phase("actor", ["encoder", self.head], self.loss, self.adam())]


def _noisy_labels(net: Net, batch: Batch, *, is_squashed: bool) -> Tree:
    """The batch's labels, with Gaussian noise on Box entries and some choices made at random."""
    space = net.spaces.action
    keys = iter(jax.random.split(batch.key, 1 + len(space.leaves)))

    def noisy(leaf: Leaf, action: Array, other: Array) -> Array:
        if leaf.kind != "box":
            return jnp.where(
                jax.random.bernoulli(next(keys), _RANDOM_SHARE, action.shape), other, action
            )
        noise = _NOISE * jax.random.normal(next(keys), action.shape, jnp.float32)
        if not is_squashed:
            return action + noise
        return jnp.tanh(jnp.arctanh(action.clip(-_SQUASHED_BOUND, _SQUASHED_BOUND)) + noise)

    return space.map(noisy, batch.label, uniform_action(space, batch.mask, next(keys)))
