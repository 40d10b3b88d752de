"""A trained policy: raw observation in, action for the environment out."""

import contextlib
import functools
import math
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.config.agent_config import AgentConfig
from upslope.config.fields import checked_seed
from upslope.core.errors import UpslopeError
from upslope.core.game import Game
from upslope.core.interfaces import BuiltAgent
from upslope.core.masks import MaskLayout, mask_in
from upslope.core.prng import Stream, as_key, key_data
from upslope.core.spaces import Spaces
from upslope.core.transitions import TimeStep
from upslope.core.validation import Validator
from upslope.envs import atari
from upslope.envs.jax_vector import conform_traced
from upslope.inference import queries
from upslope.inference.agents_of_games import by_agent, by_team
from upslope.inference.policy_data import (
    BatchedPolicy,
    PolicyData,
    PolicyMetadata,
    split_critics,
    with_groups,
)
from upslope.io import container, serialization
from upslope.io.config_file import read_config
from upslope.io.run_folder import config_beside, policy_files
from upslope.learning.joint import JointAgent
from upslope.registry import built, given_agent
from upslope.rules.pruning import by_name
from upslope.runners.base import Schedules, start_state


class Policy:
    """Weights and normalization statistics, from `train` or `load`. It needs no environment."""

    def __init__(self, trained: PolicyData) -> None:
        self._trained = trained
        self._spaces = trained.spaces
        self._masks = MaskLayout(self._spaces.action)
        self._validator = Validator(self._spaces)
        self._first = True
        legal, nothing = self._masks.read(None, (1,)), np.zeros(1, np.float32)
        self._unmasked = [(legal, np.full(1, first), nothing) for first in (False, True)]
        """The mask, `first` and reward of a timestep with no mask or reward, indexed by `first`."""

    @property
    def agent(self) -> AgentConfig:
        """The settings it was trained with."""
        return self._trained.settings

    @functools.cached_property
    def agents(self) -> dict[str, "Policy"]:
        """Of a multi-agent game's joint policy: a policy for each learning agent's observations."""
        return {name: Policy(own) for name, own in by_agent(self._joint("agents")).items()}

    @functools.cached_property
    def teams(self) -> dict[str, "Policy"]:
        """Of a joint policy: each team's, which takes a member's index under "agent_id"."""
        return {name: Policy(own) for name, own in by_team(self._joint("teams")).items()}

    def _joint(self, wanted: str) -> PolicyData:
        if not self._trained.game:
            raise UpslopeError(f"Only the joint policy of a multi-agent game has {wanted}.")
        return self._trained

    @property
    def observation_space(self) -> gym.Space[Any]:
        """The observation space it was trained on, less the keys that it does not read."""
        return self._trained.raw_spaces.observation.gym

    @property
    def action_space(self) -> gym.Space[Any]:
        """The action space it was trained on."""
        return self._spaces.action.gym

    @property
    def sparsity(self) -> float:
        """The share of zeros among the weights that were open to pruning, or 0 if none were."""
        arrays = self._pruned()
        return sum(int((x == 0).sum()) for x in arrays) / max(1, sum(x.size for x in arrays))

    def reset(self, seed: int | None = None) -> None:
        """Clear the hidden state at an episode's start. A seed makes sampling repeatable."""
        self._first = True
        if seed is not None:
            self._batched.seed(checked_seed(seed))

    def act(
        self, obs: Any, *, mask: Any = None, sample: bool = False, reward: float | None = None
    ) -> Any:
        """The greedy action for one observation, or a sampled one.

        A policy trained with masks needs `mask`, unless the observation holds it; `True` says
        that every action is legal. `reward` is the one that came with `obs`; only a policy trained
        with `see_last_reward` needs it.
        """
        if reward is None and not self._first:
            self._require_no_reward()
        timestep = self._timestep(obs, mask, self._first, reward, ())
        action = self._batched.act(timestep, sample=bool(sample))
        self._first = False
        return self._spaces.action.unbatch(self._spaces.action.to_env(action))[0]

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """Stable-Baselines3's call: actions for one observation or a batch, and the next `state`.

        `state` is the hidden state, which starts empty if it is `None` and is cleared by
        `episode_start`. As there, actions are sampled unless `deterministic` is true.
        """
        self._require_no_reward()
        self._trained.require_one_agent()
        leaf = min(self._trained.raw_spaces.observation.leaves, key=lambda x: x.is_sequence)
        shape = () if leaf.is_sequence else np.shape(leaf.pick(observation))
        axes = (
            3
            if self._trained.metadata.preprocessing and atari.is_screen(shape[-3:])
            else len(leaf.shape)
        )
        lead = shape[:1] if len(shape) > axes else ()
        starts = state is None or (episode_start is not None and np.asarray(episode_start, bool))
        timestep = self._timestep(observation, action_masks, starts, None, lead)
        carry = self.init_carry(len(timestep.first)) if state is None else state
        action, carry = self._batched.act_from(carry, timestep, sample=not deterministic)
        action = self._spaces.action.to_env(action)
        return action if lead else self._spaces.action.unbatch(action)[0], carry

    def probabilities(self, obs: Any, mask: Any = None, *, reward: float | None = None) -> Any:
        """The probability of each choice, on a last axis, for every discrete part of the action.

        Like `log_prob`, `value` and `q_values`, it reads `obs` as `act` would next, and leaves
        the hidden state as it is.
        """
        return queries.probabilities(*self._query(self._spaces, obs, mask, reward))

    def log_prob(
        self, obs: Any, action: Any, mask: Any = None, *, reward: float | None = None
    ) -> float:
        """The log-probability of an action, or its log-density in the environment's units."""
        return queries.log_prob(*self._query(self._spaces, obs, mask, reward), action)

    def value(self, obs: Any, mask: Any = None, *, reward: float | None = None) -> float:
        """The critic's discounted return: V(s), or Q at the greedy action."""
        return queries.value(*self._query(self._trained.agent.spaces, obs, mask, reward))

    def q_values(self, obs: Any, *, reward: float | None = None) -> Any:
        """The critic's discounted return after each discrete action, legal or not."""
        return queries.q_values(*self._query(self._trained.agent.spaces, obs, True, reward))

    def init_carry(self, batch_size: int) -> Any:
        """The initial hidden state for `step`."""
        return self._trained.agent.actor.init_carry(batch_size)

    def step(
        self,
        carry: Any,
        obs: Any,
        first: Any,
        *,
        mask: Any = None,
        reward: Any = None,
        key: Array | None = None,
    ) -> tuple[Any, Any]:
        """Actions for a batch, and the next carry. It is pure, so it works under `jax.jit`.

        `first` [B] marks the starts of episodes. With a `key`, actions are sampled.
        """
        first = jnp.asarray(first, bool)
        if first.ndim != 1:
            raise UpslopeError(
                f"first must hold one flag per observation, not shape {first.shape}."
            )
        if reward is None:
            self._require_no_reward()
        obs = self._trained.given(obs, first.shape, jnp)
        self._require_precision(obs)
        timestep = TimeStep(
            self._spaces.observation.map(lambda leaf, x: conform_traced(leaf, x, first.shape), obs),
            self._masks.read(self._mask_of(obs, mask), first.shape, jnp),
            first,
            jnp.broadcast_to(
                jnp.asarray(0 if reward is None else reward, jnp.float32), first.shape
            ),
        )
        action, carry, _ = self._trained.agent.actor.act(
            self._trained.snapshot,
            carry,
            self._trained.completed(timestep),
            as_key(np.zeros(2, np.uint32)) if key is None else key,
            explore=key is not None,
        )
        return self._spaces.action.to_env(action, jnp), carry

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, which `load` reads without running any stored code."""
        if container.path_at(path).suffix.lower() == ".onnx":
            raise UpslopeError("save writes safetensors. For ONNX, call up.export(policy, path).")
        settings, agent, _, metadata, critics = self._trained
        critics = (
            None if metadata.pruned or settings.member.values().get("critic_only") else critics
        )
        metadata = metadata._replace(
            env_kwargs=serialization.record(serialization.public(metadata.env_kwargs))
        )
        header = {
            **serialization.record_agent(settings, agent.spaces),
            "origin": metadata.values(),
            "has_critics": critics is not None,
        }
        snapshot = self._trained._replace(critics=critics).with_critics()
        container.save(container.path_at(path), "policy", header, snapshot, sparse=self._pruned())

    def __reduce__(self) -> tuple[Any, ...]:
        """For `copy` and for sending to another process. The hidden state is not copied."""
        settings, agent, snapshot, metadata, critics = self._trained
        metadata = metadata._replace(
            env_kwargs=serialization.recall(serialization.record(metadata.env_kwargs))
        )
        return _rebuilt, (settings, agent.spaces, jax.device_get((snapshot, critics)), metadata)

    def __repr__(self) -> str:
        return f"Policy({self.agent.name}, {self._trained.metadata.steps:,} steps)"

    @functools.cached_property
    def _batched(self) -> BatchedPolicy:
        return BatchedPolicy(self._trained, 1, secrets.randbits(63))

    def _query(self, spaces: Spaces, obs: Any, mask: Any, reward: float | None) -> queries.Query:
        if reward is None and not self._first:
            self._require_no_reward()
        timestep = self._timestep(obs, mask, self._first, reward, (), spaces)
        timestep = self._trained.completed(timestep) if spaces is self._spaces else timestep
        return self._trained, self._batched.carry, timestep

    def _pruned(self) -> list[Array]:
        snapshot, pruned = self._trained.snapshot, self._trained.metadata.pruned
        teams = snapshot.teams.values() if self._trained.game else [snapshot]
        return [x for team in teams for name, x in by_name(team.params).items() if name in pruned]

    def _mask_of(self, obs: Any, mask: Any) -> Any:
        return required_mask(obs, mask, self._trained.metadata.saw_masks)

    def _require_precision(self, obs: Any) -> None:
        """Under `jax.jit`, an argument is rounded to 32 bits before its offset can be taken off."""
        for leaf, normalizer in self._trained.normalizers.items():
            is_read = leaf in self._spaces.observation.leaves
            if leaf.offset is None or not is_read or not isinstance(value := leaf.pick(obs), Array):
                continue
            level = abs(leaf.offset)
            if value.dtype.kind == "f":
                step = np.spacing(level.astype(value.dtype))
                is_lost = (step > 0.1 * np.asarray(normalizer.scale)) & np.asarray(
                    normalizer.limit
                ).astype(bool)
            else:
                is_lost = level > np.iinfo(value.dtype).max
            if is_lost.any():
                raise UpslopeError(
                    f"{leaf.name} lies near {level.max():.6g}, where {value.dtype} erases its "
                    "changes. Pass a NumPy array outside jax.jit, or set JAX_ENABLE_X64=1."
                )

    def _timestep(
        self,
        obs: Any,
        mask: Any,
        first: Any,
        reward: float | None,
        lead: tuple[int, ...],
        spaces: Spaces | None = None,
    ) -> TimeStep:
        """A checked batch, from values with no batch axis or with the one in `lead`."""
        size, obs = math.prod(lead), self._trained.given(obs, lead, np)
        mask = self._mask_of(obs, mask)
        obs = (spaces or self._spaces).observation.map(
            lambda leaf, x: leaf.conform(x, lead).reshape(size, *leaf.shape), obs
        )
        if mask is None and reward is None and type(first) is bool and not lead:
            timestep = TimeStep(obs, *self._unmasked[first])
            invalid = self._validator.in_observation(obs)
        else:
            mask = self._masks.read(mask, lead).reshape(size, self._masks.size)
            rewards = np.full(size, 0 if reward is None else reward, np.float32)
            timestep = TimeStep(obs, mask, np.full(size, first), rewards)
            invalid = self._validator.in_timestep(timestep)
        for flaw, flags in invalid.items():
            if np.count_nonzero(flags):
                raise UpslopeError(f"The policy was given {flaw}.")
        return timestep

    def _require_no_reward(self) -> None:
        if getattr(self.agent, "see_last_reward", False):
            raise UpslopeError(
                "This policy was trained with see_last_reward. Pass the reward that came with "
                "the observation as reward=, to act or step."
            )


def required_mask(obs: Any, mask: Any, saw_masks: bool) -> Any:
    """The mask given, or the observation's. An illegal action's score was never trained."""
    mask = mask_in(obs) if mask is None else mask
    if mask is None and saw_masks:
        raise UpslopeError(
            "This policy was trained with action masks, and would choose illegal actions without "
            "one. Pass the mask, or mask=True if every action is legal."
        )
    return mask


def _rebuilt(
    settings: AgentConfig, spaces: Spaces, arrays: Any, metadata: PolicyMetadata
) -> Policy:
    snapshot, critics = jax.device_put(arrays)
    agent = _built(settings, spaces, metadata)
    return Policy(PolicyData(settings, agent, snapshot, metadata, critics))


def _built(settings: AgentConfig, spaces: Spaces, metadata: PolicyMetadata) -> Any:
    game = Game.of(metadata.game) if metadata.game else None
    return built(settings, game.settled(spaces) if game else spaces, game=game)


def parts_of(policy: Any, role: str = "policy") -> PolicyData:
    """What is inside a policy, for the rest of the package."""
    if not isinstance(policy, Policy):
        raise UpslopeError(
            f"{role} must be a Policy, such as run.policy or up.load(path), not a "
            f"{type(policy).__name__}."
        )
    return policy._trained  # noqa: SLF001


def snapshot_template(settings: AgentConfig, agent: BuiltAgent, *, critics: bool = False) -> Any:
    """The shapes of an agent's snapshot, with its critics if asked. Nothing is allocated."""
    schedules = Schedules.of(settings.schedules(), 1)
    root = key_data(0, Stream.TRAINING)
    state = jax.eval_shape(lambda: start_state(agent, root, schedules, None).agent)
    groups = agent.critics(state)[0] if critics else {}
    return with_groups(agent.snapshot(state), groups, by_team=isinstance(agent, JointAgent))


