"""Agents written outside the library, with public names alone."""

import functools
import importlib.util
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import upslope as up
from tests.support import drive, probes
from upslope.agent import Phase, Scheduled, ValueHead, register, setting
from upslope.cli.main import main
from upslope.testing import check_agent

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


Reinforce, MunchausenDQN = example("reinforce").Reinforce, example("munchausen_dqn").MunchausenDQN
TINY = {"num_envs": 4, "rollout_steps": 16, "hidden": (16,)}


@pytest.mark.agents
@pytest.mark.parametrize(("kind", "checks"), [(Reinforce, 5), (MunchausenDQN, 6)])
def test_the_examples_meet_the_contracts(kind, checks):
    assert len(check_agent(drive.small(kind, tau=0.1), steps=8_000)) == checks


@pytest.mark.slow
@pytest.mark.learning
@pytest.mark.parametrize(
    ("agent", "steps"),
    [
        (Reinforce(num_envs=8, rollout_steps=500), 400_000),
        (MunchausenDQN(hidden=(64, 64), batch_size=64, updates_per_step=0.5), 50_000),
    ],
    ids=["reinforce", "munchausen"],
)
def test_the_examples_learn_cartpole_and_a_control_does_not(agent, steps):
    def score(agent):
        run = drive.train(agent, "CartPole-v1", steps=steps, seeds=3)
        return np.median([up.evaluate(x, "CartPole-v1", compiled=True).mean for x in run.policies])

    learned, control = score(agent), score(agent.changed(gamma=0))
    print(learned, control)
    assert learned > 200 > 100 > control


@register("forgets-to-bootstrap")
class ForgetsToBootstrap(MunchausenDQN):
    def prepare(self, net, batch, key):
        return super().prepare(net, batch.add(discount=batch.discount * ~batch.ended), key)


@register("ignores-its-mask")
class IgnoresItsMask(Reinforce):
    def policy(self, net, rows):
        return net.actor(net.features(rows), jnp.ones_like(rows.mask))


@register("descends")
class Descends(Reinforce):
    def loss(self, net, batch):
        return {"policy": -super().loss(net, batch)["policy"]}


@pytest.mark.agents
@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (ForgetsToBootstrap, "bootstraps at a time limit"),
        (IgnoresItsMask, "the mask ruled out"),
        (Descends, "learns to act"),
    ],
)
def test_check_agent_finds_a_planted_bug(kind, message):
    with pytest.raises(AssertionError, match=message):
        check_agent(drive.small(kind), steps=8_000)


@register("counting")
class Counting(Reinforce):
    """Keeps state of every kind: in its carry, from its loss, and a network of its own."""

    threshold: Scheduled = setting(up.Linear(0, 10), "The step from which it goes right.")
    factors: tuple[float, ...] = (0.5, 2.0)
    names: "list[str]" = field(default_factory=list)
    squash: object = jnp.tanh

    def networks(self, spaces, key):
        scale = eqx.nn.Linear(1, 1, key=key)
        return super().networks(spaces, key).add(scale=scale, updates={"count": 0.0})

    def initial_state(self, spaces):
        return {"time": np.int32(0)}

    def act(self, net, step, key):
        time = step.state["time"]
        return 1 * (time >= self.threshold), {"time": time}, {"time": time + 1}

    def loss(self, net, batch):
        error = self.squash(net.scale(jnp.ones(1))[0]) - self.factors[0]
        metrics = {"count": net.updates["count"], "drift": abs(batch.time - batch.obs[..., 0])}
        return {"fit": error**2}, metrics, {"updates": {"count": net.updates["count"] + 1}}

    def phases(self):
        return [Phase("main", "scale", self.loss, up.rules.adam(0.1))]


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    agent = Counting(**TINY, factors=["0.25"], names=["a"], threshold=up.Linear(0, 3, 0.5))
    return drive.train(agent, probes.JaxCounter(), steps=1_280, out=tmp_path_factory.mktemp("run"))


