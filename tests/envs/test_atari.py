import dataclasses
import sys

import gymnasium as gym
import numpy as np
import pytest

import upslope as up
from tests.support import drive
from upslope.cli.main import main
from upslope.envs import atari
from upslope.envs.registry import factory_for
from upslope.envs.spec import resolve
from upslope.training.run_config import has_preset

PONG = "ALE/Pong-v5"


@pytest.mark.parametrize("height", [210, 250])
def test_shrinking_averages_by_area(height):
    screen = np.random.default_rng(0).integers(256, size=(height, 160), dtype=np.uint8)
    rows = screen.repeat(84, 0).reshape(84, height, 160).mean(1)
    exact = rows.repeat(84, 1).reshape(84, 84, 160).mean(2)
    assert abs(atari.shrink(screen) - exact).max() <= 0.501


def test_a_step_is_four_frames_with_the_brighter_of_the_last_two_and_raw_rewards():
    name, options = "ALE/SpaceInvaders-v5", {"repeat_action_probability": 0}
    ours = factory_for(name)(**options)
    plain = gym.make(name, frameskip=1, obs_type="grayscale", **options)
    idled = ours.reset(seed=0)[1]["episode_frame_number"]
    plain.reset(seed=0)
    assert 1 <= idled <= 30
    for _ in range(idled):
        plain.step(0)
    rewards, flickered = [], False
    for action in [1, 4, 1, 5] * 50:
        frame, reward, *_ = ours.step(action)
        screens, points, *_ = zip(*(plain.step(action) for _ in range(4)), strict=True)
        assert np.array_equal(frame, atari.shrink(np.maximum(*screens[2:])))
        assert reward == sum(points)
        rewards.append(reward)
        flickered |= not np.array_equal(frame, atari.shrink(screens[3]))
    assert flickered
    assert max(rewards) > 1


def test_ale_pys_own_batch_gives_a_single_games_steps_across_the_end_of_an_episode(monkeypatch):
    monkeypatch.setattr(atari, "_MAX_NO_OPS", 0)
    name = "BreakoutNoFrameskip-v4"  # Its actions never stick.
    batch, single = resolve(name, None, None).open(2), factory_for(name)()
    start, ends, points = atari.shrink(single.env.reset(seed=0)[0]), 0, 0
    assert np.array_equal(batch.reset(0).obs[0], start)
    for action in np.random.default_rng(0).integers(4, size=450):
        stepped = batch.step(np.array([action, 0]))
        frame, reward, terminated, truncated, info = single.step(action)
        result, points = stepped.step_result, points + reward
        assert [x[0] for x in result[:3]] == [reward, terminated, truncated]
        assert np.all(stepped.real)
        assert abs(result.next_obs[0].astype(int) - frame).max() <= 1 or terminated
        assert list(stepped.infos) == [0] * terminated
        if terminated:
            assert stepped.infos[0]["lives"] == info["lives"] == 0
            assert not np.array_equal(result.next_obs[0], start)
            assert np.array_equal(stepped.timestep.obs[0], atari.shrink(single.env.reset()[0]))
            ends += 1
    assert ends
    assert points


def test_ale_pys_own_batch_depends_on_the_seed_and_not_on_how_it_is_divided():
    def frames(seed, count, **options):
        batch = resolve(PONG, None, None).open(count, **options)
        batch.reset(seed)
        return np.array([batch.step(np.full(count, 2 + t % 2)).timestep.obs for t in range(40)])

    whole = frames(3, 2, workers=2)
    assert np.array_equal(whole[:, 1:], frames(3, 1, workers=1, first_index=1))
    assert not np.array_equal(whole[:, 0], whole[:, 1])
    assert resolve(PONG, {"frameskip": 4}, None).make_batch is None


@pytest.mark.integration
@pytest.mark.parametrize("agent", drive.quick_only(["dqn", "ppo"], "ppo"))
def test_the_command_trains_and_the_policy_keeps_the_preprocessing(agent, tmp_path):
    sizes = {"dqn": "--warmup-steps 32 --batch-size 4 --replay-capacity 200", "ppo": "--epochs 1"}
    flags = f"--steps 64 --num-envs 2 --rollout-steps 16 --eval-every none {sizes[agent]} --out"
    assert main(["train", agent, PONG, *flags.split(), str(tmp_path)]) == 0
    policy = up.load(tmp_path)
    assert (policy.agent.frame_stack, policy.agent.reward_clip) == (4, 1)
    screen, _ = gym.make(PONG).reset(seed=0)
    assert policy.act(screen) == policy.act(atari.shrink(screen))
    limit = {"max_episode_steps": 100}
    assert up.evaluate(policy, PONG, episodes=1, env_kwargs=limit).lengths == [100]
    assert drive.resume(tmp_path, steps=96).steps == 96


def test_scores_are_reported_raw_while_rewards_are_clipped():
    class Rich(gym.Env):
        observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return np.zeros(1, np.float32), {}

        def step(self, action):
            return np.zeros(1, np.float32), 200.0, True, False, {}

    settings = drive.small(up.DQN, reward_clip=1, scale_rewards=False, learning_rate=0.02)
    row = drive.train(settings, Rich, steps=2_000).history[-1]
    assert (row["episode/return"], row["q/mean"]) == pytest.approx((200, 1), abs=0.02)


@pytest.mark.parametrize(
    ("env", "module", "extra"),
    [
        (PONG, "ale_py", "atari"),
        ("LunarLander-v3", "Box2D", "box2d"),
        ("Ant-v5", "mujoco", "mujoco"),
    ],
)
def test_a_missing_extra_gives_its_install_command(env, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(up.UpslopeError, match=rf"pip install 'upslope\[{extra}\]'"):
        drive.train("ppo", env)


@pytest.mark.parametrize(
    ("registered", "given", "shape", "frames"),
    [
        ({"frameskip": 2}, {}, (84, 84), {2}),
        ({"frameskip": (2, 4)}, {}, (84, 84), {2, 3}),
        ({"obs_type": "ram"}, {}, (128,), {4}),
        (
            {"obs_type": "ram", "frameskip": 2},
            {"obs_type": "rgb", "frameskip": 3},
            (84, 84, 3),
            {3},
        ),
    ],
)
def test_what_was_registered_or_given_stands(registered, given, shape, frames, monkeypatch):
    factory_for(PONG)
    spec = gym.spec(PONG)
    spec = dataclasses.replace(spec, id="ALE/Mine-v5", kwargs=spec.kwargs | registered)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    env = factory_for(spec.id)(**given)
    assert env.reset(seed=0)[0].shape == env.observation_space.shape == shape
    assert set(np.diff([env.step(0)[4]["episode_frame_number"] for _ in range(20)])) == frames
    assert has_preset("ppo", spec.id, given) == (shape != (128,))


@pytest.mark.slow
def test_an_export_takes_its_own_games_screens(tmp_path):
    agent = drive.small(num_envs=1, hidden=(), image_layout="flat", frame_stack=1)
    policy = drive.train(agent, "ALE/Adventure-v5", steps=16).policy
    screen = gym.make("ALE/Adventure-v5").observation_space.shape
    assert up.export(policy, tmp_path / "p.onnx").inputs["obs"][0] == screen != atari.SCREEN
