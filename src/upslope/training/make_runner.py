"""Which runner a plan gets."""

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
from upslope.runners.ray.session import import_ray
from upslope.training.run_config import RunConfig


def make_runner(
    plan: RunConfig,
    agent: BuiltAgent,
    source: EnvSpec,
    schedules: Schedules,
    placement: Placement,
    last_iteration: int,
    workers: int,
) -> Runner:
    """Nothing is opened or started yet."""
    options = plan.options
    if not (ray := options.ray):
        return _local(lambda: agent, source, schedules, placement, options.env_restarts, workers)
    import_ray()
    source.close()  # Its spare copies cannot travel.
    from upslope.runners.ray.runner import RayRunner
    from upslope.runners.ray.seed_runner import SeedsRunner

    layout = ray.layout(plan.agent, options.seeds).fitted(options.seeds, agent.rollout_shape[1])
    make_agent = functools.partial(_built_on_a_worker, plan.agent, source.spaces, plan.addons)
    if layout.mode != "seeds":
        return RayRunner(
            make_agent, agent, source, schedules, ray, layout, last_iteration, options.env_restarts
        )
    make_runner = functools.partial(
        _local, make_agent, source, schedules, placement, options.env_restarts
    )
    local = _local(lambda: agent, source, schedules, placement)
    return SeedsRunner(make_runner, local, ray.address, layout.workers)


def _local(
    make_agent: Callable[[], BuiltAgent],
    source: EnvSpec,
    schedules: Schedules,
    placement: Placement,
    restarts: int = 0,
    workers: int = 0,
) -> Runner:
    agent = make_agent()
    if source.compiled:
        return CompiledRunner(agent, source.compiled, schedules, placement)
    open_batch = functools.partial(
        source.open, agent.rollout_shape[1], workers=workers, restarts=restarts
    )
    return HostRunner(agent, open_batch, schedules, placement)


def _built_on_a_worker(
    settings: AgentConfig, spaces: Spaces, addons: Sequence[Addon]
) -> BuiltAgent:
    configure_jax()
    return build(settings, spaces, addons)
