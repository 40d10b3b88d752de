import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium import spaces

import upslope as up
from tests.support import drive, probes
from upslope.cli.main import main
from upslope.core.spaces import Spaces

UNIT = spaces.Box(-1, 1, (1,))


class Coin(probes.Constant):
    """One step, which pays a coin that only a simulator can show."""

    action_space = UNIT

    def __init__(self, shown=True, text=False):
        super().__init__(1, ("terminated",))
        inner = spaces.Dict(Coin=UNIT) if shown else None
        parts = {"place": UNIT, "sim": inner, "mission": spaces.Text(9) if text else None}
        self.observation_space = spaces.Dict({x: y for x, y in parts.items() if y is not None})

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.time, self.coin = 0, self.np_random.choice([-1.0, 1.0])
        return self.observe(), {}

    def observe(self):
        place = self.np_random.uniform(-1, 1, 1)
        parts = {"place": place, "sim": {"Coin": [self.coin]}, "mission": "go"}
        return {name: parts[name] for name in self.observation_space}

    def pay(self, action):
        return self.coin


@pytest.mark.integration
@pytest.mark.parametrize(
    "kind", drive.quick_only([up.PPO, up.TRPO, up.SAC, up.TD3], up.PPO, up.SAC)
)
def test_the_critic_reads_what_the_policy_does_without(kind, tmp_path):
    agent = drive.small(kind, learning_rate=1e-2, gamma=0.0)
    informed = drive.train(agent.changed(critic_only=["sim"]), Coin, steps=1_500, out=tmp_path)
    blind = drive.train(agent.changed(ignore=["sim"]), Coin, steps=1_500)
    for run, expected in ((informed, 0), (blind, 1)):
        errors = [run.policy.value({"place": [0.3], "sim": {"Coin": [x]}}) - x for x in (-1, 1)]
        assert np.mean(np.square(errors)) == pytest.approx(expected, abs=0.2)
    policy = up.load(tmp_path)
    assert list(policy.observation_space) == ["place"]
    assert policy.act({"place": [0.3]}) == informed.policy.act({"place": [0.3], "sim": "nonsense"})
    means = [up.evaluate(policy, Coin, env_kwargs={"shown": x}).mean for x in (True, False)]
    assert means[0] == means[1]
    assert list(up.export(policy, tmp_path / "a.onnx").inputs) == ["obs.place"]
    with pytest.raises(up.UpslopeError, match="holds no critic"):
        policy.value({"place": [0.3], "sim": {"Coin": [1]}})


@pytest.mark.integration
@pytest.mark.parametrize(
    "settings",
    [
        drive.small(memory="lstm", memory_size=4),
        drive.small(up.A2C, share_layers=True),
        drive.small(up.SAC, frame_stack=2),
    ],
    ids=lambda x: x.name,
)
def test_nothing_that_only_the_critic_reads_reaches_an_action(settings):
    image = spaces.Box(0, 1, (5, 5, 1))
    space = spaces.Dict(place=UNIT, secret=image)
    agent, state = drive.fresh(settings.changed(critic_only=["secret"]), Spaces.of(space, UNIT))

    def outputs(params, secret):
        net = agent.actor.net(state.model._replace(params=params), drive.hyperparameters(settings))
        timestep = drive.timestep_of(
            agent.spaces, {"place": np.ones((2, 1), "f"), "secret": secret}
        )
        step, memory = agent.actor.encode(net, agent.actor.init_carry(2), timestep)
        action = net.policy(step).mode()
        value = net.q_value(action, step) if settings.name == "sac" else net.value(step)
        return jax.numpy.stack([action.sum() + memory.sum(), value.sum()])

    secret = np.full((2, 5, 5, 1), 0.5, "f")
    weights, inputs = jax.jit(jax.jacrev(outputs, (0, 1)))(state.model.params, secret)
    for gradients in ([inputs], jax.tree.leaves(weights["encoder"]["critic_only"])):
        assert not any(x[0].any() for x in gradients)
        assert any(x[1].any() for x in gradients)


def test_a_refused_key_names_the_ignore_that_works(tmp_path, capsys):
    env, flags = f"{__file__}:Coin", ["--env-kwargs", "{text: true}"]
    assert main(["train", env, *flags, "--ignore", "sim/Coin"]) == 1
    assert (
        'ignore=["sim/Coin", "mission"] (or --ignore sim/Coin mission)' in capsys.readouterr().err
    )
    assert (
        main(["check", env, *flags, "--ignore", "mission", "--ignore", "sim", "--steps", "20"]) == 0
    )
    agent = drive.small(ignore=["sim/Coin", "mission"])
    run = drive.train(agent, Coin, env_kwargs={"text": True}, eval_env=Coin, out=tmp_path)
    assert "eval/return" in run.history[-1]
    assert up.load(tmp_path).act({"place": [0.0]}).shape == (1,)
    assert len(up.evaluate(lambda obs: [len(obs["mission"]) / 9], Coin(text=True)).returns) == 100


@pytest.mark.parametrize(
    ("agent", "words"),
    [
        (up.DQN(critic_only=["place"]), "DQN cannot take critic_only"),
        (up.PQN(critic_only=["place"]), "acts with its critic"),
        (up.OptionCritic(critic_only=["place"]), "acts with its critic"),
        (up.PPO(critic_only=["plaice"]), "Did you mean 'place'"),
        (up.PPO(ignore=["plaice"]), "Did you mean 'place'"),
        (up.PPO(critic_only=["place", "clock"]), "the whole observation"),
        (up.PPO(ignore=["place", "clock"]), "is empty"),
    ],
)
def test_what_cannot_work_is_refused(agent, words):
    with pytest.raises(up.UpslopeError, match=words):
        drive.train(agent, probes.fitted(probes.Track, "choices"))
