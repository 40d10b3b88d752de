"""The two halves of a divided agent, called in turn without Ray, beside the whole agent."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from upslope.learning.storing import Sent, add_rollout

import upslope as up
from tests.support import drive, probes
from upslope.envs.spec import resolve
from upslope.registry import all_schedules, build
from upslope.rules import trust_region
from upslope.runners.base import Schedules
from upslope.runners.ray.config import Layout
from upslope.runners.ray.rollout_worker import Request, RolloutWorker, WorkerConfig

SOURCE = resolve(probes.fitted(probes.JaxTrack, "choices"), None, None)


def columns(rollout, picks):
    rows = jax.tree.map(lambda x: x[:, picks], rollout._replace(carry=None))
    return rows._replace(carry=jax.tree.map(lambda x: x[picks], rollout.carry))


def one_worker(agent, hyperparameters, state, replay, held, rollout):
    split, key = agent.actor_learner_split(), drive.key()
    weights_for_actor = split.weights_for_actor(state)
    acting = split.acting(weights_for_actor, held, 0)
    held, rollout, push = split.report(weights_for_actor, held, rollout, hyperparameters, key)
    state, pushed = split.pushed(state, rollout, push, hyperparameters, key)
    state, replay, metrics = split.learner.learn(state, replay, rollout, hyperparameters, key)
    return state, replay, held, pushed | metrics, acting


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


@pytest.mark.parametrize("name", drive.quick_only(PUSHERS, "a3c"))
def test_one_worker_that_sends_gradients_is_the_plain_learner(name):
    kind, changes, addons = PUSHERS[name]
    settings = drive.small(kind, **changes).resolved(None)
    agent = build(settings, SOURCE.spaces, addons)
    hyperparameters = Schedules.of(all_schedules(settings, addons), 10).at(np.float32(1))
    whole = cut = jax.jit(agent.init)(drive.key(), hyperparameters)
    replays = [agent.init_replay()] * 2
    held = agent.actor_learner_split().init_worker(cut.model, jnp.arange(4))
    learn, actor_learner_split = (
        jax.jit(agent.learn),
        jax.jit(functools.partial(one_worker, agent, hyperparameters)),
    )
    for rollout in drive.rollouts(agent, whole, SOURCE, 4):
        acted = agent.snapshot(whole)
        whole, replays[0], metrics = learn(whole, replays[0], rollout, hyperparameters, drive.key())
        cut, replays[1], held, pushed, acting = actor_learner_split(cut, replays[1], held, rollout)
        drive.assert_trees_close((cut.model, acting), (whole.model, acted), 2e-4)
        drive.assert_trees_close(pushed, metrics, 2e-3)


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
        held = split.init_worker(state.model, jnp.arange(2))
        _, sent, push = split.report(state.model, held, rollout, hyperparameters, drive.key())
        for _ in range(2):
            state = split.pushed(state, sent, push, hyperparameters, drive.key())[0]
        return state.model.params

    @jax.jit
    def by_hand(model):
        model, batch, _ = agent.prepared(model, rollout, hyperparameters)
        losses = agent.actor.phases(model.statistics, hyperparameters)[0].losses
        slope = jax.grad(lambda x: sum(losses(x, batch)[0].values()).sum() / 2)(model.params)
        return jax.tree.map(lambda x, g: x - 0.2 * g, model.params, slope)

    drive.assert_trees_close(push_twice(state), by_hand(state.model), 1e-4)


def test_many_workers_who_all_started_from_a_new_critic_set_its_level_once():
    settings = drive.small(up.A3C, gamma=0.9, learning_rate=0)
    source = resolve(probes.JaxConstant, None, None)
    agent, state = drive.fresh(settings, source.spaces, shaken=False)
    rollout = columns(drive.rollouts(agent, state, source, 1)[0], slice(1))
    split, hyperparameters = agent.actor_learner_split(), drive.hyperparameters(settings)
    held = split.init_worker(state.model, jnp.arange(1))
    _, sent, push = jax.jit(split.report)(state.model, held, rollout, hyperparameters, drive.key())
    for _ in range(4):
        state = jax.jit(split.pushed)(state, sent, push, hyperparameters, drive.key())[0]
    units, bias = state.model.statistics.returns, state.model.params["critic"]["output"]["bias"]
    assert units.mean + units.scale * bias[0] == pytest.approx(10, rel=1e-4)


SEARCHES = {
    "trust region": trust_region(0.01),
    "line search": optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)),
}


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
    held = agent.actor_learner_split().init_worker(state.model, jnp.arange(4))
    with pytest.raises(up.UpslopeError, match="send only their slopes"):
        jax.eval_shape(
            functools.partial(one_worker, agent, hyperparameters), state, None, held, rollout
        )
    with pytest.raises(up.UpslopeError, match="send only their slopes"):
        jax.eval_shape(agent.learn, state, None, rollout, hyperparameters, drive.key())


@pytest.mark.parametrize("workers", [1, 8])
def test_ape_xs_ladder(workers):
    settings = drive.small(up.DQN, num_envs=8).for_lagging_workers()
    source = resolve(probes.Constant, None, None)
    agent, state = drive.fresh(settings, source.spaces)
    brief, split = (
        WorkerConfig(lambda: agent, source, None, Layout("async", workers), 0, 0),
        agent.actor_learner_split(),
    )
    ranks = [RolloutWorker(brief, worker, 0).rank for worker in range(workers)]
    rates = [
        split.acting(split.weights_for_actor(state), None, x).scales.exploration for x in ranks
    ]
    np.testing.assert_allclose(rates, 0.4 ** np.arange(1, workers + 1), rtol=1e-5)
    assert rates[-1] == pytest.approx(0.00065536 if workers == 8 else 0.4, rel=1e-5)


def test_a_replacement_plays_other_episodes():
    source = resolve(probes.Lottery, None, None)
    agent, state = drive.fresh(drive.small(), source.spaces)
    brief = WorkerConfig(lambda: agent, source, Schedules.of({}, 1), Layout("sync", 1), 0, 0)
    seen = [
        RolloutWorker(brief, 0, x).answer(agent.snapshot(state), Request(0, 0, 0)).rollout.obs
        for x in (0, 1)
    ]
    assert not np.intersect1d(*seen).size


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
    weights_for_actor = split.weights_for_actor(state._replace(updates=1))
    held, report = split.init_worker(weights_for_actor, jnp.arange(4)), jax.jit(split.report)
    for rollout in rollouts:
        held, piece, _ = report(weights_for_actor, held, rollout, hyperparameters, drive.key())
        replay, indices = drive.stored(agent, state.model, replay, rollout)
        sent, places = [*sent, piece.extras.errors], [*places, indices]
    batch = agent.batch_at(state.model, replay, places[2], hyperparameters, drive.key())
    errors = agent.window_errors(state.model, batch, hyperparameters).reshape(16, 4)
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
    held = agent.actor_learner_split().init_worker(
        agent.actor_learner_split().weights_for_actor(state), jnp.arange(4)
    )
    run = jax.jit(functools.partial(one_worker, agent, hyperparameters))
    unlearned = run(state, agent.init_replay(), held, rollout)[1]
    assert set(np.unique(unlearned.priorities.sums[0])) == {0, 1}
    replay = run(state._replace(updates=state.updates + 1), agent.init_replay(), held, rollout)[1]

    actor, (params, scales) = (
        agent.actor,
        agent.actor.observe(state.model, rollout, hyperparameters),
    )

    def values(params, senses):
        features = actor.encoder.step(params["encoder"], scales.inputs, senses, None)[0]
        return np.asarray(actor.head(params["q"], features))[..., 0]

    now, later = actor.encoder.senses(rollout)
    taken = np.take_along_axis(
        values(params, now), actor.actions.flat(rollout.action)[..., None], 2
    )
    legal = actor.actions.legal(rollout.next_mask)
    best = np.where(legal, values(params["target"], later), -np.inf).max(-1)
    errors = taken[..., 0] - rollout.reward / scales.reward_size - 0.99 * ~rollout.terminated * best
    indices = drive.stored(agent, state.model, agent.init_replay(), rollout)[1]
    masses = np.asarray(replay.priorities.sums[0]).ravel()
    np.testing.assert_allclose(masses[indices], (abs(errors) + 1e-6) ** 0.6, rtol=1e-3)
    assert np.count_nonzero(masses) == 64


def test_columns_that_arrive_in_any_order_join_their_own_streams():
    settings = drive.small(up.DQN, frame_stack=2)
    agent, state = drive.fresh(settings, SOURCE.spaces)
    rollouts, slots = drive.rollouts(agent, state, SOURCE, 2), agent.actor.slots
    rollouts[0] = rollouts[0]._replace(truncated=rollouts[0].truncated | (np.arange(4) == 2))
    add = jax.jit(
        lambda replay, rollout: add_rollout(
            agent.store, functools.partial(slots, state.model), replay, rollout, {}
        )[0]
    )
    in_step = functools.reduce(add, rollouts, agent.init_replay())
    replay = agent.init_replay()
    for picks in (np.array([2, 3]), np.array([1, 0])):  # Each worker is two rollouts ahead in turn.
        one, two = (Sent.on(columns(x, picks), picks) for x in rollouts)
        rows = jax.tree.map(
            lambda *x: np.concatenate(x, 1), *(x._replace(carry=None) for x in (one, two))
        )
        carry = jax.tree.map(lambda *x: np.concatenate(x), one.carry, two.carry)
        replay = add(replay, rows._replace(carry=carry))
    drive.assert_trees_close(replay, in_step)
