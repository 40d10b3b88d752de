"""An agent for users who own the loop."""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from upslope.addons.listing import checked_addons
from upslope.backend.cache import configure_jax
from upslope.backend.jit import jit
from upslope.config.agent_config import AgentConfig
from upslope.config.fields import Config
from upslope.core import offsets
from upslope.core.errors import UpslopeError
from upslope.core.interfaces import BuiltAgent
from upslope.core.leaf import Tree
from upslope.core.prng import Stream, as_key, key_data
from upslope.core.spaces import Spaces
from upslope.core.transitions import Rollout, StepResult, TimeStep, next_timestep
from upslope.data.trajectory import Reader, Trajectory, as_rollout, lead_of
from upslope.inference.policy import Policy, required_mask
from upslope.inference.policy_data import PolicyMetadata
from upslope.io import container, serialization
from upslope.io.addon_serialization import recall_addons, record_addons
from upslope.nets.encoder import observation_keys
from upslope.registry import all_schedules, build
from upslope.runners import base
from upslope.runners.base import LearnResult, RunState, Schedules
from upslope.training.auto import Auto
from upslope.training.extract_policies import PolicyExtractor
from upslope.training.goals import with_goal_functions
from upslope.training.memory_check import check_memory
from upslope.training.resuming import check_same_settings
from upslope.training.run_config import settings_for
from upslope.training.run_options import RunOptions

_OFFSET_STEPS = 8


@dataclass(frozen=True)
class Update:
    """What `Learner.update` returns."""

    losses: dict[str, float]
    """Each loss, as a mean over all minibatches; if none was due, over the new transitions."""
    item_losses: dict[str, NDArray[np.float32]]
    """Each loss at each transition, shaped like the rewards.

    It is a mean over the transition's uses, or with a replay buffer its loss after the update.
    """
    metrics: dict[str, float]
    """Everything that a run would report of the update."""


class _Transition(NamedTuple):
    """An action, with the inputs it was chosen from. Once observed, it is a row of a rollout."""

    timestep: TimeStep
    action: Tree
    extras: Any
    carry: Any
    step_result: StepResult | None


class _EpisodeState(NamedTuple):
    """The hidden state, start flags and last rewards of the current episodes."""

    carry: Any
    first: NDArray[np.bool_]
    last_reward: NDArray[np.float32]


class _Programs:
    def __init__(self, agent: BuiltAgent) -> None:
        self._agent = agent
        self.start = jit(functools.partial(base.start_state, agent))
        self.act = jit(self._act)
        self.learn = base.DonatingJit(self._learn)
        self.forget = jit(agent.forget, static_argnums=1, donate_argnums=0)

    def _act(
        self, snapshot: Any, carry: Any, timestep: TimeStep, root_key: Array, act_calls: Array
    ) -> Any:
        key = jax.random.fold_in(jax.random.fold_in(as_key(root_key), act_calls[0]), act_calls[1])
        return self._agent.actor.act(snapshot, carry, timestep, key, explore=True)

    def _learn(self, state: RunState, rollout: Rollout, schedules: Schedules) -> LearnResult:
        """The state's `iteration` counts transitions here, since batches come in any size."""
        learned = base.learn(self._agent, state, rollout, schedules, by_item=True)
        clock = state.iteration.plus(rollout.reward.size)
        return learned._replace(state=learned.state._replace(iteration=clock))


_programs = functools.lru_cache(maxsize=16)(_Programs)


