"""Playing an environment at random, to find what would spoil a run before it starts."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from upslope.backend.cache import configure_jax
from upslope.config.agent_config import AgentConfig
from upslope.config.fields import Config, setting
from upslope.core.errors import UpslopeError
from upslope.core.game import OBSERVATION, RETURN, STATE, Game, is_zero_sum
from upslope.core.leaf import Leaf, Tree
from upslope.core.masks import MaskLayout
from upslope.core.observation_keys import ObservationKeys, Set
from upslope.core.spaces import Space, Spaces
from upslope.data.dataset import (
    Dataset,
    as_dataset,
    contents_of,
    looks_like_time_limit,
    names_data,
    spaces_for,
)
from upslope.data.rows import BOUND_TOLERANCE
from upslope.envs.games.lineup import Lineup
from upslope.envs.observed import ObservedEnv, Watch
from upslope.envs.probing import Probe, has_one_start, probe
from upslope.envs.random_play import random_steps
from upslope.envs.spec import EnvSpec, made, resolve
from upslope.envs.sync_vector import SyncVectorEnv
from upslope.envs.vector_env import Episode, EpisodeStatistics, VectorEnv
from upslope.learning.offline import Offline
from upslope.nets.encoder import observation_keys
from upslope.registry import AGENTS, ONLINE_AGENTS, built
from upslope.tools.check_data import action_coverage, data_warnings, summary_of

_MOST_SECONDS, _REPEATED_STEPS = 20, 200
_HUGE, _TINY = 1e6, 1e-6
_LONG_EPISODE = 2_000
_HIGH_LEVEL = 100
"""Below this, a number that hardly moves is taken for a constant with rounding noise."""
_FLOAT32_REACH = 1e5
"""At this ratio of level to range, float32 has only about 100 values for the range."""


class Finding(NamedTuple):
    """An error would stop or mislead a run. A warning might."""

    severity: Literal["error", "warning"]
    kind: str
    message: str


@dataclass(frozen=True)
class Checkup:
    """What `check` found. It prints as the command does."""

    findings: tuple[Finding, ...]
    agents: tuple[str, ...] = ()
    """The agents whose defaults fit the spaces."""
    steps_per_second: float | None = None
    random_return: float | None = None
    """The mean over the episodes that ended, with uniformly random legal actions."""
    masked: bool | None = None
    """Whether a mask ever ruled an action out. `None` for an action space with no choices."""
    coverage: Mapping[str, float] = field(default_factory=dict)
    """Of a data set: by key, the share of the actions' choices or range that it holds."""
    summary: tuple[str, ...] = ()
    """Lines about a data set's episodes, returns and coverage, or a game's teams and returns."""

    @property
    def ok(self) -> bool:
        """Whether there is no error."""
        return all(finding.severity != "error" for finding in self.findings)

    def __str__(self) -> str:
        lines = [f"{x.severity} [{x.kind}]: {x.message}" for x in self.findings]
        lines = [*(lines or ["No problem found."]), *self.summary]
        if self.steps_per_second is not None:
            lines.append(f"Speed: {self.steps_per_second:,.0f} steps per second")
        if self.random_return is not None:
            lines.append(f"A random policy's return: {self.random_return:.5g}")
        if self.masked is not None:
            lines.append(
                f"Masks: {'found and obeyed' if self.masked else 'none ruled anything out'}"
            )
        return "\n".join(lines + [f"Agents that fit: {', '.join(self.agents)}"] * bool(self.agents))


@dataclass(frozen=True, kw_only=True)
class CheckOptions(Config):
    steps: int = setting(10_000, "Steps to play per environment, for 20 seconds at most.", least=1)
    seed: int = setting(0, "Seed of the episodes and the actions.", least=0, most=2**31)


def check(
    env: Any,
    *,
    steps: int = 10_000,
    seed: int = 0,
    env_kwargs: Mapping[str, Any] | None = None,
    reset_options: Mapping[str, Any] | None = None,
    ignore: Sequence[str] = (),
    sets: Sequence[Set] = (),
) -> Checkup:
    """Play `steps` random legal actions, or for 20 seconds, and list what looks wrong.

    `ignore` and `sets` are as an agent would have them. `env` may be a game or a `Dataset`.
    """
    keys = observation_keys({"ignore": ignore, "sets": sets})
    options = CheckOptions(steps=steps, seed=seed)
    configure_jax()
    try:
        if names_data(env):
            return _data_checkup(as_dataset(env), keys)
        env_spec = resolve(env, env_kwargs, False, keys, reset_options, Lineup)
    except UpslopeError as error:
        return Checkup((Finding("error", "refused", str(error)),))
    with contextlib.closing(env_spec):
        return _checkup(env_spec, options)


