"""What on-policy actor-critics share: acting, running statistics, and advantages."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from upslope.agents.exposed import Exposed, Minibatch, Net, expose
from upslope.agents.holding import Hold, HoldSettings
from upslope.config.fields import setting
from upslope.config.schedules import Linear
from upslope.core.interfaces import Hyperparameters, Metrics, Params
from upslope.core.spaces import Spaces, Tree
from upslope.core.transitions import Known, Rollout, TimeStep
from upslope.learning.algorithm import Model, Prepared
from upslope.learning.batching import Split
from upslope.learning.epochs import EpochAgent
from upslope.learning.phases import Batch, Phase
from upslope.maths import returns
from upslope.maths.distributions import Joint
from upslope.maths.running_stats import RunningMeanStd
from upslope.nets.actor_critic import Network, NetworkSettings, Outputs, Sharing
from upslope.nets.encoder import Carry, EncoderInput, InputNormalizer
from upslope.nets.heads import rescaled
from upslope.nets.reading import Span, read_rollout
from upslope.nets.representation import Part, Representation

_RETURN_MEMORY = 0.05
"""The least weight of a rollout in the statistics of the returns, which grow with the policy."""
_LEVEL_ROWS = 256
"""The rollout size at which half of the critic's mean error is believed."""
_LEAST_SLOPE = 1e-4
"""Below this, advantages hardly depend on the critic's level: gamma is 1 and nothing terminated."""


@dataclass(frozen=True, kw_only=True)
class ActorCriticSettings(NetworkSettings, HoldSettings):
    """Settings common to PPO, TRPO, A2C, IMPALA and A3C."""

    gae_lambda: float | Linear = setting(0.95, "Trace decay of the advantages.", least=0, most=1)
    scale_rewards: bool = setting(True, "Learn values in units of the spread of the returns.")
    normalize_advantages: bool = setting(True, "Standardise each rollout's advantages.")

    def in_epochs(self, algorithm: "ActorCritic", spaces: Spaces) -> EpochAgent:
        """Join an algorithm to the epoch feed."""
        return EpochAgent(algorithm, spaces, self.rollout_shape, self.window_steps)


class Scales(NamedTuple):
    """The running statistics."""

    latest: InputNormalizer
    acted: InputNormalizer
    """Those that collected the rollout in hand. Learning uses them, so ratios start at 1."""
    returns: RunningMeanStd


class Snapshot(NamedTuple):
    """The policy."""

    params: Params
    statistics: InputNormalizer
    returns: RunningMeanStd


class Rows(NamedTuple):
    """What the losses read. Values and their targets are in the critic's units."""

    senses: EncoderInput
    mask: Array
    action: Tree
    log_prob: Array
    advantage: Array
    value: Array
    value_target: Array
    step_result: Any
    """Only add-ons read it."""
    extra: Any = None
    """What an algorithm that extends this one adds."""


class Estimator(NamedTuple):
    """How a rollout's TD errors become targets and advantages, all [T, B]."""

    sums: Callable[[Array], tuple[Array, Array]]
    """Each target's distance from its value, and each advantage. Both are linear in the errors."""
    weights: Array | float
    """Of the advantages, once those are standardised."""
    metrics: Metrics


