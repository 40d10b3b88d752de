"""A run as the user asked for it, and as its config records it."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from upslope.addons.listing import NAMED, checked_addons, named_addons
from upslope.agents.registry import AGENTS, defaults_of
from upslope.core.errors import UpslopeError, brief, one_of
from upslope.core.settings import (
    THEIR_NAMES,
    Checked,
    Settings,
    redefault,
    setting,
    unknown_setting,
)
from upslope.envs.grid_task import pinned
from upslope.envs.naming import names_code
from upslope.envs.source import Source
from upslope.learning.algorithm import Addon
from upslope.runners.devices import MOST_DEVICES
from upslope.runners.ray.settings import MOST_WORKERS, Layout, Ray, RayMode
from upslope.runs import records
from upslope.runs.addon_records import record_addons
from upslope.runs.presets import preset, tuned_for

_MOST_STEPS = 10**18
_DETAILS = "weights", "gradients", "activations", "frames"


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
    devices: int = setting(1, "Devices to shard each seed over.", least=1, most=MOST_DEVICES)
    ray_workers: int = setting(0, "Ray actors to run on; 0 is no Ray.", least=0, most=MOST_WORKERS)
    ray_address: str = redefault(Ray, "address", Ray.address)
    ray_mode: RayMode | None = redefault(Ray, "mode", None)
    ray_queue_rollouts: int = redefault(Ray, "queue_rollouts", Ray.queue_rollouts)
    eval_every: int | None = setting(
        None, "Transitions between evaluations; the command line's default is steps / 10.", least=1
    )
    eval_episodes: int = setting(10, "Episodes in each evaluation.", least=1, most=10_000_000)
    checkpoint_every: int | None = setting(
        None, "Transitions between checkpoints; none is automatic.", least=1
    )
    schedule_steps: int | None = setting(
        None, "Transitions that schedules span; none is steps.", least=1, most=_MOST_STEPS
    )
    tensorboard: bool | tuple[str, ...] = setting(
        False, f"Log the scalars for TensorBoard, and any of these: {', '.join(_DETAILS)}."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for kind in self.tensorboard_details:
            one_of("tensorboard detail", kind, _DETAILS)
        for name in RAY_OPTIONS:
            if getattr(self, name) != getattr(Options, name) and not self.ray_workers:
                raise UpslopeError(
                    f"{name} needs ray_workers: say how many, as in --ray-workers 4."
                )
        if self.ray and (self.devices > 1 or self.env_workers):
            other = "env_workers" if self.env_workers else "devices"
            raise UpslopeError(f"Ray and {other} are two ways to spread a run. Leave one out.")

    @property
    def tensorboard_details(self) -> tuple[str, ...]:
        """What TensorBoard is given besides the scalars."""
        return () if isinstance(self.tensorboard, bool) else self.tensorboard

    @property
    def ray(self) -> Ray | None:
        """The options that concern Ray, if the run is on it."""
        values = {name.removeprefix("ray_"): getattr(self, name) for name in RAY_OPTIONS}
        return Ray(**values) if self.ray_workers else None


RAY_OPTIONS = tuple(f"ray_{field.name}" for field in dataclasses.fields(Ray))


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Everything that decides a run's result."""

    agent: Settings
    env: Any
    options: Options
    env_kwargs: Mapping[str, Any] | None = None
    eval_env: Any = None
    init: Any = None
    addons: tuple[Addon, ...] = ()
    evaluates: bool = False
    """Whether to evaluate every tenth of the run even with no `eval_every` or `eval_env`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "addons", checked_addons(self.addons or ()))
        kwargs = self.env_kwargs
        if not (
            kwargs is None
            or (isinstance(kwargs, Mapping) and all(isinstance(k, str) for k in kwargs))
        ):
            raise UpslopeError(f"env_kwargs must map names to values, not be {brief(kwargs)}.")
        values = *pinned(self.env, kwargs), pinned(self.eval_env)[0]
        for name, value in zip(("env", "env_kwargs", "eval_env"), values, strict=True):
            object.__setattr__(self, name, value)

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> "Plan":
        """From flat values, as a config or the command line gives them, on top of the preset."""
        for name in ("agent", "env"):
            if values.get(name) is None:
                raise UpslopeError(
                    f"No {name} is given. Name the agent and then the environment, as in: "
                    "train ppo CartPole-v1"
                )
        agent_fields = set(defaults_of(values["agent"]).values())
        option_fields, own_fields = (
            _field_names(Options),
            _field_names(cls) - {"agent", "options", "evaluates"},
        )
        known = {"agent", *agent_fields, *option_fields, *own_fields, *NAMED}
        for name in sorted(values.keys() - known):
            if (owners := [x.name for x in AGENTS.values() if name in x.values()]) and not any(
                ours in known for ours in THEIR_NAMES.get(name, ())
            ):
                raise UpslopeError(
                    f"Unknown setting {name!r} for {values['agent']}. Leave it out, or train an "
                    f"agent that has it: {', '.join(owners)}."
                )
            raise unknown_setting("setting", name, known)

        def among(names: set[str]) -> dict[str, Any]:
            return {name: value for name, value in values.items() if name in names}

        return cls(
            agent=settings_for(values["agent"], values["env"], **among(agent_fields)),
            options=Options(**among(option_fields)),
            addons=(*checked_addons(values.get("addons") or ()), *named_addons(values)),
            **among(own_fields - {"addons"}),
        )

    def to_values(self, init_file: str) -> dict[str, Any]:
        """The inverse of `from_values`, as plain data."""
        return {
            "agent": self.agent.name,
            "env": records.record_env(self.env),
            "env_kwargs": records.record(dict(self.env_kwargs or {})),
            "eval_env": records.record_env(self.eval_env),
            "init": None if self.init is None else init_file,
            **record_addons(self.addons),
            **self.options.values(),
            **records.record_settings(self.agent),
        }

    @property
    def layout(self) -> Layout | None:
        """How the run uses Ray, if it does."""
        return self.options.ray.layout(self.agent, self.options.seeds) if self.options.ray else None

    def settled(self, source: Source, *, is_new: bool = True) -> "Plan":
        """With every automatic value filled in. Refuses what conflicts with the environment."""
        self._refuse_conflicts(source)
        agent = (self._for_workers(source) if is_new else self.agent).resolved(
            source.count,
            frame_stack=source.frame_stack,
            observation_bytes=source.spaces.observation.stored_bytes,
        )
        if (self.options.env_workers or 0) > (num_envs := agent.values()["num_envs"]):
            raise UpslopeError(
                f"env_workers={self.options.env_workers} is more than num_envs={num_envs}, "
                "and each worker needs a copy. Lower one or raise the other."
            )
        steps = self._steps()
        evaluates = self.eval_env is not None or (self.evaluates and not source.is_borrowed)
        options = dataclasses.replace(
            self.options,
            steps=steps,
            compiled=source.compiled is not None,
            eval_every=self.options.eval_every or (max(1, steps // 10) if evaluates else None),
        )
        return dataclasses.replace(self, agent=agent, options=options)

    def _for_workers(self, source: Source) -> Settings:
        """An automatic `num_envs` is multiplied until each worker has a copy."""
        if not (layout := self.layout) or layout.mode == "seeds":
            return self.agent
        agent = self.agent.for_lagging_workers() if layout.lags else self.agent
        if agent.values()["num_envs"] or source.count:
            return agent
        usual = agent.resolved(None).values()["num_envs"]
        return agent.changed(num_envs=usual * math.ceil(layout.workers / usual))

    def _steps(self) -> int:
        if self.options.steps:
            return self.options.steps
        tuned = tuned_for(self.agent.name, self.env) if isinstance(self.env, str) else None
        if not tuned:
            raise UpslopeError(
                f"There is no {self.agent.name} preset for this environment, so say how long to "
                "train: steps=200_000, or --steps 2e5."
            )
        return tuned.steps

    def _refuse_conflicts(self, source: Source) -> None:
        options, num_envs = self.options, self.agent.values()["num_envs"]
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
        if (layout := self.layout) and source.count:
            _require_room_for(layout, source)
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


def _require_room_for(layout: Layout, source: Source) -> None:
    if source.is_borrowed:
        raise UpslopeError(
            "An instance is never cloned, so it cannot go to Ray's workers. Pass the environment's "
            "class or a factory."
        )
    if layout.mode != "seeds" and layout.workers > 1:
        raise UpslopeError(
            f"A vector environment cannot be divided among {layout.workers} Ray workers. Pass the "
            "class or a factory of one copy."
        )


def settings_for(agent: Any, env: Any, **overrides: Any) -> Settings:
    """Read the `agent` argument: a settings object, or a name, which means the preset."""
    if isinstance(agent, Settings):
        return agent
    if isinstance(agent, str):
        is_tuned = isinstance(env, str) and tuned_for(agent, env)
        return preset(agent, env if is_tuned else "", **overrides)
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
            f"The {name} on record is your own code or object ({named}), and a saved file never "
            f"imports code. Pass it again: {how}"
        )


def refuse_changed_settings(recorded: Settings, given: Any) -> None:
    """A setting left at its default takes the recorded value. Any other must equal it."""
    if getattr(given, "name", None) != recorded.name or not isinstance(given, Settings):
        raise UpslopeError(f"agent must be up.{type(recorded).__name__}(...), not {brief(given)}.")
    defaults, before = defaults_of(recorded.name).values(), recorded.values()
    for name, value in given.values().items():
        if value not in (defaults[name], before[name]):
            raise UpslopeError(
                f"This was saved with {name}={before[name]}, not {value}, and keeps its settings. "
                "To change them, start a new run from its policy with init=."
            )


def _field_names(kind: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(kind)}
