"""A task on a map, in code that serves NumPy and JAX alike, and as a Gymnasium environment."""

import os
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from upslope.config.convert import convert
from upslope.core.errors import UpslopeError, brief, one_of, unknown_name
from upslope.envs.grid import FOUR_ROOMS, Cell, Grid, Slip

ID = "FourRooms-v0"
MAP_SUFFIXES = ".txt", ".map"

Observation = Literal["one_hot", "coordinates", "image"]

_MOST = 2**31 - 1
_WALL, _GOAL, _AGENT = 1, 2, 3


class Walker(NamedTuple):
    """The state of one gridworld."""

    state: Any
    time: Any
    stage: Any
    """Which of the goals is in place."""
    served: Any
    """The episodes or steps for which that goal has been in place."""


class GridTask:
    """Reach the goal, which pays 1 and ends the episode. Actions are up, right, down and left.

    Args:
        map: The map as text of several lines, a file's path, or a `Grid`.
        slip: `None`; "sutton", where each other direction has probability 1/9; or "bacon",
            where a third of all moves go to a random free neighbour.
        observation: "one_hot" over the free cells, "coordinates" or "image".
        start: A cell, or "random" for any but the goal. `None` is the map's S, or else random.
        goals: Cells that take turns; the last stays. `None` is the map's G, and `()` is no goal.
        goal_episodes: The episodes of one environment after which its goal moves.
        goal_steps: Or its steps. The goal then moves before the next episode.
        show_goal: Draw the goal in the image.
        time_limit: The steps after which an episode is truncated.
    """

    def __init__(
        self,
        map: str | os.PathLike[str] | Grid = FOUR_ROOMS,
        *,
        slip: Slip = None,
        observation: Observation = "one_hot",
        start: Cell | Literal["random"] | None = None,
        goals: Sequence[Cell] | None = None,
        goal_episodes: int | None = None,
        goal_steps: int | None = None,
        show_goal: bool = False,
        time_limit: int = 1_000,
        **others: Any,
    ) -> None:
        for name in others:
            raise unknown_name(
                "gridworld argument", name, ["map", *(GridTask.__init__.__kwdefaults__ or ())]
            )
        self.grid = grid = _grid_of(map)
        self.slip: Slip = convert(slip, Slip, "slip")
        self.observation: Observation = convert(observation, Observation, "observation")
        self.time_limit = _count(time_limit, "time_limit")
        self._show_goal = convert(show_goal, bool, "show_goal")
        if self._show_goal and self.observation != "image":
            raise UpslopeError("show_goal draws the goal in the image: add observation='image'.")
        self._goals = _goal_states(grid, goals)
        if (goal_episodes is not None) + (goal_steps is not None) != (len(self._goals) > 1):
            raise UpslopeError(
                "Goals that move need two or more goals, and one of goal_episodes and goal_steps."
            )
        self._by_steps = goal_steps is not None
        name, term = (
            ("goal_steps", goal_steps) if self._by_steps else ("goal_episodes", goal_episodes)
        )
        self._term = _MOST if term is None else _count(term, name)
        start = grid.start if start is None else start
        is_random = start is None or (isinstance(start, str) and start == "random")
        self._start = None if is_random else grid.state(start)
        if self._start in self._goals.tolist():
            raise UpslopeError(f"The start {start} is also a goal. Move one of them.")
        self._limits = grid.chances(self.slip).cumsum(axis=-1)[..., :-1].astype(np.float32)
        self.action_space: gym.Space[Any] = gym.spaces.Discrete(4)
        self.observation_space: gym.Space[Any] = {
            "one_hot": gym.spaces.MultiBinary(grid.size),
            "coordinates": gym.spaces.Box(0, np.array(grid.walls.shape, np.float32)),
            "image": gym.spaces.Box(0, _AGENT, (*grid.walls.shape, 1), np.uint8),
        }[self.observation]

    def transitions(self) -> NDArray[np.float64]:
        """The probability of each next state [states, actions, states], ignoring goals."""
        return self.grid.transitions(self.slip)

    def observations(self) -> NDArray[Any]:
        """What each state shows while the first goal is in place."""
        walkers = (Walker(state, 0, 0, 0) for state in range(self.grid.size))
        return np.array([self._observe(x, np) for x in walkers], self.observation_space.dtype)

    def landmarks(self) -> list[tuple[str, Cell]]:
        """S at a fixed start, and G at the goal or each goal's number at its cell."""
        marks = [str(i) for i in range(len(self._goals))] if len(self._goals) > 1 else ["G"]
        pairs = [
            ("S", -1 if self._start is None else self._start),
            *zip(marks, self._goals, strict=True),
        ]
        return [
            (mark, tuple(self.grid.cells[state].tolist())) for mark, state in pairs if state >= 0
        ]

    def _begin(self, before: Walker, draw: Any, xp: ModuleType) -> Walker:
        """The next episode, given a uniform draw."""
        is_due = before.served >= self._term
        stage = xp.minimum(before.stage + is_due, len(self._goals) - 1)
        goal = xp.asarray(self._goals)[stage]
        choices = self.grid.size - (goal >= 0)
        state = xp.minimum(xp.asarray(draw * choices).astype(np.int32), choices - 1)
        state = state + ((goal >= 0) & (state >= goal)) if self._start is None else self._start
        # Steps past the term count for the next goal, so that environments stay in step.
        return Walker(state, 0, stage, before.served - is_due * self._term)

    def _move(self, walker: Walker, action: Any, draw: Any, xp: ModuleType) -> tuple[Any, ...]:
        """The walker, then what Gymnasium's `step` gives."""
        direction = (draw >= xp.asarray(self._limits)[walker.state, action]).sum()
        state, time = xp.asarray(self.grid.moves)[walker.state, direction], walker.time + 1
        arrived, is_late = state == xp.asarray(self._goals)[walker.stage], time >= self.time_limit
        served = walker.served + (True if self._by_steps else arrived | is_late)
        walker = Walker(state, time, walker.stage, served)
        info = {"goal": walker.stage}
        return walker, self._observe(walker, xp), 1.0 * arrived, arrived, is_late, info

    def _observe(self, walker: Walker, xp: ModuleType) -> Any:
        if self.observation == "one_hot":
            return (xp.arange(self.grid.size) == walker.state).astype(np.int8)
        if self.observation == "coordinates":
            return xp.asarray(self.grid.cells, np.float32)[walker.state]
        states = xp.asarray(self.grid.drawn(np.arange(self.grid.size), -2))
        is_goal = self._show_goal & (states == xp.asarray(self._goals)[walker.stage])
        image = xp.where(states == walker.state, _AGENT, _GOAL * is_goal + _WALL * self.grid.walls)
        return image.astype(np.uint8)[..., None]


