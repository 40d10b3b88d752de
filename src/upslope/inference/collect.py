"""`collect`: a data set from the episodes of a policy or a function."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from upslope.backend.cache import configure_jax
from upslope.core import offsets
from upslope.core.errors import UpslopeWarning
from upslope.core.leaf import Leaf, Tree
from upslope.core.observation_keys import ObservationKeys, Set, key_of
from upslope.core.prng import Stream, env_seed
from upslope.core.spaces import Space, Spaces
from upslope.core.transitions import StepResult, TimeStep
from upslope.core.validation import Validator
from upslope.data.dataset import Dataset
from upslope.data.rows import Rows, episodes_of, require_memory
from upslope.envs.episodes import EpisodeRounds
from upslope.envs.spec import EnvSpec, resolve
from upslope.inference.evaluate import (
    acting_keys,
    arguments_for,
    check_sampling,
    policy_or_function,
)
from upslope.inference.evaluation import EvalOptions
from upslope.inference.evaluator import ENDLESS_STEPS, PATIENCE, check_playing
from upslope.inference.players import Controller, Player, player_for
from upslope.inference.policy import Policy
from upslope.inference.policy_data import PolicyData

_Step = tuple[TimeStep, Tree, StepResult, Any]
"""What a batch of environments saw, did and got, and flags for those that still play."""


def collect(
    policy: Policy | Controller,
    env: Any,
    *,
    episodes: int = 100,
    seed: int = 0,
    sample: bool = False,
    max_episode_steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    reset_options: Mapping[str, Any] | None = None,
    info: Sequence[str] = (),
    sets: Sequence[Set] = (),
) -> Dataset:
    """Play the episodes that `evaluate` would, and keep their transitions and masks.

    `policy` may be a plain `function(obs)`. `info` are keys of each step's `info` to keep too.
    `sets` are as an agent would have them, and are needed only with a function and a Sequence.
    """
    playing: dict[str, Any] = {"episodes": episodes, "seed": seed, "sample": sample, "costs": info}
    options = EvalOptions(**playing, max_episode_steps=max_episode_steps)
    check_sampling(policy, options)
    player = policy_or_function(policy)
    keys = ObservationKeys((), tuple(sets)) if sets else None
    if isinstance(player, PolicyData):
        env_kwargs, own = arguments_for(player.metadata, env, env_kwargs), acting_keys(player)
        keys = ObservationKeys((), own.sets, player.settings.values()["ignore"])
    configure_jax()
    with contextlib.closing(resolve(env, env_kwargs, False, keys, reset_options)) as spec:
        precise = spec.spaces._replace(observation=offsets.precise(spec.spaces.observation))
        played = spec if spec.compiled else spec.with_spaces(precise)
        return collect_in(
            played, player, options, max_envs=1 if callable(player) and not spec.compiled else None
        )


def collect_in(
    spec: EnvSpec,
    policy: PolicyData | Controller,
    options: EvalOptions,
    most_steps: float = math.inf,
    max_envs: int | None = None,
) -> Dataset:
    """Play episodes until there are enough of them, or about `most_steps` transitions."""
    if isinstance(policy, PolicyData):
        read = {leaf.path for leaf in policy.spaces.observation.leaves}
        spare = tuple(key_of(x.path) for x in spec.spaces.observation.leaves if x.path not in read)
        seen = spec.spaces.observation.without(spare if all(spare) else ())
        policy.spaces.require_match(spec.spaces._replace(observation=seen), "The policy")
    space, parts, count = spec.spaces.observation, list[Rows](), 0
    with contextlib.closing(EpisodeRounds(spec, max_envs or options.episodes)) as rounds:
        player = _player(policy, rounds, spec.spaces, options)
        while len(parts) < options.episodes and count < most_steps:
            steps = list(
                _steps_of_round(spec, rounds, player, options, len(parts), most_steps - count)
            )
            timesteps, actions, results, playing = jax.tree.map(lambda *x: np.stack(x), *steps)
            for i in np.flatnonzero(playing[0]):
                played = jax.tree.map(
                    lambda x, i=i, p=playing: x[p[:, i], i], (timesteps, actions, results)
                )
                parts.append(_rows(space, *played))
            count += playing.sum()
            require_memory(
                min(most_steps, count * options.episodes / len(parts)) * space.stored_bytes,
                "These episodes",
            )
    raw = space.changed(lambda _: {"offset": None, "is_precise": False})
    rows = jax.tree.map(lambda *x: np.concatenate(x), *parts)
    return Dataset(episodes_of(spec.spaces._replace(observation=raw), rows, _where))


def _player(
    policy: PolicyData | Controller, rounds: EpisodeRounds, spaces: Spaces, options: EvalOptions
) -> Player:
    """A player of observations in `spaces`, whose keys and offsets may not be the policy's."""
    seed = env_seed(options.seed, Stream.EVALUATION)
    player = player_for(policy, rounds, spaces.action, seed, options.sample)
    if not isinstance(policy, PolicyData):
        return player

    def play(timestep: TimeStep, playing: Any) -> Tree:
        raw = _in_env_units(spaces.observation, timestep.obs)
        obs = policy.spaces.observation.map(lambda x, y: x.conform(y, (len(y),)), raw)
        return player(timestep._replace(obs=obs), playing)

    return play


def _steps_of_round(
    spec: EnvSpec,
    rounds: EpisodeRounds,
    player: Player,
    options: EvalOptions,
    played: int,
    most_steps: float,
) -> Iterator[_Step]:
    """The steps of one episode in each environment that is still needed."""
    seed, validator = env_seed(options.seed, Stream.EVALUATION), Validator(spec.spaces)
    timestep, made = rounds.begin(seed, played, options.episodes), np.zeros(rounds.size, int)
    playing = np.arange(rounds.size) < options.episodes - played
    cap = options.max_episode_steps or max(PATIENCE * ENDLESS_STEPS, spec.time_limit or 0)
    while playing.any() and made.max() < cap and made.sum() < most_steps:
        check_playing(validator.in_timestep(timestep), playing, made)
        action = player(timestep, playing)
        result, following, *_ = rounds.batch.step(action, options.costs)
        made += playing
        check_playing(validator.in_step_result(result), playing, made)
        yield jax.tree.map(np.array, (timestep, action, result, playing))
        timestep, playing = following, playing & ~(result.terminated | result.truncated)
    if playing.any() and made.max() == cap and not options.max_episode_steps:
        warnings.warn(
            f"An episode had not ended after {cap:,} steps, and was truncated. Give the "
            "environment a time limit, or set max_episode_steps.",
            UpslopeWarning,
            stacklevel=4,
        )


def _where(field: str, leaf: Leaf | None, _: int, row: int) -> str:
    return f"{leaf.name if leaf else field} at step {row:,}"


def _in_env_units(space: Space, obs: Tree) -> Tree:
    return space.map(lambda x, y: y if x.offset is None else x.shifted(y.astype("f8"), 1), obs)


def _rows(space: Space, timestep: TimeStep, action: Tree, result: StepResult) -> Rows:
    is_last = np.arange(len(result.reward)) == len(result.reward) - 1
    final = jax.tree.map(
        lambda x: x[-1:].copy(), (_in_env_units(space, result.next_obs), result.next_mask)
    )
    head = _in_env_units(space, timestep.obs), action, result.reward, result.terminated, is_last
    return Rows(*head, timestep.mask, final[0], final[1], result.info or {})
