"""Walking at random, so as to learn successors with no task. These are not among the agents."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from upslope.agents.exposed import Exposed
from upslope.agents.off_policy import OffPolicy, OffPolicySettings, Rows, Scales, Snapshot
from upslope.agents.options.features import FeatureSettings, Successors, goal_free_targets
from upslope.agents.replayed import adam
from upslope.config.fields import setting, with_default
from upslope.config.schedules import Linear
from upslope.core.errors import UpslopeError
from upslope.core.interfaces import BuiltAgent, Hyperparameters, Metrics, Params
from upslope.core.spaces import Spaces, Tree
from upslope.core.transitions import Rollout, TimeStep
from upslope.learning.algorithm import Model, Prepared
from upslope.learning.batching import Split
from upslope.learning.epochs import EpochAgent
from upslope.learning.phases import Batch, Phase
from upslope.learning.recalling import RecallAgent
from upslope.nets.encoder import Carry
from upslope.nets.heads import PolicyHead
from upslope.nets.layers import Layers
from upslope.nets.preprocessing import ImageLayout
from upslope.nets.reading import read_features
from upslope.replay.ring import Window
from upslope.rules.rule import Losses

_MOST_LINEAR_FEATURES = 5_000


@dataclass(frozen=True, kw_only=True)
class Walk(OffPolicySettings):
    """Windows of 30 steps."""

    usual_rollout: ClassVar[int] = 1
    least_rollout_steps: ClassVar[int] = 30

    gamma: float | Linear = with_default(OffPolicySettings, "gamma", 0.9)
    max_grad_norm: float | None = setting(40.0, "Clip on each gradient's global norm.", above=0)


@dataclass(frozen=True, kw_only=True)
class LinearWalk(Walk):
    """The successor representation, linear in the raw observation."""

    name: ClassVar[str] = "successor-representation"
    usual_envs: ClassVar[int] = 32

    normalize_observations: bool = with_default(Walk, "normalize_observations", False)
    image_layout: ImageLayout = with_default(Walk, "image_layout", "flat")
    learning_rate: float | Linear = setting(Linear(0.05, 0), "Adam's step size.", least=0)

    def build(self, spaces: Spaces) -> BuiltAgent:
        """The walk for these spaces."""
        return EpochAgent(_Linear(self, spaces), spaces, self.rollout_shape, self.window_steps)


@dataclass(frozen=True, kw_only=True)
class DeepWalk(FeatureSettings, Walk):
    """Deep successor features. The features settle in the first half, and their sums after."""

    name: ClassVar[str] = "successor-features"

    gamma: float | Linear = with_default(Walk, "gamma", 0.9)
    feature_norm: bool = with_default(FeatureSettings, "feature_norm", False)
    updates_per_step: float = with_default(FeatureSettings, "updates_per_step", 0.0625)
    huber_delta: float | None = with_default(FeatureSettings, "huber_delta", None)
    feature_learning_rate: float | Linear = with_default(
        FeatureSettings, "feature_learning_rate", Linear(5e-3, 0, 0.5)
    )
    successor_learning_rate: float | Linear = with_default(
        FeatureSettings, "successor_learning_rate", Linear(0.05, 0)
    )

    def build(self, spaces: Spaces) -> BuiltAgent:
        """The walk for these spaces."""
        algorithm = _Deep(self, spaces)
        replay = algorithm.successors.replay(spaces)
        return RecallAgent(algorithm, spaces, self.rollout_shape, self.window_steps, **replay)


class _Walker(OffPolicy, ABC):
    """Each row's `extra` is its features, and its `target` is that of their sum."""

    def __init__(self, settings: Walk, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self._untrained = PolicyHead(spaces.action, Layers(1, (), "relu"))

    def act(
        self, snapshot: Snapshot, carry: Carry, timestep: TimeStep, key: Array, *, explore: bool
    ) -> tuple[Tree, Carry, None]:
        """Uniform over the legal choices, and Gaussian in a Box."""
        del explore
        senses, blank = self.encoder.sense(timestep, carry), jnp.zeros((len(timestep.first), 1))
        weights = snapshot.params["encoder"], snapshot.scales.inputs
        _, memory = self.encoder.step(*weights, senses, carry.memory)
        action = self._untrained(self._untrained.init(key, 0.6), blank, timestep.mask).sample(key)
        return action, self.encoder.carry_on(senses, memory, action), None

    def snapshot(self, model: Model) -> Snapshot:
        """Every group."""
        return Snapshot(*model)

    def prepare(
        self, model: Model, rollout: Rollout, hyperparameters: Hyperparameters, windows: Split
    ) -> tuple[Model, Prepared]:
        """The targets."""
        params, scales = model
        senses, encoded, memory = read_features(
            self.encoder, params["encoder"], scales.inputs, rollout, *windows
        )
        features, successors = self.read(params, encoded)
        targets = goal_free_targets(features[0], successors, rollout, hyperparameters["gamma"])
        ones = jnp.ones_like(rollout.reward)
        rows = Rows(senses, rollout.mask, rollout.action, rollout.step_result, ones, targets)
        metrics = {"walk/terminated": rollout.terminated.mean()}
        return model, Prepared(rows._replace(extra=features[0]), memory, metrics)

    @abstractmethod
    def read(self, params: Params, encoded: Array) -> tuple[Array, Array]:
        """φ and ψ, from the encoder's output."""

    def exposed(
        self, params: Params, features: Array, rows: Rows, hyperparameters: Hyperparameters
    ) -> Exposed:
        """ψ stands for the value."""
        del rows, hyperparameters
        return Exposed(None, self.read(params, features)[1], features)


class _Linear(_Walker):
    def init_heads(self, key: Array, hyperparameters: Hyperparameters) -> Params:
        del key, hyperparameters
        if (size := self.encoder.size) > _MOST_LINEAR_FEATURES:
            raise UpslopeError(
                f"A linear successor representation takes at most {_MOST_LINEAR_FEATURES:,} "
                f"features, and these observations have {size:,}. Use successor_features."
            )
        return {"successor": jnp.zeros((size, size), jnp.float32)}

    def read(self, params: Params, encoded: Array) -> tuple[Array, Array]:
        return encoded, jnp.tensordot(encoded, params["successor"], 1)

    def phases(self, statistics: Scales, hyperparameters: Hyperparameters) -> list[Phase]:
        del statistics

        def losses(params: Params, batch: Batch) -> tuple[Losses, Metrics]:
            errors = self.read(params, batch.rows.extra)[1] - batch.rows.target
            return {"successor": jnp.square(errors).mean(axis=-1)}, {}

        return [
            Phase(
                name="successor", groups=("successor",), losses=losses, rule=adam(hyperparameters)
            )
        ]


class _Deep(_Walker):
    def __init__(self, settings: DeepWalk, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.successors = Successors(settings, self)
        self.network = self.successors.network
        self.slots, self.recalled = self.successors.storage.slots, self.successors.recalled

    def init_heads(self, key: Array, hyperparameters: Hyperparameters) -> Params:
        del hyperparameters
        return self.network.init(key)

    def read(self, params: Params, encoded: Array) -> tuple[Array, Array]:
        features = self.network.features(params, encoded)
        return features, self.network.successors(params, features)

    def phases(self, statistics: Scales, hyperparameters: Hyperparameters) -> list[Phase]:
        return self.successors.phases(
            statistics, hyperparameters, lambda rows: (rows.extra, rows.target)
        )

    def reviewed(self, model: Model, states: Window) -> Model:
        del states
        return model
