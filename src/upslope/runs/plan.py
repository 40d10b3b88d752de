"""A run as the user asked for it, and as its config records it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from upslope.agents.registry import settings_class
from upslope.core.errors import UpslopeError, brief, unknown
from upslope.core.settings import Checked, Settings, setting
from upslope.envs.naming import names_code
from upslope.envs.source import Source
from upslope.runs import records
from upslope.runs.presets import PRESETS, preset

_MOST_STEPS = 10**18


@dataclass(frozen=True, kw_only=True)
class Options(Checked):
    """The numbers that shape a run and belong to no agent. Intervals count transitions per seed."""

    steps: int | None = setting(
        None, "Transitions per seed; none is the preset's budget.", least=1, most=_MOST_STEPS
    )
    seed: int = setting(0, "The first seed.", least=0, most=2**63)
    seeds: int = setting(1, "How many seeds to run.", least=1, most=10_000)
    compiled: bool | None = setting(None, "Use the compiled twin; none is if there is one.")
    env_workers: int | None = setting(
        None, "Processes that step the environment; none is automatic.", least=0, most=1_000
    )
    eval_every: int | None = setting(None, "Transitions between evaluations.", least=1)
    eval_episodes: int = setting(10, "Episodes in each evaluation.", least=1, most=10_000_000)
    checkpoint_every: int | None = setting(
        None, "Transitions between checkpoints; none is automatic.", least=1
    )
    schedule_steps: int | None = setting(
        None, "Transitions that schedules span; none is steps.", least=1, most=_MOST_STEPS
    )


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Everything that decides a run's result."""

    agent: Settings
    env: Any
    options: Options
    env_kwargs: Mapping[str, Any] | None = None
    eval_env: Any = None
    init: Any = None

    def __post_init__(self) -> None:
        kwargs = self.env_kwargs
        if not (
            kwargs is None
            or (isinstance(kwargs, Mapping) and all(isinstance(k, str) for k in kwargs))
        ):
            raise UpslopeError(f"env_kwargs must map names to values, not be {brief(kwargs)}.")

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> "Plan":
        """From flat values, as a config or the command line gives them, on top of the preset."""
        for name in ("agent", "env"):
            if values.get(name) is None:
                raise UpslopeError(f"No {name} is given. Name one, as in: train ppo CartPole-v1")
        agent_fields = _field_names(settings_class(values["agent"]))
        option_fields, own_fields = _field_names(Options), _field_names(cls) - {"agent", "options"}
        for name in values.keys() - agent_fields - option_fields - own_fields - {"agent"}:
            raise unknown("setting", name, agent_fields | option_fields | own_fields | {"agent"})

        def among(names: set[str]) -> dict[str, Any]:
            return {name: value for name, value in values.items() if name in names}

        return cls(
            agent=settings_for(values["agent"], values["env"], **among(agent_fields)),
            options=Options(**among(option_fields)),
            **among(own_fields),
        )

    def to_values(self, init_file: str) -> dict[str, Any]:
        """The inverse of `from_values`, as plain data."""
        return {
            "agent": self.agent.name,
            "env": records.record_env(self.env),
            "env_kwargs": records.record(dict(self.env_kwargs or {})),
            "eval_env": records.record_env(self.eval_env),
            "init": None if self.init is None else init_file,
            **self.options.values(),
            **records.record_settings(self.agent),
        }

    def settled(self, source: Source) -> "Plan":
        """With every automatic value filled in. Refuses what conflicts with the environment."""
        self._refuse_conflicts(source)
        agent = self.agent.resolved(source.count)
        if (self.options.env_workers or 0) > (agent.num_envs or 0):
            raise UpslopeError(
                f"env_workers={self.options.env_workers} is more than num_envs={agent.num_envs}, "
                "and each worker needs a copy. Lower one or raise the other."
            )
        steps = self.options.steps or self._budget()
        wants_evaluation = self.eval_env is not None
        options = dataclasses.replace(
            self.options,
            steps=steps,
            compiled=source.compiled is not None,
            eval_every=self.options.eval_every
            or (max(1, steps // 10) if wants_evaluation else None),
        )
        same_env = isinstance(self.eval_env, str) and self.eval_env == self.env
        eval_env = None if same_env else self.eval_env
        return dataclasses.replace(self, agent=agent, options=options, eval_env=eval_env)

    def _budget(self) -> int:
        tuned = PRESETS.get((self.agent.name, self.env)) if isinstance(self.env, str) else None
        if not tuned:
            raise UpslopeError(
                f"There is no {self.agent.name} preset for this environment, so say how long to "
                "train: steps=200_000, or --steps 2e5."
            )
        return tuned.steps

    def _refuse_conflicts(self, source: Source) -> None:
        options, num_envs = self.options, self.agent.num_envs
        way_out = "or pass the environment's class or a factory."
        if source.count and num_envs not in (None, source.count):
            raise UpslopeError(
                f"num_envs={num_envs} conflicts with the environment given, which is "
                f"{source.count} cop{'y' if source.count == 1 else 'ies'} and is never cloned. "
                f"Leave num_envs out, {way_out}"
            )
        if source.compiled and options.compiled is False:
            raise UpslopeError("compiled=False cannot apply to a JAX environment. Leave it out.")
        if options.env_workers and not source.factory:
            raise UpslopeError(
                "env_workers step Python environments, and this one runs compiled. Leave "
                "env_workers out, or set compiled=False to step a Gymnasium id in Python."
                if source.compiled
                else f"env_workers cannot clone the environment given. Leave it out, {way_out}"
            )
        if source.is_borrowed and options.seeds > 1:
            raise UpslopeError(
                f"seeds={options.seeds} needs an environment for each seed, and an instance is "
                f"never cloned. Run one seed, {way_out}"
            )
        evaluates = options.eval_every or self.eval_env is not None
        if (
            source.is_borrowed
            and evaluates
            and (self.eval_env is None or self.eval_env is self.env)
        ):
            raise UpslopeError(
                "Evaluating would disturb the training episodes, as an instance is never cloned. "
                f"Give a separate eval_env, {way_out}"
            )


def settings_for(agent: Any, env: Any, **overrides: Any) -> Settings:
    """Read the `agent` argument: a settings object, or a name, which means the preset."""
    if isinstance(agent, Settings):
        return agent
    if isinstance(agent, str):
        return preset(agent, env if isinstance(env, str) else "", **overrides)
    raise UpslopeError(
        f'agent must be a name or settings, as in "ppo" or up.PPO(), not {brief(agent)}.'
    )


def refuse_recorded_code(value: Any, name: str, how: str) -> None:
    """A saved file names users' code and never imports it. `how` says how to pass it again."""
    named = value if isinstance(value, str) and name.endswith("env") and names_code(value) else None
    for code in records.code_in(value):
        named = code.name
    if named:
        raise UpslopeError(
            f"The {name} on record holds your own code, {named}, and a saved file never imports "
            f"code. Pass it again: {how}"
        )


def _field_names(kind: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(kind)}
