"""The config of a run that goes on: what was recorded, with what the user gives or changes."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from upslope.addons.listing import NAMED
from upslope.config.agent_config import AgentConfig
from upslope.core.errors import UpslopeError, UpslopeWarning, brief
from upslope.io import container, serialization
from upslope.io.addon_serialization import recall_addons, record_addons
from upslope.io.config_file import ARGUMENTS, read_config
from upslope.io.run_folder import CONFIG, RunFolder
from upslope.training.auto import Auto
from upslope.training.run_config import (
    Change,
    RunConfig,
    check_no_recorded_code,
)
from upslope.training.run_options import RAY_OPTIONS, RunOptions
from upslope.training.teams import roles

ENVIRONMENT = "env", "eval_env", "teams", *ARGUMENTS


def recorded_config(
    folder: RunFolder,
    given: Mapping[str, Any],
    agent: Any = None,
    code: Mapping[str, Any] | None = None,
    kind: AgentConfig | None = None,
) -> RunConfig:
    """A run's saved config, with the values that the user has passed again or changed.

    `code` holds settings that a file cannot, and `kind` is an agent of the run's class.
    """
    folder.require_run()
    agent_hint = "up.resume(path, agent={})"
    values = read_config(folder.path / CONFIG)
    for name in (x for x in ENVIRONMENT if x not in given):
        flag = name.replace("_", "-")
        how = f"up.resume(path, {name}=...), or --{flag}" + " FILE.py:NAME" * name.endswith("env")
        check_no_recorded_code(values.get(name), name, how)
    values = {name: x for name, x in values.items() if name not in _options_to_reset(given)}
    recorded = {name: values.pop(name, None) for name in ("addons", *NAMED)}
    with container.header_errors(folder.path / CONFIG):
        if "agent" in values:
            kind = serialization.recall_class(values, kind or agent, agent_hint)
            values["agent"] = kind if "agent_class" in values else values["agent"]
        addons = recall_addons(recorded, given.get("addons", ()))
        before = RunConfig.from_values(values)
    settings = serialization.with_code(before.agent, agent, agent_hint, code)
    before = dataclasses.replace(before, agent=settings, addons=addons)
    return continued(before, {x: y for x, y in given.items() if x != "addons"}, agent)


def continued(before: RunConfig, given: Mapping[str, Any], agent: Any = None) -> RunConfig:
    """A config with another budget, placement or environment, or other real-valued settings."""
    options = {name: getattr(RunOptions, name) for name in _options_to_reset(given)}
    options |= {name: x for name, x in given.items() if name in before.options.values()}
    if given.keys() & {"steps", "minutes"}:  # A new budget takes the place of the whole old one.
        options = {"steps": None, "minutes": None, **options}
        if before.options.eval_minutes and not options["minutes"]:
            every = max(1, RunOptions(steps=options["steps"]).steps // 10)  # type: ignore[operator]
            options |= {"eval_minutes": None, "eval_every": every}
    after = before.options.changed(**options)
    if (after.steps, after.minutes) != (before.options.steps, before.options.minutes):
        span = before.options.schedule_steps or before.options.steps
        after = after.changed(schedule_steps=span)  # Schedules keep to the original total.
    settings = {name: x for name, x in given.items() if name in before.agent.values()}
    settings |= {} if agent is None else changed_settings(before.agent, agent)
    changed, changes = _changed(before.agent, settings)
    config = dataclasses.replace(
        before,
        agent=changed,
        options=after,
        changes=(*before.changes, *changes),
        **{name: given[name] for name in ENVIRONMENT if name in given},
    )
    if "addons" in given:
        recorded = serialization.recall(record_addons(before.addons))
        config = dataclasses.replace(config, addons=recall_addons(recorded, given["addons"]))
    if before.is_offline and given.get("env") is not None:
        raise UpslopeError(
            "This run learns from its own copy of its data, and takes no env. Pass eval_env, or "
            "start a new run from its policy with init."
        )
    if moved := dict(roles(before.teams).items() ^ roles(config.teams).items()):
        raise UpslopeError(
            f"A run keeps its teams, and those given differ for {', '.join(sorted(moved))}. Give "
            "them all as they were. Only the players of fixed agents can change."
        )
    _warn_of_another_environment(before, config)
    old, new = (
        [serialization.record(dict(y or {})) for y in x.eval_setting[1:]] for x in (before, config)
    )
    envs = (serialization.record_env(x.eval_setting[0]) for x in (before, config))
    is_new = old != new or not serialization.is_same_env(*envs)
    return dataclasses.replace(config, has_new_evaluation=is_new)


def _options_to_reset(given: Mapping[str, Any]) -> tuple[str, ...]:
    """The recorded options that a resumed run drops.

    A file never decides which cluster is trusted, and Ray replaces `devices` and `env_workers`.
    """
    return *RAY_OPTIONS, *(("devices", "env_workers") if "ray_workers" in given else ())


def _changed(before: AgentConfig, settings: Mapping[str, Any]) -> tuple[AgentConfig, list[Change]]:
    if not settings:
        return before, []
    after, old = before.changed(**settings), before.values()
    after.refuse_unused()
    names = [name for name, value in after.values().items() if value != old[name]]
    for name in (x for x in names if not (x in before.schedules() and x in after.schedules())):
        raise UpslopeError(
            f"This was saved with {name}={old[name]}, not {after.values()[name]}, and only "
            "real-valued settings can change in a run. Start a new one from its policy with init=."
        )
    return after, [Change(name, serialization.record_value(old[name])) for name in names]


def _warn_of_another_environment(*configs: RunConfig) -> None:
    """It may be the same environment, fixed or moved, so this is only a warning."""
    before, now = (
        (
            serialization.short_name(serialization.recall(serialization.record_env(x.env))),
            serialization.record(dict(x.env_kwargs or {})),
        )
        for x in configs
    )
    if before != now:
        names = {x for x in {*before[1], *now[1]} if before[1].get(x) != now[1].get(x)}
        arguments = f", with other values of {', '.join(sorted(names))}" * bool(names)
        warnings.warn(
            f"The run was trained on {before[0]} and goes on with {now[0]}{arguments}.",
            UpslopeWarning,
            stacklevel=5,
        )


def changed_settings(recorded: AgentConfig, given: Any) -> dict[str, Any]:
    """The given agent's values that differ from the recorded ones.

    A default is no change, unless it was given by name and does not stand for an automatic value.
    """
    if isinstance(given, Auto):
        return dict(given.given)
    if getattr(given, "name", None) != recorded.name or not isinstance(given, AgentConfig):
        raise UpslopeError(f"agent must be up.{type(recorded).__name__}(...), not {brief(given)}.")
    defaults, before = {x.name: x.default for x in given.fields()}, recorded.values()
    unused = {x.name for x in recorded.changed(**_conditional_values(recorded, given)).unused()}
    named = given.named | given.member.named
    return {
        name: value
        for name, value in given.values().items()
        if value != before[name] and name not in unused
        if value != defaults[name] or (name in named and value not in (None, "auto", ()))
    }


def check_same_settings(recorded: AgentConfig, given: Any) -> None:
    """A setting left at its default takes the recorded value. Any other must equal it."""
    for name, value in changed_settings(recorded, given).items():
        raise UpslopeError(
            f"This was saved with {name}={recorded.values()[name]}, not {value}, and keeps its "
            "settings. To change them, start a new run from its policy with init=."
        )


def _conditional_values(recorded: AgentConfig, given: AgentConfig) -> dict[str, Any]:
    """The given values of the settings that have an effect only if another is on."""
    conditional = {x.name for x in recorded.fields() if x.metadata.get("needs")}
    return {name: value for name, value in given.values().items() if name in conditional}
