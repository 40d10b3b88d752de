"""A member of a PPO team, which learns from everyone's rollout."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from upslope.agents.actor_critic import Rows, Scales, Snapshot
from upslope.agents.dice.switches import Switches
from upslope.agents.ppo import PPO, ClippedPolicyGradient
from upslope.core.interfaces import Hyperparameters, Metrics, Params
from upslope.core.spaces import Spaces
from upslope.core.transitions import Rollout, TimeStep
from upslope.learning.algorithm import Model, Prepared
from upslope.learning.batching import Split
from upslope.learning.epochs import EpochAgent
from upslope.learning.phases import Phase
from upslope.learning.team import all_columns, member_index, own_columns, team_size
from upslope.maths import returns
from upslope.maths.distributions import Joint
from upslope.maths.surrogates import clipped_surrogate, two_side_surrogate, value_error
from upslope.nets.actor_critic import Outputs
from upslope.nets.reading import Span, read_rollout
from upslope.rules.rule import Losses

_ACTING = "encoder", "actor"
_KL_WEIGHT_REACH = 1e3
"""How far the KL's weight may move from its start. It would otherwise reach 0 or overflow."""


def ppo_member(base: PPO, team: Switches, spaces: Spaces) -> EpochAgent:
    """One member's algorithm in the epoch feed."""
    return base.in_epochs(TeamedPolicyGradient(base, team, spaces), spaces)


class Shared(NamedTuple):
    """What a team adds to PPO's rows. All but the first are of the diversity reward."""

    collector: Joint
    advantage: Array | None = None
    value: Array | None = None
    value_target: Array | None = None


