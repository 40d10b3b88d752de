"""A run's environments and initial policy, checked before anything is written."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from typing import NamedTuple

from upslope.core.errors import UpslopeError
from upslope.core.machine import usable_cores
from upslope.core.spaces import Spaces
from upslope.data.dataset import spaces_for
from upslope.envs.games.lineup import RANDOM, Player
from upslope.envs.probing import Probe, interfere, probe
from upslope.envs.spec import EnvSpec, LineupMaker, resolve
from upslope.envs.wrappers import innermost, overlap
from upslope.inference.policy import Policy, load_with_code, parts_of
from upslope.inference.policy_data import PolicyData
from upslope.io import container
from upslope.io.checkpoint import saved_spaces
from upslope.io.run_folder import CHECKPOINT, RunFolder, policy_files
from upslope.nets.encoder import observation_keys
from upslope.training.games import check_game_init
from upslope.training.goals import with_goal_functions
from upslope.training.run_config import RunConfig
from upslope.training.settling import chosen, settled
from upslope.training.warm_start import WarmStart

# Workers take about a second to start, and each exchange with them costs a fraction of this step.
_LEAST_STEP_SAVING_SECONDS = 5e-4
_LEAST_RUN_SAVING_SECONDS = 3.0


class Setup(NamedTuple):
    """What a run starts from."""

    config: RunConfig
    """With every automatic value filled in."""
    env_spec: EnvSpec
    eval_spec: EnvSpec
    init: Policy | None
    warm_start: WarmStart
    workers: int
    notes: list[str]
    has_one_start: bool


def probed(config: RunConfig, stack: contextlib.ExitStack) -> Probe:
    """Probe a config's environment. Its spare instances are closed with the stack."""
    keys, compiled = observation_keys(config.agent.values()), config.options.compiled
    if config.data is not None and config.is_offline:
        return Probe(EnvSpec(spaces_for(config.data, keys), keys=keys))
    env_spec = resolve(
        config.env, config.env_kwargs, compiled, keys, config.reset_options, config.lineup
    )
    stack.callback(env_spec.close)
    apart = bool(config.options.env_workers or config.options.ray)
    return probe(env_spec, needs_several=config.needs_several_envs, apart=apart)


def set_up(
    config: RunConfig, found: Probe, resumed: RunFolder | Spaces | None, stack: contextlib.ExitStack
) -> Setup:
    """Fill in and check a config, for its probed environment and any run that it resumes.

    Observations are stored as the checkpoint or the init policy has them, or else as probed.
    """
    env_spec, init = found.env_spec, _starting_policy(config)
    config = dataclasses.replace(config, game=env_spec.game)
    config = chosen(config, env_spec, parts_of(init).settings if init else None)
    checkpoint = (
        resumed.file(config.options.seed, CHECKPOINT) if isinstance(resumed, RunFolder) else None
    )
    if isinstance(resumed, Spaces):
        env_spec = _read_like(env_spec, resumed, "The run")
    elif checkpoint and checkpoint.exists():
        env_spec = _read_like(env_spec, saved_spaces(checkpoint), "The checkpoint")
    elif init:
        check_game_init(config, parts_of(init))
        env_spec = _read_like(env_spec, _init_spaces(parts_of(init), env_spec), "The init policy")
    elif not config.agent.values()["normalize_observations"]:  # The network is to see raw values.
        raw = env_spec.spaces.observation.changed(lambda _: {"offset": None})
        env_spec = env_spec.with_spaces(env_spec.spaces._replace(observation=raw))
    config = settled(config, env_spec, is_new=not resumed)
    warm_start = WarmStart(config, env_spec, parts_of(init) if init else None)
    warm_start.check()
    addons = config.addons
    if not (config.is_offline or config.game):
        addons = with_goal_functions(addons, env_spec.spaces, env_spec)
    config = dataclasses.replace(config, addons=addons, start_addons=warm_start.addons)
    workers, notes = _workers(config, env_spec, found.seconds_per_step)
    if not resumed:
        notes += warm_start.notes + ([config.game.description] if config.game else [])
    if env_spec.only_one and not (workers or config.layout):
        notes.append(f"Only one environment is used, since {env_spec.only_one}.")
    if found.crash:
        notes.append(f"In a trial before training: {found.crash.splitlines()[0]}")
    if config.eval_env is not None and config.env_kwargs and config.eval_env_kwargs is None:
        notes.append("env_kwargs apply to env, and not to eval_env, which takes eval_env_kwargs.")
    eval_spec = evaluation_spec(config, env_spec, stack)
    return Setup(config, env_spec, eval_spec, init, warm_start, workers, notes, found.has_one_start)


