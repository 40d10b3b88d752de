"""What agents that learn action values share: statistics, the exploration clock, and features."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from upslope.agents.exposed import Exposed, Minibatch, Net, expose
from upslope.agents.holding import Hold, HoldSettings
from upslope.agents.settings import AgentSettings
from upslope.config.fields import setting, with_default
from upslope.core.errors import UpslopeError
from upslope.core.interfaces import Hyperparameters, Params
from upslope.core.spaces import Spaces, Tree
from upslope.core.transitions import Known, Rollout, StepResult, TimeStep
from upslope.learning.algorithm import Model
from upslope.learning.phases import Batch, Phase
from upslope.maths.running_stats import RunningMeanStd
from upslope.nets.encoder import Carry, Encoder, EncoderInput, InputNormalizer
from upslope.nets.representation import Part, Representation


@dataclass(frozen=True, kw_only=True)
class OffPolicySettings(AgentSettings):
    """Settings common to all of them, the agents with options included."""

    activation: Literal["tanh", "relu"] = with_default(AgentSettings, "activation", "relu")
    scale_rewards: bool = setting(True, "Learn values in units of the typical reward.")


class Scales(NamedTuple):
    """All that acting and learning need besides weights."""

    inputs: InputNormalizer
    rewards: RunningMeanStd
    """Of each reward, and of whether it was other than 0."""
    exploration: Array
    at_random: Array
    """Whether actions are still uniform, as they are during warm-up."""

    @property
    def reward_size(self) -> Array:
        """The root mean square of the rewards other than 0, which sparseness does not shrink."""
        (mean, share), variance = self.rewards.mean, self.rewards.variance[0]
        size = jnp.sqrt((variance + mean**2) / jnp.maximum(share, 1e-30))
        return jnp.where((share > 0) & (size > 0), size, 1)


class Snapshot(NamedTuple):
    """The policy."""

    params: Params
    scales: Scales


class Rows(NamedTuple):
    """What the losses read, [T, B, ...]."""

    senses: EncoderInput
    mask: Array
    action: Tree
    step_result: StepResult
    """Of the row alone, whatever `return_steps` is."""
    importance: Array
    target: Any = None
    """In units of the typical reward."""
    drawn: Any = None
    """What an agent drew for this batch and its phases share."""
    extra: Any = None
    """What an algorithm that extends this one adds."""


class OffPolicy(ABC):
    """An algorithm of action values, less its heads, its targets and its phases."""

    acting_head: ClassVar[str] = "q"
    encoder_part: ClassVar[Part] = Part("main", (("encoder",),))
    hidden_part: ClassVar[Part] = Part("main", (("q", "trunk"), ("q", "actions", "hidden")))
    """The hidden layers of the head that acts."""
    exploration_dial: ClassVar[str | None] = None
    rewritten: tuple[str, ...] = ()

    def __init__(self, settings: OffPolicySettings, spaces: Spaces) -> None:
        self._settings = settings
        self.encoder = Encoder(settings, spaces)
        self.layers = settings.layers(self.encoder.size)
        self.notes = self.encoder.inputs.notes
        self.representation = Representation(
            encoder=self.encoder,
            layers=self.layers,
            in_encoder=self.encoder_part,
            in_head=self.hidden_part,
            value_losses=("q", "q1", "q2"),
            statistics=lambda scales: scales.inputs,
        )

    @abstractmethod
    def init_heads(self, key: Array, hyperparameters: Hyperparameters) -> Params:
        """The weights of every group but the encoder."""

    @abstractmethod
    def phases(self, statistics: Scales, hyperparameters: Hyperparameters) -> Sequence[Phase]:
        """The phases, in the order in which they run."""

    @abstractmethod
    def exposed(
        self, params: Params, features: Array, rows: Rows, hyperparameters: Hyperparameters
    ) -> Exposed:
        """The heads' outputs, for a user's own loss."""

    def init(
        self, key: Array, hyperparameters: Hyperparameters, snapshot: Snapshot | None
    ) -> Model:
        """A fresh model, which acts like `snapshot` if one is given."""
        encoder_key, heads_key = jax.random.split(key)
        params = {
            "encoder": self.encoder.init(encoder_key),
            **self.init_heads(heads_key, hyperparameters),
        }
        scales = Scales(
            snapshot.scales.inputs if snapshot else self.encoder.init_statistics(),
            snapshot.scales.rewards if snapshot else RunningMeanStd.empty((2,)),
            self._exploration(hyperparameters),
            jnp.bool(False) if snapshot else jnp.bool(True),
        )
        return Model(params | (snapshot.params if snapshot else {}), scales)

    def snapshot(self, model: Model) -> Snapshot:
        """All that acting needs."""
        params = {group: model.params[group] for group in ("encoder", self.acting_head)}
        return Snapshot(params, model.statistics)

    def init_carry(self, num_envs: int) -> Carry:
        """Empty memory."""
        return self.encoder.init_carry(num_envs)

    def observe(self, model: Model, rollout: Rollout, hyperparameters: Hyperparameters) -> Model:
        """Add a rollout to the statistics, and move the exploration clock."""
        if isinstance(known := rollout.extras, Known) and any(x is not None for x in known[1:]):
            raise UpslopeError(
                f"{type(self._settings).__name__} makes its own targets, so it takes no advantage "
                "or value_target. Leave them out."
            )
        scales: Scales = model.statistics
        inputs = self.encoder.observe(scales.inputs, rollout)
        shrinkage = inputs.reward_range.shrinkage(scales.inputs.reward_range)
        rewards = self._settings.clipped(
            inputs.reward_range.clipped(rollout.reward), hyperparameters
        )
        moments = scales.rewards.times(jnp.stack([shrinkage, jnp.ones_like(shrinkage)]))
        scales = scales._replace(
            inputs=inputs,
            rewards=moments.including(jnp.stack([rewards, rewards != 0], axis=-1)),
            exploration=self._exploration(hyperparameters),
        )
        return model._replace(statistics=scales)

    def rewards(self, scales: Scales, raw: Array, hyperparameters: Hyperparameters) -> Array:
        """Raw rewards in the units in which values are learned."""
        if not self._settings.scale_rewards:
            return self._settings.clipped(raw, hyperparameters)
        rewards = self._settings.clipped(scales.inputs.reward_range.clipped(raw), hyperparameters)
        return rewards / scales.reward_size

    def huber_delta(self, scales: Scales, hyperparameters: Hyperparameters) -> Array | None:
        """It grows with the largest reward that recurs, which would otherwise count for less."""
        if "huber_delta" not in hyperparameters or not self._settings.scale_rewards:
            return hyperparameters.get("huber_delta")
        largest = self.rewards(scales, scales.inputs.reward_range.recurring, hyperparameters)
        return hyperparameters["huber_delta"] * jnp.maximum(largest, 1)

    def features(self, scales: Scales, params: Params, batch: Batch) -> Array:
        """The encoder's output at each row of a batch."""
        senses = batch.rows.senses
        return self.encoder.unroll(params["encoder"], scales.inputs, senses, batch.memory)[0]

    def expose(
        self, statistics: Scales, hyperparameters: Hyperparameters, params: Params, batch: Batch
    ) -> tuple[Net, Minibatch]:
        """The networks and the minibatch, as a user's own loss sees them."""

        def outputs(changed: Batch) -> Exposed:
            features = self.features(statistics, params, changed)
            return self.exposed(params, features, changed.rows, hyperparameters)

        return expose(
            self.encoder.inputs.space, params, batch, outputs, value_target=batch.rows.target
        )

    def _exploration(self, hyperparameters: Hyperparameters) -> Array:
        return jnp.array(
            hyperparameters[self.exploration_dial] if self.exploration_dial else 0, jnp.float32
        )


