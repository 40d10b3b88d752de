"""Everything that `env` may be, behind one type."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import jax

from upslope.core.errors import UpslopeError, brief, wrap_user_error
from upslope.core.game import Game
from upslope.core.machine import usable_cores
from upslope.core.observation_keys import ALL_KEYS, ObservationKeys
from upslope.core.spaces import Spaces
from upslope.envs import atari
from upslope.envs.adapters.table import adapter_of
from upslope.envs.classic_control import JAX_PORTS
from upslope.envs.games.jax_game import JaxGame
from upslope.envs.games.joint_env import JointEnv
from upslope.envs.games.joint_jax_env import JointJaxEnv
from upslope.envs.games.lineup import Lineup, seated
from upslope.envs.games.pettingzoo import agents_of, has_agents
from upslope.envs.gymnasium_vector import GymnasiumVectorEnv, autoreset_mode
from upslope.envs.jax_env import JaxEnv
from upslope.envs.jax_vector import JaxVectorEnv, SteppedFromPython
from upslope.envs.registry import factory_for, is_patched, package_of
from upslope.envs.reset_options import WithResetOptions
from upslope.envs.subproc_vector import SubprocVectorEnv
from upslope.envs.sync_vector import SyncVectorEnv
from upslope.envs.vector_env import VectorEnv
from upslope.envs.wrappers import check_no_normalizers, close_all, time_limit

_STANDARD = "gymnasium.envs.", "ale_py."

LineupMaker = Callable[[], Lineup]
"""It is called only if the environment proves to be a game."""


@dataclass(frozen=True)
class EnvSpec:
    """An environment's spaces, and the way to get a batch of it."""

    spaces: Spaces
    compiled: JaxVectorEnv | None = None
    is_jax_port: bool = False
    make: Callable[[], Any] | None = None
    """Makes one Python environment, single or vector."""
    instance: Any = None
    """Without `make`, the user's own object, which is never cloned or closed."""
    is_vector: bool = False
    spares: list[Any] = field(default_factory=list)
    """Environments that have been made and are as good as new. They are used first."""
    count: int | None = None
    """The number of environments, if the user's object fixes it."""
    only_one: str | None = None
    """Why a process can hold only one instance, if that has been found."""
    time_limit: int | None = None
    """The most steps in an episode, where the environment states it."""
    preprocessing: str | None = None
    """What upslope does to the observations."""
    screen: tuple[int, ...] | None = None
    """The shape of the observations before preprocessing."""
    package: str | None = None
    """The module of an installed package's own id, if no script can have set anything in it."""
    keys: ObservationKeys | None = ALL_KEYS
    """How the spaces were read."""
    game: Game | None = None
    """The agents and teams of a multi-agent game, whose spaces and environment are joint ones."""
    make_batch: Callable[[int, int, int], Any] | None = None
    """The package's own vector environment, from a count, threads and the first one's index."""

    @property
    def factory(self) -> Callable[[], Any] | None:
        """Makes a single environment. Only with this can environments go to workers."""
        return None if self.is_vector else self.make

    @property
    def is_borrowed(self) -> bool:
        """Whether this is the user's own object."""
        return self.instance is not None

    @property
    def is_standard(self) -> bool:
        """Whether it is one of Gymnasium's or ale-py's, whose episodes depend on the seed alone."""
        return bool(self.package and self.package.startswith(_STANDARD))

    @property
    def critic_only(self) -> Sequence[str]:
        """The keys of the observation that the environment says no actor may read."""
        keys = getattr(self.compiled and self.compiled.env, "critic_only", ())
        return [keys] if isinstance(keys, str) else keys

    @property
    def frame_stack(self) -> int:
        """How many observations are usually seen at once."""
        return atari.FRAME_STACK if self.preprocessing == atari.NAME else 1

    def with_spaces(self, spaces: Spaces) -> "EnvSpec":
        """The same environment, with its observations stored as in these spaces."""
        spaces = self.game.settled(spaces) if self.game else spaces
        compiled = self.compiled and self.compiled.with_spaces(spaces)
        return dataclasses.replace(self, spaces=spaces, compiled=compiled)

    def take(self) -> Any:
        """A Python environment, for `release` once it has been used."""
        if self.make is None:
            return self.instance
        return self.spares.pop(0) if self.spares else self.make()

    def release(self, envs: Sequence[Any]) -> None:
        """Close environments, unless they are the user's own."""
        close_all(envs if self.make else ())

    def open(
        self, count: int, *, workers: int = 0, first_index: int = 0, restarts: int = 0
    ) -> VectorEnv:
        """`count` of a run's environments, or all of them if the user's object fixes the number."""
        if self.compiled:
            return SteppedFromPython(self.compiled, count)
        if self.is_vector:
            return GymnasiumVectorEnv(made(self.take), self.spaces, self.make, restarts)
        if self.make_batch:
            make = functools.partial(self.make_batch, count, workers or usable_cores(), first_index)
            return GymnasiumVectorEnv(made(make), self.spaces, make, restarts)
        if not self.make:
            return SyncVectorEnv([self.instance], self.spaces)
        if workers:
            self.close()
            return SubprocVectorEnv(self.make, self.spaces, count, workers, restarts)
        return SyncVectorEnv.make(self.take, self.spaces, count, first_index, restarts)

    def close(self) -> None:
        """Close what has been made and not used. More can still be opened."""
        close_all(self.spares)
        self.spares.clear()