class Learner:
    """Call `act`, then `observe` what followed, and `update` whenever there is time to learn.

    Values are for one environment. If the settings give `num_envs` above 1, they are batches with
    that first axis. Schedules span `steps` transitions and then hold, except that a learning rate
    that has reached 0 is laid over twice as many. A call that raises changes nothing.
    """

    def __init__(
        self,
        agent: str | AgentConfig,
        observation_space: Any,
        action_space: Any,
        *,
        steps: float,
        seed: int = 0,
        addons: Sequence[Any] = (),
    ) -> None:
        settings = settings_for(agent, None)
        if settings.is_offline:
            raise UpslopeError(
                f"{settings.name} learns from a whole data set, and a Learner from experience as "
                "it comes. Use up.train(agent, up.Dataset.read(trajectory, env=...))."
            )
        spaces = Spaces.of(observation_space, action_space, observation_keys(settings.values()))
        self._start(settings, spaces, steps, seed, addons)
        for checked in (self._settings, *self._addons):
            if isinstance(checked, Config):
                checked.refuse_unused()

    def _start(
        self, settings: AgentConfig, spaces: Spaces, steps: float, seed: int, addons: Sequence[Any]
    ) -> None:
        configure_jax()
        numbers: dict[str, Any] = {"steps": steps, "seed": seed}
        self._options = RunOptions(**numbers)
        if self._options.steps is None:
            raise UpslopeError("steps must be a number: the transitions that schedules span.")
        size, self._addons = spaces.observation.stored_bytes, checked_addons(addons)
        if isinstance(settings, Auto):
            settings = settings.choose(
                spaces, self._options.steps, compiled=False, addons=self._addons
            ).agent
        self._settings = settings.resolved(settings.values().get("size", 1), observation_bytes=size)
        self._schedules = all_schedules(self._settings, self._addons)
        self._build(spaces)
        check_memory(self._agent, self._schedules)
        root_key = key_data(self._options.seed, Stream.TRAINING)
        schedules = Schedules.of(self._schedules, self._options.steps)
        self._state: RunState = self._programs.start(root_key, schedules, None)
        self._acting_root = key_data(self._options.seed, Stream.SAMPLING)
        size = self._agent.rollout_shape[1]
        carry = self._agent.actor.init_carry(size)
        self._episodes = _EpisodeState(carry, np.ones(size, bool), np.zeros(size, np.float32))
        self._rows: list[_Transition] = []
        self._pending: _Transition | None = None
        self._act_calls = 0
        self._first_obs: list[Tree] = []
        """In full precision, until the first update: offsets are chosen from them."""

    def _build(self, spaces: Spaces) -> None:
        self._agent = build(self._settings, spaces, with_goal_functions(self._addons, spaces))
        self._extractor = PolicyExtractor(self._settings, self._agent)
        self._programs = _programs(self._agent)
        self._length, size = self._agent.rollout_shape
        self._lead = (size,) if size > 1 else ()
        self._read = Reader(spaces, self._lead, (size,))

    def _precise(self, obs: Any, lead: tuple[int, ...]) -> Tree:
        spaces = self._agent.spaces
        precise = spaces._replace(observation=offsets.precise(spaces.observation))
        return Reader(precise, lead, (math.prod(lead),)).observation("obs", obs)

    def _choose_offsets(self, batches: list[Tree]) -> None:
        """Choose the observation offsets. They change no shape in the state, so it is kept."""
        spaces = self._agent.spaces
        space = offsets.with_offsets(spaces.observation, batches)
        if space != spaces.observation and self._settings.values()["normalize_observations"]:
            self._build(spaces._replace(observation=space))

    def _refine_offsets(self, obs: Any) -> None:
        """The very first observation may be a placeholder, so offsets are chosen again later."""
        seen, rows = self._first_obs, self._rows
        is_unbroken = len(seen) + 1 == self._act_calls + len(rows)
        if self.steps or not is_unbroken or len(seen) >= 2 * _OFFSET_STEPS:
            return
        seen.append(self._precise(obs, self._lead))
        if len(seen) == 2 * min(_OFFSET_STEPS, self._length):
            self._choose_offsets(seen)
            size = len(self._episodes.first)
            read = Reader(self._agent.spaces, (size,), (size,))
            stored = [read.observation("obs", x) for x in seen]
            for t, row in enumerate(rows):
                assert row.step_result
                timestep = row.timestep._replace(obs=stored[2 * t])
                step_result = row.step_result._replace(next_obs=stored[2 * t + 1])
                rows[t] = row._replace(timestep=timestep, step_result=step_result)

    @property
    def steps(self) -> int:
        """The transitions learned from so far."""
        return int(self._state.iteration)

    @property
    def policy(self) -> Policy:
        """The current policy, or a team's first. Later updates do not change it."""
        return self.team[0]

    @property
    def team(self) -> tuple[Policy, ...]:
        """The policy of each member of a team. Any other agent is a team of one."""
        metadata = PolicyMetadata(
            None, {}, self._options.seed, self.steps, bool(self._state.saw_masks)
        )
        return tuple(map(Policy, self._extractor.members(self._state.agent, metadata)))

    def act(self, obs: Any, *, mask: Any = None) -> Any:
        """An exploring action. After an episode has ended, `obs` starts the next one."""
        if self._pending:
            raise UpslopeError(
                "act was called twice with no observe between. Call observe with what the last "
                "action led to, or reset if the episode was abandoned."
            )
        carry, first, last_reward = self._episodes
        if not (self._act_calls or self.steps):
            self._choose_offsets([self._precise(obs, self._lead)])
        mask = required_mask(obs, mask, bool(self._state.saw_masks))
        timestep = self._read.timestep(obs, mask, first, last_reward)
        action, next_carry, extras = jax.tree.map(
            np.asarray, self._programs.act(*self._acting(timestep))
        )
        if self._rows and (last := self._rows[-1].step_result):
            next_mask = np.where(first[:, None], last.next_mask, timestep.mask)
            self._rows[-1] = self._rows[-1]._replace(step_result=last._replace(next_mask=next_mask))
        self._pending = _Transition(timestep, action, extras, carry, None)
        self._episodes = self._episodes._replace(carry=next_carry)
        self._act_calls += 1
        self._refine_offsets(obs)
        space = self._agent.spaces.action
        return space.to_env(action) if self._lead else space.unbatch(space.to_env(action))[0]

    def observe(
        self,
        next_obs: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        *,
        mask: Any = None,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        """Record what the last action led to. `next_obs` is the true successor, never a reset.

        `mask` is the one at `next_obs`. Agents that learn action values need it for their targets.
        `info` is the step's. It is needed if the agent or an add-on asks for some of its values.
        """
        if not self._pending:
            raise UpslopeError("observe needs an action to follow. Call act first.")
        step_result = self._read.step_result(reward, terminated, truncated, next_obs, mask)
        step_result = step_result._replace(info=self._read.info(info, self._agent.info_keys))
        following = next_timestep(step_result, None, None, np)
        self._rows.append(self._pending._replace(step_result=step_result))
        self._episodes = _EpisodeState(self._episodes.carry, following.first, following.last_reward)
        self._pending = None
        self._refine_offsets(next_obs)

    def reset(self) -> None:
        """Abandon the open episodes, as if a time limit had ended them at the last `observe`."""
        first = np.ones_like(self._episodes.first)
        if self._rows and (step_result := self._rows[-1].step_result):
            self._rows[-1] = self._rows[-1]._replace(
                step_result=step_result._replace(truncated=first)
            )
        self._episodes = _EpisodeState(
            self._episodes.carry, first, np.zeros_like(self._episodes.last_reward)
        )
        self._pending = None

    def update(self, batch: Trajectory | None = None) -> Update | None:
        """Learn from `batch`, or else from each whole rollout that has been observed.

        Returns `None` while fewer than `rollout_steps` steps are waiting; they are kept. A waiting
        rollout that makes the update diverge is dropped.
        """
        if batch is not None:
            if not (self._act_calls or self.steps):
                self._choose_offsets([self._precise(batch.obs, lead_of(batch))])
            rollout, lead = as_rollout(batch, self._agent, self._state.replay is not None)
            return _summary([self._learn(rollout)], lead)
        results = []
        while len(self._rows) >= self._length:
            # Taken off first, so that a rollout that diverges cannot block those behind it.
            rows, self._rows = self._rows[: self._length], self._rows[self._length :]
            timestep, action, extras, _, step_result = _stacked(rows)
            results.append(
                self._learn(Rollout.of((timestep, action, extras, step_result), rows[0].carry))
            )
        return _summary(results, (-1, *self._lead)) if results else None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write everything, steps not yet learned from included, so that `load` goes on exactly."""
        header = {
            **serialization.record_agent(self._settings, self._agent.spaces),
            **record_addons(self._addons),
            "steps": self._options.steps,
            "seed": self._options.seed,
            "turns": self._act_calls,
            "rows": len(self._rows),
            "pending": self._pending is not None,
            "first_obs": len(self._first_obs),
        }
        rows = _stacked(self._rows) if self._rows else None
        arrays = self._arrays(rows, self._pending, self._first_obs)
        container.save(container.path_at(path), "learner", header, arrays, self._state.replay)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        agent: AgentConfig | None = None,
        addons: Sequence[Any] = (),
    ) -> "Learner":
        """Read what `save` wrote. Files hold no code: pass your own encoder or add-ons again."""
        saved = container.read(container.path_at(path), "learner")
        with container.header_errors(saved.path):
            header = saved.header
            settings, spaces = serialization.recall_agent(
                header, agent, "Learner.load(path, agent={})"
            )
            if agent is not None:
                check_same_settings(settings, agent)
            addons = recall_addons(serialization.recall(header), addons)
            self = cls.__new__(cls)
            self._start(settings, spaces, header["steps"], header["seed"], addons)
            self._act_calls = int(header["turns"])
            count, pending = int(header["rows"]), header["pending"]
            seen = range(min(header.get("first_obs", 0), 2 * _OFFSET_STEPS))
        row = self._blank_row()
        precise = offsets.precise(spaces.observation).blank(len(self._episodes.first))
        rows = jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype), row)
        pending = row._replace(step_result=None) if pending else None
        arrays = saved.fill(self._arrays(rows if count else None, pending, [precise for _ in seen]))
        self._state = arrays.pop("state")._replace(replay=saved.restore_into(self._state.replay))
        self._episodes, rows, self._pending = map(
            jax.device_get(arrays).get, ("stream", "rows", "pending")
        )
        self._rows = [jax.tree.map(lambda x, t=t: x[t], rows) for t in range(count)]
        self._first_obs = [
            jax.tree.map(lambda x, like: np.asarray(x).view(like.dtype), obs, precise)
            for obs in arrays["first_obs"]
        ]
        return self

    def _arrays(self, rows: Any, pending: Any, first_obs: list[Tree]) -> dict[str, Any]:
        """What a file holds. The first observations go as bytes, since JAX would round float64."""
        return {
            "state": self._state._replace(replay=None),
            "stream": self._episodes,
            "rows": rows,
            "pending": pending,
            "first_obs": jax.tree.map(lambda x: np.ascontiguousarray(x).view(np.uint8), first_obs),
        }

    def _acting(self, timestep: TimeStep) -> tuple[Any, ...]:
        act_calls = np.array(divmod(self._act_calls, 2**32), np.uint32)
        snapshot = self._agent.snapshot(self._state.agent)
        return snapshot, self._episodes.carry, timestep, self._acting_root, act_calls

    def _blank_row(self) -> _Transition:
        """The shapes of an observed transition."""
        carry, first, reward = self._episodes
        obs = self._agent.spaces.observation.blank(len(first))
        timestep = TimeStep(obs, self._read.mask(None, None), first, reward)
        action, _, extras = self._programs.act.eval_shape(*self._acting(timestep))
        info = dict.fromkeys(self._agent.info_keys, reward) or None
        step_result = StepResult(reward, first, first, obs, timestep.mask, info)
        return _Transition(timestep, action, extras, carry, step_result)

    def _learn(self, rollout: Rollout) -> Any:
        span = self._options.steps or 1
        schedules = Schedules.of(self._schedules, span, span << (self.steps // span).bit_length())
        state, measures, items, finite = self._programs.learn(self._state, rollout, schedules)
        if not finite:
            replay = self._programs.forget(state.replay, rollout.reward.size)
            self._state = self._state._replace(replay=replay)
            raise base.divergence_error(int(state.iteration))
        self._state, self._first_obs = state, []
        return measures, items


def _summary(results: Sequence[Any], lead: tuple[int, ...]) -> Update:
    measures, items = _stacked(results)
    means = {
        name: float(np.average(values, weights=counts))
        for name, counts, values in zip(measures.labels, *measures.values.T[:2], strict=True)
        if counts.any()
    }
    losses = {name: float(x.mean()) for name, x in items.items()}
    losses |= {name.removeprefix("loss/"): x for name, x in means.items() if name[:5] == "loss/"}
    return Update(losses, {name: x.reshape(lead) for name, x in items.items()}, means)


def _stacked(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
