"""An agent on particular spaces: its networks, its snapshot, and acting with its carry."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from upslope.core.errors import UpslopeError, wrap_user_error
from upslope.core.interfaces import Hyperparameters
from upslope.core.leaf import Tree
from upslope.core.masks import MaskLayout
from upslope.core.prng import as_key
from upslope.core.spaces import Spaces
from upslope.core.transitions import TimeStep, first_timestep
from upslope.learning.agent import Agent
from upslope.learning.batch import BUILT_IN_FIELDS, Step
from upslope.learning.members import AXIS
from upslope.learning.net import Net
from upslope.learning.normalizers import Model
from upslope.nets.encoder import Carry, Encoder
from upslope.nets.networks import Networks

_TAKEN_NAMES = {*dir(Net), *Net.__annotations__} - {"features"}


class ActOutput(NamedTuple):
    action: Tree
    extras: dict[str, Any]
    state: Mapping[str, Any] = {}


class NetworkActor:
    """Runs the encoders for `Agent.act`, and keeps the hidden state, frames and noise around it."""

    def __init__(self, agent: Agent, spaces: Spaces) -> None:
        self.agent, self.spaces = agent, spaces
        self._initial_state = jax.tree.map(_narrowed, agent.initial_state(spaces))
        for name in self._initial_state.keys() & {*Carry._fields, "held"}:
            raise UpslopeError(f"The name {name!r} is taken. Rename it in initial_state.")
        traced: Any = {name: np.float32(0) for name in agent.traced_settings()}
        self.acting_settings: tuple[str, ...] = ()
        """The traced hyperparameters that `act` reads."""
        with tracing_errors(agent):
            self._inspect(
                jax.eval_shape(self._define, as_key(np.zeros(2, np.uint32)), traced), traced
            )

    def init_model(self, key: Array, hyperparameters: Hyperparameters, snapshot: Any) -> Model:
        """A new model, which acts like `snapshot` if there is one."""
        agent = self.agent.with_values(hyperparameters)
        params = agent.networks(self.spaces, key).params | (snapshot.params if snapshot else {})
        if self.networks.target:
            params["target"] = {name: params[name] for name in self.networks.target}
        normalizer = agent.normalizer.start(agent, self.encoder.init_statistics(), snapshot)
        return Model(params, self.with_acting_values(normalizer, hyperparameters))

    def net(self, model: Model, hyperparameters: Hyperparameters) -> Net:
        agent = self.agent.with_values(hyperparameters)
        return Net(agent, self.spaces, self.networks, *model, hyperparameters)

    def acting_net(self, snapshot: Any) -> Net:
        values = snapshot.normalizer.values_for_acting(self.agent)
        net = self.net(Model(snapshot.params, snapshot.normalizer), values)
        return dataclasses.replace(net, role="acting network")

    def snapshot(self, model: Model) -> Any:
        return model.normalizer.snapshot({x: model.params[x] for x in self.networks.acting})

    def with_acting_values(self, normalizer: Any, hyperparameters: Hyperparameters) -> Any:
        names = {*self.acting_settings, self.agent.exploration_setting}
        values = {name: jnp.asarray(x) for name, x in hyperparameters.items() if name in names}
        return normalizer.with_acting_values(self.agent, values)

    def init_carry(self, num_envs: int) -> Carry:
        state = jax.tree.map(lambda x: np.repeat(x[None], num_envs, 0), self._initial_state)
        keys = np.zeros((num_envs, 2), np.uint32) if self.agent.noise_hold_steps > 1 else None
        carry = self.encoder.init_carry(num_envs, self.networks.memory_size)
        return carry._replace(state=state, noise_key=keys)

    def greedy_carry(self, carry: Carry) -> Carry:
        """A carry without the parts that only exploration reads."""
        return carry._replace(state={x: carry.state[x] for x in self._greedy_state}, noise_key=None)

    def encode(self, net: Net, carry: Carry, timestep: TimeStep) -> tuple[Step, Array]:
        """The step that `Agent.act` is given, and the hidden state after it."""

        def reset(initial: Any, x: Array) -> Array:
            return jnp.where(timestep.first.reshape(-1, *[1] * initial.ndim), initial[None], x)

        inputs = self.encoder.acting_inputs(timestep, carry)
        encoded, memory = net.encode(inputs, carry.memory, unroll=False)
        state = jax.tree.map(reset, self._initial_state, carry.state)
        space = self.spaces.observation
        mask = self.encoder.legal(timestep.obs, timestep.mask)
        return Step(space, inputs, mask, carry.memory, encoded, state), memory

    def act(
        self, snapshot: Any, carry: Carry, timestep: TimeStep, key: Array, *, explore: bool
    ) -> tuple[Tree, Carry, dict[str, Any]]:
        net, keys = self.acting_net(snapshot), carry.noise_key
        step, memory = self.encode(net, carry, timestep)
        choose = functools.partial(self._choose, net)
        if not explore:
            output = choose(step, None)
            keys = None if keys is None else jnp.where(step.first[:, None], 0, keys)
        elif keys is None:
            output = choose(step, key)
        else:
            keys = _noise_keys(keys, step.first, key, self.agent.noise_hold_steps)
            output = _per_env(choose, step, as_key(keys))
        carry = self.encoder.next_carry(step.inputs, memory, output.action)
        carry = carry._replace(state={**step.state, **output.state}, noise_key=keys)
        return output.action, carry, output.extras

    def _choose(self, net: Net, step: Step, key: Array | None) -> ActOutput:
        net, agent = net.on_encoded(step), net.agent
        result = agent.act(net, step, None) if key is None else agent.explore(net, step, key)
        return checked_output(result, self.spaces, step)

    def _define(self, key: Array, hyperparameters: Hyperparameters) -> Any:
        """Set `networks` and `encoder`, and return a first snapshot. Runs under `eval_shape`."""
        self.networks: Networks = self.agent.with_values(hyperparameters).networks(self.spaces, key)
        if not isinstance(self.networks, Networks):
            raise UpslopeError("networks must return Networks(encoder=..., ...).")
        for name in sorted(self.networks.groups.keys() & _TAKEN_NAMES):
            raise UpslopeError(f"net.{name} is built in. Give that network another name.")
        self.encoder: Encoder = self.networks.groups["encoder"]
        self.networks.check_feature_use(type(self.agent).__name__)
        normalizer = self.agent.normalizer.start(self.agent, self.encoder.init_statistics(), None)
        return self.snapshot(Model(self.networks.params, normalizer))

    def _inspect(self, snapshot: Any, hyperparameters: Hyperparameters) -> None:
        """Trace `Agent.act`, to find what it reads and what it records."""
        mask = MaskLayout(self.spaces.action).read(None, (2,))
        timestep = first_timestep(self.spaces.observation.blank(2), mask, np)
        carry = self.init_carry(2)
        inputs = self.encoder.acting_inputs(timestep, carry._replace(frames=()))
        inputs = inputs._replace(earlier=carry.frames)
        names = set(self.networks.encoders) & set(self.networks.acting)
        encoded: Any = {x: np.zeros((2, self.networks.groups[x].size), np.float32) for x in names}
        step = Step(self.spaces.observation, inputs, mask, carry.memory, encoded)

        def act(read: Any, snapshot: Any, step: Step, key: Array | None) -> ActOutput:
            net = self.net(Model(snapshot.params, snapshot.normalizer), read[0])
            net = dataclasses.replace(net, role="acting network")
            return self._choose(net, dataclasses.replace(step, state=read[1]), key)

        read, key = (hyperparameters, carry.state), as_key(np.zeros(2, np.uint32))
        (greedy, state), _ = _inputs_used(act, read, snapshot, step, None)
        (exploring, _), output = _inputs_used(act, read, snapshot, step, key)
        self.acting_settings, self._greedy_state = tuple(sorted(greedy | exploring)), sorted(state)
        self.blank_extras = jax.tree.map(lambda x: np.zeros(x.shape[1:], x.dtype), output.extras)
        """The shapes and dtypes of what `act` records for one environment."""


def checked_output(result: Any, spaces: Spaces, step: Step) -> ActOutput:
    """What `Agent.act` returned, in the dtypes that rollouts hold."""
    if not (isinstance(result, tuple) and len(result) in (2, 3) and isinstance(result[1], dict)):
        raise UpslopeError("act must return the action and a dict of extras, as in (action, {}).")
    (action, extras, state), lead = ActOutput(*result), step.first.shape

    def conform(leaf: Any, x: Any) -> Array:
        if jnp.shape(x) != lead + leaf.shape:
            raise UpslopeError(
                f"act gave {leaf.name} the shape {jnp.shape(x)}, where {lead + leaf.shape} is "
                f"needed for {lead[0]} environments."
            )
        return jnp.asarray(x, jnp.float32 if leaf.kind == "box" else jnp.int32)

    for name in sorted(extras.keys() & BUILT_IN_FIELDS):
        raise UpslopeError(f"The batch has its own {name!r}. Give that extra of act another name.")
    for name in state.keys() - step.state.keys():
        raise UpslopeError(f"act returned the state {name!r}, which initial_state lacks.")
    for name, tree in (*extras.items(), *state.items()):
        if any(jnp.shape(x)[:1] != lead for x in jax.tree.leaves(tree)):
            raise UpslopeError(f"act's {name!r} needs a first axis with a row per environment.")
    state = {
        name: jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), tree, step.state[name])
        for name, tree in state.items()
        if tree is not step.state[name]
    }
    return ActOutput(spaces.action.map(conform, action), jax.tree.map(_narrowed, extras), state)


@contextlib.contextmanager
def tracing_errors(agent: Any) -> Iterator[None]:
    """Explain an agent's use of a traced value where Python needs a plain one."""
    try:
        yield
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise UpslopeError(
            f"{type(agent).__name__} uses a traced array in a Python branch, a shape or a NumPy "
            "call. Use jax.numpy and jnp.where; if it is a hyperparameter, you can declare it with "
            f"setting(..., traced=False).\n{wrap_user_error('It', error)}"
        ) from error


