"""Gymnasium environments stepped in turn, in this process."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from upslope.core.errors import UpslopeError, blame, brief
from upslope.core.masks import MaskLayout, mask_in
from upslope.core.rollout import Outcome, View, following_view, opening_view
from upslope.core.spaces import Spaces, Tree
from upslope.envs.host import Stepped, numbers_in, unpack_reset, unpack_step


class Copies:
    """A plain loop, which is faster than Gymnasium's `SyncVectorEnv` and checks what it is given.

    Every observation is copied before the next call into an environment, which may reuse its array.
    `first_copy` is the number of `envs[0]` among all the copies of a run.
    """

    def __init__(
        self, envs: Sequence[Any], spaces: Spaces, *, owned: bool, first_copy: int = 0
    ) -> None:
        self.size = len(envs)
        self._envs = envs
        self._spaces = spaces
        self._leaves = spaces.observation.leaves
        self._masks = MaskLayout(spaces.action)
        self._mask_methods: list[Callable[[], Any] | None] = [None] * self.size
        self._all_legal = np.ones((self.size, self._masks.size), bool)
        self._owned = owned
        self._first_copy = first_copy
        self._steps = 0

    @classmethod
    def make(
        cls, factory: Callable[[], Any], spaces: Spaces, count: int, first_copy: int = 0
    ) -> "Copies":
        """New copies, which `close` will close."""
        envs: list[Any] = []
        try:
            for _ in range(count):
                envs.append(factory())  # noqa: PERF401  (those made so far must be closed)
            if len({id(getattr(env, "unwrapped", env)) for env in envs}) < count:
                raise UpslopeError(
                    "the factory returned the same environment twice. Make a new one on each "
                    "call, or pass the instance itself."
                )
        except Exception as error:
            cls(envs, spaces, owned=True).close()
            raise blame("Making the environment", error) from error
        return cls(envs, spaces, owned=True, first_copy=first_copy)

    def reset(self, seed: int | None) -> View:
        """Start new episodes everywhere."""
        obs, mask = self._blank()
        for i in range(self.size):
            self._reset_copy(i, None if seed is None else seed + self._first_copy + i, obs, mask)
        return opening_view(self._spaces.observation.nest(obs), mask, np)

    def step(self, actions: Tree) -> Stepped:
        """Step every copy, and reset those whose episode ended."""
        self._steps += 1
        next_obs, next_mask = self._blank()
        rewards = []
        terminated, truncated = np.zeros((2, self.size), bool)
        infos = {}
        # The commonest case, one array and no mask, is handled without a call.
        only, leaf = next_obs[0], self._leaves[0]
        shape, dtype = None if leaf.path else leaf.shape, leaf.stored
        for i, action in enumerate(self._spaces.action.unbatch(actions)):
            try:
                result = self._envs[i].step(action)
                is_usual = type(result) is tuple and len(result) == 5
                seen, reward, is_terminal, is_cut, info = (
                    result if is_usual else unpack_step(result)
                )
                rewards.append(reward if isinstance(reward, float) else _as_reward(reward))
                if is_terminal or is_cut:
                    terminated[i], truncated[i] = _as_flag(is_terminal), _as_flag(is_cut)
                    infos[i] = numbers_in(info)
                if (
                    type(seen) is np.ndarray
                    and seen.shape == shape
                    and seen.dtype is dtype
                    and type(info) is dict
                    and not (info or self._mask_methods[i])
                ):
                    only[i] = seen
                else:
                    self._write(i, seen, info, next_obs, next_mask)
            except Exception as error:
                raise blame(self._who(i, f"at its step {self._steps}"), error) from error
        obs, mask = next_obs, next_mask
        if infos:
            obs, mask = [leaf.copy() for leaf in obs], mask.copy()
            for i in infos:
                self._reset_copy(i, None, obs, mask)
        nest = self._spaces.observation.nest
        outcome = Outcome(np.array(rewards), terminated, truncated, nest(next_obs), next_mask)
        if not infos:
            view = View(outcome.next_obs, mask, terminated, outcome.reward)
            return Stepped(outcome, view, infos)
        return Stepped(outcome, following_view(outcome, nest(obs), mask, np), infos)

    def close(self) -> None:
        """Close the copies, unless they are the user's own."""
        for env in self._envs if self._owned else ():
            with contextlib.suppress(Exception):  # A broken copy must not hide why the run ended.
                env.close()

    def _blank(self) -> tuple[list[NDArray[Any]], NDArray[np.bool_]]:
        obs = [np.empty((self.size, *leaf.shape), leaf.stored) for leaf in self._leaves]
        return obs, self._all_legal.copy()

    def _reset_copy(
        self, i: int, seed: int | None, obs: list[NDArray[Any]], mask: NDArray[np.bool_]
    ) -> None:
        env = self._envs[i]
        try:
            if seed is not None:
                _require_seed_argument(env)
            seen, info = unpack_reset(env.reset() if seed is None else env.reset(seed=seed))
            mask[i], self._mask_methods[i] = True, self._mask_methods[i] or _mask_method(env)
            self._write(i, seen, info, obs, mask)
        except Exception as error:
            raise blame(self._who(i, "in reset"), error) from error

    def _write(
        self, i: int, seen: Any, info: Any, obs: list[NDArray[Any]], mask: NDArray[np.bool_]
    ) -> None:
        for leaf, batch in zip(self._leaves, obs, strict=True):
            value = leaf.pick(seen) if leaf.path else seen
            if (
                type(value) is np.ndarray
                and value.shape == leaf.shape
                and value.dtype == leaf.stored
            ):
                batch[i] = value
            else:
                batch[i] = leaf.conform(value)
        if self._masks.size:
            method = self._mask_methods[i]
            legal = method() if method else mask_in(info, seen)
            if legal is not None:
                mask[i] = self._masks.read(legal)

    def _who(self, i: int, when: str) -> str:
        return f"Environment copy {self._first_copy + i}, {when},"


def _mask_method(env: Any) -> Callable[[], Any] | None:
    """`action_masks` of the outermost wrapper that has it; wrappers do not forward attributes."""
    find = getattr(env, "get_wrapper_attr", env.__getattribute__)
    try:
        if callable(method := find("action_masks")):
            return method  # type: ignore[no-any-return]
    except AttributeError:
        return None
    return lambda: find("action_masks")  # A property or a plain attribute.


def _require_seed_argument(env: Any) -> None:
    try:
        inspect.signature(getattr(env, "unwrapped", env).reset).bind(seed=0)
    except TypeError:
        raise UpslopeError(
            "reset takes no seed, as in the old Gym API. Declare it as "
            "reset(self, *, seed=None, options=None) and call super().reset(seed=seed)."
        ) from None


def _as_flag(flag: Any) -> bool:
    if flag and flag != 1:
        raise UpslopeError(
            f"terminated and truncated must be true or false, not {brief(flag)}. The order is "
            "observation, reward, terminated, truncated, info."
        )
    return bool(flag)


def _as_reward(reward: Any) -> float:
    try:
        return float(np.asarray(reward).item())
    except (TypeError, ValueError):
        raise UpslopeError(f"the reward must be one number, but is {brief(reward)}.") from None
