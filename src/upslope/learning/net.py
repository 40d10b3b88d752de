"""`Net`: an agent's networks, bound to their weights and to the running statistics."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from upslope import remat
from upslope.core.errors import UpslopeError
from upslope.core.interfaces import Hyperparameters, Params
from upslope.core.leaf import Tree
from upslope.core.spaces import Spaces
from upslope.learning.batch import Batch, MissingFieldError, Rows, Step
from upslope.learning.normalizers import Model
from upslope.nets.encoder import EncoderInput
from upslope.nets.networks import Networks

_NUMBERS_AT_ONCE = 2**22
_ACTIVATIONS_PER_UNIT = 16


@dataclass(frozen=True, eq=False)
class Net:
    """An agent's networks, bound to their parameters.

    Each is an attribute, as in `net.critic(features)`, or an item, `net["critic"]`.
    The methods that take `obs` read a batch, a step, `batch.next`, or raw observations shaped like
    the batch's own. In a loss, the default is the loss's batch.
    """

    agent: Any
    """The agent, with the current values of its hyperparameters."""
    spaces: Spaces
    networks: Networks
    params: Params
    """The weights, by group."""
    normalizer: Any
    hyperparameters: Hyperparameters = field(default_factory=dict)
    default_rows: Any = None
    encoded_steps: tuple[Step, ...] = ()
    """Steps whose `encoded` came from these very weights."""
    rescale: Any = None
    """If `prepare` rescaled the critic: a pytree that does the same to another model."""
    role: str = "network"

    def __getitem__(self, name: str) -> Any:
        if name not in self.params:
            raise MissingFieldError(
                f"There is no {self.role} {name!r}, only: {', '.join(self.params)}. "
                + _HINTS[self.role] * (name in self.networks.groups)
            )
        return self.networks.bind(name, self.params[name])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "params" not in vars(self):
            raise AttributeError(name)
        return self[name]

    @property
    def target(self) -> "Net":
        """The same interface on the target networks."""
        net = self.with_params(self.params.get("target", {}))
        return dataclasses.replace(net, role="target network")

    def features(self, obs: Any = None, *, encoder: str = "encoder") -> Array:
        """The encoder's output [T, B, n], after normalization, frame stacking and any RNN."""
        rows = self._rows(obs)
        if any(rows is step for step in self.encoded_steps):
            return jnp.asarray(rows.encoded[encoder])
        return jnp.asarray(rows.encode(self[encoder], self.normalizer.network_inputs))

    def policy(self, obs: Any = None, mask: Array | None = None) -> Any:
        """The distribution over actions, with `mode`, `sample`, `log_prob` and `kl`."""
        rows = self._rows(obs)
        if mask is not None and not isinstance(rows, Batch):
            raise UpslopeError("mask goes with a batch or raw observations; a step has its own.")
        rows = rows if mask is None else rows.add(mask=mask)
        return self._heads(self.agent.policy, rows)

    def value(self, obs: Any = None) -> Array:
        """V(s) [T, B]; or for an agent of action values, Q at the batch's action."""
        return jnp.asarray(self._heads(self.agent.value, self._rows(obs)))

    def policy_and_value(self, obs: Any = None) -> tuple[Any, Array]:
        """`policy` and `value`, from one pass through the encoder."""

        def both(net: Net, step: Step) -> tuple[Any, Array]:
            return net.policy(step), net.value(step)

        rows = self._rows(obs)
        return self._apply(both, rows) if isinstance(rows, Batch) else both(self, rows)

    def q_value(self, action: Tree, obs: Any = None) -> Array:
        """Q(s, a) [T, B] at any action, by the first critic."""
        return jnp.asarray(self.agent.q_value(self, self._rows(obs), action))

    def q_values(self, obs: Any = None) -> Array:
        """Q(s, a) for every discrete action, [T, B, actions]."""
        return jnp.asarray(self.agent.q_values(self, self._rows(obs)))

    @property
    def largest_reward(self) -> Any:
        """The size of the largest scaled reward that recurs, and at least 1.

        A Huber loss is scaled by it, as such a reward would otherwise count for less.
        """
        if not self.agent.scale_rewards:
            return 1
        recurring = self.normalizer.inputs.reward_range.recurring
        return jnp.maximum(self.normalizer.scale_reward(self.agent, recurring), 1)

    def unscale_value(self, value: Array) -> Array:
        """A critic's output in the units of the environment's rewards."""
        return jnp.asarray(self.normalizer.unscale_value(self.agent, value))

    def replace(self, **groups: Any) -> "Net":
        """A copy with other values for some groups, each in the form that `Networks` took."""
        for name in groups:
            self[name]
        changed = {name: self.networks.params_of(name, x) for name, x in groups.items()}
        return self.with_params({**self.params, **changed})

    def update_target(self, tau: Any) -> "Net":
        """A Polyak step of every target network. A `tau` of 1 or true copies the weights."""
        if not (target := self.params.get("target")):
            raise UpslopeError(f"There are no target networks. {_HINTS['target network']}")
        online = {name: self.params[name] for name in target}
        target = optax.incremental_update(online, target, jnp.asarray(tau, jnp.float32))
        return self.with_params({**self.params, "target": target})

    def with_params(self, params: Params) -> "Net":
        return dataclasses.replace(self, params=params, encoded_steps=())

    def with_model(self, model: Model) -> "Net":
        return dataclasses.replace(self.with_params(model.params), normalizer=model.normalizer)

    @property
    def model(self) -> Model:
        return Model(self.params, self.normalizer)

    def on(self, rows: Rows) -> "Net":
        """A copy whose methods read these rows by default."""
        return dataclasses.replace(self, default_rows=rows)

    def on_encoded(self, *steps: Step) -> "Net":
        """Like `on`, for steps that it has encoded itself."""
        return dataclasses.replace(self, default_rows=steps[0], encoded_steps=steps)

    def encode(
        self, inputs: EncoderInput, memory: Array, *, unroll: bool
    ) -> tuple[dict[str, Array], Array]:
        """The features of every encoder in `params`, and their hidden states afterwards."""
        encoded, states = {}, []
        for name in (x for x in self.networks.encoders if x in self.params):
            encoder = self[name]
            encoded[name], state = (encoder.unroll if unroll else encoder.step)(
                self.normalizer.network_inputs, inputs, encoder.own_memory(memory)
            )
            states.append(state)
        return encoded, jnp.concatenate(states, axis=-1)

    def scan(self, function: Callable[["Net", Step, Step], Any], batch: Batch) -> Any:
        """`function(net, step, next_step)` at every row of a rollout, in bounded memory.

        A rollout of images, or a long one with an RNN, is read a part at a time.
        """
        steps, encoder = batch.shape[0], self["encoder"]
        numbers = encoder.frame_stack * sum(x.size for x in jax.tree.leaves(batch.inputs.obs))
        per_step = numbers // steps + _ACTIVATIONS_PER_UNIT * batch.memory.size
        longest = min(steps, max(1, _NUMBERS_AT_ONCE // per_step))
        length = next(n for n in range(longest, 0, -1) if steps % n == 0)

        def read(memory: Array, part: tuple[Any, ...]) -> tuple[Array, Any]:
            inputs, mask, action, next_inputs, next_mask = part
            encoded, after = self.encode(inputs, memory, unroll=True)
            before = jnp.concatenate([memory[None], after[:-1]])
            step = Step(batch.space, inputs, mask, before, encoded, action=action)
            next_encoded, _ = self.encode(next_inputs, after, unroll=False)
            next_step = Step(batch.space, next_inputs, next_mask, after, next_encoded)
            return after[-1], function(self.on_encoded(step, next_step), step, next_step)

        whole = batch.inputs, batch.mask, batch.action, batch.next_inputs(encoder), batch.next_mask
        parts = jax.tree.map(lambda x: x.reshape(steps // length, length, *x.shape[1:]), whole)
        results = jax.lax.scan(read, batch.memory, parts)[1]
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), results)

    def _heads(self, function: Callable[["Net", Any], Any], rows: Any) -> Any:
        is_looped = isinstance(rows, Batch) and self.agent.remat and self.agent.memory
        return self._apply(function, rows) if is_looped else function(self, rows)

    def _apply(self, function: Callable[["Net", Step], Any], batch: Batch) -> Any:
        """A function of the heads, with each encoder run once."""

        def run(memory: Array, row: tuple[Any, ...], unroll: bool = False) -> tuple[Array, Any]:
            inputs, mask, action, fields = row
            encoded, after = self.encode(inputs, memory, unroll=unroll)
            before = jnp.concatenate([memory[None], after[:-1]]) if unroll else memory
            step = Step(batch.space, inputs, mask, before, encoded, action=action, fields=fields)
            return after, function(self.on_encoded(step), step)

        per_row = {
            name: tree
            for name, tree in batch.fields.items()
            if all(jnp.shape(x)[:2] == batch.shape for x in jax.tree.leaves(tree))
        }
        rows = batch.inputs, batch.mask, batch.action, per_row
        if not (self.agent.remat and self.agent.memory):
            return run(batch.memory, rows, unroll=True)[1]
        # The heads go inside the loop too, or their activations would still grow with T.
        return remat.scan(run, batch.memory, rows, self.agent.remat)[1]

    def _rows(self, obs: Any) -> Any:
        if isinstance(obs, Rows):
            return obs
        if self.default_rows is None or not (obs is None or isinstance(self.default_rows, Batch)):
            raise UpslopeError("Give the networks a batch, a step or batch.next to read.")
        return self.default_rows if obs is None else self.default_rows.add(obs=obs)


_HINTS = {
    "network": "",
    "target network": "List the networks that need one in Networks(target=...).",
    "acting network": "List what act reads in Networks(acting=...).",
}
