import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import upslope as up
from examples.simulators.reach import BitFlipping, Reach
from tests.support import drive, probes
from upslope.inference.policy import parts_of
from upslope.nets.encoder import statistics_in

PLACE = spaces.Box(-999, 999, (1,))
GOALS = spaces.Dict(achieved_goal=PLACE, desired_goal=PLACE)
RAW = {"scale_rewards": False, "gamma": 0.5, "warmup_steps": 10**6, "num_envs": 1}


def on_goal(achieved, desired, _):
    return (achieved == desired).all(axis=-1)


def sparse(achieved, desired, info):
    return on_goal(achieved, desired, info) - 1.0


def sampled(episodes, hindsight, size=6_000, goal=-1, **settings):
    """Batches from episodes that each visit some places, and end with a flag."""
    steps = sum(len(places) - 1 for places, _ in episodes)
    agent = drive.plain(up.DQN, **RAW | {"return_steps": 1, "rollout_steps": steps} | settings)
    learner = up.Learner(agent, GOALS, spaces.Discrete(1), steps=100, addons=[hindsight])
    for places, ending in episodes:
        shown = [{"achieved_goal": [x], "desired_goal": [goal]} for x in places]
        for t in range(1, len(places)):
            learner.act(shown[t - 1])
            flags = [t == len(places) - 1 and ending == x for x in ("terminated", "truncated")]
            reward = hindsight.compute_reward(np.array([places[t]]), np.array([goal]), {})
            learner.observe(shown[t], reward, *flags)
    learner.update()
    built, state = learner._agent, learner._state  # noqa: SLF001

    @jax.jit
    def sample(state):
        net = built.actor.net(state.agent.model, drive.hyperparameters(agent))
        return built.sample_batches(net, state.replay, drive.key(), (1, size))[1]

    return jax.tree.map(lambda x: np.asarray(x)[0], sample(state))


def columns(batch):
    return (x[0, :, 0] for x in (batch.obs["achieved_goal"], batch.obs["desired_goal"]))


@pytest.mark.integration
@pytest.mark.parametrize(
    ("strategy", "drawn"),
    [
        ("future", [[1, 2, 3], [2, 3], [3]]),
        ("final", [[3], [3], [3]]),
        ("episode", [[1, 2, 3]] * 3),
    ],
)
def test_goals_are_drawn_evenly_from_what_the_same_episode_achieved(strategy, drawn):
    episodes = [([10, 11], "truncated"), ([0, 1, 2, 3], "truncated"), ([20, 21], None)]
    batch = sampled(episodes, up.Hindsight(strategy, compute_reward=sparse))
    place, goal = (x[:4_800] for x in columns(batch))
    for t, expected in enumerate(drawn):
        values, counts = np.unique(goal[place == t], return_counts=True)
        assert values.tolist() == expected
        np.testing.assert_allclose(counts / counts.sum(), 1 / len(expected), atol=0.05)
    assert set(goal[place == 20]) == {21}
    np.testing.assert_array_equal(batch.reward[0, :4_800], (place + 1 == goal) - 1.0)
    np.testing.assert_array_equal(batch.next_obs["desired_goal"], batch.obs["desired_goal"])


@pytest.mark.integration
@pytest.mark.parametrize(("length", "share"), [(3, 11 / 18), (50, 0.0900)])
def test_the_share_of_relabelled_rows_that_succeed(length, share):
    episode = range(length + 1), "truncated"
    batch = sampled([episode], up.Hindsight(compute_reward=sparse), size=25_000)
    assert (batch.reward[0, :20_000] == 0).mean() == pytest.approx(share, abs=0.01)


def test_204_rows_of_256_are_relabelled():
    batch = sampled([([0, 1, 2, 3], "truncated")], up.Hindsight(compute_reward=sparse), size=256)
    assert (batch.obs["desired_goal"] != -1).sum() == 204


@pytest.mark.integration
@pytest.mark.parametrize("ends", [{"compute_terminated": on_goal}, {}], ids=["told", "inferred"])
def test_n_step_returns_and_endings_follow_the_new_goal(ends):
    """The first episode ends on its goal, and the second by a fall."""
    episodes = [([0, 1, 2, 3, 4], "terminated"), ([10, 11, 12], "terminated")]
    hindsight = up.Hindsight("episode", compute_reward=sparse, **ends)
    batch = sampled(episodes, hindsight, size=1_000, goal=4, return_steps=3)
    following = batch.next.inputs.obs
    for i, (place, goal) in enumerate(zip(*columns(batch), strict=True)):
        total, discount, last = 0.0, 1.0, 4 if place < 10 else 12
        for now in range(int(place) + 1, min(int(place) + 3, last) + 1):
            total, discount = total - discount * (now != goal), discount * 0.5
            if now in (goal, 12):
                discount = 0.0
                break
        assert (batch.n_step_return[0, i], batch.discount[0, i]) == (total, discount)
        assert (following["achieved_goal"][0, i], following["desired_goal"][0, i]) == (now, goal)


@pytest.mark.integration
def test_an_ending_near_the_goal_is_inferred_from_dense_rewards():
    def distance(achieved, desired, _):
        return -abs(achieved - desired)[..., 0]

    hindsight = up.Hindsight("episode", compute_reward=distance)
    batch = sampled([([0, 3, 6, 9], "terminated")], hindsight, size=200, goal=10)
    np.testing.assert_array_equal(batch.terminated, batch.reward > -4)  # The best that went on.
    assert (batch.truncated & ~batch.terminated).any()


