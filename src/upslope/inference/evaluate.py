"""Play a policy and report its raw returns."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from upslope.backend.cache import configure_jax
from upslope.config.fields import Config, setting
from upslope.core.errors import CrashError, UpslopeError, UpslopeWarning
from upslope.core.prng import Stream, env_seed
from upslope.core.transitions import TimeStep
from upslope.core.validation import InvalidFlags, Validator, check_values
from upslope.envs import atari
from upslope.envs.episodes import Episodes
from upslope.envs.observed import Watch
from upslope.envs.spec import EnvSpec, resolve, takes_arguments
from upslope.inference.policy import BatchedPolicy, Policy, PolicyData, PolicyMetadata, parts_of
from upslope.io import serialization
from upslope.runners.base import Abandoned

ENDLESS_STEPS = 10_000
"""Where episodes that show no sign of ending are truncated."""
_PATIENCE = 10
"""The first such episode is played this many times longer, to find that out."""


@dataclass(frozen=True)
class Evaluation:
    """The raw return and the length of each episode."""

    returns: NDArray[np.float64]
    lengths: NDArray[np.int64]

    @property
    def mean(self) -> float:
        """The mean return."""
        return float(self.returns.mean())

    def __repr__(self) -> str:
        return f"Evaluation(mean={self.mean:.6g}, episodes={len(self.returns)})"


@dataclass(frozen=True, kw_only=True)
class EvalOptions(Config):
    """How to evaluate."""

    episodes: int = setting(100, "Episodes to play.", least=1, most=10_000_000)
    seed: int = setting(0, "Seed of the episodes.", least=0)
    sample: bool = setting(False, "Sample actions instead of acting greedily.")
    max_episode_steps: int | None = setting(None, "Truncate episodes at this length.", least=1)
    compiled: bool | None = setting(False, "Play on the environment's JAX port.")


def evaluate(
    policy: Policy,
    env: Any,
    *,
    episodes: int = 100,
    seed: int = 0,
    sample: bool = False,
    max_episode_steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    compiled: bool = False,
) -> Evaluation:
    """Play `episodes` episodes on the real environment, leaving the policy unchanged.

    The environment of training gets the `env_kwargs` of training, unless others are given. An
    episode is played whole, unless it reaches `max_episode_steps` or shows no sign of ending.
    """
    trained = parts_of(policy)
    options = EvalOptions(
        episodes=episodes,
        seed=seed,
        sample=sample,
        max_episode_steps=max_episode_steps,
        compiled=compiled,
    )
    configure_jax()
    arguments = arguments_for(trained.metadata, env, env_kwargs)
    with contextlib.closing(resolve(env, arguments, options.compiled)) as env_spec:
        result = play_episodes(trained, fitted(env_spec, trained), options)
    is_as_trained = env_kwargs is None and _is_same(trained.metadata, env)
    if is_as_trained and not (options.sample or options.max_episode_steps):
        for message in greedy_shortfall(result.mean, trained.metadata.training_returns, "sample"):
            warnings.warn(message, UpslopeWarning, stacklevel=2)
    return result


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
    if given is not None or not _is_same(metadata, env):
        return given
    if missing := [
        name for name, value in metadata.env_kwargs.items() if any(serialization.code_in(value))
    ]:
        raise UpslopeError(
            f"This policy was trained with env_kwargs that its file does not hold: "
            f"{', '.join(missing)}. Pass env_kwargs (or --env-kwargs) again; {{}} is for none."
        )
    return metadata.env_kwargs


def _is_same(metadata: PolicyMetadata, env: Any) -> bool:
    return takes_arguments(env) and serialization.is_same_env(
        metadata.env, serialization.record_env(env)
    )


def fitted(env_spec: EnvSpec, trained: PolicyData) -> EnvSpec:
    """The spec with observations stored as the policy reads them. Raises if the spaces differ."""
    ours, theirs = trained.agent.spaces, env_spec.spaces
    if trained.metadata.preprocessing and atari.is_screen(theirs.observation.gym.shape or ()):
        ours.require_match(theirs._replace(observation=ours.observation), "The policy")
        return env_spec
    ours.require_match(theirs, "The policy")
    return env_spec.with_spaces(theirs.read_like(ours))


def play_episodes(
    trained: PolicyData, env_spec: EnvSpec, options: EvalOptions, watch: Watch | None = None
) -> Evaluation:
    """Evaluate once, on a spec that has been `fitted`."""
    with contextlib.closing(Evaluator(env_spec, options, 1 if watch else None, watch)) as evaluator:
        result = evaluator.play(trained, env_seed(options.seed, Stream.EVALUATION))
        evaluator.require_masks(trained)
    return result


class Evaluator:
    """Plays policies on an environment, which it keeps open between them."""

    def __init__(
        self,
        env_spec: EnvSpec,
        options: EvalOptions,
        max_envs: int | None = None,
        watch: Watch | None = None,
    ) -> None:
        self._env_spec, self._options = env_spec, options
        self._episodes = Episodes(env_spec, max_envs or options.episodes, watch)
        self._validator = Validator(env_spec.spaces)
        self._longest, self._is_patient = 0.0, True
        self.has_cut = False
        """Whether an episode has shown no sign of ending."""
        self.steps = 0
        """The environment steps taken so far."""

    def play(
        self,
        trained: PolicyData,
        seed: int,
        stopping: Callable[[], bool] = lambda: False,
        *,
        most_steps: float = math.inf,
        restarts: int = 0,
    ) -> Evaluation:
        """The episodes of a seed, or as many as fit. One that crashes gives way to a later one."""
        size, wanted = self._episodes.size, self._options.episodes
        play, last_step = BatchedPolicy(trained, size, seed), self.steps + most_steps
        self._longest = max(self._longest, trained.metadata.episode_steps)
        self._is_patient = bool(self._longest) or not self.has_cut  # Another policy may end them.
        played: list[tuple[float, int]] = []
        dropped = 0
        while len(played) < wanted:
            if played and self.steps + np.mean(played, axis=0)[1] > last_step:
                break
            try:
                timestep = self._episodes.begin(seed, len(played) + dropped, wanted + dropped)
                playing = np.arange(size) < wanted - len(played)
                played += (ended := self._round(play, timestep, playing, last_step, stopping))
            except CrashError:
                if dropped >= restarts * size:
                    raise
                dropped += size
                self._episodes.replace()
            else:
                if not ended:
                    break
        returns, lengths = np.reshape(played, (-1, 2)).T
        return Evaluation(returns, lengths.astype(np.int64))

    def require_masks(self, trained: PolicyData) -> None:
        """Raise if the policy was trained with action masks and the environment gave none."""
        if trained.metadata.saw_masks and not self._episodes.batch.masks.was_given:
            raise UpslopeError(
                "This policy was trained with action masks, and this environment gave none. If "
                "every action is legal, give it an action_masks() method that returns True."
            )

    def close(self) -> None:
        """Release the environments. Playing again makes new ones."""
        self._episodes.close()

    def _round(
        self,
        play: BatchedPolicy,
        timestep: TimeStep,
        playing: Any,
        last_step: float,
        stopping: Callable[[], bool],
    ) -> list[tuple[float, int]]:
        """One episode's return and length for each playing environment; none if steps run out."""
        wanted, (returns, lengths) = playing.copy(), np.zeros((2, len(playing)))
        cap, patience = self._caps()
        action_space, at_cap = self._env_spec.spaces.action, returns
        for made in range(1, patience + 1):
            if stopping():
                raise Abandoned
            if self.steps + playing.sum() > last_step:
                return []
            _check_playing(self._validator.in_timestep(timestep), playing, lengths)
            action = action_space.to_env(play.act(timestep, sample=self._options.sample))
            step_result, timestep, *_ = self._episodes.batch.step(action)
            self.steps += int(playing.sum())
            returns, lengths = returns + np.where(playing, step_result.reward, 0), lengths + playing
            _check_playing(self._validator.in_step_result(step_result), playing, lengths)
            playing = playing & ~(step_result.terminated | step_result.truncated)
            at_cap = returns if made == cap else at_cap
            if not playing.any():
                break
        self._longest = max(self._longest, lengths.max(where=~playing, initial=0))
        if playing.any():
            self._note_cut(cap)
            returns, lengths = np.where(playing, at_cap, returns), np.where(playing, cap, lengths)
        return list(zip(returns[wanted], lengths[wanted], strict=True))

    def _caps(self) -> tuple[int, int]:
        """The steps that count of an episode that does not end, and those played to be sure."""
        if given := self._options.max_episode_steps:
            return given, given
        cap = int(max(ENDLESS_STEPS, 2 * self._longest, self._env_spec.time_limit or 0))
        return cap, cap * (max(_PATIENCE, self._options.episodes) if self._is_patient else 1)

    def _note_cut(self, cap: int) -> None:
        if not (self.has_cut or self._options.max_episode_steps):
            warnings.warn(
                f"An evaluation episode had not ended after {self._caps()[1]:,} steps, so such "
                f"episodes are cut after {cap:,} steps. Give the environment a time limit, or set "
                "max_episode_steps.",
                UpslopeWarning,
                stacklevel=6,
            )
        self.has_cut, self._is_patient = True, False


def _check_playing(flaws: InvalidFlags, playing: Any, steps: Any) -> None:
    found = {name: (flags.T & playing).T for name, flags in flaws.items() if flags.any()}
    check_values(found, steps)
