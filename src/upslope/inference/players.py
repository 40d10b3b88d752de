"""Whatever acts in an evaluation, a policy or a plain function, and a record of its steps."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from upslope.core.errors import UpslopeError, brief, wrap_user_error
from upslope.core.leaf import Leaf, Tree
from upslope.core.observation_keys import key_of
from upslope.core.spaces import Space, Spaces
from upslope.core.transitions import TimeStep
from upslope.envs.episodes import EpisodeRounds
from upslope.inference.policy_data import BatchedPolicy, PolicyData

Controller = Callable[[Any], Any]
"""From an observation to an action, both in the environment's own form."""
Player = Callable[[TimeStep, NDArray[np.bool_]], Tree]
"""From a timestep, and flags for the environments that still play, to actions for all of them."""

_MOST_TRACED_ENTRIES = 64


def player_for(
    policy: PolicyData | Controller | None,
    episodes: EpisodeRounds,
    space: Space,
    seed: int,
    sample: bool,
) -> Player:
    """The `Player` of a policy or a function, or for `None` of a game that holds all its own."""
    if policy is None:
        return lambda *_: space.to_env(space.blank(episodes.size))
    if isinstance(policy, PolicyData):
        batched = BatchedPolicy(policy, episodes.size, seed)
        return lambda timestep, _: space.to_env(batched.act(timestep, sample=sample))

    def play(timestep: TimeStep, playing: NDArray[np.bool_]) -> Tree:
        masks, actions = episodes.batch.masks, {}
        for i in np.flatnonzero(playing).tolist():
            try:
                actions[i] = space.map(
                    checked_action, policy(episodes.raw_observation(timestep, i))
                )
                internal = space.map(lambda leaf, x: leaf.from_env(x, ()), actions[i])
            except Exception as error:
                raise UpslopeError(str(wrap_user_error("The function", error))) from error
            if masks.size and masks.rules_out(timestep.mask[i], internal):
                raise UpslopeError(f"The function chose {actions[i]}, which the mask rules out.")
        spare = next(iter(actions.values()))
        rows = [actions.get(i, spare) for i in range(len(playing))]
        return space.map(lambda _, *parts: np.stack(parts), *rows)

    return play


def checked_action(leaf: Leaf, action: Any) -> NDArray[Any]:
    if np.asarray(action).dtype.kind not in "biuf":
        raise UpslopeError(f"it must return numbers for {leaf.name}, not {brief(action)}.")
    leaf.from_env(action, ())
    return np.array(action, leaf.dtype).reshape(leaf.shape)


class Trace:
    """The first environment's observations, actions and rewards."""

    def __init__(self, spaces: Spaces) -> None:
        self._leaves = [
            [leaf for leaf in space.declared_leaves if 0 < leaf.size <= _MOST_TRACED_ENTRIES]
            for space in spaces
        ]
        self._rows: list[list[Any]] = []

    def add(self, obs: Tree, action: Tree, reward: Any) -> None:
        seen = [leaf.shifted(np.float64(leaf.pick(obs)[0]), 1) for leaf in self._leaves[0]]
        done = [np.float64(leaf.pick(action)[0]) for leaf in self._leaves[1]]
        self._rows.append([*seen, *done, float(reward[0])])

    def series(self) -> dict[str, NDArray[np.float64]]:
        """By name, as in obs/room, values [steps, ...]."""
        roots = zip(("obs", "action"), self._leaves, strict=True)
        names = [key_of((root, *leaf.path)) for root, leaves in roots for leaf in leaves]
        columns = map(np.array, zip(*self._rows, strict=True))
        return dict(zip([*names, "reward"], columns, strict=False))
