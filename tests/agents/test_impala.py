import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import upslope as up
from tests.maths.test_vtrace import targets_and_advantages
from tests.support import drive, probes
from upslope.envs.spec import resolve

RAW = {"scale_rewards": False, "normalize_advantages": False}


def prepared_rows(agent, model, rollout, settings):
    windows = drive.prepared(agent, model, rollout, drive.hyperparameters(settings))[1]
    return drive.rows_of(windows, rollout.reward.shape)


@pytest.mark.integration
def test_each_cap_reaches_its_own_term():
    caps = {"error_cap": 2, "trace_cap": 0.7, "policy_cap": 1.5}
    settings = drive.small(up.IMPALA, gae_lambda=1, lag_rollouts=0, gamma=0.9, **caps, **RAW)
    source = resolve(probes.JaxConstant(7), None, None)
    agent, state = drive.fresh(settings, source.spaces)
    (rollout,) = drive.rollouts(agent, state, source, 1)
    prepare = jax.jit(lambda x: prepared_rows(agent, state.model, x, settings))
    own = prepare(rollout._replace(extras={}))
    ratios = np.random.default_rng(0).lognormal(size=(16, 4)).astype(np.float32)
    rows = prepare(rollout._replace(extras={"log_prob": own.log_prob - np.log(ratios)}))
    values = np.asarray(rows.value)  # The observation never changes.
    expected = targets_and_advantages(
        rollout.reward,
        np.full((16, 4), 0.9),
        values,
        values,
        rollout.truncated,
        ratios,
        caps.values(),
    )
    np.testing.assert_allclose((rows.value_target, rows.advantage), expected, atol=1e-4)


def test_actors_have_the_weights_of_lag_rollouts_updates_before():
    settings, source = drive.small(up.IMPALA, lag_rollouts=2), resolve(probes.JaxTrack, None, None)
    agent, state = drive.fresh(settings, source.spaces, shaken=False)
    learn, made, lags = jax.jit(agent.learn), agent.policies(state) * 3, []
    for rollout in drive.rollouts(agent, state, source, 4):
        state, _, metrics = learn(
            state, None, rollout, drive.hyperparameters(settings), drive.key()
        )
        made, lags = made + agent.policies(state), [*lags, metrics["policy/lag"]]
        drive.assert_trees_close(agent.snapshot(state), made[-3])
        drive.assert_trees_close(agent.actor_learner_split().weights_for_actor(state), made[-1])
    assert lags == [0, 1, 2, 2]
    assert not np.array_equal(*(x.params["actor"]["output"]["bias"] for x in made[-2:]))


@pytest.mark.slow
def test_without_lag_it_is_a2c():
    common = {"gae_lambda": 0.9, "max_grad_norm": 5, "learning_rate": 1e-3, "memory": "gru"}
    common |= {"normalize_advantages": True, "entropy_weight": 0.01}
    ours, theirs = (
        drive.train(x, probes.JaxTrack, steps=640).policy
        for x in (drive.small(up.IMPALA, lag_rollouts=0, **common), drive.small(up.A2C, **common))
    )
    drive.assert_trees_close(drive.weights(ours), drive.weights(theirs), 1e-4)


@pytest.mark.slow
def test_weights_that_are_not_finite_are_refused_before_they_reach_the_actors():
    addons = [up.UseRule("main", optax.adam(1e-3, eps=0))]  # A gradient of 0 gives 0 / 0.
    with pytest.raises(up.UpslopeError, match="diverged by step 64"):
        drive.train(drive.small(up.IMPALA), probes.JaxConstant, addons=addons)


def test_squashed_rewards():
    squashed = up.IMPALA(squash_rewards=True).clip_reward(jnp.array([-100.0, -1, 0, 1, 100]))
    np.testing.assert_allclose(squashed, [-1.5, -0.296063, 0, 0.986877, 5], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "value"), [(up.IMPALA, 0.5), (up.A2C, 0.9)])
def test_the_critic_values_the_learners_policy_and_not_the_actors(kind, value):
    """A uniform policy is given rows that took the paying action nine times in ten."""
    extra = {"error_cap": 10, "lag_rollouts": 0} if kind is up.IMPALA else {}
    settings = kind(num_envs=1, hidden=(), learning_rate=up.Linear(0.05, 0), **extra, **RAW)
    agent, state = drive.fresh(settings, drive.spaces_of(probes.Constant), shaken=False)
    (rollout,) = drive.rollouts(
        agent, state, resolve(probes.JaxConstant(1, ("terminated",)), None, None), 1
    )
    action = 1 * (np.arange(30) % 10 > 0)[:, None]
    rollout = jax.tree.map(lambda x: x[:30], rollout)._replace(action=action, reward=1.0 * action)
    rollout = rollout._replace(extras={"log_prob": np.log(np.where(action, 0.9, 0.1))})
    rows = jax.jit(lambda x: prepared_rows(agent, state.model, x, settings))(rollout)
    assert rows.value_target.mean() == pytest.approx(value, abs=1e-5)


@pytest.mark.slow
@pytest.mark.learning
@pytest.mark.parametrize(("memory", "least", "most"), [("gru", 0.99, 1), (None, 0.35, 0.65)])
def test_a_cue_is_recalled_under_lag_only_with_memory(memory, least, most):
    agent = up.IMPALA(memory=memory, memory_size=16, lag_rollouts=4).without_unused()
    env = probes.CueAndRecall()
    run = drive.train(agent, env, steps=50_000, seeds=5)
    results = np.array([up.evaluate(x, env, episodes=200).mean for x in run.policies])
    assert ((least <= results) & (results <= most)).all(), results
