"""From a game's joint steps to a team's ordinary rollouts.

Each pair of a game and a member is a stream. A row is one decision: it stays open until the agent's
next decision or its end, and has all the rewards in between. Only closed rows are real, and
`Columns` lays those out in full columns, so no learner ever meets a row that is not.
"""

from functools import partial
from typing import Any

import jax
import numpy as np

from upslope.core.game import ACTS, HAS_ACTED, TERMINATED, TRUNCATED, TeamView
from upslope.core.transitions import Rollout, StepResult
from upslope.runners.columns import Columns

_SPARE_ROWS, _SPARE_ROWS_WITH_HISTORY = 32, 256
"""How far streams may run ahead of a rollout, on average, before episodes are cut to fill it."""


class Streams:
    """One team's open rows, and the closed ones that no rollout has taken yet."""

    def __init__(self, view: TeamView, rollout_shape: tuple[int, int], *, replays: bool) -> None:
        self._view, (length, self._size) = view, rollout_shape
        self._columns = Columns(self._size, length, are_joined=replays)
        self.saw_masks = False
        self._open: Any = None

    @property
    def is_ready(self) -> bool:
        return self._columns.are_full

    def add(self, joint: Rollout) -> int:
        """Take in joint steps [T, games], as `JointActor` records them. Counts the rows closed."""
        view, (recorded, learns) = self._view, joint.extras
        extras, carry = jax.tree.map(partial(view.streams, axes=2), recorded[view.name])
        decision = view.timestep(joint.obs, joint.mask, np), view.actions(joint.action, 2), extras
        acts = view.flags(joint.obs, ACTS)
        self.saw_masks |= not decision[0].mask[acts].all()
        *rows, carry = self._latest((*decision, carry), acts)
        after, flags = view.timestep(joint.next_obs, joint.next_mask, np), {}
        for row in (ACTS, HAS_ACTED, TERMINATED, TRUNCATED):
            flags[row] = view.flags(joint.next_obs, row)
        real = flags[HAS_ACTED] & (flags[ACTS] | flags[TERMINATED] | flags[TRUNCATED])
        real &= view.streams(learns[..., view.places], 2)
        ends = flags[TERMINATED] & real, flags[TRUNCATED] & real
        result = StepResult(after.last_reward, *ends, after.obs, after.mask)
        leaves, structure = jax.tree.flatten((*rows, result, carry))
        for t, starts in enumerate(np.repeat(joint.first, len(view.members), axis=1)):
            for stream in np.flatnonzero(starts).tolist():  # A crash leaves an episode unfinished.
                self._columns.cut(stream)
            self._columns.add(jax.tree.unflatten(structure, [x[t] for x in leaves]), real[t])
        if self._columns.holds():  # Any sooner, a column would take what another is about to need.
            self._columns.fill()
        has_history = any(x.size for x in jax.tree.leaves(carry))
        self._columns.share_out(_SPARE_ROWS_WITH_HISTORY if has_history else _SPARE_ROWS)
        return int(real.sum())

    def take(self) -> Rollout:
        """The next rollout, once it `is_ready`."""
        return Rollout.of(*self._columns.take())

    def _latest(self, decisions: Any, acts: Any) -> Any:
        """At each step, each stream's latest decision, which may be from before these steps."""
        earlier = self._open or jax.tree.map(lambda x: x[:1], decisions)
        steps = np.maximum.accumulate(acts * np.arange(1, len(acts) + 1)[:, None])
        streams = np.arange(self._size)
        rows = jax.tree.map(lambda *x: np.concatenate(x)[steps, streams], earlier, decisions)
        self._open = jax.tree.map(lambda x: x[-1:], rows)
        return rows
