"""Offline agents, and their learner: updates on a data set, with no environment."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp
from jax import Array

from upslope.config.fields import Requires, setting
from upslope.core.errors import UpslopeError
from upslope.core.interfaces import BuiltAgent, Hyperparameters, Inspect, MetricMeans, Params
from upslope.core.spaces import Spaces
from upslope.core.transitions import LoggedSteps
from upslope.learning.acting import tracing_errors
from upslope.learning.addon import PROGRESS, Addon
from upslope.learning.batch import Batch
from upslope.learning.logged_data import DataBuffer, DataState, LoggedData
from upslope.learning.net import Net
from upslope.learning.normalizers import Model
from upslope.learning.replay_agent import ReplayAgent
from upslope.learning.replay_learner import ReplayLearner

STOPPED = "validation/stopped"
"""The metric that is 1 once early stopping has ended the updates."""


@dataclass(frozen=True, kw_only=True)
class Offline(ReplayAgent):
    """The base of an agent that learns from a `Dataset` alone. Its steps are gradient steps.

    `prepare` is given each sampled batch, with `n_step_return`, `discount` and `next_action`. At
    an episode's end, where the log may have no next action, that repeats the last.
    """

    is_offline: ClassVar[bool] = True
    needs_rewards: ClassVar[bool] = True
    """Whether data without rewards are refused."""
    return_steps: ClassVar[int] = 1

    # These settings of Agent do not apply. An iteration is `rollout_steps` gradient steps.
    num_envs: ClassVar[int] = 1  # type: ignore[misc]
    rollout_steps: ClassVar[int] = 50  # type: ignore[misc]
    noise_hold_steps: ClassVar[int] = 1  # type: ignore[misc]

    validation_share: float = setting(
        0.0, "Share of the data to hold out, by episode.", least=0, most=0.5, traced=False
    )
    patience_steps: int | None = setting(
        None,
        "Early stopping: steps without a lower validation loss; none turns it off.",
        least=1,
        most=2_000_000_000,
        needs=Requires("validation_share", lambda values: values["validation_share"]),
    )

    def resolved(
        self, num_envs: int | None, *, frame_stack: int = 1, observation_bytes: int = 1
    ) -> Self:
        return self.changed(frame_stack=self.frame_stack or frame_stack)

    def build(self, spaces: Spaces) -> BuiltAgent:
        return OfflineLearner(self, spaces)


class EarlyStopping(NamedTuple):
    params: Params
    """The weights with the least validation loss so far."""
    loss: Array
    steps_since: Array


class OfflineState(NamedTuple):
    model: Model
    rules: dict[str, Any]
    updates: Array
    best: EarlyStopping | None


class OfflineLearner(ReplayLearner):
    """Learns from logged data. Early stopping keeps the weights of least validation loss."""

    agent: Offline

    def __init__(self, agent: Offline, spaces: Spaces) -> None:
        super().__init__(agent, spaces)
        self.iteration_updates = agent.rollout_shape[0]
        self._patience = (agent.patience_steps or 0) if agent.validation_share else 0

    @property
    def blank_extras(self) -> dict[str, Any]:
        """One row of the data's extras. An offline agent records none while acting."""
        return next((x.extras for x in self.addons if isinstance(x, LoggedData)), {})

    def with_addons(self, addons: Sequence[Addon]) -> Self:
        for addon in (x for x in addons if x.refuses_offline):
            raise UpslopeError(
                f"{self.agent.name} learns from data alone, and cannot take "
                f"{type(addon).__name__}: {addon.refuses_offline}."
            )
        learner, agent = super().with_addons(addons), self.agent
        if data := DataBuffer.of(learner, agent.return_steps, self.burn_in, agent.validation_share):
            learner.data, learner.replay = data, data.batches
        return learner

    def actor_learner_split(self) -> NoReturn:
        raise UpslopeError(f"{self.agent.name} has no environments for Ray's workers to step.")

    def init(self, key: Array, hyperparameters: Hyperparameters, snapshot: Any = None) -> Any:
        model, rules = self.init_model(key, hyperparameters, snapshot)
        best = EarlyStopping(model.params, jnp.float32(jnp.inf), jnp.int32(0))
        return OfflineState(model, rules, jnp.uint32(0), best if self._patience else None)

    def init_replay(self) -> DataState | None:
        return self.data.init() if self.data else None

    def load_data(
        self, state: OfflineState, replay: Any, steps: LoggedSteps, hyperparameters: Hyperparameters
    ) -> tuple[OfflineState, DataState]:
        assert self.data
        model, data = self.data.load(self.actor.net(state.model, hyperparameters), steps)
        return state._replace(model=model), data

    def forget(self, replay: Any, transitions: int) -> Any:
        return replay

    def snapshot(self, state: OfflineState) -> Any:
        return self.actor.snapshot(_best_model(state))

    def policies(self, state: OfflineState) -> list[Any]:
        return [self.snapshot(state)]

    def critics(self, state: OfflineState) -> list[Params]:
        return super().critics(state._replace(model=_best_model(state)))

    def sample_batches(
        self, net: Net, replay: DataState, key: Array, shape: tuple[int, int]
    ) -> tuple[Any, Batch]:
        assert self.data
        windows = self.data.sample(net, replay, key, shape)
        return None, self.replay.batches(net, windows, jnp.ones(shape, jnp.float32))

    def learn(
        self,
        state: OfflineState,
        replay: DataState,
        rollout: Any,
        hyperparameters: Hyperparameters,
        key: Array,
        *,
        by_item: bool = False,
    ) -> tuple[OfflineState, DataState, MetricMeans]:
        assert self.data
        normalizer = self.actor.with_acting_values(state.model.normalizer, hyperparameters)
        net = self.actor.net(Model(state.model.params, normalizer), hyperparameters)
        replay, best = self.data.refreshed(net, replay, key), state.best
        goes_on = best.steps_since < self._patience if best else True
        due = jnp.where(goes_on, self.iteration_updates, 0).astype(jnp.int32)
        with tracing_errors(self.agent):
            start = net.params, state.rules, state.updates
            (params, rules, updates), replay, metrics = self.run_updates(
                net, start, replay, key, due
            )
            if self.agent.validation_share:
                loss = self._validation_loss(net.with_params(params), replay, key)
                metrics["validation/loss"] = loss
        if best:
            best = self._updated_best(best, EarlyStopping(params, loss, due), hyperparameters)
            metrics |= {STOPPED: ~jnp.asarray(goes_on), "validation/least_loss": best.loss}
        return OfflineState(Model(params, normalizer), rules, updates, best), replay, metrics

    def examine(
        self,
        state: OfflineState,
        replay: DataState,
        rollout: Any,
        hyperparameters: Hyperparameters,
        key: Array,
        inspect: Inspect,
    ) -> Any:
        net = self.actor.net(state.model, hyperparameters)
        return self.inspect_sample(net, replay, key, inspect)

    def _validation_loss(self, net: Net, replay: DataState, key: Array) -> Array:
        """The sum of the agent's own losses on the held-out episodes."""
        net, batch = self.replay.prepared_at(net, replay, replay.held_out, key)
        losses = (batch.means(x.evaluate(net, batch).losses) for x in net.agent.phases())
        return jnp.asarray(sum(sum(x.values()) for x in losses))

    def _updated_best(
        self, best: EarlyStopping, latest: EarlyStopping, hyperparameters: Hyperparameters
    ) -> EarlyStopping:
        """`latest` if its validation loss is lower, or else `best` with the new steps counted.

        Until an add-on such as pruning is complete, `latest` always wins.
        """
        is_better = (latest.loss < best.loss) & (latest.steps_since > 0)
        if share := max(addon.ready_share for addon in self.addons):
            is_better |= hyperparameters[PROGRESS] <= share
        kept = best._replace(steps_since=best.steps_since + latest.steps_since)
        fresh = latest._replace(steps_since=jnp.int32(0))
        return EarlyStopping(*jax.tree.map(lambda x, y: jnp.where(is_better, x, y), fresh, kept))


def _best_model(state: OfflineState) -> Model:
    return state.model._replace(params=state.best.params) if state.best else state.model
