"""Learning with products in bfloat16."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import upslope as up
from tests.support import drive, probes
from upslope.backend.matmul import matmul, multiplying_in


class Lit(probes.Constant):
    def observe(self):
        return np.float32([self.time])


def rounded(x):
    return np.asarray(x).astype(jnp.bfloat16).astype(np.float64)


def test_factors_are_rounded_and_sums_are_not():
    rows, weight, slope = (
        np.random.default_rng(0).normal(size=x).astype("f") for x in ((5, 512), (512, 64), (5, 64))
    )

    @jax.jit
    @multiplying_in("bfloat16")
    def results(rows, weight):
        output, pull_back = jax.vjp(matmul, rows, weight)
        return output, *pull_back(slope), matmul(rows, weight[:, :3])

    output, of_rows, of_weight, narrow = results(rows, weight)
    assert output.dtype == of_rows.dtype == of_weight.dtype == np.float32
    np.testing.assert_allclose(output, rounded(rows) @ rounded(weight), atol=1e-4)
    assert abs(output - rows @ weight).max() > 1e-2
    np.testing.assert_allclose(of_rows, rounded(slope) @ rounded(weight).T, 2**-8, 1e-5)
    np.testing.assert_allclose(of_weight, rounded(rows).T @ rounded(slope), 2**-8, 1e-5)
    np.testing.assert_allclose(narrow, rows @ weight[:, :3], atol=1e-4)


@pytest.mark.integration
@pytest.mark.parametrize("kind", drive.quick_only([up.PPO, up.TRPO, up.DQN, up.SAC], up.PPO))
def test_learning_differs_by_rounding_and_the_policy_acts_in_float32(kind, tmp_path):
    agent = drive.small(kind, hidden=(64, 64))
    full, mixed = (
        drive.train(agent.changed(matmul_dtype=x), Lit, steps=128).policy
        for x in ("float32", "bfloat16")
    )
    obs = np.ones(1, "f")
    assert full.value(obs) == pytest.approx(mixed.value(obs), rel=0.05)
    assert not drive.same_weights(full, mixed)
    mixed.save(tmp_path / "policy")
    policy = up.load(tmp_path / "policy")
    assert policy.agent.matmul_dtype == "bfloat16"
    step = jax.make_jaxpr(policy.step)(policy.init_carry(1), obs[None], np.ones(1, bool))
    assert "bf16" not in str(step)


@pytest.mark.slow
@pytest.mark.learning
@pytest.mark.parametrize(
    ("name", "env", "goal"), [("sac", "Pendulum-v1", -200), ("ppo", "CartPole-v1", 475)]
)
def test_scores_hold_beside_float32(name, env, goal):
    for dtype in ("float32", "bfloat16"):
        agent = up.preset(name, env, hidden=(128, 128), matmul_dtype=dtype)
        steps = 8_000 if name == "sac" else 100_000
        run = up.train(agent, env, steps=steps, seeds=3, progress=False)
        scores = [up.evaluate(policy, env, episodes=50).mean for policy in run.policies]
        print(dtype, scores)
        assert np.median(scores) >= goal
