"""Play a policy and report its raw returns."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np

from upslope.backend.cache import configure_jax
from upslope.core.errors import UpslopeError, UpslopeWarning
from upslope.core.game import is_zero_sum
from upslope.core.observation_keys import ObservationKeys
from upslope.core.prng import Stream, env_seed
from upslope.data.dataset import Dataset, as_dataset, names_data
from upslope.envs import atari
from upslope.envs.games.lineup import RANDOM, Fixed
from upslope.envs.observed import Watch
from upslope.envs.spec import EnvSpec, resolve, takes_arguments
from upslope.inference.estimate import Estimate, estimate
from upslope.inference.evaluation import EvalOptions, Evaluation, Setting
from upslope.inference.evaluator import Evaluator
from upslope.inference.game_players import complete_lineup
from upslope.inference.players import Controller
from upslope.inference.policy import Policy, parts_of
from upslope.inference.policy_data import PolicyData, PolicyMetadata
from upslope.io import serialization
from upslope.nets.encoder import observation_keys

_LEAST_REPEATS = 10


@overload
def evaluate(policy: Policy | Controller, env: Dataset, **options: Any) -> Estimate: ...
@overload
def evaluate(policy: Any, env: Any, **options: Any) -> Evaluation: ...
def evaluate(  # type: ignore[misc]
    policy: Policy | Controller | Mapping[str, Any] | str,
    env: Any,
    *,
    episodes: int = 100,
    seed: int = 0,
    sample: bool = False,
    max_episode_steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    reset_options: Mapping[str, Any] | None = None,
    compiled: bool = False,
    costs: Sequence[str] = (),
    gamma: float | None = None,
    opening_moves: int = 0,
) -> Evaluation | Estimate:
    """Play `episodes` episodes on the real environment, leaving the policy unchanged.

    `policy` may be a plain `function(obs)` that returns an action. It meets the same episodes.
    The environment of training gets the `env_kwargs` of training, unless others are given. An
    episode is played whole, unless it reaches `max_episode_steps` or shows no sign of ending.
    `costs` are keys of each step's `info` to sum over each episode.

    In a multi-agent game, `policy` maps each agent to a policy, a function or "random", or is one
    of those for all. `opening_moves` are made at random, so that the games differ.

    With a `Dataset` as `env`, nothing is played. The result is an `Estimate` by fitted Q
    evaluation, at the discount factor `gamma`, which by default is the policy's.
    """
    playing: dict[str, Any] = {"episodes": episodes, "seed": seed, "sample": sample, "costs": costs}
    playing["opening_moves"] = opening_moves
    options = EvalOptions(**playing, max_episode_steps=max_episode_steps, compiled=compiled)
    check_sampling(policy, options)
    if names_data(env):
        return _estimate(
            policy, as_dataset(env), Setting(None, env_kwargs, reset_options, options), gamma
        )
    if gamma is not None:
        raise UpslopeError("gamma is for an estimate from data. Episodes are not discounted.")
    metadata = metadata_of(policy)
    arguments = arguments_for(metadata, env, env_kwargs) if metadata else env_kwargs
    result = evaluate_in(Setting(env, arguments, reset_options, options), policy)
    messages = list(_repeated_games(result, policy, options))
    is_as_trained = metadata and _is_training_env(metadata, env) and env_kwargs is None
    is_changed = reset_options or options.sample or options.max_episode_steps or result.agents
    if metadata and is_as_trained and not is_changed:
        messages += greedy_shortfall(result.mean, metadata.training_returns, "sample")
    for message in messages:
        warnings.warn(message, UpslopeWarning, stacklevel=2)
    return result


def policy_or_function(policy: Policy | Controller) -> PolicyData | Controller:
    """Read a `policy` argument that may also be a plain function."""
    return policy if callable(policy) else parts_of(policy, "policy, unless it is a function,")


def check_sampling(policy: Any, options: EvalOptions) -> None:
    """Raise if a plain function is asked to sample its actions."""
    if callable(policy) and options.sample:
        raise UpslopeError("sample is for a Policy. A function acts as it is written.")


def metadata_of(given: Any) -> PolicyMetadata | None:
    """The metadata of a policy, or of the first among a game's players."""
    return next((parts_of(x).metadata for x in _players_in(given) if isinstance(x, Policy)), None)


def _players_in(given: Any) -> list[Any]:
    return [*given.values()] if isinstance(given, Mapping) else [given]


def _repeated_games(result: Evaluation, given: Any, options: EvalOptions) -> Iterator[str]:
    fixed = [x for x in _players_in(given) if isinstance(x, Fixed)]
    is_varied = options.sample or options.opening_moves or RANDOM in _players_in(given)
    is_varied = is_varied or any(x.sample or x.player == RANDOM for x in fixed)
    if result.agents and options.episodes >= _LEAST_REPEATS and not is_varied:
        returns = np.stack([x.returns for x in result.agents.values()], axis=-1)
        if is_zero_sum(returns) and not (np.ptp(returns, axis=0).any() or np.ptp(result.lengths)):
            yield (
                f"All {options.episodes} games had the same length and result, so they may be one "
                "game repeated. Vary them with opening_moves=2, or with sample=True."
            )


