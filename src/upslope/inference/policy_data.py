"""The contents of a policy, and acting with them in a batch of environments."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from upslope.backend.jit import jit
from upslope.config.agent_config import AgentConfig
from upslope.core.interfaces import Actor, BuiltAgent, Params
from upslope.core.observation_keys import is_under, key_of
from upslope.core.prng import Stream, as_key, key_data
from upslope.core.spaces import Leaf, Spaces, Tree
from upslope.core.transitions import TimeStep
from upslope.envs import atari
from upslope.maths.normalizer import Normalizer
from upslope.nets.encoder import statistics_in


class PolicyMetadata(NamedTuple):
    """Where a policy came from."""

    env: Any
    env_kwargs: Any
    """As given. In a policy from a file, the private ones are `serialization.WITHHELD`."""
    seed: int
    steps: int
    saw_masks: bool
    eval_return: float | None = None
    preprocessing: str | None = None
    """What was done to the environment's observations before the agent saw them."""
    pruned: Sequence[str] = ()
    """The names of the weights that were open to pruning."""
    screen: Sequence[int] | None = None
    """The shape of the observations before the preprocessing."""
    episode_steps: float = 0
    """About the length of the longest episodes in training."""
    training_returns: Sequence[float] | None = None
    """The mean and the standard deviation of the last training returns."""


class PolicyData(NamedTuple):
    """The contents of a `Policy`."""

    settings: AgentConfig
    agent: BuiltAgent
    snapshot: Any
    metadata: PolicyMetadata
    critics: Params | None = None
    """The further groups that values are computed with. `None` if its file left them out."""

    @property
    def critic_only(self) -> tuple[str, ...]:
        return tuple(getattr(self.settings.member, "critic_only", ()))

    @property
    def spaces(self) -> Spaces:
        """Those that it acts on, which lack what only critics read."""
        spaces = self.agent.spaces
        return spaces._replace(observation=spaces.observation.without(self.critic_only))

    def completed(self, timestep: TimeStep) -> TimeStep:
        """With zeros for what only critics read."""
        if not (keys := self.critic_only):
            return timestep
        space = self.agent.spaces.observation
        blank = space.blank(len(timestep.first))
        obs = space.map(lambda x: x.pick(blank if is_under(x.path, keys) else timestep.obs))
        return timestep._replace(obs=obs)

    def prepared(self, obs: Any, batch_axes: int, xp: ModuleType) -> Any:
        """Observations as the agent reads them, which they may be already."""
        if self.metadata.preprocessing == atari.NAME and atari.is_screen(
            np.shape(obs)[batch_axes:]
        ):
            in_colour = len(self.agent.spaces.observation.leaves[0].shape) == 3
            return atari.shrink(xp.asarray(obs), xp, in_colour=in_colour)
        return obs

    @property
    def normalizers(self) -> dict[Leaf, Normalizer]:
        """The normalizer of each Box observation that is no image, if it has one."""
        boxes = [leaf for leaf in self.agent.spaces.observation.leaves if leaf.kind == "box"]
        sets = [rows.key for rows in self.settings.values().get("sets", ())]
        pairs = zip(boxes, statistics_in(self.snapshot).observations.boxes, strict=False)
        return {
            leaf: x for leaf, x in pairs if x.mean.shape == leaf.shape[key_of(leaf.path) in sets :]
        }


class BatchedPolicy:
    """A policy acting in a batch of environments, with its hidden state and random stream."""

    def __init__(self, trained: PolicyData, size: int, seed: int) -> None:
        self._snapshot, self._prepared = trained.snapshot, trained.prepared
        self._completed = trained.completed
        self._act = _jitted_act(trained.agent.actor)
        self._carry = trained.agent.actor.init_carry(size)
        self.seed(seed)

    def seed(self, seed: int) -> None:
        """Restart the random stream."""
        self._key, self._calls = key_data(seed, Stream.SAMPLING), 0

    def act(self, timestep: TimeStep, *, sample: bool) -> Tree:
        """Internal actions for the batch."""
        action, self._carry = self.act_from(self._carry, timestep, sample=sample)
        return action

    @property
    def carry(self) -> Any:
        return self._carry

    def act_from(self, carry: Any, timestep: TimeStep, *, sample: bool) -> tuple[Tree, Any]:
        """Internal actions and the next carry, from the caller's carry."""
        timestep = self._completed(timestep._replace(obs=self._prepared(timestep.obs, 1, np)))
        self._calls = (self._calls + sample) % 2**32
        action, carry = self._act(
            self._snapshot, carry, timestep, self._key, np.uint32(self._calls), sample
        )
        return jax.tree.map(np.asarray, action), carry


@functools.lru_cache(maxsize=16)
def _jitted_act(actor: Actor) -> Any:
    def act(
        snapshot: Any, carry: Any, timestep: TimeStep, data: Any, count: Any, sample: bool
    ) -> Any:
        key = jax.random.fold_in(as_key(data), count)
        return actor.act(snapshot, carry, timestep, key, explore=sample)[:2]

    return jit(act, static_argnums=5)


def critic_names(agent: BuiltAgent) -> list[str]:
    """The groups that a policy's `critics` hold."""
    actor: Any = agent.actor
    return list(actor.networks.critics)
