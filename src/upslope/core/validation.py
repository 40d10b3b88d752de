"""Values from an environment that must never reach weights or statistics."""

from types import ModuleType
from typing import Any

import numpy as np

from upslope.core.errors import UpslopeError
from upslope.core.masks import MaskLayout
from upslope.core.spaces import Spaces, Tree
from upslope.core.transitions import StepResult, TimeStep

Flaws = dict[str, Any]
"""A description of each possible flaw, with flags that are true wherever it occurs."""

_BAD_MASK = "a mask with no legal action in a live episode (it must hold 0 or 1, and some 1)"
_BAD_REWARD = "a non-finite reward (NaN or inf)"


class Validator:
    """Finds flaws in views and outcomes with any batch axes, in NumPy or in JAX."""

    def __init__(self, spaces: Spaces, xp: ModuleType = np) -> None:
        self._space = spaces.observation
        self._masks = MaskLayout(spaces.action)
        self._xp = xp

    def in_timestep(self, timestep: TimeStep) -> Flaws:
        """Flaws in what is about to be acted on."""
        flaws = self._in_observation(timestep.obs)
        flaws[_BAD_REWARD] = ~self._xp.isfinite(timestep.last_reward)
        if self._masks.size:
            flaws[_BAD_MASK] = self._masks.nothing_legal(timestep.mask, self._xp)
        return flaws

    def in_step_result(self, step_result: StepResult) -> Flaws:
        """Flaws in a step's result. An empty mask is harmless until someone must act on it."""
        flaws = self._in_observation(step_result.next_obs)
        flaws[_BAD_REWARD] = ~self._xp.isfinite(step_result.reward)
        for key, value in (step_result.info or {}).items():
            flaws[f'a non-finite info["{key}"] (NaN or inf)'] = ~self._xp.isfinite(value)
        return flaws

    def _in_observation(self, obs: Tree) -> Flaws:
        flaws = {}
        for leaf in self._space.leaves:
            value = leaf.pick(obs)
            if leaf.kind != "box":
                lead = (None,) * (value.ndim - len(leaf.shape))
                low, high = leaf.low.astype(np.int32)[lead], leaf.high.astype(np.int32)[lead]
                flaws[f"an {leaf.name} outside its space"] = (value < low) | (value > high)
            elif leaf.stored.kind == "f":
                flaws[f"a non-finite {leaf.name} (NaN or inf)"] = ~self._xp.isfinite(value)
        return flaws


def invalid_value_error(flaw: str, copy: int, step: int) -> UpslopeError:
    """The refusal for a flaw that environment `copy` showed after `step` of its own steps."""
    when = f"at its step {step}" if step else "at its first reset (step 0)"
    return UpslopeError(
        f"Environment {copy} returned {flaw} {when}. Nothing was learned from it. "
        "Correct the environment and run again, or resume if the run has a folder."
    )


def check_values(flaws: Flaws, steps: Any, first_index: int = 0) -> None:
    """Raise for the first flaw in a NumPy batch whose copies have taken `steps` [B] steps."""
    for flaw, flags in flaws.items():
        if np.count_nonzero(flags):
            copy = int(np.argwhere(flags)[0, 0])
            raise invalid_value_error(flaw, first_index + copy, int(steps[copy]))
