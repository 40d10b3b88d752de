"""Files that release 0.1 wrote, with the actions that it took from them."""

import json
import shutil

import jax
import numpy as np
import pytest

import upslope as up
from tests.support import drive, probes
from upslope.inference.policy import parts_of
from upslope.io.run_folder import RunFolder
from upslope.training import resuming

BOXES = "ddpg", "td3", "sac", "dice-sac"
CHOICES = "dqn", "pqn", "dice-pruned", "option-critic", "eigenoption-critic"
CHOICES += "impala", "a3c", "a2c", "trpo"


def fixture(name, tmp_path):
    folder = shutil.copytree(drive.FIXTURES / name, tmp_path / "run")
    return folder, json.loads((folder / "actions.json").read_text())


def trial_numbers(name, tmp_path, trials):
    """The trials of a saved study, once it has gone on."""
    folder = shutil.copytree(drive.FIXTURES / name, tmp_path / "study")
    agent = up.PPO(num_envs=2, rollout_steps=8, hidden=(3,), epochs=1)
    sizes = {"steps": 80, "seeds": 1, "confirm_seeds": 1, "eval_episodes": 2, "progress": False}
    found = up.tune(agent, "CartPole-v1", trials=trials, out=folder, **sizes)
    return [trial["number"] for trial in found.trials]


def on_meters(policy):
    """The sixth observation holds the rare alarm, which lies far out in the tail."""
    env, actions = probes.Meters(), []
    obs, _ = env.reset(seed=0)
    policy.reset()
    for step in range(20):
        obs["meters"][3] = step == 5
        actions.append(float(policy.act(obs, reward=0.5)[0]))
        obs = env.step([0.0])[0]
    return actions


def test_a_run_of_format_1_acts_as_it_did_and_resumes(tmp_path):
    folder, expected = fixture("format-1", tmp_path)
    actions = drive.play(up.load(folder), probes.Track())
    assert [int(x["move"]) for x in actions] == expected["move"]
    assert [x["tip"][0] for x in actions] == pytest.approx(expected["tip"], abs=1e-5)
    run = drive.resume(folder, env=probes.JaxTrack, steps=192)
    assert [row["steps"] for row in run.history] == [64, 128, 192]


@pytest.mark.integration
@pytest.mark.parametrize("name", drive.quick_only(BOXES + CHOICES, "dqn", "sac", "dice-pruned"))
def test_so_do_the_other_agents_runs_of_format_1(name, tmp_path):
    folder, expected = fixture(f"format-1-{name}", tmp_path)
    kind = "boxes" if name in BOXES else "choices"
    actions = drive.play(up.load(folder), probes.fitted(probes.Track, kind)())
    assert np.hstack(jax.tree.leaves(actions)) == pytest.approx(expected, abs=1e-5)
    assert drive.resume(folder, env=probes.fitted(probes.JaxTrack, kind), steps=48).steps == 48


@pytest.mark.integration
@pytest.mark.parametrize("name", ["meters-ppo", "meters-sac"])
def test_runs_of_format_1_on_a_python_environment_in_raw_units(name, tmp_path):
    folder, expected = fixture(f"format-1-{name}", tmp_path)
    for kind, actions in expected.items():
        policy = up.load(folder / "seed-0" / f"{kind}.safetensors")
        assert on_meters(policy) == pytest.approx(actions, abs=1e-5)
        policy.save(tmp_path / "again")
        assert on_meters(up.load(tmp_path / "again")) == on_meters(policy)
    assert drive.resume(folder, env=probes.Meters, steps=3072).steps == 3072


@pytest.mark.integration
def test_a_learner_with_replay_of_format_1_goes_on(tmp_path):
    folder, expected = fixture("format-1-learner", tmp_path)
    learner, env = up.Learner.load(folder / "learner.safetensors"), probes.Meters()
    actions = on_meters(learner.policy)
    del actions[5], expected[5]  # Its training met no alarm.
    assert actions == pytest.approx(expected, abs=1e-5)
    obs, _ = env.reset(seed=0)
    for _ in range(2):  # Two more steps are waiting.
        obs, *result, _ = env.step(learner.act(obs))
        learner.observe(obs, *result)
    assert learner.update().item_losses["q1"].shape == (4,)
    assert learner.steps == 20


@pytest.mark.filterwarnings("ignore::upslope.UpslopeWarning")
def test_a_study_goes_on_from_release_0_1(tmp_path):
    assert trial_numbers("format-1-study", tmp_path, trials=1) == [0, 1]


@pytest.mark.parametrize("name", ["sac", "dice-sac"])
def test_settings_that_are_newer_than_a_run_do_not_change_it(name, tmp_path):
    folder = fixture(f"format-1-{name}", tmp_path)[0]
    for agent in (parts_of(up.load(folder)).settings, recorded_config(folder).agent):
        values = agent.values()
        assert (values["actor_period_updates"], values["entropy_per_dimension"]) == (1, -1)
        assert not values["project_weights"]


def test_a_recurrent_critic_of_format_1_reads_the_whole_rnn(tmp_path):
    folder = fixture("format-1", tmp_path)[0]
    for agent in (parts_of(up.load(folder)).settings, recorded_config(folder).agent):
        assert agent.memory
        assert agent.critic_memory_scale == 1


def recorded_config(folder):
    return resuming.recorded_config(RunFolder.at(folder), {"env": probes.JaxTrack})
