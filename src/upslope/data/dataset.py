"""`Dataset`: logged episodes to learn from."""

import contextlib
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import jax
import numpy as np
from numpy.typing import NDArray

from upslope.core import offsets
from upslope.core.errors import MisfitError, UpslopeError, UpslopeWarning, brief
from upslope.core.observation_keys import ObservationKeys, key_of, nodes
from upslope.core.spaces import Spaces
from upslope.core.transitions import LoggedSteps
from upslope.data import minari_format, run_copy, tables, trajectory
from upslope.data.rows import Episodes
from upslope.data.table_files import TABLE_SUFFIXES
from upslope.envs.spec import resolve
from upslope.io import container

_RUN_COPY = ".safetensors"
_SPREADSHEETS = ".xlsx", ".xls", ".ods"
_OFFSET_ROWS = 1_024


class Dataset:
    """Logged episodes, from `Dataset.read` or `collect`. `len(data)` counts transitions."""

    def __init__(self, episodes: Episodes) -> None:
        if not isinstance(episodes, Episodes):
            raise UpslopeError("Make a Dataset with up.Dataset.read(...) or up.collect(...).")
        self._episodes = episodes

    @classmethod
    def read(
        cls,
        source: Any,
        *,
        env: Any = None,
        env_kwargs: Mapping[str, Any] | None = None,
        observation_space: gym.Space[Any] | None = None,
        action_space: gym.Space[Any] | None = None,
        **columns: Any,
    ) -> "Dataset":
        """Read and check logs. Nothing that a file names is imported.

        Args:
            source: A CSV or Parquet file, a DataFrame, a `Trajectory`, "minari:ID", or a folder
                in Minari's format.
            env: An environment that has the spaces. It is not stepped. Minari's data need none.
            env_kwargs: Its arguments.
            observation_space: In place of `env`. A table's default is a real number per column.
            action_space: In place of `env`.
            **columns: For a table, what its columns hold: `obs`, `action`, and any of `reward`,
                `episode`, `order`, `ends`, `terminated`, `truncated`, `next_obs`, `mask`,
                `next_mask`, `info`, `probability` and `decimal`.
        """
        spaces = _spaces_from(env, env_kwargs, observation_space, action_space)
        if not is_table(source):
            return _read_non_table(source, spaces, columns)
        named = tables.Columns(**columns)
        if spaces[1] is None:
            raise UpslopeError(
                "A table does not say which actions are possible. Give env or action_space."
            )
        table = container.path_at(source) if isinstance(source, str | os.PathLike) else source
        data = cls(tables.read_episodes(table, named, *spaces))
        if message := time_limit_warning(data):
            warnings.warn(message, UpslopeWarning, stacklevel=2)
        return data

    @property
    def observation_space(self) -> gym.Space[Any]:
        """The observation space, less any part that is not made of arrays."""
        return self._episodes.spaces.observation.gym

    @property
    def action_space(self) -> gym.Space[Any]:
        """The action space."""
        return self._episodes.spaces.action.gym

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The transitions in each episode."""
        return self._episodes.sums(self._episodes.steps.acted).astype(np.int64)

    @property
    def returns(self) -> NDArray[np.float64] | None:
        """The sum of each episode's logged rewards, or `None` if there are no rewards."""
        episodes = self._episodes
        return episodes.sums(episodes.steps.reward) if episodes.has_rewards else None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a new folder in Minari's format."""
        minari_format.write_episodes(self._episodes, container.path_at(path))

    def __len__(self) -> int:
        return int(self._episodes.steps.acted.sum())

    def __repr__(self) -> str:
        return f"Dataset({len(self):,} transitions, {len(self.lengths):,} episodes)"


def contents_of(data: Dataset) -> Episodes:
    """What is inside a data set, for the rest of the package."""
    return data._episodes  # noqa: SLF001


