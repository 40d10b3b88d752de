"""Frozen dataclasses whose fields convert and validate their values."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from upslope.config.aliases import unknown_setting
from upslope.config.convert import convert
from upslope.config.schedules import Linear
from upslope.core.errors import UpslopeError, brief


class Requires(NamedTuple):
    """A condition on the other settings, without which a setting has no effect."""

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
    """A hyperparameter with its one-line description and its range.

    Args:
        default: Its default value.
        doc: The text for `--help` and the manual.
        above: An exclusive lower bound.
        least: An inclusive lower bound.
        most: An inclusive upper bound.
        network: Whether it decides what a policy's weights mean, so that `init=` must match it.
        traced: Whether a float is an input of the compiled program, and so can change without
            recompiling. Set it to false for one that decides a shape or a Python branch.
        needs: What else must be set for it to have any effect.
    """
    bounds = {"above": above, "least": least, "most": most}
    metadata = {"doc": doc, "network": network, "traced": traced, "needs": needs, **bounds}
    return dataclasses.field(default=default, metadata=metadata)


def with_default(owner: Any, name: str, default: Any) -> Any:
    """The setting `name` of the class `owner`, with another default."""
    return dataclasses.field(default=default, metadata=owner.__dataclass_fields__[name].metadata)


@dataclass(frozen=True, kw_only=True)
class Config:
    """A dataclass whose fields are converted to their types and checked against their ranges."""

    def __new__(cls, *unnamed: Any, **given: Any) -> Self:
        """Report an unknown field with the nearest known one, ahead of Python's TypeError."""
        known = [field.name for field in _fields(cls)]
        if unnamed and all(field.kw_only for field in _fields(cls)):
            raise UpslopeError(
                f"{cls.__name__} takes only settings, each with its name, not {brief(unnamed[0])}."
                + " The environment goes to up.train." * hasattr(cls, "build")
            )
        for name in given:
            if name not in known:
                raise unknown_setting(f"{cls.__name__} setting", name, known)
        config = super().__new__(cls)
        vars(config)["_named"] = frozenset(given)
        return config

    def __post_init__(self) -> None:
        for field in _fields(type(self)):
            value = convert(getattr(self, field.name), field.type, field.name)
            object.__setattr__(self, field.name, value)
            numbers = (value.start, value.end) if isinstance(value, Linear) else value
            for number in numbers if isinstance(numbers, tuple) else (numbers,):
                _check_range(field, number)

    def fields(self) -> list[dataclasses.Field[Any]]:
        """The settings, as a config file or the command line lists them."""
        return list(_fields(type(self)))

    def values(self) -> dict[str, Any]:
        """Every setting by name."""
        return {field.name: getattr(self, field.name) for field in self.fields()}

    def changed(self, **changes: Any) -> Self:
        """A copy with other values for some settings."""
        config = dataclasses.replace(self, **changes)
        vars(config)["_named"] = self.named | changes.keys()
        return config

    @property
    def named(self) -> frozenset[str]:
        """The settings that were given by name, even if with their default values."""
        return frozenset(vars(self)["_named"])

    def unused(self) -> list[dataclasses.Field[Any]]:
        """The settings that differ from their defaults, although what they need is off."""
        values = self.values()
        return [
            field
            for field in self.fields()
            if (condition := field.metadata.get("needs"))
            and values[field.name] != field.default
            and not condition.is_on(values)
        ]

    def without_unused(self) -> Self:
        """A copy with the `unused` settings at their defaults."""
        defaults = {field.name: field.default for field in self.unused()}
        return self.changed(**defaults) if defaults else self

    def refuse_unused(self) -> None:
        """Raise for a setting that would silently do nothing."""
        for field in self.unused():
            raise UpslopeError(
                f"{field.name}={self.values()[field.name]} has no effect without "
                f"{field.metadata['needs'].text}. Change that too, or leave {field.name} out."
            )


@functools.lru_cache(maxsize=256)
def _read_fields(kind: type) -> tuple[dataclasses.Field[Any], ...]:
    """A class's fields, with annotations that are strings evaluated and default factories run."""
    fields = dataclasses.fields(kind)
    names = {field.name for field in fields}
    for owner in kind.__mro__:
        is_dataclass = "__dataclass_fields__" in vars(owner)
        declared = inspect.get_annotations(owner) if is_dataclass else {}
        for name, value in vars(owner).items():
            if (name in names or isinstance(value, dataclasses.Field)) and name not in declared:
                raise UpslopeError(
                    f"{owner.__name__}.{name} would be ignored. Give a setting a type annotation, "
                    'in a class that is decorated with @register("name") from upslope.agent.'
                )
    hints: dict[str, Any] = {}
    if any(isinstance(field.type, str) for field in fields):
        with contextlib.suppress(NameError):  # Then those values are taken as they are.
            hints = typing.get_type_hints(kind)
    copies = tuple(map(copy.copy, fields))
    for field in copies:
        field.type = hints.get(field.name, field.type)
        field.default = (
            field.default_factory() if callable(field.default_factory) else field.default
        )
    return copies


_fields: Callable[[Any], tuple[dataclasses.Field[Any], ...]] = _read_fields


def _check_range(field: dataclasses.Field[Any], number: Any) -> None:
    above, least, most = (field.metadata.get(bound) for bound in ("above", "least", "most"))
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
