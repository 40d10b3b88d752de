"""Choosing a run's runner: compiled, host, offline, game or Ray."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from upslope.backend.cache import configure_jax
from upslope.config.agent_config import AgentConfig
from upslope.core.game import Game
from upslope.core.interfaces import BuiltAgent
from upslope.core.spaces import Spaces
from upslope.envs.spec import EnvSpec
from upslope.learning.addon import Addon
from upslope.registry import built
from upslope.runners.base import Runner, Schedules
from upslope.runners.compiled import CompiledRunner
from upslope.runners.devices import Placement
from upslope.runners.game import GameRunner
from upslope.runners.game_sources import Part, local_sources
from upslope.runners.host import HostRunner
from upslope.runners.offline import OfflineRunner
from upslope.runners.ray.session import import_ray
from upslope.training.games import copy_period_steps
from upslope.training.run_config import RunConfig


def make_runner(
    config: RunConfig,
    agent: BuiltAgent,
    env_spec: EnvSpec,
    schedules: Schedules,
    placement: Placement,
    last_iteration: int,
    workers: int,
) -> Runner:
    """The runner, which has opened no environment and started no worker yet."""
    options = config.options
    if config.is_offline:
        return OfflineRunner(agent, schedules, placement)
    if config.game:
        return _game_runner(config, agent, env_spec, schedules, workers)
    if not (ray := options.ray):
        return _local_runner(
            lambda: agent, env_spec, schedules, placement, options.env_restarts, workers
        )
    import_ray()
    env_spec.close()  # Its spare environments cannot be sent to workers.
    from upslope.runners.ray.runner import RayRunner
    from upslope.runners.ray.seed_runner import SeedsRunner

    layout = ray.layout(config.agent, options.seeds).fitted(options.seeds, agent.rollout_shape[1])
    make_agent = functools.partial(
        _built_on_a_worker, config.agent, env_spec.spaces, config.all_addons
    )
    if layout.mode != "seeds":
        return RayRunner(
            make_agent,
            agent,
            env_spec,
            schedules,
            ray,
            layout,
            last_iteration,
            options.env_restarts,
        )
    make_local = functools.partial(
        _local_runner, make_agent, env_spec, schedules, placement, options.env_restarts
    )
    local = _local_runner(lambda: agent, env_spec, schedules, placement)
    return SeedsRunner(make_local, local, ray.address, layout.workers)


def _game_runner(
    config: RunConfig, agent: Any, env_spec: EnvSpec, schedules: Schedules, workers: int
) -> Runner:
    options = config.options
    sources = local_sources(agent, env_spec, workers, options.env_restarts)
    if options.ray and (layout := config.layout):
        import_ray()
        env_spec.close()
        from upslope.runners.ray.game_source import ray_sources
        from upslope.runners.ray.rollout_worker import WorkerConfig

        arguments = config.agent, env_spec.spaces, config.all_addons, config.game
        make: Any = functools.partial(_part_on_a_worker, *arguments)
        layout = layout.fitted(options.seeds, agent.rollout_shape[1])
        own = WorkerConfig(make, env_spec, schedules, layout, 0, 0, restarts=options.env_restarts)
        sources = ray_sources(Part(agent), own, options.ray.address)
    return GameRunner(agent, sources, schedules, copy_period_steps(config))


def _part_on_a_worker(*arguments: Any) -> Part:
    return Part(_built_on_a_worker(*arguments))


def _local_runner(
    make_agent: Callable[[], BuiltAgent],
    env_spec: EnvSpec,
    schedules: Schedules,
    placement: Placement,
    restarts: int = 0,
    workers: int = 0,
) -> Runner:
    agent = make_agent()
    if env_spec.compiled:
        return CompiledRunner(agent, env_spec.compiled, schedules, placement)
    open_batch = functools.partial(
        env_spec.open, agent.rollout_shape[1], workers=workers, restarts=restarts
    )
    return HostRunner(agent, open_batch, schedules, placement)


def _built_on_a_worker(
    settings: AgentConfig, spaces: Spaces, addons: Sequence[Addon], game: Game | None = None
) -> Any:
    configure_jax()
    return built(settings, spaces, addons, game)
