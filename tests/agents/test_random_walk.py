import functools

import jax
import numpy as np
import pytest
from scipy import stats

from tests.support import drive, probes
from upslope.agents.options.random_walk import DeepWalk, LinearWalk
from upslope.envs.spec import resolve

SOURCE = resolve(probes.JaxCounter(5, ("terminated",)), None, None)


def test_the_linear_walks_targets_against_a_loop():
    """A step that terminates counts as staying put."""
    settings = LinearWalk(num_envs=8, rollout_steps=32)
    agent, state = drive.fresh(settings, SOURCE.spaces)
    (rollout,) = drive.rollouts(agent, state, SOURCE, 1)
    assert stats.chisquare(np.bincount(rollout.action.ravel())).pvalue > 0.001
    assert rollout.terminated.any()
    prepare = jax.jit(functools.partial(drive.prepared, agent))
    windows = prepare(state.model, rollout, drive.hyperparameters(settings))[1]
    found, matrix = (
        drive.rows_of(windows, (32, 8)).successor_target,
        state.model.params["successor"],
    )
    total = rollout.next_obs[-1] @ matrix
    for t in reversed(range(32)):
        rest = np.where(rollout.terminated[t, :, None], rollout.obs[t] @ matrix, total)
        total = rollout.obs[t] + 0.9 * rest
        np.testing.assert_allclose(found[t], total, atol=1e-5)


@pytest.mark.parametrize("memory", [None, "gru"])
def test_the_deep_walk_has_both_losses(memory):
    settings = drive.small(DeepWalk, memory=memory)
    agent, state = drive.fresh(settings, SOURCE.spaces, shaken=False)
    (rollout,) = drive.rollouts(agent, state, SOURCE, 1)
    arguments = agent.init_replay(), rollout, drive.hyperparameters(settings), drive.key()
    metrics = jax.eval_shape(agent.learn, state, *arguments)[2]
    assert metrics.keys() >= {"loss/successor", "loss/prediction", "walk/terminated"}
