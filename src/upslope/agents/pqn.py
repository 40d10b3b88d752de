"""The parallelised Q-network (Gallici et al. 2024): no replay, and no target network."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import optax
from jax import Array

from upslope.agents.exposed import Exposed
from upslope.agents.off_policy import Rows, Scales, Snapshot, Stepwise, StepwiseSettings
from upslope.config.fields import setting, with_default
from upslope.config.schedules import Linear
from upslope.core.interfaces import BuiltAgent, Hyperparameters, Metrics, Params
from upslope.core.spaces import Spaces, Tree
from upslope.core.transitions import Rollout, TimeStep
from upslope.learning.algorithm import Model, Prepared
from upslope.learning.batching import Split
from upslope.learning.epochs import EpochAgent
from upslope.learning.phases import Batch, Phase
from upslope.maths.td import greedy, q_lambda, select, td_loss
from upslope.nets.action_spaces import DiscreteActions
from upslope.nets.critics import QHead
from upslope.nets.reading import Span, read_rollout
from upslope.rules import descend
from upslope.rules.descent import flat_if_small
from upslope.rules.rule import Losses


@dataclass(frozen=True, kw_only=True)
class PQN(StepwiseSettings):
    """Q(λ) on many environments with no replay, for discrete actions."""

    name: ClassVar[str] = "pqn"
    usual_envs: ClassVar[int] = 16
    usual_rollout: ClassVar[int] = 512

    hidden: tuple[int, ...] = with_default(StepwiseSettings, "hidden", (128, 128))
    layer_norm: bool = with_default(StepwiseSettings, "layer_norm", True)
    epochs: int = setting(4, "Passes over each rollout.", least=1, most=100_000)
    minibatch_size: int = setting(128, "Most transitions in one gradient step.", least=1)
    learning_rate: float | Linear = setting(Linear(1e-3, 1e-5), "Adam's step size.", least=0)
    max_grad_norm: float | Linear | None = setting(
        10.0, "Clip on the gradient's global norm; none turns it off.", above=0
    )
    q_lambda: float | Linear = setting(0.65, "The λ of Q(λ).", least=0, most=1)
    epsilon: float | Linear = setting(
        Linear(1, 0.05, 0.2), "The chance of a random action.", least=0, most=1
    )

    def build(self, spaces: Spaces) -> BuiltAgent:
        """PQN for these spaces."""
        return EpochAgent(QLambda(self, spaces), spaces, self.rollout_shape, self.window_steps)


class QLambda(Stepwise):
    """One phase, which regresses Q on returns that are fixed once per rollout."""

    exploration_dial = "epsilon"

    def __init__(self, settings: PQN, spaces: Spaces) -> None:
        self.actions = DiscreteActions(spaces.action, "PQN")
        super().__init__(settings, spaces)
        self._pqn = settings
        self.head = QHead(self.layers, self.actions.size)

    def init_heads(self, key: Array, hyperparameters: Hyperparameters) -> Params:
        """The group "q"."""
        del hyperparameters
        return {"q": self.head.init(key)}

    def choose(
        self, snapshot: Snapshot, features: Array, timestep: TimeStep, noise: Any, key: Array | None
    ) -> tuple[Tree, Any]:
        """An epsilon-greedy legal action."""
        values, epsilon = self._values(snapshot.params, features), snapshot.scales.exploration
        return self.actions.choose(values, timestep.mask, key, epsilon), noise

    def prepare(
        self, model: Model, rollout: Rollout, hyperparameters: Hyperparameters, windows: Split
    ) -> tuple[Model, Prepared]:
        """The Q(λ) returns."""
        params, scales = model
        encoder = params["encoder"], scales.inputs

        def best_later(span: Span, memory: Array) -> tuple[Array, Array]:
            after = self.encoder.unroll(*encoder, span.now, memory)[1]
            values = self._values(params, self.encoder.step(*encoder, span.following, after)[0])
            return select(values, greedy(values, self.actions.legal(span.next_mask))), after

        senses, later, memory = read_rollout(self.encoder, best_later, rollout, *windows)
        targets = q_lambda(
            self.rewards(scales, rollout.reward, hyperparameters),
            jnp.where(rollout.terminated, 0, hyperparameters["gamma"]),
            later,
            rollout.terminated | rollout.truncated,
            hyperparameters["q_lambda"],
        )
        ones = jnp.ones_like(targets)
        rows = Rows(senses, rollout.mask, rollout.action, rollout.step_result, ones, targets)
        return model, Prepared(rows, memory, {})

    def phases(self, statistics: Scales, hyperparameters: Hyperparameters) -> list[Phase]:
        """The phase "main"."""

        def losses(params: Params, batch: Batch) -> tuple[Losses, Metrics]:
            features = self.features(statistics, params, batch)
            value = self.exposed(params, features, batch.rows, hyperparameters).value
            return {"q": td_loss(value - batch.rows.target, None)}, {"q/mean": value}

        adam = flat_if_small(optax.adam(hyperparameters["learning_rate"]))
        main = Phase(
            name="main",
            groups=("encoder", "q"),
            losses=losses,
            rule=descend(adam, max_norm=hyperparameters.get("max_grad_norm")),
            epochs=self._pqn.epochs,
            minibatch_size=self._pqn.minibatch_size,
        )
        return [main]

    def exposed(
        self, params: Params, features: Array, rows: Rows, hyperparameters: Hyperparameters
    ) -> Exposed:
        """Every action's value, and the taken one's."""
        del hyperparameters
        values = self._values(params, features)
        return Exposed(None, select(values, self.actions.flat(rows.action)), features, values)

    def _values(self, params: Params, features: Array) -> Array:
        return self.head(params["q"], features)[..., 0]
