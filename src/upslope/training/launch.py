"""From a `RunConfig` to a finished run, with the checks and messages around training."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

from upslope.backend.cache import configure_jax
from upslope.backend.programs import code_read_once
from upslope.core.errors import CrashError, UpslopeError, UpslopeWarning
from upslope.core.interfaces import BuiltAgent
from upslope.core.machine import paused_collection
from upslope.data import run_copy
from upslope.data.dataset import contents_of
from upslope.envs.probing import Probe, has_one_start
from upslope.inference.evaluate import greedy_shortfall
from upslope.inference.policy import Policy
from upslope.io.config_file import read_config, write_config
from upslope.io.run_folder import CONFIG, DATA, INIT, RunFolder
from upslope.learning.offline import STOPPED
from upslope.logging.metrics import Row
from upslope.logging.progress import Progress
from upslope.registry import all_schedules, built
from upslope.runners.devices import Devices
from upslope.training import final_checks
from upslope.training.callback import Callback, CallbackRow, Envs, listed_callbacks
from upslope.training.games import game_warnings
from upslope.training.in_memory import InMemory, compact
from upslope.training.intervals import Intervals
from upslope.training.memory_check import check_memory, out_of_memory_errors
from upslope.training.run import Run, kept_by
from upslope.training.run_config import RunConfig
from upslope.training.scoreboard import Scoreboard
from upslope.training.settling import refuse_unused
from upslope.training.setup import Setup, probed, set_up
from upslope.training.signals import HeldSignals
from upslope.training.tensorboard import TensorBoardLogger
from upslope.training.trainer import Trainer


def launch(
    config: RunConfig,
    folder: RunFolder | None,
    *,
    resuming: bool | Run = False,
    callback: Any = None,
    progress: bool | None = None,
    found: Probe | None = None,
) -> Run:
    """Check everything that can be checked, and only then write or train.

    `found` is the config's environment, if that has been probed already. `resuming` is the
    earlier `Run` itself, if that has no folder.
    """
    callbacks, earlier = listed_callbacks(callback), resuming if isinstance(resuming, Run) else None
    Devices(config.options.devices)  # On a CPU this creates them, which must come before all else.
    configure_jax()
    with contextlib.ExitStack() as stack:
        resumed = kept_by(earlier).spaces if earlier else folder if resuming else None
        config = config if resuming else dataclasses.replace(config, changes=())
        setup = set_up(config, found or probed(config, stack), resumed, stack)
        config = setup.config
        if not resuming:
            refuse_unused(config, has_folder=folder is not None)
        agent = built(config.agent, setup.env_spec.spaces, config.all_addons, config.game)
        hyperparameters = all_schedules(config.agent, config.all_addons)
        teams = list(agent.teams.values()) if config.game else [agent]
        for team in teams:
            copies = config.options.seeds * len(teams)
            check_memory(team, hyperparameters, copies, config.options.devices)
        session = _Session(setup, agent, folder, callbacks, shown=progress is not False)
        try:
            session.run(earlier, resuming=bool(resuming))
        except BaseException as error:
            session.attach_run(error)
            raise
    for message in session.final_warnings():
        warnings.warn(message, UpslopeWarning, stacklevel=3)
    return session.result()


class _Session:
    """One call of `train` or `resume`."""

    def __init__(
        self,
        setup: Setup,
        agent: BuiltAgent,
        folder: RunFolder | None,
        callbacks: list[Callback],
        *,
        shown: bool,
    ) -> None:
        self._setup, self._agent, self._folder, self._callbacks = setup, agent, folder, callbacks
        self._config = config = setup.config
        self._trainer = Trainer(
            config, agent, setup.env_spec, setup.eval_spec, folder, setup.workers
        )
        has_tensorboard = config.options.tensorboard is not False
        self._tensorboard = (
            TensorBoardLogger(config, setup.env_spec, folder) if has_tensorboard else None
        )
        check_timing(config, self._trainer.intervals)
        self._display = Progress(self._total, shown=shown)
        self._is_training, self._resumes = False, 0

    @property
    def _total(self) -> int:
        return self._trainer.intervals.expected_steps

    def run(self, earlier: Run | None, *, resuming: bool) -> None:
        config, trainer, folder, display = self._config, self._trainer, self._folder, self._display
        init = self._setup.init
        with (
            HeldSignals(display.stopping, trainer.save) as signals,
            contextlib.ExitStack() as stack,
        ):
            stack.callback(trainer.close)
            stack.callback(display.close)
            if folder:
                stack.enter_context(folder.locked())
                if not resuming:
                    folder.require_free()
                    stack.enter_context(folder.kept_only_if(lambda: trainer.has_learned))
                    if init:
                        init.save(folder.path / INIT)
                    if config.data is not None:
                        run_copy.write_episodes(contents_of(config.data), folder.path / DATA)
                    write_config(folder.path / CONFIG, config.to_values(INIT))
            stack.enter_context(out_of_memory_errors())
            opening = _introduction(self._setup, self._total, resuming=resuming)
            for note in (opening, *self._setup.notes, *self._agent.notes):
                display.note(note)
            if config.layout:
                display.note("Starting Ray's workers...")
            display.compiling()
            with paused_collection(), code_read_once():
                self._begin(earlier, resuming=resuming)
            if self._tensorboard:
                stack.callback(self._tensorboard.close)
                self._tensorboard.begin(trainer)
            try:
                self._is_training = True
                self._train(signals.arrived)
                trainer.choose_members(signals.arrived)
            finally:
                self._is_training = False
                trainer.save()
                if folder and config.options.minutes:
                    write_config(folder.path / CONFIG, trainer.config.to_values(INIT))
                display.close()
                if folder and signals.arrived():
                    hint = folder.resume_hint()
                    display.note(f"Saved at step {trainer.steps:,}. Go on with: {hint}")

    def _begin(self, earlier: Run | None, *, resuming: bool) -> None:
        trainer, folder, kept = self._trainer, self._folder, None
        if earlier:
            kept = kept_by(earlier)
            trainer.history += earlier.history
            trainer.best |= kept.best
            self._resumes = kept.resumes + 1
        elif folder and resuming:
            self._resumes = folder.count_resume()
        trainer.begin(self._setup.warm_start, self._resumes, kept)
        if kept:
            _finish_resuming(trainer, folder, self._display, kept.config.options.values())
        elif folder and resuming:
            _finish_resuming(trainer, folder, self._display, read_config(folder.path / CONFIG))

    def result(self) -> Run:
        trainer = self._trainer
        policies = tuple(map(trainer.policy, trainer.positions))
        teams = tuple(tuple(map(Policy, trainer.members(x))) for x in trainer.positions)
        path = self._folder.path if self._folder else None
        is_compiled = bool(self._setup.env_spec.compiled)
        is_evaluated = len(trainer.best) == len(policies)
        best = tuple(trainer.best[x.seed] for x in trainer.positions if is_evaluated)
        positions = [] if self._folder else list(map(compact, trainer.positions))
        kept = InMemory(
            trainer.config, self._agent.spaces, positions, self._resumes, dict(trainer.best)
        )
        return Run(policies, trainer.history, trainer.steps, path, is_compiled, teams, best, kept)

    def attach_run(self, error: BaseException) -> None:
        """Set `error.run` to the run so far, and add advice to the error's message."""
        config, trainer, advice = self._config, self._trainer, []
        can_restart = isinstance(error, CrashError) and self._setup.env_spec.make
        if can_restart and not config.options.env_restarts and trainer.positions:
            advice.append("env_restarts=N restarts a crashed environment, up to N times.")
        if trainer.has_learned and len(trainer.positions) == config.options.seeds:
            error.run = self.result()  # type: ignore[attr-defined]
            advice.append(
                f"The run is saved. Go on with: {self._folder.resume_hint()}"
                if self._folder
                else f"The run so far, of {trainer.steps:,} steps, is error.run: catch the error, "
                "or in a notebook take sys.last_value.run."
            )
        if advice and isinstance(error, UpslopeError | KeyboardInterrupt):
            error.args = ("\n".join(filter(None, [str(error), *advice])),)
        elif advice:
            error.add_note("\n".join(advice))

    def final_warnings(self) -> list[str]:
        config, trainer, messages = self._config, self._trainer, []
        if trainer.steps <= (warmup := config.agent.values().get("warmup_steps", -1)):
            return [
                f"Nothing was learned: all {trainer.steps:,} steps fell within "
                f"warmup_steps={warmup:,}. Train for longer, or lower warmup_steps."
            ]
        options, num_envs = config.options, self._agent.rollout_shape[1]
        is_greedy = not (
            options.eval_sample
            or options.max_episode_steps
            or config.has_own_evaluation
            or config.game
        )
        for seed_state in trainer.positions:
            if not (rows := trainer.rows_of(seed_state.seed)):
                continue
            found: list[str | None] = []
            if config.game:  # An opponent that learns may well lower the return.
                found += game_warnings(rows, config.game)
            elif not (config.cost_limits or config.is_offline):  # So may a cost limit.
                was_trained = config.init is not None or self._setup.warm_start.clones
                found.append(final_checks.lack_of_progress(rows, num_envs, was_trained=was_trained))
            found += [text for addon in config.addons for text in addon.final_warnings(rows)]
            if is_greedy and (score := rows[-1].get("eval/return")) is not None:
                found += greedy_shortfall(score, final_checks.recent_returns(rows), "eval_sample")
            messages += [f"Seed {seed_state.seed}: {text}" for text in found if text]
        if config.addons and any(trainer.policy(x).sparsity == 1 for x in trainer.positions):
            messages.append("Pruning has masked every weight of the policy. Lower its threshold.")
        return messages

    def _train(self, stopping: Callable[[], bool]) -> None:
        trainer, display = self._trainer, self._display
        board = Scoreboard()
        looks_for_ending = not any(row["episode/count"] for row in trainer.history)
        display.start(trainer.steps)
        for rows in trainer.chunks(stopping):
            self._setup.warm_start.check_masks(x.state for x in trainer.positions)
            board.add(rows, trainer.positions)
            display.update(trainer.steps, self._total, board.scores())
            if looks_for_ending and not board.has_return:
                looks_for_ending = not self._warn_of_one_start()
            if self._tensorboard:
                self._tensorboard.write(rows, trainer, stopping)
            given = map(self._for_callback, rows)
            if any([callback(row) for row in given for callback in self._callbacks]):  # noqa: C419
                display.note(
                    f"The callback returned true, so the run stops at step {trainer.steps:,}."
                )
                return
            if len(rows) == len(trainer.positions) and all(x.get(STOPPED) == 1 for x in rows):
                display.note(
                    f"The validation loss has stopped falling, so the run ends at step "
                    f"{trainer.steps:,}, with the weights that had the least."
                )
                return

    def _for_callback(self, row: Row) -> CallbackRow:
        trainer = self._trainer
        seed_state = next(x for x in trainer.positions if x.seed == row["seed"])
        envs = Envs(functools.partial(trainer.call, row["seed"]), lambda: self._is_training)
        return CallbackRow(row, envs, functools.partial(trainer.policy, seed_state))

    def _warn_of_one_start(self) -> bool:
        """Warn if all environments start alike, and the run may end before any episode does.

        It is called while no episode has ended, and returns whether the check is over.
        """
        env_spec, num_envs = self._setup.env_spec, self._agent.rollout_shape[1]
        each, limit = self._total // num_envs, env_spec.time_limit
        if num_envs == 1 or (limit and limit <= each) or env_spec.game:  # Its steps are decisions.
            return True
        if self._trainer.steps < self._total / (10 if limit else 4):
            return False
        if has_one_start(env_spec) if env_spec.compiled else self._setup.has_one_start:
            warnings.warn(
                f"All {num_envs} environments start their episodes at the same point, and none has "
                f"ended after {self._trainer.steps // num_envs:,} steps. If episodes are longer "
                f"than {each:,} steps, the run sees only that first part, {num_envs} times over. "
                "Start each episode at a random point, or lower num_envs.",
                UpslopeWarning,
                stacklevel=6,
            )
        return True


