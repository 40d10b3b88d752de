"""DiCE's own settings, and what its members on PPO and on SAC have in common."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
from jax import Array

from upslope import rules
from upslope.agent import Config, Net, Requires, Rows, Scheduled, all_members, member_index, setting
from upslope.agents.dice.diversity import diversity_reward

ONLY_FOR = {
    "ppo": ("two_side_clip", "kl_weight", "target_kl", "tau"),
    "sac": ("same_batch", "diversity_entropy", "random_members"),
}
POLICY_GROUPS = "encoder", "actor"
_DIVERSITY = Requires("diversity=True", lambda values: values["diversity"])
_DELAY = Requires("diversity and delay", lambda values: values["diversity"] and values["delay"])


@dataclass(frozen=True, kw_only=True)
class DiCEConfig(Config):
    """The settings of a DiCE team, which include the paper's ablations."""

    share: Literal["all", "others", "none"] = setting(
        "all", "Whose experience a member learns from: all, others, or none for only its own."
    )
    diversity: bool = setting(True, "Reward members for going where the team disagrees.")
    delay: bool = setting(True, "Measure diversity against the teammates' target networks.")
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
    two_side_clip: bool = setting(True, "Clip the ratio for negative advantages too.")
    kl_weight: float = setting(
        1.0, "Initial coefficient of the KL to the behavior policy.", least=0
    )
    target_kl: float | None = setting(
        0.01, "Target of that KL divergence; none fixes kl_weight.", above=0
    )
    tau: Scheduled = setting(
        0.005,
        "Polyak coefficient of the target policies, per rollout.",
        above=0,
        most=1,
        needs=_DELAY,
    )
    same_batch: bool = setting(True, "Give all members one batch, and not a sample each.")
    diversity_entropy: bool = setting(
        True, "Add SAC's entropy terms to the diversity objective.", needs=_DIVERSITY
    )
    random_members: int = setting(0, "As a control, members that only act at random.", least=0)

    def fused(self, rule: Any, against: Sequence[str], scope: Sequence[str]) -> Any:
        """The base agent's `descend` rule, with the task's gradient and diversity's fused."""
        fuse = getattr(rules, self.fuse)
        if fuse is rules.bisector:
            fuse = functools.partial(fuse, cap=self.cap, elementwise=self.elementwise)
        return dataclasses.replace(rule, fuse=fuse, against=against, scope=scope)

    def diversity_reward(self, net: Net, rows: Rows, *, own_past: bool) -> Array:
        """How far this member's policy is from the team's at each row, [T, B]."""

        def summary(params: dict[str, Any]) -> Any:
            return net.with_params(params).policy(rows).summary()

        compared = net.target if self.delay else net
        team = all_members({name: compared.params[name] for name in POLICY_GROUPS})
        left_out = None if self.delay and own_past else member_index()
        return diversity_reward(summary(net.params), jax.vmap(summary)(team), left_out)