def test_a_loss_can_return_state_and_train_any_pytree(counted):
    assert [row["count"] for row in counted.history] == list(range(20))
    assert counted.history[-1]["loss/fit"] < 0.2 * counted.history[0]["loss/fit"]


def test_own_state_is_reset_with_each_episode_and_extras_reach_the_loss(counted):
    assert {row["drift"] for row in counted.history} == {0}


def test_a_registered_agent_loads_with_its_plain_fields_and_what_act_reads(counted):
    policy = up.load(counted.path)
    assert policy.agent == counted.policy.agent
    assert (policy.agent.factors, policy.agent.names) == ((0.25,), ["a"])
    assert drive.play(policy, probes.Counter()) == [0, 0, 0, 1, 1]


def test_a_changed_function_is_never_replaced_by_the_default(tmp_path):
    agent = Counting(**TINY, squash=functools.partial(jnp.tanh))
    drive.train(agent, probes.JaxCounter(), steps=64, out=tmp_path)
    for given in (None, Counting()):
        with pytest.raises(up.UpslopeError, match="your own squash"):
            up.load(tmp_path, agent=given)
    assert up.load(tmp_path, agent=agent).agent.squash is agent.squash


@pytest.mark.integration
def test_own_state_is_exported(counted, tmp_path):
    assert "state" in up.export(counted.policy, tmp_path / "policy.onnx").inputs


def test_another_class_of_the_same_name_is_refused(counted):
    @dataclass(frozen=True, kw_only=True)
    class Other(Counting):
        pass

    with pytest.raises(up.UpslopeError, match="trained by the class Counting, not by"):
        up.load(counted.path, agent=Other())


def test_the_commands_take_an_agent_in_a_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    source = (EXAMPLES / "reinforce.py").read_text().replace('"reinforce"', '"in-a-file"')
    Path("mine.py").write_text(source)
    small = (
        "--num-envs 4 --rollout-steps 16 --hidden 16 --eval-every none --quiet --learning-rate 0.5"
    )
    assert main(f"train mine.py:Reinforce CartPole-v1 --steps 128 --out run {small}".split()) == 0
    assert "learning_rate: 0.5" in Path("run/config.yaml").read_text()
    monkeypatch.setattr("upslope.io.serialization.REGISTERED", {})  # As in a new process.
    assert main(["eval", "run"]) == 1
    assert "--agent FILE.py:Reinforce" in capsys.readouterr().err
    assert main(["resume", "run", "--steps", "256", "--quiet", "--agent", "mine.py:Reinforce"]) == 0
    capsys.readouterr()
    assert main(["eval", "run", "--episodes", "2", "--json", "--agent", "mine.py:Reinforce"]) == 0
    assert json.loads(capsys.readouterr().out)["episodes"] == 2


@pytest.mark.slow
def test_an_agent_of_ones_own_runs_over_devices_and_is_tuned():
    agent = Reinforce(**TINY, learning_rate=1e-4)
    one, two = (drive.train(agent, probes.JaxTrack, runner=up.Devices(n)) for n in (1, 2))
    drive.assert_trees_close(drive.weights(two.policy), drive.weights(one.policy), 1e-4)
    briefly = {"steps": 4_096, "seeds": 2, "confirm_seeds": 2, "progress": False}
    tuning = up.tune(agent, "CartPole-v1", trials=3, space={"learning_rate": [1e-2]}, **briefly)
    assert isinstance(tuning.agent, Reinforce)
    assert tuning.agent.learning_rate == 1e-2


