"""Truncated quantile critics (Kuznetsov et al. 2020)."""

from upslope.agent import register, with_default
from upslope.agents.published_sac import PublishedSAC
from upslope.agents.sac import SAC, CriticType


@register("tqc")
class TQC(PublishedSAC):
    """SAC with quantile critics, whose target drops the highest quantiles of them all."""

    critic_type: CriticType = with_default(SAC, "critic_type", "quantile")
