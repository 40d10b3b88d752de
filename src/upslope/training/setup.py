"""The environments and the first policy of a run, found fit before anything is written."""

import contextlib
import os
from typing import NamedTuple

import jax

from upslope.core.errors import UpslopeError
from upslope.core.interfaces import BuiltAgent
from upslope.core.machine import usable_cores
from upslope.core.spaces import Spaces
from upslope.envs.probing import Probe, interfere, probe
from upslope.envs.spec import EnvSpec, resolve
from upslope.envs.wrappers import innermost, overlap
from upslope.inference.policy import Policy, load_with_code, parts_of, snapshot_template
from upslope.io import container
from upslope.io.checkpoint import saved_spaces
from upslope.io.run_folder import CHECKPOINT, RunFolder, policy_files
from upslope.registry import build
from upslope.training.run_config import RunConfig

# Workers take about a second to start, and each exchange with them costs a fraction of this step.
_LEAST_STEP_SAVING_SECONDS = 5e-4
_LEAST_RUN_SAVING_SECONDS = 3.0


class Setup(NamedTuple):
    """What a run starts from."""

    plan: RunConfig
    """With every automatic value filled in."""
    source: EnvSpec
    eval_source: EnvSpec
    init: Policy | None
    workers: int
    notes: list[str]
    has_one_start: bool


def probed(plan: RunConfig, stack: contextlib.ExitStack) -> Probe:
    """A plan's environment, whose spare copies are closed with the stack."""
    source = resolve(plan.env, plan.env_kwargs, plan.options.compiled)
    stack.callback(source.close)
    apart = bool(plan.options.env_workers or plan.options.ray)
    return probe(source, needs_several=plan.needs_several_copies, apart=apart)


def set_up(
    plan: RunConfig, found: Probe, resumed: RunFolder | None, stack: contextlib.ExitStack
) -> Setup:
    """Observations are stored as the checkpoint or the init policy has them, or else as probed."""
    source, init = found.source, _starting_policy(plan)
    checkpoint = resumed.file(plan.options.seed, CHECKPOINT) if resumed else None
    if checkpoint and checkpoint.exists():
        source = _read_like(source, saved_spaces(checkpoint), "The checkpoint")
    elif init:
        source = _read_like(source, parts_of(init).agent.spaces, "The init policy")
    elif not plan.agent.values()["normalize_observations"]:  # The network is to see raw values.
        raw = source.spaces.observation.changed(lambda _: {"offset": None})
        source = source.with_spaces(source.spaces._replace(observation=raw))
    plan = plan.settled(source, is_new=not resumed)
    workers, notes = _workers(plan, source, found.seconds_per_step)
    if source.only_one and not (workers or plan.layout):
        notes.append(f"One copy of the environment is used, since {source.only_one}.")
    if found.crash:
        notes.append(f"In a trial before training: {found.crash.splitlines()[0]}")
    if plan.eval_env is not None and plan.env_kwargs:
        notes.append("env_kwargs apply to env, and not to eval_env.")
    eval_source = _eval_source(plan, source, stack)
    return Setup(plan, source, eval_source, init, workers, notes, found.has_one_start)


def require_same_network(plan: RunConfig, agent: BuiltAgent, init: Policy) -> None:
    """Refuse an init policy whose weights do not fit."""
    settings, trained = plan.agent.member, parts_of(init)

    def shapes(snapshot: object) -> object:
        return [(path, leaf.shape) for path, leaf in jax.tree.leaves_with_path(snapshot)]

    ours, theirs = settings.network_settings(), trained.settings.network_settings()
    changed = [f"{name}={theirs.get(name)!r}" for name in ours if ours[name] != theirs.get(name)]
    template = snapshot_template(settings, build(settings, agent.spaces))
    if changed or shapes(trained.snapshot) != shapes(template):
        if trained.settings.name != settings.name:
            changed.insert(0, f"from {trained.settings.name}, not {settings.name}")
        raise UpslopeError(
            f"The init policy has another network ({', '.join(changed) or 'another encoder'}). "
            "Train with the agent and the network that it was trained with."
        )


def _read_like(source: EnvSpec, spaces: Spaces, owner: str) -> EnvSpec:
    spaces.require_match(source.spaces, owner)
    return source.with_spaces(source.spaces.read_like(spaces))


def _starting_policy(plan: RunConfig) -> Policy | None:
    if not isinstance(plan.init, str | os.PathLike):
        return None if plan.init is None else Policy(parts_of(plan.init, "init"))
    path, agent = policy_files(container.path_at(plan.init))[0], plan.agent.member
    is_custom = "agent_class" in container.read(path, "policy", checked=False).header
    return load_with_code(path, agent if is_custom else None, agent.values())


def _workers(plan: RunConfig, source: EnvSpec, seconds_per_step: float) -> tuple[int, list[str]]:
    """Workers import the environment afresh, so they start unasked only if that loses nothing."""
    options, count = plan.options, plan.agent.values()["num_envs"]
    if options.env_workers is not None or plan.layout or not source.factory:
        return options.env_workers or 0, []
    most = min(count, usable_cores())
    saving = seconds_per_step * (1 - 1 / most)
    total = saving * (options.steps or 0)
    if saving * count <= _LEAST_STEP_SAVING_SECONDS or total <= _LEAST_RUN_SAVING_SECONDS:
        return 0, []
    if plan.is_command or source.package:
        return most, []
    return 0, [
        f"A step takes {1e3 * seconds_per_step:.2g} ms, so env_workers={most} would save about "
        f"{total:,.0f} seconds. Workers do not see what the script changes while it trains; reach "
        "their copies through row.envs in a callback."
    ]


def _eval_source(plan: RunConfig, source: EnvSpec, stack: contextlib.ExitStack) -> EnvSpec:
    if plan.eval_env is None:
        return source
    other = resolve(plan.eval_env, None, None if source.compiled else False)
    stack.callback(other.close)
    source.spaces.require_match(other.spaces, "eval_env does not fit. The policy")
    if not (source.compiled or other.compiled or plan.options.env_workers or plan.layout):
        _require_independence(source, other)
    return other.with_spaces(other.spaces.read_like(source.spaces))


def _require_independence(source: EnvSpec, other: EnvSpec) -> None:
    ours, theirs = source.take(), other.take()
    is_suspect = source.only_one or (
        source.is_borrowed and type(innermost(ours)) is type(innermost(theirs))
    )
    is_tested = is_suspect and not (source.is_vector or other.is_vector)
    if overlap(ours, theirs) or (is_tested and interfere(source, ours, theirs)):
        raise UpslopeError(
            "eval_env shares its simulator with the training environment, so evaluating would "
            "disturb the training episodes. Give it one of its own."
        )
    for owner, env in ((source, ours), (other, theirs)):
        if is_tested:
            owner.release([env])
        elif owner.make:
            owner.spares.insert(0, env)
