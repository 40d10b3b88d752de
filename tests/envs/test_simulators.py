"""The environment that trains is the one that the user set up."""

import importlib
import socket
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import upslope as up
from tests.support import drive, probes
from upslope.cli.main import main
from upslope.envs.gymnasium_vector import autoreset_mode
from upslope.envs.probing import probe
from upslope.envs.spec import resolve

WORLD = {}


class SharedDraw(probes.Lottery):
    shown = property(lambda self: WORLD.get("shown", 0), lambda self, x: WORLD.update(shown=x))


class SharedClock(probes.Counter):
    """Its other reading is noise that no seed sets."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    time = property(lambda self: WORLD["time"], lambda self, x: WORLD.update(time=x))

    def observe(self):
        return np.float32([self.time, np.random.default_rng().random()])


class SharedTurns(probes.Constant):
    """Only one action is legal at each step, and any other raises."""

    time = SharedClock.time

    def action_masks(self):
        return [self.time % 2 == action for action in range(2)]

    def step(self, action):
        assert self.action_masks()[action]
        return super().step(action)


class GlobalNoise(probes.Constant):
    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)  # noqa: NPY002
        return super().reset(seed=seed)

    def observe(self):
        return np.float32([np.random.random()])  # noqa: NPY002


class Coin(probes.Constant):
    def observe(self):
        return np.float32([np.random.default_rng().random() < 0.5])


def licensed():
    """A class of which only one can be open, as it holds a socket of its own making."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()

    class Licensed(probes.Lottery):
        def __init__(self):
            super().__init__()
            self.close = socket.create_server(address).close

    return Licensed


AUTOMATIC = drive.small(num_envs=None)


@pytest.mark.parametrize("env", [SharedDraw, SharedClock, SharedTurns, licensed()])
def test_a_simulator_that_exists_once_trains_as_one_environment(env, capsys):
    assert "one-copy" in [finding.kind for finding in up.check(env, steps=50).findings]
    assert drive.train(AUTOMATIC, env, progress=True).policy.agent.num_envs == 1
    assert "Only one environment is used" in capsys.readouterr().err
    for agent, options in [
        (drive.small(), {}),
        (AUTOMATIC, {"seeds": 2}),
        (AUTOMATIC, {"eval_every": 64}),
    ]:
        with pytest.raises(up.UpslopeError, match=r"only one instance.*num_envs=1"):
            drive.train(agent, env, **options)


@pytest.mark.slow
def test_a_shared_simulator_has_one_environment_in_each_worker():
    assert drive.train(AUTOMATIC, SharedDraw, env_workers=2).policy.agent.num_envs == 2


@pytest.mark.parametrize("env", [GlobalNoise, Coin, probes.Everything, probes.Lottery])
def test_shared_or_unseeded_random_numbers_are_no_shared_simulator(env):
    before = np.random.get_state()[1].copy()  # noqa: NPY002
    assert probe(resolve(env, None, None)).source.only_one is None
    assert np.array_equal(np.random.get_state()[1], before)  # noqa: NPY002


def test_few_environments_are_built_and_all_are_closed():
    built, closed = [], []

    class Counted(probes.Constant):
        def __init__(self):
            super().__init__()
            built.append(self)

        def close(self):
            closed.append(self)

    drive.train(drive.small(), Counted, steps=640, eval_every=64)
    assert len(built) == len(closed) == len(set(closed)) == 4 + 1


WRAPPERS = gym.wrappers
NORMALISED = {
    "NormalizeObservation": [
        lambda: WRAPPERS.TimeLimit(WRAPPERS.NormalizeObservation(probes.Lottery()), 9),
        lambda: WRAPPERS.vector.NormalizeObservation(SyncVectorEnv([probes.Lottery] * 4)),
    ],
    "NormalizeReward": [
        lambda: SyncVectorEnv([lambda: WRAPPERS.NormalizeReward(probes.Lottery())] * 4),
        lambda: WRAPPERS.vector.NormalizeReward(SyncVectorEnv([probes.Lottery] * 4)),
    ],
}


@pytest.mark.parametrize(("name", "env"), [(x, y) for x in NORMALISED for y in NORMALISED[x]])
def test_wrappers_with_running_statistics_are_refused_by_name(name, env):
    with pytest.raises(up.UpslopeError, match=name):
        drive.train(drive.small(), env)


@pytest.mark.parametrize(
    "pair",
    [
        lambda x: (WRAPPERS.RecordEpisodeStatistics(x), WRAPPERS.TimeLimit(x, 9)),
        lambda x: (SyncVectorEnv([lambda: x]), x),
        lambda x: (x, lambda: WRAPPERS.TimeLimit(x, 9)),
        lambda _: (SharedClock(), SharedClock()),
        lambda _: (SharedClock, SharedClock),
    ],
)
def test_an_eval_env_that_is_the_training_simulator_is_refused(pair):
    env, other = pair(probes.Lottery())
    with pytest.raises(up.UpslopeError, match="would disturb the training episodes"):
        drive.train(AUTOMATIC, env, eval_env=other)


def test_the_autoreset_mode_is_the_environments_own():
    env = gym.vector.VectorWrapper(SyncVectorEnv([probes.Counter], autoreset_mode="SameStep"))
    env.unwrapped.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # As 1.3 shares it.
    assert autoreset_mode(env) == AutoresetMode.SAME_STEP


class Reusing(probes.Constant):
    def __init__(self):
        super().__init__()
        self.array = np.zeros(1, np.float32)

    def observe(self):
        self.array[0] = self.time
        return self.array


