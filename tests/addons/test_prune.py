import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import upslope as up
from tests.support import drive, probes
from upslope import rules
from upslope.inference.policy import parts_of
from upslope.rules.pruning import by_name


def matrices(params):
    return {name: np.asarray(x) for name, x in by_name(params).items() if x.ndim > 1}


@pytest.mark.integration
@pytest.mark.parametrize("kind", drive.quick_only([up.DQN, up.TD3, up.SAC], up.DQN))
def test_targets_hold_masked_weights(kind):
    settings = drive.small(kind, hidden=(32, 32), activation="tanh", target_period_updates=10**6)
    env = "CartPole-v1" if kind is up.DQN else "Pendulum-v1"
    learned = drive.learned(settings, env, 640, addons=[up.Prune(sparsity=0.8)])
    params = learned.state.model.params
    live = matrices({group: params[group] for group in params["target"]})
    assert np.concatenate([x.ravel() == 0 for x in live.values()]).mean() == pytest.approx(
        0.8, 0.01
    )
    for name, target in matrices(params["target"]).items():
        assert not target[~params["masks"][name].kept[0]].any()
        assert not live[name][~params["masks"][name].kept[0]].any()


@pytest.mark.slow
def test_a_frozen_target_stays_frozen_while_masks_change():
    settings = drive.small(up.DQN, target_period_updates=10**6)
    options = {"addons": [up.Prune(sparsity=0.8)], "schedule_steps": 1_000}
    params = drive.learned(settings, "CartPole-v1", 640, **options).state.model.params
    start = drive.fresh(settings, drive.spaces_of("CartPole-v1"), shaken=False)[1].model.params
    assert not all(cut.kept[0].all() for cut in params["masks"].values())
    drive.assert_trees_close(params["target"], start["target"])


@pytest.mark.integration
def test_a_sparse_policy_reports_acts_and_shrinks(tmp_path):
    agent = drive.small(hidden=(64, 64), learning_rate=0.01)
    run = drive.train(agent, "CartPole-v1", steps=1_280, addons=[up.Prune(sparsity=0.9)])
    sparsities = [row["main/sparsity"] for row in run.history]
    progress = np.array([row["schedule/progress"] for row in run.history])
    expected = 0.9 * (1 - (1 - ((progress - 0.1) / 0.5).clip(0, 1)) ** 3)
    assert sparsities == pytest.approx(expected, abs=0.005)
    splices = [row["main/splices"] for row in run.history]
    assert 0 == splices[0] < splices[-4] == splices[-1]

    run.policy.save(tmp_path / "sparse")
    loaded, weights = up.load(tmp_path / "sparse"), matrices(parts_of(run.policy).snapshot.params)
    zeros = np.concatenate([x.ravel() == 0 for x in weights.values()]).mean()
    assert run.policy.sparsity == loaded.sparsity == zeros == pytest.approx(0.9, abs=0.003)
    assert drive.same_weights(loaded, run.policy)
    dense = up.Learner(agent, loaded.observation_space, loaded.action_space, steps=1).policy
    dense.save(tmp_path / "dense")
    assert dense.sparsity == 0
    assert 3 * (tmp_path / "sparse").stat().st_size <= (tmp_path / "dense").stat().st_size

    arrays, name = load_file(tmp_path / "sparse"), "params/actor/hidden/1/weight"
    rebuilt = np.zeros(64 * 64, np.float32)
    rebuilt[np.unpackbits(arrays[f"{name}/nonzero"]).astype(bool)] = arrays[name]
    assert np.array_equal(rebuilt.reshape(64, 64), weights[name.removeprefix("params/")])


@pytest.mark.slow
def test_the_best_policy_is_sparse_and_a_run_too_short_to_be_says_so(tmp_path):
    options = {"addons": [up.Prune(sparsity=0.9)], "eval_every": 64, "eval_episodes": 1}
    drive.train(
        drive.small(),
        probes.JaxConstant,
        steps=640,
        out=tmp_path,
        **options,
        callback=lambda row: row["steps"] == 384,
    )
    assert not (tmp_path / "seed-0" / "best.safetensors").exists()
    drive.resume(tmp_path, env=probes.JaxConstant)
    assert up.load(tmp_path / "seed-0" / "best.safetensors").sparsity > 0.88
    with pytest.warns(up.UpslopeWarning, match="will not be complete"):
        drive.train(drive.small(), probes.JaxConstant, steps=128, **options)


@pytest.mark.slow
def test_two_phases_that_train_one_group_share_its_masks():
    addons = [up.Prune(deviations=0.5), up.Auxiliary(forward=1, training="alternating")]
    learned = drive.learned(drive.small(memory="gru"), "CartPole-v1", 640, addons=addons)
    params = learned.state.model.params
    assert all(x.all() for x in matrices(params["auxiliary"]).values())
    assert [name for name in params["masks"] if "critic" in name] == ["critic/hidden/0/weight"]
    for name, weights in matrices({"encoder": params["encoder"]}).items():
        assert np.array_equal(weights != 0, params["masks"][name].kept[0])
    assert 0.5 < learned.history[-1]["auxiliary/sparsity"] < 0.9


