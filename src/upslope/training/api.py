"""`train` and `resume`."""

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any, Never

from upslope.addons.listing import checked_addons
from upslope.config.agent_config import AgentConfig
from upslope.config.aliases import OTHER_LIBRARIES, unknown_setting
from upslope.core.errors import UpslopeError, brief
from upslope.data.dataset import Dataset
from upslope.envs.games.lineup import Fixed
from upslope.inference.policy import Policy
from upslope.io.run_folder import RunFolder
from upslope.registry import AGENTS, given_agent
from upslope.runners.devices import Devices
from upslope.runners.ray.config import Ray
from upslope.training.auto import Auto
from upslope.training.callback import Callback
from upslope.training.launch import launch
from upslope.training.resuming import ENVIRONMENT, continued, recorded_config
from upslope.training.run import Run, kept_by
from upslope.training.run_config import (
    RunConfig,
    has_preset,
    settings_for,
)
from upslope.training.run_options import RunOptions


def train(
    agent: str | AgentConfig,
    env: Any,
    *,
    steps: float | None = None,
    minutes: float | None = None,
    seed: int = 0,
    seeds: int = 1,
    addons: Sequence[Any] = (),
    out: str | os.PathLike[str] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    reset_options: Mapping[str, Any] | None = None,
    compiled: bool | None = None,
    env_workers: int | None = None,
    runner: Devices | Ray | None = None,
    init: Policy | str | os.PathLike[str] | None = None,
    eval_env: Any = None,
    eval_env_kwargs: Mapping[str, Any] | None = None,
    eval_reset_options: Mapping[str, Any] | None = None,
    eval_every: float | None = None,
    eval_episodes: int = 10,
    checkpoint_every: float | None = None,
    tensorboard: bool | Sequence[str] = False,
    callback: Callback | Sequence[Callback] | None = None,
    progress: bool | None = None,
    env_restarts: int = 0,
    eval_sample: bool = False,
    max_episode_steps: int | None = None,
    data: Dataset | str | os.PathLike[str] | None = None,
    teams: Mapping[str, Sequence[str] | Fixed] | None = None,
    **_others: Never,
) -> Run:
    """Train an agent. Every count and interval is in transitions per seed.

    An error or a `KeyboardInterrupt` that ends a run has the run so far as its `run`.

    Args:
        agent: "auto", which chooses one; an agent such as `PPO()`; "file.py:Name"; or a name,
            which means the environment's preset if it has one and the defaults otherwise.
        env: A Gymnasium id, "file.py:Name", a class or factory, an instance, a vector
            environment, a `JaxEnv` or what an adapter takes. Or a multi-agent game: PettingZoo's,
            pgx's or a `JaxGame`; steps are then decisions of the learning agents. Or a `Dataset`,
            to learn from that alone; steps are then gradient steps, and 20,000 by default.
        steps: Rounded up to a whole iteration. `None` is the preset's budget, or for "auto" 50,000,
            and in a game 500,000.
        minutes: A budget of wall time for all seeds, in place of `steps` or beside it. Schedules
            span whichever ends the run.
        seed: The first seed.
        seeds: How many consecutive seeds to run. On CPU each equals its solo run.
        addons: Changes to the agent's losses or rules: `Auxiliary`, `CostLimit`, `Curiosity`,
            `Hindsight`, `Prune`, `SelfPlay`, `Loss`, `Reward`, `UseRule`.
        out: A new folder for the config, metrics, policies and checkpoints.
        env_kwargs: Arguments for the id, class or factory.
        reset_options: The `options` of every `reset`.
        compiled: `None` uses an id's JAX port if it has one, `False` never does, and `True`
            raises an error if there is none.
        env_workers: Processes that step Python environments. `None` starts them only for an
            installed package's id whose steps are slow.
        runner: `Devices(n)` shards each seed over n devices, and `Ray(n, address)` runs on n
            Ray actors. `None` is this process and one device.
        init: A policy to start from, or its file. One with other networks is distilled.
        eval_env: The environment for evaluations, if it is not `env`.
        eval_env_kwargs: Arguments for `eval_env`; or without one, changes to `env_kwargs`.
        eval_reset_options: The `options` of every `reset` in evaluations.
        eval_every: Transitions between evaluations. With only one of those three, a tenth of the
            run.
        eval_episodes: Episodes in each evaluation.
        checkpoint_every: `None` is every tenth of the run, and at least every five minutes.
        tensorboard: `True` logs the scalars in `out`. So does a list, along with what it names of
            "weights", "gradients", "activations" and "frames".
        callback: Is given each row of the history, and stops the run by returning true; or a list
            of such. The row has the current `policy`, and its `envs.call(name, *args)` and
            `envs.set_attr(name, value)` reach the environments.
        progress: `False` prints nothing.
        env_restarts: How many times a seed's environments may be restarted after a crash.
        eval_sample: Sample actions in evaluations, instead of acting greedily.
        max_episode_steps: Truncate evaluation episodes at this length. `None` plays them whole.
        data: Logs to use beside `env`. Agents with replay sample from them, and others start from
            a clone.
        teams: In a multi-agent game, the agents that share each policy, and any that are `Fixed`.
            The others share by equal spaces.
    """
    for name in _others:
        raise _misplaced(name, settings_for(agent, env))
    numbers: dict[str, Any] = {
        "steps": steps,
        "minutes": minutes,
        "seed": seed,
        "seeds": seeds,
        "compiled": compiled,
        "env_workers": env_workers,
        **_options_of(runner),
        "eval_every": eval_every,
        "eval_episodes": eval_episodes,
        "eval_sample": eval_sample,
        "max_episode_steps": max_episode_steps,
        "env_restarts": env_restarts,
        "checkpoint_every": checkpoint_every,
        "tensorboard": tensorboard,
    }
    config = RunConfig(
        agent=settings_for(agent, env, env_kwargs),
        has_preset=has_preset(agent, env, env_kwargs),
        env=env,
        options=RunOptions(**numbers),
        env_kwargs=env_kwargs,
        reset_options=reset_options,
        eval_env=eval_env,
        eval_env_kwargs=eval_env_kwargs,
        eval_reset_options=eval_reset_options,
        init=init,
        data=data,  # type: ignore[arg-type]
        teams=teams,  # type: ignore[arg-type]
        addons=checked_addons(addons),
    )
    folder = None if out is None else RunFolder.at(out)
    if folder:
        folder.require_free()
    return launch(config, folder, callback=callback, progress=progress)


