"""Small, ordinary environments that trip up libraries, through the front door with defaults."""

import numpy as np
import pytest

import upslope as up
from tests.support import drive
from tests.support.awkward_envs import CASES
from upslope.registry import ONLINE_AGENTS

LONG = [pytest.mark.slow, pytest.mark.learning]
QUICK = {"asymmetric_float64_box-ppo", "mask_in_info-dqn"}
RUNS = [
    pytest.param(
        case,
        agent,
        seed,
        id=f"{case.name}-{agent}-{seed}",
        marks=[] if case.error_words or (f"{case.name}-{agent}" in QUICK and not seed) else LONG,
    )
    for case in CASES
    for agent in case.agents
    for seed in range(1 if case.error_words else 2)
    if agent in ONLINE_AGENTS
]


def greedy_return(policy, env, episodes=50):
    """Episodes one after another on one environment, as in a user's own loop."""
    total = 0.0
    for episode in range(episodes):
        obs, info = env.reset(seed=None if episode else 123)
        policy.reset()
        ended = False
        while not ended:
            mask = env.action_masks() if hasattr(env, "action_masks") else info.get("action_mask")
            obs, reward, terminated, truncated, info = env.step(policy.act(obs, mask=mask))
            total += np.asarray(reward).item()
            ended = terminated or truncated
    return total / episodes


@pytest.mark.parametrize(("case", "agent", "seed"), RUNS)
def test_case(case, agent, seed):
    if case.error_words:
        with pytest.raises(up.UpslopeError) as refusal:
            drive.train(agent, case.make, steps=case.steps[agent], seed=seed)
        assert any(word in str(refusal.value).lower() for word in case.error_words)
    else:
        run = drive.train(agent, case.make, steps=case.steps[agent], seed=seed)
        assert greedy_return(run.policy, case.make()) >= case.min_return