def load(path: str | os.PathLike[str], *, agent: AgentConfig | str | None = None) -> Policy:
    """Read a policy file, or the first seed's policy in a run folder.

    Files hold no code. A policy trained with a custom network needs it again, as in
    `agent=up.PPO(encoder=MyEncoder)`. So does one of a custom agent, as `agent=MyAgent()` or
    `agent="file.py:MyAgent"`, unless its registered class has been imported. That of a
    multi-agent game is a joint policy, whose `agents` act.
    """
    return load_with_code(path, given_agent(agent), {})


def load_with_code(
    path: str | os.PathLike[str], agent: AgentConfig | None, code: Mapping[str, Any]
) -> Policy:
    """`load`, with the settings that hold code given by name."""
    saved = container.read(policy_files(container.path_at(path))[0], "policy")
    with container.header_errors(saved.path):
        how = "up.load(path, agent={})"
        settings, spaces = serialization.recall_agent(saved.header, agent, how, code)
        metadata = PolicyMetadata(**saved.header["origin"])
        joined = _built(settings, spaces, metadata)
        metadata = metadata._replace(env_kwargs=_env_kwargs(metadata, saved.path))
    has_critics = bool(saved.header.get("has_critics"))
    snapshot = saved.fill(snapshot_template(settings, joined, critics=has_critics))
    snapshot, critics = split_critics(joined, snapshot) if has_critics else (snapshot, None)
    return Policy(PolicyData(settings, joined, snapshot, metadata, critics))


def _env_kwargs(metadata: PolicyMetadata, path: Path) -> Any:
    """A policy that is still in its run's folder finds its private arguments in the config."""
    recorded = serialization.recall(metadata.env_kwargs)
    if serialization.WITHHELD in recorded.values() and (
        config := config_beside(path, metadata.seed)
    ):
        with contextlib.suppress(UpslopeError):
            whole = read_config(config).get("env_kwargs")
            if isinstance(whole, dict) and serialization.public(whole) == recorded:
                return whole
    return recorded
