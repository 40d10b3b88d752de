"""What off-policy and offline agents share: their networks, their optimizer and their batches."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from upslope.config.fields import Requires, setting, with_default
from upslope.config.schedules import Scheduled
from upslope.learning.agent import Agent
from upslope.learning.normalizers import RewardNormalizer
from upslope.nets.encoder import NEEDS_MEMORY, NetworkFactory
from upslope.nets.layers import Layers
from upslope.nets.residual import ResidualLayers, SphericalLayers
from upslope.rules.descent import Descent, adam

_NOT_SPHERICAL = Requires("body='mlp' or 'residual'", lambda x: x.get("body") != "spherical")

Body = Literal["mlp", "residual", "spherical"]
_BODIES = {"mlp": Layers, "residual": ResidualLayers, "spherical": SphericalLayers}


@dataclass(frozen=True, kw_only=True)
class ReplayAgent(Agent):
    """The base of `OffPolicy` and `Offline`, which learn from samples of stored transitions."""

    normalizer: ClassVar[Any] = RewardNormalizer

    hidden: tuple[int, ...] = with_default(Agent, "hidden", (256, 256))
    activation: Literal["tanh", "relu"] = with_default(Agent, "activation", "relu")
    body: Body = setting(
        "mlp", "Hidden layers: mlp, or a residual or spherical block for each size.", network=True
    )
    project_weights: bool = setting(
        False,
        "Keep each hidden unit's incoming weights at norm 1.",
        network=True,
        needs=_NOT_SPHERICAL,
    )
    learning_rate: Scheduled = setting(1e-3, "Adam learning rate.", least=0)
    max_grad_norm: Scheduled | None = setting(
        None, "Gradient clipping norm; none turns it off.", above=0
    )
    batch_size: int = setting(
        256, "Transitions per update; with an RNN, sequences.", least=1, most=10_000_000
    )
    memory_steps: int = setting(
        16,
        "Length of truncated backpropagation through time.",
        least=1,
        most=10_000,
        needs=NEEDS_MEMORY,
    )
    burn_in_steps: int = setting(
        8,
        "Burn-in steps that refresh a stored hidden state.",
        least=0,
        most=10_000,
        needs=NEEDS_MEMORY,
    )

    def layers(
        self,
        inputs: int,
        network: NetworkFactory | None = None,
        hidden: tuple[int, ...] | None = None,
    ) -> Layers:
        layers = _BODIES[self.body](**vars(super().layers(inputs, network, hidden)))
        return dataclasses.replace(layers, projected=self.project_weights)

    def adam(self, learning_rate: Any = None, **options: Any) -> Descent:
        """`rules.adam` with `max_grad_norm`. A learning rate of `None` is `learning_rate`."""
        rate = self.learning_rate if learning_rate is None else learning_rate
        return adam(rate, self.max_grad_norm, **options)
