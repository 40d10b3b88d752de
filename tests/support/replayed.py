"""One hand-made rollout through an off-policy agent, for comparison with NumPy."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from gymnasium import spaces

from tests.support import drive
from upslope.core.spaces import Spaces
from upslope.core.transitions import Rollout, StepResult, TimeStep

OBSERVATION, CHOICES, BOX = spaces.Box(-9, 9, (3,)), spaces.Discrete(4), spaces.Box(-1, 1, (2,))
MIXED = spaces.Dict(box=BOX, choice=CHOICES)
RAW = {"activation": "tanh", "normalize_observations": False, "scale_rewards": False}
RAW |= {"gamma": 0.9, "return_steps": 1, "hidden": (8, 8), "warmup_steps": 0}
T, B = 16, 4
IMPORTANCE = np.linspace(0.2, 1, T * B, dtype=np.float32)
close = functools.partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-5)


def made_up(agent, action_space):
    """A rollout with both endings, and masks of which a terminal one is empty."""
    random = np.random.default_rng(1)
    terminated, truncated = random.random((2, T, B)) < 0.15
    ended = (terminated | truncated)[..., None]
    obs, final = np.float32(random.normal(size=(2, T + 1, B, 3)))
    mask, final_mask = random.random((2, T + 1, B, 4 * (action_space is not BOX))) < 0.6
    mask[..., :1] = final_mask[..., :1] = True
    final_mask[1:][terminated] = False
    action = np.float32(random.uniform(-1, 1, (T, B, 2)))
    if action_space is not BOX:
        choice = np.int32((random.random((T, B, 4)) * mask[:-1]).argmax(-1))
        action = choice if action_space is CHOICES else {"box": action, "choice": choice}
    first, reward = np.vstack([np.ones(B, bool), ended[:-1, :, 0]]), np.float32(obs[1:, :, 0] * 2)
    later = np.where(ended, final[1:], obs[1:]), np.where(ended, final_mask[1:], mask[1:])
    timestep, step_result = (
        TimeStep(obs[:-1], mask[:-1], first, 0 * reward),
        StepResult(reward, terminated, truncated, *later),
    )
    return Rollout.of((timestep, action, {}, step_result), agent.actor.init_carry(B))


def replayed(agent, net, rollout, importance=1.0):
    """Where a rollout's rows are stored, and the prepared batch of the windows that start there."""
    replay, indices = agent.replay.add(net, agent.init_replay(), rollout)
    windows = agent.replay.buffer.ring.windows(replay.slots, indices.ravel())
    batch = agent.replay.batch(net, windows, importance)
    return indices, agent.replay.prepared(net, batch, drive.key())[1]


class Seen(NamedTuple):
    params: dict
    rows: Rollout
    target: np.ndarray
    losses: dict
    errors: np.ndarray
    state: dict

    def bootstrapped(self, later):
        return self.rows.reward + 0.9 * ~self.rows.terminated * later


def seen(kind, action_space, edit=None, **changes):
    """What an update would work out for every transition of a rollout, as flat rows."""
    settings = drive.plain(kind, **RAW | changes)
    agent, state = drive.fresh(settings, Spaces.of(OBSERVATION, action_space))
    rollout, hyperparameters, model = (
        made_up(agent, action_space),
        drive.hyperparameters(settings),
        state.model,
    )
    if edit:
        edit(model.params, rollout)

    @jax.jit
    def look(model):
        net, losses, state = agent.actor.net(model, hyperparameters), {}, {}
        _, batch = replayed(agent, net, rollout, IMPORTANCE[None])
        for phase in agent.phases(hyperparameters):
            output = phase.evaluate(net, batch)
            losses |= output.losses
            state |= {name: x.params for name, x in output.state.items()}
        results = batch.value_target, losses, net.agent.td_error(net, batch)
        return *jax.tree.map(lambda x: x[0] if x.ndim else x, results), state

    rows = jax.tree.map(lambda x: x.reshape(T * B, *x.shape[2:]), rollout._replace(carry=None))
    return Seen(model.params, rows, *jax.device_get(look(model)))


def q_table(params, obs, atoms=1):
    trunk = drive.layers(params["trunk"], obs)
    table = drive.mlp(params["actions"], trunk).reshape(*obs.shape[:-1], 4, atoms)
    if "state" in params:
        table += drive.mlp(params["state"], trunk)[..., None, :] - table.mean(-2, keepdims=True)
    return table


def taken(table, actions):
    return table[np.arange(len(table)), actions]


def best(values, mask):
    return np.where(mask, values, -np.inf).argmax(-1)


def critic(params, obs, action):
    return drive.mlp(params, np.concatenate([obs, action], -1))[:, 0]


def moved(before, after):
    pairs = {name: map(jax.tree.leaves, (before[name], after[name])) for name in before}
    return {name for name, pair in pairs.items() if not all(map(np.array_equal, *pair))}


def updates(kind, action_space, count, **changes):
    """The states before and after each of `count` single updates."""
    settings = drive.plain(kind, **RAW | {"updates_per_step": 1 / (T * B)} | changes)
    agent, state = drive.fresh(settings, Spaces.of(OBSERVATION, action_space))
    rollout, learn = made_up(agent, action_space), jax.jit(agent.learn)
    states, replay = [state], agent.init_replay()
    for _ in range(count):
        state, replay, _ = learn(
            state, replay, rollout, drive.hyperparameters(settings), drive.key()
        )
        states.append(jax.device_get(state))
    return states
