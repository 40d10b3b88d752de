"""What on-policy actor-critics share: the networks, acting, and advantages."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.protocols import Dials, Params
from upslope.core.schedules import Linear
from upslope.core.settings import Settings, setting
from upslope.core.spaces import Spaces, Tree
from upslope.core.trajectory import Trajectory, View
from upslope.learning.epochs import EpochAgent, Model, Prepared
from upslope.learning.phases import Batch, Phase
from upslope.maths import returns
from upslope.maths.distributions import Joint
from upslope.maths.moments import Moments
from upslope.nets.encoder import Carry, Encoder, EncoderSettings, Senses, Statistics
from upslope.nets.heads import PolicyHead, ValueHead

_RETURN_MEMORY = 0.05
"""The least weight of a rollout in the statistics of the returns, which grow with the policy."""
_LEVEL_ROWS = 256
"""The rollout size at which half of the critic's mean error is believed."""
_VALUES_AT_ONCE = 2**22
"""How many observed numbers the critic reads in one pass; a rollout of images takes several."""


@dataclass(frozen=True, kw_only=True)
class ActorCriticSettings(EncoderSettings, Settings):
    """Settings common to the on-policy agents."""

    rollout_steps: int | None = setting(
        None, "Steps per copy between updates; none is automatic.", least=1, most=10_000_000
    )
    hidden: tuple[int, ...] = setting(
        (64, 64), "Layer widths of the actor and of the critic.", least=1, most=65_536, network=True
    )
    activation: Literal["tanh", "relu"] = setting("tanh", "tanh or relu.", network=True)
    memory_steps: int = setting(64, "How far gradients reach back through memory.", least=1)
    initial_std: float = setting(
        0.6, "First spread of continuous actions, whose range is [-1, 1].", above=0
    )
    gamma: float | Linear = setting(0.99, "Discount per step.", least=0, most=1)
    gae_lambda: float | Linear = setting(0.9, "Trace decay of the advantages.", least=0, most=1)
    scale_rewards: bool = setting(True, "Learn values in units of the spread of the returns.")
    normalize_advantages: bool = setting(True, "Standardise each rollout's advantages.")

    def resolved(self, num_envs: int | None) -> Self:
        """Default to 8 copies, and to rollouts of 1,024 transitions but at least 32 steps."""
        num_envs = self.num_envs or num_envs or 8
        rollout_steps = self.rollout_steps or max(32, math.ceil(1024 / num_envs))
        return dataclasses.replace(self, num_envs=num_envs, rollout_steps=rollout_steps)

    def in_epochs(self, algorithm: "ActorCritic", spaces: Spaces) -> EpochAgent:
        """Join an algorithm to the epoch feed."""
        assert self.rollout_steps
        assert self.num_envs
        window_steps = self.memory_steps if self.memory else 1
        return EpochAgent(algorithm, spaces, (self.rollout_steps, self.num_envs), window_steps)


class Scales(NamedTuple):
    """The running statistics."""

    latest: Statistics
    acted: Statistics
    """Those that collected the rollout in hand. Learning uses them, so ratios start at 1."""
    returns: Moments


class Snapshot(NamedTuple):
    """The policy."""

    encoder: Params
    actor: Params
    statistics: Statistics
    returns: Moments


class Rows(NamedTuple):
    """What the losses read. Values and their targets are in the critic's units."""

    senses: Senses
    mask: Array
    action: Tree
    log_prob: Array
    advantage: Array
    value: Array
    value_target: Array


