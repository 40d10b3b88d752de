"""A run as the user asked for it, and as its config records it."""

import dataclasses
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from upslope.addons.listing import NAMED, checked_addons, named_addons
from upslope.addons.self_play import SelfPlay
from upslope.config.agent_config import AgentConfig
from upslope.config.aliases import OTHER_LIBRARIES, unknown_setting
from upslope.core.errors import UpslopeError, brief
from upslope.core.game import Game
from upslope.data.dataset import Dataset, as_dataset, names_data
from upslope.envs.games.lineup import Lineup
from upslope.envs.grid_task import pinned
from upslope.envs.registry import names_code
from upslope.envs.spec import check_names
from upslope.io import serialization
from upslope.io.addon_serialization import record_addons
from upslope.io.config_file import ARGUMENTS
from upslope.io.run_folder import DATA
from upslope.learning.addon import Addon
from upslope.registry import AGENTS, given_agent
from upslope.runners.ray.config import Layout
from upslope.training.auto import Auto
from upslope.training.data_source import described_data
from upslope.training.presets import preset, tuned_for
from upslope.training.run_options import RunOptions
from upslope.training.teams import Teams, checked_teams, code_in_teams, lineup_of, record_teams


class Change(NamedTuple):
    """A setting that was changed when a run was resumed. A new schedule spans `step` to `until`."""

    setting: str
    before: Any
    step: int = -1
    """Negative until the run's position is known."""
    until: int | None = None


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Everything that decides a run's result."""

    agent: AgentConfig
    env: Any
    options: RunOptions
    env_kwargs: Mapping[str, Any] | None = None
    reset_options: Mapping[str, Any] | None = None
    eval_env: Any = None
    eval_env_kwargs: Mapping[str, Any] | None = None
    eval_reset_options: Mapping[str, Any] | None = None
    changes: tuple[Change, ...] = ()
    init: Any = None
    data: Dataset | None = None
    """Logged data to learn from. In an offline run `env` is `None`."""
    teams: Teams | None = None
    game: Game | None = None
    """The agents and teams, once the environment has proved to be a multi-agent game."""
    addons: tuple[Addon, ...] = ()
    start_addons: tuple[Addon, ...] = ()
    """The add-ons that follow from `data` and `init`, and so are not recorded."""
    evaluates: bool = False
    """Whether to evaluate every tenth of the run even with no `eval_every` or `eval_env`."""
    is_command: bool = False
    """Whether it comes from the command line, where no script can have set anything up."""
    has_preset: bool = False
    """Whether the agent's settings start from a preset."""
    has_new_evaluation: bool = False
    """Whether it resumes a run whose evaluations played other episodes."""
    reason: str | None = None
    """Why "auto" chose the agent, if it did."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "addons", checked_addons(self.addons or ()))
        object.__setattr__(self, "teams", checked_teams(self.teams))
        if names_data(self.env):
            if self.data is not None:
                raise UpslopeError("Data are given twice. Beside data, name an environment.")
            object.__setattr__(self, "data", self.env)
            object.__setattr__(self, "env", None)
        if self.data is not None:
            object.__setattr__(self, "data", as_dataset(self.data))
        for name in ARGUMENTS:
            check_names(getattr(self, name), name)
        values = *pinned(self.env, self.env_kwargs), pinned(self.eval_env)[0]
        for name, value in zip(("env", "env_kwargs", "eval_env"), values, strict=True):
            object.__setattr__(self, name, value)

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> "RunConfig":
        """From flat values, as a config or the command line gives them, on top of the preset."""
        values = _with_data(values)
        if values.get("env") is None and values.get("data") is None:
            raise UpslopeError(
                "No env is given. Name it after the agent, or alone, as in: train CartPole-v1"
            )
        agent = values.get("agent") or Auto.name
        if "agent_class" in values and not isinstance(agent, AgentConfig):
            agent = serialization.recall_class(values, None, "up.train({}, ...)")
        start = settings_for(agent, None)
        kinds = AGENTS.values() if isinstance(start, Auto) else [start]
        agent_fields = {name for kind in kinds for name in kind.values()}
        option_fields = {field.name for field in dataclasses.fields(RunOptions)}
        own_fields = {"env", "eval_env", "init", "data", "teams", "addons", "changes", *ARGUMENTS}
        known = {"agent", "agent_class", *agent_fields, *option_fields, *own_fields, *NAMED}
        for name in sorted(values.keys() - known):
            if (owners := [x.name for x in AGENTS.values() if name in x.values()]) and not any(
                ours in known for ours in OTHER_LIBRARIES.get(name, ())
            ):
                raise UpslopeError(
                    f"Unknown setting {name!r} for {start.name}. Leave it out, or train an "
                    f"agent that has it: {', '.join(owners)}."
                )
            raise unknown_setting("setting", name, known)

        def among(names: set[str]) -> dict[str, Any]:
            return {name: value for name, value in values.items() if name in names}

        return cls(
            agent=settings_for(
                agent, values["env"], values.get("env_kwargs"), **among(agent_fields)
            ),
            has_preset=has_preset(agent, values["env"], values.get("env_kwargs")),
            options=RunOptions(**among(option_fields)),
            addons=(*checked_addons(values.get("addons") or ()), *named_addons(values)),
            changes=_changes(values.get("changes") or ()),
            **among(own_fields - {"addons", "changes"}),
        )

    def to_values(self, init_file: str) -> dict[str, Any]:
        """The inverse of `from_values`, as plain data."""
        return {
            **serialization.record_class(self.agent),
            "env": serialization.record_env(self.env),
            "env_kwargs": serialization.record(dict(self.env_kwargs or {})),
            "eval_env": serialization.record_env(self.eval_env),
            **{
                name: serialization.record(dict(arguments))
                for name in ARGUMENTS[1:]
                if (arguments := getattr(self, name)) is not None
            },
            "init": None if self.init is None else init_file,
            **({} if self.data is None else {"data": DATA}),
            **({} if self.teams is None else {"teams": record_teams(self.teams)}),
            **record_addons(self.addons),
            **self.options.values(),
            **serialization.record_settings(self.agent),
            **({"changes": [x._asdict() for x in self.changes]} if self.changes else {}),
        }

    @property
    def all_addons(self) -> tuple[Addon, ...]:
        return checked_addons([*self.addons, *self.start_addons])

    @property
    def is_offline(self) -> bool:
        """Whether it learns from data alone."""
        return self.env is None and self.data is not None

    @property
    def has_own_evaluation(self) -> bool:
        """Whether evaluations play other episodes than training does."""
        own = self.eval_env, self.eval_env_kwargs, self.eval_reset_options
        return any(x is not None for x in own)

    @property
    def eval_setting(self) -> tuple[Any, Mapping[str, Any] | None, Mapping[str, Any] | None]:
        """The environment that evaluations play, its arguments and its reset options."""
        return eval_setting_of(vars(self))

    @property
    def cost_limits(self) -> dict[str, float]:
        return {key: x for addon in self.addons for key, x in addon.cost_limits.items()}

    def with_changes_at(self, step: int) -> "RunConfig":
        """With the step at which its new `changes` take effect."""
        now: dict[str, Any] = {"step": step, "until": self.options.steps}
        changes = (x._replace(**now) if x.step < 0 else x for x in self.changes)
        return dataclasses.replace(self, changes=tuple(changes))

    @property
    def layout(self) -> Layout | None:
        """How the run uses Ray, if it does."""
        if not (ray := self.options.ray):
            return None
        if self.game:  # Workers are synchronous, whatever the agent's usual mode.
            if ray.mode not in (None, "sync"):
                raise UpslopeError(
                    "In a game, teams learn in turn from the play of their latest policies, so Ray "
                    f"runs only in the mode sync, not {ray.mode}. Leave the mode out."
                )
            ray = ray.changed(mode="sync")
        return ray.layout(self.agent, self.options.seeds)

    @property
    def self_play(self) -> SelfPlay | None:
        return next((x for x in self.addons if isinstance(x, SelfPlay)), None)

    def lineup(self) -> Lineup:
        return lineup_of(self.teams, self.agent.values().get("critic_only", ()))

    @property
    def needs_several_envs(self) -> bool:
        """Whether more than one instance of the environment would be open at once."""
        options = self.options
        evaluates = options.evaluates or self.wants_evaluations or options.tensorboard_details
        has_more = self.agent.values().get("num_envs") != 1 or options.seeds > 1
        return bool(has_more or evaluates or self.has_own_evaluation)

    @property
    def processes(self) -> int:
        """The other processes that have been asked for, to step one seed's environments."""
        layout = self.layout
        return (
            layout.workers if layout and layout.mode != "seeds" else self.options.env_workers or 0
        )

    @property
    def wants_evaluations(self) -> bool:
        """Whether to evaluate by default. Self-play does, as its returns say nothing of skill."""
        return self.evaluates or bool(self.self_play and not self.options.evaluates)


