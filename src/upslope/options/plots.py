"""Pictures of a gridworld's directions, its options, and predictions of its next frames."""

import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from upslope.core.errors import UpslopeError, brief
from upslope.core.extras import import_extra
from upslope.core.spaces import Spaces
from upslope.envs.grid import STEPS
from upslope.envs.grid_task import GridTask
from upslope.inference.policy import Policy, parts_of
from upslope.io import container
from upslope.options import exact
from upslope.options.learned import LearnedFeatures, LearnedOptions

_ACTIONS = "up", "right", "down", "left"
_WALL, _INCHES, _COLUMNS, _FRAMES = "#3a3a3a", 2.5, 4, 4
_MOST_OPTIONS = 64


class _Panel(NamedTuple):
    title: str
    values: NDArray[Any]
    """One for each state, from -1 or 0 to 1."""
    colours: str
    actions: NDArray[Any] | None = None
    """One for each state, or -1 for none."""


def draw(
    env: GridTask,
    out: str | os.PathLike[str],
    *,
    policy: Policy | None = None,
    features: LearnedFeatures | None = None,
    count: int | None = None,
) -> list[Path]:
    """Write PNG files into the folder `out`, and list them.

    Without a `policy`, they show the map's exact eigenvectors and its first `count` eigenoptions,
    by default 8. With one, they show what it learned. Frames need an eigenoption-critic's policy,
    or `features`.
    """
    require_matplotlib()
    if not isinstance(env, GridTask):
        raise UpslopeError(f"env must be a GridWorld(...), not {brief(env)}.")
    if policy is None:
        pictures = _exact(env, min(8, 2 * env.grid.size - 2) if count is None else count)
    elif count is not None:
        raise UpslopeError("count is for a map's own eigenoptions. A policy's are all drawn.")
    else:
        learned, spaces = LearnedOptions(policy), Spaces.of(env.observation_space, env.action_space)
        parts_of(policy).agent.spaces.require_match(spaces, "The policy")
        pictures, features = _learned(env, learned), features or learned.features
    if features:
        pictures["frames"] = "Next frames, predicted and actual", _frames(env, features)
    paths = [Path(out).expanduser() / f"{name}.png" for name in pictures]
    for path, (title, panels) in zip(paths, pictures.values(), strict=True):
        figure = _figure(env, title, panels)
        with container.atomic_write(path) as file:
            figure.savefig(file, format="png", dpi=100, metadata={"Software": None})
    return paths


def require_matplotlib() -> Any:
    """Import matplotlib, or raise an error that says how to install it."""
    import_extra("matplotlib.figure", "report", "Drawing")
    return sys.modules["matplotlib"]


def _exact(env: GridTask, count: int) -> dict[str, tuple[str, list[_Panel]]]:
    transitions = env.transitions()
    directions = exact.directions(exact.successor_matrix(transitions), count)
    if len(directions) > _MOST_OPTIONS:
        raise UpslopeError(f"At most {_MOST_OPTIONS} options are drawn, not {count}.")
    actions, stops, _ = exact.eigenoptions(transitions, directions)
    names = [f"{'+-'[i % 2]}v{i // 2 + 1}" for i in range(len(directions))]
    heat = [_heat(name[1:], x) for name, x in zip(names[::2], directions[::2], strict=True)]
    title = "Eigenoptions, which stop in the red cells"
    return {
        "eigenvectors": ("Eigenvectors of the successor representation. Red is positive", heat),
        "options": (title, _policies(names, np.where(stops, -1, actions), stops)),
    }


def _learned(env: GridTask, options: LearnedOptions) -> dict[str, tuple[str, list[_Panel]]]:
    obs = env.observations()
    stops = options.stop_chances(obs).T
    names = [f"option {i}" for i in range(len(stops))]
    title = f"Greedy actions, redder with the termination probability ({stops.min():.2f} to "
    title += f"{stops.max():.2f})"
    values = options.values(obs).T[: len(stops)]
    scaled = (values - values.min()) / (np.ptp(values) or 1)
    pictures = {
        "options": (title, _policies(names, options.actions(obs).T, stops)),
        "values": (
            f"Each option's value, from {values.min():.2f} (dark) to {values.max():.2f} (light)",
            [_Panel(*pair, "viridis") for pair in zip(names, scaled, strict=True)],
        ),
    }
    if options.features and options.directions is not None:
        heights = options.directions[::2] @ options.features.features(obs).T
        heat = [
            _heat(f"{2 * i} seeks red, {2 * i + 1} blue", x - x.mean())
            for i, x in enumerate(heights)
        ]
        pictures["eigenvectors"] = "Features along each learned direction", heat
    return pictures


