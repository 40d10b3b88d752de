"""Putting a data set into a seed's state, and training an offline agent outside any run."""

import contextlib
from typing import Any

import numpy as np

from upslope.core.spaces import Spaces
from upslope.core.transitions import LoggedSteps
from upslope.learning.logged_data import LoggedData
from upslope.learning.net import Net
from upslope.learning.offline import Offline
from upslope.runners.base import RunState, Schedules
from upslope.runners.devices import Placement
from upslope.runners.offline import OfflineRunner


def with_data(learner: Any, state: RunState, steps: LoggedSteps, schedules: Schedules) -> RunState:
    """A new seed's state, once its learner has stored the data and taken their statistics."""
    agent, replay = learner.load_data(state.agent, state.replay, steps, schedules.at(np.float32(0)))
    return state._replace(agent=agent, replay=replay, saw_masks=~steps.mask.all())


def fit(
    agent: Offline, spaces: Spaces, steps: LoggedSteps, updates: int, seed: int
) -> tuple[Any, Net, RunState]:
    """The learner, its networks and its state after some updates."""
    learner = agent.structure().build(spaces).with_addons([LoggedData.of(steps)])
    iterations = -(-updates // agent.rollout_shape[0])
    schedules = Schedules.of(agent.schedules(), iterations)
    with contextlib.closing(OfflineRunner(learner, schedules, Placement(1, {}))) as runner:
        state = with_data(learner, runner.start(seed, None), steps, schedules)
        for _ in range(iterations):
            state = runner.iterate(state).state
    actor: Any = learner.actor
    return learner, actor.net(state.agent.model, schedules.at(np.float32(iterations))), state
