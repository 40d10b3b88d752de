"""The option-critic (Bacon, Harb and Precup 2017), with n-step returns (Harb et al. 2018)."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from upslope.agents.exposed import Exposed
from upslope.agents.off_policy import Rows, Scales
from upslope.agents.options.acting import OptionActor, OptionSettings, Running
from upslope.agents.replayed import adam
from upslope.config.fields import setting
from upslope.config.schedules import Linear
from upslope.core.errors import UpslopeError
from upslope.core.interfaces import BuiltAgent, Hyperparameters, Metrics, Params
from upslope.core.spaces import Spaces
from upslope.core.transitions import Rollout
from upslope.learning.algorithm import Model, Prepared
from upslope.learning.batching import Split
from upslope.learning.phases import Batch, Phase
from upslope.learning.workers import WorkerAgent
from upslope.maths.options import option_returns, state_value, value_on_arrival
from upslope.maths.td import select, td_loss
from upslope.nets.reading import read_features
from upslope.nets.representation import Part
from upslope.rules.rule import Losses


@dataclass(frozen=True, kw_only=True)
class OptionCritic(OptionSettings):
    """Options, their terminations and a critic over them, all learned from the task's reward."""

    name: ClassVar[str] = "option-critic"

    learning_rate: float | Linear = setting(Linear(3e-3, 3e-4), "Adam's step size.", least=0)
    actor_learning_rate: float | Linear | None = setting(
        None, "That of the options' policies; none is learning_rate.", least=0
    )
    termination_learning_rate: float | Linear | None = setting(
        None, "That of the terminations; none is learning_rate.", least=0
    )
    max_grad_norm: float | Linear | None = setting(
        40.0, "Clip on each gradient's global norm; none turns it off.", above=0
    )
    gae_lambda: float | Linear = setting(1.0, "Trace decay within an option.", least=0, most=1)
    entropy_weight: float | Linear = setting(0.01, "Weight of the entropy bonus.", least=0)
    margin: float | Linear = setting(0.01, "How far behind an option may be and still go on.")
    deliberation_cost: float | Linear = setting(0.0, "What each choice of an option costs.")

    def build(self, spaces: Spaces) -> BuiltAgent:
        """The option-critic for these spaces."""
        algorithm = OptionLearning(self, spaces)
        shape = self.rollout_shape
        return WorkerAgent(algorithm, spaces, shape, self.window_steps, **self.workers(algorithm))

    def workers(self, algorithm: "OptionLearning") -> dict[str, Any]:
        """The feed's arguments that concern them."""
        periods = tuple((group, self.pull_period_rollouts) for group in algorithm.heads)
        return {"workers": self.gradient_workers, "pull_periods": periods}


class Steps(NamedTuple):
    """What an agent with options adds to its rows [T, B]."""

    option: Array
    advantage: Array
    """Of the action, within its option."""
    later: Array
    """What the heads read at the successor."""
    lead: Array
    """There, the running option's value less that of choosing again."""
    may_stop: Array
    extra: Any = None
    """What an algorithm that extends this one adds."""


class Arrival(NamedTuple):
    """How each row [T, B] ends."""

    rewards: Array
    discounts: Array
    values: Array
    """Of every option at the successor."""
    legal: Array
    stop: Array
    cut: Array
    """Whether the row was its option's last."""


