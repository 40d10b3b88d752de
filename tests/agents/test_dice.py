import dataclasses
import functools

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import upslope as up
from tests.support import drive, probes
from upslope import rules
from upslope.agents.dice.diversity import diversity_reward
from upslope.envs.spec import resolve
from upslope.learning.members import AXIS
from upslope.learning.normalizers import Model
from upslope.maths.surrogates import clipped_surrogate, two_side_surrogate
from upslope.nets.soft_actor import WeightedActions
from upslope.registry import build

slow = pytest.mark.slow
PPO = drive.small(num_envs=6, normalize_advantages=False, scale_rewards=False, gamma=0.9)
SAC = drive.plain(up.SAC, num_envs=6, batch_size=18, scale_rewards=False, gamma=0.9)
MEANS = np.float32([0, 1, 3])
JaxBoxes = probes.fitted(probes.JaxCounter, "boxes")


class Bench:
    """A team of three with shaken weights, its first rollout, and a way to look inside a member."""

    def __init__(self, settings, env=JaxBoxes, constant=False):
        settings = settings.changed(normalize_observations=False)
        source, self.hyperparameters = resolve(env, None, None), drive.hyperparameters(settings)
        self.agent, self.state = drive.fresh(settings, source.spaces)
        self.params, self.learner = self.state.model.params, self.agent.learner
        if constant:  # Means of 0, 1 and 3, and targets equal to the live networks.
            output = self.params["actor"]["output"]
            output["weight"][:], output["bias"][:, 0] = 0, MEANS
            self.params.get("target", {})["actor"] = self.params["actor"]
        (self.rollout,) = drive.rollouts(self.agent, self.state, source, 1)

    def each(self, function):
        """A function of each member's net."""

        def one(params):
            model = self.state.model._replace(params=params)
            return function(self.learner.actor.net(model, self.hyperparameters))

        return jax.device_get(jax.jit(jax.vmap(one, axis_name=AXIS))(self.params))

    def prepared(self):
        """PPO's batch with its metrics, the policy and the losses, all in the rollout's order."""

        def prepare(net):
            net, windows, metrics = self.learner.prepare_rollout(
                net.model, self.rollout, self.hyperparameters, drive.key()
            )
            (main,) = self.learner.phases(self.hyperparameters)
            outputs = net.policy(windows), main.evaluate(net, windows).losses
            rows = drive.rows_of(windows, (16, 6)).with_metrics(metrics)
            return rows, *drive.in_rollout_order(outputs, (16, 6))

        return self.each(prepare)

    def sampled(self):
        """SAC's indices into the replay buffer, their prepared batch, and the actor's losses."""
        learner = self.learner

        def sample(net):
            replay, _ = learner.replay.add(net, learner.init_replay(), self.rollout)
            indices, _ = learner.sample(net, replay, drive.key(), (learner.batch_size,))
            net, batch = learner.replay.prepared_at(net, replay, indices, drive.key())
            losses = learner.phases(self.hyperparameters)[2].evaluate(net, batch).losses
            return indices, batch.replace(key=None).add(actor_key=None), losses

        return self.each(sample)


@pytest.mark.parametrize(
    ("advantage", "ratio", "expected"),
    [
        (-1, 5, (-1.3, 0, -5, -1)),
        (-1, 0.5, (-0.5, -1, -0.7, 0)),
        (1, 5, (1.3, 0, 1.3, 0)),
        (1, 0.5, (0.5, 1, 0.5, 1)),
    ],
)
def test_the_two_side_clip_beside_ppos(advantage, ratio, expected):
    found = [
        jax.value_and_grad(surrogate)(jnp.float32(ratio), jnp.float32(advantage), 0.3)
        for surrogate in (two_side_surrogate, clipped_surrogate)
    ]
    assert np.ravel(found) == pytest.approx(expected)


def test_the_diversity_reward_by_hand():
    pool = jnp.array(MEANS)[:, None]
    assert [diversity_reward(x, pool) for x in pool] == pytest.approx([10 / 3, 5 / 3, 13 / 3])
    assert [diversity_reward(x, pool, i) for i, x in enumerate(pool)] == [5, 2.5, 6.5]


