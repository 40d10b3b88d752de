"""Off-policy agents, and their learner: rollouts join a replay buffer that updates sample from."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from upslope.config.fields import Requires, setting, with_default
from upslope.config.schedules import Linear, Scheduled
from upslope.core.errors import UpslopeError
from upslope.core.interfaces import (
    ITEMS,
    ActorLearnerSplit,
    BuiltAgent,
    Hyperparameters,
    Inspect,
    Mean,
    MetricMeans,
    Mode,
    Params,
)
from upslope.core.named_array import NamedArray
from upslope.core.prng import standard_keys
from upslope.core.sharding import replicate, shard
from upslope.core.spaces import Spaces, Tree
from upslope.core.transitions import Rollout
from upslope.learning.acting import checked_output, tracing_errors
from upslope.learning.addon import Addon
from upslope.learning.agent import Agent
from upslope.learning.apex import ApeXSplit
from upslope.learning.base_learner import BaseLearner, Observed
from upslope.learning.batch import Batch, Step
from upslope.learning.net import Net
from upslope.learning.normalizers import Model, RewardNormalizer, clipped_reward
from upslope.learning.phase import Epochs, Phase, Replay, check_unique, only_if
from upslope.learning.replay_batches import ReplayBatches, replay_capacity, window_priorities
from upslope.learning.streams import scan_streams
from upslope.maths.return_scale import discounted_step
from upslope.nets.encoder import NEEDS_MEMORY, NetworkFactory
from upslope.nets.layers import Layers
from upslope.nets.policies import uniform_action, uniform_log_prob
from upslope.nets.residual import ResidualLayers, SphericalLayers
from upslope.replay.buffer import ReplayState
from upslope.rules.descent import Descent, adam

_MOST_ROUND_UPDATES = 16
_MOST_ROUND_NUMBERS = 2**22
_PRIORITIZED = Requires("prioritized=True", lambda values: values["prioritized"])
_NOT_SPHERICAL = Requires("body='mlp' or 'residual'", lambda x: x.get("body") != "spherical")

Body = Literal["mlp", "residual", "spherical"]
_BODIES = {"mlp": Layers, "residual": ResidualLayers, "spherical": SphericalLayers}


@dataclass(frozen=True, kw_only=True)
class OffPolicy(Agent):
    """The base of an agent that learns from a replay buffer.

    `prepare` is given each sampled batch, with `n_step_return`, `discount` and `importance`.
    """

    normalizer: ClassVar[Any] = RewardNormalizer
    worker_mode: ClassVar[Mode] = "async"
    default_num_envs: ClassVar[int] = 4
    default_rollout_size: ClassVar[int] = 16
    min_rollout_steps: ClassVar[int] = 1
    default_capacity: ClassVar[int] = 1_000_000

    hidden: tuple[int, ...] = with_default(Agent, "hidden", (256, 256))
    activation: Literal["tanh", "relu"] = with_default(Agent, "activation", "relu")
    body: Body = setting(
        "mlp", "Hidden layers: mlp, or a residual or spherical block for each size.", network=True
    )
    project_weights: bool = setting(
        False,
        "Keep each hidden unit's incoming weights at norm 1.",
        network=True,
        needs=_NOT_SPHERICAL,
    )
    scale_by_returns: bool = setting(
        False,
        "Divide rewards by the size of discounted returns, not by that of rewards.",
        network=True,
        needs=Requires("scale_rewards=True", lambda values: values["scale_rewards"]),
    )
    learning_rate: Scheduled = setting(1e-3, "Adam learning rate.", least=0)
    max_grad_norm: Scheduled | None = setting(
        None, "Gradient clipping norm; none turns it off.", above=0
    )
    huber_delta: float | None = setting(
        None, "TD error beyond which the Huber loss is linear; none is squared error.", above=0
    )
    batch_size: int = setting(
        256, "Transitions per update; with an RNN, sequences.", least=1, most=10_000_000
    )
    updates_per_step: float = setting(
        1.0, "Updates per transition (update-to-data ratio).", above=0, most=10_000, traced=False
    )
    replay_capacity: int | None = setting(None, "Replay buffer size; none is automatic.", least=1)
    warmup_steps: int = setting(
        1_000, "Random transitions before learning starts.", least=0, most=2_000_000_000
    )
    return_steps: int = setting(1, "The n of n-step returns.", least=1, most=1_000)
    prioritized: bool | None = setting(False, "Prioritized experience replay: sample by TD error.")
    priority_alpha: float = setting(
        0.6, "Exponent of the priorities.", least=0, most=1, needs=_PRIORITIZED
    )
    priority_beta: Scheduled = setting(
        0.4, "Exponent of the importance-sampling weights.", least=0, most=1, needs=_PRIORITIZED
    )
    memory_steps: int = setting(
        16,
        "Length of truncated backpropagation through time.",
        least=1,
        most=10_000,
        needs=NEEDS_MEMORY,
    )
    burn_in_steps: int = setting(
        8,
        "Burn-in steps that refresh a stored hidden state.",
        least=0,
        most=10_000,
        needs=NEEDS_MEMORY,
    )

    def layers(
        self,
        inputs: int,
        network: NetworkFactory | None = None,
        hidden: tuple[int, ...] | None = None,
    ) -> Layers:
        layers = _BODIES[self.body](**vars(super().layers(inputs, network, hidden)))
        return dataclasses.replace(layers, projected=self.project_weights)

    def huber_limit(self, net: Net) -> Any:
        """The error at which a Huber loss turns linear, or `None`. It follows `largest_reward`."""
        return None if self.huber_delta is None else self.huber_delta * net.largest_reward

    def random_action(self, net: Net, step: Step, key: Array) -> Tree:
        """The action during warm-up: by default, uniform over the legal ones."""
        return uniform_action(net.spaces.action, step.mask, key)

    def is_warming_up(self, net: Net) -> Array:
        return jnp.asarray(net.normalizer.is_warming_up)

    def explore(self, net: Net, step: Step, key: Array) -> tuple[Any, ...]:
        """`act`, but with `random_action` and its `log_prob` until warm-up is over."""
        action, extras, state = checked_output(self.act(net, step, key), net.spaces, step)
        choose = functools.partial(jnp.where, self.is_warming_up(net))
        if "log_prob" in extras:
            uniform = uniform_log_prob(net.spaces.action, step.mask)
            extras["log_prob"] = choose(uniform, extras["log_prob"])
        return jax.tree.map(choose, self.random_action(net, step, key), action), extras, state

    def td_error(self, net: Net, batch: Batch) -> Array:
        """What each row's priority is made from, with `prioritized`."""
        return jnp.asarray(net.value(batch) - batch.value_target)

    def actor_exploration(self, exploration: Array, rank: Array) -> Array:
        """The `exploration_setting` of one of Ray's actors, whose ranks run from 0 to 1."""
        return exploration

    def adam(self, learning_rate: Any = None, **options: Any) -> Descent:
        """`rules.adam` with `max_grad_norm`. A learning rate of `None` is `learning_rate`."""
        rate = self.learning_rate if learning_rate is None else learning_rate
        return adam(rate, self.max_grad_norm, **options)

    def resolved(
        self, num_envs: int | None, *, frame_stack: int = 1, observation_bytes: int = 1
    ) -> Self:
        agent = super().resolved(num_envs, frame_stack=frame_stack)
        capacity = replay_capacity(
            self.replay_capacity, self.default_capacity, observation_bytes, agent.rollout_shape
        )
        return agent.changed(replay_capacity=capacity, prioritized=bool(self.prioritized))

    def schedules(self) -> dict[str, Linear]:
        unused = () if self.prioritized else ("priority_alpha", "priority_beta")
        return {name: line for name, line in super().schedules().items() if name not in unused}

    def build(self, spaces: Spaces) -> BuiltAgent:
        return OffPolicyLearner(self, spaces)


