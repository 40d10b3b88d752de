"""The table of adapters, which users can add to."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from upslope.core.errors import UpslopeError, brief, wrap_user_error
from upslope.envs.adapters import envpool, gymnax, jumanji, pgx, playground


class Adapter(NamedTuple):
    make: Callable[..., Any]
    accepts: Callable[[Any], bool] | None
    adapt: Callable[[Any], Any] | None


ADAPTERS: dict[str, Adapter] = {}


def register_adapter(
    prefix: str,
    make: Callable[..., Any],
    *,
    accepts: Callable[[Any], bool] | None = None,
    adapt: Callable[[Any], Any] | None = None,
) -> None:
    """Make a suite of environments known by ids of the form "prefix/name".

    Args:
        prefix: The ids' first part. An earlier adapter with that prefix is replaced.
        make: `make(name, **env_kwargs)` returns an environment, or an object for `adapt`.
        accepts: Whether an object is one of the suite's own, however it was made. It is asked
            about every environment.
        adapt: From such an object to a Gymnasium environment, single or vector, a `JaxEnv` or a
            game.
    """
    if not (isinstance(prefix, str) and re.fullmatch(r"[\w-]+", prefix)):
        raise UpslopeError(f'prefix must be one word, such as "lab", not {brief(prefix)}.')
    if not callable(make):
        raise UpslopeError(f"make must be a function of a name, not {brief(make)}.")
    if callable(accepts) != callable(adapt):
        raise UpslopeError("Give the functions accepts and adapt together, or neither.")
    if isinstance(accepts, type):
        raise UpslopeError(f"accepts must be a test: lambda x: isinstance(x, {accepts.__name__}).")
    ADAPTERS[prefix] = Adapter(make, accepts, adapt)


def factory_for_id(env_id: str) -> Callable[..., Any] | None:
    """What makes the environment of an id that starts with an adapter's prefix."""
    prefix, _, name = env_id.partition("/")
    is_ours = prefix in ADAPTERS and name and ".py:" not in name
    return partial(ADAPTERS[prefix].make, name) if is_ours else None


def adapter_of(env: Any) -> Callable[[Any], Any] | None:
    """The `adapt` that an object needs, if any. The latest adapter is asked first."""
    if isinstance(env, type):
        return None
    for prefix, (_, accepts, adapt) in reversed(ADAPTERS.items()):
        if accepts and adapt and _call(f"The adapter {prefix}'s accepts", accepts, env):
            return partial(_adapted, f"The adapter {prefix}", adapt)
    return None


def _adapted(who: str, adapt: Callable[[Any], Any], env: Any) -> Any:
    adapted = _call(who, adapt, env)
    if not (hasattr(adapted, "reset") and hasattr(adapted, "step")):
        raise UpslopeError(f"{who} must return an environment from adapt, not {brief(adapted)}.")
    return adapted


def _call(who: str, function: Callable[[Any], Any], env: Any) -> Any:
    try:
        return function(env)
    except Exception as error:
        raise wrap_user_error(who, error) from error


register_adapter("gymnax", gymnax.make, accepts=gymnax.accepts, adapt=gymnax.Gymnax)
register_adapter("pgx", pgx.make, accepts=pgx.accepts, adapt=pgx.Pgx)
register_adapter("jumanji", jumanji.make, accepts=jumanji.accepts, adapt=jumanji.Jumanji)
register_adapter("envpool", envpool.make, accepts=envpool.accepts, adapt=envpool.EnvPool)
register_adapter(
    "playground", playground.make, accepts=playground.accepts, adapt=playground.Playground
)