def mistaken(**methods):
    return register("mistaken")(type("Mistaken", (Reinforce,), methods))(**TINY)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"act": lambda self, net, step, key: net.policy(step).mode()}, r"as in \(action, \{\}\)"),
        ({"act": lambda self, net, step, key: (step.obs, {})}, "act gave action the shape"),
        ({"act": lambda self, net, step, key: (step.first, {"x": 1})}, "'x' needs a first axis"),
        ({"act": lambda self, net, step, key: (step.first, {"mask": step.mask})}, "its own 'mask'"),
        ({"gamma": 0.5}, "Mistaken.gamma would be ignored"),
        ({"loss": lambda self, net, batch: batch.reward}, "must return a dict of named losses"),
        ({"loss": lambda self, net, batch: {"x": batch.reward[0]}}, "one value per row"),
        ({"loss": lambda self, net, batch: {"x": batch.returns}}, "no field 'returns'. It has: "),
        ({"loss": lambda self, net, batch: {"x": net.target.actor}}, r"Networks\(target="),
        ({"loss": lambda self, net, batch: {"x": 1 if self.gamma else 0}}, "traced=False"),
        ({"prepare": lambda self, net, batch, key: batch.add(x=1.0)}, "a value for each row"),
        ({"prepare": lambda self, net, batch, key: None}, "prepare must return the batch"),
        (
            {"phases": lambda self: [Phase("main", "critic", self.loss, up.rules.adam(1))]},
            "Unknown network 'critic'. Valid: encoder, actor",
        ),
    ],
)
def test_a_mistake_in_an_agent_is_named(methods, message):
    with pytest.raises(up.UpslopeError, match=message):
        drive.train(mistaken(**methods), probes.Counter)


def test_a_setting_that_no_dataclass_would_see_is_refused():
    class Undecorated(up.PPO):
        gamma: float = 0.5

    with pytest.raises(up.UpslopeError, match=r"Undecorated\.gamma would be ignored"):
        Undecorated()


def network(inputs, outputs, key):
    return eqx.nn.MLP(inputs, outputs, 16, 1, key=key)


@pytest.mark.agents
@pytest.mark.parametrize("kind", [up.PPO, up.SAC, up.DQN])
def test_whole_networks_of_ones_own_meet_the_contracts(kind):
    own = {x: network for x in ("actor_network", "critic_network") if x in kind().values()}
    assert len(check_agent(drive.small(kind, **own), steps=8_000)) == 6


def test_a_network_of_the_wrong_size_is_refused():
    agent = drive.small(actor_network=lambda inputs, outputs, key: network(inputs, 7, key))
    with pytest.raises(up.UpslopeError, match="must return 2 numbers, not 7"):
        drive.train(agent, "CartPole-v1")


@pytest.mark.integration
@pytest.mark.parametrize("kind", [up.PPO, up.DQN])
def test_a_reward_addon_trains_as_if_the_environment_paid_it(kind):
    class Paying(probes.JaxCounter):
        def pay(self, time, action):
            return 1.0 + 4 * action

    bonus = up.Reward("bonus", lambda net, batch: batch.action, weight=4)
    shaped = drive.train(drive.small(kind), probes.JaxCounter(), addons=[bonus])
    paid = drive.train(drive.small(kind), Paying())
    drive.assert_trees_close(drive.weights(shaped.policy), drive.weights(paid.policy), 1e-5)
    assert shaped.history[-1]["episode/return"] == 5 < paid.history[-1]["episode/return"]


@pytest.mark.integration
def test_a_loss_can_replace_a_built_in_one_and_read_q_at_any_action():
    def imitate(net, batch):
        policy = net.policy()
        action = jax.tree.map(jnp.zeros_like, batch.action)
        return -policy.log_prob(action + 0.5) + 0 * net.q_value(action)

    loss = up.Loss("policy", imitate, phase="actor", replace=True)
    agent = drive.small(up.SAC, learning_rate=0.01)
    run = drive.train(
        agent, probes.fitted(probes.JaxConstant, "boxes")(), steps=1_500, addons=[loss]
    )
    assert run.policy.act([0.0]) == pytest.approx([0.5], abs=0.05)
    with pytest.raises(up.UpslopeError, match="no loss 'policy' to replace, only: q1, q2"):
        drive.train(agent, "Pendulum-v1", addons=[up.Loss("policy", imitate, replace=True)])


