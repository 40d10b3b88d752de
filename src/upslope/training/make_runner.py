"""Choosing a run's runner: compiled, host, offline or Ray."""

import functools
from collections.abc import Callable, Sequence

from upslope.backend.cache import configure_jax
from upslope.config.agent_config import AgentConfig
from upslope.core.interfaces import BuiltAgent
from upslope.core.spaces import Spaces
from upslope.envs.spec import EnvSpec
from upslope.learning.addon import Addon
from upslope.registry import build
from upslope.runners.base import Runner, Schedules
from upslope.runners.compiled import CompiledRunner
from upslope.runners.devices import Placement
from upslope.runners.host import HostRunner
from upslope.runners.offline import OfflineRunner
from upslope.runners.ray.session import import_ray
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
    if not (ray := options.ray):
        return _local(lambda: agent, env_spec, schedules, placement, options.env_restarts, workers)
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
    make_runner = functools.partial(
        _local, make_agent, env_spec, schedules, placement, options.env_restarts
    )
    local = _local(lambda: agent, env_spec, schedules, placement)
    return SeedsRunner(make_runner, local, ray.address, layout.workers)


def _local(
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
    settings: AgentConfig, spaces: Spaces, addons: Sequence[Addon]
) -> BuiltAgent:
    configure_jax()
    return build(settings, spaces, addons)
