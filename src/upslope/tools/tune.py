"""Hyperparameter search with Optuna."""

import contextlib
import dataclasses
import functools
import hashlib
import math
import os
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from upslope.backend.cache import configure_jax
from upslope.config.agent_config import AgentConfig
from upslope.config.fields import Config, setting
from upslope.core.errors import DivergedError, UpslopeError, UpslopeWarning, unknown_name
from upslope.core.extras import import_extra
from upslope.inference.evaluate import fitted
from upslope.inference.policy import parts_of
from upslope.io import serialization
from upslope.io.config_file import write_config
from upslope.io.run_folder import INIT, RunFolder
from upslope.logging.metrics import Row
from upslope.logging.progress import Progress
from upslope.registry import all_schedules, build
from upslope.tools.search_space import SearchSpace
from upslope.training import settling
from upslope.training.auto import Auto
from upslope.training.goals import with_goal_functions
from upslope.training.intervals import Intervals
from upslope.training.launch import check_timing, launch
from upslope.training.memory_check import check_memory
from upslope.training.periodic_evaluation import PeriodicEvaluator
from upslope.training.run import Run
from upslope.training.run_config import RunConfig, has_preset, settings_for
from upslope.training.run_options import EVAL_OPTIONS, RunOptions
from upslope.training.setup import evaluation_spec, probed

BEST, JOURNAL = "best.yaml", "study.jsonl"
_OPTIONAL = {
    *("env_restarts", "eval_sample", "eval_share", "max_episode_steps", "minutes", "eval_minutes"),
    *("actor_network", "critic_network", "critic_memory_scale", "body", "project_weights"),
    *("scale_by_returns", "ignore", "critic_only", "sets", "matmul_dtype"),
}
"""Options that belong to a study's identity only if they are set."""
_EVALUATIONS, _ENDED = 5, ("COMPLETE", "PRUNED")


@dataclass(frozen=True, kw_only=True)
class TuneOptions(Config):
    trials: int = setting(30, "Trials in all, those of a resumed study included.", least=1)
    confirm_seeds: int = setting(5, "Fresh seeds to confirm the winner on.", least=1, most=1_000)
    pruning: bool = setting(True, "Stop a trial that falls below the median of earlier ones.")
    metric: str = setting("eval/return", "What a trial is scored by, such as eval/info/is_success.")
    minimize: bool = setting(False, "Lower is better, as for a cost.")

    @property
    def sign(self) -> int:
        return -1 if self.minimize else 1

    def score(self, row: Row) -> float:
        """The metric in a row with an evaluation, which may be named without "eval/"."""
        names = [f"{prefix}{self.metric}" for prefix in ("", "eval/", "eval/info/")]
        known = [name for name in row if name.startswith("eval/") and name != "eval/steps"]
        if "eval/return" in row and not set(names) & set(known):
            raise unknown_name("metric of the evaluations:", self.metric, known)
        return float(next((row[name] for name in names if name in known), math.nan))


@dataclass(frozen=True)
class Tuning:
    """What `tune` found. Only the two arrays are free of the luck that chose the winner."""

    agent: AgentConfig
    """The winner of the search, or the starting settings if it did not beat them on fresh seeds."""
    returns: Any
    """Their final evaluation on each fresh seed."""
    start_returns: Any
    """The final evaluation of the starting settings on the same seeds."""
    trials: list[dict[str, Any]]
    """Each one's "number", "state", "score" and "settings"."""
    config: Path | None