@pytest.mark.integration
@pytest.mark.parametrize(
    ("delay", "rewards"),
    [(True, [10 / 3, 5 / 3, 13 / 3]), pytest.param(False, [5, 2.5, 6.5], marks=slow)],
)
def test_ppos_diversity_advantage_is_the_sum_to_the_segments_end(delay, rewards):
    bench = Bench(up.DiCE(PPO, 3, delay=delay), constant=True)
    rows, _, _ = bench.prepared()
    assert rows.metrics["team/diversity_reward"] == pytest.approx(rewards)
    steps_left = np.array([*[5, 4, 3, 2, 1] * 3, 1])
    expected = np.outer(rewards, (1 - 0.9**steps_left) / 0.1)
    np.testing.assert_allclose(rows.diversity_advantage[:, :, 4], expected, rtol=1e-5)


def test_ppo_members_learn_from_every_collectors_own_numbers():
    bench = Bench(up.DiCE(PPO, 3))
    rows, joint, losses = bench.prepared()
    own = np.broadcast_to(np.eye(3, dtype=bool).repeat(2, 1)[:, None], (3, 16, 6))
    assert rows.row_weight is None
    assert rows.advantage.shape == (3, 16, 6)
    (policy,) = joint.parts
    std = np.exp(policy.log_std[..., 0])
    score = (rows.action[..., 0] - policy.mean[..., 0]) / std
    ratio = np.exp(-(score**2) / 2) / (std * np.sqrt(2 * np.pi)) / np.exp(rows.log_prob)
    np.testing.assert_allclose(ratio[own], 1, rtol=1e-4)
    assert (losses["kl"][own] < 1e-6).all()
    assert (losses["kl"][~own] > 1e-4).all()
    for name, advantage in (
        ("policy", rows.advantage),
        ("diversity_policy", rows.diversity_advantage),
    ):
        np.testing.assert_allclose(losses[name], -advantage * ratio.clip(max=1.2), 1e-3, 1e-5)

    for column in range(6):  # Generalised advantages, from the collector's critic alone.
        critic = jax.tree.map(lambda x, i=column // 2: x[i], bench.params["critic"])
        values, later = (
            drive.mlp(critic, x[:, column])[:, 0]
            for x in (bench.rollout.obs, bench.rollout.next_obs)
        )
        expected = [0]
        for t in reversed(range(16)):
            goes_on = not bench.rollout.truncated[t, column]
            expected.insert(0, 1 + 0.9 * later[t] - values[t] + goes_on * 0.9 * 0.95 * expected[0])
        np.testing.assert_allclose(rows.advantage[:, :, column], [expected[:-1]] * 3, 1e-4, 1e-4)


@slow
@pytest.mark.parametrize("share", ["none", "others"])
def test_a_ppo_members_losses_cover_only_the_rows_it_is_given(share):
    bench = Bench(up.DiCE(PPO, 3, share=share))
    own = np.eye(3).repeat(2, 1)
    assert np.array_equal(bench.prepared()[0].weight[:, 7], own if share == "none" else 1 - own)
    learn = jax.jit(
        lambda x: bench.agent.learn(bench.state, None, x, bench.hyperparameters, drive.key())[0]
    )
    changed = bench.rollout._replace(reward=bench.rollout.reward + np.float32(own[0]))
    one, other = (
        learn(x).model.params["critic"]["output"]["bias"] for x in (bench.rollout, changed)
    )
    assert (one != other).ravel().tolist() == [share == "none", *[share == "others"] * 2]


@slow
def test_a_member_that_does_not_share_standardises_and_levels_by_its_own_rows():
    base = PPO.changed(normalize_advantages=True, scale_rewards=True)
    bench, own = Bench(up.DiCE(base, 3, share="none")), np.eye(3, dtype=bool).repeat(2, 1)
    bench.rollout = bench.rollout._replace(reward=bench.rollout.reward + np.float32(5 * own[0]))
    rows = bench.prepared()[0]
    for member, columns in enumerate(own):
        for advantage in (rows.advantage, rows.diversity_advantage):
            values = advantage[member][:, columns]
            assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=1e-4)
        assert abs((rows.value - rows.value_target)[member][:, columns].mean()) < 1e-4


