"""SimbaV2: SAC with hyperspherical normalization (Lee et al. 2025)."""

from upslope.agent import Body, Linear, Scheduled, register, with_default
from upslope.agents.published_sac import PublishedSAC
from upslope.agents.sac import SAC, CriticType


@register("simba-v2")
class SimbaV2(PublishedSAC):
    """SAC with spherical residual networks, categorical critics and return scaling."""

    body: Body = with_default(SAC, "body", "spherical")
    hidden: tuple[int, ...] = with_default(SAC, "hidden", (128,))
    critic_hidden: tuple[int, ...] | None = with_default(SAC, "critic_hidden", (512, 512))
    critic_type: CriticType = with_default(SAC, "critic_type", "categorical")
    scale_by_returns: bool = with_default(SAC, "scale_by_returns", True)
    learning_rate: Scheduled = with_default(SAC, "learning_rate", Linear(1e-4, 5e-5))
    updates_per_step: float = with_default(SAC, "updates_per_step", 2.0)
    warmup_steps: int = with_default(SAC, "warmup_steps", 5_000)
    gamma: Scheduled = with_default(SAC, "gamma", 0.995)
    initial_temperature: float = with_default(SAC, "initial_temperature", 0.01)
    entropy_per_dimension: Scheduled = with_default(SAC, "entropy_per_dimension", -0.5)
    smooth_log_std: bool = with_default(SAC, "smooth_log_std", True)
