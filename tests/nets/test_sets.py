import functools

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import upslope as up
from examples.simulators.scheduling import Jobs
from tests.support import drive, probes
from upslope.core.observation_keys import ObservationKeys
from upslope.core.offsets import with_offsets
from upslope.core.spaces import Spaces
from upslope.inference.policy import parts_of
from upslope.inference.policy_data import PolicyData, PolicyMetadata
from upslope.nets.encoder import statistics_in

ROWS, close = 5, functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
TABLE = spaces.Box(-9, 9, (ROWS, 2))
OBSERVATION = spaces.Dict(rows=TABLE, real=spaces.MultiBinary(ROWS), clock=spaces.Box(0, 1, (1,)))
PICK = spaces.Discrete(ROWS + 1)
WITH_MORE = spaces.Dict(mode=spaces.Discrete(2), pick=PICK, speed=spaces.Box(0, 1, (1,)))
SET = functools.partial(up.Set, "rows", "real", size=8)
CASES = {
    "ppo": (drive.small(sets=[SET(True)]), PICK),
    "ppo-attention": (drive.small(sets=[SET("pick", attention=True)], memory="gru"), WITH_MORE),
    "dqn": (drive.small(up.DQN, sets=[SET(True)], atoms=3), PICK),
    "sac": (drive.small(up.SAC, sets=[SET("pick")]), WITH_MORE),
    "td3": (drive.small(up.TD3, sets=[SET()]), spaces.Box(0, 1, (1,))),
    "option-critic": (drive.small(up.OptionCritic, sets=[SET(True)]), PICK),
}


@functools.cache
def shaken(name):
    config, action_space = CASES[name]
    agent, state = drive.fresh(config, Spaces.of(OBSERVATION, action_space))
    parts = agent.policies(state)[0], PolicyMetadata(None, {}, 0, 0, False), agent.critics(state)[0]
    return up.Policy(PolicyData(config.resolved(None), agent, *parts))


def by_choice(name, obs):
    if name in ("dqn", "td3"):
        return shaken(name).q_values(obs) if name == "dqn" else np.zeros(ROWS + 1)
    found = shaken(name).probabilities(obs)
    return found["pick"] if isinstance(found, dict) else found


def drawn(seed, count):
    random = np.random.default_rng(seed)
    real = random.permutation(np.arange(ROWS) < count)
    return {"rows": random.normal(size=(ROWS, 2)), "real": real, "clock": [0.5]}, random


each_agent = pytest.mark.parametrize("name", drive.quick_only(CASES, "ppo-attention", "dqn", "sac"))


@pytest.mark.integration
@each_agent
@settings(max_examples=10)
@given(st.integers(0, 99), st.integers(0, ROWS))
def test_reordering_rows_reorders_the_choices_and_changes_no_value(name, seed, count):
    obs, random = drawn(seed, count)
    order = random.permutation(ROWS)
    moved = obs | {"rows": obs["rows"][order], "real": obs["real"][order]}
    close(by_choice(name, moved), by_choice(name, obs)[[*order, ROWS]])
    close(shaken(name).value(moved), shaken(name).value(obs))


@each_agent
@settings(max_examples=10)
@given(st.integers(0, 99), st.integers(1, ROWS))
def test_padding_changes_nothing_and_real_rows_do(name, seed, count):
    obs, random = drawn(seed, count)
    noise = random.normal(0, 1e6, (ROWS, 2))
    other = obs | {"rows": np.where(obs["real"][:, None], obs["rows"], noise)}
    np.testing.assert_array_equal(by_choice(name, other), by_choice(name, obs))
    assert shaken(name).value(other) == shaken(name).value(obs)
    assert shaken(name).value(obs | {"rows": obs["rows"] + 1}) != shaken(name).value(obs)
    if name != "dqn":
        assert not by_choice(name, obs)[:ROWS][~obs["real"]].any()
    if name != "td3":
        assert len(set(by_choice(name, obs)[:ROWS][obs["real"]])) == count


