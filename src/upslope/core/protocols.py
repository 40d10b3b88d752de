"""The boundary between agents and runners. Every method is pure and none is jitted."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from jax import Array

from upslope.core.rollout import Rollout, View
from upslope.core.spaces import Spaces, Tree

if TYPE_CHECKING:
    from upslope.core.division import Division

Params = dict[str, Any]
Metrics = dict[str, Array]
Dials = Mapping[str, Array]
"""The value that each numeric setting has now."""

ITEMS = "items/"


class Mean(NamedTuple):
    """A metric over a count of updates, which may be 0."""

    value: Array
    updates: Array


Reported = dict[str, Array | Mean]
Look = Callable[[Params, list[Any]], Any]
"""From parameters, and pairs of a phase and a batch, to arrays."""


class Actor(Hashable, Protocol):
    """The half of an agent that a saved policy needs."""

    def init_carry(self, num_envs: int) -> Any:
        """Empty memory for each environment."""

    def act(
        self, snapshot: Any, carry: Any, view: View, key: Array, *, explore: bool
    ) -> tuple[Tree, Any, Any]:
        """Internal actions [B, ...], the next carry, and extras to record in the rollout."""


class Player(Protocol):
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


class Agent(Player, Hashable, Protocol):
    """An algorithm joined to its feed: all that a runner knows."""

    @property
    def notes(self) -> tuple[str, ...]:
        """What was guessed while building, for the user to see."""

    def with_addons(self, addons: Sequence[Any]) -> "Agent":
        """The same agent, with its losses or rules changed."""

    def batch_sizes(self, dials: Dials) -> dict[str, int]:
        """The sizes that devices would have to share equally, each with what it counts."""

    def divided(self) -> "Division":
        """Its work, as it is cut between workers and a learner in its settings' `worker_mode`."""

    def init(self, key: Array, dials: Dials, snapshot: Any | None = None) -> Any:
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
        self, state: Any, replay: Any, rollout: Rollout | None, dials: Dials, key: Array, look: Look
    ) -> Any:
        """What `look` makes of the parameters, and given a rollout, of each phase's minibatch."""

    def learn(
        self,
        state: Any,
        replay: Any,
        rollout: Rollout,
        dials: Dials,
        key: Array,
        *,
        by_item: bool = False,
    ) -> tuple[Any, Any, Reported]:
        """The state and the replay after one rollout, and metrics.

        With `by_item`, these include `ITEMS` + each loss [T, B].
        """