def _data_checkup(data: Dataset, keys: ObservationKeys) -> Checkup:
    coverage, (_, steps, has_rewards) = action_coverage(data), contents_of(data)
    spaces = spaces_for(data, keys)
    offline = {
        name: agent
        for name, agent in AGENTS.items()
        if isinstance(agent, Offline) and (has_rewards or not agent.needs_rewards)
    }
    return Checkup(
        tuple(Finding("warning", *x) for x in data_warnings(data, coverage)),
        _agents_that_fit(spaces, offline),
        masked=not steps.mask.all() if steps.mask.size else None,
        coverage=coverage,
        summary=tuple(summary_of(data, coverage)),
    )


def _checkup(env_spec: EnvSpec, options: CheckOptions) -> Checkup:
    found = probe(env_spec)
    env_spec, game = found.env_spec, found.env_spec.game
    reuse, summary = _Reuse(), _Summary(env_spec.spaces.observation, game)
    findings, agents = (
        list(_of_action_bounds(env_spec.spaces.action)),
        _agents_that_fit(env_spec.spaces, ONLINE_AGENTS, game),
    )
    try:
        with _watched_env(env_spec, reuse.watch) as batch:
            summary.play(env_spec.spaces, batch, options)
        env_spec.close()
        findings += _of_seeding(env_spec, options, min(summary.batch_steps, _REPEATED_STEPS))
    except UpslopeError as error:
        return Checkup((Finding("error", "refused", str(error)), *findings), agents)
    findings += _of_parallel_envs(found, summary)
    findings += [*reuse.findings, *_of_values(summary), *_of_endings(summary, env_spec.time_limit)]
    return Checkup(
        tuple(sorted(findings, key=lambda finding: finding.severity)),
        agents,
        summary.steps / summary.seconds,
        summary.mean_return(),
        summary.masked if MaskLayout(env_spec.spaces.action).size else None,
        summary=tuple(_of_game(game, summary)) if game else (),
    )


def _of_game(game: Game, summary: "_Summary") -> Iterator[str]:
    yield game.description
    if summary.episodes:
        means = zip(game.agents, summary.returns_by_agent().mean(axis=0), strict=True)
        yield f"Returns of random play: {', '.join(f'{x:.5g} for {name}' for name, x in means)}"


@contextlib.contextmanager
def _watched_env(env_spec: EnvSpec, watch: Watch) -> Iterator[VectorEnv]:
    """One environment whose results go to `watch`, unless it is a vector or a JAX one."""
    if env_spec.compiled or env_spec.is_vector:
        with contextlib.closing(env_spec.open(1)) as batch:
            yield batch
        return
    env = made(env_spec.take)
    try:
        yield SyncVectorEnv([ObservedEnv(env, watch)], env_spec.spaces)
    finally:
        env_spec.release([env])


