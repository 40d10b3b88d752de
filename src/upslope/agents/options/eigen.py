"""The eigenoption-critic (Liu et al. 2017), with directions from deep successor features."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from upslope.agents.off_policy import Rows, Scales
from upslope.agents.options.critic import Arrival, OptionCritic, OptionLearning, Steps
from upslope.agents.options.features import GROUPS, FeatureSettings, Successors
from upslope.config.fields import setting, with_default
from upslope.config.schedules import Linear
from upslope.core.errors import UpslopeError
from upslope.core.interfaces import BuiltAgent, Hyperparameters, Metrics, Params
from upslope.core.spaces import Spaces
from upslope.core.transitions import Rollout
from upslope.learning.algorithm import Model
from upslope.learning.phases import Batch, Phase
from upslope.learning.recalling import RecallAgent, Review
from upslope.maths import spectra
from upslope.maths.distinct import is_first_occurrence
from upslope.maths.td import select, td_loss
from upslope.nets.layers import MLP
from upslope.nets.representation import Part
from upslope.replay.ring import Window
from upslope.rules.rule import Losses

_REWARDS = {"cosine": spectra.cosine_reward, "difference": spectra.difference_reward}
_STATES_AT_ONCE = 256


@dataclass(frozen=True, kw_only=True)
class EigenoptionCritic(FeatureSettings, OptionCritic):
    """An option-critic whose options are also paid for moving along learned directions."""

    name: ClassVar[str] = "eigenoption-critic"

    options: int = with_default(OptionCritic, "options", 8)
    primitives: bool = with_default(OptionCritic, "primitives", True)
    hidden: tuple[int, ...] = with_default(OptionCritic, "hidden", ())
    learning_rate: float | Linear = with_default(OptionCritic, "learning_rate", 3e-4)
    actor_learning_rate: float | Linear | None = with_default(
        OptionCritic, "actor_learning_rate", 1e-3
    )
    termination_learning_rate: float | Linear | None = with_default(
        OptionCritic, "termination_learning_rate", 1e-4
    )
    epsilon: float | Linear = with_default(OptionCritic, "epsilon", 0.2)
    margin: float | Linear = with_default(OptionCritic, "margin", 0.005)
    intrinsic_share: float | Linear = setting(
        0.75, "The directions' share of the options' reward.", least=0, most=1
    )
    intrinsic_reward: Literal["cosine", "difference"] = setting(
        "cosine", "How a move along a direction is measured: cosine or difference."
    )
    directions_over: Literal["recent", "all"] = setting(
        "recent", "recent states, or all distinct ones among a draw from the whole replay."
    )
    direction_states: int = setting(
        5_000, "The states that directions are found from.", least=1, most=1_000_000
    )
    direction_period_steps: int = setting(
        5_000, "Transitions between refreshes of the directions.", least=1, most=2_000_000_000
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.options % 2:
            raise UpslopeError(
                f"options must be even, not {self.options}: each direction comes with its opposite."
            )
        if self.options // 2 >= self.feature_size:
            raise UpslopeError(
                f"options={self.options} needs a feature_size above {self.options // 2}, not "
                f"{self.feature_size}. Raise it, or use fewer options."
            )

    def build(self, spaces: Spaces) -> BuiltAgent:
        """The eigenoption-critic for these spaces."""
        algorithm, shape = EigenoptionLearning(self, spaces), self.rollout_shape
        period = math.ceil(self.direction_period_steps / math.prod(shape))
        review = Review(period, self.direction_states, self.directions_over == "recent")
        feed = self.workers(algorithm) | algorithm.successors.replay(spaces)
        return RecallAgent(algorithm, spaces, shape, self.window_steps, review=review, **feed)


class Mixed(NamedTuple):
    """What the directions add to each step."""

    features: Array
    successor_target: Array
    intrinsic: Array
    target: Array
    """For the eigen-critic."""


class EigenoptionLearning(OptionLearning):
    """Policies follow the mixed reward. Choosing and stopping options follow the task's."""

    encoder_part = Part("prediction", (("encoder",),))
    hidden_part = Part("prediction", (("features",),))
    heads = (*OptionLearning.heads, "eigen_critic", "successor")
    below_heads = ()
    groups = (*OptionLearning.groups, "eigen_critic", "directions", *GROUPS)

    def __init__(self, settings: EigenoptionCritic, spaces: Spaces) -> None:
        super().__init__(settings, spaces, settings.feature_size)
        self._eigen = settings
        self.successors = Successors(settings, self)
        self.network, self.eigen_critic = self.successors.network, MLP(self.head_layers, self.count)
        self.slots, self.recalled = self.successors.storage.slots, self.successors.recalled
        self.representation = dataclasses.replace(self.representation, layers=self.network.layers)

    def init_heads(self, key: Array, hyperparameters: Hyperparameters) -> Params:
        """Until the first rollout has been seen, the directions are 0."""
        heads_key, critic_key, features_key = jax.random.split(key, 3)
        return {
            **super().init_heads(heads_key, hyperparameters),
            **self.network.init(features_key),
            "eigen_critic": self.eigen_critic.init(critic_key),
            "directions": jnp.zeros((self.count, self.network.size), jnp.float32),
        }

    def head_inputs(self, params: Params, encoded: Array) -> Array:
        """Rectified features, which no reward shapes."""
        return self.network.held(self.network.features(params, encoded))

    def inputs(self, scales: Scales, params: Params, batch: Batch) -> Array:
        """They were worked out once for the rollout, as no head's phase changes them."""
        del scales, params
        return self.network.held(batch.rows.extra.extra.features)

    def extended(
        self,
        params: Params,
        steps: Steps,
        arrival: Arrival,
        encoded: Array,
        rollout: Rollout,
        hyperparameters: Hyperparameters,
    ) -> Steps:
        """Advantages by the mixed reward, and targets for its critic and for the successors."""
        features, share = self.network.features(params, encoded), hyperparameters["intrinsic_share"]
        directions = jax.nn.one_hot(steps.option, self.count) @ params["directions"][None]
        intrinsic = _REWARDS[self._eigen.intrinsic_reward](features[1] - features[0], directions)
        now, later = self.eigen_critic(params["eigen_critic"], self.network.held(features))
        arrival = arrival._replace(
            rewards=share * intrinsic + (1 - share) * arrival.rewards,
            values=jnp.concatenate([later, arrival.values[..., self.count :]], axis=-1),
        )
        values, cost = select(now, steps.option), (1 - share) * hyperparameters["deliberation_cost"]
        targets, _ = self.returns(arrival, steps.option, values, cost, hyperparameters)
        aims = self.successors.targets(params, features, rollout, hyperparameters)
        mixed = Mixed(features[0], aims, intrinsic, targets)
        return steps._replace(advantage=targets - values, extra=mixed)

    def actor_losses(
        self, params: Params, inputs: Array, rows: Rows, hyperparameters: Hyperparameters
    ) -> tuple[Losses, Metrics]:
        """With the eigen-critic's regression."""
        losses, diagnostics = super().actor_losses(params, inputs, rows, hyperparameters)
        mixed: Mixed = rows.extra.extra
        value = select(self.eigen_critic(params["eigen_critic"], inputs), rows.extra.option)
        losses["eigen_q"] = td_loss(value - mixed.target, None)
        return losses, {**diagnostics, "options/intrinsic_reward": mixed.intrinsic}

    def phases(self, statistics: Scales, hyperparameters: Hyperparameters) -> list[Phase]:
        """The option-critic's three, then "successor" and "prediction"."""
        learning = self.successors.phases(
            statistics, hyperparameters, lambda rows: rows.extra.extra[:2]
        )
        return super().phases(statistics, hyperparameters) + learning

    def reviewed(self, model: Model, states: Window) -> Model:
        """With the directions of these states' successor features, each in its old slot."""
        params, scales = model
        slots, counted = jax.tree.map(lambda x: x[0], self.successors.storage.stacked(states))
        if self._eigen.directions_over == "all":
            counted &= is_first_occurrence((slots.senses.obs, slots.senses.earlier))

        def successors(state: Any) -> Array:
            encoded, _ = self.encoder.step(params["encoder"], scales.inputs, *state)
            return self.network.successors(params, self.network.features(params, encoded))

        rows = jax.lax.map(successors, (slots.senses, slots.memory), batch_size=_STATES_AT_ONCE)
        vectors = spectra.leading_vectors(jnp.where(counted[:, None], rows, 0), self.count // 2)
        directions = spectra.in_slots(vectors, params["directions"])
        return model._replace(params={**params, "directions": directions})
