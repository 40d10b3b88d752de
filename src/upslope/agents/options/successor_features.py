"""Deep successor features (Machado et al. 2018), which an agent can learn beside its own task."""

import math
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope import rules
from upslope.agent import (
    MLP,
    Batch,
    Head,
    Layers,
    LossOutput,
    Net,
    OffPolicy,
    OnPolicy,
    Phase,
    Replay,
    Scheduled,
    Spaces,
    dense,
    flat_features,
    flat_size,
    init_dense,
    replay_capacity,
    setting,
    td_loss,
    with_default,
)
from upslope.agents.options.spectra import successor_targets


class FeatureNetwork(Head):
    """φ, from the encoder's output: ReLU layers, of which the last is linear."""

    hidden_paths = ((),)

    def __init__(self, layers: Layers) -> None:
        self.layers = layers

    def init_params(self, key: Array) -> Any:
        return self.layers.init(key)

    def __call__(self, encoded: Array) -> Array:
        *hidden, last = self.params
        return dense(last, self.layers(hidden, encoded))


class TransitionDecoder(MLP):
    """The next observation as a flat vector, from φ and the action."""

    def __init__(self, layers: Layers, spaces: Spaces, embedding_key: Array) -> None:
        super().__init__(layers, sum(map(flat_size, spaces.observation.leaves)))
        self._leaves, self._embedding_key = spaces.action.leaves, embedding_key

    def init_params(self, key: Array) -> Any:
        actions = sum(map(flat_size, self._leaves))
        embedding = init_dense(self._embedding_key, actions, self.layers.inputs)
        return {**super().init_params(key), "action": embedding}

    def __call__(self, features: Array, action: Any) -> Array:
        taken = jnp.concatenate([flat_features(x, x.pick(action)) for x in self._leaves], axis=-1)
        return self.forward(jax.nn.relu(features + dense(self.params["action"], taken)))


