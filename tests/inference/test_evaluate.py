import functools
import random

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv, VectorWrapper

import upslope as up
from tests.support import drive, probes
from upslope.cli.main import main
from upslope.io.run_folder import RunFolder


@pytest.fixture(scope="module")
def policy():
    return drive.train(drive.small(), probes.Lottery).policy


class ShortOrLong(probes.Constant):
    def reset(self, **options):
        result = super().reset(**options)
        self.limit = self.np_random.choice([1, 100])
        return result


def test_episodes_are_assigned_before_they_run(policy):
    """Taking the first 8 to finish would give 1 nearly every time."""
    lengths = [up.evaluate(policy, ShortOrLong, episodes=8, seed=n).lengths for n in range(40)]
    assert np.mean(lengths) == pytest.approx(50.5, abs=8)


ENDLESS = {"limit": -1}
KINDS = {
    "factory": lambda **x: lambda: probes.Constant(**x),
    "instance": probes.Constant,
    "vector": lambda **x: VectorWrapper(SyncVectorEnv([lambda: probes.Constant(**x)] * 3)),
    "jax": probes.JaxConstant,
}


@pytest.mark.parametrize("kind", KINDS)
def test_exactly_the_episodes_asked_for_are_played(policy, kind):
    result = up.evaluate(policy, KINDS[kind](), episodes=11)
    assert result.returns.tolist() == result.lengths.tolist() == [5] * 11
    cut = up.evaluate(policy, KINDS[kind](**ENDLESS), episodes=11, max_episode_steps=7)
    assert cut.returns.tolist() == cut.lengths.tolist() == [7] * 11


def test_episodes_that_show_no_sign_of_ending_are_cut_with_a_warning(policy, monkeypatch):
    monkeypatch.setattr("upslope.inference.evaluator.ENDLESS_STEPS", 100)
    env = probes.Constant(**ENDLESS)
    with pytest.warns(up.UpslopeWarning, match="not ended after 1,000 steps.*cut after 100 steps"):
        assert up.evaluate(policy, env, episodes=3).returns.tolist() == [100] * 3
    assert env.time == 100  # Only the first was given longer.


@pytest.mark.parametrize("sample", [False, True])
def test_it_repeats_and_leaves_the_policy_alone(policy, sample):
    before = drive.weights(policy)
    first, again, other = (
        up.evaluate(policy, probes.Lottery, seed=seed, sample=sample).returns for seed in (0, 0, 1)
    )
    assert first.tolist() == again.tolist() != other.tolist()
    drive.assert_trees_close(drive.weights(policy), before)


def test_memory_and_masks_match_a_plain_loop(recurrent_policy):
    policy, env = recurrent_policy, probes.Track()
    actions = drive.play(policy, env)
    env.reset()
    expected = sum(env.step(action)[1] for action in actions)
    for kind in (probes.Track, probes.JaxTrack):
        assert up.evaluate(policy, kind, episodes=20).returns.tolist() == [expected] * 20


def test_another_environments_spaces_are_refused(policy):
    with pytest.raises(up.UpslopeError, match="made for the observation space"):
        up.evaluate(policy, "CartPole-v1")


class Cases(probes.Lottery):
    """Walks through test cases, each of one step that pays its number."""

    def __init__(self, rewinds=False):
        super().__init__(limit=1)
        self.case, self.rewinds, self.calls = -1, rewinds, 0

    def reset(self, *, seed=None, options=None):
        self.case = 0 if self.rewinds and seed is not None else self.case + 1
        return super().reset(seed=seed)

    def pay(self, action):
        self.calls += 1
        return float(self.case)


class OwnCases(probes.Constant):
    """It rewinds at a seed, which it gives to no base class."""

    case = calls = 0

    def reset(self, *, seed=None, options=None):
        self.case = 0 if seed is not None else self.case + 1
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.calls += 1
        return self.observe(), self.case, True, False, {}


class NoisyCases(OwnCases):
    def reset(self, *, seed=None, options=None):
        self.noise = self.noise if seed is None else np.random.default_rng(seed)
        return super().reset(seed=seed)

    def observe(self):
        return np.float32([self.noise.random()])


class JaxCases(probes.JaxConstant):
    def restart(self, key, state):
        return state, self.observe(0), {}

    def step(self, key, state, action):
        return state + 1, self.observe(0), state, True, False, {}


@pytest.mark.parametrize(
    "env", [Cases, lambda: Cases(rewinds=True), OwnCases, NoisyCases, JaxCases, Cases()]
)
def test_episodes_are_successive_and_no_more_are_played(policy, env):
    assert up.evaluate(policy, env, episodes=30).returns.tolist() == list(range(30))
    if isinstance(env, Cases):
        assert (env.calls, env.case) == (30, 29)


def test_an_environment_that_ignores_its_seed_does_not_repeat_itself(policy):
    class Own(probes.Constant):
        def __init__(self):
            super().__init__(limit=1)
            self.noise = np.random.default_rng(0)

        def pay(self, action):
            return self.noise.random()

    assert len(set(up.evaluate(policy, Own, episodes=20).returns)) == 20


