"""CartPole through each lagging mode, over several seeds, beside an agent that cannot learn it."""

import numpy as np
import pytest

import upslope as up
from tests.support import drive

pytestmark = [pytest.mark.ray, pytest.mark.slow, pytest.mark.usefixtures("local_ray")]


@pytest.mark.parametrize("name", ["impala", "a3c", "dqn"])
def test_cartpole_is_solved_and_not_without_discounted_returns(name):
    def scores(agent, seeds):
        run = drive.train(agent, "CartPole-v1", steps=None, seeds=seeds, runner=up.Ray(2 * seeds))
        assert run.history[-1]["policy/lag"] > 0
        return np.array([up.evaluate(x, "CartPole-v1").mean for x in run.policies])

    results, control = scores(name, 5), scores(up.preset(name, "CartPole-v1", gamma=0), 1)
    print(f"{name} on Ray: {results.round()}, and with gamma=0: {control.round()}")
    assert np.median(results) >= 475
    assert control.max() < 200