def _estimate(policy: Any, data: Dataset, setting: Setting, gamma: float | None) -> Estimate:
    _, env_kwargs, reset_options, options = setting
    plain = EvalOptions(seed=options.seed, sample=options.sample).values()
    unused = [name for name, value in options.values().items() if value != plain[name]]
    for name in (
        unused + ["env_kwargs"] * bool(env_kwargs) + ["reset_options"] * bool(reset_options)
    ):
        raise UpslopeError(
            f"{name} is for playing episodes, and data are not played. Leave it out."
        )
    configure_jax()
    player = policy_or_function(policy)
    if isinstance(player, PolicyData):
        player.require_one_agent()
    result = estimate(player, data, gamma=gamma, sample=options.sample, seed=options.seed)
    for message in result.caveats:
        warnings.warn(message, UpslopeWarning, stacklevel=3)
    return result


def evaluate_in(setting: Setting, given: Any) -> Evaluation:
    """Play a setting's episodes with what `evaluate` takes."""
    with opened(setting, given) as (player, env_spec):
        result = play_episodes(player, env_spec, setting.options)
    return dataclasses.replace(result, setting=setting)


@contextlib.contextmanager
def opened(setting: Setting, given: Any) -> Iterator[tuple[Any, EnvSpec]]:
    """The player and the open environment for `play_episodes`. A game holds its own players."""
    configure_jax()
    env, kwargs, reset_options, options = setting
    trained = parts_of(given) if isinstance(given, Policy) else None
    keys = acting_keys(trained) if trained and not trained.game else None
    lineup = functools.partial(
        complete_lineup, given, sample=options.sample, opening_moves=options.opening_moves
    )
    spec = resolve(env, kwargs, options.compiled, keys, reset_options, lineup)
    with contextlib.closing(spec):
        if spec.game:
            if options.costs:
                raise UpslopeError("costs are summed for one agent, and this is a game of several.")
            yield None, spec
            return
        if options.opening_moves:
            raise UpslopeError("opening_moves is for a multi-agent game, and this is none.")
        if callable(given):
            yield given, spec
            return
        trained = parts_of(given, "Outside a multi-agent game, policy, unless it is a function,")
        trained.require_one_agent()
        yield trained, fitted(spec, trained)


def acting_keys(trained: PolicyData) -> ObservationKeys:
    """How a policy reads an environment's observations."""
    return observation_keys(trained.settings.values(), is_acting=True)


def greedy_shortfall(score: float, training: Sequence[float] | None, option: str) -> Iterator[str]:
    """A warning if greedy actions score far below the sampled ones of training."""
    if training and training[0] - score > max(2 * training[1], 0.5 * abs(training[0]), 1e-9):
        yield (
            f"Greedy play scores {score:.4g}, where the last training episodes, whose actions are "
            f"sampled, scored {training[0]:.4g}. The policy may need its randomness: evaluate "
            f"with {option}=True, and act with sample=True."
        )


def arguments_for(metadata: PolicyMetadata, env: Any, given: Mapping[str, Any] | None) -> Any:
    """The `env_kwargs` given, or for the environment of training, those of training."""
    if given is not None or not _is_training_env(metadata, env):
        return given
    if missing := [
        name for name, value in metadata.env_kwargs.items() if any(serialization.code_in(value))
    ]:
        raise UpslopeError(
            f"This policy was trained with env_kwargs that its file does not hold: "
            f"{', '.join(missing)}. Pass env_kwargs (or --env-kwargs) again; {{}} is for none."
        )
    return metadata.env_kwargs


def _is_training_env(metadata: PolicyMetadata, env: Any) -> bool:
    return takes_arguments(env) and serialization.is_same_env(
        metadata.env, serialization.record_env(env)
    )


def fitted(env_spec: EnvSpec, trained: PolicyData) -> EnvSpec:
    """The spec with observations stored as the policy reads them. Raises if the spaces differ."""
    ours, theirs = trained.spaces, env_spec.spaces
    theirs = theirs._replace(observation=theirs.observation.without(trained.critic_only))
    if trained.metadata.preprocessing and atari.is_screen(theirs.observation.gym.shape or ()):
        ours.require_match(theirs._replace(observation=ours.observation), "The policy")
        return env_spec
    ours.require_match(theirs, "The policy")
    return env_spec.with_spaces(theirs.read_like(ours))


def play_episodes(
    player: PolicyData | Controller | None,
    env_spec: EnvSpec,
    options: EvalOptions,
    watch: Watch | None = None,
) -> Evaluation:
    """Evaluate once, on a spec that has been `fitted`."""
    # A function may keep a state of its own, so it plays one episode at a time where it can.
    most = 1 if watch or (callable(player) and not env_spec.compiled) else None
    with contextlib.closing(Evaluator(env_spec, options, most, watch)) as evaluator:
        result = evaluator.play(player, env_seed(options.seed, Stream.EVALUATION), traces=True)
        if isinstance(player, PolicyData):
            evaluator.require_masks(player)
    return result
