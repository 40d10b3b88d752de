"""From a plan to a finished run: the checks before training, and what is said around it."""

import contextlib
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax

from upslope.agents.registry import build
from upslope.core.errors import UpslopeError, UpslopeWarning, brief
from upslope.core.protocols import Agent
from upslope.envs.source import Source, resolve
from upslope.runners.devices import Devices
from upslope.runs.backend import configure_jax
from upslope.runs.board import Board
from upslope.runs.cadence import Cadence
from upslope.runs.config import read_config, write_config
from upslope.runs.folder import CONFIG, INIT, RunFolder
from upslope.runs.plan import Plan
from upslope.runs.policy import Policy, load, parts_of, snapshot_template
from upslope.runs.progress import Progress
from upslope.runs.room import require_room
from upslope.runs.signals import HeldSignals
from upslope.runs.tally import Row, lack_of_progress
from upslope.runs.trainer import Trainer

Callback = Callable[[Row], Any]


@dataclass(frozen=True)
class Run:
    """What `train` and `resume` return."""

    policies: tuple[Policy, ...] = field(repr=False)
    """Each seed's final policy; of a team, the member that was chosen on separate episodes."""
    history: list[Row] = field(repr=False)
    """The rows of `metrics.jsonl`, ordered by steps and then by seed."""
    steps: int
    """Transitions made per seed."""
    path: Path | None
    compiled: bool
    """Whether the environment ran inside the compiled program."""
    teams: tuple[tuple[Policy, ...], ...] = field(repr=False)
    """For each seed, every member's final policy. An agent other than DiCE is a team of one."""

    @property
    def policy(self) -> Policy:
        """The first seed's final policy."""
        return self.policies[0]


def launch(
    plan: Plan,
    folder: RunFolder | None,
    *,
    resuming: bool = False,
    callback: Callback | None = None,
    progress: bool | None = None,
    source: Source | None = None,
) -> Run:
    """Check everything that can be checked, and only then write or train.

    `source` is the plan's environment, if that has been resolved already.
    """
    if not (callback is None or callable(callback)):
        raise UpslopeError(f"callback must be a function of one report, not {brief(callback)}.")
    Devices(plan.options.devices)  # On a CPU this creates them, which must come before all else.
    configure_jax()
    source = source or resolve(plan.env, plan.env_kwargs, plan.options.compiled)
    plan = plan.settled(source, is_new=not resuming)
    agent = build(plan.agent, source.spaces, plan.addons)
    require_room(agent, plan.options.seeds, plan.options.devices)
    init = _starting_policy(plan, agent)
    trainer = Trainer(plan, agent, source, _eval_source(plan, source), folder)
    board = Board(plan, source, folder) if plan.options.tensorboard is not False else None

    check_timing(plan, trainer.cadence)
    total = trainer.cadence.last * trainer.cadence.steps_per_iteration
    display = Progress(total, shown=progress is not False)

    with HeldSignals(display.stopping) as signals, contextlib.ExitStack() as stack:
        stack.callback(trainer.close)
        stack.callback(display.close)
        if folder:
            stack.enter_context(folder.locked())
            if not resuming:
                folder.require_free()
                stack.enter_context(folder.kept_only_if(lambda: trainer.has_learned))
                if init:
                    init.save(folder.path / INIT)
                write_config(folder.path / CONFIG, plan.to_values(INIT))
        for note in (_introduction(plan, source, total), *agent.notes):
            display.note(note)
        if plan.layout:
            display.note("Starting Ray's workers...")
        display.compiling()
        trainer.begin(parts_of(init).snapshot if init else None)
        if folder and resuming:
            _take_up(plan, trainer, folder, display)
        if board:
            stack.callback(board.close)
            board.begin(trainer)
        try:
            _train(trainer, display, board, callback, signals.arrived)
            trainer.choose_members(signals.arrived)
        finally:
            trainer.save()
            display.close()
            if folder and signals.arrived():
                display.note(f"Saved at step {trainer.steps:,}. Go on with: {folder.resume_hint()}")

    _warn_of_no_progress(trainer, plan, agent.rollout_shape[1])
    return _finished(trainer, folder, source)


def _finished(trainer: Trainer, folder: RunFolder | None, source: Source) -> Run:
    policies = tuple(map(trainer.policy, trainer.positions))
    if any(policy.sparsity == 1 for policy in policies):
        message = "Pruning has masked every weight of the policy. Lower its threshold."
        warnings.warn(message, UpslopeWarning, stacklevel=4)
    path = folder.path if folder else None
    teams = tuple(tuple(map(Policy, trainer.members(x))) for x in trainer.positions)
    return Run(policies, trainer.history, trainer.steps, path, source.compiled is not None, teams)


def _train(
    trainer: Trainer,
    display: Progress,
    board: Board | None,
    callback: Callback | None,
    stopping: Callable[[], bool],
) -> None:
    returns: dict[int, float] = {}
    display.start(trainer.steps)
    for rows in trainer.chunks(stopping):
        returns |= {row["seed"]: row["episode/return"] for row in rows if row["episode/count"]}
        returns |= {x.seed: r for x in trainer.positions if (r := x.tally.mean_return) is not None}
        display.update(trainer.steps, sum(returns.values()) / len(returns) if returns else None)
        if board:
            board.write(rows, trainer, stopping)
        answers = [callback(dict(row)) for row in rows] if callback else []
        if any(answers):
            display.note(f"The callback returned true, so the run stops at step {trainer.steps:,}.")
            return