@pytest.mark.parametrize(
    "kind",
    [SyncVectorEnv, pytest.param(partial(AsyncVectorEnv, context="spawn"), marks=pytest.mark.slow)],
)
def test_a_reused_array_in_same_step_mode_is_refused_and_an_equal_one_is_not(kind):
    def vector(env):
        return lambda: kind([env] * 4, autoreset_mode=AutoresetMode.SAME_STEP)

    with pytest.raises(up.UpslopeError, match="reuses its array"):
        drive.train(drive.small(), vector(Reusing))
    assert drive.train(drive.small(), vector(probes.Constant)).steps == 256


class Levels(probes.Constant):
    level = 0

    def pay(self, action):
        return float(self.level)

    def harder(self, by):
        self.level += by
        return self.level


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (lambda: WRAPPERS.TimeLimit(Levels(), 9), {}),
        (Levels, {"env_workers": 2}),
        (lambda: SyncVectorEnv([Levels] * 4), {}),
        pytest.param(
            lambda: AsyncVectorEnv([Levels] * 4, context="spawn"), {}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_callback_reaches_the_training_environments(env, options):
    answers, rows = [], []

    def curriculum(row):
        rows.append(row)
        row.envs.set_attr("level", row["steps"])
        answers.append(row.envs.call("harder", by=1))
        with pytest.raises(up.UpslopeError, match="levle"):
            row.envs.set_attr("levle", 1)

    history = drive.train(drive.small(), env, callback=curriculum, **options).history
    assert answers == [[steps + 1] * 4 for steps in (64, 128, 192, 256)]
    assert [row["episode/return"] > 0 for row in history] == [False, True, True, True]
    assert rows == history
    with pytest.raises(up.UpslopeError, match="run is over"):
        rows[0].envs.call("level")


def test_a_compiled_environment_has_no_environments_to_reach():
    with pytest.raises(up.UpslopeError, match="compiled=False"):
        drive.train(drive.small(), "CartPole-v1", callback=lambda row: row.envs.call("gravity"))


def test_workers_have_the_constants_that_the_script_set(tmp_path, monkeypatch):
    (tmp_path / "plant_settings.py").write_text(
        "from tests.support.probes import Constant\nPRICES = {'pay': 1.0}\n"
        "class Plant(Constant):\n    factor = 1\n"
        "    def pay(self, action): return PRICES['pay'] * self.factor\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    plant = importlib.import_module("plant_settings")
    plant.PRICES["pay"], plant.Plant.factor = 2.0, 3
    run = drive.train(drive.small(), plant.Plant, env_workers=2)
    assert run.history[-1]["episode/return"] == 5 * 2 * 3


class Year(probes.Constant):
    """Replays a table from its first row, beside a reading that starts at random."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, anywhere=False):
        super().__init__(limit=2_500)
        self.anywhere = anywhere

    def observe(self):
        self.start = self.start if self.time else self.anywhere * self.np_random.integers(10**4)
        return np.float32([np.sin(self.start + self.time), self.np_random.random()])


@pytest.mark.parametrize("anywhere", [False, True])
def test_environments_that_would_all_see_the_same_first_rows_are_pointed_out_early(anywhere):
    checkup = up.check(Year, steps=2_600, env_kwargs={"anywhere": anywhere})
    assert [finding.kind for finding in checkup.findings] == ["start"] * (not anywhere)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        early = {"callback": lambda row: row["steps"] > 1_000, "env_kwargs": {"anywhere": anywhere}}
        drive.train(drive.small(), Year, steps=4_000, **early)
    assert sum("start their episodes at the same" in str(x.message) for x in caught) == (
        not anywhere
    )


def test_a_package_in_the_working_folder_is_found_by_id_or_by_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*importlib.import_module("sys").path])
    (tmp_path / "mill" / "envs").mkdir(parents=True)
    for name, text in {
        "__init__": "import gymnasium\ngymnasium.register('Mill-v0', 'mill.envs.main:make')",
        "limits": "STEPS = 3",
        "envs/main": "from tests.support.probes import Lottery\nfrom ..limits import STEPS\n"
        "def make(): return Lottery(STEPS)",
    }.items():
        (tmp_path / "mill" / f"{name}.py").write_text(text)
    assert up.check("mill/envs/main.py:make", steps=20).ok
    drive.train(drive.small(), "mill:Mill-v0", out="run")
    assert main(["eval", "run"]) == 1
    assert "--env mill:Mill-v0" in capsys.readouterr().err
    assert main(["eval", "run", "--env", "mill:Mill-v0", "--episodes", "2"]) == 0


class Configured(probes.Constant):
    def __init__(self, env_config):
        super().__init__(**env_config)


class Old(probes.Constant):
    def step(self, action):
        return super().step(action)[:4]


@pytest.mark.parametrize(
    ("env", "kwargs", "words"),
    [
        (Configured, {"limit": 3}, 'nest them: env_kwargs={"env_config"'),
        (Configured, None, "one argument env_config"),
        (lambda: WRAPPERS.TimeLimit(Old(), 9), None, "old Gym API"),
    ],
)
def test_other_libraries_conventions_are_named(env, kwargs, words):
    with pytest.raises(up.UpslopeError, match=words):
        drive.train(drive.small(), env, env_kwargs=kwargs)


@pytest.mark.parametrize(("value", "severity"), [(1.00012, "warning"), (1.2, "error")])
def test_a_slight_excess_over_a_bound_is_no_error(value, severity):
    class Over(probes.Lottery):
        observation_space = gym.spaces.Box(-1, 1, (1,))

        def observe(self):
            return np.float32([value * np.sign(super().observe()[0])])

    assert [x[:2] for x in up.check(Over, steps=50).findings] == [(severity, "space")]
