"""Fitted Q evaluation (Le et al. 2019), as an offline agent that holds the policy fixed."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from upslope.config.fields import setting, with_default
from upslope.config.schedules import Linear, Scheduled
from upslope.core.leaf import Tree
from upslope.core.spaces import Spaces
from upslope.learning.batch import Batch, Rows, Step
from upslope.learning.net import Net
from upslope.learning.offline import Offline
from upslope.learning.phase import LossOutput, Phase
from upslope.nets.critics import action_critic
from upslope.nets.encoder import Encoder
from upslope.nets.layers import MLP, Head
from upslope.nets.networks import Networks
from upslope.nets.policies import PolicyHead

MEMBERS = 5
_CRITICS = [f"critic_{i}" for i in range(MEMBERS)]
_BINS, _SMOOTHING, _BIAS_STD = 21, 0.05, 0.1


@dataclass(frozen=True, kw_only=True)
class FittedQ(Offline):
    """Learns Q of the policy on bootstrap samples, V of the log, and the log's own policy.

    The data's extras are the policy's action at each step and at the next, and each member's
    bootstrap weight.
    """

    hidden: tuple[int, ...] = with_default(Offline, "hidden", (64, 64))
    layer_norm: bool = with_default(Offline, "layer_norm", True)
    learning_rate: Scheduled = with_default(Offline, "learning_rate", Linear(2e-3, 1e-5))
    batch_size: int = with_default(Offline, "batch_size", 128)
    scale_rewards: bool = with_default(Offline, "scale_rewards", False)
    tau: float = setting(0.2, "Polyak coefficient of the target networks.")
    least_reward: float = setting(0.0, "Values are at least this over 1 - gamma.")
    most_reward: float = setting(0.0, "Values are at most this over 1 - gamma.")

    def networks(self, spaces: Spaces, key: Array) -> Networks:
        encoder_key, value_key, actor_key, bins_key, *keys = jax.random.split(key, 4 + MEMBERS)
        entries = sum(leaf.size for leaf in spaces.action.leaves if leaf.kind == "box")
        encoder = Encoder(self, spaces).init(encoder_key)
        layers = self.layers(encoder.size)
        critic = action_critic(spaces.action, layers)
        critics: Any = {name: _init(critic, x) for name, x in zip(_CRITICS, keys, strict=True)}
        return Networks(
            encoder=encoder,
            actor=_init(PolicyHead(spaces.action, layers), actor_key),
            histograms=_init(MLP(layers.for_critic(), max(1, _BINS * entries)), bins_key),
            logged_value=_init(MLP(layers.for_critic(), 1), value_key),
            **critics,
            acting=["actor"],
            target=["encoder", "logged_value", *_CRITICS],
        )

    def act(self, net: Net, step: Step, key: Array | None) -> tuple[Any, ...]:
        return net.policy(step).mode(), {}

    def estimates(self, net: Net, rows: Rows, action: Tree) -> Array:
        """Each member's Q and then the log's V, [..., MEMBERS + 1]."""
        features = net.features(rows)
        outputs = [net[name](features, action) for name in _CRITICS]
        outputs.append(net.logged_value.forward(features)[..., 0])
        return jnp.stack(outputs, axis=-1) / jnp.sqrt(1 - self.gamma)  # So outputs stay small.

    def prepare(self, net: Net, batch: Batch, key: Array) -> Batch:
        next_values = self.estimates(net.target, batch.next, batch.next_policy_action)
        limits = jnp.array([self.least_reward, self.most_reward]) / (1 - self.gamma)
        next_values = next_values.clip(*limits)
        target = batch.n_step_return[..., None] + batch.discount[..., None] * next_values
        return batch.add(value_target=target)

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        errors = self.estimates(net, batch, batch.action) - batch.value_target
        return LossOutput(
            {
                "q": (batch.bootstrap_weights * errors[..., :-1] ** 2).sum(axis=-1),
                "value": errors[..., -1] ** 2,
                "policy": -jnp.asarray(sum(self._log_likelihoods(net, batch, batch.action)[0])),
            }
        )

    def rarity(self, net: Net, batch: Batch, action: Tree) -> Array:
        """By how many nats an action is less likely in the log than the most likely one."""
        own, best = self._log_likelihoods(net, batch, action, smoothing=_SMOOTHING / 10)
        return jnp.asarray(sum(best) - sum(own))

    def _log_likelihoods(
        self, net: Net, batch: Batch, action: Tree, smoothing: float = _SMOOTHING
    ) -> tuple[list[Array], list[Array]]:
        """By leaf, the log-likelihoods of an action and of the most likely one.

        A Box entry has a histogram, since a Gaussian would cover the gap between two logged values.
        """
        own, best, start = [], [], 0
        logits = net.histograms.forward(net.features(batch))
        for leaf, part in zip(net.spaces.action.leaves, net.policy(batch).parts, strict=True):
            values = leaf.pick(action).reshape(*batch.shape, leaf.size)
            if leaf.kind != "box":
                own.append(part.log_prob(values))
                best.append(part.log_prob(part.mode()))
                continue
            span = logits[..., start : (start := start + _BINS * leaf.size)]
            log_probs = jax.nn.log_softmax(span.reshape(*values.shape, _BINS))
            values = jnp.where(leaf.bounded.reshape(1, 1, -1), values, jnp.tanh(values / 4))
            gaps = (
                values[..., None] - jnp.linspace(-1, 1, _BINS, dtype=jnp.float32)[None, None, None]
            )
            shares = jax.nn.softmax(-0.5 * (gaps / smoothing) ** 2)
            own.append((shares * log_probs).sum(axis=(-2, -1)))
            best.append(log_probs.max(axis=-1).sum(axis=-1))
        return own, best

    def phases(self) -> list[Phase]:
        def polyak(net: Net, _: Any) -> Net:
            return net.update_target(self.tau)

        groups = ["encoder", "actor", "histograms", "logged_value", *_CRITICS]
        return [Phase("main", groups, self.loss, self.adam(), after=polyak)]


def _init(head: Head, key: Array) -> Head:
    """With random biases. At zero, a constant observation would leave every hidden unit dead."""

    def drawn(path: tuple[Any, ...], x: Array) -> Array:
        is_bias = getattr(path[-1], "key", None) == "bias"
        return _BIAS_STD * jax.random.normal(key, x.shape, x.dtype) if is_bias else x

    return head.with_params(jax.tree.map_with_path(drawn, head.init(key).params))