def eval_setting_of(values: Mapping[str, Any]) -> tuple[Any, Any, Any]:
    """`RunConfig.eval_setting`, from a config's values."""
    kwargs, options = values.get("eval_env_kwargs"), values.get("eval_reset_options")
    if values.get("eval_env") is not None:
        return values["eval_env"], kwargs, options
    kwargs = {**(values.get("env_kwargs") or {}), **(kwargs or {})}
    return values.get("env"), kwargs, values.get("reset_options") if options is None else options


def has_preset(agent: Any, env: Any, env_kwargs: Any) -> bool:
    """Whether the `agent` argument stands for a preset."""
    return isinstance(agent, str) and bool(tuned_for(agent, env, env_kwargs))


def settings_for(agent: Any, env: Any, env_kwargs: Any = None, /, **overrides: Any) -> AgentConfig:
    """Read the `agent` argument: a settings object, or a name, which means the preset."""
    if isinstance(agent := given_agent(agent), AgentConfig):
        return agent.changed(**overrides) if overrides else agent
    if isinstance(agent, str):
        return preset(agent, env if has_preset(agent, env, env_kwargs) else "", **overrides)
    raise UpslopeError(
        f'agent must be a name or settings, as in "auto", "ppo" or up.PPO(), not {brief(agent)}.'
    )