def _init_spaces(init: PolicyData, env_spec: EnvSpec) -> Spaces:
    """The init policy's spaces, unless it reads only a part of the run's and must be distilled."""
    ours, theirs = ({x.path for x in y.observation.leaves} for y in (env_spec.spaces, init.spaces))
    whole = {x.path for x in init.agent.spaces.observation.leaves}
    return env_spec.spaces if whole != ours and theirs <= ours else init.agent.spaces


def _read_like(env_spec: EnvSpec, spaces: Spaces, owner: str) -> EnvSpec:
    spaces.require_match(env_spec.spaces, owner)
    return env_spec.with_spaces(env_spec.spaces.read_like(spaces))


def _starting_policy(config: RunConfig) -> Policy | None:
    if not isinstance(config.init, str | os.PathLike):
        return None if config.init is None else Policy(parts_of(config.init, "init"))
    path, agent = policy_files(container.path_at(config.init))[0], config.agent.member
    is_custom = "agent_class" in container.read(path, "policy", checked=False).header
    return load_with_code(path, agent if is_custom else None, agent.values())


def _workers(
    config: RunConfig, env_spec: EnvSpec, seconds_per_step: float
) -> tuple[int, list[str]]:
    """The number of environment workers, and any note that suggests some.

    Workers import the environment afresh, so they start unasked only if that loses nothing.
    """
    options, count = config.options, config.agent.values().get("num_envs", 1)
    if (
        options.env_workers is not None
        or config.layout
        or env_spec.make_batch
        or not env_spec.factory
    ):
        return options.env_workers or 0, []
    most = min(count, usable_cores())
    saving = seconds_per_step * (1 - 1 / most)
    total = saving * (options.steps or 60 * (options.minutes or 0) / max(seconds_per_step, 1e-9))
    if saving * count <= _LEAST_STEP_SAVING_SECONDS or total <= _LEAST_RUN_SAVING_SECONDS:
        return 0, []
    if config.is_command or env_spec.package:
        return most, []
    return 0, [
        f"A step takes {1e3 * seconds_per_step:.2g} ms, so env_workers={most} would save about "
        f"{total:,.0f} seconds. Workers do not see what the script changes while it trains; reach "
        "their environments through row.envs in a callback."
    ]


def evaluation_spec(config: RunConfig, env_spec: EnvSpec, stack: contextlib.ExitStack) -> EnvSpec:
    """The environment that evaluations play. It need not have what only critics read."""
    if not config.has_own_evaluation:
        return env_spec
    other = _for_evaluation(config, env_spec, config.lineup)
    stack.callback(other.close)
    is_apart = config.options.env_workers or config.layout or config.is_offline
    if not (env_spec.compiled or other.compiled or is_apart):
        _require_independence(env_spec, other)
    return other


def against_random(config: RunConfig, env_spec: EnvSpec, side: Sequence[str]) -> EnvSpec:
    """The game of the evaluations, with random play standing in for the other learning agents."""
    assert config.game
    others = dict.fromkeys((x for x in config.game.learners if x not in side), Player(RANDOM))
    lineup = config.lineup()
    lineup = dataclasses.replace(
        lineup, teams=dict(config.game.teams), players={**lineup.players, **others}
    )
    return _for_evaluation(config, env_spec, lambda: lineup)


def _for_evaluation(config: RunConfig, env_spec: EnvSpec, lineup: LineupMaker) -> EnvSpec:
    env, kwargs, options = config.eval_setting
    keys = observation_keys(config.agent.values(), is_acting=not config.game)
    other = resolve(env, kwargs, None if env_spec.compiled else False, keys, options, lineup)
    with contextlib.ExitStack() as on_error:
        on_error.callback(other.close)
        if other.game != env_spec.game:
            raise UpslopeError("eval_env must have the same agents and teams as env.")
        seen = env_spec.spaces.observation.without(keys.optional)
        ours = env_spec.spaces._replace(observation=seen)
        ours.require_match(other.spaces, "eval_env does not fit. The policy")
        on_error.pop_all()
    return other.with_spaces(other.spaces.read_like(env_spec.spaces))


def _require_independence(env_spec: EnvSpec, other: EnvSpec) -> None:
    ours, theirs = env_spec.take(), other.take()
    is_suspect = env_spec.only_one or (
        env_spec.is_borrowed and type(innermost(ours)) is type(innermost(theirs))
    )
    is_tested = is_suspect and not (env_spec.is_vector or other.is_vector)
    if overlap(ours, theirs) or (is_tested and interfere(env_spec, ours, theirs)):
        raise UpslopeError(
            "eval_env shares its simulator with the training environment, so evaluating would "
            "disturb the training episodes. Give it one of its own."
        )
    for owner, env in ((env_spec, ours), (other, theirs)):
        if is_tested:
            owner.release([env])
        elif owner.make:
            owner.spares.insert(0, env)
