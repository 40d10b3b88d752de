"""Ways to run agents and look inside the results."""

import contextlib
import dataclasses
import functools
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest

import upslope as up
from upslope.core.counter import Counter
from upslope.core.masks import MaskLayout
from upslope.core.prng import Stream, as_key, key_data
from upslope.core.transitions import first_timestep
from upslope.envs.spec import resolve
from upslope.inference.policy import parts_of
from upslope.learning.team import Team
from upslope.registry import build
from upslope.runners import collect_scan
from upslope.runners.base import Keys, Schedules, start_state
from upslope.runners.collect_loop import Collector
from upslope.training.run_config import RunConfig
from upslope.training.run_options import RunOptions
from upslope.training.settling import settled
from upslope.training.trainer import Trainer

FIXTURES = Path(__file__).parents[1] / "fixtures"

# Tests share these shapes wherever they can, and so share compiled programs.
SMALL = {"num_envs": 4, "rollout_steps": 16, "hidden": (16,), "epochs": 2, "minibatch_size": 32}
SMALL |= {"batch_size": 16, "updates_per_step": 0.25, "replay_capacity": 400, "warmup_steps": 32}
SMALL |= {"critic_hidden": None, "tau": 0.1, "target_period_updates": 5, "burn_in_steps": 2}
SMALL |= {"feature_size": 16, "direction_states": 64, "direction_period_steps": 256}


def small(kind=up.PPO, **changes):
    """Small settings. Those of `SMALL` that an agent does not have are left out."""
    skipped = SMALL.keys() - {field.name for field in dataclasses.fields(kind)}
    values = {name: x for name, x in {**SMALL, **changes}.items() if name not in skipped}
    return kind(**values).without_unused()


PLAIN = {
    up.SAC: {"layer_norm": False, "project_weights": False, "actor_period_updates": 1}
    | {"entropy_per_dimension": -1.0, "return_steps": 1, "learning_rate": 5e-4},
    up.DQN: {"layer_norm": False, "huber_delta": 1.0, "learning_rate": up.Linear(1e-3, 1e-4)},
}


def plain(kind, **changes):
    """`small`, with SAC's and DQN's networks and updates as simple as in their papers."""
    return small(kind, **PLAIN.get(kind, {}) | changes)


def quick_only(cases, *quick):
    """Parameters, of which all but the `quick` ones are left to `make test-slow`."""
    return [x if x in quick else pytest.param(x, marks=pytest.mark.slow) for x in cases]


def key(seed=0):
    return as_key(root(seed))


def train(agent, env, **options):
    """`up.train` without a word: short runs have seldom learned anything."""
    with quietly():
        return up.train(agent, env, **{"steps": 256, "progress": False, **options})


def resume(path, **options):
    with quietly():
        return up.resume(path, progress=False, **options)


@contextlib.contextmanager
def quietly():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Seed [0-9]+:", up.UpslopeWarning)
        yield


def weights(policy):
    return [np.asarray(leaf) for leaf in jax.tree.leaves(parts_of(policy).snapshot)]


def same_weights(one, other):
    return all(map(np.array_equal, weights(one), weights(other)))


def untimed(rows):
    return [{k: v for k, v in row.items() if not k.startswith("time/")} for row in rows]


class Learned(NamedTuple):
    agent: object
    state: object
    history: list
    settings: object


def learned(settings, env, steps, addons=(), **options):
    """Train, and keep the whole state."""
    source = resolve(env, None, None)
    plan = RunConfig(
        agent=settings, env=env, options=RunOptions(steps=steps, **options), addons=addons
    )
    plan = settled(plan, source)
    agent = build(plan.agent, source.spaces, plan.addons)
    with contextlib.closing(Trainer(plan, agent, source, source, None)) as trainer:
        trainer.begin(None)
        list(trainer.chunks(lambda: False))
    return Learned(agent, trainer.positions[0].state.agent, trainer.history, plan.agent)


def spaces_of(env):
    return resolve(env, None, None).spaces


def hyperparameters(settings):
    return Schedules.of(settings.schedules(), 1).at(np.float32(0))


