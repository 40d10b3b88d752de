"""Everything that `env` may be, and what conflicts with it."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import upslope as up
from tests.support import awkward_envs, drive, probes
from upslope.envs.spec import resolve


class Watched(probes.Constant):
    closed = False

    def close(self):
        self.closed = True


def test_an_instance_is_one_environment_and_stays_open():
    env = Watched()
    run = drive.train(drive.small(num_envs=None), env, steps=16)
    assert (run.policy.agent.num_envs, env.time, env.closed) == (1, 1, False)


def test_a_vector_environment_fixes_the_count_and_stays_open():
    env = SyncVectorEnv([Watched] * 4)
    assert drive.train(drive.small(num_envs=None), env).policy.agent.num_envs == 4
    assert not env.closed


def test_environments_from_a_factory_are_closed():
    made = []
    drive.train(drive.small(), lambda: made.append(Watched()) or made[-1], eval_every=128)
    assert len(made) > 4
    assert all(env.closed for env in made)


def test_a_file_can_be_named_and_reaches_workers(tmp_path):
    (tmp_path / "neighbour.py").write_text("from tests.support.probes import Constant")
    (tmp_path / "my env.py").write_text("import neighbour\nclass Mine(neighbour.Constant): pass")
    name = f"{tmp_path}/my env.py:Mine"
    run = drive.train(drive.small(), name, env_kwargs={"limit": 2}, env_workers=2)
    assert run.history[-1]["episode/length"] == 2
    with pytest.raises(up.UpslopeError, match="Did you mean 'Mine'"):
        drive.train("ppo", f"{tmp_path}/my env.py:Mina")


def test_a_locally_registered_id_reaches_workers(monkeypatch):
    spec = gym.envs.registration.EnvSpec(
        "Local-v0", lambda: probes.Constant(9), max_episode_steps=3
    )
    monkeypatch.setitem(gym.registry, "Local-v0", spec)
    assert drive.train(drive.small(), "Local-v0", env_workers=2).history[-1]["episode/length"] == 3


def test_tuples_of_choices_from_gymnasium_train():
    policy = drive.train(drive.small(), "Blackjack-v1").policy
    assert policy.act((14, 10, 0)) in (0, 1)


def test_gymnasiums_native_vector_environment_trains():
    env = gym.make_vec("CartPole-v1", 4, vectorization_mode="vector_entry_point")
    for row in drive.train(drive.small(), env, steps=640).history[1:]:
        assert row.get("episode/return") == row.get("episode/length")


@pytest.mark.parametrize(
    "make",
    [
        lambda: gym.wrappers.TimeLimit(awkward_envs.MaskMethod(), 9),
        lambda: SyncVectorEnv([lambda: gym.Wrapper(awkward_envs.MaskMethod())] * 4),
        lambda: SyncVectorEnv([awkward_envs.MaskInInfo] * 4, autoreset_mode="SameStep"),
        lambda: gym.vector.VectorWrapper(SyncVectorEnv([awkward_envs.MaskInInfo] * 4)),
        lambda: SyncVectorEnv([awkward_envs.MaskInObservation] * 4, autoreset_mode="SameStep"),
    ],
)
def test_masks_are_found_behind_wrappers_and_vectors(make):
    """These environments raise on an illegal move."""
    policy = drive.train(drive.small(), make).policy
    assert up.evaluate(policy, make, episodes=9, sample=True).lengths.tolist() == [3] * 9


def test_a_mask_may_be_missing_from_some_infos():
    class Late(probes.Constant):
        def step(self, action):
            assert self.time == 0 or action == 1
            return *super().step(action)[:4], {"action_mask": [0, 1]}

    assert drive.train(drive.small(), Late).history[-1]["policy/entropy"] < 0.2


def test_a_mask_may_be_a_property():
    class Bare(probes.Constant):
        action_masks = property(lambda self: [self.time < 0, True])

    assert drive.train(drive.small(), Bare).history[-1]["policy/entropy"] == 0


def without_mode():
    env = SyncVectorEnv([probes.Constant])
    del env.metadata["autoreset_mode"], env.autoreset_mode
    return env


SHARED = probes.Constant()


@pytest.mark.parametrize(
    ("env", "options", "words"),
    [
        ("CartPol-v1", {}, "Did you mean 'CartPole-v1'"),
        ("Zzzzzzzz", {}, "file.py:Name"),
        ("nowhere.py:Env", {}, "no file nowhere.py"),
        ("env.py", {}, "file.py:Name"),
        ("no_such_package:Env-v0", {}, "No module named 'no_such_package'"),
        (42, {}, "42 is not an environment"),
        (lambda: None, {}, "None is not an environment"),
        (gym.Env, {}, "has no observation_space"),
        (lambda: SHARED, {}, "same environment twice"),
        (without_mode, {}, "autoreset_mode"),
        (probes.Constant, {"env_kwargs": {"limt": 3}}, "unexpected keyword argument 'limt'"),
        (probes.Constant, {"compiled": True}, "compiled=True needs a JAX environment"),
        (probes.Constant, {"env_workers": 5}, "more than num_envs=4"),
        (probes.JaxConstant, {"compiled": False}, "compiled=False cannot apply"),
        ("CartPole-v1", {"env_workers": 2}, "runs compiled"),
        (probes.Constant(), {}, "num_envs=4 conflicts"),
        (probes.Constant(), {"env_kwargs": {"limit": 3}}, "already made"),
        (SyncVectorEnv([probes.Constant] * 4), {"seeds": 2}, "never cloned"),
        (SyncVectorEnv([probes.Constant] * 4), {"env_workers": 2}, "cannot clone"),
        (SyncVectorEnv([probes.Constant] * 4), {"eval_every": 9}, "separate eval_env"),
        (probes.Constant, {"eval_env": "CartPole-v1"}, "eval_env does not fit"),
    ],
)
def test_refusals_name_the_cause(env, options, words):
    with pytest.raises(up.UpslopeError, match=words):
        drive.train(drive.small(), env, **options)


class OldReset(probes.Constant):
    def reset(self, *, seed=None, options=None):
        return np.zeros(2)


class Unseedable(probes.Constant):
    def reset(self):
        return np.zeros(1), {}


class Swapped(probes.Constant):
    def step(self, action):
        return self.observe(), False, 0.7, False, {}


class TwoRewards(probes.Constant):
    def pay(self, action):
        return np.ones(2)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (OldReset, r"must return \(observation, info\)"),
        (Unseedable, "takes no seed"),
        (Swapped, "must be true or false, not 0.7"),
        (TwoRewards, "reward must be one number"),
    ],
)
def test_a_broken_interface_is_explained(env, words):
    batch = resolve(env, None, None).open(1)
    with pytest.raises(up.UpslopeError, match=words):
        batch.step((batch.reset(0), np.zeros(1, int))[1])
