"""A member of a DiCE team on PPO (Peng et al. 2020), which learns from everyone's rollout."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from upslope.agent import (
    Batch,
    LossOutput,
    Net,
    Networks,
    Phase,
    Spaces,
    Step,
    all_columns,
    evaluate_rollout,
    gae,
    member_index,
    own_columns,
    standardize,
    td_errors,
    team_size,
    two_side_surrogate,
    value_error,
)
from upslope.agents.dice.config import POLICY_GROUPS, DiCEConfig
from upslope.agents.ppo import PPO

_KL_WEIGHT_RANGE = 1e3
"""How far the KL coefficient may move from its start. It would otherwise reach 0 or overflow."""


class PPOMember(DiCEConfig, PPO):
    """PPO's losses with a KL to each row's behavior policy, fused with a surrogate of diversity."""

    @property
    def has_diversity_critic(self) -> bool:
        return self.diversity and bool(self.diversity_critics)

    def networks(self, spaces: Spaces, key: Array) -> Networks:
        networks = super().networks(spaces, key)
        target = POLICY_GROUPS if self.diversity and self.delay else ()
        networks = networks.add(kl_weight=self.kl_weight, target=target)
        if not self.has_diversity_critic:
            return networks
        critic = networks.groups["critic"].init(jax.random.fold_in(key, 0))
        return networks.add(diversity_critic=critic)

    def prepare(self, net: Net, batch: Batch, key: Array) -> tuple[Net, Batch]:
        """PPO's targets, from the values of the member that collected each row.

        Also adds that member's policy, and the advantages and targets of the diversity reward.
        """
        own = evaluate_rollout(net, own_columns(batch))
        names = "raw_value", "raw_next_value", "log_prob"
        batch = batch.add(**all_columns({name: own.fields[name] for name in names}))
        net, batch = super().prepare(net, batch.add(weight=self.shared_rows(batch.shape)), key)
        behavior, *diversity = net.scan(self.evaluate_team, batch)
        batch = batch.add(behavior_policy=behavior)
        if not self.diversity:
            return net, batch
        reward, value, next_value = diversity
        errors = td_errors(reward, batch.discount, value, next_value)
        advantage = gae(
            errors, batch.discount, batch.ended, self.gae_lambda if self.has_diversity_critic else 1
        )
        target = advantage + value
        if self.normalize_advantages:
            advantage = standardize(advantage, batch.valid)
        batch = batch.add(
            diversity_advantage=advantage, diversity_value=value, diversity_target=target
        )
        return net, batch.with_metrics({"team/diversity_reward": reward})

    def shared_rows(self, shape: tuple[int, ...]) -> Array | None:
        """Flags for the rows that this member learns from, or `None` for all."""
        if self.share == "all":
            return None
        is_own = jnp.arange(shape[1]) // (shape[1] // team_size()) == member_index()
        return jnp.broadcast_to(is_own == (self.share == "none"), shape)

    def evaluate_team(self, net: Net, step: Step, next_step: Step) -> tuple[Any, ...]:
        """The behavior policy; then any diversity reward, with its values before and after."""
        behavior = all_columns(net.policy(own_columns(step)))
        if not self.diversity:
            return (behavior,)
        reward = self.diversity_reward(net, step, own_past=True)
        if not self.has_diversity_critic:
            return behavior, reward, jnp.zeros_like(reward), jnp.zeros_like(reward)
        return behavior, reward, *(net.diversity_critic(net.features(x)) for x in (step, next_step))

    def surrogate(self, ratio: Array, advantage: Array) -> Array:
        if not self.two_side_clip:
            return super().surrogate(ratio, advantage)
        return two_side_surrogate(ratio, advantage, self.clip_range)

    def loss_terms(self, net: Net, batch: Batch, policy: Any, value: Array) -> LossOutput:
        """PPO's terms, the KL, and diversity's surrogate, or with its critic all four terms."""
        losses, metrics, state = super().loss_terms(net, batch, policy, value)
        kl = batch.behavior_policy.kl(policy)
        losses["kl"] = net.kl_weight * kl
        if self.diversity:
            ratio = jnp.exp(policy.log_prob(batch.action) - batch.log_prob)
            losses["diversity_policy"] = -self.surrogate(ratio, batch.diversity_advantage)
        if self.has_diversity_critic:
            value = net.diversity_critic(net.features(batch))
            old, target = batch.diversity_value, batch.diversity_target
            error = value_error(value, target, old, self.value_clip_range)
            losses["diversity_value"] = self.value_weight * error
            losses |= {f"diversity_{name}": losses[name] for name in ("kl", "entropy")}
        return LossOutput(losses, metrics | {"team/kl": kl, "team/kl_weight": net.kl_weight}, state)

    def adapt(self, net: Net, metrics: dict[str, Array]) -> Net:
        """After each rollout: steer the KL coefficient, and move the target policy."""
        if self.target_kl is not None:
            kl, target = metrics["team/kl"], self.target_kl
            factor = jnp.select([kl > 2 * target, kl < target / 2], [1.5, 0.5], 1)
            limits = self.kl_weight / _KL_WEIGHT_RANGE, self.kl_weight * _KL_WEIGHT_RANGE
            net = net.replace(kl_weight=(factor * net.kl_weight).clip(*limits))
        return net.update_target(self.tau) if self.diversity and self.delay else net

    def phases(self) -> list[Phase]:
        main, *others = super().phases()
        main = dataclasses.replace(main, after=self.adapt)
        if not self.diversity:
            return [main, *others]
        terms = ("policy", "value", "kl", "entropy") if self.has_diversity_critic else ("policy",)
        rule = self.fused(main.rule, [f"diversity_{name}" for name in terms], POLICY_GROUPS)
        trains = [*main.trains, *["diversity_critic"] * self.has_diversity_critic]
        return [dataclasses.replace(main, trains=trains, rule=rule), *others]
