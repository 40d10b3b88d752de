"""Behaviour cloning (Pomerleau 1988)."""

from typing import Any, ClassVar

import jax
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
    network_setting,
    register,
    setting,
    with_default,
)


@register("bc")
class BC(Offline):
    """Behaviour cloning: imitate the logged actions, in any space and with no rewards."""

    needs_rewards: ClassVar[bool] = False

    learning_rate: Scheduled = with_default(Offline, "learning_rate", Linear(1e-3, 1e-5))
    validation_share: float = with_default(Offline, "validation_share", 0.1)
    patience_steps: int | None = with_default(Offline, "patience_steps", 5_000)
    least_std: float = setting(
        0.05, "Least standard deviation of Box actions, which span -1 to 1.", above=0, traced=False
    )
    actor_network: NetworkFactory | None = network_setting("actor")

    # These settings of Agent do not apply.
    gamma: ClassVar[float] = 0.99  # type: ignore[misc]
    reward_clip: ClassVar[Any] = None  # type: ignore[misc]
    scale_rewards: ClassVar[bool] = False  # type: ignore[misc]

    def networks(self, spaces: Spaces, key: Array) -> Networks:
        encoder_key, actor_key = jax.random.split(key)
        encoder = Encoder(self, spaces).init(encoder_key)
        layers = self.layers(encoder.size, self.actor_network)
        actor = PolicyHead(spaces.action, layers, least_std=self.least_std)
        return Networks(encoder=encoder, actor=actor.init(actor_key), acting=["actor"])

    def act(self, net: Net, step: Step, key: Array | None) -> tuple[Any, ...]:
        policy = net.policy(step)
        return policy.mode() if key is None else policy.sample(key), {}

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        policy = net.policy(batch)
        return LossOutput(
            {"policy": -policy.log_prob(batch.action)}, {"policy/entropy": policy.entropy()}
        )

    def phases(self) -> list[Phase]:
        return [Phase("actor", ["encoder", "actor"], self.loss, self.adam())]