class _Summary:
    """The range of every number, and how each episode ended."""

    def __init__(self, space: Space, game: Game | None) -> None:
        seen = [x for x in space.leaves if not game or x.path[0] in (OBSERVATION, STATE)]
        self.game, self.boxes = game, [leaf for leaf in seen if leaf.kind == "box" and leaf.size]
        self.lows = [np.full(leaf.shape, np.inf) for leaf in self.boxes]
        self.highs = [np.full(leaf.shape, -np.inf) for leaf in self.boxes]
        self.episodes: list[Episode] = []
        self.terminated: list[bool] = []
        self.batch_steps, self.seconds, self.largest_reward = 0, 1e-9, 0.0
        self.statistics, self.masked = EpisodeStatistics(1), False

    @property
    def steps(self) -> int:
        return self.batch_steps * len(self.statistics.lengths)

    def play(self, spaces: Spaces, batch: VectorEnv, options: CheckOptions) -> None:
        deadline, self.statistics = time.monotonic() + _MOST_SECONDS, EpisodeStatistics(batch.size)
        batch_steps = random_steps(spaces, batch, batch.reset(options.seed), options.seed)
        for obs, stepped, seconds in batch_steps:
            step_result = stepped.step_result
            self._include(obs)
            self._include(step_result.next_obs)
            ended = self.statistics.record(stepped)
            self.episodes += ended
            self.terminated += [
                bool(step_result.terminated[episode.env_index]) for episode in ended
            ]
            rewards = step_result.next_obs["reward"] if self.game else step_result.reward
            self.largest_reward = max(self.largest_reward, np.abs(jax.tree.leaves(rewards)).max())
            self.seconds += seconds if self.batch_steps or options.steps == 1 else 0  # It compiles.
            self.masked |= not stepped.timestep.mask.all()
            self.batch_steps += 1
            if self.batch_steps >= options.steps or time.monotonic() > deadline:
                return

    def mean_return(self) -> float | None:
        """The mean over equally many episodes per environment: all would favour short ones."""
        by_env: list[list[float]] = [[] for _ in self.statistics.lengths]
        for episode in self.episodes:
            by_env[episode.env_index].append(episode.total_reward)
        count = min(map(len, by_env))
        return float(np.mean([returns[:count] for returns in by_env])) if count else None

    def returns_by_agent(self) -> Any:
        """[episodes, agents], with no agents outside a game."""
        agents = self.game.agents if self.game else ()
        return np.array([[x.info[f"{RETURN}/{name}"] for name in agents] for x in self.episodes])

    def _include(self, obs: Tree) -> None:
        for index, leaf in enumerate(self.boxes):
            self.lows[index] = np.minimum(self.lows[index], leaf.pick(obs).min(axis=0))
            self.highs[index] = np.maximum(self.highs[index], leaf.pick(obs).max(axis=0))


