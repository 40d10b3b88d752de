"""The user's own Gymnasium vector environment, in any autoreset mode."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

from upslope.core.errors import UpslopeError, wrap_user_error
from upslope.core.leaf import Tree
from upslope.core.masks import MASK_KEYS, MaskLayout, mask_in
from upslope.core.spaces import Spaces
from upslope.core.transitions import StepResult, TimeStep, first_timestep, next_timestep, where_rows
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
from upslope.envs.wrappers import close_all, innermost

_REUSED = (
    "in same-step mode the reset overwrites an episode's last observation, because the environment "
    "reuses its array. Return a new one each time, or pass the class or a factory of a single one."
)


def autoreset_mode(env: Any) -> AutoresetMode:
    """A vector environment's autoreset mode. Guessing it would corrupt every episode's end."""
    try:  # Gymnasium 1.3 shares `metadata` among vector environments of the same class.
        own = getattr(innermost(env), "autoreset_mode", None)
        return AutoresetMode(own or env.metadata["autoreset_mode"])
    except (AttributeError, KeyError, ValueError):
        raise UpslopeError(
            "The vector environment does not say when it resets. Set its "
            'metadata["autoreset_mode"] to a gymnasium.vector.AutoresetMode.'
        ) from None


class GymnasiumVectorEnv:
    """A Gymnasium vector environment as a `VectorEnv`, with true transitions in any autoreset mode.

    In next-step mode an environment spends a step on its reset. Gymnasium's own classes can reset
    single environments instead, so they give exactly the rows of the other modes. For any other
    class, that step is marked as not real.
    """

    def __init__(
        self, env: Any, spaces: Spaces, factory: Callable[[], Any] | None = None, restarts: int = 0
    ) -> None:
        self.size: int = env.num_envs
        self.masks = MaskLayout(spaces.action)
        self._space = spaces.observation
        self._factory, self._restarts = factory, Restarts(restarts)
        self._seed, self._requests = 0, list[EnvCall]()
        self._steps = 0
        self._adopt(env)

    def reset(self, seed: int | None) -> TimeStep:
        self._seed = self._seed if seed is None else seed
        try:
            return self._reset(seed)
        except Exception as error:
            return self._restart(wrap_env_error("The vector environment, in reset,", error))

    def step(self, actions: Tree, info_keys: tuple[str, ...] = ()) -> VectorStep:
        self._steps += 1
        try:
            return self._step(actions, info_keys)._replace(crashes=self._restarts.report())
        except Exception as error:
            who = f"The vector environment, at its step {self._steps},"
            return VectorStep.crashed(
                self._restart(wrap_env_error(who, error)), self._restarts.report(), info_keys
            )

    def call(self, request: EnvCall) -> list[Any]:
        """Each environment's result, or a single one if there are no separate environments."""
        try:
            results = self._call(request)
        except Exception as error:
            raise wrap_user_error(f"The vector environment, in {request.name},", error) from error
        self._requests += [request] * bool(self._restarts.allowed)
        return results

    def close(self) -> None:
        """Close the environment, unless it is someone else's."""
        close_all([self._env] if self._factory else ())

    def waiting_for(self) -> str:
        """The name of what a blocked call is waiting for."""
        return "The vector environment"

    def _adopt(self, env: Any) -> None:
        self._env = env
        self._mode = AutoresetMode.DISABLED if _resets_individually(env) else autoreset_mode(env)
        self._mask_method = _mask_method(env) if self.masks.size else None
        self._resetting = np.zeros(self.size, bool)
        self._keeps_final_obs = False

    def _reset(self, seed: int | None) -> TimeStep:
        self._resetting = np.zeros(self.size, bool)
        return first_timestep(*self._read(*unpack_reset(self._env.reset(seed=seed))), np)

    def _restart(self, error: UpslopeError) -> TimeStep:
        while True:
            self._restarts.spend(error)
            assert self._factory
            self.close()
            try:
                self._adopt(self._factory())
                for request in self._requests:
                    self._call(request)
                return self._reset(restart_seed(self._seed, self._restarts.made))
            except Exception as again:
                error = wrap_env_error("The vector environment, in a restart,", again)

    def _call(self, request: EnvCall) -> list[Any]:
        inner = innermost(self._env)
        if isinstance(inner, gym.vector.SyncVectorEnv):
            return [request.on(env) for env in inner.envs]
        if not isinstance(inner, gym.vector.AsyncVectorEnv):
            return [request.on(inner)]
        if not all(inner.call("has_wrapper_attr", request.name)):
            raise UpslopeError(f"its environments have no attribute {request.name!r}.")
        if request.kwargs is None:
            inner.set_attr(request.name, list(request.args) * self.size)
            return [None] * self.size
        return list(inner.call(request.name, *request.args, **request.kwargs))

    def _step(self, actions: Tree, info_keys: tuple[str, ...]) -> VectorStep:
        raw_obs, reward, terminated, truncated, info = unpack_step(self._env.step(actions))
        real = ~self._resetting
        reward = np.where(real, np.asarray(reward, np.float64).reshape(self.size), 0)
        terminated = np.asarray(terminated, bool).reshape(self.size) & real
        truncated = np.asarray(truncated, bool).reshape(self.size) & real
        ended = terminated | truncated
        obs, mask = next_obs, next_mask = self._read(raw_obs, info)
        same_step = self._mode == AutoresetMode.SAME_STEP
        last_info = info.get("final_info", info) if same_step else info
        infos = {int(i): _info_of(last_info, int(i)) for i in np.flatnonzero(ended)}
        values = self._info_values(info_keys, info, real, infos) if info_keys else None

        if infos and same_step:
            next_obs, next_mask = self._final(raw_obs, obs, mask, info, infos)
        elif infos and self._mode == AutoresetMode.DISABLED:
            result = self._env.reset(options={"reset_mask": ended.copy()})
            fresh_obs, fresh_mask = self._read(*unpack_reset(result))
            obs = self._space.map(
                lambda _, new, old: where_rows(ended, new, old, np), fresh_obs, obs
            )
            mask = where_rows(ended, fresh_mask, mask, np)
        elif self._mode == AutoresetMode.NEXT_STEP:
            self._resetting = ended
            mask = mask | ended[:, None]  # The next action of these environments is ignored.

        step_result = StepResult(reward, terminated, truncated, next_obs, next_mask, values)
        timestep = next_timestep(step_result, obs, mask, np)
        numbers = {index: numbers_in(last) for index, last in infos.items()}
        return VectorStep(
            step_result, timestep._replace(first=timestep.first | ~real), numbers, real
        )

    def _info_values(
        self, keys: tuple[str, ...], info: Any, real: Any, last_infos: Mapping[int, Any]
    ) -> Any:
        """`StepResult.info`. In same-step mode, `info` is the reset's wherever an episode ended."""
        if last_infos and self._mode == AutoresetMode.SAME_STEP and "final_info" not in info:
            raise UpslopeError(
                f'in same-step mode an ended episode needs info["final_info"], to read '
                f"{', '.join(keys)} from its last step. Provide it, or use another autoreset mode."
            )
        values = blank_info(keys, self.size) or {}
        for i in np.flatnonzero(real).tolist():
            try:
                write_info(values, i, last_infos[i] if i in last_infos else _info_of(info, i))
            except UpslopeError as error:
                raise UpslopeError(f"in environment {i}, {error}") from None
        return values

    def _read(self, raw_obs: Any, info: Any) -> tuple[Tree, NDArray[np.bool_]]:
        obs = self._space.map(lambda leaf, value: leaf.conform(value, (self.size,)), raw_obs)
        if self._mask_method:
            given = self._mask_method()
        elif mask_in(info) is not None:
            given = [mask_in(_info_of(info, i, only=MASK_KEYS)) for i in range(self.size)]
        else:
            return obs, self.masks.read(mask_in(raw_obs), (self.size,))
        return obs, np.stack([self.masks.read(mask) for mask in given])

    def _final(
        self,
        shown: Any,
        obs: Tree,
        mask: NDArray[np.bool_],
        info: Any,
        last_infos: Mapping[int, Any],
    ) -> tuple[Tree, NDArray[np.bool_]]:
        """The true successors in same-step mode, where `obs` already shows the new episodes."""
        if "final_obs" not in info:
            raise UpslopeError('in same-step mode an ended episode needs info["final_obs"].')
        final = info["final_obs"]
        one_by_one = isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object)
        next_obs, next_mask = self._space.map(lambda _, value: value.copy(), obs), mask.copy()
        for i, last_info in last_infos.items():
            raw_obs = final[i] if one_by_one else self._space.map(lambda _, x, i=i: x[i], final)
            for leaf in self._space.leaves:
                if np.may_share_memory(leaf.pick(raw_obs), leaf.pick(shown)):
                    raise UpslopeError(_REUSED)
                last, start = leaf.conform(leaf.pick(raw_obs)), leaf.pick(obs)[i]
                if not self._keeps_final_obs and np.array_equal(last, start):
                    self._check_not_reused(i)
                leaf.pick(next_obs)[i] = last
            next_mask[i] = self.masks.read(mask_in(last_info, raw_obs))
        return next_obs, next_mask

    def _check_not_reused(self, index: int) -> None:
        """The last observation equals the first of the next episode. Has a reset overwritten it?"""
        self._keeps_final_obs = True
        inner = innermost(self._env)
        if not isinstance(inner, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv):
            return
        with contextlib.closing(inner.env_fns[index]()) as env:
            env.reset(seed=0)
            env.action_space.seed(0)
            last = env.step(env.action_space.sample())[0]
            start = env.reset()[0]
        if any(np.shares_memory(x.pick(last), x.pick(start)) for x in self._space.leaves):
            raise UpslopeError(_REUSED)