@dataclass(frozen=True, kw_only=True)
class SuccessorFeatures(OnPolicy):
    """Predicting the next observation trains φ, and nothing else does. TD then trains ψ on φ."""

    memory_steps: int = with_default(OnPolicy, "memory_steps", 16)
    feature_size: int = setting(128, "Number of features.", least=2, most=65_536, network=True)
    feature_hidden: tuple[int, ...] = setting(
        (), "Hidden layer sizes of φ, ψ and the decoder.", least=1, most=65_536, network=True
    )
    feature_norm: bool = setting(True, "Standardize the features for the heads.", network=True)
    feature_learning_rate: Scheduled = setting(3e-4, "Learning rate of the prediction.", least=0)
    successor_learning_rate: Scheduled = setting(
        1e-3, "Learning rate of the successor features.", least=0
    )
    prediction_weight: Scheduled = setting(1.0, "Prediction loss coefficient.", least=0)
    huber_delta: float | None = setting(
        1.0, "Huber threshold of the prediction and successor losses; none is squared.", above=0
    )
    batch_size: int = setting(64, "Transitions per prediction update.", least=1, most=10_000_000)
    updates_per_step: float = setting(
        0.03125, "Prediction updates per transition.", above=0, most=100, traced=False
    )
    replay_capacity: int | None = with_default(OffPolicy, "replay_capacity", None)

    def successor_networks(self, spaces: Spaces, inputs: int, key: Array) -> dict[str, Any]:
        keys, size = jax.random.split(key, 4), self.feature_size
        layers = Layers(size, self.feature_hidden, "relu")
        return {
            "features": FeatureNetwork(Layers(inputs, (*layers.widths, size), "relu")).init(
                keys[0]
            ),
            "successor": MLP(layers, size).init(keys[1]),
            "decoder": TransitionDecoder(layers, spaces, keys[3]).init(keys[2]),
        }

    def rectified(self, features: Array) -> Array:
        """What every head reads of φ. No gradient goes back through it.

        Rectified features are all positive, so without centering, an update at one state would move
        every other by a third as much, which is far more than neighboring values differ.
        """
        rectified = jax.nn.relu(jax.nn.standardize(features) if self.feature_norm else features)
        return jax.lax.stop_gradient(rectified - rectified.mean(axis=-1, keepdims=True))

    def successors(self, net: Net, features: Array) -> Array:
        """ψ [..., feature_size], from φ."""
        return jnp.asarray(net.successor(self.rectified(features)))

    def with_successor_targets(self, net: Net, batch: Batch, features: Array) -> Batch:
        """Adds φ and the target of ψ, given φ [2, T, B, n] at each row and at its next state."""
        target = goal_free_targets(features[0], self.successors(net, features), batch, self.gamma)
        return batch.add(state_features=features[0], successor_target=target)

    def flat_observation(self, net: Net, obs: Any, lead: tuple[int, ...]) -> Array:
        """Observations without their offsets as the decoder should give them, [*lead, n]."""
        leaves = net.encoder.inputs.targets(net.normalizer.inputs.observations, obs)
        return jnp.concatenate([x.reshape(*lead, x.size // math.prod(lead)) for x in leaves], -1)

    def predictions(self, net: Net, batch: Batch) -> tuple[Array, Array]:
        """The real next observations, and the decoder's."""
        features = net["features"](net.features(batch))
        real = self.flat_observation(net, batch.next_input_obs, batch.shape)
        return real, net.decoder(features, batch.action)

    def successor_loss(self, net: Net, batch: Batch) -> LossOutput:
        errors = self.successors(net, batch.state_features) - batch.successor_target
        return LossOutput({"successor": td_loss(errors, self.huber_delta).mean(axis=-1)})

    def prediction_loss(self, net: Net, batch: Batch) -> LossOutput:
        real, predicted = self.predictions(net, batch)
        errors = td_loss(predicted - real, self.huber_delta)
        return LossOutput({"prediction": self.prediction_weight * errors.mean(axis=-1)})

    def frames(self, net: Net, batch: Batch) -> Any:
        inputs = net.encoder.inputs
        ends = np.cumsum([flat_size(leaf) for leaf in inputs.space.leaves])[:-1]
        return inputs.pictures(*(jnp.split(x, ends, axis=-1) for x in self.predictions(net, batch)))

    def successor_phases(self, max_grad_norm: Any) -> list[Phase]:
        successor = rules.adam(self.successor_learning_rate, max_grad_norm)
        return [
            Phase("successor", ["successor"], self.successor_loss, successor),
            Phase(
                "prediction",
                ["encoder", "features", "decoder"],
                self.prediction_loss,
                rules.adam(self.feature_learning_rate, max_grad_norm),
                batches=Replay(),
                frames=self.frames,
            ),
        ]

    def replay_options(self) -> dict[str, Any]:
        """The arguments of `AuxiliaryReplayLearner` that concern its buffer."""
        sizes = {"capacity": self.replay_capacity, "batch_size": self.batch_size}
        return {**sizes, "updates_per_step": self.updates_per_step}

    def resolved(
        self, num_envs: int | None, *, frame_stack: int = 1, observation_bytes: int = 1
    ) -> Self:
        agent = super().resolved(num_envs, frame_stack=frame_stack)
        shape = agent.rollout_shape
        capacity = replay_capacity(self.replay_capacity, 100_000, observation_bytes, shape)
        return agent.changed(replay_capacity=capacity)


def goal_free_targets(features: Array, successors: Array, batch: Batch, gamma: Any) -> Array:
    """Targets for ψ, given it [2, T, B, n] at each row and at its next state.

    A step that ends the task counts as staying put. As an ending it would drain every sum near the
    goal and turn all the directions. As a wall, the goal turns them only if it blocks a doorway.
    """
    next_successors = jnp.where(batch.terminated[..., None], successors[0], successors[1])
    return successor_targets(features, next_successors, batch.ended, gamma)