class _Reuse:
    """Notices when an array that was returned changes afterwards."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._last: list[tuple[Any, bytes]] = []

    def watch(self, _: Any, result: Any, is_reset: bool) -> None:
        if not self.findings and any(x.tobytes() != copy for x, copy in self._last):
            message = (
                "An observation that was returned changed at a later step or reset. upslope copies "
                "it in time, but a wrapper that keeps it would not. Return a new array."
            )
            self.findings.append(Finding("warning", "reuse", message))
        obs = result[0] if isinstance(result, tuple | list) and result else None
        self._last = [(x, x.tobytes()) for x in jax.tree.leaves(obs) if isinstance(x, np.ndarray)]


def _of_seeding(env_spec: EnvSpec, options: CheckOptions, steps: int) -> Iterator[Finding]:
    def played(*seeds: int) -> list[list[bytes]]:
        """The last of several plays on one new environment, all with the same action seed."""
        with contextlib.closing(env_spec.open(1)) as batch:
            for seed in seeds:
                batch_steps = itertools.islice(
                    random_steps(env_spec.spaces, batch, batch.reset(seed), 0), steps
                )
                rows = [
                    [x.tobytes() for x in jax.tree.leaves((obs, y.step_result))]
                    for obs, y, _ in batch_steps
                ]
        return rows

    seed = options.seed
    advice = "Call super().reset(seed=seed), and draw only from self.np_random."
    first = played(seed)
    if (again := played(seed)) != first:
        step = 1 + [one == other for one, other in zip(first, again, strict=True)].index(False)
        message = f"With the same seed and actions, plays differ by step {step}: no run repeats."
        yield Finding("warning", "seeding", f"{message} {advice}")
    elif played(seed + 1) == first != played(seed, seed):
        message = (
            "Episodes vary, but not with the seed: all environments and runs will repeat them."
        )
        yield Finding("warning", "seeding", f"{message} {advice}")


def _of_action_bounds(space: Space) -> Iterator[Finding]:
    for leaf in (x for x in space.leaves if x.kind == "box" and x.size):
        if not leaf.bounded.all():
            message = (
                f"{leaf.name} lacks a finite bound, so exploration moves it by about 1, and SAC "
                "and TD3 cannot use it. Give the Box the range that makes sense."
            )
            yield Finding("warning", "bounds", message)
        elif (width := 2 * leaf.unit[1].max()) > _HUGE:
            message = (
                f"{leaf.name} spans {width:.3g}, and exploration covers all of that. Give the Box "
                "the range that makes sense."
            )
            yield Finding("warning", "bounds", message)


def _of_parallel_envs(found: Probe, summary: _Summary) -> Iterator[Finding]:
    env_spec = found.env_spec
    if found.crash:
        yield Finding("error", "refused", found.crash)
    if env_spec.only_one:
        message = f"A run can use only one environment per process, since {env_spec.only_one}."
        yield Finding("warning", "one-copy", message)
    lengths = [x.length for x in summary.episodes] or [env_spec.time_limit or summary.batch_steps]
    if min(lengths) >= _LONG_EPISODE and (
        has_one_start(env_spec) if env_spec.compiled else found.has_one_start
    ):
        message = (
            f"Episodes last {min(lengths):,} steps or more, and always start at the same point. "
            f"With 8 parallel environments, a run of fewer than {8 * min(lengths):,} steps sees "
            "only their first part, 8 times over. Start each episode at a random point."
        )
        yield Finding("warning", "start", message)


def _of_observation_bounds(leaf: Leaf, low: Any, high: Any) -> Iterator[Finding]:
    """Observations out of bounds. Training reads no bounds, so a slight excess only warns."""
    least, most = leaf.low.astype(np.float64), leaf.high.astype(np.float64)
    rounding = 1e-6 * np.maximum(abs(low), abs(high))
    low, high = (leaf.shifted(np.asarray(x), 1) for x in (low, high))
    excess = np.asarray(np.maximum(least - low, high - most) - rounding)
    is_far = np.asarray(excess > BOUND_TOLERANCE * np.where(leaf.bounded, most - least, high - low))
    if (outside := is_far if is_far.any() else np.asarray(excess > 0)).any():
        at = tuple(np.argwhere(outside)[0].tolist())
        message = (
            f"{leaf.name}{list(at) or ''} ranged from {low[at]:.6g} to {high[at]:.6g}, outside "
            f"its space's {least[at]:.6g} to {most[at]:.6g}. Correct the value or the space."
        )
        yield Finding("error" if is_far.any() else "warning", "space", message)


def _of_values(summary: _Summary) -> Iterator[Finding]:
    for leaf, low, high in zip(summary.boxes, summary.lows, summary.highs, strict=True):
        yield from _of_observation_bounds(leaf, low, high)
        size = np.maximum(abs(low), abs(high))
        level = np.where(high > low, _HIGH_LEVEL, _HUGE)
        if (is_coarse := np.asarray((size > level) & (size > _FLOAT32_REACH * (high - low)))).any():
            at = tuple(np.argwhere(is_coarse)[0].tolist())
            message = (
                f"{leaf.name}{list(at) or ''} stays near {size[at]:.3g}, and float32 keeps only 7 "
                "digits of it. Return it as float64, or subtract its usual level."
            )
            yield Finding("warning", "scale", message)
    if not (reward := summary.largest_reward):
        message = (
            f"No reward was paid in {summary.steps:,} random steps, so learning may never begin. "
            "Pay for progress, or start some episodes near the goal."
        )
        yield Finding("warning", "reward", message)
    elif not _TINY < reward < _HUGE:
        message = f"The largest reward has the size {reward:.3g}. Check its units."
        yield Finding("warning", "scale", message)


def _of_endings(summary: _Summary, time_limit: int | None) -> Iterator[Finding]:
    lengths = np.array([episode.length for episode in summary.episodes])
    if not len(lengths):
        if not time_limit:
            message = (
                f"No episode ended in {summary.batch_steps:,} steps, and no time limit is "
                "registered, so a run would report no return. Wrap it in "
                "gymnasium.wrappers.TimeLimit."
            )
            yield Finding("warning", "no-time-limit", message)
        return
    if (
        looks_like_time_limit(lengths, np.array(summary.terminated))
        and summary.statistics.lengths.max() < lengths.max()
        and not is_zero_sum(summary.returns_by_agent())  # A full board is no time limit.
    ):
        longest = lengths == lengths.max()
        message = (
            f"{longest.sum()} of {len(lengths)} episodes were terminated at step {lengths.max()}, "
            "and none lasted longer. If that is a time limit which the observation does not show, "
            "report it as truncated, or values will be too low."
        )
        yield Finding("warning", "time-limit", message)


def _agents_that_fit(
    spaces: Spaces, agents: Mapping[str, AgentConfig], game: Game | None = None
) -> tuple[str, ...]:
    names = []
    for name, defaults in agents.items():
        with contextlib.suppress(UpslopeError):
            size = spaces.observation.stored_bytes
            built(defaults.resolved(None, observation_bytes=size), spaces, game=game)
            names.append(name)
    return tuple(names)
