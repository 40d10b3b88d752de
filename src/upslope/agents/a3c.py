"""The asynchronous advantage actor-critic (Mnih et al. 2016)."""

from dataclasses import dataclass
from typing import ClassVar

from upslope.agents.a2c import A2C, PolicyGradient
from upslope.agents.settings import WorkerSettings
from upslope.config.fields import with_default
from upslope.config.schedules import Linear
from upslope.core.interfaces import BuiltAgent
from upslope.core.spaces import Spaces
from upslope.learning.workers import WorkerAgent


@dataclass(frozen=True, kw_only=True)
class A3C(WorkerSettings, A2C):
    """Workers send gradients from stale copies to one optimizer, for any space."""

    name: ClassVar[str] = "a3c"

    gradient_workers: int = with_default(WorkerSettings, "gradient_workers", 4)
    gae_lambda: float | Linear = with_default(A2C, "gae_lambda", 0.95)
    learning_rate: float | Linear = with_default(A2C, "learning_rate", Linear(1e-3, 1e-4))
    max_grad_norm: float | Linear | None = with_default(A2C, "max_grad_norm", 40.0)

    def build(self, spaces: Spaces) -> BuiltAgent:
        """A2C's algorithm in the workers' feed."""
        algorithm, shape = PolicyGradient(self, spaces), self.rollout_shape
        return WorkerAgent(
            algorithm, spaces, shape, self.window_steps, workers=self.gradient_workers
        )
