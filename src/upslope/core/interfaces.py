"""The boundary between agents and runners. Every method is pure and none is jitted."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from jax import Array

from upslope.core.spaces import Spaces, Tree
from upslope.core.transitions import Rollout, TimeStep

Params = dict[str, Any]
Metrics = dict[str, Array]
Hyperparameters = Mapping[str, Array]
"""The value that each numeric setting has now."""

ITEMS = "items/"


class Mean(NamedTuple):
    """A metric over a count of updates, which may be 0."""

    value: Array
    updates: Array


MetricMeans = dict[str, Array | Mean]
Inspect = Callable[[Any, list[Any]], Any]
"""From the networks, and pairs of a phase and a batch, to arrays."""


class Actor(Hashable, Protocol):
    """The half of an agent that a saved policy needs."""

    def init_carry(self, num_envs: int) -> Any:
        """Empty memory for each environment."""

    def act(
        self, snapshot: Any, carry: Any, timestep: TimeStep, key: Array, *, explore: bool
    ) -> tuple[Tree, Any, Any]:
        """Internal actions [B, ...], the next carry, and extras to record in the rollout."""


class RolloutSpec(Protocol):
    """All that a collector knows."""

    @property
    def actor(self) -> Actor:
        """What acts on a snapshot."""

    @property
    def spaces(self) -> Spaces:
        """The spaces the agent was built for."""

    @property
    def rollout_shape(self) -> tuple[int, int]:
        """The steps and environments [T, B] of the rollout that one iteration learns from."""

    @property
    def info_keys(self) -> tuple[str, ...]:
        """The entries of each step's `info` that rollouts must hold."""


class BuiltAgent(RolloutSpec, Hashable, Protocol):
    """An algorithm joined to its feed: all that a runner knows."""

    @property
    def notes(self) -> tuple[str, ...]:
        """What was guessed while building, for the user to see."""

    def with_addons(self, addons: Sequence[Any]) -> "BuiltAgent":
        """The same agent, with its losses or rules changed."""

    def batch_sizes(self, hyperparameters: Hyperparameters) -> dict[str, int]:
        """The sizes that devices would have to share equally, each with what it counts."""

    def actor_learner_split(self) -> "ActorLearnerSplit":
        """Its work, as it is cut between workers and a learner in its settings' `worker_mode`."""

    def init(
        self, key: Array, hyperparameters: Hyperparameters, snapshot: Any | None = None
    ) -> Any:
        """A fresh state, which acts like `snapshot` if one is given."""

    def init_replay(self) -> Any:
        """Empty stored experience, or `None`. Unlike the state, it is never copied."""

    def forget(self, replay: Any, transitions: int) -> Any:
        """The replay without the rollout of so many transitions that `learn` has just added."""

    def snapshot(self, state: Any) -> Any:
        """All that acting needs."""

    def policies(self, state: Any) -> list[Any]:
        """A snapshot for each member of a team, as `Settings.member` would have it; or the one."""

    def examine(
        self,
        state: Any,
        replay: Any,
        rollout: Rollout | None,
        hyperparameters: Hyperparameters,
        key: Array,
        inspect: Inspect,
    ) -> Any:
        """What `inspect` makes of the networks, and given a rollout, of each phase's minibatch."""

    def learn(
        self,
        state: Any,
        replay: Any,
        rollout: Rollout,
        hyperparameters: Hyperparameters,
        key: Array,
        *,
        by_item: bool = False,
    ) -> tuple[Any, Any, MetricMeans]:
        """The state and the replay after one rollout, and metrics.

        With `by_item`, these include `ITEMS` + each loss [T, B].
        """


Mode = Literal["sync", "async", "gradients"]

LAG = "policy/lag"
"""The metric of how often the weights changed between acting and learning."""


class ActorOutput(NamedTuple):
    """What a worker makes of a rollout."""

    held: Any
    """What it keeps for the next one."""
    rollout: Rollout
    push: Any = None
    """What the learner applies on arrival, if anything."""


class ActorLearnerSplit:
    """The plain cut: workers act, and the learner does all the rest. Every method is pure."""

    def __init__(self, learner: BuiltAgent) -> None:
        self.learner = learner
        """It is given `rollout_shape` columns of the workers' rollouts at a time."""

    def weights_for_actor(self, state: Any) -> Any:
        """What the learner sends to a worker."""
        return self.learner.snapshot(state)

    def init_worker(self, weights: Any, envs: Array) -> Any:
        """What a new worker holds, given the numbers of its environments."""
        del weights, envs

    def acting(self, weights: Any, worker_state: Any, rank: Array) -> Any:
        """The snapshot of a worker, whose `rank` runs from 0 for the first to 1 for the last."""
        del worker_state, rank
        return weights

    def report(
        self,
        weights: Any,
        worker_state: Any,
        rollout: Rollout,
        hyperparameters: Hyperparameters,
        key: Array,
    ) -> ActorOutput:
        """The worker's part of learning."""
        del weights, hyperparameters, key
        return ActorOutput(worker_state, rollout)

    def pushed(
        self, state: Any, rollout: Rollout, push: Any, hyperparameters: Hyperparameters, key: Array
    ) -> tuple[Any, MetricMeans]:
        """The state after a report's `push`, and metrics."""
        del rollout, push, hyperparameters, key
        return state, {}
