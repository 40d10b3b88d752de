"""A policy's value from logged data alone."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from upslope.backend.jit import jit
from upslope.core.errors import UpslopeError
from upslope.core.leaf import Tree
from upslope.core.observation_keys import ObservationKeys
from upslope.core.transitions import LoggedSteps
from upslope.data.dataset import Dataset, contents_of, spaces_for, steps_for
from upslope.data.fitting import fit
from upslope.data.rows import PROBABILITY
from upslope.inference.along_data import actions_along, probabilities_along
from upslope.inference.players import Controller
from upslope.inference.policy_data import PolicyData
from upslope.learning.fitted_q import MEMBERS, FittedQ
from upslope.learning.net import Net
from upslope.nets.encoder import EncoderConfig

MOST_UNCOVERED = 0.05
_LEAST_EFFECTIVE_SIZE = 30
_T_QUANTILE = 2.776
"""The 0.975 quantile of Student's t, with `MEMBERS` - 1 degrees of freedom."""
_RARE = 0.02
"""An action is rare in a log if it is this much less likely than the most likely one there."""
_UPDATES_PER_HORIZON, _UPDATE_RANGE = 100, (3_000, 100_000)
_LEAST_BLOCKS, _ROWS, _ROWS_AT_ONCE = 20, 4_096, 256
_SEQUENCES = 32
_NOT_INHERITED = {"hidden", "activation", "layer_norm", "critic_only", "ignore", "encoder"}


class ImportanceSampling(NamedTuple):
    """Estimates of an episode's undiscounted return, from the logged probabilities."""

    ordinary: float
    weighted: float
    effective_size: float
    """How many episodes the estimates are worth."""

    @classmethod
    def of(cls, weights: Any, returns: Any) -> "ImportanceSampling":
        if not (total := weights.sum()):
            return cls(0.0, math.nan, 0.0)
        weighed, size = weights @ returns, 1 / np.square(weights / total).sum()
        return cls(float(weighed / len(weights)), float(weighed / total), float(size))


@dataclass(frozen=True)
class Estimate:
    """What `evaluate` makes of a `Dataset`. It prints as a short statement."""

    mean: float
    """The policy's discounted value from the log's first states. It runs through time limits."""
    interval: tuple[float, float]
    """95%, from critics fitted on bootstrap samples. It knows nothing of what the log lacks."""
    logged_mean: float
    """The same value for whatever made the log."""
    gamma: float
    uncovered_share: float
    """The share of logged states in which the policy takes an action that is rare there."""
    importance_sampling: ImportanceSampling | None = None
    """If the actions are discrete, and the data have their probabilities."""

    @property
    def is_covered(self) -> bool:
        """Whether the policy keeps to what the log covers, in 95% of its states."""
        return self.uncovered_share <= MOST_UNCOVERED

    @property
    def caveats(self) -> list[str]:
        """The reasons not to trust it."""
        found = [
            f"The policy leaves what the log covers: in {self.uncovered_share:.0%} of the logged "
            "states it takes an action that the log all but never took there. The estimate is an "
            "extrapolation, and the true value may be far outside its interval."
        ] * (not self.is_covered)
        if (sampled := self.importance_sampling) and sampled.effective_size < _LEAST_EFFECTIVE_SIZE:
            found.append(
                f"Importance sampling rests on about {sampled.effective_size:.3g} episodes, which "
                "is too few to trust."
            )
        return found

    def __str__(self) -> str:
        lines = [
            f"Discounted value at gamma {self.gamma:g}: {self.mean:.5g} (95% interval "
            f"{self.interval[0]:.5g} to {self.interval[1]:.5g}). The log's own: "
            f"{self.logged_mean:.5g}."
        ]
        if sampled := self.importance_sampling:
            lines.append(
                f"Return by importance sampling: {sampled.ordinary:.5g}, or weighted "
                f"{sampled.weighted:.5g}."
            )
        lines += ["The policy keeps to what the log covers."] * self.is_covered
        return "\n".join(lines + self.caveats)


