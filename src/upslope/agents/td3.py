"""TD3 (Fujimoto et al. 2018), and DDPG (Lillicrap et al. 2016) as its other defaults."""

import functools
import math
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.agent import (
    Batch,
    BoxActions,
    BoxCritic,
    DeterministicActor,
    Encoder,
    LossOutput,
    Net,
    NetworkFactory,
    Networks,
    OffPolicy,
    Phase,
    Replay,
    Requires,
    Scheduled,
    Spaces,
    Step,
    network_setting,
    register,
    setting,
    td_loss,
    with_default,
)
from upslope.agents.sac import SAC

_OU_THETA, _OU_SIGMA = 0.15, 0.2


@register("td3")
class TD3(OffPolicy):
    """Twin delayed deep deterministic policy gradient, for bounded continuous actions."""

    exploration_setting: ClassVar[str | None] = "noise_scale"

    actor_learning_rate: Scheduled | None = with_default(SAC, "actor_learning_rate", None)
    twin_critics: bool = setting(True, "Clipped double Q-learning: the lesser of two critics.")
    tau: Scheduled = with_default(SAC, "tau", 0.005)
    actor_period_updates: int = setting(
        2, "Policy delay: critic updates per actor and target update.", least=1, most=1_000_000
    )
    noise: Literal["gaussian", "ou"] = setting(
        "gaussian", "Exploration noise: gaussian, or ou for Ornstein-Uhlenbeck."
    )
    noise_scale: Scheduled = setting(
        0.1, "Scale of the exploration noise; actions span -1 to 1.", least=0
    )
    target_noise: Scheduled = setting(
        0.2, "Standard deviation of the target policy smoothing noise.", least=0
    )
    target_noise_clip: float = setting(
        0.5,
        "Clip on the target policy smoothing noise.",
        least=0,
        needs=Requires("target_noise", lambda values: values["target_noise"]),
    )
    l2_weight: float | None = setting(None, "L2 regularization coefficient.", least=0)
    actor_network: NetworkFactory | None = network_setting("actor")
    critic_network: NetworkFactory | None = network_setting("critic")

    @property
    def critics(self) -> list[str]:
        return ["critic_1", "critic_2"][: 1 + self.twin_critics]

    def networks(self, spaces: Spaces, key: Array) -> Networks:
        encoder_key, heads_key = jax.random.split(key)
        *critic_keys, actor_key = jax.random.split(heads_key, 1 + max(2, len(self.critics)))
        actions, encoder = BoxActions(spaces.action, type(self).__name__), Encoder(self, spaces)
        actor = DeterministicActor(actions, self.layers(encoder.size, self.actor_network))
        critic = BoxCritic(actions, self.layers(encoder.size, self.critic_network))
        critics: Any = {name: critic.init(critic_keys[i]) for i, name in enumerate(self.critics)}
        return Networks(
            encoder=encoder.init(encoder_key),
            actor=actor.init(actor_key),
            **critics,
            acting=["actor"],
            target=["encoder", "actor", *self.critics],
        )

    def initial_state(self, spaces: Spaces) -> dict[str, Any]:
        size = sum(leaf.size for leaf in spaces.action.leaves)
        return {"noise": np.zeros(size, np.float32)} if self.noise == "ou" else {}

    def act(self, net: Net, step: Step, key: Array | None) -> tuple[Any, ...]:
        policy = net.policy(step)
        if key is None:
            return policy.mode(), {}
        noise = jax.random.normal(key, policy.vector.shape, jnp.float32)
        if self.noise == "gaussian":
            return policy.with_noise(self.noise_scale * noise), {}
        noise = (1 - _OU_THETA) * step.state["noise"] + _ou_sigma(self.noise_hold_steps) * noise
        # The scale of Ornstein-Uhlenbeck noise is a share of the whole range.
        return policy.with_noise(self.noise_scale * (2 * noise)), {}, {"noise": noise}

    def prepare(self, net: Net, batch: Batch, key: Array) -> Batch:
        """The target: the lesser target critic's value of the target actor's smoothed action."""
        target, features = net.target, net.target.features(batch.next)
        policy, limit = target.actor(features, batch.next.mask), self.target_noise_clip
        noise = self.target_noise * jax.random.normal(key, policy.vector.shape, jnp.float32)
        action = policy.with_noise(noise.clip(-limit, limit))
        next_value = jnp.stack([target[name](features, action) for name in self.critics]).min(0)
        return batch.add(value_target=batch.n_step_return + batch.discount * next_value)

    def td_error(self, net: Net, batch: Batch) -> Array:
        """The critics' mean absolute error, so that their errors cannot cancel."""
        values = jnp.stack([net[x](net.features(batch), batch.action) for x in self.critics])
        return jnp.abs(values - batch.value_target[None]).mean(axis=0)

    def critic_loss(self, net: Net, batch: Batch) -> LossOutput:
        features = net.features(batch)
        values = [net[name](features, batch.action) for name in self.critics]
        losses = {
            f"q{i}": batch.importance * td_loss(q - batch.value_target, self.huber_limit(net))
            for i, q in enumerate(values, 1)
        }
        return LossOutput(losses | self.l2("critic_l2", net, self.critics), {"q/mean": values[0]})

    def actor_loss(self, net: Net, batch: Batch) -> LossOutput:
        features = net.features(batch)
        value = net.critic_1(features, net.actor(features, batch.mask).mode())
        return LossOutput({"policy": -value} | self.l2("actor_l2", net, ["actor"]))

    def l2(self, name: str, net: Net, groups: list[str]) -> dict[str, Array]:
        """The penalty on weight matrices, if there is one. Biases go free."""
        if self.l2_weight is None:
            return {}
        arrays = jax.tree.leaves([net.params[group] for group in groups])
        squares = [jnp.square(x).sum() for x in arrays if x.ndim > 1]
        return {name: 0.5 * self.l2_weight * functools.reduce(jnp.add, squares)}

    def phases(self) -> list[Phase]:
        return [
            Phase("critic", ["encoder", *self.critics], self.critic_loss, self.adam()),
            Phase(
                "actor",
                ["actor"],
                self.actor_loss,
                self.adam(self.actor_learning_rate),
                batches=Replay(period=self.actor_period_updates),
                after=lambda net, _: net.update_target(self.tau),
            ),
        ]


@register("ddpg")
class DDPG(TD3):
    """Deep deterministic policy gradient: TD3 with one critic, no delay and no smoothing."""

    twin_critics: bool = with_default(TD3, "twin_critics", False)
    actor_period_updates: int = with_default(TD3, "actor_period_updates", 1)
    noise: Literal["gaussian", "ou"] = with_default(TD3, "noise", "ou")
    target_noise: Scheduled = with_default(TD3, "target_noise", 0.0)


def _ou_sigma(hold_steps: int) -> float:
    """Held increments add up, so they are made smaller, to keep the noise's standard deviation."""
    overlap = (1 - _OU_THETA) * (1 - 1 / hold_steps)
    return _OU_SIGMA * math.sqrt((1 - overlap) / (1 + overlap))
