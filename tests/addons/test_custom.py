import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import upslope as up
from tests.support import drive, probes
from upslope import rules
from upslope.inference.policy import parts_of


def prefer_zero(net, batch):
    return -net.policy().log_prob(jnp.zeros_like(batch.action))


@pytest.mark.integration
@pytest.mark.parametrize("kind", drive.quick_only([up.PPO, up.TRPO, up.A2C], up.PPO))
def test_a_loss_steers_the_policy_and_at_weight_zero_changes_nothing(kind):
    def run(*addons):
        return drive.train(drive.small(kind), probes.Lottery, steps=5_000, addons=addons)

    steered = run(up.Loss("zero", prefer_zero, weight=1_000))
    assert [steered.policy.act([x]) for x in (-1, 1)] == [0, 0]
    assert steered.history[0]["loss/zero"] > steered.history[-1]["loss/zero"] >= 0
    plain, weightless = run(), run(up.Loss("zero", prefer_zero, weight=0))
    assert [plain.policy.act([x]) for x in (-1, 1)] == [0, 1]
    drive.assert_trees_close(drive.weights(weightless.policy), drive.weights(plain.policy), 1e-3)


@pytest.mark.integration
def test_a_loss_sees_raw_rows_and_the_networks():
    checks = {
        "successor": lambda net, b: (b.next_obs - b.obs)[..., 0] * b.reward,
        "ratio": lambda net, b: jnp.exp(net.policy().log_prob(b.action) - b.log_prob),
        "elsewhere": lambda net, b: (net.features(b.obs + 1) == net.features(b.next_obs)).all(),
        "moved": lambda net, b: (net.features() != net.features(b.next_obs)).all(),
        "units": lambda net, b: net.value().shape == b.value_target.shape == b.advantage.shape,
        "groups": lambda net, b: net.params.keys() == {"encoder", "actor", "critic"},
        "noise": lambda net, b: jax.random.poisson(b.key, 1e4) / 1e4,
    }
    addons = [up.Loss(name, f, weight=up.Linear(2, 0)) for name, f in checks.items()]
    run = drive.train(drive.small(learning_rate=0), probes.Counter, steps=128, addons=addons)
    for row, weight in zip(run.history, (2, 1), strict=True):
        assert row["schedule/loss/ratio"] == weight
        assert [row[f"loss/{name}"] for name in checks] == pytest.approx([weight] * 7, rel=0.02)


def test_a_loss_has_the_scale_of_the_agents_own_and_a_key_of_its_own():
    addons = [
        up.Loss("mine", lambda net, batch: -net.policy().entropy(), weight=0.01),
        *(up.Loss(name, lambda net, batch: jax.random.uniform(batch.key)) for name in "ab"),
    ]
    row = drive.train(
        drive.small(up.A2C, entropy_weight=0.01), probes.Lottery, addons=addons
    ).history[0]
    assert row["loss/mine"] == row["loss/entropy"] == pytest.approx(-16 * 0.01 * np.log(2))
    assert row["loss/a"] != row["loss/b"]


class Frozen:
    """A user's own rule, which leaves everything as it is and counts its steps."""

    def init(self, params):
        return jnp.float32(0)

    def step(self, objective, params, state, key=None):
        losses, diagnostics = objective.total(params)[1]
        return params, state + 1, rules.Report(losses, diagnostics, {"steps": state})


@pytest.mark.parametrize(
    ("kind", "phase", "steps"),
    [(up.PPO, "main", 5.5), (up.A2C, "main", 1), (up.TRPO, "actor", 1), (up.TRPO, "critic", 5.5)],
)
def test_a_rule_goes_on_any_phase(kind, phase, steps):
    addons = [up.UseRule(phase, Frozen())]
    run = drive.train(drive.small(kind), probes.Lottery, steps=128, addons=addons)
    assert run.history[-1][f"{phase}/steps"] == steps
    moved = parts_of(run.policy).snapshot.params["actor"]["output"]["weight"].any()
    assert moved == (phase == "critic")