def estimate(
    policy: PolicyData | Controller, data: Dataset, *, gamma: Any, sample: bool, seed: int
) -> Estimate:
    """Fitted Q evaluation. `gamma` defaults to the policy's."""
    if not contents_of(data).has_rewards:
        raise UpslopeError(
            "The data have no rewards to estimate a value from. Read them with reward=."
        )
    agent = FittedQ()
    if isinstance(policy, PolicyData):
        names = {x.name for x in dataclasses.fields(EncoderConfig)} - _NOT_INHERITED
        own = {name: x for name, x in policy.settings.values().items() if name in names}
        own["sets"] = tuple(x for x in own["sets"] if x.key not in policy.critic_only)
        own |= {"batch_size": _SEQUENCES} if own["memory"] else {}
        agent = agent.changed(**own)
        line = policy.settings.schedules().get("gamma")
        gamma = line.end if gamma is None and line else gamma
    agent = (agent if gamma is None else agent.changed(gamma=gamma)).resolved(None)
    if not (isinstance(gamma := agent.gamma, float) and gamma < 1):
        raise UpslopeError(f"An estimate from data needs a gamma below 1, not {gamma}. Give one.")
    # No key is ignored, since the behaviour policy may have read any of them.
    spaces = spaces_for(data, ObservationKeys((), agent.sets))
    steps, action = steps_for(data, spaces), actions_along(policy, data, sample=sample, seed=seed)
    rewards = steps.reward[steps.acted].astype(np.float64)
    unit = float(np.sqrt(np.square(rewards[rewards != 0]).mean())) if rewards.any() else 1.0
    rewards = np.append(rewards, [0] * int(steps.terminated.any())) / unit
    agent = agent.changed(least_reward=rewards.min(), most_reward=rewards.max())
    extras = {
        "policy_action": action,
        "next_policy_action": jax.tree.map(lambda x: np.roll(x, -1, axis=0), action),
        "bootstrap_weights": _bootstrap_weights(steps, seed),
    }
    horizon = 1 if steps.terminated[steps.acted].all() else 1 / (1 - gamma)
    updates = int(np.clip(_UPDATES_PER_HORIZON * horizon, *_UPDATE_RANGE))
    scaled = steps._replace(reward=steps.reward / np.float32(unit), extras=extras)
    learner, net, state = fit(agent, spaces, scaled, updates, seed)
    read = _FittedCritics(learner, net, state.replay.slots)
    starts = _subsampled(np.flatnonzero(steps.first & steps.acted))
    values = unit * read(starts)[0]
    members, logged = values[:, :-1].mean(axis=0), values[:, -1].mean()
    variance = members.var(ddof=1) * (1 + 1 / MEMBERS) + values[:, :-1].mean(1).var() / len(starts)
    mean, margin = members.mean(), _T_QUANTILE * np.sqrt(variance)
    _, own_rarity, rarity = read(_subsampled(np.flatnonzero(steps.acted)))
    is_rare = rarity > max(-math.log(_RARE), np.quantile(own_rarity, 0.99)) + 1e-4
    return Estimate(
        float(mean),
        (float(mean - margin), float(mean + margin)),
        float(logged),
        gamma,
        float(is_rare.mean()),
        _importance_sampling(data, action, policy if sample else None),
    )


class _FittedCritics:
    """Called on rows, gives their values and the rarity of the logged and the policy's action."""

    def __init__(self, learner: Any, net: Net, slots: Any) -> None:
        def read(model: Any, slots: Any, indices: Any) -> Any:
            fitted, batches = net.with_model(model), learner.replay
            batch = batches.batch(fitted, batches.buffer.ring.windows(slots, indices))
            batch = batches.burned_in(fitted, batch)
            rarity = [
                net.agent.rarity(fitted, batch, x) for x in (batch.action, batch.policy_action)
            ]
            return [
                x[0] for x in (net.agent.estimates(fitted, batch, batch.policy_action), *rarity)
            ]

        self._read, self._given = jit(read), (net.model, slots)

    def __call__(self, rows: Any) -> list[Any]:
        parts = np.resize(rows, (-(-len(rows) // _ROWS_AT_ONCE), _ROWS_AT_ONCE))
        results = [self._read(*self._given, jnp.asarray(x, jnp.int32)) for x in parts]
        return [
            np.concatenate(x, dtype=np.float64)[: len(rows)] for x in zip(*results, strict=True)
        ]


def _subsampled(rows: Any) -> Any:
    return rows if len(rows) <= _ROWS else np.random.default_rng(0).choice(rows, _ROWS, False)


def _bootstrap_weights(steps: LoggedSteps, seed: int) -> Any:
    """The Bayesian bootstrap by episode, [S, MEMBERS]. Very long episodes are cut into blocks."""
    starts = steps.first.copy()
    if starts.sum() < _LEAST_BLOCKS:
        starts[:: max(1, len(starts) // _LEAST_BLOCKS)] = True
    weights = np.random.default_rng(seed).exponential(size=(starts.sum(), MEMBERS))
    return weights.astype(np.float32)[starts.cumsum() - 1]


def _importance_sampling(data: Dataset, action: Tree, sampled: Any) -> ImportanceSampling | None:
    """With the probabilities of a `sampled` policy, or else with 1 wherever the actions agree."""
    spaces, steps, _ = contents_of(data)
    if PROBABILITY not in steps.info or any(x.kind == "box" for x in spaces.action.leaves):
        return None
    ours, theirs = probabilities_along(sampled, data) if sampled else None, steps.info[PROBABILITY]
    if ours is None:
        pairs = zip(*map(jax.tree.leaves, (action, steps.action)), strict=True)
        ours = np.all([(x == y).reshape(len(x), -1).all(axis=1) for x, y in pairs], axis=0)
    ratios = np.divide(ours, theirs, np.ones(len(ours)), where=theirs > 0)  # 0 is no decision.
    starts, rewards = np.flatnonzero(steps.first), steps.reward.astype(np.float64) * (theirs > 0)
    return ImportanceSampling.of(
        np.multiply.reduceat(ratios, starts), np.add.reduceat(rewards, starts)
    )