@slow
def test_ppos_diversity_critic_gives_generalised_advantages_against_the_target_policies():
    bench = Bench(up.DiCE(PPO, 3, diversity_critics=1), constant=True)
    target = bench.params["target"]["actor"] = jax.tree.map(np.copy, bench.params["actor"])
    target["output"]["bias"][:] = 2
    output = bench.params["diversity_critic"]["output"]
    output["weight"][:], output["bias"][:] = 0, 3
    rows, _, losses = bench.prepared()
    assert rows.metrics["team/diversity_reward"] == pytest.approx([4, 1, 1])
    steps_left, decay = np.array([*[5, 4, 3, 2, 1] * 3, 1]), 0.9 * 0.95
    expected = np.outer(np.array([4, 1, 1]) + 0.9 * 3 - 3, (1 - decay**steps_left) / (1 - decay))
    np.testing.assert_allclose(rows.diversity_advantage[:, :, 0], expected, rtol=1e-5)
    np.testing.assert_allclose(losses["diversity_value"][:, :, 0], 0.5 * expected**2, rtol=1e-4)
    assert np.array_equal(losses["diversity_kl"], losses["kl"])


def test_the_kl_weight_holds_between_half_and_twice_the_target():
    settings = up.DiCE(PPO, 3, diversity=False, target_kl=0.1)
    learner = build(settings.resolved(None), drive.spaces_of(JaxBoxes)).learner
    hyperparameters = drive.hyperparameters(settings)
    (main,) = learner.phases(hyperparameters)
    net = learner.actor.net(Model({"kl_weight": 2}, None), hyperparameters)
    kls = {"team/kl": np.array([0.049, 0.051, 0.199, 0.201])}
    assert main.after(net, kls).kl_weight.tolist() == [1, 2, 2, 3]


@pytest.mark.parametrize(
    ("switches", "fuse"),
    [
        ({"cap": False}, functools.partial(rules.bisector, cap=False)),
        ({"elementwise": True}, functools.partial(rules.bisector, elementwise=True)),
        ({"fuse": "pcgrad"}, rules.pcgrad),
    ],
)
def test_the_fusion_switches_reach_the_rule(switches, fuse):
    settings, gradients = up.DiCE(SAC, 3, **switches), jnp.array([[1.0, -2, 0], [5, 9, 30]])
    learner = build(settings.resolved(None), drive.spaces_of(JaxBoxes)).learner
    fused = learner.phases(drive.hyperparameters(settings))[2].rule.fuse(*gradients)
    assert np.array_equal(fused, fuse(*gradients))
    assert not np.allclose(fused, rules.bisector(*gradients))


@slow
@pytest.mark.parametrize("delay", [True, False])
def test_sacs_pool_and_its_soft_diversity_objective(delay):
    bench = Bench(up.DiCE(SAC, 3, delay=delay), constant=True)
    if delay:
        bench.params["target"]["actor"] = jax.tree.map(np.zeros_like, bench.params["actor"])
    rewards = np.tanh(MEANS) ** 2 if delay else [0.78508, 0.31726, 0.52232]
    assert bench.sampled()[1].diversity_reward[:, 0, 0] == pytest.approx(rewards, abs=1e-5)

    output = bench.params["diversity_critic_1"]["output"]
    output["weight"][:], output["bias"][:], bench.params["temperature"][:] = 0, 7, np.log(0.5)
    drawn = WeightedActions(jnp.zeros((1, 1)), jnp.full((1, 1), -2.0), jnp.zeros((1, 1)))
    values = bench.each(lambda net: net.agent.diversity_value(net, net, jnp.zeros((1, 1)), drawn))
    np.testing.assert_allclose(values, 7 + 0.5 * 2, rtol=1e-6)
    _, rows, losses = bench.sampled()
    np.testing.assert_allclose(
        losses["diversity_policy"], -(7 + 0.5 * rows.entropies[..., 0]), rtol=1e-6
    )


@slow
@pytest.mark.parametrize(("target_kl", "factor"), [(1e-6, 1.5), (None, 1)])
def test_after_each_rollout_the_kl_weight_adapts_and_the_target_policies_move(target_kl, factor):
    bench = Bench(up.DiCE(PPO, 3, target_kl=target_kl, tau=0.25))
    learn = jax.jit(bench.agent.learn)
    after = learn(bench.state, None, bench.rollout, bench.hyperparameters, drive.key())[
        0
    ].model.params
    np.testing.assert_allclose(after["kl_weight"], factor * bench.params["kl_weight"], 1e-6)
    pairs = after["actor"], bench.params["target"]["actor"]
    expected = jax.tree.map(lambda live, old: 0.25 * live + 0.75 * old, *pairs)
    drive.assert_trees_close(after["target"]["actor"], expected, 1e-6)


