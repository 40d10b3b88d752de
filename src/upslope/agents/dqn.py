"""Deep Q-learning (Mnih et al. 2015), with parts of Rainbow (Hessel et al. 2018) as settings."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from upslope.agents.exposed import Exposed
from upslope.agents.off_policy import Rows, Scales, Snapshot
from upslope.agents.replayed import Replayed, ReplaySettings, adam
from upslope.agents.storage import Sample
from upslope.config.fields import Requires, setting, with_default
from upslope.config.schedules import Linear
from upslope.core.interfaces import BuiltAgent, Hyperparameters, Metrics, Params
from upslope.core.spaces import Spaces, Tree
from upslope.core.transitions import TimeStep
from upslope.learning.algorithm import Model
from upslope.learning.phases import Batch, Phase
from upslope.maths.td import greedy, project, select, td_loss
from upslope.nets.action_spaces import DiscreteActions
from upslope.nets.critics import QHead
from upslope.rules.rule import Losses

_APE_X_EPSILON, _APE_X_POWER = 0.4, 7


@dataclass(frozen=True, kw_only=True)
class DQN(ReplaySettings):
    """Deep Q-learning from replay, for discrete actions."""

    name: ClassVar[str] = "dqn"
    usual_rollout: ClassVar[int] = 64
    usual_capacity: ClassVar[int] = 100_000

    hidden: tuple[int, ...] = with_default(ReplaySettings, "hidden", (128, 128))
    learning_rate: float | Linear = with_default(
        ReplaySettings, "learning_rate", Linear(1e-3, 1e-4)
    )
    max_grad_norm: float | Linear | None = with_default(ReplaySettings, "max_grad_norm", 10.0)
    huber_delta: float | None = with_default(ReplaySettings, "huber_delta", 1.0)
    batch_size: int = with_default(ReplaySettings, "batch_size", 64)
    updates_per_step: float = with_default(ReplaySettings, "updates_per_step", 0.25)
    return_steps: int = with_default(ReplaySettings, "return_steps", 3)
    prioritized: bool | None = setting(
        None, "Draw transitions by the size of their errors; none is only with lagging actors."
    )
    epsilon: float | Linear = setting(
        Linear(1, 0.05, 0.2), "The chance of a random action.", least=0, most=1
    )
    target_period_updates: int = setting(
        100, "Updates between copies to the target network.", least=1, most=2_000_000_000
    )
    double: bool = setting(True, "Let the online network choose the target's action.")
    dueling: bool = setting(True, "Learn a state's value and the advantages apart.", network=True)
    atoms: int = setting(
        1, "Above 1, learn a distribution on so many values.", least=1, most=1_000, network=True
    )
    max_value: float | None = setting(
        None,
        "Atoms span this either side of 0; none is 1 / (1 - gamma).",
        above=0,
        needs=Requires("atoms above 1", lambda values: values["atoms"] > 1),
    )

    def for_lagging_workers(self) -> Self:
        """Ape-X (Horgan et al. 2018), as far as the settings have been left alone."""
        return self.changed(
            prioritized=self.prioritized is not False,
            epsilon=_APE_X_EPSILON if self.epsilon == DQN.epsilon else self.epsilon,
        )

    def build(self, spaces: Spaces) -> BuiltAgent:
        """DQN for these spaces."""
        return self.with_replay(QLearning(self, spaces), spaces)


class QLearning(Replayed):
    """One phase, which moves Q towards the target network's n-step return."""

    exploration_dial = "epsilon"

    def __init__(self, settings: DQN, spaces: Spaces) -> None:
        self.actions = DiscreteActions(spaces.action, "DQN")
        super().__init__(settings, spaces, followed=["q"])
        self._dqn = settings
        self.head = QHead(self.layers, self.actions.size, settings.atoms, settings.dueling)

    def init_heads(self, key: Array, hyperparameters: Hyperparameters) -> Params:
        """The group "q"."""
        del hyperparameters
        return {"q": self.head.init(key)}

    def choose(
        self, snapshot: Snapshot, features: Array, timestep: TimeStep, noise: Any, key: Array | None
    ) -> tuple[Tree, Any]:
        """An epsilon-greedy legal action. The atoms' range does not change which is best."""
        values = self._means(self.head(snapshot.params["q"], features), {"max_value": jnp.ones(())})
        epsilon = jnp.where(snapshot.scales.at_random, 1, snapshot.scales.exploration)
        return self.actions.choose(values, timestep.mask, key, epsilon), noise

    def varied(self, snapshot: Snapshot, rank: Array) -> Snapshot:
        """Ape-X's ladder, from epsilon for the first actor to its eighth power for the last."""
        epsilon = snapshot.scales.exploration ** (1 + _APE_X_POWER * rank)
        return snapshot._replace(scales=snapshot.scales._replace(exploration=epsilon))

    def aimed(
        self,
        model: Model,
        sample: Sample,
        batch: Batch,
        hyperparameters: Hyperparameters,
        key: Array,
    ) -> Rows:
        """Targets: values, or with atoms their probabilities."""
        del batch, key
        online, target = (
            self.head(params["q"], self.later_features(model.statistics, params, sample))
            for params in (model.params, model.params["target"])
        )
        values = self._means(online if self._dqn.double else target, hyperparameters)
        best = select(target, greedy(values, self.actions.legal(sample.later_mask)))
        if self._dqn.atoms == 1:
            return sample.rows._replace(target=sample.returns + sample.discounts * best[..., 0])
        support = self._support(hyperparameters)
        moved = sample.returns[..., None] + sample.discounts[..., None] * support[None, None]
        return sample.rows._replace(target=project(jax.nn.softmax(best), moved, support))

    def errors(self, model: Model, batch: Batch, hyperparameters: Hyperparameters) -> Array:
        """Q minus its target, or with atoms the cross-entropy."""
        del hyperparameters
        return self._errors(self._taken(model.statistics, model.params, batch), batch.rows.target)

    def phases(self, statistics: Scales, hyperparameters: Hyperparameters) -> list[Phase]:
        """The phase "main"."""

        def losses(params: Params, batch: Batch) -> tuple[Losses, Metrics]:
            taken = self._taken(statistics, params, batch)
            loss = self._errors(taken, batch.rows.target)
            if self._dqn.atoms == 1:
                loss = td_loss(loss, self.huber_delta(statistics, hyperparameters))
            return {"q": batch.rows.importance * loss}, {
                "q/mean": self._means(taken, hyperparameters)
            }

        def copy_when_due(params: Params, updates: Array) -> Params:
            return self.follow(params, jnp.float32(updates % self._dqn.target_period_updates == 0))

        groups = "encoder", "q"
        return [
            Phase(
                name="main",
                groups=groups,
                losses=losses,
                rule=adam(hyperparameters),
                after=copy_when_due,
            )
        ]

    def exposed(
        self, params: Params, features: Array, rows: Rows, hyperparameters: Hyperparameters
    ) -> Exposed:
        """Every action's value, and the taken one's."""
        values = self._means(self.head(params["q"], features), hyperparameters)
        return Exposed(None, select(values, self.actions.flat(rows.action)), features, values)

    def _taken(self, scales: Scales, params: Params, batch: Batch) -> Array:
        table = self.head(params["q"], self.features(scales, params, batch))
        return select(table, self.actions.flat(batch.rows.action))

    def _errors(self, taken: Array, target: Array) -> Array:
        if self._dqn.atoms == 1:
            return taken[..., 0] - target
        return -(target * jax.nn.log_softmax(taken)).sum(axis=-1)

    def _means(self, outputs: Array, hyperparameters: Hyperparameters) -> Array:
        if self._dqn.atoms == 1:
            return outputs[..., 0]
        return jax.nn.softmax(outputs) @ self._support(hyperparameters)

    def _support(self, hyperparameters: Hyperparameters) -> Array:
        reach = (
            hyperparameters["max_value"]
            if "max_value" in hyperparameters
            else 1 / (1 - hyperparameters["gamma"]).clip(1e-3)
        )
        return reach * jnp.linspace(-1, 1, self._dqn.atoms, dtype=jnp.float32)
