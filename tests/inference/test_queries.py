import numpy as np
import pytest

import upslope as up
from tests.support import drive, probes


@pytest.mark.parametrize("kind", drive.quick_only([up.PPO, up.SAC], up.PPO))
def test_probabilities_and_densities_are_those_of_sampling(kind):
    policy = drive.train(drive.small(kind, learning_rate=3e-3), probes.JaxTrack()).policy
    obs, mask = {"place": [0], "clock": 2}, [False, True, True]
    batch = {"place": np.zeros((20_000, 1)), "clock": np.full(20_000, 2)}
    policy.reset(seed=0)
    actions = policy.predict(batch, action_masks=np.tile(mask, (20_000, 1)))[0]
    found = policy.probabilities(obs, mask)
    assert found["tip"] is None
    np.testing.assert_allclose(found["move"], np.bincount(actions["move"] + 1) / 20_000, atol=0.015)
    tips = np.linspace(1.05, 2.95, 20)
    mass = sum(0.1 * np.exp(policy.log_prob(obs, {"move": 1, "tip": [x]}, mask)) for x in tips)
    is_inside = (actions["move"] == 1) & (abs(actions["tip"][:, 0] - 2) < 1)
    assert mass == pytest.approx(is_inside.mean(), abs=0.015)
    assert policy.log_prob(obs, {"move": -1, "tip": [1.0]}, mask) == -np.inf


class Pays(probes.JaxConstant):
    def pay(self, time, action):
        return 100.0 + 50 * action


@pytest.mark.integration
@pytest.mark.parametrize("kind", [up.PPO, up.DQN, pytest.param(up.SAC, marks=pytest.mark.slow)])
def test_values_are_in_the_rewards_units_and_are_saved(kind, tmp_path):
    agent = drive.small(kind, gamma=0.5, learning_rate=up.Linear(1e-2, 0), **PLAIN.get(kind, {}))
    drive.train(agent, Pays(), steps=4_000, out=tmp_path)
    policy = up.load(tmp_path)
    assert policy.value([0]) == pytest.approx(300, rel=0.05)
    if kind is up.PPO:
        with pytest.raises(up.UpslopeError, match=r"Use value\(obs\)"):
            policy.q_values([0])
    else:
        np.testing.assert_allclose(policy.q_values([0]), [250, 300], rtol=0.05)


PLAIN = {
    up.DQN: {"return_steps": 1, "epsilon": 1.0},
    up.SAC: {"return_steps": 1, "entropy_share": 0.01},
}


@pytest.mark.integration
def test_asking_leaves_the_hidden_state_as_it_is():
    agent = drive.small(memory="gru", memory_size=4, learning_rate=1e-2)
    policy = drive.train(agent, probes.JaxTrack()).policy
    obs, values = {"place": [0], "clock": 1}, []
    for _ in range(3):
        values += [policy.value(obs, True), policy.value(obs, True)]
        best = policy.probabilities(obs, True)["move"].argmax() - 1
        assert policy.act(obs, mask=True)["move"] == best
    assert values[::2] == values[1::2]
    assert len(set(values)) == 3
