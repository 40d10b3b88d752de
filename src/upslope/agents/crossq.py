"""CrossQ: SAC with batch normalization in place of target networks (Bhatt et al. 2024)."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from upslope.agent import (
    Batch,
    BatchNormLayers,
    Body,
    Layers,
    LossOutput,
    Net,
    Networks,
    Phase,
    Scheduled,
    Spaces,
    WeightedActions,
    action_parts,
    register,
    select,
    with_batch_statistics,
    with_default,
)
from upslope.agents.published_sac import PublishedSAC
from upslope.agents.sac import SAC


@register("crossq")
class CrossQ(PublishedSAC):
    """SAC with wide, batch-normalized critics, and no target networks."""

    critic_hidden: tuple[int, ...] | None = with_default(SAC, "critic_hidden", (2048, 2048))
    learning_rate: Scheduled = with_default(SAC, "learning_rate", 1e-3)
    actor_period_updates: int = with_default(SAC, "actor_period_updates", 3)

    # These settings of SAC do not apply.
    tau: ClassVar[Any] = None  # type: ignore[misc]
    body: ClassVar[Body] = "mlp"  # type: ignore[misc]
    layer_norm: ClassVar[bool] = False  # type: ignore[misc]
    actor_network: ClassVar[Any] = None  # type: ignore[misc]
    critic_network: ClassVar[Any] = None  # type: ignore[misc]

    def layers(self, *arguments: Any, **options: Any) -> Layers:
        return BatchNormLayers(**vars(super().layers(*arguments, **options)))

    def adam(self, learning_rate: Any = None, **options: Any) -> Any:
        return super().adam(learning_rate, b1=0.5, **options)

    def networks(self, spaces: Spaces, key: Array) -> Networks:
        return Networks(**super().networks(spaces, key).groups, acting=["actor"])

    def prepare(self, net: Net, batch: Batch, key: Array) -> Batch:
        """Adds the next actions, which the actor draws with its running statistics."""
        next_key, actor_key = jax.random.split(key)
        next_actions = net.policy(batch.next).weighted_actions(next_key)
        batch = batch.add(next_actions=next_actions, actor_key=actor_key)
        target, entropies = self.joint_pass(net, batch)[1], self.sample(net, batch)[0].entropies
        return batch.add(value_target=target, entropies=entropies)

    def joint_pass(self, net: Net, batch: Batch) -> tuple[list[Array], Any, dict[str, Any]]:
        """Each critic's outputs, the target, and the critics with updated running statistics.

        (s, a) and (s', a') go through a critic as one batch, and so are normalized alike.
        """
        (box, choices), steps = action_parts(net.actor.actions), batch.shape[0]
        features = jnp.concatenate([net.features(batch), net.features(batch.next)])
        vector = box and jnp.concatenate([box.flat(batch.action), batch.next_actions.vector])
        valid = None if batch.valid is None else jnp.concatenate([batch.valid] * 2)
        tables, updated_critics = {}, {}
        for name in self.critics:
            tables[name], updated_critics[name] = with_batch_statistics(
                net[name], lambda critic: critic.table(features, vector), valid
            )
        choice = choices.flat(batch.action) if choices else jnp.zeros(batch.shape, jnp.int32)
        next_outputs = jax.lax.stop_gradient(jnp.stack([x[steps:] for x in tables.values()]))
        target = self.bellman_target(net, batch, next_outputs, batch.next_actions)
        return [select(x[:steps], choice) for x in tables.values()], target, updated_critics

    def critic_loss(self, net: Net, batch: Batch) -> LossOutput:
        outputs, target, updated_critics = self.joint_pass(net, batch)
        return self.critic_terms(net, batch, outputs, target)._replace(state=updated_critics)

    def sample(self, net: Net, batch: Batch) -> tuple[WeightedActions, Any]:
        """Actions sampled in training mode, and the actor with updated running statistics."""
        features = net.features(batch)
        policy, actor = with_batch_statistics(
            net.actor, lambda actor: actor(features, batch.mask), batch.valid
        )
        return policy.weighted_actions(batch.actor_key), actor

    def actor_loss(self, net: Net, batch: Batch) -> LossOutput:
        """SAC's actor loss, with the critics on their running statistics."""
        (actions, actor), critics = self.sample(net, batch), [net[x] for x in self.critics]
        value = self.soft_value(critics, jnp.exp(net.temperature), net.features(batch), actions)
        return LossOutput({"policy": -value}, state={"actor": actor})

    def phases(self) -> list[Phase]:
        critic, *others = super().phases()
        return [dataclasses.replace(critic, after=None), *others]