class OffPolicyState(NamedTuple):
    model: Model
    rules: dict[str, Any]
    """The state of each phase's rule."""
    updates: Array
    """How many have been made, modulo 2**32. Only periods read it."""
    warmup_left: Array
    updates_owed: Array
    """The fraction of an update that earlier transitions have paid for."""
    returns: Array | None = None
    """With `scale_by_returns`, each environment's discounted sum of its past rewards."""


class OffPolicyLearner(BaseLearner):
    """Stores each rollout, and makes the updates that its transitions pay for."""

    agent: OffPolicy

    def __init__(self, agent: OffPolicy, spaces: Spaces) -> None:
        super().__init__(agent, spaces)
        assert agent.replay_capacity
        burn_in = agent.burn_in_steps if agent.memory else 0
        sizes = self.rollout_shape[1], agent.replay_capacity, agent.return_steps, burn_in
        self.replay = ReplayBatches(self, *sizes, prioritized=bool(agent.prioritized))
        self.batch_size = agent.batch_size
        ring = self.replay.buffer.ring
        slot = sum(x.size for x in jax.tree.leaves(self.replay.blank_slot()))
        self.round_updates = min(
            math.ceil(agent.updates_per_step * self.rollout_shape[0] * self.rollout_shape[1]),
            _MOST_ROUND_UPDATES,
            max(
                1, _MOST_ROUND_NUMBERS // (agent.batch_size * (ring.before + ring.after + 1) * slot)
            ),
        )
        """The batches that are sampled at once, and whose priorities are written back together."""

    def with_addons(self, addons: Sequence[Addon]) -> Self:
        learner = super().with_addons(addons)
        learner.replay = dataclasses.replace(self.replay, learner=learner)
        return learner

    def batch_sizes(self, hyperparameters: Hyperparameters) -> dict[str, int]:
        for phase in (x for x in self.phases(hyperparameters) if isinstance(x.batches, Epochs)):
            raise UpslopeError(
                f"The phase {phase.name!r} asks for Epochs, and an OffPolicy agent learns from "
                "its replay buffer. Leave batches out, or give it Replay."
            )
        return {"environments": self.rollout_shape[1], "samples per batch": self.batch_size}

    def actor_learner_split(self) -> ActorLearnerSplit:
        return ApeXSplit(self, self.replay)

    def init(self, key: Array, hyperparameters: Hyperparameters, snapshot: Any = None) -> Any:
        model, rules = self.init_model(key, hyperparameters, snapshot)
        warmup = jnp.int32(self.agent.warmup_steps)
        returns = (
            jnp.zeros(self.rollout_shape[1], jnp.float32) if model.normalizer.returns else None
        )
        model = _warming(model, warmup > 0)
        return OffPolicyState(model, rules, jnp.uint32(0), warmup, jnp.float32(0), returns)

    def init_replay(self) -> ReplayState:
        return self.replay.buffer.init()

    def forget(self, replay: ReplayState, transitions: int) -> ReplayState:
        return self.replay.buffer.without_newest(replay, transitions)

    def sample(
        self, net: Net, replay: ReplayState, key: Array, shape: tuple[int, ...]
    ) -> tuple[Array, Array]:
        """Indices into the buffer, and their importance weights."""
        return self.replay.buffer.draw(replay, key, shape, net.hyperparameters)

    def learn(
        self,
        state: OffPolicyState,
        replay: ReplayState,
        rollout: Rollout,
        hyperparameters: Hyperparameters,
        key: Array,
        *,
        by_item: bool = False,
    ) -> tuple[OffPolicyState, ReplayState, MetricMeans]:
        net = self.actor.net(state.model, hyperparameters)
        observed = self.observe(net, rollout, key)
        replay, indices = self.replay.add(net, replay, observed.rollout)
        model, returns = self._with_returns(observed, state.returns)
        warmup = jnp.minimum(state.warmup_left, rollout.reward.size)
        model = _warming(model, state.warmup_left > warmup)
        owed = state.updates_owed + self.agent.updates_per_step * (rollout.reward.size - warmup)
        due = jnp.floor(owed + 1e-4)  # Ten times float32's 0.1 must pay for one.
        net, start = net.with_model(model), (model.params, state.rules, state.updates)
        with tracing_errors(self.agent):
            (params, rules, updates), replay, metrics = self._run_updates(
                net, start, replay, key, due.astype(jnp.int32)
            )
        if by_item:
            metrics |= self._item_losses(net.with_params(params), replay, indices, key)
        model, left = model._replace(params=params), state.warmup_left - warmup
        state = OffPolicyState(model, rules, updates, left, owed - due, returns)
        return state, replay, metrics | observed.metrics

    def examine(
        self,
        state: OffPolicyState,
        replay: Any,
        rollout: Rollout | None,
        hyperparameters: Hyperparameters,
        key: Array,
        inspect: Inspect,
    ) -> Any:
        net = self.actor.net(state.model, hyperparameters)
        if rollout is None:
            return inspect(net, [])
        indices = self.replay.buffer.ring.draw(replay.slots, key, (self.batch_size,))
        net, batch = self.replay.prepared_at(net, replay, indices, key)
        return inspect(net, [(phase, batch) for phase in self.phases(hyperparameters)])

    def _with_returns(self, observed: Observed, returns: Array | None) -> tuple[Model, Any]:
        """The model with a rollout's discounted returns in its scale, and those at its end."""
        net, rollout = observed.net, observed.rollout
        if returns is None:
            return net.model, None
        reward = clipped_reward(net.agent, net.normalizer.inputs, observed.reward) + observed.bonus
        step = functools.partial(discounted_step, net.agent.gamma)
        rows = reward, rollout.terminated
        returns, sums = scan_streams(step, observed.shrinkage * returns, rows, rollout)
        scale = net.normalizer.returns.times(observed.shrinkage).including(sums)
        return Model(net.params, net.normalizer._replace(returns=scale)), returns

    def _run_updates(
        self, net: Net, start: Any, replay: ReplayState, key: Array, due: Array
    ) -> tuple[Any, ReplayState, MetricMeans]:
        """Make `due` updates. The count is traced, so warm-up needs no program of its own."""
        shape, buffer = (self.round_updates, self.batch_size), self.replay.buffer
        update = jax.jit(functools.partial(self._update, net))

        @jax.jit
        def sample(params: Params, replay: ReplayState, key: Array) -> tuple[Array, Batch]:
            indices, importance = self.sample(net, replay, key, shape)
            return indices, self.replay.batches(
                net.with_params(params), replay, shard(indices, 1), importance, key
            )

        def one_round(loop: tuple[Any, ...]) -> tuple[Any, ...]:
            made, carry, replay, totals = loop
            sample_key, step_key = jax.random.split(jax.random.fold_in(key, made))
            indices, batches = sample(carry[0], replay, sample_key)
            keys = jax.random.split(step_key, shape[0])

            def step(i: Array, inner: tuple[Any, ...]) -> tuple[Any, ...]:
                carry, totals, errors = inner
                carry, report, error = update(carry, *jax.tree.map(lambda x: x[i], (batches, keys)))
                return carry, jax.tree.map(jnp.add, totals, report), errors.at[i].set(error)

            count, unknown = (
                jnp.minimum(shape[0], due - made),
                jnp.full(shape, jnp.nan, jnp.float32),
            )
            carry, totals, errors = jax.lax.fori_loop(0, count, step, (carry, totals, unknown))
            replay = buffer.update_priorities(
                replay, indices, replicate(errors), net.hyperparameters
            )
            return made + count, carry, replicate(replay), totals

        batches = sample.eval_shape(start[0], replay, key)[1]
        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), batches)
        zeros = jax.tree.map(jnp.zeros_like, update.eval_shape(start, batch, key)[1])
        _, end, replay, totals = jax.lax.while_loop(
            lambda loop: loop[0] < due, one_round, (jnp.int32(0), start, replay, zeros)
        )
        check_unique([name for table in totals for name in table.labels[:-1]])
        metrics: MetricMeans = {}
        for table in totals:
            sums = table.as_dict()
            steps = sums.pop("")
            metrics |= {name: Mean(x / jnp.maximum(steps, 1), steps) for name, x in sums.items()}
        return end, replay, metrics

    def _update(
        self, net: Net, carry: Any, batch: Batch, key: Array
    ) -> tuple[Any, list[NamedArray], Any]:
        """Each phase in turn on one batch. Its metrics end with "", which is 1 if it ran."""
        prepare_key, key = jax.random.split(key)
        net, batch = self.replay.prepared(net.with_params(carry[0]), batch, prepare_key)
        priorities = window_priorities(net, batch) if self.agent.prioritized else jnp.nan
        params, rules, number = net.params, dict(carry[1]), carry[2] + 1
        reports = [NamedArray.of({**batch.metrics, "": 1.0})] if batch.metrics else []
        for index, phase in enumerate(self.phases(net.hyperparameters)):
            rule_key, loss_key = standard_keys(jax.random.fold_in(key, index), 2)
            step = functools.partial(
                _step, net, phase, batch.replace(key=loss_key), rule_key, number
            )
            due = phase.when
            if isinstance(phase.batches, Replay) and phase.batches.period > 1:
                due = (number % phase.batches.period == 0) & (True if due is None else due)
            (params, rules[phase.name]), report = only_if(due, step, (params, rules[phase.name]))
            reports.append(report)
        return replicate((params, rules, number)), reports, priorities

    def _item_losses(
        self, net: Net, replay: ReplayState, indices: Array, key: Array
    ) -> MetricMeans:
        """Each loss at each of the transitions just stored."""
        net, batch = self.replay.prepared_at(net, replay, indices, key)
        return {
            ITEMS + name: jnp.broadcast_to(items, batch.shape)[0].reshape(indices.shape)
            for phase in self.phases(net.hyperparameters)
            for name, items in phase.evaluate(net, batch).losses.items()
        }


def _warming(model: Model, is_warming_up: Array) -> Model:
    """A model that stops acting at random once warm-up is over."""
    flag = model.normalizer.is_warming_up & is_warming_up
    return model._replace(normalizer=model.normalizer._replace(is_warming_up=flag))


def _step(
    net: Net, phase: Phase, batch: Batch, key: Array, number: Array, carry: tuple[Params, Any]
) -> tuple[tuple[Params, Any], NamedArray]:
    params, rule_state, metrics = phase.step(net.with_params(carry[0]), carry[1], batch, key)
    params = phase.finish(net.with_params(params), {**metrics, "updates": number})
    return (params, rule_state), NamedArray.of({**metrics, "": 1.0})
