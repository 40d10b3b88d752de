"""Packages that only some features need."""

import importlib
from types import ModuleType

from upslope.core.errors import UpslopeError


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional module, or raise an error with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(extra, purpose) from error


def missing_extra(extra: str, purpose: str) -> UpslopeError:
    return UpslopeError(
        f"{purpose} needs a package that is missing. "
        f"Install it with: pip install 'upslope[{extra}]'"
    )
