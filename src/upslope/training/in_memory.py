"""What a `Run` keeps so that it can be resumed without a folder."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from upslope.core.errors import UpslopeError
from upslope.core.spaces import Spaces
from upslope.inference.policy import Policy
from upslope.io.checkpoint import SeedState
from upslope.io.safetensors import Outgoing
from upslope.training.run_config import RunConfig


class InMemory(NamedTuple):
    """A finished run's config and state."""

    config: RunConfig
    spaces: Spaces
    positions: Sequence[SeedState]
    """Empty if the run has a folder, whose checkpoints serve."""
    resumes: int
    best: Mapping[int, Policy]

    def restored(self, index: int, start: SeedState) -> SeedState:
        """A seed's state, with a replay buffer of its own so that the `Run` stays whole."""
        if (kept := self.positions[index]).state.is_spent:
            raise UpslopeError(
                "This run failed in the middle of an update and lost its replay buffer. Start a "
                "new run from its policy with init=."
            )
        has_envs = kept.state.env_state is not None and start.state.env_state is not None
        state = jax.device_put(jax.device_get(kept.state._replace(replay=None)))
        state = state._replace(
            env_state=state.env_state if has_envs else start.state.env_state,
            replay=jax.tree.map(_filled, start.state.replay, kept.state.replay),
        )
        return kept._replace(state=state)


def compact(seed_state: SeedState) -> SeedState:
    """A seed's state without the unused rows of its replay buffer, if those are most of it."""
    state = seed_state.state
    if state.is_spent:
        return seed_state
    replay = jax.tree.map(_trimmed, state.detached().replay)
    return seed_state._replace(state=state._replace(replay=replay))


def _trimmed(array: Any) -> Any:
    if not array.ndim or not array.size:
        return array
    used = Outgoing.trimmed(array).shape[0]
    return jax.device_put(jax.device_get(array)[:used].copy()) if 2 * used < len(array) else array


def _filled(blank: Any, kept: Any) -> Any:
    rows = jax.device_get(kept)
    return blank.at[: len(rows)].set(rows) if blank.ndim else jnp.array(rows)
