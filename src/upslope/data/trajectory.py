"""Transitions made elsewhere, and the checks they pass before anything learns from them."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from upslope.core import offsets
from upslope.core.errors import UpslopeError, brief
from upslope.core.interfaces import BuiltAgent
from upslope.core.leaf import Leaf, Tree
from upslope.core.masks import MaskLayout, mask_in
from upslope.core.spaces import Space, Spaces
from upslope.core.transitions import Rollout, StepResult, TimeStep
from upslope.core.validation import InvalidFlags, Validator
from upslope.data.rows import PROBABILITY, Episodes, Rows, episodes_of, with_breaks


@dataclass(frozen=True, kw_only=True)
class Trajectory:
    """Consecutive transitions in the environment's own units, for `Learner.update` or a `Dataset`.

    Every field starts with time, [T, ...], or with time and environment, [T, B, ...].
    Observations and actions are nested like their spaces. An RNN's hidden state is reset at row 0
    and after each episode's end.
    """

    obs: Any
    action: Any
    reward: Any
    terminated: Any
    truncated: Any
    next_obs: Any
    """The true successor, never a reset observation."""
    mask: Any = None
    next_mask: Any = None
    """At `next_obs`. `None` takes the next row's `mask` where the episode has one."""
    log_prob: Any = None
    """Of each action under the policy that chose it. `None` means the learner's present policy."""
    advantage: Any = None
    """Used as given, without standardizing. `None` means GAE."""
    value_target: Any = None
    """In the units of the rewards. `None` means the λ-return."""
    info: Mapping[str, Any] | None = None
    """The `info` values that the agent or its add-ons ask for, each shaped like the rewards."""


class Reader:
    """Checks and copies a user's arrays, whose leading axes must be `lead`, into `shape`."""

    def __init__(self, spaces: Spaces, lead: tuple[int, ...], shape: tuple[int, ...]) -> None:
        self._spaces, self._lead, self._shape = spaces, lead, shape
        self._masks = MaskLayout(spaces.action)

    def observation(self, name: str, obs: Any) -> Tree:
        """Observations in their stored dtypes."""
        with naming(name):
            space = self._spaces.observation
            return space.map(lambda leaf, x: self._shaped(leaf.conform(x, self._lead)), obs)

    def action(self, action: Any) -> Tree:
        """Actions on the internal scale."""
        with naming("action"):
            space = self._spaces.action
            return space.map(lambda leaf, x: self._shaped(leaf.from_env(x, self._lead)), action)

    def mask(self, mask: Any, obs: Any, name: str = "mask") -> NDArray[Any]:
        """The flat mask, taken from the observation if none is given."""
        with naming(name):
            return self._shaped(
                self._masks.read(mask_in(obs) if mask is None else mask, self._lead)
            )

    def numbers(self, name: str, values: Any) -> NDArray[np.float32]:
        """One finite number per row."""
        try:
            with np.errstate(over="ignore"):
                numbers = np.array(values, np.float32)
        except (TypeError, ValueError):
            raise UpslopeError(f"{name} must be numbers, but is {brief(values)}.") from None
        if numbers.shape != self._lead and (self._lead or numbers.size != 1):
            like = ", as for reward" if len(self._shape) == 2 else ""
            raise UpslopeError(
                f"{name} has shape {numbers.shape}, but {self._lead} is expected{like}."
            )
        numbers = numbers.reshape(self._shape)
        self.check(name, {"a non-finite value": ~np.isfinite(numbers)})
        return numbers

    def flags(self, name: str, values: Any) -> NDArray[np.bool_]:
        """One boolean per row."""
        numbers = self.numbers(name, values)
        self.check(name, {"a value that is neither true nor false": numbers * numbers != numbers})
        return numbers.astype(bool)

    def info(self, info: Any, keys: Sequence[str]) -> dict[str, NDArray[np.float32]] | None:
        """The values of `keys`, in which "/" joins nested keys. `None` if there are no keys."""
        if not keys:
            return None
        if not isinstance(info, Mapping):
            raise UpslopeError(
                f"The agent or an add-on reads {', '.join(map(repr, keys))} from each step's info. "
                f"Pass that dict as info=, not {brief(info)}."
            )
        flat, values = dict(flattened_info(info)), {}
        for key in keys:
            if key not in flat:
                raise UpslopeError(
                    f"info has no key {key!r}, which the agent or an add-on reads at every step. "
                    f"Its keys are {brief(list(flat))}."
                )
            values[key] = self.numbers(f"info[{key!r}]", flat[key])
            # A Gymnasium vector environment fills in 0 for a missing value, and flags it in "_key".
            parent, slash, name = key.rpartition("/")
            is_given: Any = flat.get(f"{parent}{slash}_{name}")
            if np.shape(is_given) == self._lead and np.asarray(is_given).dtype == bool:
                self.check(f"info[{key!r}]", {"no value": np.logical_not(is_given)})
        return values

    def step_result(
        self, reward: Any, terminated: Any, truncated: Any, next_obs: Any, next_mask: Any
    ) -> StepResult:
        step_result = StepResult(
            self.numbers("reward", reward),
            self.flags("terminated", terminated),
            self.flags("truncated", truncated),
            self.observation("next_obs", next_obs),
            self.mask(next_mask, next_obs, "next_mask"),
        )
        self.check("next_obs", Validator(self._spaces).in_step_result(step_result))
        return step_result

    def timestep(self, obs: Any, mask: Any, first: Any, last_reward: Any) -> TimeStep:
        timestep = TimeStep(self.observation("obs", obs), self.mask(mask, obs), first, last_reward)
        self.check("obs or mask", Validator(self._spaces).in_timestep(timestep))
        return timestep

    def check(self, name: str, errors: InvalidFlags) -> None:
        """Raise for the first flaw, with its index."""
        for error, flags in errors.items():
            if np.count_nonzero(flags):
                index = np.argwhere(flags)[0, : len(self._lead)].tolist()
                raise UpslopeError(f"{name} holds {error}{f' at {index}' if index else ''}.")

    def _shaped(self, values: NDArray[Any]) -> NDArray[Any]:
        return values.reshape(self._shape + values.shape[len(self._lead) :])