def resolve(
    env: Any,
    kwargs: Mapping[str, Any] | None,
    compiled: bool | None,
    keys: ObservationKeys | None = ALL_KEYS,
    reset_options: Mapping[str, Any] | None = None,
    lineup: LineupMaker | None = None,
) -> EnvSpec:
    """Read the arguments that say what an environment is. `keys` are as for `Spaces.of`.

    A multi-agent game is refused unless there is a `lineup` for it.
    """
    check_names(kwargs, "env_kwargs")
    check_names(reset_options, "reset_options")
    compiled = False if reset_options and isinstance(env, str) and not compiled else compiled
    env_spec = _resolved(env, kwargs, compiled, keys, lineup)
    return _with_options(env_spec, reset_options) if reset_options else env_spec


def check_names(arguments: Any, name: str) -> None:
    """Raise unless some arguments are `None` or have names."""
    is_named = isinstance(arguments, Mapping) and all(isinstance(x, str) for x in arguments)
    if not (arguments is None or is_named):
        raise UpslopeError(f"{name} must map names to values, not be {brief(arguments)}.")


def _with_options(env_spec: EnvSpec, options: Mapping[str, Any]) -> EnvSpec:
    if env_spec.compiled or env_spec.is_vector:
        env_spec.close()
        raise UpslopeError(
            "reset_options cannot reach a vector or a JAX environment, which resets itself. Pass "
            "the class or a factory of a single Python environment, or use env_kwargs."
        )
    if env_spec.is_borrowed:
        return dataclasses.replace(env_spec, instance=WithResetOptions(env_spec.instance, options))
    assert env_spec.make
    make = functools.partial(WithResetOptions.made, env_spec.make, options)
    spares = [WithResetOptions(env, options) for env in env_spec.spares]
    return dataclasses.replace(env_spec, make=make, spares=spares, make_batch=None)


def _resolved(
    env: Any,
    kwargs: Mapping[str, Any] | None,
    compiled: bool | None,
    keys: ObservationKeys | None,
    lineup: LineupMaker | None,
) -> EnvSpec:
    if isinstance(env, str) and compiled is not False and not kwargs and has_jax_port(env):
        return _with_keys(_of_jax_port(env), keys)
    named = factory_for(env, in_python=compiled is False) if isinstance(env, str) else env
    if _is_environment(named):
        if kwargs:
            raise UpslopeError(
                "env_kwargs cannot apply to an environment that is already made. Pass its class "
                "or a factory, or leave env_kwargs out."
            )
        adapt = adapter_of(named)
        env_spec = _of_object(adapt(named) if adapt else named, None, keys, lineup)
    elif callable(named):
        _check_arguments(named, kwargs or {})
        env_made = made(factory := functools.partial(named, **(kwargs or {})))
        if adapt := adapter_of(env_made):
            env_made, factory = adapt(env_made), functools.partial(_make_and_adapt, adapt, factory)
        env_spec = _of_object(env_made, factory, keys, lineup)
        if isinstance(env, str):
            env_spec = dataclasses.replace(env_spec, package=package_of(env, kwargs or {}))
            if env_spec.is_standard and isinstance(env_made, atari.Atari) and not kwargs:
                env_spec = dataclasses.replace(env_spec, make_batch=atari.AtariBatch.like(env_made))
    else:
        raise _not_an_environment(named)
    if compiled and not env_spec.compiled:
        env_spec.close()
        raise UpslopeError(
            "compiled=True needs a JAX environment, or one of these ids as Gymnasium registers "
            f"it and with no env_kwargs: {', '.join(JAX_PORTS)}. Leave compiled out to step the "
            "environment in Python."
        )
    return env_spec


def _make_and_adapt(adapt: Callable[[Any], Any], make: Callable[[], Any]) -> Any:
    return adapt(make())


def takes_arguments(env: Any) -> bool:
    """Whether `env_kwargs` could apply. An instance or a partial has its own already."""
    return not (_is_environment(env) or isinstance(env, functools.partial))


def has_jax_port(env_id: str) -> bool:
    """Whether an id is still Gymnasium's own registration of a task that has a JAX port."""
    port, spec = JAX_PORTS.get(env_id), gym.registry.get(env_id)
    if not (port and spec) or spec.kwargs or spec.additional_wrappers:
        return False
    is_same = (spec.entry_point, spec.max_episode_steps) == (port.entry_point, port.time_limit)
    return is_same and not is_patched(port.entry_point)


@functools.cache
def _of_jax_port(env_id: str) -> EnvSpec:
    return _of_compiled(JaxVectorEnv(JAX_PORTS[env_id], jax.random.split), is_jax_port=True)


def _of_compiled(env: JaxVectorEnv, *, is_jax_port: bool = False) -> EnvSpec:
    return EnvSpec(env.spaces, env, is_jax_port)


