"""Implicit Q-learning (Kostrikov et al. 2022)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from upslope.agent import (
    Batch,
    Encoder,
    Linear,
    LossOutput,
    Net,
    NetworkFactory,
    Networks,
    Offline,
    Phase,
    PolicyHead,
    Scheduled,
    Spaces,
    Step,
    ValueHead,
    action_critic,
    expectile_loss,
    network_setting,
    register,
    setting,
    with_default,
)
from upslope.agents.bc import BC

_CRITICS = "critic_1", "critic_2"


@register("iql")
class IQL(Offline):
    """Implicit Q-learning: improve on a log without valuing any action outside it."""

    hidden: tuple[int, ...] = with_default(Offline, "hidden", (128, 128))
    layer_norm: bool = with_default(Offline, "layer_norm", True)
    learning_rate: Scheduled = with_default(Offline, "learning_rate", Linear(1e-3, 1e-5))
    expectile: Scheduled = setting(
        0.7, "Expectile of Q that V learns; 0.5 is the log's own value.", above=0, most=0.999
    )
    inverse_temperature: Scheduled = setting(
        1.0, "Beta of the weights exp(beta * advantage); 0 is behaviour cloning.", least=0
    )
    normalize_advantages: bool = setting(True, "Divide advantages by their standard deviation.")
    max_weight: float = setting(100.0, "Cap on those weights.", least=1)
    tau: Scheduled = setting(0.02, "Polyak coefficient of the target networks.", above=0, most=1)
    least_std: float = with_default(BC, "least_std", BC.least_std)
    actor_network: NetworkFactory | None = network_setting("actor")
    critic_network: NetworkFactory | None = network_setting("critic")

    def networks(self, spaces: Spaces, key: Array) -> Networks:
        keys = jax.random.split(key, 5)
        encoder = Encoder(self, spaces).init(keys[0])
        layers = self.layers(encoder.size, self.critic_network)
        critic = action_critic(spaces.action, layers)
        actor_layers = self.layers(encoder.size, self.actor_network)
        return Networks(
            encoder=encoder,
            actor=PolicyHead(spaces.action, actor_layers, least_std=self.least_std).init(keys[1]),
            state_value=ValueHead(layers).init(keys[2]),
            critic_1=critic.init(keys[3]),
            critic_2=critic.init(keys[4]),
            acting=["actor"],
            target=["encoder", *_CRITICS],
        )

    def act(self, net: Net, step: Step, key: Array | None) -> tuple[Any, ...]:
        policy = net.policy(step)
        return policy.mode() if key is None else policy.sample(key), {}

    def prepare(self, net: Net, batch: Batch, key: Array) -> Batch:
        """Adds the lesser target critic's value of the logged action, and the critics' target."""
        features = net.target.features(batch)
        q = jnp.minimum(*(net.target[name](features, batch.action) for name in _CRITICS))
        target = batch.n_step_return + batch.discount * net.value(batch.next)
        return batch.add(q=q, value_target=target)

    def weights(self, advantage: Array, valid: Array | None = None) -> Array:
        """The weights exp(beta * advantage) of advantage-weighted regression, capped."""
        if self.normalize_advantages:
            advantage /= advantage.std(where=valid) + 1e-20
        return jnp.exp(jnp.minimum(self.inverse_temperature * advantage, jnp.log(self.max_weight)))

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        features = net.features(batch)
        advantage = batch.q - net.state_value(features)
        weights = self.weights(jax.lax.stop_gradient(advantage), batch.valid)
        losses = {
            "value": expectile_loss(advantage, self.expectile),
            "policy": -weights * net.actor(features, batch.mask).log_prob(batch.action),
        }
        for i, name in enumerate(_CRITICS, 1):
            losses[f"q{i}"] = (net[name](features, batch.action) - batch.value_target) ** 2
        return LossOutput(losses, {"q/mean": batch.q, "policy/weight": weights})

    def phases(self) -> list[Phase]:
        def polyak(net: Net, _: Any) -> Net:
            return net.update_target(self.tau)

        groups = ["encoder", "actor", "state_value", *_CRITICS]
        return [Phase("main", groups, self.loss, self.adam(per_group=True), after=polyak)]
