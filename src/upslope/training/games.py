"""What a run on a multi-agent game needs beyond one on a single agent's environment."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from upslope.core.errors import UpslopeError
from upslope.core.game import Game
from upslope.inference.policy_data import PolicyData
from upslope.logging.metrics import Row
from upslope.training.run_config import RunConfig

_COPY_PERIOD_STEPS = 50_000
"""For a run with a budget of minutes, whose total steps are not known."""


def copy_period_steps(config: RunConfig) -> int:
    """The steps between copies of the policy into self-play's pool of opponents."""
    self_play, steps = config.self_play, config.options.schedule_steps or config.options.steps
    if self_play and self_play.period_steps:
        return self_play.period_steps
    return math.ceil(steps / (2 * self_play.pool)) if self_play and steps else _COPY_PERIOD_STEPS


def check_game(config: RunConfig, game: Game | None) -> None:
    """Raise if a config asks for what a game, or the lack of one, rules out."""
    if game is None:
        if config.teams:
            raise UpslopeError("teams is for a multi-agent game, and this is none. Leave it out.")
        return
    if not game.teams:
        raise UpslopeError("Every agent is fixed, so none would learn. To play them, use evaluate.")
    if config.self_play and len(game.learners) < 2:
        raise UpslopeError("SelfPlay needs at least two learning agents, to play each other.")
    options = config.options
    refused = {
        "data": config.data is not None and "a data set holds the experience of one agent",
        "Devices": options.devices > 1 and "its rollouts are put together outside the device",
        "TensorBoard's details": options.tensorboard_details
        and "they follow one agent's networks. tensorboard=True logs the scalars",
    }
    for name, reason in refused.items():
        if reason:
            raise UpslopeError(f"A multi-agent game cannot take {name}: {reason}.")


def check_game_init(config: RunConfig, init: PolicyData) -> None:
    """A game starts only from a joint policy of its own teams and networks."""
    if not (config.game or init.game):
        return
    settings = config.agent.network_settings() | {"frame_stack": None}
    theirs = init.settings.network_settings() | {"frame_stack": None}
    if config.game != init.game or (config.agent.name, settings) != (init.settings.name, theirs):
        raise UpslopeError(
            "In a multi-agent game, init must be the joint policy of a run with the same agent, "
            "networks and teams, such as run.policy. A joint policy cannot start any other run."
        )


def returns_cancel(rows: Sequence[Row], game: Game) -> bool:
    """Whether the learning agents' returns have added up to zero all through training."""
    names = [f"episode/return/{agent}" for agent in game.learners]
    means = np.array([[row[name] for name in names] for row in rows if row["episode/count"]])
    return (
        bool(means.any()) and len(names) > 1 and abs(means.sum(1)).max() < 1e-5 * abs(means).max()
    )


def game_warnings(rows: Sequence[Row], game: Game) -> Iterator[str]:
    """The warnings at the end of a run on a game, from one seed's rows."""
    names = set[str]().union(*rows)
    if returns_cancel(rows, game) and "eval/return" not in names:
        yield (
            "the agents' returns add up to zero, so they say nothing of skill. Set eval_every, to "
            "play each side against random play."
        )
    for team, _ in game.teams if len(game.teams) > 1 else ():
        if not any(x.startswith("loss/") and x.endswith(f"/{team}") for x in names):
            yield (
                f"the team {team} has learned nothing: it made too few decisions for a rollout, or "
                "for its own warmup_steps. Train for longer, or lower those sizes."
            )
