"""Files of format 2, with the actions that their policies took when they were written."""

import numpy as np
import pytest
from gymnasium import spaces

import upslope as up
from examples.simulators.reach import Reach
from examples.simulators.scheduling import Jobs
from tests.io.test_format_1 import fixture, on_meters, trial_numbers
from tests.nets.test_sets import Queue
from tests.support import drive, probes
from upslope.inference.policy import parts_of

RUNS = {
    "cost-curiosity": probes.Track,
    "hindsight": Reach,
    "sequence": Queue,
    "iql": probes.Track,
    "ppo-with-data": probes.Track,
    "sac-with-data": probes.Track,
}


def at_the_start(policy, env):
    """The value of the first observation, and the action there."""
    obs, info = env.reset(seed=0)
    action = policy.act(obs, mask=info.get("action_mask"))
    value = policy.value(obs, mask=info.get("action_mask"))
    return [float(value), *spaces.flatten(env.action_space, action).tolist()]


@pytest.mark.integration
@pytest.mark.parametrize("name", drive.quick_only(["ppo", "sac"], "sac"))
def test_a_run_acts_as_it_did_and_resumes(name, tmp_path):
    folder, expected = fixture(f"format-2-{name}", tmp_path)
    assert on_meters(up.load(folder)) == pytest.approx(expected, abs=1e-5)
    assert drive.resume(folder, env=probes.Meters, steps=160).steps == 160


def test_a_compiled_run_resumes(tmp_path):
    folder, expected = fixture("format-2-compiled", tmp_path)
    actions = drive.play(up.load(folder), probes.Track())
    assert [x["tip"][0] for x in actions] == pytest.approx(expected, abs=1e-5)
    run = drive.resume(folder, env=probes.JaxTrack, steps=192)
    assert [row["steps"] for row in run.history] == [64, 128, 192]


@pytest.mark.integration
def test_a_learner_goes_on(tmp_path):
    folder, expected = fixture("format-2-learner", tmp_path)
    learner, env = up.Learner.load(folder / "learner.safetensors"), probes.Meters()
    assert on_meters(learner.policy) == pytest.approx(expected, abs=1e-5)
    obs, _ = env.reset(seed=0)
    for _ in range(2):  # Two more steps are waiting.
        obs, *result, _ = env.step(learner.act(obs))
        learner.observe(obs, *result)
    assert learner.update()
    assert learner.steps == 20


@pytest.mark.integration
def test_a_run_with_a_set_a_critic_and_a_changed_setting_opens(tmp_path):
    folder, expected = fixture("format-2-sets", tmp_path)
    policy, obs = up.load(folder), Jobs().reset(seed=0)[0]
    assert [policy.value(obs), *policy.probabilities(obs)] == pytest.approx(expected, abs=1e-4)
    assert drive.resume(folder, env=Jobs, steps=192).policy.agent.learning_rate == 0.02


def test_a_run_on_data_opens_with_its_data_and_resumes(tmp_path):
    folder, expected = fixture("format-2-data", tmp_path)
    data, obs = up.Dataset.read(folder / "data.safetensors"), {"place": [1.0], "time": 2}
    assert data.returns.tolist() == expected["returns"]
    assert up.load(folder).act(obs, mask=True)["push"] == pytest.approx(expected["push"], abs=1e-5)
    assert drive.resume(folder, steps=150).steps == 150


@pytest.mark.integration
@pytest.mark.parametrize("name", drive.quick_only(RUNS, "cost-curiosity"))
def test_add_ons_sequences_and_data_keep_their_state(name, tmp_path):
    folder, expected = fixture(f"format-2-{name}", tmp_path)
    assert at_the_start(up.load(folder), RUNS[name]()) == pytest.approx(expected, abs=1e-4)
    env = {} if name == "iql" else {"env": RUNS[name]}
    assert drive.resume(folder, steps=1_600, **env).steps == 1_600


def test_a_learner_keeps_its_first_observations():
    """The first was a placeholder, and the offset is chosen from the others after loading."""
    learner = up.Learner.load(drive.FIXTURES / "learner-2-first-steps.safetensors")
    for t in range(3, 16):
        learner.act([1.75e9 + t])
        learner.observe([1.75e9 + t + 1], 0.0, False, False)
    learner.update()
    (found,) = parts_of(learner.policy).normalizers.values()
    assert found.scale == pytest.approx(np.arange(1, 16).std(), rel=0.1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::upslope.UpslopeWarning")
def test_a_study_goes_on(tmp_path):
    assert trial_numbers("format-2-study", tmp_path, trials=2) == [0, 1]