def _noise_keys(keys: Array, first: Array, key: Array, steps: int) -> Array:
    """Each environment's key for its next sample, where zeros stand for none.

    A key is dropped at the start of an episode, and otherwise with probability 1 / `steps`. That
    holds Gaussian noise, the Gumbel perturbation of a softmax, or epsilon-greedy's random action
    (Dabney et al. 2021). Each sample keeps its distribution, but is not independent of the state.
    """
    drop_key, fresh_key = jax.random.split(key)
    by_chance = jax.random.uniform(drop_key, first.shape, jnp.float32) < 1 / steps
    drops = first | by_chance | ~keys.any(axis=1)
    return jnp.where(drops[:, None], jax.random.bits(fresh_key, keys.shape, jnp.uint32), keys)


def _per_env(choose: Callable[[Step, Array], ActOutput], step: Step, keys: Array) -> ActOutput:
    """`choose` for each environment as a batch of one, with its own key."""
    outputs = jax.vmap(choose)(jax.tree.map(lambda x: x[:, None], step), keys)
    return ActOutput(*jax.tree.map(lambda x: x[:, 0], outputs))


def _inputs_used(function: Any, groups: Any, *others: Any) -> tuple[list[set[str]], Any]:
    """Which entries of each dict in `groups` a function reads, and the shapes of its result."""
    trace = jax.make_jaxpr(function, axis_env=[(AXIS, 1)], return_shape=True)
    program, shapes = trace(groups, *others)
    jaxpr = program.jaxpr
    read = {id(x) for x in (*jaxpr.outvars, *(x for eqn in jaxpr.eqns for x in eqn.invars))}
    used: list[set[str]] = [set() for _ in groups]
    for (path, _), variable in zip(jax.tree.leaves_with_path(groups), jaxpr.invars, strict=False):
        if id(variable) in read:
            used[path[0].idx].add(path[1].key)
    return used, shapes


def _narrowed(x: Any) -> Any:
    """An array with floats and 64-bit integers in the 32 bits that the replay buffer holds."""
    x = x if isinstance(x, Array) else np.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.floating):
        return x.astype(np.float32)
    return x.astype(np.int32) if x.dtype.itemsize == 8 else x
