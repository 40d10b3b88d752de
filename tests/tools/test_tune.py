from functools import partial

import jax
import numpy as np
import pytest

import upslope as up
from tests.support import drive, probes, processes
from upslope.cli.main import main
from upslope.core.prng import training_seed
from upslope.io.config_file import read_config
from upslope.registry import ONLINE_AGENTS
from upslope.tools.search_space import SearchSpace
from upslope.training.run_config import RunConfig

pytestmark = pytest.mark.filterwarnings("ignore:On fresh seeds")
ONLY_RATE = dict.fromkeys(("gamma", "gae_lambda", "entropy_weight", "clip_range"))
BRIEFLY = {"steps": 640, "seeds": 2, "confirm_seeds": 2, "eval_episodes": 8, "progress": False}


class Seen(probes.Lottery):
    seeds = []  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        self.seeds.extend([seed] * (seed not in (None, 0, 1)))  # The probe takes 0 and 1.
        return super().reset(seed=seed)


@pytest.mark.slow
def test_the_winner_is_confirmed_on_fresh_seeds_and_written_as_a_config(tmp_path):
    space = {**ONLY_RATE, "learning_rate": [0, 0.01, 1e38, -1]}
    start = drive.small(learning_rate=0)
    found = up.tune(start, Seen, space=space, trials=10, pruning=False, out=tmp_path, **BRIEFLY)
    states = {x["settings"]["learning_rate"]: x["state"].split(":")[0] for x in found.trials}
    assert states == {0: "complete", 0.01: "complete", 1e38: "diverged", -1: "refused"}
    assert found.agent == drive.small(learning_rate=0.01)
    assert found.returns.min() > 4 > found.start_returns.max()
    confirming = Seen.seeds.index(training_seed(2, 0, 0))  # The trials had the seeds 0 and 1.
    assert set(Seen.seeds[confirming:]).isdisjoint(Seen.seeds[:confirming])
    config = RunConfig.from_values(read_config(found.config))
    assert (config.agent, config.options.steps, config.options.seeds) == (found.agent, 640, 1)


@pytest.mark.slow
def test_settings_that_are_drawn_again_are_not_trained_again():
    def resets(trials):
        Seen.seeds.clear()
        space = {**ONLY_RATE, "learning_rate": [0.01]}
        found = up.tune(drive.small(), Seen, space=space, trials=trials, **BRIEFLY)
        assert [x["score"] for x in found.trials] == [found.trials[0]["score"]] * trials
        return len(Seen.seeds)

    assert 0 < resets(1) == resets(3)


@pytest.mark.slow
def test_poor_trials_are_pruned():
    space = {**ONLY_RATE, "learning_rate": {"low": 1e-6, "high": 1e-2, "log": True}}
    agent = drive.small(gamma=0.9)
    found = up.tune(agent, "CartPole-v1", space=space, trials=15, **{**BRIEFLY, "steps": 3_200})
    assert {x["state"] for x in found.trials[:5]} == {"complete"}
    assert "pruned" in {x["state"] for x in found.trials}


@pytest.mark.slow
def test_trials_in_the_usual_space_compile_nothing_more():
    compiled, env = [], probes.CueAndRecall()

    def listen(name, *_, **__):
        compiled.append(name.endswith("jaxpr_to_mlir_module_duration"))

    def count(trials):
        compiled.clear()
        up.tune(drive.small(), env, trials=trials, **BRIEFLY)
        return sum(compiled)

    jax.monitoring.register_event_duration_secs_listener(listen)
    count(1)
    assert 0 < count(1) == count(6)
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("name", ONLINE_AGENTS)
def test_each_agents_usual_space_holds_only_traced_hyperparameters_and_only_valid_values(name):
    space = SearchSpace.of(ONLINE_AGENTS[name], None, set())
    assert len(space.ranges) >= 3
    for setting, entry in space.ranges.items():
        for value in entry if isinstance(entry, list) else (entry["low"], entry["high"]):
            assert (
                ONLINE_AGENTS[name].changed(**{setting: value}).structure()
                == ONLINE_AGENTS[name].structure()
            )


@pytest.mark.slow
def test_a_killed_study_goes_on(tmp_path, capsys):
    command = "tune a2c CartPole-v1 --steps 3e4 --seeds 1 --confirm-seeds 1 --gamma 0.9 --out"
    command = [*command.split(), str(tmp_path)]
    study = processes.python("-m", "upslope", *command, "--trials", "500")
    assert any(line.startswith("Trial 2 of") for line in study.stderr)
    study.kill()
    study.communicate()
    with (tmp_path / "study.jsonl").open("a") as file:
        file.write('{"op_code": 4, "cut sh')
    assert main([*command, "--trials", "6"]) == 0
    said = capsys.readouterr()
    assert "Trial 2 of" not in said.err
    assert "Trial 6 of 6" in said.err
    assert read_config(tmp_path / "best.yaml")["gamma"] == 0.9
    assert main([*command, "--steps", "100"]) == 1
    assert "holds a study of another" in capsys.readouterr().err


@pytest.mark.slow
def test_code_as_a_choice_a_replay_too_large_and_an_environment_that_changed(tmp_path):
    def encoder(space, key):
        return lambda obs: obs

    space = {"encoder": [encoder], "replay_capacity": [1_000, 10**13], "gamma": "None"}
    tune = partial(up.tune, drive.small(up.DQN), space=space, trials=5, out=tmp_path, **BRIEFLY)
    found = tune(partial(probes.Lottery, 5))
    assert all("encoder" in x["settings"]["encoder"]["code"] for x in found.trials)
    assert {x["state"].split(":")[0] for x in found.trials} == {"complete", "refused"}
    with pytest.raises(up.UpslopeError, match="holds a study of another"):
        tune(partial(probes.Lottery, 6))


def test_a_broken_environment_ends_the_study():
    class Broken(probes.Lottery):
        def pay(self, action):
            return np.nan

    with pytest.raises(up.UpslopeError, match="non-finite reward"):
        up.tune(drive.small(), Broken, **BRIEFLY)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"lr": [1e-3]}, "Did you mean 'learning_rate'"),
        ({"gamma": (0.9, 0.99)}, "a list of choices, a range"),
        ({"gamma": {"low": 0, "high": 1, "log": True}}, "above 0 if it is log"),
        ({"epochs": {"low": 1.5, "high": 4}}, "epochs must be a whole number"),
        ({**ONLY_RATE, "learning_rate": None}, "space is empty"),
    ],
)
def test_a_malformed_space_is_refused(space, message):
    with pytest.raises(up.UpslopeError, match=message):
        up.tune("ppo", "CartPole-v1", space=space)


def test_a_winner_that_loses_to_the_starting_settings_is_not_written(tmp_path):
    start, space = drive.small(learning_rate=0.01), {**ONLY_RATE, "learning_rate": [0]}
    with pytest.warns(up.UpslopeWarning, match="so those are kept"):
        found = up.tune(start, probes.Lottery, space=space, trials=1, out=tmp_path, **BRIEFLY)
    assert found.agent == start
    assert read_config(found.config)["learning_rate"] == 0.01
    assert found.returns.tolist() == found.start_returns.tolist()
