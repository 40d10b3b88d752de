"""Where one seed stands, and the file that lets it go on from there."""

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
    tally: MetricsAccumulator
    seconds: float
    """Wall time so far, over every start of the run."""

    @property
    def mark(self) -> tuple[int, int]:
        """What tells two positions of a seed apart: the iterations made, and those unreported."""
        return self.iteration, self.tally.iterations


def save_checkpoint(path: Path, agent: BuiltAgent, position: SeedState) -> None:
    """Write a seed's position."""
    header = {
        "seed": position.seed,
        "rollout_shape": agent.rollout_shape,
        "spaces": serialization.record_spaces(agent.spaces),
        "tally": position.tally._asdict(),
        "seconds": position.seconds,
    }
    container.save(
        path, "checkpoint", header, position.state._replace(replay=None), position.state.replay
    )


def read_checkpoint(path: Path, agent: BuiltAgent, start: SeedState) -> SeedState:
    """Read a seed's position, refusing one made for another seed, agent or environment."""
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
        tally, seconds = MetricsAccumulator(**header["tally"]), float(header["seconds"])
    env_state = {name for name in saved.arrays if name.startswith("world/")}
    if env_state and start.state.env_state is not None:
        state = saved.fill(start.state._replace(replay=None))
    else:  # Ray's workers keep the environments to themselves, so episodes start again.
        saved = saved._replace(arrays={x: y for x, y in saved.arrays.items() if x not in env_state})
        state = saved.fill(start.state._replace(replay=None, env_state=None))
        state = state._replace(env_state=start.state.env_state)
    state = state._replace(replay=saved.restore_into(start.state.replay))
    return SeedState(start.seed, state, int(state.iteration), tally, seconds)


def saved_spaces(path: Path) -> Spaces:
    """Those of a checkpoint, which say how its observations are stored."""
    saved = container.read(path, "checkpoint", checked=False)
    with container.header_errors(path):
        return serialization.recall_spaces(saved.header["spaces"])
