"""Each fault alone, in an environment that is otherwise sound."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import upslope as up
from tests.support import awkward_envs, probes
from upslope.cli.main import main


class Outside(probes.Lottery):
    observation_space = gym.spaces.Box(-1, 1, (1,))


class Reusing(probes.Lottery):
    buffer = np.zeros(1, np.float32)

    def observe(self):
        self.buffer[:] = super().observe()
        return self.buffer


class Unseeded(probes.Lottery):
    def reset(self, *, seed=None, options=None):
        return super().reset()


class Offset(probes.Lottery):
    def observe(self):
        return super().observe() / 100 + 1e5


class Wide(probes.Lottery):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def observe(self):
        return super().observe().astype(float) / 1_000 + 3e5


class OwnGenerator(probes.Lottery):
    def __init__(self):
        super().__init__()
        self.np_random = np.random.default_rng(42)

    def reset(self, *, seed=None, options=None):
        return super().reset()


def paying(amount):
    return type("Paying", (probes.Lottery,), {"pay": lambda *_: amount})


def acting_in(low, high):
    return type("Acting", (probes.Constant,), {"action_space": gym.spaces.Box(low, high, (1,))})


FAULTS = {
    "outside": (Outside, "space"),
    "reusing": (Reusing, "reuse"),
    "reusing instance": (Reusing(), "reuse"),
    "unseeded": (Unseeded, "seeding"),
    "own generator": (OwnGenerator, "seeding"),
    "terminates": (partial(probes.Lottery, 5, ("terminated",)), "time-limit"),
    "both flags": (partial(probes.Lottery, 5, ("terminated", "truncated")), "time-limit"),
    "jax terminates": (probes.JaxConstant(5, ("terminated",)), "time-limit"),
    "endless": (partial(probes.Lottery, 5, ()), "no-time-limit"),
    "offset": (Offset, "scale"),
    "huge reward": (paying(1e9), "scale"),
    "tiny reward": (paying(1e-9), "scale"),
    "no reward": (paying(0.0), "reward"),
    "unbounded": (acting_in(0, np.inf), "bounds"),
    "vast": (acting_in(-1e9, 1e9), "bounds"),
    "nan": (awkward_envs.NanObservation, "refused"),
    "old api": (awkward_envs.OldStepApi, "refused"),
    "text": (awkward_envs.Words, "refused"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_and_nothing_else(name):
    env, kind = FAULTS[name]
    checkup = up.check(env, steps=500)
    assert [finding.kind for finding in checkup.findings] == [kind]
    assert checkup.ok == (kind not in ("space", "refused"))


def vector():
    return gym.vector.SyncVectorEnv([probes.Lottery] * 3)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Taxi-v4", probes.Track, vector])
def test_sound_environments_pass(env):
    assert up.check(env, steps=1_000).findings == ()


@pytest.mark.parametrize("kind", ["MaskInInfo", "MaskInObservation", "MaskMethod"])
def test_masks_are_obeyed(kind):
    """These raise at an illegal action."""
    assert up.check(getattr(awkward_envs, kind), steps=300).masked


def test_the_random_return_and_the_agents():
    checkup = up.check(probes.Lottery, steps=5_000)
    assert checkup.random_return == pytest.approx(2.5, abs=0.15)
    assert checkup.masked is False
    assert {"dqn", "sac", "td3"} & set(checkup.agents) == {"dqn", "sac"}


def test_parallel_environments_do_not_favour_short_episodes():
    copies = [partial(probes.Constant, length, ("terminated",)) for length in (5, 300)]
    checkup = up.check(gym.vector.SyncVectorEnv(copies), steps=400)
    assert (checkup.random_return, checkup.findings) == (152.5, ())


def test_the_command(capsys):
    assert main(["check", "CartPole-v1", "--steps", "3e2"]) == 0
    assert "No problem found.\nSpeed: " in capsys.readouterr().out
    assert main(["check", f"{__file__}:Outside", "--steps", "100"]) == 1
    assert "error [space]: observation[0] ranged from" in capsys.readouterr().out


def test_an_offset_in_float64_is_no_fault():
    assert up.check(Wide, steps=300).findings == ()
