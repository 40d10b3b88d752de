"""Exploration bonuses: random network distillation (RND) and the elliptical bonus (E3B)."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from upslope.addons.auxiliary_losses import Objectives
from upslope.addons.named import NamedAddon
from upslope.backend.shuffle import permutations
from upslope.config.fields import Requires, setting
from upslope.config.schedules import Linear, Scheduled, as_schedule
from upslope.core.interfaces import Params
from upslope.core.leaf import Tree
from upslope.core.transitions import Rollout
from upslope.learning.addon import Bonus, BonusAddon
from upslope.learning.batch import Batch
from upslope.learning.net import Net
from upslope.learning.normalizers import including_rewards, typical_reward
from upslope.learning.streams import scan_streams
from upslope.maths.novelty import distillation_error, elliptical_bonus, root_mean_square
from upslope.maths.running_stats import RunningMeanStd
from upslope.nets.layers import Layers, dense, init_dense, l2_normalize
from upslope.nets.preprocessing import Inputs, flat_features, flat_size

_INPUT_LIMIT = 5.0
_MINIBATCH = 128
_STORED = "episodic_bonus"
_EPISODIC = Requires("kind='episodic' or 'both'", lambda values: values["kind"] != "lifelong")


@dataclass(frozen=True, kw_only=True)
class Curiosity(NamedAddon, BonusAddon):
    """A bonus for reaching new observations, added to the rewards that an agent learns from."""

    name: ClassVar[str] = "curiosity"
    example: ClassVar[str] = "kind=episodic"
    stage: ClassVar[int] = 4

    weight: Scheduled = setting(
        Linear(0.1, 0), "Size of a typical bonus, in typical rewards.", least=0
    )
    kind: Literal["lifelong", "episodic", "both"] = setting(
        "lifelong", "New to the run (lifelong, RND), to the episode (episodic, E3B), or both."
    )
    hidden: tuple[int, ...] = setting(
        (128, 128), "Hidden layer sizes of its networks.", least=1, most=65_536
    )
    features: int = setting(64, "Outputs of its networks.", least=1, most=4_096)
    learning_rate: Scheduled = setting(1e-3, "Adam learning rate of its networks.", least=0)
    ridge: float = setting(
        0.1, "Regularizer of the episodic covariance, lambda.", above=0, needs=_EPISODIC
    )

    @property
    def stored_fields(self) -> dict[str, Any]:
        return {} if self.kind == "lifelong" else {_STORED: np.float32(0)}

    def schedules(self) -> dict[str, Linear]:
        return {
            f"curiosity/{x}": as_schedule(getattr(self, x)) for x in ("weight", "learning_rate")
        }

    def init(self, net: Net, key: Array) -> Params:
        """The group "curiosity", which no phase trains."""
        keys, trained = jax.random.split(key, 4), {}
        state: Params = {}
        if self.kind != "episodic":
            trained["predictor"], state["target"] = (self._init_network(net, x) for x in keys[:2])
        if self.kind != "lifelong":
            trained["embedding"] = self._init_network(net, keys[2])
            trained["inverse"] = self._objectives(net).init("inverse", keys[3])
            state["covariance"] = self._fresh_covariance(net.agent.rollout_shape[1])
        moments = {"bonuses": RunningMeanStd.empty(), "rewards": RunningMeanStd.empty((2,))}
        state |= {"trained": trained, "adam": optax.adam(0.0).init(trained), **moments}
        return {"curiosity": state | {"observations": _inputs(net).init()}}

    def observe(
        self, net: Net, batch: Batch, rollout: Rollout, reward: Array, shrinkage: Array, key: Array
    ) -> Bonus:
        """A rollout's bonus comes from the networks as they were before they learned from it."""
        state, stored = dict(net.params["curiosity"]), {}
        seen = state["rewards"].samples.as_float()
        state["observations"] = _inputs(net).observe(state["observations"], rollout.next_obs, seen)
        state["rewards"] = including_rewards(state["rewards"], reward, shrinkage)
        now, after = (_read(net, state, x) for x in (rollout.obs, rollout.next_obs))
        if self.kind != "lifelong":
            rows = rollout.first, *(self._embedded(state["trained"], x) for x in (now, after))
            state["covariance"], stored[_STORED] = scan_streams(
                self._episodic_step, state["covariance"], rows, rollout
            )
        novelty = self._novelty(state, after, stored)
        state["bonuses"] = state["bonuses"].including(novelty)
        bonus = _scaled(net, state, novelty)
        state, metrics = self._learned(net, state, (now, after, batch.action), key)
        metrics = {"bonus": bonus.mean(), **metrics}
        named = {f"curiosity/{name}": x for name, x in metrics.items()}
        return Bonus({"curiosity": state}, bonus, _unit(net, state), stored, named)

    def replayed(self, net: Net, batch: Batch) -> Array:
        """The lifelong factor is worked out afresh, and the episodic one was stored."""
        state = net.params["curiosity"]
        novelty = self._novelty(state, _read(net, state, batch.next_input_obs), batch.fields)
        return _scaled(net, state, novelty)

    def _novelty(self, state: Params, after: Array, stored: dict[str, Any]) -> Array:
        factors = [stored[name] for name in self.stored_fields]
        if self.kind != "episodic":
            factors.append(self._error(state["trained"], state["target"], after))
        return jnp.asarray(math.prod(factors))

    def _error(self, trained: Params, target: Params, x: Array) -> Array:
        return distillation_error(self._network(trained["predictor"], x), self._network(target, x))

    def _embedded(self, trained: Params, x: Array) -> Array:
        return l2_normalize(self._network(trained["embedding"], x))

    def _episodic_step(self, covariance: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        """An episode's first observation enters the inverse covariance, and earns nothing."""
        first, now, after = row
        _, started = elliptical_bonus(self._fresh_covariance(len(first)), now)
        bonus, covariance = elliptical_bonus(
            jnp.where(first[:, None, None], started, covariance), after
        )
        return covariance, bonus

    def _fresh_covariance(self, count: int) -> Array:
        return jnp.tile(jnp.eye(self.features, dtype=jnp.float32)[None] / self.ridge, (count, 1, 1))

    def _learned(self, net: Net, state: Params, rows: Any, key: Array) -> tuple[Params, Any]:
        """One shuffled pass over new transitions, so that novelty follows visits alone."""
        rows = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), rows)
        total = len(rows[0])
        count = -(-total // _MINIBATCH)
        order = jnp.resize(permutations(key, 1, total)[0], (count, 1, -(-total // count)))
        adam = optax.adam(net.hyperparameters["curiosity/learning_rate"])

        def loss(trained: Params, indices: Array) -> tuple[Array, dict[str, Array]]:
            now, after, action = jax.tree.map(lambda x: x[indices], rows)
            losses = {}
            if self.kind != "episodic":
                losses["distillation"] = self._error(trained, state["target"], after).mean()
            if self.kind != "lifelong":
                features = self._embedded(trained, now), self._embedded(trained, after)
                losses["inverse"] = (
                    self._objectives(net).action_loss(trained["inverse"], *features, action).mean()
                )
            return jnp.asarray(sum(losses.values())), losses

        def step(carry: tuple[Params, Any], indices: Array) -> tuple[Any, Any]:
            gradient, losses = jax.grad(loss, has_aux=True)(carry[0], indices)
            updates, adam_state = adam.update(gradient, carry[1])
            return (optax.apply_updates(carry[0], updates), adam_state), losses

        (trained, adam_state), losses = jax.lax.scan(step, (state["trained"], state["adam"]), order)
        return {**state, "trained": trained, "adam": adam_state}, jax.tree.map(jnp.mean, losses)

    def _objectives(self, net: Net) -> Objectives:
        return Objectives(self.features, _inputs(net), net.spaces.action)

    def _init_network(self, net: Net, key: Array) -> Params:
        """Its output layer is random: one of zeros would make every observation look the same."""
        layers = Layers(sum(map(flat_size, net.spaces.observation.leaves)), self.hidden, "relu")
        output = init_dense(jax.random.fold_in(key, len(self.hidden)), layers.size, self.features)
        return {"hidden": layers.init(key), "output": output}

    def _network(self, params: Params, x: Array) -> Array:
        return dense(
            params["output"], Layers(x.shape[-1], self.hidden, "relu")(params["hidden"], x)
        )


def _inputs(net: Net) -> Inputs:
    """Its networks read single frames, always standardized."""
    sets = list(net.networks.groups["encoder"].inputs.sets.values())
    return Inputs(net.spaces.observation, True, net.agent.image_layout, sets=sets)


def _read(net: Net, state: Params, obs: Tree) -> Array:
    """Observations [T, B, ...] as vectors."""
    inputs = _inputs(net)
    leaves = zip(inputs.space.leaves, inputs(state["observations"], obs), strict=True)
    parts = [
        jax.lax.collapse(x, 2) if inputs.layouts[leaf] else flat_features(leaf, x)
        for leaf, x in leaves
    ]
    return jnp.concatenate(parts, axis=-1).clip(-_INPUT_LIMIT, _INPUT_LIMIT)


def _unit(net: Net, state: Params) -> Array:
    """The typical reward. A policy that a run starts from may have seen rewards before it."""
    earlier = net.normalizer.inputs.reward_range.least
    return typical_reward(state["rewards"], jnp.where(earlier > 0, earlier, 1))


def _scaled(net: Net, state: Params, novelty: Array) -> Array:
    """A bonus in the units of the environment's rewards."""
    size = net.hyperparameters["curiosity/weight"] * _unit(net, state)
    return jnp.asarray(size * novelty / root_mean_square(state["bonuses"]))
