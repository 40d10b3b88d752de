"""How an agent's work is cut between workers, who hold the environments, and one learner."""

from typing import Any, Literal, NamedTuple

from jax import Array

from upslope.core.protocols import Agent, Dials, Reported
from upslope.core.rollout import Rollout

Mode = Literal["sync", "async", "gradients"]

LAG = "policy/lag"
"""The metric of how often the weights changed between acting and learning."""


class Report(NamedTuple):
    """What a worker makes of a rollout."""

    held: Any
    """What it keeps for the next one."""
    rollout: Rollout
    push: Any = None
    """What the learner applies on arrival, if anything."""


class Division:
    """The plain cut: workers act, and the learner does all the rest. Every method is pure."""

    def __init__(self, learner: Agent) -> None:
        self.learner = learner
        """It is given `rollout_shape` columns of the workers' rollouts at a time."""

    def orders(self, state: Any) -> Any:
        """What the learner sends to a worker."""
        return self.learner.snapshot(state)

    def init_worker(self, orders: Any, copies: Array) -> Any:
        """What a new worker holds, given the numbers of its environments."""
        del orders, copies

    def acting(self, orders: Any, held: Any, rank: Array) -> Any:
        """The snapshot of a worker, whose `rank` runs from 0 for the first to 1 for the last."""
        del held, rank
        return orders

    def report(self, orders: Any, held: Any, rollout: Rollout, dials: Dials, key: Array) -> Report:
        """The worker's part of learning."""
        del orders, dials, key
        return Report(held, rollout)

    def pushed(
        self, state: Any, rollout: Rollout, push: Any, dials: Dials, key: Array
    ) -> tuple[Any, Reported]:
        """The state after a report's `push`, and metrics."""
        del rollout, push, dials, key
        return state, {}
