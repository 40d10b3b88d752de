import jax
import numpy as np
import optax
import pytest

import upslope as up
from tests.support import drive, probes
from upslope.envs.spec import resolve
from upslope.learning.async_gradients import AsyncGradientLearner
from upslope.learning.on_policy import OnPolicyLearner, OnPolicyState

PULL_PERIODS = {"critic": 2, "actor": 3, "termination": 2}


def setup(count=1, **changes):
    settings, source = drive.small(up.OptionCritic, **changes), resolve(probes.JaxTrack, None, None)
    agent, state = drive.fresh(settings, source.spaces)
    return (
        agent,
        state,
        drive.rollouts(agent, state, source, count),
        drive.hyperparameters(settings),
    )


@pytest.mark.slow
def test_one_worker_that_always_pulls_is_the_plain_learner():
    agent, state, (rollout,), hyperparameters = setup(memory="gru")
    plain = OnPolicyLearner(agent.agent, agent.spaces)
    ours, theirs = (
        jax.jit(learner.learn)(start, None, rollout, hyperparameters, drive.key())[0][:2]
        for learner, start in ((agent, state), (plain, OnPolicyState(*state[:2])))
    )
    drive.assert_trees_close(ours, tuple(theirs))


@pytest.mark.integration
def test_workers_gradients_are_taken_at_the_copy_and_applied_in_turn_to_one_optimizer():
    agent, state, (rollout,), hyperparameters = setup(gradient_workers=2)
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.5, momentum=0.9))
    agent = agent.with_addons([up.UseRule("critic", optimizer)])
    state = jax.jit(agent.init)(drive.key(), hyperparameters)._replace(model=state.model)

    @jax.jit
    def by_hand(model):
        net, batch, _ = agent.prepare_rollout(model, rollout, hyperparameters, drive.key())
        phase, critic = agent.phases(hyperparameters)[0], net.params["critic"]
        momentum = optimizer.init(critic)

        def loss(params, own):
            return phase.evaluate(net.with_params(params), batch).losses["q"][0, own].mean()

        for worker in range(2):
            own = np.arange(64) % 4 % 2 == worker  # The windows are by time, then environment.
            step, momentum = optimizer.update(jax.grad(loss)(net.params, own)["critic"], momentum)
            critic = optax.apply_updates(critic, step)
        return critic

    after = jax.jit(agent.learn)(state, None, rollout, hyperparameters, drive.key())[0]
    drive.assert_trees_close(after.model.params["critic"], by_hand(state.model), 1e-6)


@pytest.mark.slow
def test_each_group_is_pulled_whole_at_its_own_period_and_is_stale_in_between():
    agent, start, (rollout,), hyperparameters = setup(
        normalize_observations=False, scale_rewards=False
    )
    agent = AsyncGradientLearner(agent.agent, agent.spaces, pull_periods=PULL_PERIODS)
    state = start._replace(pulled={group: start.model.params[group] for group in PULL_PERIODS})
    learn, losses = jax.jit(agent.learn), []
    for count in range(1, 5):
        state, _, metrics = learn(state, None, rollout, hyperparameters, drive.key())
        losses.append(float(metrics["loss/q"].value))
        held, (shared,) = agent.snapshot(state), agent.policies(state)
        for group, period in PULL_PERIODS.items():
            same = jax.tree.leaves(
                jax.tree.map(np.array_equal, held.params[group], shared.params[group])
            )
            assert set(same) == {count % period == 0}
    assert losses[0] == losses[1] != losses[2]


@pytest.mark.slow
def test_eigenoption_workers_pull_the_features_always_and_the_heads_at_their_period():
    settings = drive.small(up.EigenoptionCritic, gradient_workers=2, pull_period_rollouts=3)
    for rollouts, stale in (
        (2, {"critic", "actor", "termination", "eigen_critic", "successor"}),
        (3, set()),
    ):
        agent, state, *_ = drive.learned(settings, "CartPole-v1", 64 * rollouts)
        same = jax.tree.map(
            np.array_equal, agent.snapshot(state).params, agent.policies(state)[0].params
        )
        assert {group for group, x in same.items() if not all(jax.tree.leaves(x))} == stale