@pytest.mark.integration
def test_stacked_frames_burn_in_and_the_last_reward_are_relabelled():
    settings = {"memory": "gru", "memory_size": 2, "memory_steps": 2, "frame_stack": 2}
    hindsight = up.Hindsight("episode", compute_reward=sparse)
    batch = sampled([(range(9), "truncated")], hindsight, 200, see_last_reward=True, **settings)
    inputs, goal = batch.next.inputs, batch.obs["desired_goal"][:1, :160]
    for obs in (inputs.obs, *inputs.earlier):
        assert (obs["desired_goal"][:, :160] == goal).all()
    expected = np.where(inputs.first, 0, sparse(*inputs.obs.values(), None))
    np.testing.assert_array_equal(inputs.last_reward[:, :160], expected[:, :160])


@pytest.mark.integration
@pytest.mark.exact
def test_with_no_goals_the_run_is_plain_replay():
    agent, options = drive.small(up.DQN), {"env_kwargs": {"bits": 3}}
    plain, none, some = (
        drive.train(agent, BitFlipping, addons=x, **options).policy
        for x in ([], [up.Hindsight(goals=0)], [up.Hindsight()])
    )
    for ours, theirs in zip(drive.weights(none), drive.weights(plain), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert not np.allclose(drive.weights(some)[0], drive.weights(plain)[0], atol=1e-3)


class Corridor(up.JaxEnv):
    """Stay, or step right. The real goal lies out of reach, so only hindsight finds a reward."""

    observation_space = spaces.Dict(
        achieved_goal=spaces.Discrete(6), desired_goal=spaces.Discrete(6)
    )
    action_space = spaces.Discrete(2)

    def reset(self, key):
        return (0, 0), {"achieved_goal": 0, "desired_goal": 5}, {}

    def step(self, key, state, action):
        place, time = jnp.minimum(state[0] + action, 4), state[1] + 1
        obs = {"achieved_goal": place, "desired_goal": 5}
        return (place, time), obs, self.compute_reward(place, 5, {}), False, time == 12, {}

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired) - 1.0


class EndingCorridor(Corridor):
    def compute_reward(self, achieved, desired, info):
        return 1.0 * (achieved == desired)

    def compute_terminated(self, achieved, desired, info):
        return achieved == desired


@pytest.mark.integration
@pytest.mark.parametrize(
    ("env", "gamma", "place", "expected"),
    [(Corridor, 0.95, 0, -2.8525), (EndingCorridor, 0.9, 3, 1.0)],
)
def test_values_of_a_goal_that_was_never_desired(env, gamma, place, expected):
    sizes = {"hidden": (32,), "batch_size": 64, "updates_per_step": 1, "return_steps": 1}
    agent = drive.small(up.DQN, gamma=gamma, epsilon=1.0, learning_rate=up.Linear(1e-2, 0), **sizes)
    policy = drive.train(agent, env(), steps=4_000, addons=[up.Hindsight("episode")]).policy
    values = policy.q_values({"achieved_goal": place, "desired_goal": 4})
    assert values[1] == pytest.approx(expected, rel=0.05)
    for other in range(6):
        values = policy.q_values({"achieved_goal": 0, "desired_goal": other})
        assert (values > -20.5).all()
        assert (values < max(expected, 0) + 0.2).all()


@pytest.mark.integration
def test_both_goals_share_their_statistics_and_a_run_resumes(tmp_path):
    agent, kwargs = drive.small(up.TD3), {"difficulty": 0}
    run = drive.train(agent, Reach, addons=[up.Hindsight()], env_kwargs=kwargs, out=tmp_path)
    achieved, desired, _ = statistics_in(parts_of(run.policy).snapshot).observations.boxes
    jax.tree.map(np.testing.assert_allclose, achieved, desired)
    assert (
        drive.resume(tmp_path, env=Reach, steps=320).history[-1]["hindsight/reward_mismatch"] == 0
    )


class OneAtATime(BitFlipping):
    def compute_reward(self, achieved, desired, info):
        return float(np.array_equal(achieved, desired)) - 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "options"),
    [
        (OneAtATime, {}),
        (BitFlipping, {"env_workers": 2}),
        (BitFlipping, {"runner": up.Devices(2)}),
        (lambda: gym.vector.SyncVectorEnv([BitFlipping] * 4), {}),
    ],
)
def test_the_reward_is_found_wherever_the_environment_runs(env, options):
    run = drive.train(drive.small(up.DQN), env, addons=[up.Hindsight()], **options)
    assert [row["hindsight/reward_mismatch"] for row in run.history] == [0] * 4


class NeedsInfo(BitFlipping):
    def step(self, action):
        return self._observe(), -1.0, False, False, {}

    def compute_reward(self, achieved, desired, info):
        return info["reward"]


@pytest.mark.parametrize(
    ("agent", "env", "words"),
    [
        (up.PPO(), BitFlipping, "ppo has none"),
        (up.DQN(prioritized=True), BitFlipping, "prioritized=False"),
        (up.DiCE(up.SAC()), BitFlipping, "A team cannot take Hindsight"),
        (up.DQN(), probes.Constant, "achieved_goal and desired_goal"),
        (up.DQN(), NeedsInfo, "an empty info"),
        (up.DQN(), lambda: gym.wrappers.TransformReward(BitFlipping(), lambda r: 2 * r), "paid -2"),
    ],
)
def test_what_cannot_work_is_refused(agent, env, words):
    with pytest.raises(up.UpslopeError, match=words):
        drive.train(agent, env, addons=[up.Hindsight()])


class LateBonus(BitFlipping):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + (self.time == 10), *rest


@pytest.mark.integration
def test_a_reward_that_differs_only_later_is_reported():
    with pytest.warns(up.UpslopeWarning, match="Hindsight taught another task"):
        up.train(drive.small(up.DQN), LateBonus, steps=256, addons=[up.Hindsight()], progress=False)