@pytest.mark.integration
@pytest.mark.parametrize("steps", drive.quick_only([1, 3], 1))
def test_sacs_diversity_reward_and_target(steps):
    settings = up.DiCE(
        SAC.changed(return_steps=steps), 3, diversity_entropy=False, diversity_critics=2
    )
    bench = Bench(settings, lambda: JaxBoxes(3, ("terminated",)), constant=True)
    for number, value in ((1, 7), (2, 4)):
        output = bench.params["target"][f"diversity_critic_{number}"]["output"]
        output["weight"][:], output["bias"][:] = 0, value
    _, rows, _ = bench.sampled()
    assert rows.diversity_reward[:, 0, 0] == pytest.approx([0.78508, 0.31726, 0.52232], abs=1e-5)
    assert 0 < rows.terminated.mean() < 1
    expected = rows.diversity_reward + 0.9 * 4 * ~rows.terminated
    np.testing.assert_allclose(rows.diversity_target, expected, rtol=1e-6)


@slow
@pytest.mark.parametrize(
    ("switches", "counts"),
    [
        ({}, np.full((3, 3), 6)),
        ({"same_batch": False}, np.full((3, 3), 6)),
        ({"share": "none"}, 18 * np.eye(3)),
        ({"share": "others"}, 9 * (1 - np.eye(3))),
    ],
)
def test_a_sac_batch_has_equal_shares_of_the_buffers(switches, counts):
    indices, *_ = Bench(up.DiCE(SAC, 3, **switches)).sampled()
    assert np.array_equal([np.bincount(x % 6 // 2, minlength=3) for x in indices], counts)
    assert np.array_equal(indices[0], indices[1]) == (not switches)
    assert len(set(indices.ravel() % 6)) == 6


@slow
@pytest.mark.parametrize("base", [PPO, SAC], ids=["ppo", "sac"])
def test_each_members_step_is_the_fusion_of_its_own_two_gradients(base):
    """One step of SGD under the bisector, against steps along each gradient alone."""
    base = base.changed(
        **({"epochs": 1, "minibatch_size": 96} if base is PPO else {"warmup_steps": 92})
    )
    phase, bench = "main" if base.name == "ppo" else "actor", Bench(up.DiCE(base, 3))

    def steps(fuse=None):
        scope = {"against": "diversity_policy", "scope": "actor"} if fuse else {}
        agent = bench.agent.with_addons(
            [up.UseRule(phase, rules.descend(optax.sgd(1), fuse=fuse, **scope))]
        )
        state = jax.jit(agent.init)(drive.key(), bench.hyperparameters)._replace(
            model=bench.state.model
        )
        arguments = state, agent.init_replay(), bench.rollout, bench.hyperparameters, drive.key()
        after = jax.jit(agent.learn)(*arguments)[0].model.params["actor"]
        changes = jax.tree.leaves(jax.tree.map(np.subtract, bench.params["actor"], after))
        return np.concatenate([x.reshape(3, -1) for x in changes], axis=1)

    task, other = steps(lambda task, other: task), steps(lambda task, other: other)
    assert not np.allclose(task, other, atol=1e-3)
    np.testing.assert_allclose(steps(), jax.vmap(rules.bisector)(task, other), atol=1e-4)


@slow
@pytest.mark.parametrize(
    ("base", "env", "switches"),
    [
        (drive.small(), "CartPole-v1", {"two_side_clip": False, "kl_weight": 0}),
        (
            drive.small(value_clip_range=0.1),
            "Pendulum-v1",
            {"two_side_clip": False, "kl_weight": 0},
        ),
        (drive.small(up.SAC), "Pendulum-v1", {}),
        (drive.small(up.SAC), "CartPole-v1", {}),
    ],
)
def test_a_team_of_one_without_diversity_is_its_agent(base, env, switches):
    alone = drive.train(base, env)
    teamed = drive.train(up.DiCE(base, 1, diversity=False, **switches), env)
    drive.assert_trees_close(drive.weights(teamed.policy), drive.weights(alone.policy), 1e-4)
    assert alone.history[-1]["episode/count"] == teamed.history[-1]["episode/count"]


@slow
@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_a_random_member_ignores_its_actor(env):
    bench = Bench(up.DiCE(SAC.changed(warmup_steps=0), 3, random_members=1), env)
    output = bench.params["actor"]["output"]
    output["weight"][:], output["bias"][:] = 0, [9, -9]
    actions = drive.rollouts(bench.agent, bench.state, resolve(env, None, None), 1)[0].action
    assert (actions.reshape(16, 3, 2).std(axis=(0, 2)) > 0.3).tolist() == [True, False, False]


@pytest.mark.integration
def test_a_run_counts_the_whole_team_and_keeps_the_member_that_other_episodes_chose(tmp_path):
    seeds = []

    class Watched(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    def make():
        return Watched(gym.make("CartPole-v1"))

    agent = up.DiCE(PPO.changed(learning_rate=0.01), 3)
    run = drive.train(agent, "CartPole-v1", steps=192, out=tmp_path, eval_env=make, eval_episodes=1)
    row, (members,) = run.history[-1], run.teams
    assert (run.steps, len(members), run.policy.agent.name) == (192, 3, "ppo")
    assert not drive.same_weights(*members[:2])
    *choosing, scoring = [x for x in seeds if x is not None][:4]
    assert len(set(choosing)) == 1
    assert scoring != choosing[0]

    def score(policy, seed):
        env = make()
        (obs, _), total, ended = env.reset(seed=seed), 0, False
        while not ended:
            obs, reward, ended, _, _ = env.step(policy.act(obs))
            total += reward
        return total

    trials = [score(member, choosing[0]) for member in members]
    assert len(set(trials)) > 1
    assert (row["eval/member"], row["eval/team_return"]) == (np.argmax(trials), np.mean(trials))
    assert row["eval/return"] == score(run.policy, scoring)
    for policy in (run.policy, up.load(tmp_path)):
        assert drive.same_weights(policy, members[row["eval/member"]])


def test_settings_are_flat_for_configs_and_nested_in_python():
    agent = up.preset("dice-sac", "Pendulum-v1", size=2, gamma=0.5, tau=0.3)
    assert agent == up.DiCE(up.preset("sac", "Pendulum-v1", gamma=0.5, tau=0.3), size=2)
    assert dataclasses.replace(agent, base=up.PPO()).name == "dice-ppo"
    assert [up.DiCE(x, 3).resolved(None).base.num_envs for x in (up.PPO(), up.SAC())] == [9, 6]
    assert (
        agent.structure()
        == agent.changed(gamma=0.1).structure()
        != agent.changed(size=3).structure()
    )


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: up.DiCE(up.DQN()), "not DQN"),
        (lambda: up.DiCE("ppo"), "not 'ppo'"),
        (lambda: up.DiCE(up.PPO(), size=0), "at least 1"),
        (lambda: up.DiCE(up.PPO(), gamma=0.9), "Set it on the base"),
        (lambda: up.DiCE(up.PPO(memory="gru")), "frame_stack"),
        (lambda: up.DiCE(up.PPO(num_envs=8)), "multiple of 5"),
        (
            lambda: drive.train("dice-ppo", gym.make("CartPole-v1")),
            "An instance is one environment",
        ),
        (lambda: up.DiCE(up.SAC(), 1), "no teammate"),
        (lambda: up.DiCE(up.PPO(), 1, share="others"), "no others"),
        (lambda: up.DiCE(up.SAC(), two_side_clip=False), "no use for"),
        (lambda: up.DiCE(up.SAC(), tau=0.1), "Set it on the SAC"),
        (lambda: up.DiCE(up.SAC(), diversity_critics=0), "1 or 2"),
        (lambda: up.DiCE(up.SAC(prioritized=True)), "prioritized"),
        (lambda: up.DiCE(up.SAC(batch_size=4)), "at least 5"),
        (lambda: up.DiCE(up.SAC(), random_members=6), "more than"),
        (lambda: up.DiCE(up.PPO(), fuse="pcgrad", cap=False), "belong to the bisector"),
        (lambda: up.preset("dice-ppo", "CartPole-v1", same_batch=False), "Unknown"),
    ],
)
def test_refusals(make, words):
    with pytest.raises(up.UpslopeError, match=words):
        make()
