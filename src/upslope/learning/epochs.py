"""The on-policy feed: each rollout is shuffled and walked through for some epochs, then dropped."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import Array

from upslope.core.protocols import ITEMS, Dials, Reported
from upslope.core.rollout import Rollout
from upslope.core.spaces import Spaces
from upslope.learning.algorithm import Addon, EpochAlgorithm, Model, phases_with
from upslope.learning.batching import Split, cut_windows, join_windows, minibatches, run_epochs
from upslope.learning.phases import Phase, refuse_repeats


class State(NamedTuple):
    """A model and each phase's rule state."""

    model: Model
    rules: dict[str, Any]


@dataclass(frozen=True, eq=False)
class EpochAgent:
    """An algorithm fed in epochs."""

    actor: EpochAlgorithm
    spaces: Spaces
    rollout_shape: tuple[int, int]
    window_steps: int
    """The longest run of consecutive rows in a minibatch."""
    addons: tuple[Addon, ...] = ()

    @property
    def notes(self) -> tuple[str, ...]:
        """What was guessed while building."""
        return self.actor.notes

    def with_addons(self, addons: Sequence[Addon]) -> "EpochAgent":
        """The same agent, with its phases changed by each add-on in turn."""
        return dataclasses.replace(self, addons=(*self.addons, *addons))

    def batch_sizes(self, dials: Dials) -> dict[str, int]:
        """The sizes that devices would have to share equally."""
        steps, num_envs = self.rollout_shape
        count, length = Split.evenly(steps, self.window_steps)
        sizes = {"environments": num_envs}
        for phase in self._phases(None, dials):
            what = f"{'windows' if length > 1 else 'rows'} per minibatch of phase {phase.name}"
            sizes[what] = minibatches(phase, length, count * num_envs)[1].size
        return sizes

    def init(self, key: Array, dials: Dials, snapshot: Any | None = None) -> State:
        """A fresh state, which acts like `snapshot` if one is given."""
        model = self.actor.init(key, dials, snapshot)
        phases = self._phases(model.statistics, dials)
        return State(model, {phase.name: phase.init(model.params) for phase in phases})

    def init_replay(self) -> None:
        """Nothing is stored."""

    def forget(self, replay: None, transitions: int) -> None:
        """Nothing was stored."""

    def snapshot(self, state: State) -> Any:
        """All that acting needs."""
        return self.actor.snapshot(state.model)

    def learn(
        self,
        state: State,
        replay: None,
        rollout: Rollout,
        dials: Dials,
        key: Array,
        *,
        by_item: bool = False,
    ) -> tuple[State, None, Reported]:
        """Run every phase on one rollout of any shape."""
        steps, num_envs = rollout.reward.shape
        split = Split.evenly(steps, self.window_steps)
        model = self.actor.observe(state.model, rollout, dials)
        model, prepared = self.actor.prepare(model, rollout, dials, split)
        windows = cut_windows(prepared.rows, prepared.memory, split)
        params, rules = model.params, {}
        metrics: Reported = {**prepared.metrics}
        for index, phase in enumerate(self._phases(model.statistics, dials)):
            phase_key = jax.random.fold_in(key, index)
            params, rules[phase.name], means, items = run_epochs(
                phase.for_rollout(steps),
                params,
                state.rules[phase.name],
                windows,
                phase_key,
                by_item=by_item,
            )
            refuse_repeats([*metrics, *means])
            metrics |= means
            metrics |= {ITEMS + name: join_windows(x, steps, num_envs) for name, x in items.items()}
        return State(model._replace(params=params), rules), replay, metrics

    def _phases(self, statistics: Any, dials: Dials) -> list[Phase]:
        return phases_with(self.addons, self.actor, statistics, dials)
