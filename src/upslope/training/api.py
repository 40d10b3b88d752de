"""`train` and `resume`."""

import dataclasses
import inspect
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Never

from upslope.addons.listing import NAMED, checked_addons
from upslope.config.agent_config import AgentConfig
from upslope.config.aliases import OTHER_LIBRARIES, unknown_setting
from upslope.core.errors import UpslopeError, UpslopeWarning, brief
from upslope.inference.policy import Policy
from upslope.io import container, serialization
from upslope.io.addon_serialization import recall_addons
from upslope.io.config_file import read_config
from upslope.io.run_folder import CONFIG, RunFolder
from upslope.registry import AGENTS, given_agent
from upslope.runners.devices import Devices
from upslope.runners.ray.config import Ray
from upslope.training.auto import Auto
from upslope.training.callback import Callback
from upslope.training.launch import Run, launch
from upslope.training.run_config import (
    RunConfig,
    check_no_recorded_code,
    check_same_settings,
    has_preset,
    settings_for,
)
from upslope.training.run_options import RAY_OPTIONS, RunOptions


def train(
    agent: str | AgentConfig,
    env: Any,
    *,
    steps: float | None = None,
    seed: int = 0,
    seeds: int = 1,
    addons: Sequence[Any] = (),
    out: str | os.PathLike[str] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    compiled: bool | None = None,
    env_workers: int | None = None,
    runner: Devices | Ray | None = None,
    init: Policy | str | os.PathLike[str] | None = None,
    eval_env: Any = None,
    eval_every: float | None = None,
    eval_episodes: int = 10,
    checkpoint_every: float | None = None,
    tensorboard: bool | Sequence[str] = False,
    callback: Callback | None = None,
    progress: bool | None = None,
    env_restarts: int = 0,
    eval_sample: bool = False,
    max_episode_steps: int | None = None,
    **_others: Never,
) -> Run:
    """Train an agent. Every count and interval is in transitions per seed.

    Args:
        agent: "auto", which chooses one; an agent such as `PPO()`; "file.py:Name"; or a name,
            which means the environment's preset if it has one and the defaults otherwise.
        env: A Gymnasium id, "file.py:Name", a class or factory, an instance, a vector
            environment, a `JaxEnv` or a gymnax environment.
        steps: Rounded up to a whole iteration. `None` is the preset's budget, or for "auto" 50,000.
        seed: The first seed.
        seeds: How many consecutive seeds to run. On CPU each equals its solo run.
        addons: Changes to the agent's losses or rules: `Auxiliary`, `Curiosity`, `Prune`,
            `Loss`, `Reward`, `UseRule`.
        out: A new folder for the config, metrics, policies and checkpoints.
        env_kwargs: Arguments for the id, class or factory.
        compiled: `None` uses an id's JAX port if it has one, `False` never does, and `True`
            raises an error if there is none.
        env_workers: Processes that step Python environments. `None` starts them only for an
            installed package's id whose steps are slow.
        runner: `Devices(n)` shards each seed over n devices, and `Ray(n, address)` runs on n
            Ray actors. `None` is this process and one device.
        init: A policy to start from, or its file.
        eval_env: The environment for evaluations, if it is not `env`.
        eval_every: Transitions between evaluations. With only `eval_env`, a tenth of the run.
        eval_episodes: Episodes in each evaluation.
        checkpoint_every: `None` is every tenth of the run, and at least every five minutes.
        tensorboard: `True` logs the scalars in `out`. So does a list, along with what it names of
            "weights", "gradients", "activations" and "frames".
        callback: Is given each row of the history, and stops the run by returning true. The row's
            `envs.call(name, *args)` and `envs.set_attr(name, value)` reach the environments.
        progress: `False` prints nothing.
        env_restarts: How many times a seed's environments may be restarted after a crash.
        eval_sample: Sample actions in evaluations, instead of acting greedily.
        max_episode_steps: Truncate evaluation episodes at this length. `None` plays them whole.

    An error or a `KeyboardInterrupt` that ends a run has the run so far as its `run`.
    """
    for name in _others:
        raise _misplaced(name, settings_for(agent, env))
    numbers: dict[str, Any] = {
        "steps": steps,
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
        eval_env=eval_env,
        init=init,
        addons=checked_addons(addons),
    )
    folder = None if out is None else RunFolder.at(out)
    if folder:
        folder.require_free()
    return launch(config, folder, callback=callback, progress=progress)


