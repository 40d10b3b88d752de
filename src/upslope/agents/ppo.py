"""Proximal policy optimisation (Schulman et al. 2017)."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import optax

from upslope.agents.actor_critic import ActorCritic, ActorCriticSettings, Rows, Scales
from upslope.config.fields import setting
from upslope.config.schedules import Linear
from upslope.core.interfaces import BuiltAgent, Hyperparameters, Metrics, Params
from upslope.core.spaces import Spaces
from upslope.learning.phases import Batch, Phase
from upslope.maths.surrogates import clipped_surrogate, value_error
from upslope.nets.actor_critic import Outputs
from upslope.rules import descend
from upslope.rules.descent import flat_if_small
from upslope.rules.rule import Losses


@dataclass(frozen=True, kw_only=True)
class PPO(ActorCriticSettings):
    """Proximal policy optimisation, for any observation and action space."""

    name: ClassVar[str] = "ppo"
    usual_rollout: ClassVar[int] = 1024

    epochs: int = setting(8, "Passes over each rollout.", least=1, most=100_000)
    minibatch_size: int = setting(128, "Most transitions in one gradient step.", least=1)
    learning_rate: float | Linear = setting(Linear(1e-3, 1e-4), "Adam's step size.", least=0)
    clip_range: float | Linear = setting(0.2, "How far a ratio may leave 1.", least=0)
    value_clip_range: float | Linear | None = setting(
        None, "How far a value may leave the old one, in the critic's units.", least=0
    )
    entropy_weight: float | Linear = setting(0.0, "Weight of the entropy bonus.", least=0)
    value_weight: float | Linear = setting(0.5, "Weight of the squared value error.", least=0)
    max_grad_norm: float | Linear | None = setting(
        0.5, "Clip on the gradient's global norm; none turns it off.", above=0
    )

    def build(self, spaces: Spaces) -> BuiltAgent:
        """PPO for these spaces."""
        return self.in_epochs(ClippedPolicyGradient(self, spaces), spaces)


class ClippedPolicyGradient(ActorCritic):
    """One phase, which trains every group on three losses."""

    def __init__(self, settings: PPO, spaces: Spaces) -> None:
        super().__init__(settings, spaces, sharing="encoder")
        self._epochs, self._minibatch_size = settings.epochs, settings.minibatch_size
        self.surrogate = clipped_surrogate

    def terms(
        self, params: Params, outputs: Outputs, rows: Rows, hyperparameters: Hyperparameters
    ) -> tuple[Losses, Metrics]:
        """The losses and diagnostics of each row."""
        del params
        policy, value, _ = outputs
        log_ratio = policy.log_prob(rows.action) - rows.log_prob
        ratio = jnp.exp(log_ratio)
        entropy = policy.entropy()
        error = value_error(
            value, rows.value_target, rows.value, hyperparameters.get("value_clip_range")
        )
        losses = {
            "policy": -self.surrogate(ratio, rows.advantage, hyperparameters["clip_range"]),
            "value": hyperparameters["value_weight"] * error,
            "entropy": -hyperparameters["entropy_weight"] * entropy,
        }
        diagnostics = {
            "policy/entropy": entropy,
            "policy/kl": ratio - 1 - log_ratio,
            "policy/clipped_share": (abs(ratio - 1) > hyperparameters["clip_range"]).astype(
                jnp.float32
            ),
        }
        return losses, diagnostics

    def phases(self, statistics: Scales, hyperparameters: Hyperparameters) -> list[Phase]:
        """The phase "main"."""

        def losses(params: Params, batch: Batch) -> tuple[Losses, Metrics]:
            return self.terms(
                params, self.replay(statistics, params, batch), batch.rows, hyperparameters
            )

        adam = _slower_spread(flat_if_small(optax.adam(hyperparameters["learning_rate"], eps=1e-5)))
        main = Phase(
            name="main",
            groups=("encoder", "actor", "critic"),
            losses=losses,
            policy=lambda params, batch: self.replay(statistics, params, batch).policy,
            rule=descend(adam, max_norm=hyperparameters.get("max_grad_norm")),
            epochs=self._epochs,
            minibatch_size=self._minibatch_size,
        )
        return [main]


def _slower_spread(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Smaller steps for the log spread, so that exploration outlasts the first good policy."""

    def update(gradient: Params, state: Any, params: Params | None = None) -> tuple[Params, Any]:
        steps, state = optimizer.update(gradient, state, params)
        actor = {**steps["actor"], "log_std": 0.4 * steps["actor"]["log_std"]}
        return {**steps, "actor": actor}, state

    return optax.GradientTransformation(optimizer.init, update)