def fresh(settings, spaces, *, shaken=True):
    """An agent and a state. Shaken weights make the policy depend on everything it is shown."""
    agent = build(settings.resolved(None), spaces)
    schedules = Schedules.of(settings.schedules(), 1)
    state = jax.jit(lambda root: start_state(agent, root, schedules, None).agent)(root(0))
    if not shaken:
        return agent, state
    noise = np.random.default_rng(0)
    params = jax.tree.map(
        lambda x: np.asarray(x) + noise.normal(0, 0.3, x.shape).astype(x.dtype), state.model.params
    )
    return agent, state._replace(model=state.model._replace(params=params))


def prepared(agent, model, rollout, hyperparameters):
    """`prepare_rollout`, with the net's model in its place, so that `jax.jit` can return it."""
    net, windows, metrics = agent.prepare_rollout(model, rollout, hyperparameters, key())
    return net.model, windows, metrics


def in_rollout_order(tree, shape):
    """Arrays with a value for each row of the windows, as [T, B, ...] of a rollout of `shape`."""

    def join(x):
        parts, rest = x.shape[1] // shape[1], x.shape[2:]
        rows = x.reshape(len(x), parts, shape[1], *rest).swapaxes(0, 1)
        return rows.reshape(parts * len(x), shape[1], *rest)[: shape[0]]

    return jax.tree.map(join, tree)


def rows_of(windows, shape):
    """The fields of the windows, `in_rollout_order`."""
    fields, weight = in_rollout_order((windows.fields, windows.row_weight), shape)
    return windows.replace(fields=fields, row_weight=weight, memory=windows.memory[: shape[1]])


def layers(params, x):
    """The library's hidden layers with tanh, in NumPy."""
    for layer in params:
        x = np.tanh(x @ layer["weight"] + layer["bias"])
    return x


def mlp(params, x):
    """The library's MLP, in NumPy."""
    return layers(params["hidden"], x) @ params["output"]["weight"] + params["output"]["bias"]


def root(seed):
    return key_data(seed, Stream.TRAINING)


def rollouts(agent, state, source, count, **opening):
    """Consecutive rollouts by whichever collector suits the source, with the same keys in both."""
    snapshot = agent.snapshot(state) if isinstance(agent, Team) else agent.policies(state)[0]
    keys = [Keys.of(root(0), Counter.of(i)) for i in range(count)]
    made = []
    if source.compiled:
        collect = jax.jit(functools.partial(collect_scan.collect, agent, source.compiled, snapshot))
        env_state = jax.jit(functools.partial(collect_scan.init_env_state, agent, source.compiled))(
            keys[0].init
        )
        for key in keys:
            env_state, rollout, _ = collect(env_state, key)
            made.append(jax.device_get(rollout))
        return made

    @jax.jit
    def act(key, carry, timestep, t):
        return agent.actor.act(snapshot, carry, timestep, jax.random.fold_in(key, t), explore=True)

    with contextlib.closing(source.open(agent.rollout_shape[1], **opening)) as batch:
        collector = Collector(agent, batch, seed=0)
        for key in keys:
            collected = collector.collect(functools.partial(act, key.act), lambda: False)
            made.append(jax.device_get(collected.rollout))
    return made


def timestep_of(spaces, obs):
    """A batch of observations as the start of episodes, with every action legal."""
    size = len(jax.tree.leaves(obs)[0])
    return first_timestep(obs, MaskLayout(spaces.action).read(None, (size,)), np)


def assert_trees_close(ours, theirs, tolerance=0.0):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for (path, a), b in zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(theirs), strict=True):
        assert a.dtype == b.dtype, path
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, err_msg=str(path))


def play(policy, env, sample=False):
    """The actions of one episode."""
    obs, info = env.reset(seed=0)
    policy.reset(seed=0)
    actions, reward, ended = [], 0.0, False
    while not ended:
        actions.append(policy.act(obs, mask=info.get("action_mask"), sample=sample, reward=reward))
        obs, reward, terminated, truncated, info = env.step(actions[-1])
        ended = terminated or truncated
    return actions
