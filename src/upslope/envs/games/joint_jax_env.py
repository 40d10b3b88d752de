"""A `JaxGame` as one `JaxEnv`, in the form that `core/game.py` describes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from upslope.core.errors import UpslopeError, wrap_user_error
from upslope.core.game import DECISIONS, INFO, OBSERVATION, RETURN, STATE
from upslope.core.leaf import Leaf
from upslope.core.masks import MaskLayout, mask_in
from upslope.core.spaces import Space
from upslope.envs.games.lineup import Seating
from upslope.envs.jax_env import JaxEnv
from upslope.envs.jax_vector import as_scalar, numbers_in_traced, unpack_values


class _State(NamedTuple):
    game: Any
    acts: Array
    has_ended: Array
    rewards: Array
    """Since each agent's last decision."""
    totals: Array
    decisions: Array
    moves: Array
    chosen: dict[str, Any]
    """The next action of each fixed agent."""
    carries: dict[str, Any]
    observations: dict[str, Any]
    """The learning agents', which stay as they were when an agent ended."""


class JointJaxEnv(JaxEnv):
    """A `JaxGame` as one environment, with the same observations and rules as `JointEnv`."""

    def __init__(self, env: Any, seating: Seating) -> None:
        self._env, self._seating, self._names = env, seating, seating.game.agents
        self.observation_space, self.action_space = (x.gym for x in seating.spaces)
        self._layouts = seating.mask_layouts()
        whole: Any = self.observation_space
        self._own_spaces = {
            x: Space(y, f"the observation of {x}") for x, y in whole[OBSERVATION].spaces.items()
        }
        self._has_state = any(leaf.path[0] == STATE for leaf in seating.spaces.observation.leaves)

    def reset(self, key: Array) -> tuple[Any, Any, dict[str, Any]]:
        key, players_key = jax.random.split(key)
        game, observations, infos = unpack_values(
            self._env.reset(key), "state", "observations", "infos"
        )
        zeros, no = jnp.zeros(len(self._names), jnp.float32), jnp.zeros(len(self._names), bool)
        players = self._seating.players
        carries = {name: x.source.init_carry(1) for name, x in players.items() if x.is_policy}
        state = _State(game, no, no, zeros, zeros, zeros, jnp.int32(0), {}, carries, {})
        return self._read(players_key, state, observations, infos, jnp.stack([no, no]))

    def step(
        self, key: Array, state: _State, action: Any
    ) -> tuple[Any, Any, Any, Any, Any, dict[str, Any]]:
        key, players_key = jax.random.split(key)
        actions = action | state.chosen
        actions = {x: actions[y] for x, y in zip(self._seating.ids, self._names, strict=True)}
        game, observations, rewards, terminations, truncations, infos = unpack_values(
            self._env.step(key, state.game, actions),
            *("state", "observations", "rewards", "terminations", "truncations", "infos"),
        )
        paid = jnp.where(state.has_ended, 0, self._column(rewards, "reward", jnp.float32))
        flags = {"termination": terminations, "truncation": truncations}
        ends = jnp.stack([self._column(x, name, bool) for name, x in flags.items()])
        ends &= ~state.has_ended[None]
        state = state._replace(
            game=game,
            has_ended=state.has_ended | ends.any(axis=0),
            rewards=jnp.where(state.acts, 0, state.rewards) + paid,
            totals=state.totals + paid,
            decisions=state.decisions + state.acts,
            moves=state.moves + 1,
        )
        state, obs, info = self._read(players_key, state, observations, infos, ends)
        is_over, is_truncated = state.has_ended.all(), state.has_ended.all() & ends[1].any()
        reward = paid[jnp.array(self._seating.scored)].mean()
        return state, obs, reward, is_over & ~is_truncated, is_truncated, info

    def _read(
        self, key: Array, state: _State, observations: Any, infos: Any, ends: Array
    ) -> tuple[_State, Any, dict[str, Any]]:
        """The state with the fixed agents' next actions, the joint observation, and the info."""
        turns = self._column(self._env.to_act(state.game), "to_act", bool)
        state = state._replace(acts=turns & ~state.has_ended)
        observations = self._by_name(observations, "observation")
        infos = self._by_name(infos or dict.fromkeys(self._seating.ids), "info")
        masks, faults, chosen, carries = dict.fromkeys(self._names), {}, {}, {}
        for i, (name, layout) in enumerate(self._layouts.items()):
            try:
                flat = layout.read(given := mask_in(infos[name], observations[name]), xp=jnp)
            except UpslopeError as error:
                raise UpslopeError(f"{name}: {error}") from None
            if layout.size:  # An empty mask is a fault only for one who must act on it.
                flat |= ~state.acts[i] & layout.nothing_legal(flat, jnp).any()
            if name in self._seating.players:
                own_key, obs = jax.random.fold_in(key, i), observations[name]
                chosen[name], carries[name], is_legal = self._fixed_action(
                    own_key, state, i, obs, flat
                )
                faults[name] = (state.acts[i] & ~is_legal).astype(jnp.int32)[None]
            elif given is not None:
                masks[name] = layout.nested(flat)
        is_gone = dict(zip(self._names, state.has_ended & ~ends.any(axis=0), strict=True))
        kept = {x: y.map(_as_array, observations[x]) for x, y in self._own_spaces.items()}
        kept |= {x: _where(is_gone[x], y, kept[x]) for x, y in state.observations.items()}
        numbers = {
            name: {
                x: jnp.where(is_gone[name], jnp.nan, y) for x, y in numbers_in_traced(own).items()
            }
            for name, own in infos.items()
        }
        flags = jnp.stack([state.acts, state.decisions > 0, *ends])
        global_state = self._env.global_state(state.game) if self._has_state else None
        obs = self._seating.game.observation(
            kept, state.rewards, flags, state.totals, faults, global_state
        )
        info = {
            RETURN: dict(zip(self._names, state.totals, strict=True)),
            DECISIONS: dict(zip(self._names, state.decisions, strict=True)),
            INFO: numbers,
            "action_mask": masks if any(x.was_given for x in self._layouts.values()) else None,
        }
        carries = {name: x for name, x in carries.items() if name in state.carries}
        return state._replace(chosen=chosen, carries=carries, observations=kept), obs, info

    def _fixed_action(
        self, key: Array, state: _State, i: int, obs: Any, mask: Array
    ) -> tuple[Any, ...]:
        """A fixed agent's action, its carry, and whether the action is legal."""
        name, (key, sample_key) = self._names[i], jax.random.split(key)
        player, layout, carry = self._seating.players[name], self._layouts[name], None
        keys, space = iter(jax.random.split(key, len(layout.action.leaves))), layout.action
        drawn = layout.drawn(2.0 * mask[None], lambda x: jax.random.uniform(next(keys), x), jnp)
        action = random = jax.tree.map(lambda x: x[0], space.to_env(drawn, jnp))
        try:
            if player.is_policy:
                batch = jax.tree.map(lambda x: jnp.asarray(x)[None], (obs, layout.nested(mask)))
                actions, carry = player.source.step(
                    state.carries[name],
                    batch[0],
                    state.decisions[i, None] == 0,
                    mask=batch[1] if layout.size else True,
                    reward=state.rewards[i, None],
                    key=sample_key if player.sample else None,
                )
                action = jax.tree.map(lambda x: x[0], actions)
                carry = _where(state.acts[i], carry, state.carries[name])
            elif callable(player.source):
                action = space.map(
                    lambda _, x, like: jnp.asarray(x, like.dtype).reshape(like.shape),
                    *(player.source(obs), random),
                )
        except Exception as error:
            who = f"The player of {name}, which in a compiled game is traced by JAX,"
            raise UpslopeError(str(wrap_user_error(who, error))) from error
        action = _where(state.moves < self._seating.opening_moves, random, action)
        return action, carry, _is_legal(layout, mask, action)

    def _by_name(self, values: Any, what: str) -> dict[str, Any]:
        for agent in self._seating.ids:
            if not isinstance(values, Mapping) or agent not in values:
                raise UpslopeError(f"the {what} of {agent} is missing. Give a dict of all agents.")
        return {x: values[y] for x, y in zip(self._names, self._seating.ids, strict=True)}

    def _column(self, values: Any, what: str, dtype: Any) -> Array:
        named = self._by_name(values, what).items()
        return jnp.stack([as_scalar(x, dtype, f"the {what} of {name}") for name, x in named])


def _as_array(leaf: Leaf, value: Any) -> Array:
    leaf.check_shape((array := jnp.asarray(value)).shape)
    return array.reshape(leaf.shape)


def _where(condition: Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), new, old)


def _is_legal(layout: MaskLayout, mask: Array, action: Any) -> Array:
    """Whether an action, in the environment's units, is among the choices that the mask allows.

    Unlike `MaskLayout.rules_out`, it can be traced, and takes choices outside the space.
    """
    flags = [jnp.bool(True)]
    for leaf, span in layout.slices.items():
        counts = leaf.counts.ravel()
        index = leaf.pick(action).ravel() - leaf.low.ravel()
        is_allowed = mask[span.start + counts.cumsum() - counts + index.clip(0, counts - 1)]
        flags.append((is_allowed & (index >= 0) & (index < counts)).all())
    return jnp.stack(flags).all()