def resume(
    path: str | os.PathLike[str],
    *,
    steps: float | None = None,
    env: Any = None,
    agent: Any = None,
    addons: Sequence[Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    env_workers: int | None = None,
    runner: Devices | Ray | None = None,
    eval_env: Any = None,
    tensorboard: bool | Sequence[str] | None = None,
    callback: Callback | None = None,
    progress: bool | None = None,
    env_restarts: int | None = None,
) -> Run:
    """Continue the run in a folder, up to its own total or to a new total of `steps`.

    A folder holds no code: pass `env`, `eval_env`, `env_kwargs`, `agent` or `addons` again if
    they held yours. A compiled run continues bit for bit. A Python environment starts new
    episodes. The run is on Ray only if `runner` says so, whatever it was on before.
    """
    folder, agent = RunFolder.at(path), given_agent(agent)
    given: dict[str, Any] = {"steps": steps, "env_workers": env_workers, "tensorboard": tensorboard}
    given |= {"addons": addons, "env_restarts": env_restarts, **_options_of(runner)}
    given |= {"env": env, "env_kwargs": env_kwargs, "eval_env": eval_env}
    config = recorded_config(folder, {name: x for name, x in given.items() if x is not None}, agent)
    return launch(config, folder, resuming=True, callback=callback, progress=progress)


def recorded_config(
    folder: RunFolder,
    given: Mapping[str, Any],
    agent: Any = None,
    code: Mapping[str, Any] | None = None,
) -> RunConfig:
    """A run's saved config, with the values that the user has passed again or changed."""
    folder.require_run()
    values = read_config(folder.path / CONFIG)
    for name in ("env", "eval_env", "env_kwargs"):
        if name not in given:
            flag = name.replace("_", "-")
            check_no_recorded_code(
                values.get(name),
                name,
                f"up.resume(path, {name}=...), or --{flag}"
                + " FILE.py:NAME" * name.endswith("env"),
            )
    # A folder never decides which cluster is trusted, and Ray takes the place of the other two.
    for name in (*RAY_OPTIONS, *(("devices", "env_workers") if "ray_workers" in given else ())):
        values.pop(name, None)
    recorded = {name: values.pop(name, None) for name in ("addons", *NAMED)}
    with container.header_errors(folder.path / CONFIG):
        if "agent" in values:
            kind = serialization.recall_class(values, agent, "up.resume(path, agent={})")
            values["agent"] = kind if "agent_class" in values else values["agent"]
        addons = recall_addons(recorded, given.get("addons", ()))
        before = RunConfig.from_values(values).options
    config = RunConfig.from_values({**values, **given, "addons": addons})
    settings = serialization.with_code(config.agent, agent, "up.resume(path, agent={})", code)
    if agent is not None:
        check_same_settings(settings, agent)
    config = dataclasses.replace(config, agent=settings)
    _warn_of_another_environment(values, config)
    if config.options.steps == before.steps:
        return config
    span = before.schedule_steps or before.steps  # Schedules keep to the original total.
    return dataclasses.replace(
        config, options=dataclasses.replace(config.options, schedule_steps=span)
    )


def _warn_of_another_environment(recorded: Mapping[str, Any], config: RunConfig) -> None:
    """It may be the same environment, fixed or moved, so this is only a warning."""
    before = (
        serialization.short_name(recorded["env"]),
        serialization.record(recorded.get("env_kwargs") or {}),
    )
    now = (
        serialization.short_name(serialization.recall(serialization.record_env(config.env))),
        serialization.record(dict(config.env_kwargs or {})),
    )
    if before != now:
        names = {x for x in {*before[1], *now[1]} if before[1].get(x) != now[1].get(x)}
        arguments = f", with other values of {', '.join(sorted(names))}" * bool(names)
        warnings.warn(
            f"The run was trained on {before[0]} and goes on with {now[0]}{arguments}.",
            UpslopeWarning,
            stacklevel=4,
        )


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
