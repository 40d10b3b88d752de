"""A map of walls and floor, and the exact dynamics of walking on it. It imports no JAX."""

import operator
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from upslope.config.convert import convert
from upslope.core.errors import UpslopeError, brief

FOUR_ROOMS = """
#############
#.....#....G#
#.....#.....#
#...........#
#.....#.....#
#.....#.....#
##.####.....#
#.....###.###
#.....#.....#
#.....#.....#
#...........#
#S....#.....#
#############
"""

MOST_CELLS = 10_000
"""The most cells in a map, walls included."""
MOST_EXACT_CELLS = 2_500
"""The most free cells for which a dense transition matrix is built."""
STEPS = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])
"""What up, right, down and left add to a row and a column."""

Cell = tuple[int, int]
Slip = Literal["sutton", "bacon"] | None

_MOST_CHARACTERS = 100 * MOST_CELLS
_WALLS, _FLOOR = "#XW", ". SG"


@dataclass(frozen=True, eq=False)
class Grid:
    """Cells are (row, column) from 0. A state is a free cell's number, in reading order."""

    walls: NDArray[np.bool_]
    start: Cell | None = None
    goal: Cell | None = None

    @classmethod
    def parse(cls, text: str) -> "Grid":
        """Read a map: # for a wall, . or a space for floor, S for the start and G for the goal."""
        lines = _lines(text)
        marks: dict[str, Cell] = {}
        for row, (number, indent, line) in enumerate(lines):
            for column, character in enumerate(line):
                where, mark = f"line {number}, column {indent + column + 1}", character.upper()
                if mark not in {*_WALLS, *_FLOOR}:
                    raise UpslopeError(
                        f"The map has {character!r} at {where}. Write # for a wall, . for floor, "
                        "S for the start and G for the goal."
                        + " A file's name must end in .txt or .map."
                        * (len(lines) == 1)
                    )
                if mark in "SG" and marks.setdefault(mark, (row, column)) != (row, column):
                    raise UpslopeError(f"The map has a second {mark} at {where}. Keep one.")
        walls = np.array([[x.upper() in _WALLS for x in line] for *_, line in lines])
        grid = cls(walls, marks.get("S"), marks.get("G"))
        if grid.size < 2:
            raise UpslopeError("A map needs at least two free cells.")
        # The odd cell out is in the smaller part, unless the start says which part counts.
        reached = grid.distances(grid.state(grid.start) if grid.start else 0) >= 0
        if not reached.all():
            is_stray = reached if not grid.start and 2 * reached.sum() < grid.size else ~reached
            row, column = grid.cells[is_stray][0]
            raise UpslopeError(
                f"The map's cell at line {lines[row][0]}, column {lines[row][1] + column + 1} is "
                "unreachable. Open a way to it, or make it a wall."
            )
        return grid

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Grid":
        """Read a map from a text file."""
        try:
            with Path(path).expanduser().open("rb") as file:
                content = file.read(4 * _MOST_CHARACTERS)
        except OSError as error:
            raise UpslopeError(f"Cannot read the map {path}: {error.strerror}.") from None
        try:
            return cls.parse(content.decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise UpslopeError(f"{path} is not UTF-8 text. Save the file as UTF-8.") from None
        except UpslopeError as error:
            raise UpslopeError(f"{path}: {error}") from None

    def __str__(self) -> str:
        characters = np.where(self.walls, "#", ".")
        for mark, cell in (("S", self.start), ("G", self.goal)):
            if cell:
                characters[cell] = mark
        return "".join(f"{''.join(row)}\n" for row in characters)

    @cached_property
    def cells(self) -> NDArray[np.intp]:
        """Each state's row and column [states, 2]."""
        return np.argwhere(~self.walls)

    @property
    def size(self) -> int:
        """The number of states."""
        return len(self.cells)

    @cached_property
    def moves(self) -> NDArray[np.intp]:
        """Where each direction leads [states, 4]. A blocked move stays put."""
        states = np.pad(self.drawn(np.arange(self.size), -1), 1, constant_values=-1)
        rows, columns = np.moveaxis(self.cells[:, None] + STEPS[None] + 1, -1, 0)
        found = states[rows, columns]
        return np.where(found < 0, np.arange(self.size)[:, None], found)

    def state(self, cell: Any) -> int:
        """The number of a free cell."""
        try:
            row, column = map(operator.index, cell)
        except (TypeError, ValueError):
            raise UpslopeError(f"A cell is (row, column), not {brief(cell)}.") from None
        height, width = self.walls.shape
        if not (0 <= row < height and 0 <= column < width) or self.walls[row, column]:
            raise UpslopeError(
                f"({row}, {column}) is not a free cell of this {height} x {width} map. Rows and "
                "columns count from 0."
            )
        return int(np.count_nonzero(~self.walls.ravel()[: row * width + column]))

    def drawn(self, values: Any, wall: float = np.nan) -> NDArray[Any]:
        """One value per state, laid out as the map."""
        if np.shape(values) != (self.size,):
            raise UpslopeError(f"Give {self.size} values, one per state, not {np.shape(values)}.")
        picture = np.full(self.walls.shape, wall, np.result_type(np.asarray(values), wall))
        picture[~self.walls] = values
        return picture

    def distances(self, state: int) -> NDArray[np.int64]:
        """The fewest moves between a state and each other, or -1."""
        if not (isinstance(state, int | np.integer) and 0 <= state < self.size):
            raise UpslopeError(f"A state is from 0 to {self.size - 1}, not {brief(state)}.")
        distances, frontier = np.full(self.size, -1), np.array([state])
        while frontier.size:
            distances[frontier] = distances.max() + 1
            frontier = np.unique(self.moves[frontier])
            frontier = frontier[distances[frontier] < 0]
        return distances

    def chances(self, slip: Slip = None) -> NDArray[np.float64]:
        """The probability that an action tries each direction [states, actions, 4]."""
        intended = np.broadcast_to(np.eye(4), (self.size, 4, 4))
        is_free = self.moves != np.arange(self.size)[:, None]
        otherwise = {
            None: intended,
            "sutton": (1 - intended) / 3,
            "bacon": (is_free / is_free.sum(axis=1, keepdims=True))[:, None],
        }[convert(slip, Slip, "slip")]
        return np.asarray(intended + (otherwise - intended) / 3)

    def transitions(self, slip: Slip = None) -> NDArray[np.float64]:
        """The probability of each next state [states, actions, states], ignoring goals."""
        if self.size > MOST_EXACT_CELLS:
            raise UpslopeError(
                f"A matrix of transitions is limited to {MOST_EXACT_CELLS:,} free cells, and this "
                f"map has {self.size:,}. Use a smaller one."
            )
        return np.asarray(self.chances(slip) @ np.eye(self.size)[self.moves])


def _lines(text: Any) -> list[tuple[int, int, str]]:
    """Each line that is not blank: its number from 1, its indent, and the rest."""
    if not isinstance(text, str):
        raise UpslopeError(f"A map is one text with a line for each row, not {brief(text)}.")
    numbered = enumerate(text[: _MOST_CHARACTERS + 1].removeprefix("\ufeff").splitlines(), 1)
    lines = [(i, len(x) - len(x.lstrip()), x.strip()) for i, x in numbered if x.strip()]
    if len(text) > _MOST_CHARACTERS or sum(len(line) for *_, line in lines) > MOST_CELLS:
        raise UpslopeError(f"A map may have at most {MOST_CELLS:,} cells. Use a smaller one.")
    if not lines:
        raise UpslopeError("The map is empty. Draw it with # for walls and . for floor.")
    widths = [len(line) for *_, line in lines]
    width = max(dict.fromkeys(widths), key=widths.count)
    for number, indent, line in lines:
        if len(line) != width:
            raise UpslopeError(
                f"The map is ragged at line {number}, column {indent + min(len(line), width) + 1}: "
                f"that line is {len(line)} wide and others are {width}. Spaces at a line's ends do "
                "not count, so write floor there as a dot."
            )
    return lines
