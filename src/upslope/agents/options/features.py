"""Deep successor features (Machado et al. 2018), which any way of acting can learn beside it."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from upslope.agents.off_policy import OffPolicy, OffPolicySettings, Rows, Scales
from upslope.agents.replayed import adam
from upslope.agents.storage import Storage, capacity_for
from upslope.config.fields import setting, with_default
from upslope.config.schedules import Linear
from upslope.core.interfaces import Hyperparameters, Metrics, Params
from upslope.core.spaces import Spaces
from upslope.core.transitions import Rollout
from upslope.learning.phases import Batch, Phase
from upslope.maths.spectra import successor_targets
from upslope.maths.td import td_loss
from upslope.nets.successor import SuccessorNetwork
from upslope.replay.buffer import ReplayBuffer
from upslope.replay.ring import Window
from upslope.rules.rule import Losses

GROUPS = "features", "successor", "decoder"


@dataclass(frozen=True, kw_only=True)
class FeatureSettings(OffPolicySettings):
    """The features, and the two losses that concern them."""

    memory_steps: int = with_default(OffPolicySettings, "memory_steps", 16)
    feature_size: int = setting(128, "Features.", least=2, most=65_536, network=True)
    feature_hidden: tuple[int, ...] = setting(
        (), "Hidden widths of the features' three networks.", least=1, most=65_536, network=True
    )
    feature_norm: bool = setting(True, "Standardise the features for the heads.", network=True)
    feature_learning_rate: float | Linear = setting(3e-4, "Adam's, for prediction.", least=0)
    successor_learning_rate: float | Linear = setting(1e-3, "And for the successors.", least=0)
    prediction_weight: float | Linear = setting(1.0, "Weight of the prediction's loss.", least=0)
    huber_delta: float | None = setting(
        1.0, "The error beyond which those two losses are linear; none squares it.", above=0
    )
    batch_size: int = setting(
        64, "Transitions in an update of the prediction.", least=1, most=10_000_000
    )
    updates_per_step: float = setting(
        0.03125, "Such updates per transition.", above=0, most=100, traced=False
    )
    replay_capacity: int | None = setting(
        None, "Observations that replay keeps; none is automatic.", least=1
    )

    def resolved(
        self, num_envs: int | None, *, frame_stack: int = 1, observation_bytes: int = 1
    ) -> Self:
        """With every automatic value filled in, and a replay of at least two rollouts."""
        settings = super().resolved(num_envs, frame_stack=frame_stack)
        shape = settings.rollout_shape
        capacity = capacity_for(self.replay_capacity, 100_000, observation_bytes, shape)
        return dataclasses.replace(settings, replay_capacity=capacity)


class Successors:
    """Predicting the next observation trains φ, and nothing else does. TD then trains ψ on it."""

    def __init__(self, settings: FeatureSettings, algorithm: OffPolicy) -> None:
        self._settings, self._algorithm = settings, algorithm
        self.network = SuccessorNetwork(
            algorithm.encoder, settings.feature_hidden, settings.feature_size, settings.feature_norm
        )
        self.storage = Storage(algorithm, settings.window_steps)

    def replay(self, spaces: Spaces) -> dict[str, Any]:
        """The feed's arguments that concern its replay."""
        settings = self._settings
        assert settings.replay_capacity
        ring = self.storage.ring(spaces, settings.rollout_shape[1], settings.replay_capacity)
        pace = {"batch_size": settings.batch_size, "updates_per_step": settings.updates_per_step}
        return {"store": ReplayBuffer(ring, prioritized=False), **pace}

    def recalled(
        self, statistics: Scales, hyperparameters: Hyperparameters, window: Window
    ) -> Batch:
        """Stored windows, as the prediction reads them."""
        sample = self.storage.cut(statistics, hyperparameters, window, jnp.ones(()))
        return Batch(sample.rows._replace(target=sample.returns), sample.memory, sample.weight)

    def targets(
        self, params: Params, features: Array, rollout: Rollout, hyperparameters: Hyperparameters
    ) -> Array:
        """For ψ, from φ [2, T, B, n] at each row and at its successor."""
        return goal_free_targets(
            features[0],
            self.network.successors(params, features),
            rollout,
            hyperparameters["gamma"],
        )

    def phases(
        self,
        statistics: Scales,
        hyperparameters: Hyperparameters,
        aims: Callable[[Rows], tuple[Array, Array]],
    ) -> list[Phase]:
        """The phases "successor" and "prediction". `aims` finds φ and ψ's target in the rows."""
        network, delta = self.network, hyperparameters.get("huber_delta")

        def successor(params: Params, batch: Batch) -> tuple[Losses, Metrics]:
            features, targets = aims(batch.rows)
            errors = network.successors(params, features) - targets
            return {"successor": td_loss(errors, delta).mean(axis=-1)}, {}

        def frames(params: Params, batch: Batch) -> tuple[Array, Array]:
            features = network.features(params, self._algorithm.features(statistics, params, batch))
            frame = network.frame(statistics.inputs, batch.rows.step_result.next_obs, batch.shape)
            return frame, network.predict(params, features, batch.rows.action)

        def prediction(params: Params, batch: Batch) -> tuple[Losses, Metrics]:
            frame, predicted = frames(params, batch)
            errors = td_loss(predicted - frame, delta)
            return {"prediction": hyperparameters["prediction_weight"] * errors.mean(axis=-1)}, {}

        return [
            Phase(
                name="successor",
                groups=("successor",),
                losses=successor,
                rule=adam(hyperparameters, "successor_learning_rate"),
            ),
            Phase(
                name="prediction",
                groups=("encoder", "features", "decoder"),
                losses=prediction,
                rule=adam(hyperparameters, "feature_learning_rate"),
                recalls=True,
                frames=lambda params, batch: network.pictures(*frames(params, batch)),
            ),
        ]


def goal_free_targets(features: Array, successors: Array, rollout: Rollout, gamma: Array) -> Array:
    """Targets for ψ, given it [2, T, B, n] at each row and at its successor.

    A step that ends the task counts as staying put. As an ending it would drain every sum near the
    goal and turn all the directions. As a wall, the goal turns them only if it blocks a doorway.
    """
    later = jnp.where(rollout.terminated[..., None], successors[0], successors[1])
    return successor_targets(features, later, rollout.terminated | rollout.truncated, gamma)