def check_timing(config: RunConfig, intervals: Intervals) -> None:
    """Check that the run is long enough for its add-ons, which read progress once per iteration."""
    warmup = config.agent.values().get("warmup_steps", 0) // intervals.steps_per_iteration
    for addon in config.addons:
        addon.require_time(intervals.share_at(warmup))
        if intervals.share_at(intervals.last - 1) < addon.ready_share:
            message = (
                f"{addon.label} will not be complete: the run has only {intervals.last:,} rollouts "
                f"of {intervals.steps_per_iteration:,} steps. Train for longer."
            )
            warnings.warn(message, UpslopeWarning, stacklevel=4)


def _introduction(setup: Setup, total: int, *, resuming: bool) -> str:
    config, env_spec = setup.config, setup.env_spec
    seeds = (
        f"{config.options.seeds} seeds"
        if config.options.seeds > 1
        else f"seed {config.options.seed}"
    )
    if config.is_offline:
        where = f"{len(config.data or ()):,} logged transitions"
    elif env_spec.is_jax_port:
        where = f"the built-in JAX port of {config.env} (compiled=False steps Gymnasium's own)"
    else:
        where = "a compiled JAX environment" if env_spec.compiled else "a Python environment"
    if setup.workers and not env_spec.make_batch:
        where += f" in {setup.workers} worker processes"
    if config.data is not None and not config.is_offline:
        where += f" and {len(config.data):,} logged transitions"
    placement = f", over {config.options.devices} devices" if config.options.devices > 1 else ""
    if layout := config.layout:
        placement = f", over Ray in the mode {layout.mode}"
    origin = " No preset is used."
    if config.has_preset:
        origin = f" Its settings start from the preset for {config.env}."
    if config.reason:
        origin = f" auto chose {config.agent.name}, as {config.reason}."
    budgets = [f"{total:,} {'gradient ' * config.is_offline}steps"] * bool(config.options.steps)
    budgets += [f"{config.options.minutes or 0:g} minutes"] * bool(config.options.minutes)
    text = (
        f"Training {config.agent.name} for {' or '.join(budgets)}, {seeds}{placement}, on {where}."
    )
    return text + origin * (not resuming)


def _finish_resuming(
    trainer: Trainer, folder: RunFolder | None, display: Progress, before: dict[str, Any]
) -> None:
    """Once the checkpoints are known to fit, write the new total to the config."""
    config = trainer.config
    has_new_minutes = config.options.minutes not in (None, before.get("minutes"))
    if trainer.steps > trainer.intervals.last * trainer.intervals.steps_per_iteration:
        raise UpslopeError(
            f"steps is the new total, and the run has already made {trainer.steps:,}, more than "
            f"{config.options.steps:,}. Give a larger number."
        )
    if has_new_minutes and trainer.steps >= trainer.intervals.steps_in_time:
        raise UpslopeError(
            f"minutes is the new total, and the run has already taken {trainer.seconds / 60:.3g}. "
            "Give a larger number."
        )
    if folder:
        write_config(folder.path / CONFIG, config.to_values(INIT))
    is_whole = all(seed_state.state.env_state is not None for seed_state in trainer.positions)
    restart = "" if is_whole or config.is_offline else " Open episodes start again."
    if folder and before.get("ray_workers") and not config.layout:
        restart = " It was on Ray, and goes on without it, as no Ray workers were asked for."
    display.note(f"Resuming from step {trainer.steps:,}.{restart}")
