"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018)."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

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
from upslope.core.errors import UpslopeError
from upslope.core.interfaces import BuiltAgent, Hyperparameters, Metrics, Params
from upslope.core.spaces import Spaces, Tree
from upslope.core.transitions import TimeStep
from upslope.learning.algorithm import Model
from upslope.learning.phases import Batch, Phase
from upslope.nets.action_spaces import BoxActions
from upslope.nets.soft import Candidates, Continuous, Discrete
from upslope.rules.rule import Losses


@dataclass(frozen=True, kw_only=True)
class SAC(TwinSettings):
    """Soft actor-critic, for bounded continuous actions or for discrete ones."""

    name: ClassVar[str] = "sac"

    learning_rate: float | Linear = with_default(TwinSettings, "learning_rate", 5e-4)
    initial_temperature: float = setting(0.1, "The first weight of the entropy.", above=0)
    temperature_learning_rate: float | Linear | None = setting(
        None, "Its logarithm's step size; none is learning_rate, and 0 holds it.", least=0
    )
    target_entropy: float | Linear | None = setting(
        None, "The entropy to steer for, in nats; none is automatic."
    )
    entropy_share: float | Linear = setting(
        0.5,
        "For discrete actions, the automatic target's share of the most.",
        least=0,
        most=1,
        needs=Requires("target_entropy=None", lambda values: values["target_entropy"] is None),
    )

    def build(self, spaces: Spaces) -> BuiltAgent:
        """SAC for these spaces."""
        return self.with_replay(SoftActorCritic(self, spaces), spaces)

    def require_fit(self, spaces: Spaces) -> None:
        """An entropy that no policy has would drive the temperature to 0 or to infinity."""
        goal, leaves = self.schedules().get("target_entropy"), spaces.action.leaves
        least, most = 0.0, sum(np.log(x.counts).sum() for x in leaves if x.kind != "box")
        if any(leaf.kind == "box" for leaf in leaves):
            least, most = -np.inf, np.log(2) * BoxActions(spaces.action, "SAC").free_size
        if goal and not all(least <= x <= most for x in (goal.start, goal.end)):
            raise UpslopeError(
                f"target_entropy={self.target_entropy} is out of reach: in this action space a "
                f"policy has from {least:g} to {most:.3g} nats. Choose a value in between."
            )


class Drawn(NamedTuple):
    """The actor's draw for a batch. Its loss repeats the draw, and the temperature's reads it."""

    entropy: Array
    key: Array