@pytest.mark.integration
def test_the_agents_own_rule_written_out_gives_the_same_run():
    plain = drive.train(drive.small(learning_rate=0.01, max_grad_norm=None), probes.Lottery)
    addons = [up.UseRule("main", optax.adam(0.01, eps=1e-5))]
    same = drive.train(drive.small(learning_rate=0), probes.Lottery, addons=addons)
    drive.assert_trees_close(drive.weights(same.policy), drive.weights(plain.policy), 1e-5)


@pytest.mark.integration
def test_a_trust_region_bounds_another_agent():
    addons = [up.UseRule("main", rules.trust_region(0.002))]
    rows = drive.train(drive.small(up.A2C), probes.Lottery, addons=addons).history
    assert all(row["main/accepted"] == 1 and 0 < row["main/kl"] <= 0.002 for row in rows)


@pytest.mark.integration
def test_a_fused_run_reports_its_angle_and_resumes_exactly(tmp_path):
    rule = rules.descend(optax.adam(1e-2), fuse=rules.bisector, against="zero", scope="actor")
    addons = [up.UseRule("main", rule), up.Loss("zero", prefer_zero)]
    options = {"agent": drive.small(), "env": "CartPole-v1", "addons": addons}
    whole = drive.train(**options)
    assert all(0 < abs(row["main/cosine"]) < 1 for row in whole.history)
    drive.train(**options, out=tmp_path, callback=lambda row: row["steps"] == 128)
    for others in (None, addons[:1], [addons[0], up.Loss("zero", prefer_zero, weight=2)]):
        with pytest.raises(
            up.UpslopeError, match=r"saved with the add-ons \[Loss.*, UseRule\(main\)"
        ):
            drive.resume(tmp_path, addons=others)
    assert drive.same_weights(drive.resume(tmp_path, addons=addons).policy, whole.policy)
    assert np.isfinite(up.load(tmp_path).act(np.zeros(4)))  # A policy needs no add-ons.


SGD = optax.sgd(0.1)


@pytest.mark.parametrize(
    ("addons", "words"),
    [
        (lambda: [up.UseRule("main", SGD)], "Unknown phase 'main'. Valid: actor, critic"),
        (lambda: [up.Loss("x", prefer_zero, phase="critik")], "Valid: actor, critic"),
        (
            lambda: [up.UseRule("critic", rules.trust_region())],
            "needs an objective with a divergence",
        ),
        (
            lambda: [up.UseRule("actor", rules.descend(SGD, fuse=rules.pcgrad, against="value"))],
            "Unknown loss 'value'. Valid: policy",
        ),
        (lambda: [up.UseRule(SGD, "actor")], "phase first"),
        (lambda: [up.UseRule("actor", optax.adam)], "is not a rule"),
        (lambda: [up.UseRule("actor", SGD)] * 2, "same phase"),
        (lambda: [SGD], "is not an add-on"),
        (lambda: [up.Loss(prefer_zero, "x")], "short name first"),
        (lambda: [up.Loss("policy", prefer_zero)], "used twice"),
        (lambda: [up.Loss("value", prefer_zero)], "used twice"),
        (lambda: [up.Loss("x", lambda net, batch: batch.obs)], r"shape \(1, 64, 1\)"),
        (
            lambda: [up.Loss("x", lambda net, batch: batch.observation)],
            "x: .* no field 'observation'",
        ),
        (lambda: [up.Loss("x", lambda net, batch: batch.obs.nothing)], "x raised AttributeError"),
    ],
)
def test_refusals_leave_the_folder_free(addons, words, tmp_path):
    with pytest.raises(up.UpslopeError, match=words):
        drive.train(drive.small(up.TRPO), probes.Lottery, addons=addons(), out=tmp_path)
    assert not list(tmp_path.glob("[!.]*"))