class TeamedPolicyGradient(ClippedPolicyGradient):
    """PPO's losses with a KL from each row's collector, fused with a surrogate of diversity."""

    def __init__(self, base: PPO, team: Switches, spaces: Spaces) -> None:
        super().__init__(base, spaces)
        self._team = team
        self._has_critic = team.diversity and bool(team.diversity_critics)
        self.surrogate = two_side_surrogate if team.two_side_clip else clipped_surrogate

    def init(
        self, key: Array, hyperparameters: Hyperparameters, snapshot: Snapshot | None
    ) -> Model:
        """PPO's groups, the KL's weight, and any slow copy and diversity critic."""
        params, scales = super().init(key, hyperparameters, snapshot)
        params["kl_weight"] = jnp.asarray(hyperparameters["kl_weight"])
        if self._team.diversity and self._team.delay:
            params["target"] = {group: params[group] for group in _ACTING}
        if self._has_critic:
            params["diversity_critic"] = self.network.critic.init(jax.random.fold_in(key, 0))
        return Model(params, scales)

    def intent(self, snapshot: Snapshot, carry: Any, timestep: TimeStep) -> Array:
        """The means and the probabilities."""
        senses = self.network.encoder.sense(timestep, carry)
        weights = snapshot.params, snapshot.statistics
        return self.network.policy(*weights, senses, timestep.mask, carry.memory)[0].summary()

    def read(self, model: Model, span: Span, memory: Array) -> tuple[Any, Array]:
        """Each row's log-probability and both of its values are its collector's."""
        own, _ = super().read(model, own_columns(span), own_columns(memory, 0))
        return all_columns(own), jnp.zeros((len(span.mask), *memory.shape), memory.dtype)

    def prepare(
        self, model: Model, rollout: Rollout, hyperparameters: Hyperparameters, windows: Split
    ) -> tuple[Model, Prepared]:
        """PPO's rows, with the collector's distribution and this member's diversity advantage."""
        model, prepared = super().prepare(model, rollout, hyperparameters, windows)
        read = lambda span, memory: self._read_team(model, span, memory)  # noqa: E731
        _, (collector, *found), _ = read_rollout(self.network.encoder, read, rollout, *windows)
        shared, metrics = Shared(collector), prepared.metrics
        if self._team.diversity:
            rewards, values, next_values = found
            discounts = jnp.where(rollout.terminated, 0, hyperparameters["gamma"])
            advantages = returns.gae(
                returns.td_errors(rewards, discounts, values, next_values),
                discounts,
                rollout.terminated | rollout.truncated,
                hyperparameters["gae_lambda"] if self._has_critic else 1,
            )
            targets = advantages + values
            if self._settings.normalize_advantages:
                advantages = returns.standardize(advantages, self.counted(rollout))
            shared = Shared(collector, advantages, values, targets)
            metrics = {**metrics, "team/diversity_reward": rewards.mean()}
        rows = prepared.rows._replace(extra=shared)
        return model, prepared._replace(rows=rows, metrics=metrics)

    def counted(self, rollout: Rollout) -> Array | None:
        """The rows that this member learns from."""
        if self._team.share == "all":
            return None
        shape = rollout.reward.shape
        is_own = jnp.arange(shape[1]) // (shape[1] // team_size()) == member_index()
        return jnp.broadcast_to(is_own == (self._team.share == "none"), shape)

    def terms(
        self, params: Params, outputs: Outputs, rows: Rows, hyperparameters: Hyperparameters
    ) -> tuple[Losses, Metrics]:
        """With a critic of its own, diversity has all four terms that the task has."""
        losses, diagnostics = super().terms(params, outputs, rows, hyperparameters)
        shared: Shared = rows.extra
        kl = shared.collector.kl(outputs.policy)
        losses["kl"] = params["kl_weight"] * kl
        if shared.advantage is not None:
            ratio = jnp.exp(outputs.policy.log_prob(rows.action) - rows.log_prob)
            losses["diversity_policy"] = -self.surrogate(
                ratio, shared.advantage, hyperparameters["clip_range"]
            )
        if self._has_critic:
            assert shared.value is not None
            assert shared.value_target is not None
            value = self.network.critic(params["diversity_critic"], outputs.features)
            error = value_error(
                value, shared.value_target, shared.value, hyperparameters.get("value_clip_range")
            )
            losses["diversity_value"] = hyperparameters["value_weight"] * error
            losses |= {f"diversity_{name}": losses[name] for name in ("kl", "entropy")}
        return losses, {**diagnostics, "team/kl": kl, "team/kl_weight": params["kl_weight"]}

    def phases(self, statistics: Scales, hyperparameters: Hyperparameters) -> list[Phase]:
        """The phase "main"."""

        def adapt(params: Params, metrics: Metrics) -> Params:
            params = dict(params)
            if (goal := hyperparameters.get("target_kl")) is not None:
                kl, first = metrics["team/kl"], hyperparameters["kl_weight"]
                factor = jnp.select([kl > 2 * goal, kl < goal / 2], [1.5, 0.5], 1)
                limits = first / _KL_WEIGHT_REACH, first * _KL_WEIGHT_REACH
                params["kl_weight"] = (factor * params["kl_weight"]).clip(*limits)
            if "target" in params:
                live = {group: params[group] for group in _ACTING}
                params["target"] = optax.incremental_update(
                    live, params["target"], hyperparameters["tau"]
                )
            return params

        (main,) = super().phases(statistics, hyperparameters)
        main = dataclasses.replace(main, after_epochs=adapt)
        if not self._team.diversity:
            return [main]
        terms = ("policy", "value", "kl", "entropy") if self._has_critic else ("policy",)
        rule = self._team.fused(main.rule, [f"diversity_{name}" for name in terms], _ACTING)
        groups = main.groups + ("diversity_critic",) * self._has_critic
        return [dataclasses.replace(main, groups=groups, rule=rule)]

    def _read_team(self, model: Model, span: Span, memory: Array) -> tuple[Any, Array]:
        """The collector's distribution; then any diversity reward, with its two values."""
        params, statistics = model.params, model.statistics.acted
        blank = jnp.zeros((len(span.mask), *memory.shape), memory.dtype)

        def policy(params: Params, span: Span = span) -> Joint:
            return self.network.policy(params, statistics, span.now, span.mask, blank)[0]

        collector = all_columns(policy(params, own_columns(span)))
        if not self._team.diversity:
            return (collector,), blank
        rewards = self._team.reward(lambda x: policy(x).summary(), params, own_past=True)
        values = [jnp.zeros_like(rewards)] * 2
        if self._has_critic:
            encode = self.network.encoder.step
            features = (
                encode(params["encoder"], statistics, x, blank)[0]
                for x in (span.now, span.following)
            )
            values = [self.network.critic(params["diversity_critic"], x) for x in features]
        return (collector, rewards, *values), blank
