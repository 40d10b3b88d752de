"""An exported model acts as `Policy.act` does, over whole episodes."""

import logging
import os

import equinox as eqx
import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import upslope as up
from tests.support.drive import quick_only, same_weights, small, train
from upslope.cli.main import main
from upslope.inference.policy import Policy, parts_of
from upslope.registry import ONLINE_AGENTS
from upslope.tools.export import api, onnx

FAR = Box(np.float32(990), np.float32(1010), (3,))
LOPSIDED = Box(np.array([0, -5.0]), np.array([0.1, 100.0]), dtype=np.float64)
NESTED = Dict(where=FAR, kind=Discrete(3, start=10), more=Tuple([MultiBinary(2), Box(0, 1, ())]))
MIXED = Dict(turn=MultiDiscrete([2, 3], start=[-1, 4]), push=LOPSIDED, keys=MultiBinary(2))
PICTURE = Box(0, 255, (3, 17, 19), np.uint8)


class Noise(gym.Env):
    """Random observations, and masks if asked for, in episodes of 5 steps."""

    def __init__(self, sees, does, masks=0):
        self.observation_space, self.action_space, self._masks = sees, does, masks

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self._steps = 0
        return self.observation_space.sample(), self._info()

    def step(self, action):
        assert self.action_space.contains(action)
        self._steps += 1
        reward = self.np_random.normal()
        return self.observation_space.sample(), reward, False, self._steps == 5, self._info()

    def _info(self):
        return {"action_mask": self.np_random.permutation(self._masks) > 0} if self._masks else {}


def shaken(agent, env, **options):
    """A policy with measured statistics, whose actions depend on everything that it is shown."""
    trained = parts_of(train(agent, env, steps=8, **options).policy)
    noise = np.random.default_rng(0)
    params = jax.tree.map(
        lambda x: x + noise.normal(0, 0.3, x.shape).astype(x.dtype), trained.snapshot.params
    )
    return Policy(trained._replace(snapshot=trained.snapshot._replace(params=params)))


def tiny(name, **changes):
    agent = ONLINE_AGENTS[name]
    sizes = {"num_envs": agent.values().get("size", 2), "rollout_steps": 4, "hidden": (8,)}
    sizes |= {"warmup_steps": 0, "batch_size": 5, "replay_capacity": 100, "gradient_workers": 1}
    sizes |= {"critic_hidden": None}
    return agent.changed(**{k: x for k, x in sizes.items() if k in agent.values()} | changes)


def named(root, value):
    if not isinstance(value, dict | tuple):
        return {root: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: x for key, part in parts for k, x in named(f"{root}.{key}", part).items()}


def play_both(policy, env, path, steps=30):
    """Compare them at each step, each with its own memory. Returns the actions."""
    written = up.export(policy, path)
    session = onnx.import_onnx("onnxruntime").InferenceSession(path)
    assert [x.name for x in session.get_inputs()] == [*written.inputs]
    actions, ended, seed = [], True, 0
    for _ in range(steps):
        if ended:
            (obs, info), reward, seed = env.reset(seed=seed), 0.0, seed + 1
            state = np.zeros(written.inputs.get("state", [()])[0])
            policy.reset()
        given = {"mask": info.get("action_mask"), "reward": reward, "state": state}
        given |= named("obs", obs)
        feed = {name: np.array([given[name]], x[1]) for name, x in written.inputs.items()}
        results = dict(zip(written.outputs, session.run(None, feed), strict=True))
        state = results.pop("next_state", [state])[0]
        action = policy.act(obs, mask=given["mask"], reward=reward)
        for name, expected in named("action", action).items():
            assert results[name].dtype == expected.dtype
            np.testing.assert_allclose(results[name][0], expected, rtol=1e-4, atol=1e-3)
        actions.append(results)
        obs, reward, terminated, truncated, info = env.step(action)
        ended = terminated or truncated
    assert len({str(x) for x in actions}) > 1
    return actions