@pytest.mark.slow
def test_only_the_named_groups_are_pruned_and_trpo_can_spare_its_actor():
    run = drive.train(
        drive.small(up.TRPO), "CartPole-v1", addons=[up.Prune(sparsity=0.5, groups="critic")]
    )
    assert run.history[-1]["critic/sparsity"] == pytest.approx(0.5, abs=0.02)
    assert run.policy.sparsity == 0
    assert all(x.all() for x in matrices(parts_of(run.policy).snapshot.params).values())


@pytest.mark.slow
def test_the_rule_on_a_phase_gives_a_sparse_policy_too():
    rule = rules.pruned(optax.adam(1e-2), sparsity=0.75, ramp_updates=8, period_updates=2)
    run = drive.train(drive.small(), "Pendulum-v1", addons=[up.UseRule("main", rule)])
    assert run.policy.sparsity == pytest.approx(0.75, abs=0.05)


@pytest.mark.slow
@pytest.mark.exact
@pytest.mark.parametrize(
    "agent",
    [drive.small(up.SAC), drive.small(memory="gru"), up.DiCE(drive.small(up.SAC), 2)],
    ids=lambda agent: agent.name,
)
def test_every_addon_resumes_exactly_and_only_code_is_given_again(agent, tmp_path):
    own = up.Loss("small", lambda net, batch: net.value() ** 2, weight=0.01)
    named = [up.Prune(deviations=0), up.Auxiliary(inverse=up.Linear(1, 0), probes="reward")]
    options = {"steps": 640, "addons": [*named, own]}
    whole = drive.train(agent, "Pendulum-v1", **options)
    drive.train(agent, "Pendulum-v1", **options, out=tmp_path, callback=lambda x: x["steps"] >= 256)
    for others in ([], [own, up.Prune(deviations=1)]):
        with pytest.raises(up.UpslopeError, match="saved with the add-ons"):
            drive.resume(tmp_path, addons=others)
    resumed = drive.resume(tmp_path, addons=[own])
    assert drive.same_weights(resumed.policy, whole.policy)
    assert drive.untimed(resumed.history) == drive.untimed(whole.history)
    assert up.load(tmp_path).sparsity == whole.policy.sparsity > 0.3


@pytest.mark.slow
def test_a_learner_keeps_its_addons_in_its_file(tmp_path):
    env, addons = probes.Lottery(), [up.Prune(sparsity=0.5), up.Auxiliary(reward=1, fuse="pcgrad")]
    spaces = env.observation_space, env.action_space
    learner = up.Learner(drive.small(num_envs=1), *spaces, steps=80, addons=addons)
    flags, obs = np.zeros(16, bool), np.random.default_rng(0).normal(size=(17, 1))
    rows = {"obs": obs[:-1], "next_obs": obs[1:], "reward": obs[1:, 0], "action": obs[1:, 0] > 0}
    batch = up.Trajectory(**rows, terminated=flags, truncated=flags)
    assert learner.update(batch).item_losses["reward"].shape == (16,)
    learner.save(tmp_path / "learner")
    loaded = up.Learner.load(tmp_path / "learner")
    for _ in range(4):
        assert learner.update(batch).metrics == loaded.update(batch).metrics
    assert loaded.policy.sparsity == pytest.approx(0.5, abs=0.05)
    assert drive.same_weights(learner.policy, loaded.policy)


@pytest.mark.parametrize(
    ("agent", "addons", "words"),
    [
        ("ppo", lambda: [up.Prune()], "exactly one of"),
        ("ppo", lambda: [up.Prune(sparsity=0.5, threshold=1)], "has sparsity and threshold"),
        (
            "dqn",
            lambda: [up.Auxiliary(reward=1, training="pretraining", pretraining_share=0.01)],
            "warm-up takes",
        ),
        ("ppo", lambda: [up.Prune(sparsity=90)], "at most"),
        ("ppo", lambda: [up.Prune(sparsity=0.9, start_share=0.5)], "before pruning is complete"),
        ("ppo", lambda: [up.Prune(sparsity=0.9, groups="actr")], "Valid: encoder, actor, critic"),
        ("ppo", lambda: [up.Prune(sparsity=0.9, groups="encoder")], "nothing to prune in encoder"),
        ("ppo", lambda: [up.Prune(sparsity=0.9)] * 2, "takes one Prune"),
        ("trpo", lambda: [up.Prune(sparsity=0.9)], "past its bound"),
        (
            "ppo",
            lambda: [up.Prune(sparsity=0.9), up.UseRule("main", rules.trust_region())],
            "past its bound",
        ),
        (
            "ppo",
            lambda: [
                up.Prune(threshold=1),
                up.UseRule("main", rules.pruned(optax.sgd(1), threshold=1)),
            ],
            "already pruned",
        ),
    ],
)
def test_refusals_leave_the_folder_free(agent, addons, words, tmp_path):
    with pytest.raises(up.UpslopeError, match=words):
        drive.train(agent, "CartPole-v1", addons=addons(), out=tmp_path)
    assert not list(tmp_path.glob("[!.]*"))
