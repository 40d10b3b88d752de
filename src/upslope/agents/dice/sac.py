"""A member of a DiCE team on SAC, which samples from everyone's replay buffer."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from upslope.agent import (
    Batch,
    BuiltAgent,
    LossOutput,
    Net,
    Networks,
    OffPolicyLearner,
    Phase,
    Spaces,
    WeightedActions,
    member_index,
    member_key,
    td_loss,
)
from upslope.agents.dice.config import DiCEConfig
from upslope.agents.sac import SAC


class SACMember(DiCEConfig, SAC):
    """SAC with critics of the diversity reward, which the actor climbs beside the task's."""

    size: int

    @property
    def diversity_critic_names(self) -> list[str]:
        count = (self.diversity_critics or 1) * self.diversity
        return [f"diversity_critic_{i + 1}" for i in range(count)]

    def networks(self, spaces: Spaces, key: Array) -> Networks:
        networks, heads_key = super().networks(spaces, key), jax.random.split(key)[1]
        critics: dict[str, Any] = {
            name: networks.groups["critic_1"].init(jax.random.fold_in(heads_key, i))
            for i, name in enumerate(self.diversity_critic_names)
        }
        return networks.add(
            **critics, target=[*critics, *["actor"] * (self.diversity and self.delay)]
        )

    def is_warming_up(self, net: Net) -> Array:
        """For the first `random_members`, warm-up never ends."""
        return super().is_warming_up(net) | (member_index() < self.random_members)

    def prepare(self, net: Net, batch: Batch, key: Array) -> Batch:
        """SAC's targets, and one-step targets of the diversity reward."""
        key = member_key(key)
        batch = super().prepare(net, batch, key)
        if not self.diversity:
            return batch
        reward = self.diversity_reward(net, batch, own_past=False)
        after, discount = batch.next, batch.discount
        if self.return_steps > 1:  # The diversity rewards of the states in between are not known.
            after, discount = batch.next_step, jnp.where(batch.terminated, 0, self.gamma)
        actions = net.policy(after).weighted_actions(jax.random.split(key)[0])
        next_value = self.diversity_value(net, net.target, net.target.features(after), actions)
        return batch.add(diversity_reward=reward, diversity_target=reward + discount * next_value)

    def diversity_value(
        self, net: Net, critics: Net, features: Array, actions: WeightedActions
    ) -> Array:
        alpha = jnp.exp(net.temperature) if self.diversity_entropy else 0
        heads = [critics[x] for x in self.diversity_critic_names]
        return self.soft_value(heads, alpha, features, actions)

    def diversity_critic_loss(self, net: Net, batch: Batch) -> LossOutput:
        features = net.features(batch)
        losses = {
            f"diversity_q{i}": td_loss(net[name](features, batch.action) - batch.diversity_target)
            for i, name in enumerate(self.diversity_critic_names, 1)
        }
        return LossOutput(losses, {"team/diversity_reward": batch.diversity_reward})

    def diversity_actor_loss(self, task: Phase, net: Net, batch: Batch) -> LossOutput:
        """The task's loss and that of diversity, at the same sample."""
        output, features = task.evaluate(net, batch), net.features(batch)
        actions = net.actor(features, batch.mask).weighted_actions(batch.actor_key)
        diversity = {"diversity_policy": -self.diversity_value(net, net, features, actions)}
        return output._replace(losses=output.losses | diversity)

    def phases(self) -> list[Phase]:
        """SAC's phases, with "diversity_critic" ahead of the actor's."""
        critic, actor, *others = super().phases()
        if not self.diversity:
            return [critic, actor, *others]
        adam = self.adam(per_group=True)
        diversity = Phase(
            "diversity_critic", self.diversity_critic_names, self.diversity_critic_loss, adam
        )
        loss = functools.partial(self.diversity_actor_loss, actor)
        rule = self.fused(actor.rule, ["diversity_policy"], ["actor"])
        return [critic, diversity, dataclasses.replace(actor, loss=loss, rule=rule), *others]

    def build(self, spaces: Spaces) -> BuiltAgent:
        return _SharedReplayLearner(self, spaces)


class _SharedReplayLearner(OffPolicyLearner):
    """Fills a batch with equal shares from the members whose experience this one learns from."""

    agent: SACMember

    def __init__(self, agent: SACMember, spaces: Spaces) -> None:
        super().__init__(agent, spaces)
        sources = {"all": agent.size, "others": agent.size - 1, "none": 1}[agent.share]
        self.batch_size = agent.batch_size // sources * sources

    def sample(
        self, net: Net, replay: Any, key: Array, shape: tuple[int, ...]
    ) -> tuple[Array, Array]:
        size, share = self.agent.size, self.agent.share
        turns = jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
        if share == "all":
            owners = turns % size
        else:
            owners = (member_index() + (1 + turns % (size - 1) if share == "others" else 0)) % size
        key = key if share == "all" and self.agent.same_batch else member_key(key)
        indices = self.replay.buffer.ring.draw(replay.slots, key, shape, owners, size)
        return indices, jnp.ones(shape, jnp.float32)
