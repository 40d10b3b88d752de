"""Multi-agent games, with the default settings. The exit code is 1 if a bound is missed."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import pettingzoo

import upslope as up
from benchmarks.harness.parts import run_parts
from benchmarks.methods import tictactoe
from benchmarks.results import record

SEEDS, GAMES = 3, 1_000
TIC_TAC_TOE, CONNECT_FOUR = "classic/tictactoe-v3", "pgx/connect_four"
SPREAD, SPEAKER = "mpe2:mpe/simple_spread-v4", "mpe2:mpe/simple_speaker_listener-v4"


def trained(env: Any, steps: float, agent: Any = "auto", **options: Any) -> up.Run:
    return up.train(agent, env, steps=steps, seeds=SEEDS, progress=False, **options)


def recorded(task: str, measure: str, values: Sequence[float], control: str, form: str) -> float:
    record("games", task, measure, ", ".join(format(x, form) for x in values), control)
    return float(np.median(values))


class BothSeats(gym.Env[Any, Any]):
    """The control: each mover is paid its own reward in one stream, so nobody sees a loss."""

    def __init__(self) -> None:
        self.game = pettingzoo.make("aec", TIC_TAC_TOE)
        self.observation_space = self.game.observation_space("player_1")
        self.action_space = self.game.action_space("player_1")

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.game.reset(seed, options)
        return self.game.last()[0], {}

    def step(self, action: Any) -> Any:
        mover = self.game.agent_selection
        self.game.step(action)
        obs, _, terminated, truncated, _ = self.game.last()
        return obs, self.game.rewards[mover], terminated, truncated, {}


def tic_tac_toe() -> bool:
    def scores(*seats: up.Policy) -> Sequence[float]:
        return tictactoe.scores(*map(tictactoe.greedy, seats))

    run = trained(TIC_TAC_TOE, 500_000)
    control = trained(BothSeats, 500_000, run.policy.agent.changed(num_envs=None))
    ours = np.array([scores(*x.agents.values()) for x in run.policies])
    theirs = np.median([scores(x, x) for x in control.policies], axis=0)
    titles = "Mean reward as X against uniform play", "As O", "Draws against minimax"
    medians = [
        recorded("Tic-tac-toe, 500,000", title, x, f"One stream: {y:.3f}", ".3f")
        for title, x, y in zip(titles, ours.T, theirs, strict=True)
    ]
    bounds = np.array([0.9, 0.7, 0.95])
    return bool((medians >= bounds).all() and (theirs < bounds).any())


def wins(ours: Any, theirs: Any, **options: Any) -> float:
    """The share of games of connect four that `ours` wins, over both seats."""
    shares = []
    for seat, other in ("player_0", "player_1"), ("player_1", "player_0"):
        players = {seat: ours, other: theirs}
        result = up.evaluate(players, CONNECT_FOUR, episodes=GAMES, compiled=True, **options)
        shares.append(result.agents[seat].wins)
    return float(np.mean(shares))


def connect_four() -> bool:
    steps, task, early = 2_000_000, "Connect four, 2,000,000", {}

    def keep(row: Any) -> None:
        if row["steps"] >= steps / 4 and row["seed"] not in early:
            early[row["seed"]] = row.policy

    policies = trained(CONNECT_FOUR, steps, callback=keep).policies
    shares, level = [wins(x, "random") for x in policies], f"Random: {wins('random', 'random'):.1%}"
    beats_random = recorded(task, "Wins against uniform play", shares, level, ".1%") >= 0.95
    pairs = list(zip(policies, early.values(), strict=True))
    shares = [wins(x, y, opening_moves=4) for x, y in pairs]
    level = np.median([wins(y, x, opening_moves=4) for x, y in pairs])
    title = "Wins against its policy from a quarter of the way"
    return recorded(task, title, shares, f"Losses: {level:.1%}", ".1%") > 0.5 and beats_random


def particles(env: str, task: str, steps: int, *, is_central: bool) -> tuple[float, float]:
    """The median return of an agent, and that of random play."""
    agent = up.preset("auto", env, critic_only=["state"]) if is_central else "auto"
    returns = [up.evaluate(x, env, episodes=300).mean for x in trained(env, steps, agent).policies]
    level = up.evaluate("random", env, episodes=300).mean
    title = "Return of each agent" + ", with a central critic" * is_central
    return recorded(f"`{task}`, {steps:,}", title, returns, f"Random: {level:.1f}", ".1f"), level


def spread(*, is_central: bool) -> Callable[[], bool]:
    return lambda: particles(SPREAD, "simple_spread", 1_000_000, is_central=is_central)[0] >= -20


def speaker() -> bool:
    ours, level = particles(SPEAKER, "simple_speaker_listener", 500_000, is_central=False)
    return ours > level


if __name__ == "__main__":
    parts = {part.__name__: part for part in (tic_tac_toe, connect_four, speaker)}
    parts |= {"spread": spread(is_central=False), "spread_central": spread(is_central=True)}
    sys.exit(run_parts(__doc__, parts))
