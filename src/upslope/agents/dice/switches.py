"""DiCE's own settings, and what its two forms make of them alike."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
from jax import Array

from upslope.config.fields import Config, Requires, setting
from upslope.config.schedules import Linear
from upslope.core.interfaces import Params
from upslope.learning.team import from_all, member_index
from upslope.maths.diversity import diversity_reward
from upslope.rules.descent import Descent
from upslope.rules.fusion import FUSIONS, bisector
from upslope.rules.rule import Rule

ONLY_FOR = {
    "ppo": ("two_side_clip", "kl_weight", "target_kl", "tau"),
    "sac": ("same_batch", "diversity_entropy", "random_members"),
}
_DIVERSITY = Requires("diversity=True", lambda values: values["diversity"])
_DELAY = Requires("diversity and delay", lambda values: values["diversity"] and values["delay"])


@dataclass(frozen=True, kw_only=True)
class Switches(Config):
    """The published ablations among them."""

    share: Literal["all", "others", "none"] = setting(
        "all", "Whose experience a member learns from: all, others, or none for only its own."
    )
    diversity: bool = setting(True, "Reward members for going where the team disagrees.")
    delay: bool = setting(True, "Measure diversity against slow copies of the teammates.")
    diversity_critics: int | None = setting(
        None,
        "Critics of the diversity reward; none is 0 for PPO and 1 for SAC.",
        least=0,
        most=2,
        needs=_DIVERSITY,
    )
    fuse: Literal["bisector", "pcgrad", "upgrad"] = setting(
        "bisector", "How the two gradients are fused: bisector, pcgrad or upgrad.", needs=_DIVERSITY
    )
    cap: bool = setting(
        True, "Let diversity add no more to the bisector's length than the task.", needs=_DIVERSITY
    )
    elementwise: bool = setting(
        False, "Measure the bisector's length as the authors' code does.", needs=_DIVERSITY
    )
    two_side_clip: bool = setting(True, "Cap the ratio for negative advantages too.")
    kl_weight: float = setting(1.0, "The first weight of the KL from the collector.", least=0)
    target_kl: float | None = setting(0.01, "The KL to steer that for; none holds it.", above=0)
    tau: float | Linear = setting(
        0.005, "How far slow copies move per rollout.", above=0, most=1, needs=_DELAY
    )
    same_batch: bool = setting(True, "Give all members one batch, and not a draw each.")
    diversity_entropy: bool = setting(
        True, "Add SAC's entropy terms to the diversity objective.", needs=_DIVERSITY
    )
    random_members: int = setting(0, "As a control, so many members only act at random.", least=0)

    def fused(self, rule: Rule, against: Sequence[str], scope: Sequence[str]) -> Rule:
        """The base agent's rule, with the task's gradient and that of diversity fused."""
        assert isinstance(rule, Descent)
        fuse = FUSIONS[self.fuse]
        if fuse is bisector:
            fuse = functools.partial(bisector, cap=self.cap, elementwise=self.elementwise)
        return dataclasses.replace(rule, fuse=fuse, against=against, scope=scope)

    def reward(self, intent: Callable[[Params], Array], params: Params, *, own_past: bool) -> Array:
        """This member's diversity reward [T, B], given what weights intend at each row."""
        acting = params["target"] if self.delay else params
        pool: Any = from_all({group: acting[group] for group in ("encoder", "actor")})
        left_out = None if self.delay and own_past else member_index()
        return diversity_reward(intent(params), jax.vmap(intent)(pool), left_out)