class ActorCritic(ABC):
    """An actor and a critic on one encoder. A subclass adds the phases."""

    def __init__(self, settings: ActorCriticSettings, spaces: Spaces) -> None:
        self._settings = settings
        self.encoder = Encoder(settings, spaces)
        shape = self.encoder.size, settings.hidden, settings.activation
        self.policy = PolicyHead(spaces.action, *shape)
        self.critic = ValueHead(*shape)
        self.notes = self.encoder.inputs.notes

    @abstractmethod
    def phases(self, statistics: Scales, dials: Dials) -> Sequence[Phase]:
        """The phases, in the order in which they run."""

    def init(self, key: Array, dials: Dials, snapshot: Snapshot | None) -> Model:
        """A fresh model, which acts like `snapshot` if one is given."""
        encoder_key, actor_key, critic_key = jax.random.split(key, 3)
        encoder, actor, statistics, moments = snapshot or (
            self.encoder.init(encoder_key),
            self.policy.init(actor_key, dials["initial_std"]),
            self.encoder.init_statistics(),
            Moments.empty(),
        )
        params = {"encoder": encoder, "actor": actor, "critic": self.critic.init(critic_key)}
        return Model(params, Scales(statistics, statistics, moments))

    def snapshot(self, model: Model) -> Snapshot:
        """All that acting needs."""
        params, scales = model
        return Snapshot(params["encoder"], params["actor"], scales.latest, scales.returns)

    def init_carry(self, num_envs: int) -> Carry:
        """Empty memory."""
        return self.encoder.init_carry(num_envs)

    def act(
        self, snapshot: Snapshot, carry: Carry, view: View, key: Array, *, explore: bool
    ) -> tuple[Tree, Carry, Array]:
        """A sampled or the likeliest action, the next carry, and the action's log-probability."""
        features, memory = self.encoder.step(
            snapshot.encoder, snapshot.statistics, self.encoder.sense(view, carry), carry.memory
        )
        policy = self.policy(snapshot.actor, features, view.mask)
        values = policy.sample(key) if explore else policy.mode()
        action = self.policy.nest(values)
        carry = Carry(memory, self.encoder.action_features(action, view.first.shape))
        return action, carry, policy.log_prob(values)

    def observe(self, model: Model, trajectory: Trajectory) -> Model:
        """Add a rollout to the statistics.

        A new policy ignores its input, so the first rollout can be learned from with its own
        statistics and still start from ratios of 1. Raw units never reach a gradient.
        """
        before = model.statistics.latest
        latest = self.encoder.observe(before, trajectory)
        fresh = before.rewards.is_empty
        acted = jax.tree.map(lambda new, old: jnp.where(fresh, new, old), latest, before)
        return model._replace(statistics=Scales(latest, acted, model.statistics.returns))

    def prepare(self, model: Model, trajectory: Trajectory, dials: Dials) -> tuple[Model, Prepared]:
        """Advantages by GAE in raw units, then the move to the critic's new units."""
        params, scales = model
        senses, next_senses = self.encoder.senses(trajectory)
        values, next_values, memory = self._values(model, senses, next_senses, trajectory.carry)
        discounts = jnp.where(trajectory.terminated, 0, dials["gamma"])
        errors = returns.td_errors(trajectory.reward, discounts, values, next_values)
        ended = trajectory.terminated | trajectory.truncated
        advantages = returns.gae(errors, discounts, ended, dials["gae_lambda"])
        targets = advantages + values

        units = scales.returns
        if self._settings.scale_rewards:
            units = units.including(targets, _RETURN_MEMORY)
            # Gradient steps move values by fractions of their spread, too slowly to follow a
            # large common level. So the mean error is corrected directly.
            trust = jnp.where(
                scales.returns.is_empty, 1, targets.size / (targets.size + _LEVEL_ROWS)
            )
            shift = trust * advantages.mean()
            critic, values = (
                self.critic.rescaled(params["critic"], scales.returns, units, shift),
                values + shift,
            )
            model = Model({**params, "critic": critic}, scales._replace(returns=units))
        advantages, values, targets = (
            advantages / units.scale,
            units.normalise(values),
            units.normalise(targets),
        )
        if self._settings.normalize_advantages:
            advantages = returns.standardise(advantages)
        log_prob = trajectory.extras
        rows = Rows(
            senses, trajectory.mask, trajectory.action, log_prob, advantages, values, targets
        )
        metrics = {"value/explained_variance": returns.explained_variance(values, targets)}
        return model, Prepared(rows, memory, metrics)

    def replay(self, params: Params, scales: Scales, batch: Batch) -> tuple[Joint, Array, Array]:
        """The policy, the log-probability of the recorded action, and the value, at each row."""
        rows: Rows = batch.rows
        features, _ = self.encoder.unroll(
            params["encoder"], scales.acted, rows.senses, batch.memory
        )
        policy = self.policy(params["actor"], features, rows.mask)
        log_prob = policy.log_prob(self.policy.flatten(rows.action))
        return policy, log_prob, self.critic(params["critic"], features)

    def _values(
        self, model: Model, senses: Senses, next_senses: Senses, carry: Carry
    ) -> tuple[Array, Array, Array]:
        """Raw values of each row and of its successor, and the memory before each row."""
        params, scales = model

        def raw_value(features: Array) -> Array:
            value = self.critic(params["critic"], features)
            return jnp.asarray(scales.returns.mean + scales.returns.scale * value)

        def read(memory: Array, part: tuple[Senses, Senses]) -> tuple[Array, Any]:
            features, after = self.encoder.unroll(params["encoder"], scales.acted, part[0], memory)
            # The successor is read with the memory from before any reset.
            next_features, _ = self.encoder.step(params["encoder"], scales.acted, part[1], after)
            before = jnp.concatenate([memory[None], after[:-1]])
            return after[-1], (raw_value(features), raw_value(next_features), before)

        steps = len(senses.first)
        per_step = sum(x.size for x in jax.tree.leaves(senses.obs)) // steps
        longest = min(steps, max(1, _VALUES_AT_ONCE // per_step))
        span = next(n for n in range(longest, 0, -1) if steps % n == 0)
        parts = jax.tree.map(
            lambda x: x.reshape(steps // span, span, *x.shape[1:]), (senses, next_senses)
        )
        _, results = jax.lax.scan(read, carry.memory, parts)
        values, next_values, memory = (x.reshape(steps, *x.shape[2:]) for x in results)
        return values, next_values, memory
