import dataclasses
import shutil
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
import optax
import pytest
from scipy import stats

import upslope as up
from tests.support import drive, probes
from upslope.io import container

RICH = {"memory": "gru", "see_last_action": True, "see_last_reward": True}


def learner_for(env, kind=up.PPO, addons=(), **changes):
    settings = drive.small(kind, **{"num_envs": 1, **changes})
    return up.Learner(settings, env.observation_space, env.action_space, steps=200, addons=addons)


class Loop:
    """A user's own loop, which keeps what it saw."""

    def __init__(self, env):
        self.env, self.rows = env, []
        self.obs, self.info = env.reset(seed=0)

    def act(self, learner):
        self.mask = self.info.get("action_mask")
        self.action = learner.act(self.obs, mask=self.mask)

    def observe(self, learner):
        *result, self.info = self.env.step(self.action)
        learner.observe(*result)
        names = ("obs", "action", "next_obs", "reward", "terminated", "truncated")
        row = dict(zip(names, (self.obs, self.action, *result), strict=True))
        self.rows.append({**row, "mask": None if self.mask is None else np.array(self.mask)})
        self.obs, self.info = self.env.reset() if any(result[2:]) else (result[0], self.info)

    def run(self, learner, steps, update=True):
        for _ in range(steps):
            self.act(learner)
            self.observe(learner)
            if update:
                learner.update()
        return self

    def batch(self):
        return up.Trajectory(**jax.tree.map(lambda *rows: np.array(rows), *self.rows))


def observed(env, steps=16, **changes):
    learner = learner_for(env, **changes)
    return learner, Loop(env).run(learner, steps, update=False).batch()


@pytest.mark.integration
def test_ppo_learns_through_act_observe_and_update():
    env = probes.Lottery()
    learner = up.Learner("ppo", env.observation_space, env.action_space, steps=3_000)
    untrained = learner.policy
    Loop(env).run(learner, 3_100)
    assert learner.steps == 3_072
    assert (
        up.evaluate(untrained, probes.Lottery).mean
        < 3
        < 4.5
        < up.evaluate(learner.policy, env).mean
    )


@pytest.mark.integration
@pytest.mark.parametrize("kind", drive.quick_only([up.PPO, up.TRPO, up.A2C], up.PPO))
def test_a_batch_made_elsewhere_gives_the_same_update(kind):
    settings = {**RICH, "initial_std": 0.2}  # A loop sees only what is left of a clipped action.
    own, batch = observed(probes.Track(), kind=kind, **settings)
    other = learner_for(probes.Track(), kind, **settings)
    ours, theirs = own.update(), other.update(batch)
    drive.assert_trees_close(drive.weights(other.policy), drive.weights(own.policy), 1e-4)
    assert theirs.losses == pytest.approx(ours.losses, abs=1e-4)
    for name, items in theirs.item_losses.items():
        assert items.shape == (16,)
        assert items.mean() == pytest.approx(theirs.losses[name], abs=1e-5)
    assert theirs.item_losses["value"].std() > 0


def test_steps_wait_for_a_whole_rollout_and_none_is_lost():
    learner, loop = learner_for(probes.Lottery()), Loop(probes.Lottery())
    loop.run(learner, 15, update=False)
    assert learner.update() is None
    loop.run(learner, 25, update=False)
    assert learner.update().item_losses["policy"].shape == (32,)
    loop.run(learner, 8)
    assert learner.steps == 48


RAW = {"scale_rewards": False, "normalize_advantages": False, "gamma": 0.9, "gae_lambda": 0.5}


@pytest.mark.integration
def test_raw_rewards_and_ready_advantages_give_the_same_update():
    _, batch = observed(probes.Lottery(), 20)
    advantages = np.zeros(21)  # A new critic says 0, so each TD error is the reward.
    for t in reversed(range(20)):
        advantages[t] = batch.reward[t] + 0.45 * advantages[t + 1] * (not batch.truncated[t])
    ready = dataclasses.replace(
        batch, reward=np.zeros(20), advantage=advantages[:20], value_target=advantages[:20]
    )
    learners = [learner_for(probes.Lottery(), **RAW) for _ in range(2)]
    first, second = (x.update(b) for x, b in zip(learners, (batch, ready), strict=True))
    drive.assert_trees_close(second.item_losses, first.item_losses, 1e-5)
    assert np.abs(first.item_losses["policy"]).max() > 1


