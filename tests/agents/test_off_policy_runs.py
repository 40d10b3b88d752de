"""What a user sees of the off-policy agents: refusals, pacing, add-ons and data made elsewhere."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium import spaces

import upslope as up
from tests.support import drive, probes

BOX, PAIR = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)


@pytest.mark.parametrize(
    ("agent", "space", "words"),
    [
        ("dqn", spaces.Dict(a=BOX), r'DQN needs discrete .* action\["a"\] is a Box. Use SAC'),
        (
            "pqn",
            spaces.Tuple([PAIR, BOX]),
            r"PQN needs discrete .* action\[1\] is a Box. Use SAC or PPO",
        ),
        ("dqn", spaces.MultiBinary(40), "more than 4,096. Use PPO"),
        ("ddpg", PAIR, "DDPG needs continuous .* Use DQN"),
        ("td3", spaces.Box(0, np.inf, (2,)), "finite action bounds, but action has .* use PPO"),
        (
            "td3",
            spaces.Dict(a=BOX, b=PAIR),
            r'together, and action\["b"\] is discrete. Use SAC or PPO',
        ),
    ],
)
def test_an_action_space_that_cannot_work_is_refused(agent, space, words):
    with pytest.raises(up.UpslopeError, match=words):
        up.Learner(agent, BOX, space, steps=1)


@pytest.mark.parametrize(("space", "goal"), [(PAIR, 0.7), (PAIR, -1), (BOX, up.Linear(-1, 0.7))])
def test_an_entropy_that_no_policy_has_is_refused(space, goal):
    with pytest.raises(up.UpslopeError, match=r"out of reach.* to 0\.693 nats"):
        up.Learner(up.SAC(target_entropy=goal), BOX, space, steps=1)


@pytest.mark.integration
def test_a_run_that_ends_within_warm_up_says_so():
    with pytest.warns(up.UpslopeWarning, match="Nothing was learned: .* warmup_steps=100"):
        drive.train(drive.small(up.DQN, warmup_steps=100), probes.JaxConstant, steps=64)


def test_a_tiny_capacity_is_recorded_as_the_two_rollouts_that_it_becomes():
    assert up.DQN(replay_capacity=10).resolved(None).replay_capacity == 128


@pytest.mark.integration
def test_updates_begin_after_warm_up_and_keep_their_pace():
    settings = drive.small(up.DQN, warmup_steps=100, updates_per_step=0.3)
    learned = drive.learned(settings, probes.JaxConstant, 640)
    assert learned.state.updates == 0.3 * (640 - 100)
    assert ["loss/q" in row for row in learned.history[:3]] == [False, True, True]


@pytest.mark.integration
def test_actions_are_uniform_during_warm_up_and_not_after():
    settings = drive.small(up.TD3, num_envs=500, rollout_steps=1, warmup_steps=1_000)
    learner = up.Learner(settings, BOX, spaces.Box(0, 12, (1,)), steps=1)
    spreads, obs, zeros = [], np.zeros((500, 1)), np.zeros(500)
    for _ in range(3):
        spreads.append(learner.act(obs).std())
        learner.observe(obs, zeros, zeros, zeros)
        learner.update()
    assert spreads == pytest.approx([12**0.5, 12**0.5, 0.6], rel=0.1)


@pytest.mark.integration
def test_the_users_loss_and_rule_join_a_phase():
    def pull(net, batch):
        return jnp.square(net.policy().mode()[..., 0] + 0.5)

    addons = [up.Loss("pull", pull, phase="actor"), up.UseRule("critic", optax.sgd(0.0))]
    env = probes.fitted(probes.JaxConstant, "boxes")
    addons.append(up.Loss("idle", pull))
    with pytest.warns(up.UpslopeWarning, match="trains nothing") as caught:
        run = drive.train(drive.small(up.TD3, learning_rate=0.02), env, steps=2_000, addons=addons)
    assert all("idle" in str(warning.message) for warning in caught)
    assert run.policy.act([0]) == pytest.approx([-0.5], abs=0.02)
    assert run.history[-1]["q/mean"] == 0


@pytest.mark.integration
def test_dqn_learns_from_data_made_elsewhere_and_obeys_the_next_mask():
    """From state 0 every action leads to state 1, where the better action is ruled out."""
    plain = {"return_steps": 1, "scale_rewards": False}
    agent = drive.small(up.DQN, num_envs=1, gamma=0.5, learning_rate=0.01, **plain)
    values = []
    for next_mask in ([True, True], [True, False]):
        learner = up.Learner(agent, BOX, PAIR, steps=1)
        batch = up.Trajectory(
            obs=np.tile([[0], [0], [1], [1]], (16, 1)),
            action=np.tile([0, 1], 32),
            reward=np.tile([0, 0, 1, 3], 16),
            terminated=np.tile([0, 0, 1, 1], 16),
            truncated=np.ones(64),
            next_obs=np.ones((64, 1)),
            next_mask=np.tile(next_mask, (64, 1)),
        )
        updates = [learner.update(batch) for _ in range(60)]
        assert updates[0].item_losses["q"].shape == (64,)
        assert updates[-1].item_losses["q"].max() < 0.01 < updates[0].item_losses["q"].max()
        values.append(np.mean([update.metrics["q/mean"] for update in updates[-20:]]))
    assert values == pytest.approx([(1.5 + 2) / 2, (0.5 + 2) / 2], abs=0.12)


class Rare(probes.JaxConstant):
    """One step, which pays an unforeseeable ±1 in the one state of ten that shows 1."""

    def reset(self, key):
        shown = jnp.float32(jax.random.uniform(key) < 0.1)
        return shown, shown[None], {}

    def step(self, key, state, action):
        return state, state[None], state * jax.random.rademacher(key, ()), True, False, {}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The loss share trains nothing")
def test_priorities_draw_surprising_transitions_and_weights_undo_it():
    share = up.Loss("share", lambda _, batch: jnp.abs(batch.reward))
    rows = {}
    for alpha in (0, 0.6):
        settings = drive.small(up.DQN, prioritized=True, priority_alpha=alpha, priority_beta=1)
        history = drive.train(settings, Rare(), steps=6_400, addons=[share]).history[-50:]
        rows[alpha] = [np.mean([row[x] for row in history]) for x in ("loss/share", "loss/q")]
    assert rows[0] == pytest.approx([0.1, 0.05], rel=0.25)
    assert rows[0.6][0] > 0.25
    assert rows[0.6][1] < 0.25 * rows[0.6][0] / 2
