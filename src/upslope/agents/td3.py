"""TD3 (Fujimoto et al. 2018), and DDPG (Lillicrap et al. 2016) as its other defaults."""

import functools
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.agents.exposed import Acts, Exposed
from upslope.agents.off_policy import Rows, Scales, Snapshot
from upslope.agents.replayed import adam
from upslope.agents.storage import Sample
from upslope.agents.twins import Twins, TwinSettings
from upslope.config.fields import Requires, setting, with_default
from upslope.config.schedules import Linear
from upslope.core.interfaces import BuiltAgent, Hyperparameters, Metrics, Params
from upslope.core.spaces import Spaces, Tree
from upslope.core.transitions import TimeStep
from upslope.learning.algorithm import Model
from upslope.learning.phases import Batch, Phase
from upslope.nets.action_spaces import BoxActions
from upslope.nets.critics import Critic
from upslope.nets.encoder import Carry
from upslope.nets.layers import MLP
from upslope.rules.rule import Losses

_OU_PULL, _OU_KICK = 0.15, 0.2


@dataclass(frozen=True, kw_only=True)
class TD3(TwinSettings):
    """Twin delayed deterministic policy gradients, for bounded continuous actions."""

    name: ClassVar[str] = "td3"

    actor_period_updates: int = setting(
        2, "Updates per step of the actor and the targets.", least=1, most=1_000_000
    )
    noise: Literal["gaussian", "ou"] = setting(
        "gaussian", "Exploration noise: gaussian, or ou for Ornstein-Uhlenbeck."
    )
    noise_scale: float | Linear = setting(0.1, "Its size; actions span -1 to 1.", least=0)
    target_noise: float | Linear = setting(0.2, "Spread of the target action's noise.", least=0)
    target_noise_clip: float = setting(
        0.5,
        "The most that this noise may be.",
        least=0,
        needs=Requires("target_noise", lambda values: values["target_noise"]),
    )
    l2_weight: float | None = setting(None, "Weight of half the squared weights.", least=0)

    def build(self, spaces: Spaces) -> BuiltAgent:
        """The agent for these spaces."""
        return self.with_replay(DeterministicPolicyGradient(self, spaces), spaces)


@dataclass(frozen=True, kw_only=True)
class DDPG(TD3):
    """Deep deterministic policy gradients: TD3 with one critic, no delay and no smoothing."""

    name: ClassVar[str] = "ddpg"

    twin_critics: bool = with_default(TD3, "twin_critics", False)
    actor_period_updates: int = with_default(TD3, "actor_period_updates", 1)
    noise: Literal["gaussian", "ou"] = with_default(TD3, "noise", "ou")
    target_noise: float | Linear = with_default(TD3, "target_noise", 0.0)


