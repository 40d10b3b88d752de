"""Convert a value from Python, a config file or a flag to a field's declared type."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import numpy as np

from upslope.config.schedules import Linear
from upslope.core.errors import UpslopeError, brief, unknown_name
from upslope.core.observation_keys import Key, Set

_NONE = {"none", "null", "auto", "~", ""}
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Code:
    """User code, as a saved file records it: by name only. It is never imported."""

    name: str

    @classmethod
    def of(cls, code: object) -> "Code":
        """The record of a class, a function or an object."""
        code = getattr(code, "func", code)  # The function inside a `functools.partial`.
        named: Any = code if hasattr(code, "__qualname__") else type(code)
        return code if isinstance(code, Code) else cls(f"{named.__module__}.{named.__qualname__}")


def plain_name(name: object) -> str:
    """A key or a choice with its letter case, dashes and padding evened out."""
    return str(name).strip().lower().replace("-", "_")


def convert(value: Any, hint: Any, name: str) -> Any:
    """`value` as the type `hint`, or an error that names the field. Other types pass as given."""
    options = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    no_value = value is None or (isinstance(value, str) and plain_name(value) in _NONE)
    if NoneType in options and no_value:
        return None
    expected = []
    for option in options:
        if get_origin(option) is Literal:
            return _choice(value, get_args(option), name)
        if option is not NoneType:
            if not (found := _reader_for(option)):
                return value
            reader, description = found
            try:
                return reader(value)
            except (ValueError, TypeError, ArithmeticError):
                expected.append(description)
    raise UpslopeError(f"{name} must be {' or '.join(expected)}, not {brief(value)}.")


def _reader_for(hint: Any) -> tuple[Callable[[Any], Any], str] | None:
    if found := _READERS.get(hint) or _READERS.get(get_origin(hint)):
        return found
    kind, parts = get_origin(hint) or hint, set(get_args(hint)) - {...}
    if kind not in (tuple, list):
        return None
    read, each = _READERS.get(parts.pop() if len(parts) == 1 else None, (lambda x: x, "a value"))
    return lambda value: kind(map(read, _items(value))), f"a list in which each is {each}"


def _choice(value: Any, choices: tuple[str, ...], name: str) -> str:
    by_name = {plain_name(choice): choice for choice in choices}
    if plain_name(value) not in by_name:
        raise unknown_name(name, value, map(str, choices))
    return by_name[plain_name(value)]


def _bool(value: Any) -> bool:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if plain_name(value) not in _TRUTH:
        raise ValueError(value)
    return _TRUTH[plain_name(value)]


def _float(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real | str):
        raise TypeError(value)
    if not math.isfinite(number := float(value)):
        raise ValueError(value)
    return number


def _int(value: Any) -> int:
    _float(value)
    if isinstance(value, Integral):
        return int(value)
    exact = Decimal(str(value))
    if exact != exact.to_integral_value():
        raise ValueError(value)
    return int(exact)


def check_thousands(text: str) -> None:
    """Raise if a comma in a list probably groups the digits of one number."""
    group = r"(?<![\w.])[0-9]{1,3},0[0-9]{2}(?![\w])"
    if re.search(r",\s|[0-9]\s+[0-9]", text):  # Its items are set apart in another way.
        group += r"|(?<![\w.])[0-9],[0-9]{3}(?![\w])"
    if found := re.search(group, text):
        raise UpslopeError(
            f"{found[0]} in {brief(text)} would be read as two numbers. Write "
            f"{found[0].replace(',', '')} for one, or put a space after the comma for two."
        )


def _items(value: Any) -> Sequence[Any]:
    if isinstance(value, str):
        check_thousands(value)
        return value.strip().strip("[]()").replace(",", " ").split()
    return value if isinstance(value, list | tuple) else [value]


def _ints(value: Any) -> tuple[int, ...]:
    return tuple(map(_int, _items(value)))


def _names(value: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(plain_name(_text(item)) for item in _items(value)))


def _any_items(value: Any) -> Sequence[Any]:
    return () if value is None or value == "none" else _items(value)


def _keys(value: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(str(x) if type(x) is int else _text(x) for x in _any_items(value)))


def _sets(value: Any) -> tuple[Set, ...]:
    def read(item: Any) -> Set:
        if isinstance(item, Mapping):
            for name in item.keys() - Set.__dataclass_fields__.keys():
                raise unknown_name("argument of a set", name, vars(Set()))
            return Set(**item)
        return item if isinstance(item, Set) else Set(_text(item))

    return tuple(map(read, _any_items(value)))


def _linear(value: Any) -> Linear:
    if isinstance(value, Linear):
        return value
    match = re.fullmatch(
        r"(?:up\.)?linear\s*\((.*)\)", value.strip().lower() if _text(value) else ""
    )
    if not match:
        raise ValueError(value)
    return Linear(*map(_float, match[1].split(",")))


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(value)
    return value


def _code(value: Any) -> Any:
    if not (callable(value) or isinstance(value, Code)):
        raise TypeError(value)
    return value


_READERS: dict[Any, tuple[Callable[[Any], Any], str]] = {
    bool: (_bool, "true or false"),
    int: (_int, "a whole number"),
    float: (_float, "a finite number"),
    str: (_text, "text"),
    tuple[int, ...]: (_ints, "a list of whole numbers"),
    tuple[str, ...]: (_names, "a list of names"),
    tuple[Key, ...]: (_keys, "a list of keys"),
    tuple[Set, ...]: (_sets, 'a list such as [up.Set("jobs")]'),
    Linear: (_linear, "a schedule such as Linear(3e-4, 0)"),
    Callable: (_code, "a class or a function"),
}