class SoftActorCritic(Twins):
    """The critics, then the actor, then the temperature."""

    def __init__(self, settings: SAC, spaces: Spaces) -> None:
        super().__init__(settings, spaces, follow_actor=False)
        is_continuous = any(leaf.kind == "box" for leaf in spaces.action.leaves)
        self.form: Any = (Continuous if is_continuous else Discrete)(spaces.action, self.layers)

    def init_heads(self, key: Array, hyperparameters: Hyperparameters) -> Params:
        """The actor, the critics, and the temperature's logarithm."""
        keys = jax.random.split(key, 3)
        return {
            "actor": self.form.actor.init(keys[2]),
            **{name: self.form.critic.init(keys[i]) for i, name in enumerate(self.critics)},
            "temperature": jnp.log(hyperparameters["initial_temperature"]),
        }

    def choose(
        self, snapshot: Snapshot, features: Array, timestep: TimeStep, noise: Any, key: Array | None
    ) -> tuple[Tree, Any]:
        """A drawn action, or the central one."""
        policy = self.form.policy(snapshot.params["actor"], features, timestep.mask)
        action = self.form.choose(policy, key, snapshot.scales.at_random)
        return self.form.actions.nest(action), noise

    def value(self, critic: Params, features: Array, action: Tree) -> Array:
        """One critic's value of a stored action."""
        value: Array = self.form.value(critic, features, self.form.actions.flat(action))
        return value

    def aimed(
        self,
        model: Model,
        sample: Sample,
        batch: Batch,
        hyperparameters: Hyperparameters,
        key: Array,
    ) -> Rows:
        """The target critics' soft value under the present actor."""
        del hyperparameters
        (params, scales), now_key = model, jax.random.split(key)[1]
        soft = self._task_value(params, params["target"], *self.later(model, sample, key))
        now = self._candidates(
            params, self.features(scales, params, batch), batch.rows.mask, now_key
        )
        return sample.rows._replace(
            target=sample.returns + sample.discounts * soft,
            drawn=Drawn(-now.mean(now.log_probs), now_key),
        )

    def later(self, model: Model, sample: Sample, key: Array) -> tuple[Array, Candidates]:
        """Where targets bootstrap: the target encoder's features, and the present actor's draw."""
        params, scales = model
        online, target = (
            self.later_features(scales, x, sample) for x in (params, params["target"])
        )
        return target, self._candidates(params, online, sample.later_mask, jax.random.split(key)[0])

    def actor_losses(self, params: Params, features: Array, candidates: Candidates) -> Losses:
        """The loss "policy"."""
        return {"policy": -self._task_value(params, params, features, candidates)}

    def phases(self, statistics: Scales, hyperparameters: Hyperparameters) -> list[Phase]:
        """The phases "critic", "actor" and "temperature"."""

        def ascent(params: Params, batch: Batch) -> tuple[Losses, Metrics]:
            features, rows = self.features(statistics, params, batch), batch.rows
            candidates = self._candidates(params, features, rows.mask, rows.drawn.key)
            return self.actor_losses(params, features, candidates), {}

        def steering(params: Params, batch: Batch) -> tuple[Losses, Metrics]:
            entropy, log_temperature = batch.rows.drawn.entropy, params["temperature"]
            goal = hyperparameters.get(
                "target_entropy", self.form.usual_entropy(batch.rows.mask, hyperparameters)
            )
            diagnostics = {
                "policy/entropy": entropy,
                "policy/temperature": jnp.exp(log_temperature),
            }
            return {"temperature": log_temperature * (entropy - goal)}, diagnostics

        critic = Phase(
            name="critic",
            groups=("encoder", *self.critics),
            losses=functools.partial(self.critic_losses, statistics, hyperparameters),
            rule=adam(hyperparameters, per_group=True),
            after=lambda params, _: self.follow(params, hyperparameters["tau"]),
        )
        actor = Phase(
            name="actor",
            groups=("actor",),
            losses=ascent,
            policy=lambda params, batch: self.form.policy(
                params["actor"], self.features(statistics, params, batch), batch.rows.mask
            ),
            rule=adam(hyperparameters, "actor_learning_rate"),
        )
        rule = adam(hyperparameters, "temperature_learning_rate")
        return [
            critic,
            actor,
            Phase(name="temperature", groups=("temperature",), losses=steering, rule=rule),
        ]

    def exposed(
        self, params: Params, features: Array, rows: Rows, hyperparameters: Hyperparameters
    ) -> Exposed:
        """The actor's actions, and the first critic's value of the stored one."""
        del hyperparameters
        policy = self.form.policy(params["actor"], features, rows.mask)
        acts = Acts(lambda key: self.form.actions.nest(self.form.choose(policy, key, False)))
        return Exposed(acts, self.value(params["critic_1"], features, rows.action), features)

    def soft_value(
        self, critics: list[Params], temperature: Any, features: Array, candidates: Candidates
    ) -> Array:
        """The expectation of the least critic, plus the temperature times the entropy."""
        values = [self.form.values(critic, features, candidates) for critic in critics]
        least = functools.reduce(jnp.minimum, values)
        return candidates.mean(least - temperature * candidates.log_probs)

    def _candidates(self, params: Params, features: Array, mask: Array, key: Array) -> Candidates:
        policy = self.form.policy(params["actor"], features, mask)
        candidates: Candidates = self.form.candidates(policy, key)
        return candidates

    def _task_value(
        self, params: Params, critics: Params, features: Array, candidates: Candidates
    ) -> Array:
        twins = [critics[name] for name in self.critics]
        return self.soft_value(twins, jnp.exp(params["temperature"]), features, candidates)