class Weather(probes.Lottery):
    """Pays what its start drew. How many numbers it draws afterwards depends on the actions."""

    def reset(self, **options):
        result = super().reset(**options)
        self.weather = self.np_random.random()
        return result

    def pay(self, action):
        self.np_random.random(1 + action)
        return self.weather


class GlobalWeather(Weather):
    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        if seed is not None:
            random.seed(seed)
        self.weather = random.random()
        return result

    def pay(self, action):
        random.randbytes(8 + 8 * int(action))
        return self.weather


@pytest.mark.parametrize("env", [Weather, GlobalWeather, Cases])
def test_all_seeds_runs_and_evaluations_meet_the_same_episodes(env):
    runs = (drive.train(drive.small(), env, seed=x, seeds=2, eval_every=128) for x in (0, 7))
    rows = [row for run in runs for row in run.history if "eval/return" in row]
    assert (len(rows), len({row["eval/return"] for row in rows})) == (8, 1)


def test_an_episode_that_ends_is_played_whole(policy):
    assert up.evaluate(policy, lambda: probes.Constant(12_000), episodes=1).mean == 12_000
    options = {"eval_every": 256, "max_episode_steps": 3}
    assert drive.train(drive.small(), probes.Constant, **options).history[-1]["eval/return"] == 3


class Site(probes.Constant):
    def __init__(self, limit=5, password=""):
        super().__init__(limit + len(password))


def test_the_best_policy_is_scored_again_on_another_environment(tmp_path):
    drive.train(drive.small(), Site, env_kwargs={"limit": 9}, eval_every=256, out=tmp_path / "run")
    with pytest.warns(up.UpslopeWarning, match="other values of limit"):
        run = drive.resume(tmp_path / "run", env=Site, env_kwargs={"limit": 2}, steps=512)
    assert repr(run.best) == repr(run.policy)
    assert up.evaluate(up.load(run.path / "seed-0" / "best.safetensors"), Site).mean == 2


def test_the_same_environment_gets_the_same_arguments(tmp_path):
    def mean(policy, env=Site, **options):
        return up.evaluate(policy, env, episodes=1, **options).mean

    kwargs = {"limit": 2, "password": "x"}
    run = drive.train(drive.small(), Site, env_kwargs=kwargs, eval_every=256, out=tmp_path / "run")
    assert mean(run.policy) == mean(up.load(run.path)) == run.history[-1]["eval/return"] == 3
    assert mean(run.policy, env_kwargs={}) == mean(run.policy, probes.Constant) == 5
    assert mean(run.policy, functools.partial(Site, limit=7)) == 7
    run.policy.save(tmp_path / "shared")
    with pytest.raises(up.UpslopeError, match="env_kwargs that its file does not hold: password"):
        mean(up.load(tmp_path / "shared"))


@pytest.mark.parametrize(("limit", "evaluations"), [(5, 10), (20, 3), (400, 1), (2_000, 0)])
def test_the_commands_own_evaluations_add_a_fifth_at_most(limit, evaluations, tmp_path, capsys):
    words = f"train ppo {probes.__file__}:Constant --steps 4096 --num-envs 4 --rollout-steps 16"
    words += f" --hidden 16 --epochs 2 --minibatch-size 32 --out {tmp_path}"
    assert main([*words.split(), "--env-kwargs", f"{{limit: {limit}}}"]) == 0
    rows = RunFolder(tmp_path).read_rows(0)
    spent = sum(row.get("eval/steps", 0) for row in rows)
    assert spent <= 4096 / 5
    assert sum("eval/return" in row for row in rows) in (evaluations, evaluations + (limit == 5))
    assert ("eval/return" in rows[-1]) == bool(evaluations)
    printed = capsys.readouterr()
    assert (f"({4096 + spent:,} in all)" if spent else "not evaluated") in printed.out
    assert "No preset is used" in printed.err


def test_a_masked_policy_is_not_scored_without_masks():
    class Masked(probes.Constant):
        def action_masks(self):
            return [True, False]

    with pytest.raises(up.UpslopeError, match="this environment gave none"):
        up.evaluate(drive.train(drive.small(), Masked).policy, probes.Constant, episodes=1)


class Alternate(probes.Constant):
    """Pays for a change of action, which nothing shows. So only a random policy is paid."""

    def __init__(self):
        super().__init__(limit=40)
        self.before = 0

    def pay(self, action):
        paid, self.before = action != self.before, action
        return float(paid)


def test_a_run_says_when_greedy_play_falls_short_and_can_evaluate_by_sampling():
    options = {"steps": 1024, "eval_every": 1024, "progress": False}
    with pytest.warns(up.UpslopeWarning) as caught:
        greedy = up.train(drive.small(), Alternate, **options)
    assert any("eval_sample=True" in str(x.message) for x in caught)
    with pytest.warns(up.UpslopeWarning, match="Greedy play scores"):
        up.evaluate(greedy.policy, Alternate, episodes=3)
    sampled = drive.train(drive.small(), Alternate, eval_sample=True, **options)
    assert greedy.history[-1]["eval/return"] < 1 < 15 < sampled.history[-1]["eval/return"]
