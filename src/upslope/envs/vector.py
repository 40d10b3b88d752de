"""The user's own Gymnasium vector environment, in any autoreset mode."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

from upslope.core.errors import UpslopeError, blame
from upslope.core.masks import MASK_KEYS, MaskLayout, mask_in
from upslope.core.rollout import Outcome, View, following_view, opening_view
from upslope.core.spaces import Spaces, Tree
from upslope.envs.host import Stepped, numbers_in, unpack_reset, unpack_step


def autoreset_mode(env: Any) -> AutoresetMode:
    """When a vector environment resets its copies. Guessing would corrupt every episode's end."""
    try:
        return AutoresetMode(env.metadata["autoreset_mode"])
    except (AttributeError, KeyError, ValueError):
        raise UpslopeError(
            "The vector environment does not say when it resets. Set its "
            'metadata["autoreset_mode"] to a gymnasium.vector.AutoresetMode.'
        ) from None


class Vector:
    """Gives true transitions from each mode.

    In next-step mode a copy spends a step on its reset. Gymnasium's own classes can reset single
    copies instead, so they give exactly the rows of the other modes. For any other class, that step
    is marked as not real.
    """

    def __init__(self, env: Any, spaces: Spaces, *, owned: bool) -> None:
        self.size: int = env.num_envs
        self._env = env
        self._space = spaces.observation
        self._masks = MaskLayout(spaces.action)
        self._owned = owned
        self._mode = AutoresetMode.DISABLED if _resets_single_copies(env) else autoreset_mode(env)
        self._mask_method = _mask_method(env) if self._masks.size else None
        self._resetting = np.zeros(self.size, bool)
        self._steps = 0

    def reset(self, seed: int | None) -> View:
        """Start new episodes everywhere."""
        self._resetting = np.zeros(self.size, bool)
        try:
            return opening_view(*self._read(*unpack_reset(self._env.reset(seed=seed))), np)
        except Exception as error:
            raise blame("The vector environment, in reset,", error) from error

    def step(self, actions: Tree) -> Stepped:
        """Step every copy."""
        self._steps += 1
        try:
            return self._step(actions)
        except Exception as error:
            raise blame(f"The vector environment, at its step {self._steps},", error) from error

    def close(self) -> None:
        """Close the environment, unless it is the user's own."""
        if self._owned:
            self._env.close()

    def _step(self, actions: Tree) -> Stepped:
        seen, reward, terminated, truncated, info = unpack_step(self._env.step(actions))
        real = ~self._resetting
        reward = np.where(real, np.asarray(reward, np.float64).reshape(self.size), 0)
        terminated = np.asarray(terminated, bool).reshape(self.size) & real
        truncated = np.asarray(truncated, bool).reshape(self.size) & real
        ended = terminated | truncated
        obs, mask = next_obs, next_mask = self._read(seen, info)
        same_step = self._mode == AutoresetMode.SAME_STEP
        last_info = info.get("final_info", info) if same_step else info
        infos = {int(i): _info_of(last_info, int(i)) for i in np.flatnonzero(ended)}

        if infos and same_step:
            next_obs, next_mask = self._final(obs, mask, info, infos)
        elif infos and self._mode == AutoresetMode.DISABLED:
            result = self._env.reset(options={"reset_mask": ended.copy()})
            fresh_obs, fresh_mask = self._read(*unpack_reset(result))
            obs = self._space.map(lambda _, new, old: _where(ended, new, old), fresh_obs, obs)
            mask = _where(ended, fresh_mask, mask)
        elif self._mode == AutoresetMode.NEXT_STEP:
            self._resetting = ended
            mask = mask | ended[:, None]  # The next action of these copies is ignored.

        outcome = Outcome(reward, terminated, truncated, next_obs, next_mask)
        view = following_view(outcome, obs, mask, np)
        numbers = {copy: numbers_in(last) for copy, last in infos.items()}
        return Stepped(outcome, view._replace(first=view.first | ~real), numbers, real)

    def _read(self, seen: Any, info: Any) -> tuple[Tree, NDArray[np.bool_]]:
        obs = self._space.map(lambda leaf, value: leaf.conform(value, (self.size,)), seen)
        if self._mask_method:
            given = self._mask_method()
        elif mask_in(info) is not None:
            given = [mask_in(_info_of(info, i, only=MASK_KEYS)) for i in range(self.size)]
        else:
            return obs, self._masks.read(mask_in(seen), (self.size,))
        return obs, np.stack([self._masks.read(mask) for mask in given])

    def _final(
        self, obs: Tree, mask: NDArray[np.bool_], info: Any, last_infos: Mapping[int, Any]
    ) -> tuple[Tree, NDArray[np.bool_]]:
        """The true successors in same-step mode, where `obs` already shows the new episodes."""
        if "final_obs" not in info:
            raise UpslopeError('in same-step mode an ended episode needs info["final_obs"].')
        final = info["final_obs"]
        one_by_one = isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object)
        next_obs, next_mask = self._space.map(lambda _, value: value.copy(), obs), mask.copy()
        for i, last_info in last_infos.items():
            seen = final[i] if one_by_one else self._space.map(lambda _, x, i=i: x[i], final)
            for leaf in self._space.leaves:
                leaf.pick(next_obs)[i] = leaf.conform(leaf.pick(seen))
            next_mask[i] = self._masks.read(mask_in(last_info, seen))
        return next_obs, next_mask


def _resets_single_copies(env: Any) -> bool:
    if autoreset_mode(env) != AutoresetMode.NEXT_STEP:
        return False
    # Without shared memory, an AsyncVectorEnv would reset the copy again on its next step.
    return type(env) is gym.vector.SyncVectorEnv or (
        type(env) is gym.vector.AsyncVectorEnv and env.shared_memory
    )


def _mask_method(env: Any) -> Any:
    for holder in (env, getattr(env, "unwrapped", env)):
        if callable(method := getattr(holder, "action_masks", None)):
            return method
    if isinstance(holder, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv) and all(
        holder.call("has_wrapper_attr", "action_masks")
    ):
        return lambda: holder.call("action_masks")
    return None


def _info_of(info: Any, copy: int, only: tuple[str, ...] = ()) -> dict[Any, Any]:
    """One copy's share of a vector info, where "_key" flags the copies that have "key"."""
    share: dict[Any, Any] = {}
    for key in [key for key in only if key in info] if only else info:
        value, present = info[key], info.get(f"_{key}")
        is_flag = isinstance(key, str) and key.startswith("_") and key[1:] in info
        if is_flag or (present is not None and not present[copy]):
            continue
        if isinstance(value, Mapping):
            share[key] = _info_of(value, copy)
        elif isinstance(value, list) or (hasattr(value, "ndim") and value.ndim):
            share[key] = value[copy] if copy < len(value) else None
    return share


def _where(flags: NDArray[np.bool_], new: NDArray[Any], old: NDArray[Any]) -> NDArray[Any]:
    return np.where(flags.reshape(-1, *[1] * (new.ndim - 1)), new, old)
