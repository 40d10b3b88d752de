"""A bad value stops the run, is named, and never reaches a file."""

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import upslope as up
from tests.support import drive, probes
from upslope.io import container

SPACE = spaces.Dict(level=probes.UNIT, gear=spaces.Discrete(2, start=10))
FLAWS = {
    "level": r'non-finite observation\["level"\]',
    "reward": "non-finite reward",
    "gear": r'observation\["gear"\] outside its space',
    "mask": "no legal action",
}


def spoil(field, now, xp):
    obs = {
        "level": xp.where(now & (field == "level"), xp.nan, xp.ones(1)),
        "gear": xp.where(now & (field == "gear"), 0, 10),
    }
    mask = xp.full(2, ~(now & (field == "mask")))
    return obs, xp.where(now & (field == "reward"), xp.inf, 1.0), {"action_mask": mask}


class Spoiled(probes.Constant):
    observation_space = SPACE

    def __init__(self, field, at=39):
        self.field, self.at, self.time = field, at, 0

    def reset(self, *, seed=None, options=None):
        return spoil(self.field, np.False_, np)[::2]

    def step(self, action):
        self.time += 1
        obs, reward, info = spoil(self.field, np.bool(self.time == self.at), np)
        return obs, reward, False, False, info


class JaxSpoiled(probes.JaxConstant):
    """Every environment is spoiled at its step 39."""

    observation_space = SPACE

    def __init__(self, field):
        self.field = field

    def reset(self, key):
        return 0, *spoil(self.field, jnp.bool(False), jnp)[::2]

    def step(self, key, state, action):
        obs, reward, info = spoil(self.field, state + 1 == 39, jnp)
        return state + 1, obs, reward, False, False, info


def assert_last_good_files(folder):
    saved = container.read(folder / "seed-0" / "checkpoint.safetensors", "checkpoint")
    arrays = {name: array.whole() for name, array in saved.arrays.items()}
    assert arrays["iteration/low"] == 2
    assert all(np.isfinite(x).all() for x in arrays.values())
    assert all(np.isfinite(x).all() for x in drive.weights(up.load(folder)))


@pytest.mark.parametrize("field", FLAWS)
def test_on_the_host(field, tmp_path):
    env = SyncVectorEnv([lambda i=i: Spoiled(field, 39 if i == 2 else 99) for i in range(4)])
    with pytest.raises(
        up.UpslopeError, match=f"Environment 2 returned .*{FLAWS[field]}.* step 39\\."
    ):
        drive.train(drive.small(), env, steps=640, checkpoint_every=10**6, out=tmp_path)
    assert_last_good_files(tmp_path)


@pytest.mark.integration
@pytest.mark.parametrize("field", FLAWS)
def test_compiled(field, tmp_path):
    with pytest.raises(
        up.UpslopeError, match=f"Environment 0 returned .*{FLAWS[field]}.* step 39\\."
    ):
        drive.train(drive.small(), JaxSpoiled(field), steps=640, out=tmp_path)
    assert_last_good_files(tmp_path)


@pytest.mark.integration
def test_the_compiled_runner_names_the_same_environment_as_the_host():
    class Risky(probes.Constant):
        def pay(self, action):
            self.streak = getattr(self, "streak", 0) * action + action
            return np.nan if self.streak == 6 else 1.0

    class JaxRisky(probes.JaxConstant):
        def step(self, key, state, action):
            streak = state * action + action
            return streak, jnp.zeros(1), jnp.where(streak == 6, jnp.nan, 1), False, False, {}

    messages = []
    for env in (Risky, JaxRisky):
        for seed in range(3):
            with pytest.raises(up.UpslopeError) as caught:
                drive.train(drive.small(learning_rate=0), env, steps=6_400, seed=seed)
            messages.append(str(caught.value))
    assert messages[:3] == messages[3:]
    assert not all("Environment 0" in message for message in messages)


@pytest.mark.parametrize("compiled", [True, False])
def test_divergence_is_refused_and_not_saved(compiled, tmp_path):
    settings = drive.small(learning_rate=up.Linear(0, 1e30))
    with pytest.raises(up.UpslopeError, match="diverged by step 128"):
        drive.train(settings, "CartPole-v1", compiled=compiled, out=tmp_path)
    assert all(np.isfinite(x).all() for x in drive.weights(up.load(tmp_path)))


def test_a_run_refused_before_it_learns_leaves_its_folder_free(tmp_path):
    with pytest.raises(up.UpslopeError, match="non-finite"):
        drive.train(drive.small(), lambda: Spoiled("level", at=3), out=tmp_path)
    assert drive.train(drive.small(), lambda: Spoiled(None), out=tmp_path).steps == 256


def test_a_run_goes_on_once_its_environment_is_mended(tmp_path):
    with pytest.raises(up.UpslopeError, match="non-finite"):
        drive.train(drive.small(), lambda: Spoiled("level"), steps=640, out=tmp_path)
    run = drive.resume(tmp_path, env=lambda: Spoiled(None))
    assert [row["steps"] for row in run.history] == list(range(64, 641, 64))