@pytest.mark.integration
@pytest.mark.parametrize("memory", drive.quick_only([None, "gru"], "gru"))
def test_stale_log_probabilities_set_each_rows_ratio(memory):
    """In the environment's units a new policy is uniform over the moves, and N(2, 2) for tips."""
    shape = {"minibatch_size": 8, "memory": memory, "memory_steps": 4, "initial_std": 1}
    learner, batch = observed(probes.Track(), 22, learning_rate=0, clip_range=9, **shape)
    current = -np.log(batch.mask.sum(axis=1)) + stats.norm(2, 2).logpdf(batch.action["tip"][:, 0])
    ratios = np.linspace(0.5, 2, 22)
    stale = dataclasses.replace(batch, log_prob=current - np.log(ratios), advantage=np.ones(22))
    np.testing.assert_allclose(learner.update(stale).item_losses["policy"], -ratios, rtol=1e-4)
    fresh = dataclasses.replace(stale, log_prob=None)
    np.testing.assert_allclose(learner.update(fresh).item_losses["policy"], -1, rtol=1e-5)


@pytest.mark.integration
def test_several_streams_at_once():
    env = gym.vector.SyncVectorEnv([probes.Lottery] * 4, autoreset_mode="Disabled")
    learner, (obs, _) = learner_for(probes.Lottery(), num_envs=4), env.reset(seed=0)
    for _ in range(16):
        obs, reward, terminated, truncated, _ = env.step(learner.act(obs))
        learner.observe(obs, reward, terminated, truncated)
        obs = env.reset()[0] if truncated.all() else obs
    assert learner.update().item_losses["value"].shape == (16, 4)
    single = observed(probes.Lottery())[1]
    wide = jax.tree.map(lambda x: np.stack([x] * 3, axis=1), dataclasses.asdict(single))
    assert learner.update(up.Trajectory(**wide)).item_losses["value"].shape == (16, 3)
    assert learner.steps == 64 + 48


def spoiled(array, index, value):
    array = np.array(array, float)
    array[index] = value
    return array


MALFORMED = [
    (
        "reward",
        lambda x: x[:, None, None],
        r"reward has shape \(16, 1, 1\), but \(T,\) or \(T, B\)",
    ),
    ("reward", lambda x: spoiled(x, 3, np.nan), r"reward holds a non-finite value at \[3\]"),
    ("terminated", lambda x: x[1:], r"terminated has shape \(15,\), but \(16,\) is expected"),
    ("truncated", lambda x: x + 0.5, "truncated holds a value that is neither"),
    (
        "obs",
        lambda x: {**x, "place": x["place"][1:]},
        r'In obs: .*\["place"\].*\(15, 1\).*\(16, 1\)',
    ),
    ("obs", lambda x: {**x, "clock": 0 * x["clock"]}, "outside its space"),
    ("next_obs", lambda x: {**x, "place": spoiled(x["place"], 5, np.inf)}, r"next_obs .* at \[5\]"),
    ("next_obs", lambda x: None, "In next_obs: .* missing"),
    ("action", lambda x: {"move": x["move"]}, r'action\["tip"\] is declared'),
    ("action", lambda x: {**x, "move": x["move"] + 3}, r'action\["move"\] is outside'),
    ("action", lambda x: {**x, "tip": x["tip"] * np.nan}, "not finite"),
    ("mask", lambda x: x.T, r"In mask: .* must start with \(16,\)"),
    ("mask", lambda x: np.tile([0, 0, 1], (16, 1)), "a choice that the mask rules out"),
    ("log_prob", lambda _: np.zeros((16, 2)), r"log_prob has shape \(16, 2\)"),
    ("log_prob", lambda _: np.full(16, np.inf), "log_prob holds a non-finite value"),
    ("advantage", lambda _: ["high"] * 16, "advantage must be numbers"),
    ("log_prob", lambda _: np.full(16, -1e4), "diverged"),
]


@pytest.mark.parametrize(("field", "change", "words"), MALFORMED)
def test_a_malformed_batch_is_refused_and_changes_nothing(field, change, words, tmp_path):
    learner, batch = observed(probes.Track())
    learner.save(tmp_path / "before")
    with pytest.raises(up.UpslopeError, match=words):
        learner.update(dataclasses.replace(batch, **{field: change(getattr(batch, field))}))
    untouched = up.Learner.load(tmp_path / "before")
    assert learner.update().losses == untouched.update().losses
    assert drive.same_weights(learner.policy, untouched.policy)


