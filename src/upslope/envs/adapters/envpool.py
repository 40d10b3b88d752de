"""EnvPool's pools as Gymnasium vector environments that can be seeded."""

from typing import Any

import gymnasium as gym

from upslope.core.errors import UpslopeError, unknown_name
from upslope.envs.adapters.packages import derives_from, imported

_DEFAULT_ENVS = 16
_OWN_INFO = "env_id", "players", "elapsed_step"


def accepts(env: Any) -> bool:
    return derives_from(env, "envpool", "GymnasiumEnvPoolMixin")


def make(name: str, **kwargs: Any) -> Any:
    envpool = imported("envpool", "envpool")
    if name not in envpool.list_all_envs():
        raise unknown_name("EnvPool environment", name, envpool.list_all_envs())
    for key in kwargs.keys() & {"seed", "env_seed"}:
        raise UpslopeError(f"A pool is seeded by the run's own seed. Leave {key} out.")
    return envpool.make_gymnasium(name, **{"num_envs": _DEFAULT_ENVS} | kwargs)


class EnvPool(gym.vector.VectorEnv[Any, Any, Any]):
    """A pool takes a seed only when it is made, so a seeded `reset` makes another like it."""

    def __init__(self, pool: Any) -> None:
        self._pool, self._given, config = pool, pool, pool.spec.config
        if config.batch_size not in (0, config.num_envs) or config.max_num_players > 1:
            raise UpslopeError(
                "A pool must step all its environments at once, each with one player. Leave out "
                "batch_size and max_num_players."
            )
        self.num_envs, self.metadata = config.num_envs, dict(pool.metadata)
        self.single_observation_space = pool.single_observation_space
        self.single_action_space = pool.single_action_space

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            spec = self._given.spec  # Environment i gets seed + i, as an int32.
            config = spec.config._replace(seed=seed % (2**31 - self.num_envs), env_seed=[])
            self.close_extras()
            self._pool = type(self._given)(type(spec)(config))
        obs, info = self._pool.reset(options=options)
        return obs, _reported(info)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self._pool.step(actions)
        return obs, reward, terminated, truncated, _reported(info)

    def close_extras(self, **_: Any) -> None:
        if self._pool is not self._given:
            self._pool.close()


def _reported(info: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in info.items() if key not in _OWN_INFO}
