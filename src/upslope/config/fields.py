"""Frozen settings whose fields convert and check themselves."""

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from upslope.config.convert import convert
from upslope.config.schedules import Linear, as_schedule
from upslope.core.errors import UpslopeError, brief, unknown_name

if TYPE_CHECKING:
    from upslope.core.interfaces import BuiltAgent, Mode
    from upslope.core.spaces import Spaces


OTHER_LIBRARIES = {
    "action_noise": ["noise_scale"],
    "alpha": ["initial_temperature", "priority_alpha"],
    "batch_size": ["minibatch_size"],
    "buffer_size": ["replay_capacity"],
    "cg_damping": ["damping"],
    "ent_coef": ["entropy_weight", "initial_temperature"],
    "clip_range_vf": ["value_clip_range"],
    "exploration_final_eps": ["epsilon"],
    "exploration_fraction": ["epsilon"],
    "exploration_initial_eps": ["epsilon"],
    "gradient_steps": ["updates_per_step"],
    "learning_starts": ["warmup_steps"],
    "lr": ["learning_rate"],
    "n_envs": ["num_envs"],
    "n_epochs": ["epochs"],
    "n_step": ["return_steps"],
    "n_steps": ["rollout_steps"],
    "net_arch": ["hidden"],
    "normalize_advantage": ["normalize_advantages"],
    "policy_kwargs": ["hidden"],
    "policy_delay": ["actor_period_updates"],
    "sde_sample_freq": ["noise_hold_steps"],
    "target_update_interval": ["target_period_updates"],
    "target_policy_noise": ["target_noise"],
    "tensorboard_log": ["tensorboard"],
    "total_timesteps": ["steps"],
    "train_freq": ["updates_per_step"],
    "use_sde": ["noise_hold_steps"],
    "vf_coef": ["value_weight"],
}
"""Names from other libraries, for which the nearest spelling would be the wrong setting."""


def unknown_setting(kind: str, name: str, known: Collection[str]) -> UpslopeError:
    """Refuse a name, with ours for the same idea or else the nearest one."""
    if ours := [x for x in OTHER_LIBRARIES.get(name, ()) if x in known]:
        return UpslopeError(f"Unknown {kind} {name!r}. Did you mean {ours[0]!r}?")
    return unknown_name(kind, name, known)


class Requires(NamedTuple):
    """What must be set for another setting to have any effect."""

    text: str
    is_on: Callable[[Mapping[str, Any]], Any]


def setting(
    default: Any,
    doc: str,
    *,
    above: float | None = None,
    least: float | None = None,
    most: float | None = None,
    network: bool = False,
    traced: bool = True,
    needs: Requires | None = None,
) -> Any:
    """A field with its one-line description and its range.

    `network` marks a setting that decides what a policy's weights mean. `traced=False` marks a
    float that shapes the program.
    """
    bounds = {"above": above, "least": least, "most": most}
    metadata = {"doc": doc, "network": network, "dial": traced, "needs": needs, **bounds}
    return dataclasses.field(default=default, metadata=metadata)


def with_default(owner: Any, name: str, default: Any) -> Any:
    """An inherited setting with another default."""
    return dataclasses.field(default=default, metadata=owner.__dataclass_fields__[name].metadata)


