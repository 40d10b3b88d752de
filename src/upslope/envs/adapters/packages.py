"""What every adapter asks of its package."""

import importlib
from typing import Any

from upslope.core.errors import UpslopeError


def imported(module: str, requirements: str) -> Any:
    """A package that is no dependency, or an error with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UpslopeError(f"{error}. Install it with: pip install {requirements}") from error


def derives_from(env: Any, package: str, name: str) -> bool:
    """`isinstance`, without importing the package."""
    return any(
        kind.__name__ == name and kind.__module__.partition(".")[0] == package
        for kind in type(env).__mro__
    )