class OptionLearning(OptionActor):
    """A phase each for the critic, the options' policies and their terminations."""

    encoder_part = Part("actor", (("encoder",),))
    hidden_part = Part("actor", (("actor", "hidden"),))
    heads: tuple[str, ...] = "critic", "actor", "termination"
    below_heads: tuple[str, ...] = ("encoder",)
    """The groups that the critic's loss and the policies' train too."""

    def prepare(
        self, model: Model, rollout: Rollout, hyperparameters: Hyperparameters, windows: Split
    ) -> tuple[Model, Prepared]:
        """Returns within each option, and what going on is worth at each successor."""
        if not isinstance(running := rollout.extras, Running):
            raise UpslopeError(
                "An agent with options must know which one chose each action, and a Trajectory "
                "does not say. Give it its experience through act and observe."
            )
        (params, scales), option = model, running.option
        senses, encoded, memory = read_features(
            self.encoder, params["encoder"], scales.inputs, rollout, *windows
        )
        now, later = self.head_inputs(params, encoded)
        ended = rollout.terminated | rollout.truncated
        arrival = Arrival(
            self.rewards(scales, rollout.reward, hyperparameters),
            jnp.where(rollout.terminated, 0, hyperparameters["gamma"]),
            self.critic(params["critic"], later),
            self.legal(rollout.next_mask),
            self.stop_chance(params, later, option),
            ended | (jnp.roll(running.age, -1, axis=0) == 1),
        )
        values = select(self.critic(params["critic"], now), option)
        targets, lead = self.returns(
            arrival, option, values, hyperparameters["deliberation_cost"], hyperparameters
        )
        steps = Steps(option, targets - values, later, lead, ~ended & (option < self.count))
        steps = self.extended(params, steps, arrival, encoded, rollout, hyperparameters)
        ones = jnp.ones_like(targets)
        rows = Rows(senses, rollout.mask, rollout.action, rollout.step_result, ones, targets)
        metrics = self.usage(rollout, arrival.stop) | {
            "options/epsilon": hyperparameters["epsilon"],
            "options/parameter_norm": optax.tree.norm(self.snapshot(model).params),
        }
        return model, Prepared(rows._replace(extra=steps), memory, metrics)

    def returns(
        self,
        arrival: Arrival,
        option: Array,
        values: Array,
        cost: Array,
        hyperparameters: Hyperparameters,
    ) -> tuple[Array, Array]:
        """Targets for the running option's `values`, and its lead over choosing again."""
        going_on = select(arrival.values, option)
        choosing = state_value(arrival.values, arrival.legal, hyperparameters["epsilon"]) - cost
        worth = value_on_arrival(going_on, choosing, arrival.stop)
        targets = option_returns(
            arrival.rewards,
            arrival.discounts,
            values,
            worth,
            arrival.cut,
            hyperparameters["gae_lambda"],
        )
        return targets, going_on - choosing

    def extended(
        self,
        params: Params,
        steps: Steps,
        arrival: Arrival,
        encoded: Array,
        rollout: Rollout,
        hyperparameters: Hyperparameters,
    ) -> Steps:
        """The steps, with whatever an algorithm that extends this one changes."""
        del params, arrival, encoded, rollout, hyperparameters
        return steps

    def inputs(self, scales: Scales, params: Params, batch: Batch) -> Array:
        """What the heads read at each row of a batch."""
        return self.features(scales, params, batch)

    def actor_losses(
        self, params: Params, inputs: Array, rows: Rows, hyperparameters: Hyperparameters
    ) -> tuple[Losses, Metrics]:
        """The intra-option policy gradient."""
        policy = self.actor(params["actor"], inputs, rows.mask, rows.extra.option)
        entropy = policy.entropy()
        losses = {
            "policy": -rows.extra.advantage * policy.log_prob(rows.action),
            "entropy": -hyperparameters["entropy_weight"] * entropy,
        }
        return losses, {"policy/entropy": entropy}

    def phases(self, statistics: Scales, hyperparameters: Hyperparameters) -> list[Phase]:
        """The phases "critic", "actor" and "termination". Primitive steps feed only the first."""

        def critic(params: Params, batch: Batch) -> tuple[Losses, Metrics]:
            values = self.critic(params["critic"], self.inputs(statistics, params, batch))
            value = select(values, batch.rows.extra.option)
            return {"q": td_loss(value - batch.rows.target, None)}, {"q/mean": value}

        def actor(params: Params, batch: Batch) -> tuple[Losses, Metrics]:
            inputs = self.inputs(statistics, params, batch)
            losses, diagnostics = self.actor_losses(params, inputs, batch.rows, hyperparameters)
            is_learned = batch.rows.extra.option < self.count
            kept = jax.tree.map(lambda x: jnp.where(is_learned, x, 0), (losses, diagnostics))
            return kept[0], kept[1]

        def termination(params: Params, batch: Batch) -> tuple[Losses, Metrics]:
            steps: Steps = batch.rows.extra
            error = jnp.where(steps.may_stop, steps.lead + hyperparameters["margin"], 0)
            stop = self.stop_chance(params, steps.later, steps.option)
            return {"termination": stop * error}, {"termination/error": error}

        policies = tuple(x for x in ("actor", "eigen_critic") if x in self.heads)
        return [
            Phase(
                name=name,
                groups=groups,
                losses=losses,
                rule=adam(hyperparameters, f"{name}_learning_rate"),
            )
            for name, groups, losses in (
                ("critic", (*self.below_heads, "critic"), critic),
                ("actor", (*self.below_heads, *policies), actor),
                ("termination", ("termination",), termination),
            )
        ]

    def exposed(
        self, params: Params, features: Array, rows: Rows, hyperparameters: Hyperparameters
    ) -> Exposed:
        """The running option's policy and value, and every option's value."""
        del hyperparameters
        inputs = self.head_inputs(params, features)
        values = self.critic(params["critic"], inputs)
        # Replay does not record the option, so there the best one stands in.
        option = values[..., : self.count].argmax(-1) if rows.extra is None else rows.extra.option
        policy = self.actor(params["actor"], inputs, rows.mask, option)
        return Exposed(policy, select(values, option), features, values)