def tune(
    agent: str | AgentConfig,
    env: Any,
    *,
    steps: float | None = None,
    trials: int = 30,
    seeds: int = 3,
    seed: int = 0,
    confirm_seeds: int = 5,
    space: Mapping[str, Any] | None = None,
    pruning: bool = True,
    addons: Sequence[Any] = (),
    out: str | os.PathLike[str] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    compiled: bool | None = None,
    eval_episodes: int = 20,
    progress: bool | None = None,
    env_restarts: int = 0,
    eval_sample: bool = False,
    max_episode_steps: int | None = None,
    metric: str = "eval/return",
    minimize: bool = False,
    reset_options: Mapping[str, Any] | None = None,
    eval_env: Any = None,
    eval_env_kwargs: Mapping[str, Any] | None = None,
    eval_reset_options: Mapping[str, Any] | None = None,
) -> Tuning:
    """Search for settings, scoring each trial by its mean final evaluation over `seeds` seeds.

    `space` maps a setting to a list of choices, to a range such as `{"low": 1e-4, "high": 1e-2,
    "log": True}`, or to `None`, which takes it out of the agent's usual space. Settings that an
    object changes from their defaults stay fixed. With `out`, the same call goes on with a study.
    `metric` is one of an evaluation's, such as "eval/info/is_success". Where evaluations play is
    as for `train`.
    """
    numbers: dict[str, Any] = {"steps": steps, "seed": seed, "seeds": seeds, "compiled": compiled}
    numbers |= {"env_restarts": env_restarts, "max_episode_steps": max_episode_steps}
    config = RunConfig(
        agent=settings_for(agent, env, env_kwargs),
        env=env,
        env_kwargs=env_kwargs,
        reset_options=reset_options,
        eval_env=eval_env,
        eval_env_kwargs=eval_env_kwargs,
        eval_reset_options=eval_reset_options,
        addons=tuple(addons),
        options=RunOptions(**numbers, eval_episodes=eval_episodes, eval_sample=eval_sample),
    )
    is_named = has_preset(agent, env, env_kwargs) or isinstance(config.agent, Auto)
    own = [] if is_named else config.agent.fields()
    fixed = {x.name for x in own if config.agent.values()[x.name] != x.default}
    scoring: dict[str, Any] = {"pruning": pruning, "metric": metric, "minimize": minimize}
    options = TuneOptions(trials=trials, confirm_seeds=confirm_seeds, **scoring)
    return search(config, space, fixed, options, out, progress)[0]


def search(
    config: RunConfig,
    ranges: Mapping[str, Any] | None,
    fixed: set[str],
    options: TuneOptions,
    out: Any,
    progress: bool | None,
) -> tuple[Tuning, SearchSpace]:
    """The study, and then the winner beside the start on seeds that no trial has seen."""
    if config.data is not None:
        raise UpslopeError(
            "tune scores trials in an environment, and takes no data. Train each setting, and "
            "compare the policies with up.evaluate."
        )
    optuna = import_extra("optuna", "tune", "Tuning")
    with contextlib.ExitStack() as stack:
        objective = _Objective(config, options, stack)
        space = SearchSpace.of(objective.config.agent, ranges, fixed)
        return _search(optuna, objective, space, options, out, progress), space


def _search(
    optuna: Any,
    objective: "_Objective",
    space: SearchSpace,
    options: TuneOptions,
    out: Any,
    progress: Any,
) -> Tuning:
    config, folder = objective.config, None if out is None else RunFolder.at(out)
    note = Progress(0, shown=progress is not False).note
    values = config.to_values(INIT).items()
    usual = {x.name: x.default for x in (*config.options.fields(), *config.agent.fields())}
    problem = {
        x: y for x, y in values if x not in _OPTIONAL or y != serialization.record_value(usual[x])
    }
    if (options.metric, options.minimize) != (TuneOptions.metric, False):
        problem["metric"] = options.metric, options.minimize
    identity = repr(_fingerprint([problem, config.env, config.env_kwargs, space.ranges]))
    with _open_study(optuna, folder, identity, options, config.options.seed) as study:
        while len(made := _summaries(study)) < options.trials:
            trial = study.ask()
            state, score = objective.run_trial(trial, space.suggest(trial))
            trial.set_user_attr("state", state)
            ending = optuna.trial.TrialState["COMPLETE" if state == "complete" else "PRUNED"]
            study.tell(trial, score, state=ending)
            outcome = state if score is None else f"{score:.5g}"
            note(f"Trial {len(made) + 1} of {options.trials}: {outcome}")
        if not (complete := [x for x in made if x["state"] == "complete"]):
            raise UpslopeError(f"No trial was completed. The last was {made[-1]['state']}.")
        winner = study.trials[max(complete, key=lambda x: options.sign * x["score"])["number"]]
        best = config.agent.changed(
            **space.suggest(optuna.trial.FixedTrial(winner.params))
        ).without_unused()
        note(f"Confirming the winner on {options.confirm_seeds} fresh seeds...")
        returns, start = (objective.confirm(x, options.confirm_seeds) for x in (best, config.agent))
        has_won = (
            np.isfinite(returns).all() and not options.sign * (returns.mean() - start.mean()) <= 0
        )
        if not has_won:
            result = f"scored {returns.mean():.5g}" if np.isfinite(returns).all() else "diverged"
            warnings.warn(
                f"On fresh seeds the winner {result}, and the settings that the search started "
                f"from scored {start.mean():.5g}, so those are kept. Try more trials and seeds.",
                UpslopeWarning,
                stacklevel=4,
            )
            best, returns = config.agent, start
        if folder:
            write_config(folder.path / BEST, objective.config_of(best))
    return Tuning(best, returns, start, made, folder.path / BEST if folder else None)


