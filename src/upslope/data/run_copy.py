"""The copy of a data set that a run's folder keeps."""

from pathlib import Path

import jax
import numpy as np

from upslope.core.transitions import LoggedSteps
from upslope.data.rows import Episodes, require_memory
from upslope.io import container, serialization
from upslope.io.saved_names import named_arrays


def write_episodes(episodes: Episodes, path: Path) -> None:
    header = {
        "spaces": serialization.record_spaces(episodes.spaces),
        "has_rewards": episodes.has_rewards,
        "info": list(episodes.steps.info),
    }
    container.save(path, "dataset", header, episodes.steps)


def read_episodes(path: Path) -> Episodes:
    require_memory(path.stat().st_size if path.exists() else 0, path)
    saved = container.read(path, "dataset")
    with container.header_errors(path):
        spaces = serialization.recall_spaces(saved.header["spaces"])
        obs, action = (space.map(lambda _: 0) for space in spaces)
        template = LoggedSteps(
            obs, 0, 0, 0, action, 0, 0, 0, dict.fromkeys(saved.header["info"], 0), {}
        )
        arrays = [np.asarray(saved.arrays[name].whole()) for name in named_arrays(template)]
        steps = jax.tree.unflatten(jax.tree.structure(template), arrays)
        return Episodes(spaces, steps, bool(saved.header["has_rewards"]))
