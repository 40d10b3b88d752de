"""Where one seed stands, and the file that lets it go on from there."""

from pathlib import Path
from typing import NamedTuple

from upslope.core.errors import UpslopeError
from upslope.core.protocols import Agent
from upslope.core.spaces import Spaces
from upslope.runners.runner import RunState
from upslope.runs import files, records
from upslope.runs.tally import Tally


class Position(NamedTuple):
    """A seed between two iterations."""

    seed: int
    state: RunState
    iteration: int
    tally: Tally
    seconds: float
    """Wall time so far, over every start of the run."""

    @property
    def mark(self) -> tuple[int, int]:
        """What tells two positions of a seed apart: the iterations made, and those unreported."""
        return self.iteration, self.tally.iterations


def save_checkpoint(path: Path, agent: Agent, position: Position) -> None:
    """Write a seed's position."""
    header = {
        "seed": position.seed,
        "rollout_shape": agent.rollout_shape,
        "spaces": records.record_spaces(agent.spaces),
        "tally": position.tally._asdict(),
        "seconds": position.seconds,
    }
    files.save(
        path, "checkpoint", header, position.state._replace(replay=None), position.state.replay
    )


def read_checkpoint(path: Path, agent: Agent, start: Position) -> Position:
    """Read a seed's position, refusing one made for another seed, agent or environment."""
    saved = files.read(path, "checkpoint")
    with files.understanding(path):
        header = saved.header
        records.recall_spaces(header["spaces"]).require_match(agent.spaces, "The checkpoint")
        found = header["seed"], *header["rollout_shape"]
        if found != (start.seed, *agent.rollout_shape):
            raise UpslopeError(
                "it was saved with seed {}, rollout_steps {} and num_envs {}, which cannot change "
                "during a run.".format(*found)
            )
        tally, seconds = Tally(**header["tally"]), float(header["seconds"])
    world = {name for name in saved.arrays if name.startswith("world/")}
    if world and start.state.world is not None:
        state = saved.fill(start.state._replace(replay=None))
    else:  # Ray's workers keep the environments to themselves, so episodes start again.
        saved = saved._replace(arrays={x: y for x, y in saved.arrays.items() if x not in world})
        state = saved.fill(start.state._replace(replay=None, world=None))
        state = state._replace(world=start.state.world)
    state = state._replace(replay=saved.pour(start.state.replay))
    return Position(start.seed, state, int(state.iteration), tally, seconds)


def saved_spaces(path: Path) -> Spaces:
    """Those of a checkpoint, which say how its observations are stored."""
    saved = files.read(path, "checkpoint", checked=False)
    with files.understanding(path):
        return records.recall_spaces(saved.header["spaces"])