@pytest.mark.parametrize(
    "changes", [{}, {"kind": up.SAC, "prioritized": True, "warmup_steps": 0}], ids=["ppo", "sac"]
)
def test_a_rollout_that_diverges_does_not_block_the_rest(changes):
    learner = learner_for(probes.Lottery(), **changes)
    for reward in np.repeat([1, 1e30, 1], 16) * np.tile([0, 1], 24):
        learner.act([0])
        learner.observe([0], reward, False, False)
    with pytest.raises(up.UpslopeError, match="diverged"):
        learner.update()
    assert learner.steps == 16
    assert learner.update().metrics.get("loss/q1", 0) < 10
    assert learner.steps == 32


def stacks_in_replay(learner):
    """Each stored transition: its frames newest first, its successor, and its target's mask."""
    agent, state = learner._agent, learner._state  # noqa: SLF001
    indices = np.flatnonzero(state.replay.slots.acted)
    net = agent.actor.net(state.agent.model, drive.hyperparameters(learner.policy.agent))

    @jax.jit
    def read(replay):
        windows = agent.replay.buffer.ring.windows(replay.slots, indices)
        batch = agent.replay.batch(net, windows)
        return batch.inputs.obs, *batch.inputs.earlier, batch.next.inputs.obs, batch.next.mask

    return np.concatenate(read(state.replay), axis=-1)[0].tolist()


@pytest.mark.integration
def test_replay_joins_only_rows_that_follow_each_other():
    changes = {"rollout_steps": 2, "frame_stack": 2, "return_steps": 1}
    learner = learner_for(probes.Constant(), up.DQN, **changes)

    def live(*observations):
        for obs in observations:
            learner.act([obs], mask=True)
            learner.observe([obs + 1], 0, False, False)
        learner.update()

    obs, zeros = np.array([[10], [11], [50]]), np.zeros(3)
    flags = {"terminated": zeros, "truncated": zeros, "next_mask": [[True, False]] * 3}
    live(1, 2)
    learner.update(up.Trajectory(obs=obs, action=zeros, reward=zeros, next_obs=obs + 1, **flags))
    live(3, 4)
    assert stacks_in_replay(learner) == [
        *([1, 1, 2, 1, 1], [2, 1, 3, 1, 1]),
        *([10, 10, 11, 1, 0], [11, 10, 12, 1, 0], [50, 50, 51, 1, 0]),
        *([3, 3, 4, 1, 1], [4, 3, 5, 1, 1]),
    ]


def test_probabilities_are_not_taken_for_their_logarithms():
    learner, batch = observed(probes.Lottery())
    with pytest.raises(up.UpslopeError, match="no log-probability"):
        learner.update(dataclasses.replace(batch, log_prob=np.full(16, 0.5)))


def test_calls_out_of_order_are_refused_and_reset_cuts_the_episode():
    learner = learner_for(probes.Constant(), rollout_steps=2, learning_rate=0, **RAW)
    with pytest.raises(up.UpslopeError, match="Call act first"):
        learner.observe([0], 1, False, False)
    learner.act([0])
    with pytest.raises(up.UpslopeError, match="non-finite"):
        learner.observe([0], np.nan, False, False)
    learner.observe([0], 1, False, False)
    learner.act([0])
    with pytest.raises(up.UpslopeError, match="called twice"):
        learner.act([0])
    learner.reset()
    learner.act([0])
    learner.observe([0], 2, False, False)
    assert learner.update().item_losses["policy"].tolist() == pytest.approx([-1, -2])


@pytest.mark.parametrize(("steps", "mid_step"), [(0, False), (21, False), (32, True), (37, True)])
@pytest.mark.parametrize("kind", [up.PPO, up.TRPO, up.A2C])
def test_save_load_and_continue_matches_an_unbroken_run(kind, steps, mid_step, tmp_path):
    whole = learner_for(probes.Track(), kind, **RICH)
    Loop(probes.Track()).run(whole, 64)
    first, loop = learner_for(probes.Track(), kind, **RICH), Loop(probes.Track())
    loop.run(first, steps)
    if mid_step:
        loop.act(first)
    first.save(tmp_path / "learner")
    second = up.Learner.load(tmp_path / "learner")
    if mid_step:
        loop.observe(second)
    loop.run(second, 64 - steps - mid_step)
    assert second.steps == 64
    assert drive.same_weights(second.policy, whole.policy)