def check_no_recorded_code(value: Any, name: str, how: str) -> None:
    """Raise if a saved value names user code, which is never imported. `how` is the remedy."""
    named = value if isinstance(value, str) and name.endswith("env") and names_code(value) else None
    named = code_in_teams(value) if name == "teams" else named
    for key, item in value.items() if isinstance(value, dict) else [(None, value)]:
        for code in serialization.code_in(item):
            named = f"{key}: {code.name}" if key else code.name
    if named:
        if named is value:  # A name can be given again as it was.
            how = how.replace("FILE.py:NAME", shlex.quote(named))
        raise UpslopeError(
            f"The {name} on record is your own code or object ({named}). A saved file holds only "
            f"small, plain data, and never imports code. Pass it again: {how}"
        )


def _with_data(values: Mapping[str, Any]) -> dict[str, Any]:
    """Values whose data, in either place, have been read with their `columns`."""
    values = {"env": None, **values}
    name, columns = "env" if names_data(values["env"]) else "data", values.pop("columns", None)
    if values.get(name) is None:
        if columns is not None:
            raise UpslopeError("columns describe a table. Name one as the env, or as data.")
        return values
    owner = "env" if name == "data" and values["env"] is not None else "eval_env"
    env = {"env": values.get(owner), "env_kwargs": values.get(f"{owner}_kwargs")}
    return values | {name: described_data(values[name], columns, **env)}


def _changes(entries: Any) -> tuple[Change, ...]:
    try:
        changes = [Change(**entry) for entry in entries]
        return tuple(x._replace(step=int(x.step), until=x.until and int(x.until)) for x in changes)
    except (TypeError, ValueError):
        raise UpslopeError(f"changes is what resume records, not {brief(entries)}.") from None
