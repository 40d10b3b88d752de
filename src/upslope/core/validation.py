"""Values from an environment that must never reach weights or statistics."""

from types import ModuleType
from typing import Any

import numpy as np

from upslope.core.errors import UpslopeError
from upslope.core.leaf import Tree
from upslope.core.masks import MaskLayout
from upslope.core.spaces import Spaces
from upslope.core.transitions import StepResult, TimeStep

InvalidFlags = dict[str, Any]
"""For each kind of invalid value, its description and flags that are true where it occurs."""

_BAD_MASK = "a mask with no legal action in a live episode (it must hold 0 or 1, and some 1)"
_BAD_REWARD = "a non-finite reward (NaN or inf)"
_FEW_LEAVES = 4
"""With more float leaves than this, they are first checked as one array."""


class Validator:
    """Finds invalid values in timesteps and step results with any batch axes, in NumPy or JAX."""

    def __init__(self, spaces: Spaces, xp: ModuleType = np) -> None:
        self._space = spaces.observation
        self._masks = MaskLayout(spaces.action)
        self._xp = xp
        self._floats = [leaf for leaf in self._space.leaves if leaf.stored.kind == "f"]
        self._others = tuple(leaf for leaf in self._space.leaves if leaf.stored.kind != "f")
        self._entries: dict[str, slice] = {}
        """For each leaf of the action, what an empty mask is called and the entries it covers."""
        start = 0
        for leaf in self._masks.slices:
            problem = _BAD_MASK + f" for the {leaf.name}" * bool(leaf.path)
            self._entries[problem] = slice(start, start := start + leaf.size)

    def in_timestep(self, timestep: TimeStep) -> InvalidFlags:
        invalid = self.in_observation(timestep.obs)
        invalid[_BAD_REWARD] = ~self._xp.isfinite(timestep.last_reward)
        if self._masks.size:
            is_empty = self._masks.nothing_legal(timestep.mask, self._xp)
            invalid |= {problem: is_empty[..., span] for problem, span in self._entries.items()}
        return invalid

    def in_step_result(self, step_result: StepResult) -> InvalidFlags:
        """An empty `next_mask` is not flagged: it is harmless until someone must act on it."""
        invalid = self.in_observation(step_result.next_obs)
        invalid[_BAD_REWARD] = ~self._xp.isfinite(step_result.reward)
        for key, value in (step_result.info or {}).items():
            invalid[f'a non-finite info["{key}"] (NaN or inf)'] = ~self._xp.isfinite(value)
        return invalid

    def in_observation(self, obs: Tree) -> InvalidFlags:
        invalid, leaves = {}, self._space.leaves
        if len(self._floats) > _FEW_LEAVES and self._xp is np:
            values = np.concatenate([leaf.pick(obs) for leaf in self._floats], axis=None)
            leaves = self._others if np.isfinite(values).all() else leaves
        for leaf in leaves:
            value = leaf.pick(obs)
            if leaf.kind != "box":
                lead = (None,) * (value.ndim - len(leaf.shape))
                low, high = leaf.low.astype(np.int32)[lead], leaf.high.astype(np.int32)[lead]
                invalid[f"an {leaf.name} outside its space"] = (value < low) | (value > high)
            elif leaf.stored.kind == "f":
                invalid[f"a non-finite {leaf.name} (NaN or inf)"] = ~self._xp.isfinite(value)
        return invalid


def invalid_value_error(problem: str, index: int, step: int) -> UpslopeError:
    """The error for an invalid value that an environment returned after `step` of its steps."""
    when = f"at its step {step}" if step else "at its first reset (step 0)"
    return UpslopeError(
        f"Environment {index} returned {problem} {when}. Nothing was learned from it. "
        "Correct the environment and run again, or resume if the run has a folder."
    )


def check_values(invalid: InvalidFlags, steps: Any, first_index: int = 0) -> None:
    """Raise for the first invalid value in a NumPy batch that has taken `steps` [B] steps."""
    for problem, flags in invalid.items():
        if np.count_nonzero(flags):
            index = int(np.argwhere(flags)[0, 0])
            raise invalid_value_error(problem, first_index + index, int(steps[index]))
