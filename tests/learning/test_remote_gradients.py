"""Gradient workers and their learner, called in turn without Ray, beside a single process."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import upslope as up
from tests.support import drive, probes
from upslope.envs.spec import resolve
from upslope.registry import all_schedules, build
from upslope.rules import pruned, trust_region
from upslope.runners.base import Schedules
from upslope.runners.ray.config import Layout
from upslope.runners.ray.rollout_worker import Request, RolloutWorker, WorkerConfig

SOURCE = resolve(probes.fitted(probes.JaxTrack, "choices"), None, None)


def columns(rollout, picks):
    rows = jax.tree.map(lambda x: x[:, picks], rollout._replace(carry=None))
    return rows._replace(carry=jax.tree.map(lambda x: x[picks], rollout.carry))


def one_worker(agent, hyperparameters, state, replay, worker, rollout):
    split, key = agent.actor_learner_split(), drive.key()
    weights = split.weights_for_actor(state)
    acting = split.acting(weights, worker, 0)
    worker, rollout, push = split.report(weights, worker, rollout, hyperparameters, key)
    state, pushed = split.pushed(state, rollout, push, hyperparameters, key)
    state, replay, metrics = split.learner.learn(state, replay, rollout, hyperparameters, key)
    return state, replay, worker, pushed | metrics, acting


FUSED = up.Auxiliary(forward=1, fuse="bisector")
PUSHERS = {
    "a3c": (up.A3C, {"gradient_workers": 1, "memory": "gru"}, []),
    "fused": (up.A3C, {"gradient_workers": 1}, [FUSED, up.Prune(threshold=0.05, start_share=0)]),
    "option-critic": (up.OptionCritic, {"pull_period_rollouts": 2}, []),
    "eigenoption-critic": (  # One batch from replay, so that no shuffle tells the two apart.
        up.EigenoptionCritic,
        {"pull_period_rollouts": 2, "updates_per_step": 1 / 64},
        [],
    ),
}


@pytest.mark.integration
@pytest.mark.parametrize("name", drive.quick_only(PUSHERS, "a3c"))
def test_one_worker_that_sends_gradients_is_the_plain_learner(name):
    kind, changes, addons = PUSHERS[name]
    settings = drive.small(kind, **changes).resolved(None)
    agent = build(settings, SOURCE.spaces, addons)
    hyperparameters = Schedules.of(all_schedules(settings, addons), 10).at(np.float32(1))
    whole = cut = jax.jit(agent.init)(drive.key(), hyperparameters)
    replays = [agent.init_replay()] * 2
    worker = agent.actor_learner_split().init_worker(cut.model, jnp.arange(4))
    learn, remote = (
        jax.jit(agent.learn),
        jax.jit(functools.partial(one_worker, agent, hyperparameters)),
    )
    for rollout in drive.rollouts(agent, whole, SOURCE, 4):
        acted = agent.snapshot(whole)
        whole, replays[0], metrics = learn(whole, replays[0], rollout, hyperparameters, drive.key())
        cut, replays[1], worker, pushed, acting = remote(cut, replays[1], worker, rollout)
        drive.assert_trees_close((cut.model, acting), (whole.model, acted), 2e-4)
        drive.assert_trees_close(pushed, metrics, 2e-3)


@pytest.mark.integration
def test_a_stale_gradient_is_applied_where_the_shared_weights_have_got_to():
    settings = drive.small(up.A3C, gradient_workers=2, scale_rewards=False)
    plain, state = drive.fresh(settings, SOURCE.spaces)
    agent, hyperparameters = (
        plain.with_addons([up.UseRule("main", optax.sgd(0.1))]),
        drive.hyperparameters(settings),
    )
    state = jax.jit(agent.init)(drive.key(), hyperparameters)._replace(model=state.model)
    rollout = columns(drive.rollouts(agent, state, SOURCE, 1)[0], slice(2))
    split = agent.actor_learner_split()

    @jax.jit
    def push_twice(state):
        worker = split.init_worker(state.model, jnp.arange(2))
        _, sent, push = split.report(state.model, worker, rollout, hyperparameters, drive.key())
        for _ in range(2):
            state = split.pushed(state, sent, push, hyperparameters, drive.key())[0]
        return state.model.params

    @jax.jit
    def by_hand(model):
        net, batch, _ = agent.prepare_rollout(model, rollout, hyperparameters, drive.key())
        (phase,) = agent.phases(hyperparameters)

        def total(params):
            return sum(phase.evaluate(net.with_params(params), batch).losses.values()).sum() / 2

        return jax.tree.map(lambda x, g: x - 0.2 * g, net.params, jax.grad(total)(net.params))

    drive.assert_trees_close(push_twice(state), by_hand(state.model), 1e-4)


@pytest.mark.integration
def test_many_workers_who_all_started_from_a_new_critic_set_its_level_once():
    settings = drive.small(up.A3C, gamma=0.9, learning_rate=0)
    source = resolve(probes.JaxConstant, None, None)
    agent, state = drive.fresh(settings, source.spaces, shaken=False)
    rollout = columns(drive.rollouts(agent, state, source, 1)[0], slice(1))
    split, hyperparameters = agent.actor_learner_split(), drive.hyperparameters(settings)
    worker = split.init_worker(state.model, jnp.arange(1))
    _, sent, push = jax.jit(split.report)(
        state.model, worker, rollout, hyperparameters, drive.key()
    )
    for _ in range(4):
        state = jax.jit(split.pushed)(state, sent, push, hyperparameters, drive.key())[0]
    units, bias = state.model.normalizer.returns, state.model.params["critic"]["output"]["bias"]
    assert units.mean + units.scale * bias[0] == pytest.approx(10, rel=1e-4)


SEARCHES = {
    "trust region": trust_region(0.01),
    "line search": optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)),
}
SEARCHES["pruned line search"] = pruned(SEARCHES["line search"], sparsity=0.5)


@pytest.mark.parametrize("name", drive.quick_only(SEARCHES, "line search"))
def test_gradient_workers_refuse_a_rule_that_searches(name):
    settings = drive.small(up.A3C).resolved(None)
    agent = build(settings, SOURCE.spaces, [up.UseRule("main", SEARCHES[name])])
    hyperparameters, (plain, state) = (
        drive.hyperparameters(settings),
        drive.fresh(settings, SOURCE.spaces),
    )
    (rollout,) = drive.rollouts(plain, state, SOURCE, 1)
    state = jax.eval_shape(agent.init, drive.key(), hyperparameters)
    worker = agent.actor_learner_split().init_worker(state.model, jnp.arange(4))
    with pytest.raises(up.UpslopeError, match="send only gradients"):
        jax.eval_shape(
            functools.partial(one_worker, agent, hyperparameters), state, None, worker, rollout
        )
    with pytest.raises(up.UpslopeError, match="send only gradients"):
        jax.eval_shape(agent.learn, state, None, rollout, hyperparameters, drive.key())


def test_a_replacement_plays_other_episodes():
    source = resolve(probes.Lottery, None, None)
    agent, state = drive.fresh(drive.small(), source.spaces)
    config = WorkerConfig(lambda: agent, source, Schedules.of({}, 1), Layout("sync", 1), 0, 0)
    seen = [
        RolloutWorker(config, 0, x)
        .answer(agent.snapshot(state), Request(0, 0, 0, config.schedules))
        .rollout.obs
        for x in (0, 1)
    ]
    assert not np.intersect1d(*seen).size


def test_pruning_does_not_hide_a_line_search_from_gradient_workers():
    addons = [up.UseRule("main", SEARCHES["line search"]), up.Prune(sparsity=0.5)]
    with pytest.raises(up.UpslopeError, match="send only gradients"):
        drive.train(drive.small(up.A3C, gradient_workers=2), probes.JaxTrack, addons=addons)
