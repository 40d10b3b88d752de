"""How named losses become new parameters, for any pytree of float arrays. No RL is in sight."""

from upslope.rules.descent import adam, descend
from upslope.rules.fusion import bisector, pcgrad, upgrad
from upslope.rules.pruning import pruned
from upslope.rules.rule import Objective, Report, Rule
from upslope.rules.trust_regions import trust_region

__all__ = [
    "Objective",
    "Report",
    "Rule",
    "adam",
    "bisector",
    "descend",
    "pcgrad",
    "pruned",
    "trust_region",
    "upgrad",
]
