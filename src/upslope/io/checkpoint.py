"""One seed's training state, and its checkpoint file."""

from pathlib import Path
from typing import NamedTuple

from upslope.core.errors import UpslopeError
from upslope.core.interfaces import BuiltAgent
from upslope.core.spaces import Spaces
from upslope.io import container, serialization
from upslope.logging.metrics import MetricsAccumulator
from upslope.runners.base import RunState


class SeedState(NamedTuple):
    """A seed between two iterations."""

    seed: int
    state: RunState
    iteration: int
    metrics: MetricsAccumulator
    seconds: float
    """Wall time so far, over every start of the run."""

    @property
    def mark(self) -> tuple[int, int]:
        """What tells two states of a seed apart: the iterations made, and those not yet logged."""
        return self.iteration, self.metrics.iterations


def save_checkpoint(path: Path, agent: BuiltAgent, seed_state: SeedState) -> None:
    header = {
        "seed": seed_state.seed,
        "rollout_shape": agent.rollout_shape,
        "spaces": serialization.record_spaces(agent.spaces),
        "tally": seed_state.metrics._asdict(),
        "seconds": seed_state.seconds,
    }
    state = seed_state.state.detached()
    container.save(path, "checkpoint", header, state._replace(replay=None), state.replay)


def read_checkpoint(path: Path, agent: BuiltAgent, start: SeedState) -> SeedState:
    """Read a seed's state. Raises if it was saved for another seed, agent or environment."""
    saved = container.read(path, "checkpoint")
    with container.header_errors(path):
        header = saved.header
        serialization.recall_spaces(header["spaces"]).require_match(agent.spaces, "The checkpoint")
        found = header["seed"], *header["rollout_shape"]
        if found != (start.seed, *agent.rollout_shape):
            raise UpslopeError(
                "it was saved with seed {}, rollout_steps {} and num_envs {}, which cannot change "
                "during a run.".format(*found)
            )
        metrics, seconds = MetricsAccumulator(**header["tally"]), float(header["seconds"])
    env_names = {name for name in saved.arrays if name.startswith("world/")}
    if env_names and start.state.env_state is not None:
        state = saved.fill(start.state._replace(replay=None))
    else:  # Ray's workers keep the environments to themselves, so episodes start again.
        saved = saved._replace(arrays={x: y for x, y in saved.arrays.items() if x not in env_names})
        state = saved.fill(start.state._replace(replay=None, env_state=None))
        state = state._replace(env_state=start.state.env_state)
    state = state._replace(replay=saved.restore_into(start.state.replay))
    return SeedState(start.seed, state, int(state.iteration), metrics, seconds)


def saved_spaces(path: Path) -> Spaces:
    """A checkpoint's spaces, which say how its observations are stored."""
    saved = container.read(path, "checkpoint", checked=False)
    with container.header_errors(path):
        return serialization.recall_spaces(saved.header["spaces"])
