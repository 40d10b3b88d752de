"""What `train` and the saved files know of an agent, before there is an environment."""

import copy
import dataclasses
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

from upslope.config.fields import Config
from upslope.config.schedules import Linear, as_schedule
from upslope.core.errors import UpslopeError, brief
from upslope.core.interfaces import BuiltAgent, Mode
from upslope.core.spaces import Spaces


@dataclass(frozen=True, kw_only=True)
class AgentConfig(Config, ABC):
    """The hyperparameters of an agent, or of a team of agents.

    Floats and schedules are inputs of the compiled program, so runs that differ only in those
    share one.
    """

    name: ClassVar[str]
    worker_mode: ClassVar[Mode] = "sync"
    """How far Ray's workers may lag behind the learner. Any agent can also run in step."""
    is_offline: ClassVar[bool] = False
    """Whether it learns from data alone."""
    data_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that have no effect without data."""

    @property
    def member(self) -> "AgentConfig":
        """The agent that one of its policies belongs to: itself, unless it is a team."""
        return self

    @abstractmethod
    def resolved(
        self, num_envs: int | None, *, frame_stack: int = 1, observation_bytes: int = 1
    ) -> Self:
        """A copy with every automatic value filled in, given what the environment fixes."""

    @abstractmethod
    def build(self, spaces: Spaces) -> BuiltAgent:
        """Join the resolved agent to its learner. Traced hyperparameters have no value here."""

    def for_lagging_workers(self) -> Self:
        """A copy with the defaults that suit a new run on asynchronous Ray workers."""
        return self

    def validate(self, spaces: Spaces) -> None:
        """Raise if the spaces rule out the value of a traced hyperparameter."""

    def schedules(self) -> dict[str, Linear]:
        """Every traced hyperparameter, with a constant as a flat schedule."""
        values = self.values()
        return {
            field.name: as_schedule(value)
            for field in self.fields()
            if isinstance(value := values[field.name], Linear)
            or (isinstance(value, float) and field.metadata.get("traced"))
        }

    def traced_settings(self) -> list[str]:
        """The names whose values `structure` has taken out."""
        return [name for name, value in vars(self).items() if isinstance(value, _Traced)]

    def network_settings(self) -> dict[str, Any]:
        """The settings that two policies must share for one's weights to serve the other."""
        marked = [x.name for x in dataclasses.fields(self) if x.metadata.get("network")]
        used = self.without_unused()
        return {name: getattr(used, name) for name in marked}

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """An unchecked copy, in which the settings among `values` may be traced arrays."""
        bound = copy.copy(self)
        vars(bound).update({name: x for name, x in values.items() if name in vars(self)})
        return bound

    def structure(self) -> Self:
        """A copy without the traced hyperparameters: all that shapes the compiled program."""
        return self.with_values(dict.fromkeys(self.schedules(), _TRACED))


class _Traced:
    """Stands for a hyperparameter whose value is known only inside the compiled program."""


_TRACED = _Traced()

REGISTERED: dict[str, type[AgentConfig]] = {}
"""The agents defined outside upslope, by name."""

Kind = TypeVar("Kind", bound=AgentConfig)


def is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("upslope.")


@dataclass_transform(kw_only_default=True, frozen_default=True)
def register(name: str) -> Callable[[type[Kind]], type[Kind]]:
    """Make a class a frozen, keyword-only dataclass, known to `train` and `load` by `name`."""
    if not (isinstance(name, str) and re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name)):
        raise UpslopeError(
            "register takes a name of lower-case letters, digits and dashes, as in "
            f'@register("my-agent"), not {brief(name)}.'
        )

    def decorate(kind: type[Kind]) -> type[Kind]:
        if not issubclass(kind, AgentConfig):
            raise UpslopeError(f"{kind.__name__} must derive from OnPolicy, OffPolicy or an agent.")
        kind.name = name
        if "__dataclass_fields__" not in vars(kind):
            dataclass(frozen=True, kw_only=True)(kind)
        for field in dataclasses.fields(kind):
            if field.default is field.default_factory is dataclasses.MISSING:
                raise UpslopeError(f"{kind.__name__}.{field.name} needs a default value.")
        if not is_built_in(kind):
            REGISTERED[name] = kind
        return kind

    return decorate
