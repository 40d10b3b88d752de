"""Whole episodes for evaluation: successive ones, the same for every policy, and no more."""

from typing import Any

import jax

from upslope.core.transitions import TimeStep
from upslope.envs.gymnasium_vector import GymnasiumVectorEnv
from upslope.envs.jax_vector import SteppedFromPython
from upslope.envs.observed import ObservedEnv, Watch
from upslope.envs.seeding import Seeding
from upslope.envs.spec import EnvSpec, made
from upslope.envs.sync_vector import SyncVectorEnv
from upslope.envs.vector_env import numbers_in, unpack_reset, unpack_step
from upslope.envs.wrappers import same_state, state_of

_STANDARD_ENVS, _JAX_ENVS = 8, 256


class EpisodeRounds:
    """Rounds in which each environment plays one episode.

    A user's environment gets one instance, since an episode may depend on the one before, as when
    it walks through test cases. It is kept for the next evaluation unless its past shows.
    """

    def __init__(self, env_spec: EnvSpec, max_envs: int, watch: Watch | None = None) -> None:
        if env_spec.compiled:
            size = 1 if env_spec.compiled.has_history else _JAX_ENVS
        else:
            size = _STANDARD_ENVS if env_spec.is_standard else 1
        self.size = env_spec.count if env_spec.is_vector and env_spec.count else min(size, max_envs)
        self._env_spec, self._watch = env_spec, watch
        self._envs: list[Any] = []
        self._singles: list[_OneEpisode] = []
        self._opening: tuple[bytes, dict[str, str]] | None = None
        self.batch: SyncVectorEnv | GymnasiumVectorEnv | SteppedFromPython

    def begin(self, seed: int, played: int, wanted: int) -> TimeStep:
        """Start the next round, after `played` of the `wanted` episodes of `seed`."""
        if played:
            return self._reset(seed, played, wanted)
        if self._envs and self._opening:
            timestep = self._reset(seed, 0, wanted)
            obs, state = self._opening
            is_same = obs == _bytes_of(timestep) and same_state(state, state_of(self._envs[0]))
            if is_same or self._env_spec.is_standard or self._env_spec.is_borrowed:
                return timestep
        self.close()
        self._open()
        timestep = self._reset(seed, 0, wanted)
        self._opening = (_bytes_of(timestep), state_of(self._envs[0])) if self._envs else None
        return timestep

    def raw_observation(self, timestep: TimeStep, index: int) -> Any:
        """An environment's observation as it gave it, or as nearly as a batch has kept it."""
        if self._singles:
            return self._singles[index].last[0]
        return self._env_spec.spaces.observation.map(
            lambda leaf, x: leaf.shifted(x[index], 1).astype(leaf.dtype), timestep.obs
        )

    def last_numbers(self, index: int) -> dict[str, float]:
        """The numbers in the latest info of an environment, unless it is a vector one."""
        if isinstance(self.batch, SteppedFromPython):
            return self.batch.last_numbers(index)
        return numbers_in(self._singles[index].last[1]) if self._singles else {}

    def replace(self) -> None:
        """Continue with new environments after a crash."""
        self.close()
        self._open()

    def close(self) -> None:
        """Release the environments. A later round makes new ones."""
        self._env_spec.release(self._envs)
        self._envs, self._singles, self._opening = [], [], None

    def _open(self) -> None:
        env_spec = self._env_spec
        if env_spec.compiled:
            self.batch = SteppedFromPython(env_spec.compiled, self.size, one_by_one=True)
            return
        for _ in range(1 if env_spec.is_vector else self.size):
            self._envs.append(made(env_spec.take))
        if env_spec.is_vector:
            self.batch = GymnasiumVectorEnv(self._envs[0], env_spec.spaces)
            return
        self._singles = [_OneEpisode(env, self._watch, env_spec.is_standard) for env in self._envs]
        self.batch = SyncVectorEnv(self._singles, env_spec.spaces)

    def _reset(self, seed: int, played: int, wanted: int) -> TimeStep:
        for single in self._singles:
            single.seeds = range(seed, seed + wanted)
        return self.batch.reset(seed + played)


class _OneEpisode(ObservedEnv):
    """Starts an episode only for one of its `seeds`, and then stands still at its end."""

    def __init__(self, env: Any, watch: Watch | None, is_standard: bool) -> None:
        super().__init__(env, watch or (lambda *_: None))
        self.seeds = range(0)
        self._seeding = None if is_standard else Seeding(env)
        self._is_over = True
        self.last: tuple[Any, Any] = None, None
        """The latest observation and info."""

    def reset(self, *, seed: int | None = None) -> Any:  # type: ignore[override]
        if seed is not None and seed in self.seeds:
            seeding, is_first = self._seeding, seed == self.seeds[0]
            result = seeding.reset(seed, is_first) if seeding else self._env.reset(seed=seed)
            self._watch(self._env, result, True)
            self.last, self._is_over = unpack_reset(result), False
        return self.last

    def step(self, action: Any) -> Any:
        if self._is_over:
            return self.last[0], 0.0, False, False, self.last[1]
        obs, _, terminated, truncated, info = result = unpack_step(super().step(action))
        self.last, self._is_over = (obs, info), bool(terminated or truncated)
        return result


def _bytes_of(timestep: TimeStep) -> bytes:
    return b"".join(x.tobytes() for x in jax.tree.leaves(timestep.obs))
