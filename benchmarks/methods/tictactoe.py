"""Exact scores at tic-tac-toe, by going through every position.

A board is nine cells in PettingZoo's order: 0 where empty, 1 for X, who starts, and 2 for O.
"""

import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

Board = tuple[int, ...]
Strategy = Callable[[Board], Sequence[int]]
"""The moves among which a player chooses uniformly."""

EMPTY: Board = (0,) * 9
_LINES = (0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)


def mover(board: Board) -> int:
    return 1 if board.count(0) % 2 else 2


def after(board: Board, move: int) -> Board:
    return (*board[:move], mover(board), *board[move + 1 :])


def result(board: Board) -> int | None:
    """X's reward, if the game is over."""
    for a, b, c in _LINES:
        if board[a] and board[a] == board[b] == board[c]:
            return 1 if board[a] == 1 else -1
    return None if 0 in board else 0


def uniform(board: Board) -> list[int]:
    return [cell for cell, mark in enumerate(board) if not mark]


def best_response(to: Strategy | None) -> Strategy:
    """All the best moves against a strategy, or with `None` against itself, which is minimax."""

    @functools.cache
    def value(board: Board, seat: int) -> Fraction:
        if (reward := result(board)) is not None:
            return Fraction(reward if seat == 1 else -reward)
        moves = (to if to and mover(board) != seat else best)(board)
        return sum(value(after(board, move), seat) for move in moves) / Fraction(len(moves))

    @functools.cache
    def best(board: Board) -> list[int]:
        values = {move: value(after(board, move), mover(board)) for move in uniform(board)}
        return [move for move, x in values.items() if x == max(values.values())]

    return best


minimax = best_response(None)


def chances(x: Strategy, o: Strategy) -> Any:
    """The probabilities that X wins, of a draw, and that O wins."""

    @functools.cache
    def of(board: Board) -> Any:
        if (reward := result(board)) is not None:
            return np.array([Fraction(reward == outcome) for outcome in (1, 0, -1)])
        moves = (x if mover(board) == 1 else o)(board)
        return sum(of(after(board, move)) for move in moves) / len(moves)

    return of(EMPTY)


def greedy(policy: Any) -> Strategy:
    """The strategy of a policy for PettingZoo's observations."""

    @functools.cache
    def moves(board: Board) -> list[int]:
        cells, own = np.array(board), mover(board)
        planes = np.stack([cells == own, cells == 3 - own], -1).reshape(3, 3, 2)
        return [int(policy.act({"observation": planes, "action_mask": cells == 0}))]

    return moves


def scores(x: Strategy, o: Strategy) -> tuple[float, float, float]:
    """Mean rewards against uniform play as X and as O, and the share drawn against minimax."""
    as_x, as_o = chances(x, uniform), chances(uniform, o)
    draws = (chances(x, minimax)[1] + chances(minimax, o)[1]) / 2
    return float(as_x[0] - as_x[2]), float(as_o[2] - as_o[0]), float(draws)