class ActorCritic(ABC):
    """All of an on-policy algorithm but its phases."""

    def __init__(self, settings: ActorCriticSettings, spaces: Spaces, sharing: Sharing) -> None:
        self._settings, self._hold = settings, Hold(settings.noise_hold_steps)
        self.network = Network(settings, spaces, sharing)
        self.notes = self.network.encoder.inputs.notes
        self.rewritten = ("critic/output/",) * settings.scale_rewards
        # With nothing shared the actor's step is bounded, so only the critic's side may be shaped.
        phase, encoder, head = (
            ("critic", "critic_encoder", "critic")
            if sharing == "nothing"
            else ("main", "encoder", "actor")
        )
        self.representation = Representation(
            encoder=self.network.encoder,
            layers=self.network.layers,
            in_encoder=Part(phase, ((encoder,),)),
            in_head=Part(phase, ((head, "hidden"),)),
            value_losses=("value",),
            statistics=lambda scales: scales.acted,
        )

    @abstractmethod
    def phases(self, statistics: Scales, hyperparameters: Hyperparameters) -> Sequence[Phase]:
        """The phases, in the order in which they run."""

    def init(
        self, key: Array, hyperparameters: Hyperparameters, snapshot: Snapshot | None
    ) -> Model:
        """A fresh model, which acts like `snapshot` if one is given."""
        params = self.network.init(key, hyperparameters["initial_std"]) | (
            snapshot.params if snapshot else {}
        )
        statistics = snapshot.statistics if snapshot else self.network.encoder.init_statistics()
        return Model(params, Scales(statistics, statistics, RunningMeanStd.empty()))

    def snapshot(self, model: Model) -> Snapshot:
        """All that acting needs."""
        params = {group: model.params[group] for group in self.network.acting_groups}
        return Snapshot(params, model.statistics.latest, model.statistics.returns)

    def init_carry(self, num_envs: int) -> Carry:
        """Empty memory."""
        return self._hold.init(self.network.init_carry(num_envs))

    def act(
        self, snapshot: Snapshot, carry: Carry, timestep: TimeStep, key: Array, *, explore: bool
    ) -> tuple[Tree, Carry, Known]:
        """A sampled or the likeliest action, the next carry, and the action's log-probability."""
        senses = self.network.encoder.sense(timestep, carry)
        policy, memory = self.network.policy(
            snapshot.params, snapshot.statistics, senses, timestep.mask, carry.memory
        )
        if explore:
            action, held = self._hold.draw(Joint.sample, policy, carry.held, timestep.first, key)
        else:
            action, held = policy.mode(), self._hold.idle(carry.held, timestep.first)
        carry = self.network.encoder.carry_on(senses, memory, action)._replace(held=held)
        return action, carry, Known(policy.log_prob(action))

    def observe(self, model: Model, rollout: Rollout, hyperparameters: Hyperparameters) -> Model:
        """Add a rollout to the statistics.

        A new policy ignores its input, so the first rollout can be learned from with its own
        statistics and still start from ratios of 1. Raw units never reach a gradient.
        """
        del hyperparameters
        before = model.statistics.latest
        latest = self.network.encoder.observe(before, rollout)
        acted = jax.tree.map(lambda new, old: jnp.where(before.is_empty, new, old), latest, before)
        units = model.statistics.returns
        if self._settings.scale_rewards:
            units = units.times(latest.reward_range.shrinkage(before.reward_range))
        return model._replace(statistics=Scales(latest, acted, units))

    def prepare(
        self, model: Model, rollout: Rollout, hyperparameters: Hyperparameters, windows: Split
    ) -> tuple[Model, Prepared]:
        """Targets and advantages in raw units, then the move to the critic's new units."""
        known: Known = rollout.extras
        counted = self.counted(rollout)
        units = model.statistics.returns
        senses, (log_prob, *outputs), memory = read_rollout(
            self.network.encoder, functools.partial(self.read, model), rollout, *windows
        )
        values, next_values = (units.mean + units.scale * x for x in outputs)
        rewards = rollout.reward
        if self._settings.scale_rewards:
            rewards = model.statistics.latest.reward_range.clipped(rewards)
        rewards = self._settings.clipped(rewards, hyperparameters)
        discounts = jnp.where(rollout.terminated, 0, hyperparameters["gamma"])
        errors = returns.td_errors(rewards, discounts, values, next_values)
        ended = rollout.terminated | rollout.truncated
        acted = log_prob if known.log_prob is None else known.log_prob
        estimator = self.estimator(log_prob - acted, discounts, ended, hyperparameters)
        gaps, advantages = estimator.sums(errors)
        level = jnp.float32(0)
        if self._settings.scale_rewards:
            # A new critic starts at the constant that fits best. Bootstrapping up to a large one
            # would take hundreds of rollouts, whose advantages would show little but that climb.
            slopes, advantage_slopes = estimator.sums(1 - discounts)
            solvable = units.is_empty & (slopes.mean() > _LEAST_SLOPE)
            level = jnp.where(solvable, gaps.mean() / slopes.mean(), 0)
            gaps, advantages = gaps - level * slopes, advantages - level * advantage_slopes
        targets = gaps + values + level if known.value_target is None else known.value_target

        adjust = None
        if self._settings.scale_rewards:
            adjust = jax.tree_util.Partial(_in_new_units, values, targets, counted, units.is_empty)
            model, values = adjust(model, 1.0)
        units = model.statistics.returns
        advantages /= units.scale
        if self._settings.normalize_advantages:
            advantages = returns.standardize(advantages, counted)
        rows = Rows(
            senses,
            rollout.mask,
            rollout.action,
            acted,
            estimator.weights * advantages if known.advantage is None else known.advantage,
            units.normalise(values),
            units.normalise(targets),
            rollout.step_result,
        )
        explained = returns.explained_variance(rows.value, rows.value_target)
        weight = None if counted is None else counted.astype(jnp.float32)
        metrics = {"value/explained_variance": explained, **estimator.metrics}
        return model, Prepared(rows, memory, metrics, weight, adjust)

    def estimator(
        self, log_ratios: Array, discounts: Array, ended: Array, hyperparameters: Hyperparameters
    ) -> Estimator:
        """GAE, which takes the policy that acted to be the one that learns."""
        del log_ratios

        def sums(errors: Array) -> tuple[Array, Array]:
            advantages = returns.gae(errors, discounts, ended, hyperparameters["gae_lambda"])
            return advantages, advantages

        return Estimator(sums, 1.0, {})

    def counted(self, rollout: Rollout) -> Array | None:
        """Flags [T, B] for the rows to learn from, or `None` for all."""
        del rollout
        return None

    def replay(self, scales: Scales, params: Params, batch: Batch) -> Outputs:
        """The network at each row of a minibatch."""
        rows: Rows = batch.rows
        return self.network.unroll(params, scales.acted, rows.senses, rows.mask, batch.memory)[0]

    def expose(
        self, statistics: Scales, hyperparameters: Hyperparameters, params: Params, batch: Batch
    ) -> tuple[Net, Minibatch]:
        """The networks and the minibatch, as a user's own loss sees them."""
        del hyperparameters
        rows: Rows = batch.rows
        return expose(
            self.network.encoder.inputs.space,
            params,
            batch,
            lambda changed: Exposed(*self.replay(statistics, params, changed)),
            log_prob=rows.log_prob,
            advantage=rows.advantage,
            value_target=rows.value_target,
        )

    def read(self, model: Model, span: Span, memory: Array) -> tuple[Any, Array]:
        """Each row's log-probability, its value and its successor's, and the memory after it."""
        weights = model.params, model.statistics.acted
        outputs, after = self.network.unroll(*weights, span.now, span.mask, memory)
        successor, _ = self.network.step(*weights, span.following, span.mask, after)
        return (outputs.policy.log_prob(span.action), outputs.value, successor.value), after


def _in_new_units(
    values: Array, targets: Array, counted: Array | None, was_new: Array, model: Model, share: float
) -> tuple[Model, Array]:
    """The model with the targets in its statistics, and its raw values afterwards.

    The rows are a `share` of an iteration's, and their values may be those of an older critic.
    """
    params, scales = model
    units = scales.returns.including(targets, share * _RETURN_MEMORY)
    # Gradient steps move values by fractions of their spread, too slowly to follow a large
    # common level. So the mean error is corrected directly, and a new critic's only once.
    trust = jnp.where(was_new, 0, targets.size / (targets.size / share + _LEVEL_ROWS))
    shift = jnp.where(scales.returns.is_empty, 1, trust) * (targets - values).mean(where=counted)
    critic = rescaled(params["critic"], scales.returns, units, shift)
    return Model({**params, "critic": critic}, scales._replace(returns=units)), values + shift