def _resets_individually(env: Any) -> bool:
    if autoreset_mode(env) != AutoresetMode.NEXT_STEP:
        return False
    # Without shared memory, an AsyncVectorEnv would reset the environment again on its next step.
    return type(env) is gym.vector.SyncVectorEnv or (
        type(env) is gym.vector.AsyncVectorEnv and env.shared_memory
    )


def _mask_method(env: Any) -> Any:
    for holder in (env, innermost(env)):
        if callable(method := getattr(holder, "action_masks", None)):
            return method
    if isinstance(holder, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv) and all(
        holder.call("has_wrapper_attr", "action_masks")
    ):
        return lambda: holder.call("action_masks")
    return None


def _info_of(info: Any, index: int, only: tuple[str, ...] = ()) -> dict[Any, Any]:
    """One environment's part of a vector info, where "_key" flags those that have "key"."""
    part: dict[Any, Any] = {}
    for key in [key for key in only if key in info] if only else info:
        value, present = info[key], info.get(f"_{key}")
        is_flag = isinstance(key, str) and key.startswith("_") and key[1:] in info
        if is_flag or (present is not None and not present[index]):
            continue
        if isinstance(value, Mapping):
            part[key] = _info_of(value, index)
        elif isinstance(value, list) or (hasattr(value, "ndim") and value.ndim):
            part[key] = value[index] if index < len(value) else None
    return part