@pytest.mark.slow
def test_nested_spaces_raw_units_and_memory(tmp_path):
    agent = tiny("ppo", memory="lstm", see_last_action=True, see_last_reward=True, frame_stack=2)
    policy = shaken(agent, lambda: Noise(NESTED, MIXED))
    actions = play_both(policy, Noise(NESTED, MIXED), tmp_path / "p.onnx")
    pushes = np.concatenate([x["action.push"] for x in actions])
    assert all(map(LOPSIDED.contains, pushes))
    assert (pushes[:, 0] == 0.1).any()  # In 32 bits, this bound lies outside the space.


@pytest.mark.slow
def test_the_last_reward_counts_without_any_other_memory(tmp_path):
    arguments = Discrete(1), LOPSIDED
    policy = shaken(tiny("ppo", see_last_reward=True), lambda: Noise(*arguments))
    play_both(policy, Noise(*arguments), tmp_path / "p.onnx")


@pytest.mark.parametrize("name", quick_only(ONLINE_AGENTS, "dqn"))
def test_every_agent(name, tmp_path):
    is_box = name in ("ddpg", "td3", "sac", "dice-sac")
    arguments = (FAR, LOPSIDED) if is_box else (FAR, Discrete(3, start=-1), 3)
    changes = {"noise": "ou"} if name == "ddpg" else {}
    policy = shaken(tiny(name, **changes), lambda: Noise(*arguments))
    play_both(policy, Noise(*arguments), tmp_path / "p.onnx")


@pytest.mark.integration
@pytest.mark.parametrize("name", quick_only(["sac", "crossq", "simba-v2"], "sac"))
def test_mixed_actions_of_the_sac_family(name, tmp_path):
    policy = shaken(tiny(name), lambda: Noise(FAR, MIXED))
    play_both(policy, Noise(FAR, MIXED), tmp_path / "p.onnx")


class Own(eqx.Module):
    filters: eqx.nn.Conv2d
    attention: eqx.nn.MultiheadAttention
    norm: eqx.nn.LayerNorm

    def __init__(self, space, key):
        self.filters = eqx.nn.Conv2d(3, 4, 3, padding=1, key=key)
        self.attention, self.norm = eqx.nn.MultiheadAttention(2, 4, key=key), eqx.nn.LayerNorm(4)

    def __call__(self, image):
        x = eqx.nn.MaxPool2d(4, 4)(jax.nn.gelu(self.filters(image.transpose(2, 0, 1))))
        x = jax.vmap(self.norm)(x.reshape(4, -1).T)
        return self.attention(x, x, x).ravel()