def resume(
    path: Run | str | os.PathLike[str],
    *,
    steps: float | None = None,
    minutes: float | None = None,
    env: Any = None,
    agent: Any = None,
    addons: Sequence[Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    reset_options: Mapping[str, Any] | None = None,
    env_workers: int | None = None,
    runner: Devices | Ray | None = None,
    eval_env: Any = None,
    eval_env_kwargs: Mapping[str, Any] | None = None,
    eval_reset_options: Mapping[str, Any] | None = None,
    tensorboard: bool | Sequence[str] | None = None,
    callback: Callback | Sequence[Callback] | None = None,
    progress: bool | None = None,
    env_restarts: int | None = None,
    teams: Mapping[str, Sequence[str] | Fixed] | None = None,
    **_others: Never,
) -> Run:
    """Continue a `Run`, or the run in a folder, to its own total or to new `steps` or `minutes`.

    A folder holds no code: pass `env`, `eval_env`, their arguments, `teams`, `agent` or `addons`
    again if they held yours. `agent` may also change real-valued settings, such as the learning
    rate. A compiled run continues bit for bit. A Python environment, and any game, starts new
    episodes. The run is on Ray only if `runner` says so, whatever it was on before.
    """
    for name in _others:
        if any(name in x.schedules() for x in AGENTS.values()):
            raise UpslopeError(f"Set {name} on the agent, as in agent=up.PPO({name}=...).")
        raise unknown_setting("argument", name, [*inspect.signature(resume).parameters][:-1])
    given: dict[str, Any] = {"steps": steps, "minutes": minutes, "env_workers": env_workers}
    given |= {"addons": addons, "env_restarts": env_restarts, "tensorboard": tensorboard}
    given |= {"env": env, "env_kwargs": env_kwargs, "reset_options": reset_options}
    given |= {"eval_env": eval_env, "eval_env_kwargs": eval_env_kwargs}
    given |= {"eval_reset_options": eval_reset_options, "teams": teams, **_options_of(runner)}
    given, agent = {name: x for name, x in given.items() if x is not None}, given_agent(agent)
    if not isinstance(path, Run):
        folder = RunFolder.at(path)
        config = recorded_config(folder, given, agent)
        return launch(config, folder, resuming=True, callback=callback, progress=progress)
    before = kept_by(path).config
    if path.path:  # The folder may have gone further since.
        folder, code = RunFolder.at(path.path), before.agent.values()
        own = {name: getattr(before, name) for name in (*ENVIRONMENT, "addons")}
        config = recorded_config(folder, own | given, agent, code, kind=before.agent)
        return launch(config, folder, resuming=True, callback=callback, progress=progress)
    config = continued(before, given, agent)
    return launch(config, None, resuming=path, callback=callback, progress=progress)


def _misplaced(name: str, agent: AgentConfig) -> UpslopeError:
    for owner in AGENTS.values() if isinstance(agent, Auto) else [agent]:
        for ours in (x for x in (name, *OTHER_LIBRARIES.get(name, ())) if x in owner.values()):
            return UpslopeError(
                f"train has no argument {name!r}. Set it on the agent: "
                f"up.{type(owner.member).__name__}({ours}=...)."
            )
    return unknown_setting("argument", name, [*inspect.signature(train).parameters][:-1])


def _options_of(runner: Any) -> dict[str, Any]:
    if isinstance(runner, Ray):
        return {f"ray_{name}": value for name, value in runner.values().items()}
    if not isinstance(runner, Devices | None):
        raise UpslopeError(f"runner must be up.Devices(n), up.Ray(n) or None, not {brief(runner)}.")
    return {"devices": runner.count} if runner else {}
