"""The boundary between agents and runners. Every method is pure and none is jitted."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from jax import Array

from upslope.core.game import Game, TeamView
from upslope.core.leaf import Tree
from upslope.core.spaces import Spaces
from upslope.core.transitions import Rollout, TimeStep

Params = dict[str, Any]
Metrics = dict[str, Array]
Hyperparameters = Mapping[str, Array]
"""The current value of each numeric hyperparameter."""

ITEMS = "items/"
"""The prefix of a metric that holds a loss for each transition."""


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
        """The initial hidden state of each environment."""

    def act(
        self, snapshot: Any, carry: Any, timestep: TimeStep, key: Array, *, explore: bool
    ) -> tuple[Tree, Any, Any]:
        """Internal actions [B, ...], the next carry, and extras to record in the rollout."""


class RolloutSpec(Protocol):
    """What a collector needs from an agent."""

    @property
    def actor(self) -> Actor:
        """The policy, which acts with the weights of a snapshot."""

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
    """An agent joined to its learner: what a runner needs."""

    @property
    def notes(self) -> tuple[str, ...]:
        """What was guessed while building, for the user to see."""

    def with_addons(self, addons: Sequence[Any]) -> "BuiltAgent":
        """The same agent, with its losses or rules changed."""

    def batch_sizes(self, hyperparameters: Hyperparameters) -> dict[str, int]:
        """The sizes that devices would have to share equally, each with what it counts."""

    def actor_learner_split(self) -> "ActorLearnerSplit":
        """How its work is divided between workers and a learner in its `worker_mode`."""

    def init(
        self, key: Array, hyperparameters: Hyperparameters, snapshot: Any | None = None
    ) -> Any:
        """A fresh state, which acts like `snapshot` if one is given."""

    def init_replay(self) -> Any:
        """An empty replay buffer, or `None`. Unlike the state, it is never copied."""

    def forget(self, replay: Any, transitions: int) -> Any:
        """The replay buffer without the rollout of `transitions` steps that `learn` just added."""

    def snapshot(self, state: Any) -> Any:
        """The weights and statistics that acting needs."""

    def policies(self, state: Any) -> list[Any]:
        """One snapshot for each member of a team, or the only one of a single agent."""

    def critics(self, state: Any) -> list[Params]:
        """For each of the `policies`, the further groups that its values are computed with."""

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
        """The state and the replay buffer after one rollout, and metrics.

        With `by_item`, these include `ITEMS` + each loss [T, B].
        """


class JointSpec(RolloutSpec, Protocol):
    """What a runner needs of the teams of a game, which act as one agent on its joint spaces."""

    @property
    def game(self) -> Game: ...

    @property
    def views(self) -> Sequence[TeamView]: ...

    @property
    def teams(self) -> Mapping[str, BuiltAgent]: ...

    def init(self, key: Array, hyperparameters: Hyperparameters, snapshot: Any = None) -> Any: ...

    def init_replay(self) -> Any: ...

    def snapshot(self, state: Any) -> Any:
        """The teams' snapshots, and any pool of opponents."""

    def with_copy(self, state: Any) -> Any:
        """The state with its current policies added to the pool of opponents."""


Mode = Literal["sync", "async", "gradients"]

LAG = "policy/lag"
"""The policy lag metric: how often the weights changed between acting and learning."""


class ActorOutput(NamedTuple):
    """What a worker makes of a rollout."""

    worker_state: Any
    """What the worker keeps for its next rollout."""
    rollout: Rollout
    push: Any = None
    """What the learner applies on arrival, if anything."""


class ActorLearnerSplit:
    """The default split: workers act, and the learner does the rest. Every method is pure."""

    def __init__(self, learner: BuiltAgent) -> None:
        self.learner = learner
        """The learner takes `rollout_shape` columns of the workers' rollouts at a time."""

    def weights_for_actor(self, state: Any) -> Any:
        """What the learner sends to a worker."""
        return self.learner.snapshot(state)

    def init_worker(self, weights: Any, envs: Array) -> Any:
        """The state of a new worker, given the indices of its environments."""

    def acting(self, weights: Any, worker_state: Any, rank: Array) -> Any:
        """The snapshot of a worker, whose `rank` runs from 0 for the first to 1 for the last."""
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
        return ActorOutput(worker_state, rollout)

    def pushed(
        self, state: Any, rollout: Rollout, push: Any, hyperparameters: Hyperparameters, key: Array
    ) -> tuple[Any, MetricMeans]:
        """The learner's state after applying an `ActorOutput.push`, and metrics."""
        return state, {}
