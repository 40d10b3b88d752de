"""Truncated quantile critics (Kuznetsov et al. 2020)."""

from upslope.agent import Scheduled, register, with_default
from upslope.agents.sac import SAC, CriticType


@register("tqc")
class TQC(SAC):
    """SAC with quantile critics, whose target drops the highest quantiles of them all."""

    critic_type: CriticType = with_default(SAC, "critic_type", "quantile")
    learning_rate: Scheduled = with_default(SAC, "learning_rate", 3e-4)