def is_table(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return Path(source).suffix.lower() in TABLE_SUFFIXES
    return any(
        kind.__name__ == "DataFrame" and "pandas" in kind.__module__
        for kind in type(source).__mro__
    )


def names_data(value: Any) -> bool:
    """Whether what was given as an environment is data instead."""
    if not isinstance(value, str | os.PathLike):
        return isinstance(value, Dataset | trajectory.Trajectory) or is_table(value)
    if str(value).startswith(minari_format.PREFIX):
        return True
    with contextlib.suppress(OSError, RuntimeError, ValueError):  # A map's text is no path.
        is_file = Path(value).suffix.lower() in (*TABLE_SUFFIXES, _RUN_COPY, *_SPREADSHEETS)
        return is_file or bool(minari_format.folder_of(Path(value)))
    return False


def as_dataset(source: Any) -> Dataset:
    """A `Dataset`, or the one at a source that needs no more arguments."""
    return source if isinstance(source, Dataset) else Dataset.read(source)


def spaces_for(data: Dataset, keys: ObservationKeys) -> Spaces:
    """The spaces as an agent with these keys reads them, with any offsets."""
    known = {key_of(path) for path, _ in nodes(data.observation_space)}
    keys = ObservationKeys(tuple(x for x in keys.ignore if x in known), keys.sets)
    spaces = Spaces.of(data.observation_space, data.action_space, keys)
    obs = contents_of(data).steps.obs
    space = offsets.precise(spaces.observation)
    sample = space.map(lambda _, x: x[:: -(-len(x) // _OFFSET_ROWS)], obs)
    sample = space.map(lambda leaf, x: leaf.conform(x, (len(x),)), sample)
    return spaces._replace(observation=offsets.with_offsets(spaces.observation, [sample]))


def steps_for(data: Dataset, spaces: Spaces) -> LoggedSteps:
    """The episodes, with observations as these spaces store them. Raises if they do not fit."""
    _require_fit(data, spaces)
    steps = contents_of(data).steps
    obs = spaces.observation.map(lambda leaf, x: leaf.conform(x, (len(x),)), steps.obs)
    action = spaces.action.map(lambda _, x: x, steps.action)
    return LoggedSteps(*jax.tree.map(np.asarray, steps._replace(obs=obs, action=action)))


def looks_like_time_limit(lengths: NDArray[np.int64], terminated: NDArray[np.bool_]) -> bool:
    """Whether many episodes share the greatest length, and all of those are `terminated`."""
    longest = lengths == lengths.max()
    is_common = longest.sum() >= max(3, len(lengths) / 4) and lengths.max() > 2
    return bool(is_common and terminated[longest].all())


def time_limit_warning(data: Dataset) -> str | None:
    """A message if terminations look like a time limit."""
    episodes, lengths = contents_of(data), data.lengths
    terminated = episodes.sums(episodes.steps.terminated) > 0
    if not (episodes.has_rewards and looks_like_time_limit(lengths, terminated)):
        return None
    longest = lengths == lengths.max()
    return (
        f"{longest.sum():,} of {len(lengths):,} episodes are terminated at step "
        f"{lengths.max():,}, and none lasts longer. If that is a time limit which the observation "
        "does not show, read them as truncated, or values will be wrong."
    )


def _read_non_table(source: Any, spaces: tuple[Any, Any], columns: Mapping[str, Any]) -> Dataset:
    """Read any source but a table: a `Trajectory`, a Minari folder or a run's copy of its data."""
    if not names_data(source) or isinstance(source, Dataset):
        raise UpslopeError(
            f"{brief(source)} is no .csv, .tsv or .parquet file, folder in Minari's format, pandas "
            "DataFrame or Trajectory."
        )
    if str(source).lower().endswith(_SPREADSHEETS):
        raise UpslopeError(f"{source} is a spreadsheet. Save it as CSV UTF-8.")
    for name in columns:
        raise UpslopeError(
            f"Columns such as {name} describe a table, and this is none. Leave them out."
        )
    wanted = None if any(space is None for space in spaces) else Spaces.of(*spaces, None)
    if isinstance(source, trajectory.Trajectory):
        if wanted is None:
            raise UpslopeError("A Trajectory needs env, or observation_space and action_space.")
        return Dataset(trajectory.read_episodes(source, wanted))
    if folder := minari_format.folder_of(source):
        data = Dataset(minari_format.read_episodes(folder, str(source)))
    else:
        data = Dataset(run_copy.read_episodes(container.path_at(source)))
    if wanted:
        _require_fit(data, wanted)
    return data


def _require_fit(data: Dataset, spaces: Spaces) -> None:
    """Raise unless the data have these spaces, apart from extra observation keys."""
    own, read = contents_of(data).spaces, {leaf.path for leaf in spaces.observation.leaves}
    spare = tuple(key_of(x.path) for x in own.observation.leaves if x.path not in read)
    if len(spare) < len(own.observation.leaves):
        own = own._replace(observation=own.observation.without(spare))
    try:
        own.require_match(spaces, "The data set")
    except MisfitError as error:
        raise MisfitError(
            f"{error} Or read the data with env=, which gives them its spaces."
        ) from None


def _spaces_from(env: Any, kwargs: Any, observation: Any, action: Any) -> tuple[Any, Any]:
    if env is None:
        if kwargs:
            raise UpslopeError("env_kwargs need env. Give that too, or leave them out.")
        return observation, action
    if observation is not None or action is not None:
        raise UpslopeError("Give env, or observation_space and action_space, but not both.")
    with contextlib.closing(resolve(env, kwargs, False, None)) as spec:
        return spec.spaces.observation.gym, spec.spaces.action.gym
