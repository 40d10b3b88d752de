import functools

import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import upslope as up
from tests.support import drive, probes
from upslope import rules
from upslope.addons.auxiliary_losses import TERMS
from upslope.addons.representation import Representation
from upslope.envs.spec import resolve
from upslope.inference.policy import parts_of
from upslope.registry import all_schedules, build
from upslope.runners.base import Schedules

KINDS = {up.PPO: "any", up.DQN: "choices", up.TRPO: "any", up.A2C: "any", up.PQN: "choices"}
KINDS |= {up.TD3: "boxes", up.SAC: "boxes"}
EVERY_TERM = dict.fromkeys(TERMS, 1)


def train(kind, *addons, **options):
    env = probes.fitted("CartPole-v1", KINDS[kind])
    return drive.train(drive.small(kind), env, addons=addons, **options)


def one_batch(settings, addon):
    """A net with shaken weights, the phases, and a batch with frames and episode ends."""
    source = resolve(probes.JaxTrack, None, None)
    plain, state = drive.fresh(settings, source.spaces)
    hyperparameters = Schedules.of(all_schedules(settings, [addon]), 1).at(np.float32(0))
    rollout = drive.rollouts(plain, state, source, 1)[0]
    agent = plain.with_addons([addon])
    added = jax.eval_shape(agent.init, drive.key(), hyperparameters).model.params
    noise = np.random.default_rng(1)
    params = jax.tree.map(lambda x: np.float32(noise.normal(0, 0.3, x.shape)), added)
    model, batch, _ = jax.jit(functools.partial(drive.prepared, agent))(
        state.model._replace(params=params | state.model.params), rollout, hyperparameters
    )
    phases = {phase.name: phase for phase in agent.phases(hyperparameters)}
    return agent.actor.net(model, hyperparameters), phases, batch.replace(key=drive.key())


@pytest.mark.integration
@pytest.mark.exact
@pytest.mark.parametrize("kind", drive.quick_only(KINDS, up.PPO))
def test_with_every_weight_at_zero_the_run_is_the_plain_agents(kind):
    zeros = up.Auxiliary(**dict.fromkeys(TERMS, 0), training="pretraining")
    plain, weightless = train(kind), train(kind, zeros)
    assert drive.same_weights(plain.policy, weightless.policy)
    assert drive.untimed(plain.history) == drive.untimed(weightless.history)


@pytest.mark.slow
@pytest.mark.learning
@pytest.mark.parametrize("kind", KINDS)
def test_a_probe_learns_and_leaves_the_run_alone_but_a_term_does_not(kind):
    plain = train(kind, steps=2_000)
    probed = train(kind, up.Auxiliary(inverse=5, probes=["inverse", "autoencoder"]), steps=2_000)
    drive.assert_trees_close(drive.weights(probed.policy), drive.weights(plain.policy), 1e-4)
    first, last = probed.history[1], probed.history[-1]
    assert last["probes/autoencoder"] < 0.9 * first["probes/autoencoder"]
    assert last["loss/inverse"] == pytest.approx(5 * last["probes/inverse"])
    shaped = train(kind, up.Auxiliary(autoencoder=up.Linear(0, 1)), steps=2_000)
    assert (
        shaped.history[0].get("loss/autoencoder", 0) == 0 < shaped.history[-1]["loss/autoencoder"]
    )
    one, other = (ravel_pytree(parts_of(x.policy).snapshot.params)[0] for x in (shaped, plain))
    assert abs(one - other).max() > 0.01


