import jax
import numpy as np
from gymnasium.wrappers import FrameStackObservation

from tests.support import drive, probes
from upslope.envs.spec import resolve
from upslope.nets.frame_stack import frames_along


class Numbered(probes.Counter):
    """Episodes of five steps, in which no observation comes twice."""

    shown = 0

    def observe(self):
        self.shown += 1
        return np.array([self.shown], np.float32)


def test_stacks_equal_gymnasiums_across_rollouts_and_resets():
    rows = []
    for env, frames in ((Numbered, 4), (lambda: FrameStackObservation(Numbered(), 4), 1)):
        source = resolve(env, None, None)
        settings = drive.small(frame_stack=frames, normalize_observations=False)
        agent, state = drive.fresh(settings, source.spaces)
        encoder, rollout = agent.actor.encoder, drive.rollouts(agent, state, source, 2)[1]
        batch, inputs = agent.rollout_batch(rollout), encoder.inputs
        both = batch.inputs, batch.next_inputs(encoder)
        rows.append([inputs(inputs.init(), x.obs, x.earlier) for x in both])
        rows[-1].append(batch.log_prob)
    assert rows[0][0][0].shape == (16, 4, 4, 1)
    drive.assert_trees_close(*jax.device_get(rows), 1e-6)


def test_an_episodes_first_frame_fills_those_before_it():
    obs, first = np.arange(1, 6)[:, None], np.array([0, 0, 1, 0, 0], bool)[:, None]
    one, two = frames_along((np.array([0]), np.array([-1])), obs, first)
    assert (one.ravel().tolist(), two.ravel().tolist()) == ([0, 1, 3, 3, 4], [-1, 0, 3, 3, 3])