class GymGridWorld(GridTask, gym.Env[Any, Any]):
    """`GridWorld` for Gymnasium. A reset with a seed also puts the first goal back."""

    metadata = {"render_modes": ["ansi"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, *arguments: Any, render_mode: str | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if render_mode is not None:
            one_of("render_mode", render_mode, self.metadata["render_modes"])
        self.render_mode, self._walker = render_mode, Walker(0, 0, 0, 0)
        self._max_episode_steps = self.time_limit

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Start an episode: observation, info."""
        super().reset(seed=seed, options=options)
        before = self._walker if seed is None else Walker(0, 0, 0, 0)
        self._walker = self._begin(before, self.np_random.random(), np)
        return np.array(self._observe(self._walker, np)), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Take a step: observation, reward, terminated, truncated, info."""
        if action not in range(4):
            raise UpslopeError(f"An action is 0, 1, 2 or 3, not {brief(action)}.")
        self._walker, obs, reward, arrived, is_late, info = self._move(
            self._walker, int(action), self.np_random.random(), np
        )
        return np.array(obs), float(reward), bool(arrived), bool(is_late), info

    def render(self) -> Any:
        """The map as text, with A for the agent."""
        states, goal = np.arange(self.grid.size), self._goals[self._walker.stage]
        codes = np.where(states == self._walker.state, _AGENT, _GOAL * (states == goal))
        return "\n".join("".join(".#GA"[x] for x in row) for row in self.grid.drawn(codes, _WALL))


def is_map(name: Any) -> bool:
    """Whether the name of an environment is a map's file, or a map itself."""
    return isinstance(name, str) and ("\n" in name or name.lower().endswith(MAP_SUFFIXES))


def pinned(env: Any, kwargs: Any = None) -> tuple[Any, Any]:
    """An environment and its arguments with any map written out, as its file may change or move."""
    if isinstance(env, str) and env == ID and isinstance(kwargs, Mapping) and "map" in kwargs:
        return env, {**kwargs, "map": str(_grid_of(kwargs["map"]))}
    return str(_grid_of(env)) if is_map(env) else env, kwargs


def _grid_of(given: Any) -> Grid:
    if isinstance(given, Grid):
        return given
    is_name = isinstance(given, str) and "\n" not in given
    is_path = isinstance(given, os.PathLike) or (is_name and is_map(given))
    return Grid.read(given) if is_path else Grid.parse(given)


def _goal_states(grid: Grid, goals: Any) -> NDArray[np.int32]:
    """No goal is the state -1."""
    if goals is None:
        goals = [grid.goal] if grid.goal else []
    if not isinstance(goals, list | tuple | np.ndarray) or any(map(np.isscalar, goals)):
        raise UpslopeError(f"goals is a list of cells, as in [(1, 11)], not {brief(goals)}.")
    return np.array([grid.state(cell) for cell in goals] or [-1], np.int32)


def _count(value: Any, name: str) -> int:
    count: int = convert(value, int, name)
    if not 1 <= count <= _MOST // 2:
        raise UpslopeError(f"{name} must be from 1 to {_MOST // 2:,}, not {count}.")
    return count


if ID not in gym.registry:
    gym.register(ID, f"{__name__}:GymGridWorld")