def test_a_reward_that_differs_between_the_members_of_a_team_is_refused():
    bonus = up.Reward("bonus", lambda net, batch: net.value())
    with pytest.raises(up.UpslopeError, match="may not read a member's networks"):
        drive.train(up.DiCE(drive.small(), 2), "CartPole-v1", addons=[bonus])


@register("two-critics")
class TwoCritics(up.PPO):
    """It has a second critic ahead of its own, a target network, and a policy that keeps all."""

    def networks(self, spaces, key):
        groups = super().networks(spaces, key).groups
        other = ValueHead(self.layers(groups["encoder"].size)).init(key)
        return up.agent.Networks(other=other, **groups, target=["encoder", "critic"])

    def loss(self, net, batch):
        values = {"online": net.value(batch), "target": net.target.value(batch)}
        losses, _, _ = super().loss(net, batch)
        return losses, {name: net.unscale_value(x) for name, x in values.items()}


def test_popart_keeps_the_critic_its_target_and_a_restored_one_in_the_units_of_the_returns():
    agent, env = (
        drive.small(TwoCritics, gamma=0.9, learning_rate=0.01),
        probes.JaxCounter(3, ("terminated",)),
    )
    first = drive.train(agent, env, steps=4_000)
    mean = np.mean([2.71, 1.9, 1.0])
    assert [first.history[-1][x] for x in ("online", "target")] == pytest.approx(
        [mean] * 2, abs=0.2
    )
    again = drive.train(agent.changed(learning_rate=0), env, steps=64, init=first.policy)
    explained = [run.history[-1]["value/explained_variance"] for run in (first, again)]
    assert explained[1] == pytest.approx(explained[0], abs=0.02)
    assert explained[0] > 0.9


def test_a_replayed_batch_keeps_its_next_observations():
    def prepare(self, net, batch, key):
        return batch.add(next_obs=2 * batch.next_obs)

    kind = register("augmenting")(type("Augmenting", (MunchausenDQN,), {"prepare": prepare}))
    with pytest.raises(up.UpslopeError, match="would not follow"):
        drive.train(drive.small(kind), "CartPole-v1")


def test_dice_refuses_a_base_whose_changes_it_would_undo():
    @register("own-surrogate")
    class OwnSurrogate(up.PPO):
        def surrogate(self, ratio, advantage):
            return ratio * advantage

    @register("own-kl")
    class OwnKL(up.PPO):
        target_kl: float = 0.1

    for base, message in ((OwnSurrogate(), "two_side_clip=False"), (OwnKL(), "its own target_kl")):
        with pytest.raises(up.UpslopeError, match=message):
            up.DiCE(base, 2)


@pytest.mark.integration
def test_sac_takes_more_critics_by_their_names():
    kind = register("many")(type("Many", (up.SAC,), {"critics": ["critic_1", "critic_2", "third"]}))
    assert "loss/q3" in drive.train(drive.small(kind), "Pendulum-v1", steps=128).history[-1]


def test_info_that_was_not_asked_for_is_named():
    cost = up.Reward("cost", lambda net, batch: batch.info["cost"])
    with pytest.raises(up.UpslopeError, match=r"info=\['cost'\]"):
        drive.train(drive.small(), "CartPole-v1", addons=[cost])


@pytest.mark.integration
def test_loading_names_every_missing_network_and_warns_of_another(tmp_path):
    def other(inputs, outputs, key):
        return network(inputs, outputs, key)

    agent = drive.small(actor_network=network, critic_network=network)
    drive.train(agent, "CartPole-v1", steps=64, out=tmp_path)
    with pytest.raises(up.UpslopeError, match=r"actor_network=network, critic_network=network\)"):
        up.load(tmp_path)
    with pytest.warns(up.UpslopeWarning, match="actor_network=network, and is given other"):
        up.load(tmp_path, agent=agent.changed(actor_network=other))
