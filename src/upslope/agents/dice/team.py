"""DiCE (Peng et al. 2020): a team's settings, beside those of the agent that it is made of."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Self

from upslope.agent import (
    AgentConfig,
    BuiltAgent,
    Linear,
    Spaces,
    Team,
    UpslopeError,
    setting,
    unknown_setting,
)
from upslope.agents.crossq import CrossQ
from upslope.agents.dice.config import ONLY_FOR, DiCEConfig
from upslope.agents.dice.ppo import PPOMember
from upslope.agents.dice.sac import SACMember
from upslope.agents.ppo import PPO
from upslope.agents.sac import SAC
from upslope.agents.simba_v2 import SimbaV2
from upslope.agents.tqc import TQC


@dataclass(frozen=True)
class DiCE(DiCEConfig, AgentConfig):
    """A team of PPO or SAC agents that pool their experience and are rewarded for differing.

    Steps, `num_envs` and batch sizes count the whole team's.
    """

    base: PPO | SAC
    size: int = setting(5, "Members of the team.", least=1, most=1_000)

    def __new__(cls, *arguments: Any, **given: Any) -> Self:
        """Raise for a setting of the base agent, and say where it belongs."""
        for name in given.keys() - cls.__dataclass_fields__.keys():
            if name in PPO.__dataclass_fields__ | SAC.__dataclass_fields__:
                base = "PPO" if name in PPO.__dataclass_fields__ else "SAC"
                raise UpslopeError(
                    f"{name} is no setting of DiCE. Set it on the base: "
                    f"DiCE(up.{base}({name}=...))."
                )
        return super().__new__(cls, *arguments, **given)

    def __post_init__(self) -> None:
        if not isinstance(self.base, PPO | SAC) or isinstance(self.base, CrossQ | SimbaV2 | TQC):
            given = (
                type(self.base).__name__
                if isinstance(self.base, AgentConfig)
                else f"{self.base!r:.100}"
            )
            raise UpslopeError(f"DiCE takes up.PPO(...) or up.SAC(...) first, not {given}.")
        super().__post_init__()
        for field in dataclasses.fields(self):
            if field.name in self._inapplicable and getattr(self, field.name) != field.default:
                hint = " Set it on the SAC." if field.name == "tau" else " Leave it out."
                raise UpslopeError(f"{self.name} has no use for DiCE's {field.name}.{hint}")
        for is_found, reason in self._conflicts():
            if is_found:
                raise UpslopeError(reason)

    @property
    def name(self) -> str:  # type: ignore[override]
        """The base agent's, after "dice-"."""
        return f"dice-{self.base.name}"

    @property
    def member(self) -> AgentConfig:
        return self.base

    def fields(self) -> list[dataclasses.Field[Any]]:
        """Its own fields that apply to this base, and then the base's."""
        own = [x for x in dataclasses.fields(self) if x.name not in ("base", *self._inapplicable)]
        return [*sorted(own, key=lambda x: x.name != "size"), *self.base.fields()]

    def values(self) -> dict[str, Any]:
        """Its own values and the base's, side by side."""
        inherited = self.base.values()
        own = [field.name for field in self.fields() if field.name not in inherited]
        return {name: getattr(self, name) for name in own} | inherited

    def changed(self, **changes: Any) -> Self:
        """With other values, of its own or of the base."""
        for name in changes.keys() - self.values().keys():
            raise unknown_setting(f"{self.name} setting", name, self.values())
        inherited = {x: changes.pop(x) for x in self.base.values() if x in changes}
        return dataclasses.replace(self, base=self.base.changed(**inherited), **changes)

    def schedules(self) -> dict[str, Linear]:
        """Its own traced hyperparameters and the base's."""
        inherited = self.base.values()
        own = {name: line for name, line in super().schedules().items() if name not in inherited}
        return self.base.schedules() | own

    def structure(self) -> Self:
        """Without the traced hyperparameters, the base's too."""
        blank = super().structure()
        object.__setattr__(blank, "base", self.base.structure())
        return blank

    def resolved(
        self, num_envs: int | None, *, frame_stack: int = 1, observation_bytes: int = 1
    ) -> Self:
        """With the base's default `num_envs` rounded up to a multiple of the team's size."""
        usual = self.size * math.ceil(self.base.default_num_envs / self.size)
        base = self.base.resolved(
            num_envs or usual, frame_stack=frame_stack, observation_bytes=observation_bytes
        )
        return dataclasses.replace(self, base=base)

    def validate(self, spaces: Spaces) -> None:
        self.base.validate(spaces)

    def build(self, spaces: Spaces) -> BuiltAgent:
        """A member is the base agent, which may be a subclass, with DiCE's methods over its own."""
        methods = PPOMember if isinstance(self.base, PPO) else SACMember
        member: Any = object.__new__(type(type(self.base).__name__, (methods, type(self.base)), {}))
        vars(member).update(vars(self) | vars(self.base))
        return Team(member.build(spaces), self.size)

    @property
    def _inapplicable(self) -> tuple[str, ...]:
        """The settings of DiCE that apply only to the other kind of base."""
        return ONLY_FOR["sac" if isinstance(self.base, PPO) else "ppo"]

    def _conflicts(self) -> list[tuple[Any, str]]:
        """Each combination of settings that is refused: whether it is present, and the message."""
        base, size = self.base, self.size
        critics = (1, 2) if isinstance(base, SAC) else (0, 1)
        stock = PPO if isinstance(base, PPO) else SAC
        clashes = (base.values().keys() - stock.__dataclass_fields__.keys()) & vars(self).keys()
        return [
            (clashes, f"DiCE has its own {', '.join(sorted(clashes))}. Rename that of the base."),
            (
                isinstance(base, PPO)
                and self.two_side_clip
                and type(base).surrogate is not PPO.surrogate,
                "two_side_clip would replace the base's own surrogate. Set two_side_clip=False.",
            ),
            (
                base.memory,
                "DiCE cannot take memory: one member's recurrent state means nothing to the "
                "teammates who learn from its steps. Use frame_stack.",
            ),
            (
                (base.num_envs or 0) % size,
                f"A team of {size} cannot share num_envs={base.num_envs} equally. Make it a "
                f"multiple of {size}, or none."
                + " An instance is one environment, so give an id or a class."
                * (base.num_envs == 1),
            ),
            (
                size == 1 and self.diversity and (isinstance(base, SAC) or not self.delay),
                "A team of 1 has no teammate to differ from. Raise size, or set diversity=False.",
            ),
            (
                size == 1 and self.share == "others",
                "A team of 1 has no others to learn from. Raise size, or leave share out.",
            ),
            (
                self.diversity_critics not in (None, *critics),
                "diversity_critics must be {} or {} for {}.".format(*critics, self.name),
            ),
            (
                self.fuse != "bisector" and (self.elementwise or not self.cap),
                f"cap and elementwise belong to the bisector, not to {self.fuse}. Leave them out.",
            ),
            (
                self.random_members > size,
                f"random_members={self.random_members} is more than the team's size, {size}.",
            ),
            (
                isinstance(base, SAC) and base.prioritized,
                "DiCE cannot take prioritized replay: each member would rank the shared "
                "transitions differently. Leave prioritized out.",
            ),
            (
                isinstance(base, SAC) and base.critic_type != "scalar",
                "DiCE needs scalar critics, like its diversity critics. Leave critic_type out.",
            ),
            (
                isinstance(base, SAC) and base.batch_size < size,
                f"A batch needs a row from each member, so batch_size must be at least {size}.",
            ),
        ]