@dataclass(frozen=True, kw_only=True)
class Config:
    """A dataclass whose `setting` fields are converted to their types and held to their ranges."""

    def __new__(cls, *unnamed: Any, **given: Any) -> Self:
        """Refuse an unknown field with the nearest known one, ahead of Python's TypeError."""
        known = [field.name for field in dataclasses.fields(cls)]
        if unnamed and all(field.kw_only for field in dataclasses.fields(cls)):
            raise UpslopeError(
                f"{cls.__name__} takes only settings, each with its name, not {brief(unnamed[0])}."
                + " The environment goes to up.train." * hasattr(cls, "build")
            )
        for name in given:
            if name not in known:
                raise unknown_setting(f"{cls.__name__} setting", name, known)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for field in filter(lambda x: x.metadata, dataclasses.fields(self)):
            value = convert(getattr(self, field.name), field.type, field.name)
            object.__setattr__(self, field.name, value)
            numbers = (value.start, value.end) if isinstance(value, Linear) else value
            for number in numbers if isinstance(numbers, tuple) else (numbers,):
                _check_range(field, number)

    def fields(self) -> list[dataclasses.Field[Any]]:
        """The settings, as a config or the command line lists them."""
        return list(dataclasses.fields(self))

    def values(self) -> dict[str, Any]:
        """Every setting by name."""
        return {field.name: getattr(self, field.name) for field in self.fields()}

    def changed(self, **changes: Any) -> Self:
        """With other values for some settings."""
        return dataclasses.replace(self, **changes)

    def unused(self) -> list[dataclasses.Field[Any]]:
        """The settings that have been changed, although their switch is off."""
        values = self.values()
        return [
            field
            for field in self.fields()
            if (switch := field.metadata.get("needs"))
            and values[field.name] != field.default
            and not switch.is_on(values)
        ]

    def without_unused(self) -> Self:
        """With those settings at their defaults."""
        defaults = {field.name: field.default for field in self.unused()}
        return self.changed(**defaults) if defaults else self

    def refuse_unused(self) -> None:
        """Refuse a setting that would silently do nothing."""
        for field in self.unused():
            raise UpslopeError(
                f"{field.name}={self.values()[field.name]} has no effect without "
                f"{field.metadata['needs'].text}. Change that too, or leave {field.name} out."
            )


def _check_range(field: dataclasses.Field[Any], number: Any) -> None:
    above, least, most = (field.metadata[bound] for bound in ("above", "least", "most"))
    if number is None:
        return
    if above is not None and number <= above:
        raise UpslopeError(f"{field.name} must be above {above:,}, not {number}.")
    if least is not None and number < least:
        raise UpslopeError(f"{field.name} must be at least {least:,}, not {number}.")
    if most is not None and number > most:
        raise UpslopeError(f"{field.name} must be at most {most:,}, not {number}.")


def checked_seed(seed: Any) -> int:
    """A seed as a whole number from 0."""
    number: int = convert(seed, int, "seed")
    if number < 0:
        raise UpslopeError(f"seed must be at least 0, not {number}.")
    return number


@dataclass(frozen=True, kw_only=True)
class AgentConfig(Config, ABC):
    """The settings of an agent. They know no environment.

    Fields that hold a float or a schedule are *dials*. A program receives them as inputs, so runs
    that differ only in dials share one compiled program.
    """

    name: ClassVar[str]
    worker_mode: ClassVar["Mode"] = "sync"
    """How far its workers may lag. Any agent can also run in step with them."""

    @property
    def member(self) -> "AgentConfig":
        """The settings of one policy that it trains: its own, unless it is a team."""
        return self

    @abstractmethod
    def resolved(
        self, num_envs: int | None, *, frame_stack: int = 1, observation_bytes: int = 1
    ) -> Self:
        """These settings with every automatic value filled in, given what the environment fixes."""

    @abstractmethod
    def build(self, spaces: "Spaces") -> "BuiltAgent":
        """The agent that resolved settings describe. It may not read a dial from them."""

    def for_lagging_workers(self) -> Self:
        """With the defaults that suit a new run whose workers lag."""
        return self

    def require_fit(self, spaces: "Spaces") -> None:
        """Refuse a dial that these spaces rule out, which `build` cannot see."""

    def schedules(self) -> dict[str, Linear]:
        """Every dial as a schedule."""
        values = self.values()
        return {
            field.name: as_schedule(values[field.name])
            for field in self.fields()
            if field.metadata["dial"] and isinstance(values[field.name], float | Linear)
        }

    def network(self) -> dict[str, Any]:
        """The settings that two policies must share for one's weights to serve the other."""
        marked = [field.name for field in dataclasses.fields(self) if field.metadata["network"]]
        used = self.without_unused()
        return {name: getattr(used, name) for name in marked}

    def structure(self) -> Self:
        """These settings with the dials blanked: all that shapes the program."""
        blank = copy.copy(self)
        for name in self.schedules().keys() & vars(self):
            object.__setattr__(blank, name, ...)
        return blank
