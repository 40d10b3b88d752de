"""A data set as a config or the command line describes it."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from upslope.config.convert import convert, plain_name
from upslope.core.errors import UpslopeError, brief
from upslope.data.dataset import Dataset, is_table

_SPACES = "observation_space", "action_space"


def described_data(source: Any, columns: Any, **spaces_from: Any) -> Dataset:
    """`Dataset.read` with a config's `columns`. Spaces among those override `spaces_from`."""
    if not isinstance(columns, Mapping | None):
        raise UpslopeError(
            f"columns must be like {{obs: [x, y], action: push}}, not {brief(columns)}."
        )
    given = {plain_name(name): x for name, x in (columns or {}).items()}
    for name in given.keys() & {"env", "env_kwargs", "source"}:
        raise UpslopeError(f"{name} does not belong in columns. Set it beside them.")
    if isinstance(source, Dataset):
        return source
    spaces = {name: _space(name, given.pop(name)) for name in _SPACES if name in given}
    return Dataset.read(source, **(spaces or (spaces_from if is_table(source) else {})), **given)


def _space(name: str, value: Any) -> gym.Space[Any]:
    """{n: 3} is a Discrete, {low: 0, high: 1} a Box, and any other mapping a Dict of such."""
    keys = set(value) if isinstance(value, Mapping) else set()
    try:
        if keys and all(isinstance(x, Mapping) for x in value.values()):
            return gym.spaces.Dict({str(key): _space(name, x) for key, x in value.items()})
        if keys == {"low", "high"}:
            bounds = (np.array(value[x], np.float32, ndmin=1) for x in ("low", "high"))
            low, high = map(np.array, np.broadcast_arrays(*bounds))
            return gym.spaces.Box(low, high)
        if keys in ({"n"}, {"n", "start"}):
            count, start = (convert(value.get(x, 0), int, x) for x in ("n", "start"))
            return gym.spaces.Discrete(count, start=start)
    except (AssertionError, TypeError, ValueError):
        pass
    raise UpslopeError(
        f"{name} must be like {{n: 3}} for choices, {{low: [0, 30], high: [1, 55]}} for numbers, "
        f"or a mapping of keys to such, not {brief(value)}."
    )