@dataclass(frozen=True, kw_only=True)
class StepwiseSettings(OffPolicySettings, HoldSettings):
    """Settings common to DQN, PQN, DDPG, TD3 and SAC."""


class Stepwise(OffPolicy):
    """One that chooses each action afresh from its features."""

    def __init__(self, settings: StepwiseSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self._hold = Hold(settings.noise_hold_steps)

    def init_carry(self, num_envs: int) -> Carry:
        """Empty memory."""
        return self._hold.init(super().init_carry(num_envs))

    @abstractmethod
    def choose(
        self, snapshot: Snapshot, features: Array, timestep: TimeStep, noise: Any, key: Array | None
    ) -> tuple[Tree, Any]:
        """An exploring action, or with no key the best, and the next state of its `noise`."""

    def act(
        self, snapshot: Snapshot, carry: Carry, timestep: TimeStep, key: Array, *, explore: bool
    ) -> tuple[Tree, Carry, None]:
        """An exploring action or the best one, and the next carry."""
        senses = self.encoder.sense(timestep, carry)
        features, memory = self.encoder.step(
            snapshot.params["encoder"], snapshot.scales.inputs, senses, carry.memory
        )

        def choose(inputs: tuple[Array, TimeStep, Any], key: Array | None) -> tuple[Tree, Any]:
            return self.choose(snapshot, *inputs, key)

        inputs, held = (features, timestep, carry.noise), carry.held
        if explore:
            (action, noise), held = self._hold.draw(choose, inputs, held, timestep.first, key)
        else:
            (action, noise), held = choose(inputs, None), self._hold.idle(held, timestep.first)
        carry = self.encoder.carry_on(senses, memory, action)._replace(noise=noise, held=held)
        return action, carry, None
