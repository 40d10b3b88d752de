"""Refusals and warnings."""

import difflib
from collections.abc import Iterable


class UpslopeError(Exception):
    """Base of every refusal. The message names the cause and the way out."""


class UpslopeWarning(UserWarning):
    """The call went through, but its result may not be what was wanted."""


def unknown(kind: str, name: object, known: Iterable[str], otherwise: str = "") -> UpslopeError:
    """Refuse a name, with the nearest valid one or else `otherwise`, or else all of them."""
    names = sorted(known)
    by_lower = {valid.lower(): valid for valid in names}
    nearest = difflib.get_close_matches(str(name).lower()[:100], by_lower, n=1)
    otherwise = otherwise or f"Known: {', '.join(names)}."
    hint = f"Did you mean {by_lower[nearest[0]]!r}?" if nearest else otherwise
    return UpslopeError(f"Unknown {kind} {brief(name)}. {hint}")


def brief(value: object) -> str:
    """A `repr` short enough for a message."""
    text = repr(value)
    return text if len(text) <= 100 else f"{text[:97]}..."