def check_timing(plan: Plan, cadence: Cadence) -> None:
    """Add-ons read the run's clock at the start of each iteration."""
    warming = plan.agent.values().get("warmup_steps", 0) // cadence.steps_per_iteration
    for addon in plan.addons:
        addon.require_time(cadence.share_at(warming))
        if cadence.share_at(cadence.last - 1) < addon.ready_share:
            message = (
                f"{addon.label} will not be complete: the run has only {cadence.last:,} rollouts "
                f"of {cadence.steps_per_iteration:,} steps. Train for longer."
            )
            warnings.warn(message, UpslopeWarning, stacklevel=4)


def _introduction(plan: Plan, source: Source, total: int) -> str:
    seeds = f"{plan.options.seeds} seeds" if plan.options.seeds > 1 else f"seed {plan.options.seed}"
    if source.is_twin:
        where = f"the built-in compiled twin of {plan.env} (compiled=False steps Gymnasium's own)"
    else:
        where = "a compiled JAX environment" if source.compiled else "a Python environment"
    spread = f", over {plan.options.devices} devices" if plan.options.devices > 1 else ""
    if layout := plan.layout:
        spread = f", over Ray in the mode {layout.mode}"
    return f"Training {plan.agent.name} for {total:,} steps, {seeds}{spread}, on {where}."


def _take_up(plan: Plan, trainer: Trainer, folder: RunFolder, display: Progress) -> None:
    """The checkpoints fit, so the config can take the new total."""
    if trainer.steps > trainer.cadence.last * trainer.cadence.steps_per_iteration:
        raise UpslopeError(
            f"steps is the new total, and the run has already made {trainer.steps:,}, more than "
            f"{plan.options.steps:,}. Give a larger number."
        )
    left_ray = read_config(folder.path / CONFIG).get("ray_workers") and not plan.layout
    write_config(folder.path / CONFIG, plan.to_values(INIT))
    is_whole = all(position.state.world is not None for position in trainer.positions)
    restart = "" if is_whole else " Open episodes start again."
    if left_ray:
        restart = " It was on Ray, and goes on without it, as no Ray workers were asked for."
    display.note(f"Resuming from step {trainer.steps:,}.{restart}")
    rate = plan.agent.dials().get("learning_rate")
    if rate and not rate.end and trainer.cadence.steps > trainer.cadence.schedule_steps:
        warnings.warn(
            f"The learning rate holds at 0 after step {trainer.cadence.schedule_steps:,}, so the "
            "added steps will learn nothing. Start a new run with init= instead.",
            UpslopeWarning,
            stacklevel=4,
        )


def _eval_source(plan: Plan, source: Source) -> Source:
    if plan.eval_env is None:
        return source
    other = resolve(plan.eval_env, None, None if source.compiled else False)
    source.spaces.require_match(other.spaces, "eval_env does not fit. The policy")
    return other


def _starting_policy(plan: Plan, agent: Agent) -> Policy | None:
    if plan.init is None:
        return None
    settings, is_path = plan.agent.member, isinstance(plan.init, str | os.PathLike)
    policy: Policy = load(plan.init, agent=settings) if is_path else plan.init
    trained = parts_of(policy, "init")
    trained.agent.spaces.require_match(agent.spaces, "The init policy")

    def shapes(snapshot: Any) -> Any:
        return [(path, leaf.shape) for path, leaf in jax.tree.leaves_with_path(snapshot)]

    ours, theirs = settings.network(), trained.settings.network()
    changed = [f"{name}={theirs.get(name)!r}" for name in ours if ours[name] != theirs.get(name)]
    template = snapshot_template(settings, build(settings, agent.spaces))
    if changed or shapes(trained.snapshot) != shapes(template):
        if trained.settings.name != settings.name:
            changed.insert(0, f"from {trained.settings.name}, not {settings.name}")
        raise UpslopeError(
            f"The init policy has another network ({', '.join(changed) or 'another encoder'}). "
            "Train with the agent and the network that it was trained with."
        )
    return policy


def _warn_of_no_progress(trainer: Trainer, plan: Plan, num_envs: int) -> None:
    if trainer.steps <= (warm_up := plan.agent.values().get("warmup_steps", -1)):
        message = (
            f"Nothing was learned: all {trainer.steps:,} steps fell within "
            f"warmup_steps={warm_up:,}. Train for longer, or lower warmup_steps."
        )
        warnings.warn(message, UpslopeWarning, stacklevel=4)
        return
    for position in trainer.positions:
        rows = [row for row in trainer.history if row["seed"] == position.seed]
        if rows and (verdict := lack_of_progress(rows, num_envs)):
            warnings.warn(f"Seed {position.seed}: {verdict}", UpslopeWarning, stacklevel=4)