def test_add_ons_apply_and_are_passed_again(tmp_path):
    addons = [up.Loss("pay", lambda net, batch: batch.reward), up.UseRule("main", optax.sgd(0.1))]
    learner, batch = observed(probes.Lottery(), addons=addons)
    learner.save(tmp_path / "learner")
    with pytest.raises(up.UpslopeError, match="pass your own again"):
        up.Learner.load(tmp_path / "learner")
    with pytest.raises(up.UpslopeError, match="keeps its settings"):
        up.Learner.load(tmp_path / "learner", agent=up.PPO(gamma=0.1), addons=addons)
    with pytest.raises(up.UpslopeError, match="it is an upslope learner"):
        up.load(tmp_path / "learner")
    update = up.Learner.load(tmp_path / "learner", addons=addons).update()
    assert update.item_losses["pay"].tolist() == batch.reward.tolist()


def test_a_learner_of_format_1_still_opens(tmp_path):
    file = Path(__file__).parents[1] / "fixtures" / "learner-1.safetensors"
    learner = up.Learner.load(shutil.copy(file, tmp_path))
    learner.observe({"place": [0], "clock": 2}, 1, False, False)
    assert learner.update().item_losses["policy"].shape == (2,)
    assert learner.steps == 4


READS_INFO = [
    up.Loss("cost", lambda net, batch: batch.info["cost"], info=["cost"]),
    up.Loss("heat", lambda net, batch: batch.info["motor/heat"], info=["motor/heat"]),
]


def observe_costs(learner, costs):
    for cost in costs:
        learner.act([0])
        info = {"cost": cost, "motor": {"heat": -cost}, "unused": "text"}
        learner.observe([0], 1, False, False, info=info)


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:The loss .* trains nothing")
def test_chosen_info_values_reach_losses_and_survive_a_save(tmp_path):
    learner = learner_for(probes.Constant(), addons=READS_INFO, rollout_steps=2)
    observe_costs(learner, [3])
    learner.save(tmp_path / "learner")
    learner = up.Learner.load(tmp_path / "learner", addons=READS_INFO)
    observe_costs(learner, [5])
    losses = learner.update().item_losses
    assert (losses["cost"].tolist(), losses["heat"].tolist()) == ([3, 5], [-3, -5])

    obs, zeros = np.zeros((2, 1)), np.zeros(2)
    steps = dict.fromkeys(("action", "reward", "terminated", "truncated"), zeros)
    batch = up.Trajectory(obs=obs, next_obs=obs, **steps)
    with pytest.raises(up.UpslopeError, match="Pass that dict as info="):
        learner.update(batch)
    with pytest.raises(up.UpslopeError, match=r"info\['cost'\] has shape \(3,\)"):
        learner.update(dataclasses.replace(batch, info={"cost": [1, 2, 3]}))
    info = {"cost": [7, 8], "motor/heat": [True, False]}
    losses = learner.update(dataclasses.replace(batch, info=info)).item_losses
    assert (losses["cost"].tolist(), losses["heat"].tolist()) == ([7, 8], [1, 0])


def test_missing_or_non_finite_info_raises_and_changes_nothing():
    learner = learner_for(probes.Constant(), addons=READS_INFO, num_envs=2)
    obs, zeros = np.zeros((2, 1)), np.zeros(2)
    good = {"cost": zeros, "_cost": np.ones(2, bool), "motor": {"heat": zeros}}
    learner.act(obs)
    for info, words in (
        (None, "reads 'cost', 'motor/heat' from each step's info"),
        ({"cost": zeros}, "info has no key 'motor/heat'"),
        (good | {"cost": [0, np.nan]}, r"info\['cost'\] holds a non-finite value at \[1\]"),
        (good | {"cost": "high"}, "must be numbers"),
        (good | {"_cost": np.array([True, False])}, r"holds no value at \[1\]"),
    ):
        with pytest.raises(up.UpslopeError, match=words):
            learner.observe(obs, zeros, zeros, zeros, info=info)
    learner.observe(obs, zeros, zeros, zeros, info=good)


def test_info_that_nothing_reads_is_not_saved(tmp_path):
    learner = learner_for(probes.Constant(), rollout_steps=2)
    observe_costs(learner, [np.nan])
    learner.save(tmp_path / "learner")
    names = container.read(tmp_path / "learner", "learner").arrays
    fields = {name.split("/")[2] for name in names if name.startswith("rows/outcome/")}
    assert fields == {"reward", "terminated", "truncated", "next_obs", "next_mask"}
