"""Errors and warnings."""

import difflib
import traceback
from collections.abc import Iterable
from typing import Any


class UpslopeError(Exception):
    """The base of all upslope errors. The message names the cause and the way out."""

    run: Any = None
    """The `Run` so far, if this error ended a run that had begun to learn."""


class CrashError(UpslopeError):
    """Users' code raised an exception, or its process died."""


class MisfitError(UpslopeError):
    """Weights were made for other spaces."""


class DivergedError(UpslopeError):
    """A loss or a weight is not finite."""


class UpslopeWarning(UserWarning):
    """The call went through, but its result may not be what was wanted."""


def unknown_name(
    kind: str, name: object, known: Iterable[str], otherwise: str = ""
) -> UpslopeError:
    """The error for an unknown name. It suggests the nearest, or `otherwise`, or lists all."""
    names = sorted(known)
    by_lower = {valid.lower(): valid for valid in names}
    nearest = difflib.get_close_matches(str(name).lower()[:100], by_lower, n=1)
    otherwise = otherwise or f"Known: {', '.join(names)}."
    hint = f"Did you mean {by_lower[nearest[0]]!r}?" if nearest else otherwise
    return UpslopeError(f"Unknown {kind} {brief(name)}. {hint}")


def one_of(kind: str, name: Any, known: Iterable[str]) -> str:
    """Return `name` if it is one of `known`. Otherwise raise an error that lists them."""
    if name not in (names := list(known)):
        raise UpslopeError(f"Unknown {kind} {brief(name)}. Valid: {', '.join(map(str, names))}.")
    return str(name)


def wrap_user_error(who: str, error: Exception) -> UpslopeError:
    """Report what went wrong in users' code. An exception of theirs keeps its own traceback."""
    if isinstance(error, UpslopeError):
        return type(error)(f"{who.rstrip(',')}: {error}")
    frames = error.__traceback__
    while frames and frames.tb_next and _is_library(frames.tb_frame.f_globals.get("__name__", "")):
        frames = frames.tb_next
    trace = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return CrashError(f"{who} raised {type(error).__name__}: {error}\n{trace}")


def _is_library(module: str) -> bool:
    return module.startswith(("upslope.", "gymnasium.wrappers.", "gymnasium.core", "importlib."))


def brief(value: object) -> str:
    """A `repr` short enough for a message."""
    text = repr(value)
    return text if len(text) <= 100 else f"{text[:97]}..."