@pytest.mark.integration
@pytest.mark.parametrize(
    ("kind", "memory", "phase", "reached"),
    [
        (up.PPO, "gru", "main", "encoder"),
        pytest.param(up.PPO, None, "main", "actor", marks=pytest.mark.slow),
        pytest.param(up.TRPO, "gru", "critic", "critic_encoder", marks=pytest.mark.slow),
        pytest.param(up.TRPO, None, "critic", "critic", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("as_probes", drive.quick_only([False, True], True))
def test_which_weights_each_term_moves(kind, memory, phase, reached, as_probes):
    addon = up.Auxiliary(**EVERY_TERM, probes=TERMS if as_probes else ())
    net, phases, batch = one_batch(drive.small(kind, memory=memory, memory_size=4), addon)
    group, phase = ("probes", phases["probes"]) if as_probes else ("auxiliary", phases[phase])

    def losses(trained):
        items = phase.evaluate(net.with_params(net.params | trained), batch).losses
        return {term: items[term].mean() for term in TERMS}

    gradients = jax.jit(jax.jacrev(losses))(phase.trained(net.params))
    for term, gradient in gradients.items():
        parts = gradient | gradient[group]
        moved = {name for name, x in parts.items() if any(map(np.any, jax.tree.leaves(x)))}
        head = {term} - {"slowness", "diversity"}
        assert moved - {group} == (head if as_probes else head | {reached})


@pytest.mark.slow
@pytest.mark.parametrize("kind", [up.PPO, up.TRPO])
def test_the_next_features_are_those_of_the_next_row_within_an_episode(kind):
    settings = drive.small(kind, memory="lstm", frame_stack=2, see_last_reward=True)
    net, _, batch = one_batch(settings, up.Auxiliary(forward=1))
    now, later = jax.jit(functools.partial(Representation(net.networks).features, net))(batch)
    goes_on = ~batch.inputs.first[1:]
    np.testing.assert_allclose(later[:-1][goes_on], now[1:][goes_on], atol=1e-5)
    assert (abs(later[:-1] - now[1:]).max(axis=-1) > 0.01)[~goes_on].all()


@pytest.mark.integration
@pytest.mark.parametrize("kind", drive.quick_only([up.PPO, up.TD3], up.PPO))
def test_pretraining_comes_first_and_alone(kind):
    addon = up.Auxiliary(inverse=1, training="pretraining", pretraining_share=0.5)
    rows = train(kind, addon).history
    assert [("loss/inverse" in x, "loss/policy" in x) for x in rows] == [
        *[(True, False)] * 2,
        *[(False, True)] * 2,
    ]
    halfway = train(kind, addon, callback=lambda row: row["steps"] == 128)
    assert not parts_of(halfway.policy).snapshot.params["actor"]["output"]["weight"].any()


@pytest.mark.slow
@pytest.mark.learning
@pytest.mark.parametrize("kind", [up.PPO, up.SAC])
def test_alternating_has_an_optimizer_of_its_own(kind):
    addon = up.Auxiliary(forward=1, training="alternating")
    run, frozen = train(kind, addon), train(kind, addon, up.UseRule("auxiliary", optax.sgd(0)))
    assert all(row["auxiliary/grad_norm"] > 0 and "loss/policy" in row for row in run.history)
    drive.assert_trees_close(drive.weights(frozen.policy), drive.weights(train(kind).policy), 1e-5)
    assert not drive.same_weights(run.policy, frozen.policy)


@pytest.mark.slow
def test_fusion_covers_only_the_shared_weights_and_outlives_another_optimizer():
    sizes = []

    def task_only(task, other):
        sizes.append(task.size)
        return task

    sgd = up.UseRule("main", optax.sgd(0.1))
    fused = train(up.PPO, sgd, up.Auxiliary(inverse=1, slowness=1, fuse=task_only))
    assert set(sizes) == {4 * 16 + 16}
    assert all(row["main/other_grad_norm"] > 0 for row in fused.history)
    drive.assert_trees_close(*(drive.weights(x.policy) for x in (fused, train(up.PPO, sgd))), 1e-5)


@pytest.mark.slow
def test_the_value_weight_scales_the_agents_own_loss_alone():
    still = drive.small(learning_rate=0)
    plain, scaled = (
        drive.train(still, "CartPole-v1", addons=x).history[0]
        for x in ([], [up.Auxiliary(value=3)])
    )
    assert scaled["loss/value"] == pytest.approx(3 * plain["loss/value"])
    assert scaled["loss/policy"] == pytest.approx(plain["loss/policy"])


@pytest.mark.parametrize(
    ("agent", "settings", "words"),
    [
        (up.PPO(), {"inverse": -1}, "inverse must be at least 0"),
        (up.PPO(), {"value": up.Linear(1, -1)}, "value must be at least 0"),
        (up.PPO(), {"invers": 1}, "Did you mean 'inverse'"),
        (up.PPO(), {"probes": "value"}, "Unknown term 'value'"),
        (up.PPO(), {"fuse": "mean"}, "bisector, pcgrad, upgrad"),
        (up.PPO(), {"fuse": rules.pcgrad, "training": "alternating"}, "nothing to fuse"),
        (up.PPO(hidden=()), {"reward": 1}, "nothing to shape"),
        (up.DQN(see_last_action=True), {"inverse": 1}, "only copy it"),
        (up.DiCE(up.PPO()), {"inverse": 1, "fuse": "pcgrad"}, "already fuses"),
    ],
)
def test_refusals(agent, settings, words):
    spaces = resolve("CartPole-v1", None, None).spaces
    with pytest.raises(up.UpslopeError, match=words):
        build(agent.resolved(None), spaces, [up.Auxiliary(**settings)])


@pytest.mark.slow
def test_pretraining_takes_the_target_network_along():
    settings = drive.small(up.DQN, target_period_updates=10**6)
    addon = up.Auxiliary(autoencoder=1, training="pretraining", pretraining_share=1)
    params = drive.learned(settings, "CartPole-v1", 256, addons=[addon]).state.model.params
    start = drive.fresh(settings, drive.spaces_of("CartPole-v1"), shaken=False)[1].model.params
    assert not np.array_equal(*(ravel_pytree(x["q"])[0] for x in (params, start)))
    drive.assert_trees_close(params["target"]["q"], params["q"])