def flattened_info(info: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in info.items():
        if isinstance(value, Mapping):
            yield from flattened_info(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


@contextlib.contextmanager
def naming(field: str) -> Iterator[None]:
    """Prefix any `UpslopeError` with the field that it is about."""
    try:
        yield
    except UpslopeError as error:
        raise UpslopeError(f"In {field}: {error}") from None


def lead_of(batch: Any) -> tuple[int, ...]:
    """The leading axes of a trajectory."""
    if not isinstance(batch, Trajectory):
        raise UpslopeError(f"The batch must be an up.Trajectory, not a {type(batch).__name__}.")
    try:
        lead: tuple[int, ...] = np.shape(batch.reward)
    except ValueError:
        raise UpslopeError(
            "reward is ragged. Give streams of one length, or one at a time."
        ) from None
    if len(lead) not in (1, 2) or 0 in lead:
        raise UpslopeError(
            f"reward has shape {lead}, but (T,) or (T, B) is expected, and not empty."
        )
    return lead


def as_rollout(batch: Any, agent: BuiltAgent, for_replay: bool) -> tuple[Rollout, tuple[int, ...]]:
    """A checked rollout [T, B], and the leading axes that the batch came with.

    A replay buffer stores an observation and its mask once, so there a row that is not followed by
    its own successor is marked as truncated.
    """
    lead = lead_of(batch)
    steps, num_envs = (*lead, 1)[:2]
    read = Reader(agent.spaces, lead, (steps, num_envs))
    step_result = read.step_result(
        batch.reward, batch.terminated, batch.truncated, batch.next_obs, batch.next_mask
    )._replace(info=read.info(batch.info, agent.info_keys))
    if for_replay:
        step_result.truncated[:-1] |= _breaks(
            read.observation("obs", batch.obs), step_result.next_obs
        )
    first = np.vstack(
        [np.ones(num_envs, bool), (step_result.terminated | step_result.truncated)[:-1]]
    )
    last_reward = np.where(first, 0, np.roll(step_result.reward, 1, axis=0))
    timestep = read.timestep(batch.obs, batch.mask, first, last_reward)
    if batch.next_mask is None:
        step_result = with_later_masks(step_result, timestep)
    else:
        earlier = np.roll(step_result.next_mask, 1, axis=0) | first[..., None]
        timestep = timestep._replace(mask=timestep.mask & earlier)
    step_result.truncated[-1] |= ~step_result.terminated[-1]  # No later batch continues this one.
    action = read.action(batch.action)
    illegal = MaskLayout(agent.spaces.action).rules_out(timestep.mask, action)
    read.check("action", {"a choice that the mask rules out": illegal})
    given = {name: getattr(batch, name) for name in ("log_prob", "advantage", "value_target")}
    extras = {name: read.numbers(name, x) for name, x in given.items() if x is not None}
    if (log_prob := extras.get("log_prob")) is not None:
        if all(leaf.kind != "box" for leaf in agent.spaces.action.leaves):
            read.check(
                "log_prob", {"a value above 0, which is no log-probability": log_prob > 1e-5}
            )
        extras["log_prob"] = log_prob + _log_scale(agent.spaces.action)
    return Rollout.of(
        (timestep, action, extras, step_result), agent.actor.init_carry(num_envs)
    ), lead


def read_episodes(batch: Trajectory, spaces: Spaces) -> Episodes:
    """A trajectory's streams, one after the other."""
    lead = lead_of(batch)
    steps, streams = (*lead, 1)[:2]
    precise = spaces._replace(observation=offsets.precise(spaces.observation))
    read = Reader(precise, lead, (steps, streams))
    for name in (x for x in ("advantage", "value_target") if getattr(batch, x) is not None):
        raise UpslopeError(f"A Dataset holds no {name}. Leave it out.")
    result = read.step_result(
        batch.reward, batch.terminated, batch.truncated, batch.next_obs, batch.next_mask
    )
    is_last = result.terminated | result.truncated
    is_last[-1] = True
    info = read.info(batch.info, list(dict(flattened_info(batch.info or {})))) or {}
    if batch.log_prob is not None:
        info[PROBABILITY] = np.exp(read.numbers("log_prob", batch.log_prob))
    read.action(batch.action)
    action = spaces.action.map(lambda x, y: np.reshape(y, (steps, streams, *x.shape)), batch.action)
    obs, mask = read.observation("obs", batch.obs), read.mask(batch.mask, batch.obs)
    mask[1:] &= result.next_mask[:-1] | (is_last[:-1] | _breaks(obs, result.next_obs))[..., None]
    rows = Rows(obs, action, result.reward, result.terminated, is_last, mask, info=info)
    by_stream = jax.tree.map(
        lambda x: x.swapaxes(0, 1).reshape(steps * streams, *x.shape[2:]),
        (rows, result.next_obs, result.next_mask),
    )

    def where(field: str, leaf: Leaf | None, _: int, row: int) -> str:
        return f"{leaf.name if leaf else field} at {[row % steps, row // steps][: len(lead)]}"

    return episodes_of(spaces, with_breaks(*by_stream), where)


def with_later_masks(step_result: StepResult, timestep: TimeStep) -> StepResult:
    """Rows [T, B] whose `next_mask` also rules out what the next row of their episode does."""
    later = np.concatenate(
        [timestep.mask[1:] | timestep.first[1:, :, None], step_result.next_mask[-1:]]
    )
    return step_result._replace(next_mask=step_result.next_mask & later)


def _breaks(obs: Tree, next_obs: Tree) -> NDArray[np.bool_]:
    """[T - 1, B]: whether the next row starts somewhere else than a row ended."""
    pairs = zip(*map(jax.tree.leaves, (obs, next_obs)), strict=True)
    differs = [(x[1:] != y[:-1]).any(axis=tuple(range(2, x.ndim))) for x, y in pairs]
    return np.asarray(np.any(differs, axis=0))


def _log_scale(space: Space) -> np.float32:
    """What a log-density gains when Box actions move to the internal scale."""
    widths = [leaf.unit[1] for leaf in space.leaves if leaf.kind == "box"]
    return np.float32(sum(np.log(width[width > 0]).sum() for width in widths))