def test_a_sets_offset_comes_from_its_real_rows():
    space = spaces.Dict(rows=spaces.Box(-1, 2e9, (9, 1), np.float64), real=spaces.MultiBinary(9))
    found = Spaces.of(space, PICK, ObservationKeys(sets=(SET(),))).observation
    real = np.tile(np.arange(9) < 3, (4, 1))
    rows = np.where(real, 1.7e9 + np.arange(9), -1)[..., None]
    leaf = with_offsets(found, [{"rows": rows, "real": real}]).leaves[1]
    np.testing.assert_array_equal(leaf.offset, np.full((9, 1), 1.7e9 + 1))


class Queue(probes.Constant):
    """Pick the largest of one to five numbers, which lie near `level`."""

    action_space = spaces.Discrete(ROWS)

    def __init__(self, level=0.0, padded=False):
        super().__init__(1, ("terminated",))
        row, self.level, self.padded = spaces.Box(0, 1e10, (1,), np.float64), level, padded
        table = spaces.Box(0, 1e10, (ROWS, 1), np.float64)
        self.observation_space = table if padded else spaces.Sequence(row)

    def observe(self):
        self.rows = self.level + self.np_random.uniform(1, 3, (self.np_random.integers(1, 6), 1))
        return (
            np.pad(self.rows, [(0, ROWS - len(self.rows)), (0, 0)])
            if self.padded
            else tuple(self.rows)
        )

    def step(self, action):
        reward = float(self.rows[action, 0] == self.rows.max())  # Padding would be out of range.
        return self.observe(), reward, True, False, {}


@pytest.mark.integration
@pytest.mark.parametrize(
    "kwargs", [{}, pytest.param({"level": 1.7e9, "padded": True}, marks=pytest.mark.slow)]
)
def test_a_row_is_picked_by_its_content_and_the_policy_is_saved_and_exported(kwargs, tmp_path):
    rows = up.Set(action=True, most=None if kwargs else ROWS, size=8)
    agent = drive.small(sets=[rows], learning_rate=1e-2)
    drive.train(agent, Queue, steps=1_500, env_kwargs=kwargs, out=tmp_path)
    policy = up.load(tmp_path)
    assert up.evaluate(policy, Queue).mean > 0.9 > 0.6 > up.evaluate(lambda _: 0, Queue).mean
    (statistics,) = statistics_in(parts_of(policy).snapshot).observations.boxes
    assert statistics.scale[0] == pytest.approx(2 / 12**0.5, rel=0.05)
    assert up.export(policy, tmp_path / "a.onnx").inputs["obs"][0] == (ROWS, 1 if kwargs else 2)
    assert drive.resume(tmp_path, env=Queue, steps=1_600).policy.agent.sets == (rows,)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [up.DQN, up.SAC, up.PQN, up.TRPO, up.CrossQ, up.SimbaV2, up.A3C])
def test_no_agent_ever_picks_padding(kind, tmp_path):
    agent = drive.small(kind, sets=[up.Set(action=True, most=ROWS, size=8, attention=True)])
    run = drive.train(agent, Queue)
    assert run.history[-1]["episode/return"] > 0.2
    up.export(run.policy, tmp_path / "a.onnx")


@pytest.mark.parametrize(
    ("changes", "env", "words"),
    [
        ({}, Queue, r'sets=\[up.Set\("", most=20\)\]'),
        ({"sets": [up.Set()]}, Queue, "Give its Set most="),
        ({"sets": [up.Set(action=True, most=2)]}, Queue, "rows, and its Set has most=2"),
        ({"sets": ["job"]}, Jobs, "Did you mean 'jobs'"),
        ({"sets": ["action_mask"]}, Jobs, r"\[rows, features\]"),
        ({"sets": ["jobs", "jobs"]}, Jobs, "Two sets name"),
        ({"sets": [up.Set("jobs", "jobs")]}, Jobs, "must flag each of the 20 rows"),
        ({"sets": [up.Set(action=True, most=9)]}, Queue, "at least 9 choices"),
        ({"sets": ["jobs"], "frame_stack": 2}, Jobs, "Use memory"),
        ({"sets": [up.Set("jobs", action=True)], "see_last_action": True}, Jobs, "means nothing"),
    ],
)
def test_what_cannot_work_is_refused(changes, env, words):
    with pytest.raises(up.UpslopeError, match=words):
        drive.train(drive.small(**changes), env)