NETWORKS = {
    "images": ("ppo", {"frame_stack": 3, "layer_norm": True}),
    "remat": ("ppo", {"remat": "segments", "memory": "gru"}),
    "atoms": ("dqn", {"atoms": 5, "normalize_observations": False}),
    "primitives": ("option-critic", {"primitives": True}),
    "discrete sac": ("sac", {}),
    "two memories": ("trpo", {"memory": "gru"}),
    "own encoder": ("ppo", {"encoder": Own}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", NETWORKS)
def test_every_kind_of_network(case, tmp_path):
    name, changes = NETWORKS[case]
    arguments = PICTURE, MultiDiscrete([2, 3])
    with jax.numpy_rank_promotion("allow"):
        policy = shaken(tiny(name, **changes), lambda: Noise(*arguments))
        play_both(policy, Noise(*arguments), tmp_path / "p.onnx")


@pytest.mark.slow
def test_an_atari_policy_reads_the_screen_here_and_in_predict(tmp_path):
    policy, screens = shaken(tiny("ppo"), "ALE/Pong-v5"), Box(0, 255, (210, 160, 3), np.uint8)
    play_both(policy, Noise(screens, policy.action_space), tmp_path / "p.onnx")
    batch, expected = np.stack([screens.sample() for _ in range(4)]), []
    for screen in batch:
        policy.reset()
        expected.append(policy.act(screen))
    assert policy.predict(batch, deterministic=True)[0].tolist() == expected
    assert policy.predict(batch[0], deterministic=True)[0] == expected[0]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(small(), "CartPole-v1", out=tmp_path_factory.mktemp("run"))


def test_a_mask_in_the_observation_needs_no_input_and_is_obeyed(tmp_path):
    sees = Dict(x=FAR, action_mask=MultiBinary(3))
    policy = up.Learner(tiny("ppo"), sees, Discrete(3), steps=10).policy
    written = up.export(policy, tmp_path / "p.onnx")
    assert [*written.inputs] == ["obs.action_mask", "obs.x"]
    session = onnx.import_onnx("onnxruntime").InferenceSession(written.path)
    feed = {"obs.action_mask": np.eye(3, dtype=np.int8), "obs.x": np.zeros((3, 3), np.float32)}
    assert session.run(None, feed)[0].tolist() == [0, 1, 2]


def test_the_command_and_what_it_leaves_behind(run, tmp_path, capsys):
    handlers = [*logging.getLogger().handlers]
    assert main(["export", str(run.path), "--out", str(tmp_path / "p.onnx"), "--mask"]) == 0
    printed = capsys.readouterr()
    assert "input  mask: bool[batch, 2]" in printed.out
    assert "output action: int64[batch]" in printed.out
    assert not printed.err
    assert [x.name for x in tmp_path.iterdir()] == ["p.onnx"]
    assert (os.environ["ORT_DISABLE_TELEMETRY"], logging.getLogger().handlers) == ("1", handlers)
    again = train(small(image_layout="flat"), "CartPole-v1")  # Traced afresh.
    assert same_weights(again.policy, run.policy)


def test_a_model_that_acts_differently_is_not_written(run, tmp_path, monkeypatch):
    def with_a_sign_flipped(ports):
        model, arrays = onnx.to_onnx(ports), onnx.import_onnx("onnx").numpy_helper
        last = next(x for x in model.graph.initializer if list(x.dims) == [16, 2])
        last.CopyFrom(arrays.from_array(-arrays.to_array(last), last.name))
        return model

    monkeypatch.setattr(api, "to_onnx", with_a_sign_flipped)
    with pytest.raises(up.UpslopeError, match="action differs from the policy's on"):
        up.export(run.policy, tmp_path / "p.onnx")
    assert not any(tmp_path.iterdir())


def test_refusals(run, tmp_path):
    with pytest.raises(up.UpslopeError, match=r"must end in \.onnx"):
        up.export(run.policy, tmp_path / "p.pt")
    with pytest.raises(up.UpslopeError, match="must be a Policy"):
        up.export(run, tmp_path / "p.onnx")
    with pytest.raises(up.UpslopeError, match="A path is needed"):
        up.export(run.policy, None)

    twice = Dict({"a.b": FAR, "a": Dict(b=FAR)})
    with pytest.raises(up.UpslopeError, match=r"Two parts of the observation would be obs\.a\.b"):
        up.export(up.Learner("ppo", twice, Discrete(2), steps=10).policy, tmp_path / "p.onnx")
    narrow = Box(1e8, 1e8 + 10, (1,), np.float64)
    with pytest.raises(up.UpslopeError, match="float32, which may be too coarse"):
        up.export(up.Learner("ppo", FAR, narrow, steps=10).policy, tmp_path / "p.onnx")

    def encoder(space, key):
        return lambda x: jax.pure_callback(np.sin, x, x, vmap_method="expand_dims")

    policy = up.Learner(tiny("ppo", encoder=encoder), FAR, Discrete(2), steps=10).policy
    with pytest.raises(up.UpslopeError, match="Your encoder may use an operation"):
        up.export(policy, tmp_path / "p.onnx")
