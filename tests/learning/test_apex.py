"""Ape-X's actors and their learner, called in turn without Ray."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import upslope as up
from tests.learning.test_remote_gradients import SOURCE, columns, one_worker
from tests.support import drive, probes
from upslope.envs.spec import resolve
from upslope.learning.replay_batches import PRIORITY, from_actor, window_priorities
from upslope.runners.ray.config import Layout
from upslope.runners.ray.rollout_worker import RolloutWorker, WorkerConfig


@pytest.mark.parametrize("workers", [1, 8])
def test_ape_xs_ladder(workers):
    settings = drive.small(up.DQN, num_envs=8).for_lagging_workers()
    source = resolve(probes.Constant, None, None)
    agent, state = drive.fresh(settings, source.spaces)
    config, split = (
        WorkerConfig(lambda: agent, source, None, Layout("async", workers), 0, 0),
        agent.actor_learner_split(),
    )
    ranks = [RolloutWorker(config, worker, 0).rank for worker in range(workers)]
    rates = [
        split.acting(split.weights_for_actor(state), None, x).normalizer.exploration for x in ranks
    ]
    np.testing.assert_allclose(rates, 0.4 ** np.arange(1, workers + 1), rtol=1e-5)
    assert rates[-1] == pytest.approx(0.00065536 if workers == 8 else 0.4, rel=1e-5)


@pytest.mark.slow
def test_an_actors_errors_are_the_learners_but_where_a_sum_is_cut():
    changes = {"return_steps": 3, "frame_stack": 3, "scale_rewards": False, "prioritized": True}
    settings = drive.small(up.DQN, normalize_observations=False, **changes)
    agent, state = drive.fresh(settings, SOURCE.spaces)
    rollouts, hyperparameters = (
        drive.rollouts(agent, state, SOURCE, 4),
        drive.hyperparameters(settings),
    )
    split, replay, sent, places = agent.actor_learner_split(), agent.init_replay(), [], []
    weights = split.weights_for_actor(state._replace(updates=1))
    worker, report = split.init_worker(weights, jnp.arange(4)), jax.jit(split.report)
    net = agent.actor.net(state.model, hyperparameters)
    add = jax.jit(functools.partial(agent.replay.add, net))
    for rollout in rollouts:
        worker, reported, _ = report(weights, worker, rollout, hyperparameters, drive.key())
        replay, indices = add(replay, rollout)
        sent, places = [*sent, reported.extras[PRIORITY]], [*places, indices]
    errors = jax.jit(
        lambda x: window_priorities(*agent.replay.prepared_at(net, x, places[2], drive.key()))
    )(replay).reshape(16, 4)
    np.testing.assert_allclose(sent[2][:-2], errors[:-2], rtol=1e-4, atol=1e-5)
    assert not np.allclose(sent[2][-2:], errors[-2:], atol=1e-3)


@pytest.mark.slow
def test_first_priorities_are_the_actors_errors():
    settings = drive.small(
        up.DQN, prioritized=True, return_steps=1, double=False, dueling=False, warmup_steps=999
    )
    agent, state = drive.fresh(settings, SOURCE.spaces)
    (rollout,), hyperparameters = (
        drive.rollouts(agent, state, SOURCE, 1),
        drive.hyperparameters(settings),
    )
    worker = agent.actor_learner_split().init_worker(
        agent.actor_learner_split().weights_for_actor(state), jnp.arange(4)
    )
    run = jax.jit(functools.partial(one_worker, agent, hyperparameters))
    unlearned = run(state, agent.init_replay(), worker, rollout)[1]
    assert set(np.unique(unlearned.priorities.sums[0])) == {0, 1}
    replay = run(state._replace(updates=state.updates + 1), agent.init_replay(), worker, rollout)[1]

    @jax.jit
    def tables(model):
        net = agent.observe(agent.actor.net(model, hyperparameters), rollout, drive.key()).net
        batch = agent.rollout_batch(rollout)
        _, indices = agent.replay.add(net, agent.init_replay(), rollout)
        values = net.q_values(batch), net.target.q_values(batch.next)
        return *values, net.normalizer.reward_size, indices

    values, next_values, reward_size, indices = jax.device_get(tables(state.model))
    actions = agent.actor.networks.groups["q"].actions
    taken = np.take_along_axis(values, np.asarray(actions.flat(rollout.action))[..., None], 2)
    best = np.where(actions.legal(rollout.next_mask), next_values, -np.inf).max(-1)
    errors = taken[..., 0] - rollout.reward / reward_size - 0.99 * ~rollout.terminated * best
    masses = np.asarray(replay.priorities.sums[0]).ravel()
    np.testing.assert_allclose(masses[indices], (abs(errors) + 1e-6) ** 0.6, rtol=1e-3)
    assert np.count_nonzero(masses) == 64


def test_columns_that_arrive_in_any_order_join_their_own_streams():
    settings = drive.small(up.DQN, frame_stack=2)
    agent, state = drive.fresh(settings, SOURCE.spaces)
    rollouts, net = drive.rollouts(agent, state, SOURCE, 2), agent.actor.net(state.model, {})
    rollouts[0] = rollouts[0]._replace(truncated=rollouts[0].truncated | (np.arange(4) == 2))
    add = jax.jit(lambda replay, rollout: agent.replay.add(net, replay, rollout)[0])
    in_step = functools.reduce(add, rollouts, agent.init_replay())
    replay = agent.init_replay()
    for picks in (np.array([2, 3]), np.array([1, 0])):  # Each worker is two rollouts ahead in turn.
        one, two = (from_actor(columns(x, picks), picks) for x in rollouts)
        rows = jax.tree.map(
            lambda *x: np.concatenate(x, 1), *(x._replace(carry=None) for x in (one, two))
        )
        carry = jax.tree.map(lambda *x: np.concatenate(x), one.carry, two.carry)
        replay = add(replay, rows._replace(carry=carry))
    drive.assert_trees_close(replay, in_step)