def _fingerprint(value: Any) -> Any:
    """Plain data by which a resumed study knows its problem. Of code, that is only the name."""
    if isinstance(value, functools.partial):
        return _fingerprint([value.func, value.args, value.keywords])
    if isinstance(value, Mapping):
        return sorted((str(key), _fingerprint(x)) for key, x in value.items())
    if isinstance(value, list | tuple):
        return list(map(_fingerprint, value))
    if hasattr(value, "__array__") and (array := np.asarray(value)).dtype != object:
        return array.shape, zlib.crc32(array.tobytes())
    return serialization.record_value(value)


class _Objective:
    """Trains and scores trials. The environment is resolved once, so they share programs."""

    def __init__(
        self, config: RunConfig, options: TuneOptions, stack: contextlib.ExitStack
    ) -> None:
        configure_jax()
        self._score, self._stack = options.score, stack
        self._found = probed(dataclasses.replace(config, evaluates=True), stack)
        self._env_spec = self._found.env_spec
        if self._env_spec.game:
            raise UpslopeError(
                "tune ranks settings by one return, and in a multi-agent game that depends on the "
                "other agents too. Compare runs with report."
            )
        if self._env_spec.is_borrowed:
            raise UpslopeError(
                "Tuning needs many environments. Pass the environment's class or a factory."
            )
        if self._env_spec.only_one and not (config.options.env_workers or config.options.ray):
            raise UpslopeError(
                f"Tuning needs many environments, but {self._env_spec.only_one}. If separate "
                "processes are independent, run upslope tune with --env-workers 1."
            )
        config = settling.chosen(config, self._env_spec)
        steps = self._check_settings(config)
        timing = config.options.changed(steps=steps, eval_every=-(-steps // _EVALUATIONS))
        self.config = dataclasses.replace(config, options=timing)
        settling.refuse_unused(settling.settled(self.config, self._env_spec), has_folder=False)

    def run_trial(self, trial: Any, changes: dict[str, Any]) -> tuple[str, float | None]:
        """How the trial ended, and its score if it was completed."""
        trial.set_user_attr(
            "settings", {x: serialization.record_value(y) for x, y in changes.items()}
        )
        for earlier in trial.study.trials:  # The same seeds would only give the same score.
            if earlier.params == trial.params and earlier.state.name in _ENDED:
                return _outcome(earlier)
        try:
            settings = self.config.agent.changed(**changes).without_unused()
            self._check_settings(dataclasses.replace(self.config, agent=settings))
        except UpslopeError as error:
            return f"refused: {error}", None
        options, seen, is_pruned = self.config.options, list[float](), False

        def on_row(row: Row) -> bool:
            nonlocal is_pruned
            seen.extend([self._score(row)] if "eval/return" in row else [])
            if "eval/return" in row and not len(seen) % options.seeds:
                trial.report(np.mean(seen[-options.seeds :]), len(seen) // options.seeds)
                is_pruned = row["steps"] < options.steps and trial.should_prune()
            return is_pruned

        try:
            last = self._train(settings, options, on_row).history[-options.seeds :]
        except DivergedError:
            return "diverged", None
        returns = np.array(list(map(self._score, last)))
        if not is_pruned and np.isnan(returns).any():
            return "failed in its evaluation", None
        for key, limit in () if is_pruned else self.config.cost_limits.items():
            if np.mean([row[f"eval/cost/{key}"] for row in last]) > limit:
                return f"over the limit on {key}", None
        return ("pruned", None) if is_pruned else ("complete", float(returns.mean()))

    def confirm(self, settings: AgentConfig, seeds: int) -> Any:
        """The final score of each of the seeds that follow the trials', on fresh episodes too."""
        options = self.config.options
        unevaluated = {name: getattr(RunOptions, name) for name in ("eval_every", *EVAL_OPTIONS)}
        fresh = options.changed(seed=options.seed + options.seeds, seeds=seeds, **unevaluated)
        unevaluated = dict.fromkeys(("eval_env", "eval_env_kwargs", "eval_reset_options"))
        try:
            run = self._train(settings, fresh, None, **unevaluated)
        except DivergedError:
            return np.full(seeds, np.nan)
        trained = list(map(parts_of, run.policies))
        env_spec = fitted(evaluation_spec(self.config, self._env_spec, self._stack), trained[0])
        costs = self.config.cost_limits
        evaluator = PeriodicEvaluator(options, env_spec, is_separate=False, costs=costs)
        with contextlib.closing(evaluator):
            return np.array([self._score(evaluator.confirm(x)) for x in trained])

    def config_of(self, settings: AgentConfig) -> dict[str, Any]:
        """What trains these settings for as long as a trial did."""
        options = RunOptions(steps=self.config.options.steps, compiled=self.config.options.compiled)
        values = dataclasses.replace(self.config, agent=settings, options=options).to_values(INIT)
        unset = {name for name, value in RunOptions().values().items() if values[name] == value}
        return {name: value for name, value in values.items() if name not in unset}

    def _check_settings(self, config: RunConfig) -> int:
        """Run a launch's checks of the settings, not of the environment. Returns the steps."""
        config, spaces = settling.settled(config, self._env_spec), self._env_spec.spaces
        addons = with_goal_functions(config.addons, spaces, self._env_spec)
        agent, steps = build(config.agent, spaces, addons), config.options.steps or 0
        check_memory(agent, all_schedules(config.agent, config.addons), config.options.seeds)
        check_timing(config, Intervals(math.prod(agent.rollout_shape), steps, steps, None, None))
        return steps

    def _train(
        self, settings: AgentConfig, options: RunOptions, callback: Any, **others: Any
    ) -> Run:
        config = dataclasses.replace(self.config, agent=settings, options=options, **others)
        with warnings.catch_warnings():  # Poor trials are expected.
            warnings.filterwarnings("ignore", "Seed [0-9]+:", UpslopeWarning)
            return launch(config, None, callback=callback, progress=False, found=self._found)


@contextlib.contextmanager
def _open_study(
    optuna: Any, folder: RunFolder | None, identity: str, options: TuneOptions, seed: int
) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        stack.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        storage = None
        if folder:
            stack.enter_context(folder.locked())
            storage = _journal(optuna, folder.path / JOURNAL)
        median = optuna.pruners.MedianPruner(n_startup_trials=5, n_warmup_steps=2)
        study = optuna.create_study(
            storage=storage,
            study_name="upslope",
            direction="minimize" if options.minimize else "maximize",
            pruner=median if options.pruning else optuna.pruners.NopPruner(),
            load_if_exists=True,
        )
        digest = hashlib.sha256(identity.encode()).hexdigest()  # env_kwargs may hold a password.
        # A study of format 1 holds the identity itself.
        if study.user_attrs.get("identity", digest) not in (digest, identity):
            raise UpslopeError(
                f"{folder and folder.path} holds a study of another agent, environment, space, "
                "metric or budget. Repeat its command, or choose another folder."
            )
        study.set_user_attr("identity", digest)
        for trial in study.get_trials(states=[optuna.trial.TrialState.RUNNING]):
            study.tell(trial.number, state=optuna.trial.TrialState.FAIL)
        # A resumed study would otherwise draw its first trials over again.
        study.sampler = optuna.samplers.TPESampler(seed=(seed + len(study.trials)) % 2**32)
        yield study


def _journal(optuna: Any, path: Path) -> Any:
    """A study's storage. The folder's lock replaces Optuna's, which a kill would leave held."""

    class Unlocked(optuna.storages.journal._file.BaseJournalFileLock):  # type: ignore[misc]  # noqa: SLF001
        def acquire(self) -> bool:
            return True

        def release(self) -> None:
            pass

    if path.exists():  # A kill may have cut the last line short.
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
    backend = optuna.storages.journal.JournalFileBackend(str(path), lock_obj=Unlocked())
    return optuna.storages.JournalStorage(backend)


def _outcome(trial: Any) -> tuple[str, float | None]:
    return trial.user_attrs["state"], trial.value if trial.state.name == "COMPLETE" else None


def _summaries(study: Any) -> list[dict[str, Any]]:
    ended = [(trial, *_outcome(trial)) for trial in study.trials if trial.state.name in _ENDED]
    return [
        {"number": x.number, "state": state, "score": score, "settings": x.user_attrs["settings"]}
        for x, state, score in ended
    ]
