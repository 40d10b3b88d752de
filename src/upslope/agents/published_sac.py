"""SAC's published hyperparameters, which the methods that build on it start from."""

from dataclasses import dataclass

from upslope.agent import Scheduled, with_default
from upslope.agents.sac import SAC


@dataclass(frozen=True, kw_only=True)
class PublishedSAC(SAC):
    """SAC with the networks and the updates of Haarnoja et al. (2018)."""

    hidden: tuple[int, ...] = with_default(SAC, "hidden", (256, 256))
    layer_norm: bool = with_default(SAC, "layer_norm", False)
    project_weights: bool = with_default(SAC, "project_weights", False)
    batch_size: int = with_default(SAC, "batch_size", 256)
    updates_per_step: float = with_default(SAC, "updates_per_step", 1.0)
    return_steps: int = with_default(SAC, "return_steps", 1)
    learning_rate: Scheduled = with_default(SAC, "learning_rate", 3e-4)
    actor_period_updates: int = with_default(SAC, "actor_period_updates", 1)
    tau: Scheduled = with_default(SAC, "tau", 0.005)
    entropy_per_dimension: Scheduled = with_default(SAC, "entropy_per_dimension", -1.0)


PUBLISHED = {name: x for name, x in PublishedSAC().values().items() if x != SAC().values()[name]}
"""The settings that make `SAC` a `PublishedSAC`."""
