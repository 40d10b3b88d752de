"""Playing an environment at random, to find what would spoil a run before it starts."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from upslope.agents.registry import AGENTS
from upslope.core.errors import UpslopeError
from upslope.core.flaws import Inspector, refuse_flaws
from upslope.core.masks import MaskLayout
from upslope.core.settings import Checked, setting
from upslope.core.spaces import Leaf, Space, Spaces, Tree
from upslope.envs.host import Episode, HostBatch, Ledger, Stepped
from upslope.envs.source import Source, resolve
from upslope.envs.watched import watched
from upslope.runs.backend import configure_jax

_MOST_SECONDS, _REPEATED_STEPS = 20, 200
_HUGE, _TINY = 1e6, 1e-6
_HIGH_LEVEL = 100
"""Below this, a number that hardly moves is taken for a constant with rounding noise."""
_FLOAT32_REACH = 1e5
"""A level so many times its own range leaves float32 only about 100 values for that range."""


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
    """Those whose defaults fit the spaces."""
    steps_per_second: float | None = None
    random_return: float | None = None
    """The mean over the episodes that ended, with uniformly random legal actions."""
    masked: bool | None = None
    """Whether a mask ever ruled an action out. `None` for an action space with no choices."""

    @property
    def ok(self) -> bool:
        """Whether there is no error."""
        return all(finding.severity != "error" for finding in self.findings)

    def __str__(self) -> str:
        lines = [f"{x.severity} [{x.kind}]: {x.message}" for x in self.findings]
        lines = lines or ["No problem found."]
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
class CheckOptions(Checked):
    """How to check."""

    steps: int = setting(10_000, "Steps to play in each copy, for 20 seconds at most.", least=1)
    seed: int = setting(0, "Seed of the episodes and the actions.", least=0, most=2**31)


def check(
    env: Any, *, steps: int = 10_000, seed: int = 0, env_kwargs: Mapping[str, Any] | None = None
) -> Checkup:
    """Play `steps` random legal actions, or for 20 seconds, and list what looks wrong."""
    options = CheckOptions(steps=steps, seed=seed)
    configure_jax()
    try:
        source = resolve(env, env_kwargs, False)
    except UpslopeError as error:
        return Checkup((Finding("error", "refused", str(error)),))
    reuse, summary = _Reuse(), _Summary(source.spaces.observation)
    findings, agents = list(_of_bounds(source.spaces.action)), _fitting(source.spaces)
    try:
        summary.play(watched(source, env, reuse.watch) or source, options)
        findings += _of_seeding(source, options, min(summary.turns, _REPEATED_STEPS))
    except UpslopeError as error:
        return Checkup((Finding("error", "refused", str(error)), *findings), agents)
    findings += [*reuse.findings, *_of_values(summary), *_of_endings(summary, source.time_limit)]
    return Checkup(
        tuple(sorted(findings, key=lambda finding: finding.severity)),
        agents,
        summary.steps / summary.seconds,
        summary.mean_return(),
        summary.masked if MaskLayout(source.spaces.action).size else None,
    )


def _random_steps(
    spaces: Spaces, batch: HostBatch, seed: int, action_seed: int
) -> Iterator[tuple[Any, Stepped, float]]:
    """The observation before each step, the step, and its seconds."""
    noise, inspector = np.random.default_rng(action_seed), Inspector(spaces)
    layout, space = MaskLayout(spaces.action), spaces.action

    def draw(leaf: Leaf, mask: Any) -> Any:
        if leaf.kind == "box":
            return noise.uniform(-1, 1, (len(mask), *leaf.shape))
        legal = mask[:, layout.slices[leaf]]
        entries = np.split(legal + noise.random(legal.shape), leaf.counts.cumsum()[:-1], axis=1)
        return np.stack([x.argmax(1) for x in entries], 1).reshape(len(mask), *leaf.shape)

    view, made = batch.reset(seed), np.zeros(batch.size, np.int64)
    while True:
        refuse_flaws(inspector.in_view(view), made)
        action = space.to_env(space.map(lambda leaf, mask=view.mask: draw(leaf, mask)))
        started = time.perf_counter()
        stepped = batch.step(action)
        seconds = time.perf_counter() - started
        made += stepped.real
        refuse_flaws(inspector.in_outcome(stepped.outcome), made)
        yield view.obs, stepped, seconds
        view = stepped.view


class _Summary:
    """The range of every number, and how each episode ended."""

    def __init__(self, space: Space) -> None:
        self.boxes = [leaf for leaf in space.leaves if leaf.kind == "box" and leaf.size]
        self.lows = [np.full(leaf.shape, np.inf) for leaf in self.boxes]
        self.highs = [np.full(leaf.shape, -np.inf) for leaf in self.boxes]
        self.episodes: list[Episode] = []
        self.terminated: list[bool] = []
        self.turns, self.seconds, self.largest_reward = 0, 1e-9, 0.0
        self.ledger, self.masked = Ledger(1), False

    @property
    def steps(self) -> int:
        return self.turns * len(self.ledger.lengths)

    def play(self, source: Source, options: CheckOptions) -> None:
        deadline = time.monotonic() + _MOST_SECONDS
        with contextlib.closing(source.open(1)) as batch:
            self.ledger = Ledger(batch.size)
            for obs, stepped, seconds in _random_steps(source.spaces, batch, *[options.seed] * 2):
                outcome = stepped.outcome
                self._include(obs)
                self._include(outcome.next_obs)
                ended = self.ledger.record(stepped)
                self.episodes += ended
                self.terminated += [bool(outcome.terminated[episode.copy]) for episode in ended]
                self.largest_reward = max(self.largest_reward, abs(outcome.reward).max())
                self.seconds += seconds if self.turns or options.steps == 1 else 0  # It compiles.
                self.masked |= not stepped.view.mask.all()
                self.turns += 1
                if self.turns >= options.steps or time.monotonic() > deadline:
                    return

    def mean_return(self) -> float | None:
        """Of as many episodes from each copy: all that ended would favour the short ones."""
        by_copy: list[list[float]] = [[] for _ in self.ledger.lengths]
        for episode in self.episodes:
            by_copy[episode.copy].append(episode.total_reward)
        count = min(map(len, by_copy))
        return float(np.mean([returns[:count] for returns in by_copy])) if count else None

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
        del is_reset
        if not self.findings and any(x.tobytes() != copy for x, copy in self._last):
            message = (
                "An observation that was returned changed at a later step or reset. upslope copies "
                "it in time, but a wrapper that keeps it would not. Return a new array."
            )
            self.findings.append(Finding("warning", "reuse", message))
        obs = result[0] if isinstance(result, tuple | list) and result else None
        self._last = [(x, x.tobytes()) for x in jax.tree.leaves(obs) if isinstance(x, np.ndarray)]


def _of_seeding(source: Source, options: CheckOptions, steps: int) -> Iterator[Finding]:
    def played(*seeds: int) -> list[list[bytes]]:
        """The last of several plays on one new copy, all with the same draws for the actions."""
        with contextlib.closing(source.open(1)) as batch:
            for seed in seeds:
                turns = itertools.islice(_random_steps(source.spaces, batch, seed, 0), steps)
                rows = [
                    [x.tobytes() for x in jax.tree.leaves((obs, y.outcome))] for obs, y, _ in turns
                ]
        return rows

    seed, way_out = (
        options.seed,
        "Call super().reset(seed=seed), and draw only from self.np_random.",
    )
    first = played(seed)
    if (again := played(seed)) != first:
        step = 1 + [one == other for one, other in zip(first, again, strict=True)].index(False)
        message = f"With the same seed and actions, plays differ by step {step}: no run repeats."
        yield Finding("warning", "seeding", f"{message} {way_out}")
    elif played(seed + 1) == first != played(seed, seed):
        message = "Episodes vary, but not with the seed: every copy and run will meet the same."
        yield Finding("warning", "seeding", f"{message} {way_out}")


def _of_bounds(space: Space) -> Iterator[Finding]:
    for leaf in (x for x in space.leaves if x.kind == "box" and x.size):
        if not leaf.bounded.all():
            message = (
                f"{leaf.name} lacks a finite bound, so exploration moves it by about 1, and SAC "
                "and TD3 refuse it. Give the Box the range that makes sense."
            )
            yield Finding("warning", "bounds", message)
        elif (width := 2 * leaf.unit[1].max()) > _HUGE:
            message = (
                f"{leaf.name} spans {width:.3g}, and exploration covers all of that. Give the Box "
                "the range that makes sense."
            )
            yield Finding("warning", "bounds", message)


def _of_values(summary: _Summary) -> Iterator[Finding]:
    for leaf, low, high in zip(summary.boxes, summary.lows, summary.highs, strict=True):
        with np.errstate(over="ignore"):  # What was seen has been rounded to float32.
            least, most = leaf.low.astype(np.float32), leaf.high.astype(np.float32)
        if (outside := np.asarray((low < least) | (high > most))).any():
            at = tuple(np.argwhere(outside)[0].tolist())
            message = (
                f"{leaf.name}{list(at) or ''} ranged from {low[at]:.6g} to {high[at]:.6g}, outside "
                f"its space's {least[at]:.6g} to {most[at]:.6g}. Correct the value or the space."
            )
            yield Finding("error", "space", message)
        size = np.maximum(abs(low), abs(high))
        # What looks constant in float32 may have varied in the environment's own dtype.
        level = np.where(
            high > low, _HIGH_LEVEL, _FLOAT32_REACH if leaf.dtype.itemsize > 4 else _HUGE
        )
        is_coarse = (size > level) & (size > _FLOAT32_REACH * (high - low))
        if (extreme := np.asarray(is_coarse | (size > _HUGE))).any():
            at = tuple(np.argwhere(extreme)[0].tolist())
            message = (
                f"{leaf.name}{list(at) or ''} reaches {size[at]:.3g}. It is standardised only once "
                "it is in float32, which keeps 7 digits. Subtract its usual level, or take its log."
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
                f"No episode ended in {summary.turns:,} steps, and no time limit is registered, so "
                "a run would report no return. Wrap it in gymnasium.wrappers.TimeLimit."
            )
            yield Finding("warning", "no-time-limit", message)
        return
    longest = lengths == lengths.max()
    is_a_wall = longest.sum() >= max(3, len(lengths) / 4) and lengths.max() > 2
    is_a_wall &= summary.ledger.lengths.max() < lengths.max()
    if is_a_wall and np.array(summary.terminated)[longest].all():
        message = (
            f"{longest.sum()} of {len(lengths)} episodes were terminated at step {lengths.max()}, "
            "and none lasted longer. If that is a time limit which the observation does not show, "
            "report it as truncated, or values will be too low."
        )
        yield Finding("warning", "time-limit", message)


def _fitting(spaces: Spaces) -> tuple[str, ...]:
    names = []
    for name, defaults in AGENTS.items():
        with contextlib.suppress(UpslopeError):
            size = spaces.observation.stored_bytes
            defaults.resolved(None, observation_bytes=size).build(spaces)
            names.append(name)
    return tuple(names)
