"""Play a policy and report its raw returns."""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from upslope.core.errors import UpslopeWarning
from upslope.core.flaws import Inspector, refuse_flaws
from upslope.core.keys import Stream, env_seed
from upslope.core.settings import Checked, setting
from upslope.envs import atari
from upslope.envs.host import Episode, HostBatch, Ledger
from upslope.envs.source import Source, resolve
from upslope.runners.runner import Abandoned
from upslope.runs.backend import configure_jax
from upslope.runs.policy import Play, Policy, Trained, parts_of

DEFAULT_CAP = 10_000
"""Steps after which an episode is cut, if the environment states no limit of its own."""
_PYTHON_COPIES, _JAX_COPIES = 8, 256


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
class EvalOptions(Checked):
    """How to evaluate."""

    episodes: int = setting(100, "Episodes to play.", least=1, most=10_000_000)
    seed: int = setting(0, "Seed of the episodes.", least=0)
    sample: bool = setting(False, "Sample actions instead of taking the likeliest.")
    max_episode_steps: int | None = setting(None, "Cut episodes after so many steps.", least=1)
    compiled: bool | None = setting(False, "Play on the compiled twin of the environment.")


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

    An episode is cut at `max_episode_steps`. If neither that nor the environment's registration
    sets a limit, it is cut at 10,000 steps, with a warning.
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
    source = resolve(env, env_kwargs, options.compiled)
    spaces = source.spaces
    if trained.origin.preprocessing and atari.is_screen(spaces.observation.gym.shape or ()):
        spaces = spaces._replace(observation=trained.agent.spaces.observation)
    trained.agent.spaces.require_match(spaces, "The policy")
    return play_episodes(trained, source, options, env_seed(options.seed, Stream.EVALUATION))


def play_episodes(
    trained: Trained,
    source: Source,
    options: EvalOptions,
    seed: int,
    stopping: Callable[[], bool] = lambda: False,
) -> Evaluation:
    """Evaluate on a source whose spaces are known to match."""
    size = source.count or min(options.episodes, _JAX_COPIES if source.compiled else _PYTHON_COPIES)
    cap = options.max_episode_steps or max(source.time_limit or 0, DEFAULT_CAP)
    with contextlib.closing(source.open(size)) as batch:
        play = Play(trained, batch.size, seed)
        played, cut = _play(play, batch, source, options, seed, cap, stopping)
    if cut and not options.max_episode_steps:
        warnings.warn(
            f"{cut} of {options.episodes} evaluation episodes had not ended after {cap:,} steps "
            "and were cut there. Give the environment a time limit, or set max_episode_steps.",
            UpslopeWarning,
            stacklevel=3,
        )
    returns = np.array([episode.total_reward for episode in played])
    return Evaluation(returns, np.array([episode.length for episode in played]))


def _play(
    play: Play,
    batch: HostBatch,
    source: Source,
    options: EvalOptions,
    seed: int,
    cap: int,
    stopping: Callable[[], bool],
) -> tuple[list[Episode], int]:
    """The episodes, and how many were cut.

    Each copy is given its share beforehand: taking the first to finish would favour short ones.
    A copy that reaches the cap waits until all are waiting or done, and then all are reset.
    """
    owed = np.bincount(np.arange(options.episodes) % batch.size, minlength=batch.size)
    inspector = Inspector(source.spaces)
    steps = np.zeros(batch.size, np.int64)
    played: list[Episode] = []
    cut = 0
    while owed.any():
        view, ledger, playing = batch.reset(None if played else seed), Ledger(batch.size), owed > 0
        while playing.any():
            if stopping():
                raise Abandoned
            refuse_flaws(inspector.in_view(view), steps)
            stepped = batch.step(source.spaces.action.to_env(play.act(view, sample=options.sample)))
            steps += stepped.real
            refuse_flaws(inspector.in_outcome(stepped.outcome), steps)
            view = stepped.view
            ended = [episode for episode in ledger.record(stepped) if playing[episode.copy]]
            capped = np.flatnonzero(playing & (ledger.lengths >= cap))
            playing[capped] = False
            cut += len(capped)
            for episode in ended + [ledger.close(int(copy), {}) for copy in capped]:
                played.append(episode)
                owed[episode.copy] -= 1
            playing &= owed > 0
    return sorted(played, key=lambda episode: episode.copy), cut
