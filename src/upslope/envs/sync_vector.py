"""Gymnasium environments stepped in turn, in this process."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from upslope.core.errors import UpslopeError, brief, wrap_user_error
from upslope.core.leaf import Tree
from upslope.core.masks import MaskLayout, mask_in
from upslope.core.spaces import Spaces
from upslope.core.transitions import StepResult, TimeStep, first_timestep, next_timestep
from upslope.envs.vector_env import (
    EnvCall,
    Restarts,
    VectorStep,
    blank_info,
    numbers_in,
    restart_seed,
    unpack_reset,
    unpack_step,
    wrap_env_error,
    write_info,
)
from upslope.envs.wrappers import attribute_getter, close_all, innermost


class SyncVectorEnv:
    """A plain loop, which is faster than Gymnasium's `SyncVectorEnv` and checks what it is given.

    Every observation is copied before the next call into an environment, which may reuse its array.
    `first_index` is the index of `envs[0]` among all the environments of a run. Those that come
    with their `factory` are closed with the batch, and rebuilt after up to `restarts` crashes.
    """

    def __init__(
        self,
        envs: Sequence[Any],
        spaces: Spaces,
        *,
        factory: Callable[[], Any] | None = None,
        first_index: int = 0,
        restarts: int = 0,
    ) -> None:
        self.size = len(envs)
        self.masks = MaskLayout(spaces.action)
        self._envs = list(envs)
        self._spaces = spaces
        self._leaves = spaces.observation.leaves
        self._mask_methods: list[Callable[[], Any] | None] = [None] * self.size
        self._all_legal = np.ones((self.size, self.masks.size), bool)
        self._factory, self._restarts = factory, Restarts(restarts)
        self._seeds, self._rebuilt = [0] * self.size, [0] * self.size
        self._requests: list[EnvCall] = []
        self._first_index = first_index
        self._steps = self._busy = 0

    @classmethod
    def make(
        cls,
        factory: Callable[[], Any],
        spaces: Spaces,
        count: int,
        first_index: int = 0,
        restarts: int = 0,
    ) -> "SyncVectorEnv":
        """Make new environments, which `close` will close."""
        envs: list[Any] = []
        try:
            for _ in range(count):
                envs.append(factory())  # noqa: PERF401  (those made so far must be closed)
        except Exception as error:
            close_all(envs)
            made = first_index + len(envs)
            hint = f"if only {made} can be open at once, set num_envs={made}"
            who = f"Making environment {made} ({hint})" if made else "Making the environment"
            raise wrap_user_error(who, error) from error
        if len({id(innermost(env)) for env in envs}) < count:
            close_all(envs)
            raise UpslopeError(
                "The factory returned the same environment twice. Make a new one on each call, "
                "or pass the instance itself."
            )
        return cls(envs, spaces, factory=factory, first_index=first_index, restarts=restarts)

    def reset(self, seed: int | None) -> TimeStep:
        obs, mask = self._blank()
        for i in range(self.size):
            own = None if seed is None else seed + self._first_index + i
            self._seeds[i] = self._seeds[i] if own is None else own
            self._begin(i, own, obs, mask)
        return first_timestep(self._spaces.observation.nest(obs), mask, np)

    def step(self, actions: Tree, info_keys: tuple[str, ...] = ()) -> VectorStep:
        self._steps += 1
        next_obs, next_mask = self._blank()
        rewards = [0.0] * self.size
        terminated, truncated = np.zeros((2, self.size), bool)
        infos, crashed = {}, []
        values = blank_info(info_keys, self.size) if info_keys else None
        # The commonest case, one array with no mask or info, is handled without a call.
        only, leaf = next_obs[0], self._leaves[0]
        shape, dtype = None if leaf.path or values else leaf.plain_shape, leaf.stored
        for i, action in enumerate(self._spaces.action.unbatch(actions)):
            try:
                self._busy = i
                result = self._envs[i].step(action)
                is_usual = type(result) is tuple and len(result) == 5
                raw_obs, reward, is_terminal, is_truncated, info = (
                    result if is_usual else unpack_step(result)
                )
                if (
                    type(raw_obs) is np.ndarray
                    and raw_obs.shape == shape
                    and raw_obs.dtype is dtype
                    and type(info) is dict
                    and not (info or self._mask_methods[i])
                ):
                    only[i] = raw_obs
                else:
                    self._write(i, raw_obs, info, next_obs, next_mask)
                    if values:
                        write_info(values, i, info)
                rewards[i] = reward if isinstance(reward, float) else as_reward(reward)
                if is_terminal or is_truncated:
                    terminated[i], truncated[i] = as_flag(is_terminal), as_flag(is_truncated)
                    infos[i] = numbers_in(info)
            except Exception as error:
                self._restarts.spend(
                    wrap_env_error(self._who(i, f"at its step {self._steps}"), error)
                )
                self._begin(i, None, next_obs, next_mask, is_broken=True)
                crashed.append(i)
        nest = self._spaces.observation.nest
        step_result = StepResult(
            np.array(rewards), terminated, truncated, nest(next_obs), next_mask, values
        )
        if not (infos or crashed):
            timestep = TimeStep(step_result.next_obs, next_mask, terminated, step_result.reward)
            return VectorStep(step_result, timestep, infos, True, self._restarts.report())
        obs, mask = [leaf.copy() for leaf in next_obs], next_mask.copy()
        for i in infos:
            self._begin(i, None, obs, mask)
        timestep = next_timestep(step_result, nest(obs), mask, np)
        timestep.first[crashed] = True
        real = ~np.isin(np.arange(self.size), crashed) if crashed else True
        return VectorStep(step_result, timestep, infos, real, self._restarts.report())

    def call(self, request: EnvCall) -> list[Any]:
        results = []
        for self._busy, env in enumerate(self._envs):  # noqa: B020
            try:
                results.append(request.on(env))
            except Exception as error:
                raise wrap_user_error(self._who(self._busy, f"in {request.name}"), error) from error
        self._requests += [request] * bool(self._restarts.allowed)
        return results

    def close(self) -> None:
        """Close the environments, unless they are someone else's."""
        close_all(self._envs if self._factory else ())

    def waiting_for(self) -> str:
        """The name of what a blocked call is waiting for."""
        return f"Environment {self._first_index + self._busy}"

    def _blank(self) -> tuple[list[NDArray[Any]], NDArray[np.bool_]]:
        obs = [np.empty((self.size, *leaf.shape), leaf.stored) for leaf in self._leaves]
        return obs, self._all_legal.copy()

    def _begin(
        self,
        i: int,
        seed: int | None,
        obs: list[NDArray[Any]],
        mask: NDArray[np.bool_],
        *,
        is_broken: bool = False,
    ) -> None:
        """Start an episode in environment `i`. If it is broken, or breaks now, it is rebuilt."""
        self._busy = i
        while True:
            try:
                seed = self._rebuild(i) if is_broken else seed
                env = self._envs[i]
                if seed is not None:
                    _require_seed_argument(env)
                raw_obs, info = unpack_reset(env.reset() if seed is None else env.reset(seed=seed))
                mask[i], self._mask_methods[i] = True, self._mask_methods[i] or _mask_method(env)
                return self._write(i, raw_obs, info, obs, mask)
            except Exception as error:
                self._restarts.spend(wrap_env_error(self._who(i, "in reset"), error))
                is_broken = True

    def _rebuild(self, i: int) -> int:
        """Replace environment `i`, and give the new one's seed."""
        assert self._factory
        close_all([self._envs[i]])
        self._rebuilt[i] += 1
        self._envs[i], self._mask_methods[i] = self._factory(), None
        for request in self._requests:
            request.on(self._envs[i])
        return restart_seed(self._seeds[i], self._rebuilt[i])

    def _write(
        self, i: int, raw_obs: Any, info: Any, obs: list[NDArray[Any]], mask: NDArray[np.bool_]
    ) -> None:
        for leaf, batch in zip(self._leaves, obs, strict=True):
            value = leaf.pick(raw_obs) if leaf.path else raw_obs
            if (
                type(value) is np.ndarray
                and value.shape == leaf.plain_shape
                and value.dtype in leaf.plain_dtypes
            ):
                batch[i] = value
            else:
                batch[i] = leaf.conform(value)
        if self.masks.size:
            method = self._mask_methods[i]
            legal = method() if method else mask_in(info, raw_obs)
            if legal is not None:
                mask[i] = self.masks.read(legal)

    def _who(self, i: int, when: str) -> str:
        return f"Environment {self._first_index + i}, {when},"


def _mask_method(env: Any) -> Callable[[], Any] | None:
    """`action_masks` of the outermost wrapper that has it; wrappers do not forward attributes."""
    find = attribute_getter(env)
    try:
        if callable(method := find("action_masks")):
            return method  # type: ignore[no-any-return]
    except AttributeError:
        return None
    return lambda: find("action_masks")  # A property or a plain attribute.


def _require_seed_argument(env: Any) -> None:
    try:
        inspect.signature(innermost(env).reset).bind(seed=0)
    except TypeError:
        raise UpslopeError(
            "reset takes no seed, as in the old Gym API. Declare it as "
            "reset(self, *, seed=None, options=None) and call super().reset(seed=seed)."
        ) from None


def as_flag(flag: Any) -> bool:
    if flag and flag != 1:
        raise UpslopeError(
            f"terminated and truncated must be true or false, not {brief(flag)}. The order is "
            "observation, reward, terminated, truncated, info."
        )
    return bool(flag)


def as_reward(reward: Any) -> float:
    try:
        return float(np.asarray(reward).item())
    except (TypeError, ValueError):
        raise UpslopeError(f"the reward must be one number, but is {brief(reward)}.") from None
