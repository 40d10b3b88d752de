import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv, VectorWrapper

import upslope as up
from tests.support import drive, probes


@pytest.fixture(scope="module")
def policy():
    return drive.train(drive.small(), probes.Lottery).policy


class ShortOrLong(probes.Constant):
    def reset(self, **options):
        result = super().reset(**options)
        self.limit = self.np_random.choice([1, 100])
        return result


def test_episodes_are_assigned_before_they_run(policy):
    """Taking the first 8 to finish would give 1 nearly every time."""
    lengths = [up.evaluate(policy, ShortOrLong, episodes=8, seed=n).lengths for n in range(40)]
    assert np.mean(lengths) == pytest.approx(50.5, abs=8)


ENDLESS = {"limit": -1}
KINDS = {
    "factory": lambda **x: lambda: probes.Constant(**x),
    "instance": probes.Constant,
    "vector": lambda **x: VectorWrapper(SyncVectorEnv([lambda: probes.Constant(**x)] * 3)),
    "jax": probes.JaxConstant,
}


@pytest.mark.parametrize("kind", KINDS)
def test_exactly_the_episodes_asked_for_are_played(policy, kind):
    result = up.evaluate(policy, KINDS[kind](), episodes=11)
    assert result.returns.tolist() == result.lengths.tolist() == [5] * 11
    cut = up.evaluate(policy, KINDS[kind](**ENDLESS), episodes=11, max_episode_steps=7)
    assert cut.returns.tolist() == cut.lengths.tolist() == [7] * 11


def test_an_endless_episode_is_cut_with_a_warning(policy):
    with pytest.warns(up.UpslopeWarning, match="10,000 steps"):
        assert up.evaluate(policy, probes.Constant, env_kwargs=ENDLESS, episodes=1).mean == 10_000


@pytest.mark.parametrize("sample", [False, True])
def test_it_repeats_and_leaves_the_policy_alone(policy, sample):
    before = drive.weights(policy)
    first, again, other = (
        up.evaluate(policy, probes.Lottery, seed=seed, sample=sample).returns for seed in (0, 0, 1)
    )
    assert first.tolist() == again.tolist() != other.tolist()
    drive.assert_trees_close(drive.weights(policy), before)


def test_memory_and_masks_match_a_plain_loop():
    agent = drive.small(memory="gru", see_last_action=True, see_last_reward=True)
    policy = drive.train(agent, probes.Track, steps=640).policy
    env = probes.Track()
    actions = drive.play(policy, env)
    env.reset()
    expected = sum(env.step(action)[1] for action in actions)
    for kind in (probes.Track, probes.JaxTrack):
        assert up.evaluate(policy, kind, episodes=20).returns.tolist() == [expected] * 20


def test_another_environments_spaces_are_refused(policy):
    with pytest.raises(up.UpslopeError, match="made for the observation space"):
        up.evaluate(policy, "CartPole-v1")