def _with_keys(env_spec: EnvSpec, keys: ObservationKeys | None) -> EnvSpec:
    return env_spec.with_spaces(
        Spaces.of(env_spec.spaces.observation.gym, env_spec.spaces.action.gym, keys)
    )


def _check_arguments(make: Callable[..., Any], kwargs: Mapping[str, Any]) -> None:
    """A constructor that takes all its settings as one dict, as RLlib's do, needs that dict."""
    with contextlib.suppress(ValueError):  # It has no signature.
        parameters = inspect.signature(make).parameters
        if len(parameters) == 1:
            ((name, only),) = parameters.items()
            is_unmet = kwargs.keys() != {name} and (kwargs or only.default is only.empty)
            if is_unmet and only.kind == only.POSITIONAL_OR_KEYWORD:
                raise UpslopeError(
                    f"The environment takes the one argument {name}, and env_kwargs gives "
                    f"{', '.join(kwargs) or 'none'}. Pass it by that name. If it is a dict of "
                    f'settings, nest them: env_kwargs={{"{name}": {{...}}}}.'
                )


def made(factory: Callable[[], Any]) -> Any:
    """What a factory makes, if that is an environment."""
    try:
        env = factory()
    except Exception as error:
        raise wrap_user_error("Making the environment", error) from error
    if not _is_environment(env):
        raise _not_an_environment(env)
    return env


def _of_object(
    env: Any,
    factory: Callable[[], Any] | None,
    keys: ObservationKeys | None,
    lineup: LineupMaker | None,
) -> EnvSpec:
    """The spec of `env`, which is the user's own or else a sample that `factory` made."""
    if has_agents(env):
        try:
            return _of_game(env, factory, keys, lineup)
        except UpslopeError:
            close_all([env] if factory else ())
            raise
    if isinstance(env, JaxEnv) or "key" in inspect.signature(env.reset).parameters:
        return _of_compiled(JaxVectorEnv(env, spaces=_spaces(env, "", keys)))
    is_vector = hasattr(env, "single_action_space") or isinstance(env, gym.vector.VectorEnv)
    is_atari = isinstance(env, atari.Atari)
    try:
        spaces = _spaces(env, "single_" * is_vector, keys)
        check_no_normalizers(env)
        if is_vector:
            autoreset_mode(env)
    except UpslopeError:
        close_all([env] if factory else ())
        raise
    return EnvSpec(
        spaces,
        make=factory,
        instance=None if factory else env,
        is_vector=is_vector,
        spares=[env] if factory else [],
        count=env.num_envs if is_vector else None if factory else 1,
        time_limit=time_limit(env),
        preprocessing=atari.NAME if is_atari else None,
        screen=env.screen if is_atari else None,
        keys=keys,
    )


def _of_game(
    env: Any,
    factory: Callable[[], Any] | None,
    keys: ObservationKeys | None,
    lineup: LineupMaker | None,
) -> EnvSpec:
    if lineup is None:
        raise UpslopeError(
            "This is a multi-agent game, and data sets hold the experience of one agent. Wrap it "
            "as a Gymnasium environment for that agent."
        )
    is_compiled = "key" in inspect.signature(env.reset).parameters
    if is_compiled and not isinstance(env, JaxGame):
        raise UpslopeError("A multi-agent game in JAX must derive from up.JaxGame, or be pgx's.")
    seating = seated(lineup(), env, agents_of(env), keys)
    known: dict[str, Any] = {"game": seating.game, "keys": seating.keys}
    if is_compiled:
        compiled = JaxVectorEnv(JointJaxEnv(env, seating), spaces=seating.spaces)
        return EnvSpec(seating.spaces, compiled, **known)
    joint = JointEnv(env, seating)
    if not factory:
        return EnvSpec(seating.spaces, instance=joint, count=1, **known)
    make = functools.partial(_make_and_adapt, functools.partial(JointEnv, seating=seating), factory)
    return EnvSpec(seating.spaces, make=make, spares=[joint], **known)


def _spaces(env: Any, prefix: str, keys: ObservationKeys | None) -> Spaces:
    if hasattr(env, "step_async") and hasattr(env, "env_method"):
        raise UpslopeError(
            "This is a Stable-Baselines3 VecEnv. Pass the environment's class or a factory, or "
            "a Gymnasium vector environment."
        )
    names = [f"{prefix}observation_space", f"{prefix}action_space"]
    for name in names:
        if getattr(env, name, None) is None:
            raise UpslopeError(f"{type(env).__name__} has no {name}. Set it in __init__.")
    return Spaces.of(getattr(env, names[0]), getattr(env, names[1]), keys)


def _is_environment(env: Any) -> bool:
    has_methods = hasattr(env, "reset") and hasattr(env, "step")
    return bool(adapter_of(env)) or (has_methods and not isinstance(env, type))


def _not_an_environment(value: Any) -> UpslopeError:
    return UpslopeError(
        f"{brief(value)} is not an environment. Give a Gymnasium id, file.py:Name, a class or a "
        "factory, an instance, a vector environment, a JAX environment or a PettingZoo game. "
        "Any other simulator needs up.register_adapter, with accepts and adapt."
    )