def _heat(title: str, values: NDArray[Any]) -> _Panel:
    return _Panel(title, 0.5 + 0.5 * values / (abs(values).max() or 1), "RdBu_r")


def _policies(names: Sequence[str], actions: NDArray[Any], stops: NDArray[Any]) -> list[_Panel]:
    rows = zip(names, stops, actions, strict=True)
    return [_Panel(name, 0.7 * stop, "Reds", action) for name, stop, action in rows]


def _frames(env: GridTask, features: LearnedFeatures) -> list[_Panel]:
    """Each panel holds how much of each cell's own frame a frame is made of."""
    grid, obs = env.grid, env.observations()
    states = np.linspace(0, grid.size - 1, _FRAMES + 2).round().astype(int)[1:-1]
    turns = (np.arange(_FRAMES)[:, None] + np.arange(4)) % 4
    is_open = np.take_along_axis(grid.moves[states], turns, 1) != states[:, None]
    actions, frames = turns[np.arange(_FRAMES), is_open.argmax(axis=1)], features.frame(obs)
    predicted = features.predict(obs[states], actions)
    actual = env.transitions()[states, actions]
    if env.observation == "coordinates":  # A point between cells is shared among the nearest.
        place = np.linalg.lstsq(np.c_[frames, np.ones(grid.size)], grid.cells)[0]
        points = np.c_[predicted, np.ones(_FRAMES)] @ place
        shares = (1 - abs(points[:, None] - grid.cells[None])).clip(min=0).prod(axis=-1)
    else:
        entries = frames if env.observation == "one_hot" else frames[:, ~grid.walls.ravel()]
        shown = predicted if env.observation == "one_hot" else predicted[:, ~grid.walls.ravel()]
        absent = np.roll(entries, 1, axis=0).diagonal()
        span = entries.diagonal() - absent
        shares = (shown - absent) / np.where(span == 0, np.inf, span)
    panels = []
    for label, table in (("Predicted", shares), ("Actual", actual)):
        for state, action, values in zip(states, actions, table, strict=True):
            row, column = grid.cells[state]
            title = f"{label}: {_ACTIONS[action]} from ({row}, {column})"
            arrow = np.where(np.arange(grid.size) == state, action, -1)
            panels.append(_Panel(title, 0.6 * values, "Blues", arrow))
    return panels


def _figure(env: GridTask, title: str, panels: Sequence[_Panel]) -> Any:
    matplotlib, grid = require_matplotlib(), env.grid
    columns, (height, width) = min(len(panels), _COLUMNS), grid.walls.shape
    rows, side = math.ceil(len(panels) / columns), _INCHES * max(1, max(height, width) / 25)
    size = max(columns * side, 2 * _INCHES), rows * (side * min(height / width, 1.5) + 0.3) + 0.4
    figure = matplotlib.figure.Figure(size, layout="constrained")
    figure.suptitle(title)
    for index, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, index, xticks=[], yticks=[])
        colours = matplotlib.colormaps[panel.colours].with_extremes(bad=_WALL)
        axes.imshow(grid.drawn(panel.values), cmap=colours, vmin=0, vmax=1)
        axes.set_title(panel.title, fontsize=10)
        for mark, (row, column) in env.landmarks():
            box = {"boxstyle": "square,pad=0.05", "color": "white", "alpha": 0.8}
            axes.text(column, row, mark, ha="center", va="center", size=8, weight="bold", bbox=box)
        if panel.actions is not None:
            acts = panel.actions >= 0
            (y, x), (down, right) = grid.cells[acts].T, 0.7 * STEPS[panel.actions[acts]].T
            how = {"angles": "xy", "scale_units": "xy", "units": "xy", "scale": 1, "width": 0.09}
            axes.quiver(x, y, right, down, pivot="middle", **how)
    return figure
