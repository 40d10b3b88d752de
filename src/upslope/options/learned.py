"""Looking inside what was learned. Methods take a batch of raw observations, and give NumPy.

Each observation is read as the first of an episode, so any hidden state is empty.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from upslope.agents.options.eigenoption_critic import EigenoptionCritic
from upslope.agents.options.option_critic import OptionCritic
from upslope.backend.jit import jit
from upslope.core.errors import UpslopeError
from upslope.core.masks import MaskLayout, mask_in
from upslope.core.transitions import TimeStep, first_timestep
from upslope.inference.policy import Policy, parts_of
from upslope.inference.policy_data import PolicyData

Table = NDArray[Any]


class _PolicyInspector:
    def __init__(self, trained: PolicyData) -> None:
        self._trained, self._spaces = trained, trained.agent.spaces
        actor: Any = trained.agent.actor
        self._actor, self._net = actor, actor.acting_net(trained.snapshot)
        self._agent = self._net.agent

    def _timestep(self, obs: Any) -> TimeStep:
        space, obs = self._spaces.observation, self._trained.prepared(obs, 1, np)
        first = space.leaves[0]
        if len(shape := np.shape(first.pick(obs))) <= len(first.shape):
            raise UpslopeError(
                f"Give a batch of observations: {first.name} has shape {shape}, and needs one more "
                "axis in front."
            )
        mask = MaskLayout(self._spaces.action).read(mask_in(obs), shape[:1])
        return first_timestep(space.map(lambda leaf, x: leaf.conform(x, shape[:1]), obs), mask, np)

    def _at(self, obs: Any, function: Callable[[Array, TimeStep], Any]) -> Any:
        """A function of the encoder's output and the time step."""

        def read(timestep: TimeStep) -> Any:
            step, _ = self._actor.encode(
                self._net, self._actor.init_carry(len(timestep.first)), timestep
            )
            return function(step.encoded["encoder"], timestep)

        return jax.tree.map(np.asarray, jit(read)(self._timestep(obs)))


class LearnedFeatures(_PolicyInspector):
    """What `successor_features` returns, and an eigenoption-critic holds."""

    def features(self, obs: Any) -> Table:
        """φ [batch, feature_size]."""
        return self._of_features(obs, lambda x: x)

    def successors(self, obs: Any) -> Table:
        """ψ [batch, feature_size]."""
        return self._of_features(obs, lambda x: self._agent.successors(self._net, x))

    def predict(self, obs: Any, action: Any) -> Table:
        """The observation that should follow each action, in the form that `frame` gives."""
        lead = self._timestep(obs).first.shape
        taken = self._spaces.action.map(lambda leaf, x: leaf.from_env(x, lead), action)
        return self._of_features(obs, lambda x: self._net.decoder(x, taken))

    def frame(self, obs: Any) -> Table:
        """Observations as the decoder should give them: flat, and on its scale [batch, n]."""
        timestep = self._timestep(obs)
        return np.asarray(
            self._agent.flat_observation(self._net, timestep.obs, timestep.first.shape)
        )

    def _of_features(self, obs: Any, function: Callable[[Array], Array]) -> Table:
        return np.asarray(self._at(obs, lambda x, _: function(self._net["features"](x))))


class LearnedOptions(_PolicyInspector):
    """The options of a policy that `OptionCritic` or `EigenoptionCritic` trained."""

    def __init__(self, policy: Policy) -> None:
        if not isinstance((trained := parts_of(policy)).settings, OptionCritic):
            raise UpslopeError(
                f"This policy is {trained.settings.name}'s, and has no options. Train "
                "option-critic or eigenoption-critic."
            )
        super().__init__(trained)
        is_eigen = isinstance(trained.settings, EigenoptionCritic)
        self.features = LearnedFeatures(trained) if is_eigen else None
        """An eigenoption-critic's successor features; otherwise `None`."""
        self.directions = np.asarray(self._net.directions) if is_eigen else None
        """An eigenoption-critic's directions, [options, feature_size]."""

    def values(self, obs: Any) -> Table:
        """Q [batch, options], with any primitive actions last, in units of the typical reward."""
        return np.asarray(self._heads(obs, lambda x, _: self._net.critic(x)))

    def stop_chances(self, obs: Any) -> Table:
        """The termination probabilities β [batch, options]."""

        def beta(inputs: Array, _: TimeStep, option: Array) -> Any:
            return self._agent.termination_probability(self._net, inputs, option)

        return np.asarray(self._each(obs, beta))

    def actions(self, obs: Any) -> Any:
        """Each option's greedy action [batch, options, ...], as the environment takes it."""

        def greedy(inputs: Array, timestep: TimeStep, option: Array) -> Any:
            return self._net.actor(inputs, timestep.mask, option).mode()

        return self._spaces.action.to_env(self._each(obs, greedy))

    def _heads(self, obs: Any, function: Callable[[Array, TimeStep], Any]) -> Any:
        return self._at(
            obs, lambda x, timestep: function(self._agent.head_inputs(self._net, x), timestep)
        )

    def _each(self, obs: Any, function: Callable[[Array, TimeStep, Array], Any]) -> Any:
        def for_all(inputs: Array, timestep: TimeStep) -> Any:
            options = jnp.broadcast_to(
                jnp.arange(self._agent.options), (len(inputs), self._agent.options)
            )
            return jax.vmap(function, (None, None, 1), 1)(inputs, timestep, options)

        return self._heads(obs, for_all)