class DeterministicPolicyGradient(Twins):
    """The critics regress on a smoothed target; then, now and again, the actor climbs the first."""

    exploration_dial = "noise_scale"

    def __init__(self, settings: TD3, spaces: Spaces) -> None:
        self.actions = BoxActions(spaces.action, type(settings).__name__)
        super().__init__(settings, spaces, follow_actor=True)
        self._td3 = settings
        self.actor = MLP(self.layers, self.actions.size)
        self.critic = Critic(self.layers, self.actions.size)

    def init_heads(self, key: Array, hyperparameters: Hyperparameters) -> Params:
        """The actor and the critics."""
        del hyperparameters
        keys = jax.random.split(key, 3)
        critics = {name: self.critic.init(keys[i]) for i, name in enumerate(self.critics)}
        return {"actor": self.actor.init(keys[2]), **critics}

    def init_carry(self, num_envs: int) -> Carry:
        """Empty memory, and the state of Ornstein-Uhlenbeck noise."""
        noise = np.zeros((num_envs, self.actions.size), np.float32)
        carry = super().init_carry(num_envs)
        return carry._replace(noise=noise) if self._td3.noise == "ou" else carry

    def choose(
        self, snapshot: Snapshot, features: Array, timestep: TimeStep, noise: Any, key: Array | None
    ) -> tuple[Tree, Any]:
        """The actor's action, with noise if exploring."""
        action = self._action(snapshot.params, features)
        noise = None if noise is None else jnp.where(timestep.first[..., None], 0, noise)
        if key is not None:
            offset = jax.random.normal(key, action.shape, jnp.float32)
            if noise is not None:
                noise = (1 - _OU_PULL) * noise + _kick(self._td3.noise_hold_steps) * offset
                offset = 2 * noise  # Its scale is a share of the whole range.
            uniform = jax.random.uniform(key, action.shape, jnp.float32, -1)
            noisy = action + snapshot.scales.exploration * offset
            action = self.actions.inside(jnp.where(snapshot.scales.at_random, uniform, noisy))
        return self.actions.nest(action), noise

    def value(self, critic: Params, features: Array, action: Tree) -> Array:
        """One critic's value of a stored action."""
        return self.critic(critic, features, self.actions.flat(action))

    def aimed(
        self,
        model: Model,
        sample: Sample,
        batch: Batch,
        hyperparameters: Hyperparameters,
        key: Array,
    ) -> Rows:
        """The lesser target critic's value of the target actor's noisy action."""
        del batch
        target, limit = model.params["target"], hyperparameters["target_noise_clip"]
        features = self.later_features(model.statistics, target, sample)
        action = self._action(target, features)
        noise = hyperparameters["target_noise"] * jax.random.normal(key, action.shape, jnp.float32)
        action = self.actions.inside(action + noise.clip(-limit, limit))
        later = jnp.stack([self.critic(target[x], features, action) for x in self.critics]).min(0)
        return sample.rows._replace(target=sample.returns + sample.discounts * later)

    def phases(self, statistics: Scales, hyperparameters: Hyperparameters) -> list[Phase]:
        """The phases "critic" and "actor"."""

        def regression(params: Params, batch: Batch) -> tuple[Losses, Metrics]:
            losses, diagnostics = self.critic_losses(statistics, hyperparameters, params, batch)
            return losses | _l2(
                "critic_l2", [params[x] for x in self.critics], hyperparameters
            ), diagnostics

        def ascent(params: Params, batch: Batch) -> tuple[Losses, Metrics]:
            features = self.features(statistics, params, batch)
            value = self.critic(params["critic_1"], features, self._action(params, features))
            return {"policy": -value} | _l2("actor_l2", params["actor"], hyperparameters), {}

        critic = Phase(
            name="critic",
            groups=("encoder", *self.critics),
            losses=regression,
            rule=adam(hyperparameters),
        )
        actor = Phase(
            name="actor",
            groups=("actor",),
            losses=ascent,
            rule=adam(hyperparameters, "actor_learning_rate"),
            period=self._td3.actor_period_updates,
            after=lambda params, _: self.follow(params, hyperparameters["tau"]),
        )
        return [critic, actor]

    def exposed(
        self, params: Params, features: Array, rows: Rows, hyperparameters: Hyperparameters
    ) -> Exposed:
        """The actor's action, and the first critic's value of the stored one."""
        del hyperparameters
        policy = Acts(lambda _: self.actions.nest(self._action(params, features)))
        return Exposed(policy, self.value(params["critic_1"], features, rows.action), features)

    def _action(self, params: Params, features: Array) -> Array:
        action = jnp.tanh(self.actor(params["actor"], features))
        return jnp.where(self.actions.free(action), action, 0)


def _kick(hold_steps: int) -> float:
    """Held kicks add up, so they are made smaller, to leave the noise's spread as it was."""
    overlap = (1 - _OU_PULL) * (1 - 1 / hold_steps)
    return _OU_KICK * math.sqrt((1 - overlap) / (1 + overlap))


def _l2(name: str, params: Any, hyperparameters: Hyperparameters) -> Losses:
    """The penalty on weight matrices, if there is one. Biases go free."""
    if "l2_weight" not in hyperparameters:
        return {}
    squares = [jnp.square(x).sum() for x in jax.tree.leaves(params) if x.ndim > 1]
    return {name: 0.5 * hyperparameters["l2_weight"] * functools.reduce(jnp.add, squares)}
