"""Minari's data sets."""

import contextlib
import re
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from upslope.core.errors import UpslopeError
from upslope.core.extras import import_extra
from upslope.core.leaf import Leaf
from upslope.core.masks import MaskLayout, mask_in
from upslope.core.spaces import Spaces
from upslope.data.rows import Episodes, Rows, episodes_of, require_memory
from upslope.data.table_files import TABLE_SUFFIXES
from upslope.data.trajectory import flattened_info
from upslope.io import container

PREFIX, _METADATA = "minari:", "metadata.json"
_HAS_REWARDS, _LAST_REWARDS = "has_rewards", "last_rewards"
"""Our keys in the metadata. A table's last row may have a reward and start no transition."""
_ID = r"(\w[-\w]*/)*[-\w]+-v\d+"


def _imported(module: str = "") -> Any:
    return import_extra(f"minari{module}", "minari", "Minari's format")


def folder_of(source: str | Path) -> Path | None:
    """The folder with a data set's files, if the source is an id or such a path."""
    if not str(source).startswith(PREFIX):
        path = container.path_at(source)
        return next((x for x in (path / "data", path) if (x / _METADATA).is_file()), None)
    if not re.fullmatch(_ID, name := str(source).removeprefix(PREFIX)):
        raise UpslopeError(f"{name!r} is no Minari id, which is like D4RL/pen/human-v2.")
    root = _imported(".storage.datasets_root_dir").get_dataset_path(name)
    if not (root / "data" / _METADATA).is_file():
        raise UpslopeError(f"There is no Minari data set in {root}. Run: minari download {name}")
    return Path(root, "data")


def read_episodes(folder: Path, title: str) -> Episodes:
    """Read a Minari folder. It must record its spaces, since its environment is never made."""
    storage = _imported(".dataset.minari_storage").MinariStorage
    try:
        metadata = storage.read_raw_metadata(folder)
        if not {"observation_space", "action_space"} <= metadata.keys():
            raise UpslopeError(
                "it does not record its spaces, and finding them would import the environment "
                "that it names. Add observation_space and action_space to its metadata.json."
            )
        stored = storage.read(folder)
        spaces = Spaces.of(stored.observation_space, stored.action_space, None)
        require_memory(stored.total_steps * sum(x.stored_bytes for x in spaces), "it")
        episodes = stored.get_episodes(range(stored.total_episodes))
        parts = [_rows(spaces, x) for x in episodes if len(x["rewards"])]
        if not parts:
            raise UpslopeError("it holds no episode.")
        keys = set.intersection(*({*x.info} for x in parts))
        parts = [x._replace(info={key: x.info[key] for key in keys}) for x in parts]
        rows = jax.tree.map(lambda *x: np.concatenate(x), *parts)
    except UpslopeError as error:
        raise UpslopeError(f"Cannot read {title}: {error}") from None
    except ImportError as error:
        raise UpslopeError(f"{error}. Install it with: pip install 'upslope[minari]'") from None
    except Exception as error:
        raise UpslopeError(f"{title} is damaged: {error!r:.200}.") from error
    starts = np.append(0, np.flatnonzero(rows.is_last) + 1)

    def where(field: str, leaf: Leaf | None, _: int, row: int) -> str:
        episode = np.searchsorted(starts, row, "right") - 1
        step = row - starts[episode] + (field == "next_obs")
        return f"{title}, episode {episode}, step {step}, {leaf.name if leaf else field}"

    rows = rows if metadata.get(_HAS_REWARDS, True) else rows._replace(reward=None)
    found = episodes_of(spaces, rows, where)
    if np.shape(last := metadata.get(_LAST_REWARDS)) == (len(parts),):
        found.steps.reward[~found.steps.acted] = last
    return found


def _rows(spaces: Spaces, episode: dict[str, Any]) -> Rows:
    count, infos = len(episode["rewards"]), episode["infos"] or {}
    obs = spaces.observation.map(lambda _, x: np.asarray(x), episode["observations"])
    mask = MaskLayout(spaces.action).read(mask_in(infos, obs), (count + 1,))
    is_last, arrays = (
        np.arange(count) == count - 1,
        jax.tree.map(np.asarray, dict(flattened_info(infos))),
    )
    info = {
        key: x[-count:].astype(np.float32)
        for key, x in arrays.items()
        if np.shape(x) in ((count,), (count + 1,))
        and getattr(x, "dtype", np.dtype("O")).kind in "biuf"
        if np.isfinite(x[-count:].astype(np.float32)).all()
    }
    return Rows(
        jax.tree.map(lambda x: x[:-1], obs),
        spaces.action.map(lambda _, x: np.asarray(x), episode["actions"]),
        np.asarray(episode["rewards"], np.float64),
        is_last & bool(episode["terminations"][-1]),
        is_last,
        mask[:-1],
        jax.tree.map(lambda x: x[count:], obs),
        mask[count:],
        info,
    )


def write_episodes(episodes: Episodes, path: Path) -> None:
    """Write a new Minari folder, whole or not at all. Images are stored without JPEG."""
    minari, (spaces, steps, has_rewards) = _imported(), episodes
    require_free(path)
    layout, starts = MaskLayout(spaces.action), np.flatnonzero(steps.first)
    infos = {key: np.where(steps.first, 0, np.roll(x, 1)) for key, x in steps.info.items()}
    if not steps.mask.all():
        spans = [layout.slices[x] for x in spaces.action.declared_leaves if x in layout.slices]
        infos["action_mask"] = np.hstack([steps.mask[:, x] for x in spans]).astype(np.int8)
    obs = spaces.observation.map(
        lambda x, y: y if y.dtype.kind == "f" else y.astype(x.dtype), steps.obs
    )
    done = spaces.action.to_env(steps.action), steps.reward, steps.terminated, steps.truncated

    def buffer(start: Any, stop: Any) -> Any:
        seen, info = jax.tree.map(lambda x: x[start:stop], (obs, infos))
        rest = jax.tree.map(lambda x: x[start : stop - 1], done)
        return _imported(".data_collector").EpisodeBuffer(None, None, None, seen, *rest, info)

    bounds = zip(starts, [*starts[1:], len(steps.first)], strict=True)
    name = path.name if re.fullmatch(_ID, path.name) else "data-v0"
    with container.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            container.PARTIAL_SUFFIX, ".", path.absolute().parent
        ) as partial:
            stored = _imported(".dataset.minari_storage").MinariStorage.new(
                Path(partial, "data"), *(x.gym for x in spaces), jpeg_encoding=False
            )
            stored.update_metadata(
                {
                    "dataset_id": name,
                    "minari_version": minari.__version__,
                    _HAS_REWARDS: has_rewards,
                }
            )
            if (last := steps.reward[~steps.acted & ~steps.first]).any():
                stored.update_metadata({_LAST_REWARDS: last.tolist()})
            stored.update_episodes(buffer(*x) for x in bounds if x[1] - x[0] > 1)
            path.mkdir(exist_ok=True)
            Path(partial, "data").rename(path / "data")


def require_free(path: Path) -> None:
    """Raise unless a data set can be written there without replacing anything."""
    _imported()
    if path.suffix.lower() in TABLE_SUFFIXES:
        raise UpslopeError(
            f"A data set is saved as a folder in Minari's format, not as {path.name}."
        )
    with contextlib.suppress(FileNotFoundError):
        if path.is_file() or any(path.iterdir()):
            raise UpslopeError(f"{path} already exists. Choose another folder.")
