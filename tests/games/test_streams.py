"""What a team learns from: each agent's own decisions, and nothing else."""

import functools
import itertools
from fractions import Fraction

import gymnasium as gym
import jax
import numpy as np
import pytest

import upslope as up
from benchmarks.methods import tictactoe
from tests.support import drive, games, probes
from upslope.inference.policy import parts_of
from upslope.maths.returns import gae

NO, YES = False, True
CROWD = [
    (0, 0, 1, 1, YES, NO, NO),
    (0, 1, 1, 2, NO, YES, NO),
    *[(1, t, 1, t + 1, t == 0, t == 3, NO) for t in range(4)],
    *[(2, t, 1, t + 1, t == 1, NO, t == 4) for t in range(1, 5)],
]


def seen_in(env, agent=None, **options):
    with games.rollouts() as seen:
        drive.train(agent or drive.small(), env, **{"steps": 400} | options)
    return seen


def advantages(rollout, value, gamma, lam):
    """By (place, time), for the episodes that end within the rollout."""
    obs, after = rollout.obs["observation"], rollout.next_obs["observation"]
    ended, discounts = rollout.terminated | rollout.truncated, gamma * ~rollout.terminated
    found = np.asarray(
        gae(rollout.reward + discounts * value(after) - value(obs), discounts, ended, lam)
    )
    is_whole = np.maximum.accumulate(ended[::-1])[::-1]
    pairs = zip(obs[is_whole].tolist(), found[is_whole].tolist(), strict=True)
    return sorted({(place, time, round(x, 5)) for (time, place), x in pairs})


def test_the_loser_sees_its_loss_and_advantages_follow_each_stream():
    seen = seen_in(games.Turns)
    assert games.rows_in(seen) == [
        (0, 0, 0, 2, YES, NO, NO),
        (0, 2, 1, 3, NO, YES, NO),
        (1, 1, -1, 3, YES, YES, NO),
    ]
    values = np.array([0.2, -0.1, 0.6, np.pi])
    found = advantages(seen[0], lambda obs: values[obs[..., 0].astype(int)], 1.0, 0.5)
    assert found == [(0, 0, 0.6), (0, 2, 0.4), (1, 1, -0.9)]


@pytest.mark.parametrize(("sign", "expected"), [(-1, [0.25, -0.7, 0.4]), (1, [0.15, 0.9, 0.4])])
def test_one_stream_of_both_seats_praises_the_loser_unless_its_sign_changes(sign, expected):
    discounts = np.array([sign, sign, 0.0])
    errors = np.array([0, 0, 1]) + discounts * [-0.1, 0.6, 0] - [0.2, -0.1, 0.6]
    assert gae(errors, discounts, np.arange(3) == 2, 0.5) == pytest.approx(expected, abs=1e-6)


def test_a_row_has_all_the_rewards_until_the_next_decision_through_double_moves_and_time_limits():
    kwargs = {"order": "xxoox", "toll": 0.25, "is_cut_short": True}
    assert games.rows_in(seen_in(games.Turns, env_kwargs=kwargs)) == [
        (0, 0, -0.25, 1, YES, NO, NO),
        (0, 1, -0.75, 4, NO, NO, NO),
        (0, 4, -0.25, 5, NO, NO, YES),
        (1, 2, -0.25, 3, YES, NO, NO),
        (1, 3, -0.5, 5, NO, NO, YES),
    ]


@pytest.mark.parametrize("env", [games.Crowd, games.JaxCrowd])
def test_agents_die_join_and_meet_time_limits(env):
    seen = seen_in(env)
    assert games.rows_in(seen) == CROWD
    found = advantages(seen[0], lambda obs: np.ones(obs.shape[:-1]), 0.9, 1.0)
    assert [x for place, _, x in found if place < 2] == [0.9, 0, 2.439, 1.71, 0.9, 0]
    assert found[-1] == (2, 4, 0.9)
    for rollout in seen:
        times, ids = rollout.obs["observation"][..., :1], rollout.obs["agent_id"]
        assert (rollout.mask == (np.arange(3) != times % 3)).all()
        assert (ids == rollout.obs["observation"][..., 1]).all()
        after = rollout.next_obs["observation"][rollout.truncated][:, :1]
        assert (rollout.next_mask[rollout.truncated] == (np.arange(3) != after % 3)).all()


class Haunted(games.JaxCrowd):
    """What the dead and the unborn see, and what the dead are paid, is nonsense."""

    def step(self, key, state, actions):
        time, observations, rewards, *rest = super().step(key, state, actions)
        for agent, (start, end) in self.lives.items():
            observations[agent] += 50 * ((time < start) | (time > end))
            rewards[agent] += 1e3 * (time > end)
        return time, observations, rewards, *rest


@pytest.mark.integration
def test_a_central_critic_sees_an_ended_agents_last_observation():
    for env in (games.Crowd, Haunted):
        (rollout,) = seen_in(env, drive.small(critic_only=["state"]), steps=192)
        late = rollout.obs["observation"][..., 0] > 2
        assert np.unique(rollout.obs["state"]["ant_0"][late], axis=0).tolist() == [[2, 0]]


def test_the_steps_in_which_an_agent_has_no_part_change_no_loss_and_no_statistic():
    one, other = (drive.train(drive.small(), x, steps=400) for x in (games.JaxCrowd, Haunted))
    assert drive.same_weights(one.policy, other.policy)
    assert drive.untimed(one.history) == drive.untimed(other.history)


def numbered_rows(agent, lives, steps):
    """The rollouts end to end. An observation is the stream's number and a count of its own."""
    streams = itertools.count()

    class Numbered(games.Crowd):
        def observation_space(self, agent):
            return gym.spaces.Box(0, np.inf, (2,))

        def observe(self, agent):
            if agent not in vars(self).setdefault("counts", {}):
                self.counts[agent] = np.array([next(streams), 0])
            self.counts[agent][1] += 1
            return self.counts[agent].copy()

    seen = seen_in(Numbered, agent, env_kwargs={"lives": lives}, steps=steps)
    return jax.tree.map(lambda *x: np.concatenate(x), *(x._replace(carry=None) for x in seen))


@pytest.mark.parametrize(
    ("kind", "longest", "has_cuts"), [(up.PPO, 9, NO), (up.PPO, 9_999, YES), (up.DQN, 9_999, YES)]
)
def test_columns_are_continuous_between_starts_and_lose_and_repeat_no_row(kind, longest, has_cuts):
    rollout = numbered_rows(drive.small(kind), [(0, 1), (0, 2), (0, longest)], 1_500)
    obs, after = rollout.obs["observation"], rollout.next_obs["observation"]
    ended, within = rollout.terminated | rollout.truncated, np.arange(1, len(obs)) % 16 != 0
    goes_on = ~rollout.first[1:] & (within[:, None] | (kind is up.DQN) | (not has_cuts))
    assert (obs[1:] == after[:-1])[goes_on].all()
    assert (rollout.first[1:] == ended[:-1])[within].all()
    assert (rollout.last_reward[~rollout.first] == 1).all()
    is_resumed = (rollout.obs["agent_id"] == 2) & (obs[..., 1] > 100) & has_cuts
    assert rollout.first[::16][is_resumed[::16]].any() == (kind is up.DQN)
    for stream in np.unique(obs[..., 0]):
        own = obs[..., 0] == stream
        counts, ends = obs[own][:, 1], after[own & ended][:, 1]
        assert len(set(counts)) == len(counts)
        missing = {*range(1, int(counts.max()))} - {*counts, *ends}
        assert min(missing, default=np.inf) > counts.max() - 32  # The latest rows may be waiting.


@pytest.mark.integration
def test_memory_belongs_to_the_stream():
    """With the weights held still, each row's log-probability is that of its episode alone."""
    agent = drive.small(memory="gru", learning_rate=0, normalize_observations=False)
    with games.rollouts() as seen:
        run = drive.train(agent, games.Turns, env_kwargs={"order": "xxoxoox"}, steps=256)
    recorded = {}
    for x in seen:
        cells = x.obs["observation"].reshape(-1, 2), x.action.ravel(), x.extras["log_prob"].ravel()
        recorded |= {(*obs.tolist(), action): y for obs, action, y in zip(*cells, strict=True)}
    for place, (name, times) in enumerate({"x": [0, 1, 3, 6], "o": [2, 4, 5]}.items()):
        for obs in ([time, place] for time in times):
            expected = np.log(run.agents[name].probabilities(obs))
            assert [recorded[(*obs, a)] for a in range(3)] == pytest.approx(expected, abs=1e-6)
            run.agents[name].act(obs)


@pytest.mark.exact
@pytest.mark.parametrize(
    ("agent", "make"),
    [
        (drive.small(), functools.partial(gym.make, "CartPole-v1")),
        (drive.small(up.DQN), functools.partial(gym.make, "CartPole-v1")),
        pytest.param(drive.small(memory="lstm"), probes.Track, marks=pytest.mark.slow),
        pytest.param(drive.small(up.SAC), probes.Track, marks=pytest.mark.slow),
    ],
)
def test_a_game_of_one_gives_the_weights_of_its_environment_alone(agent, make):
    alone = drive.train(agent, make, steps=384)
    wrapped = drive.train(agent, functools.partial(games.Alone, make), steps=384)
    assert len(drive.weights(alone.policy)) == len(drive.weights(wrapped.agents["me"]))
    assert drive.same_weights(alone.policy, wrapped.agents["me"])


@pytest.mark.integration
def test_a_central_critic_reads_the_state_before_any_reset_and_policies_do_without_it():
    agent = drive.small(critic_only=["state"])
    with games.rollouts() as seen:
        run = drive.train(agent, games.Signal, steps=256)
    speaker = next(x for x in seen if "observation" in x.obs)
    assert (speaker.obs["state"] == speaker.obs["observation"]).all()
    assert (speaker.next_obs["state"] == speaker.obs["state"]).all()
    assert run.agents["speaker"].observation_space == games.Signal().observation_space("speaker")
    assert parts_of(run.agents["pusher"]).critic_only == ("state",)
    assert run.agents["pusher"].act({"word": 1, "note": [0, 0]}).shape == (1,)


def test_without_a_state_a_central_critic_reads_all_the_observations():
    seen = seen_in(games.Crowd, drive.small(critic_only=["state"]), steps=192)
    obs = seen[0].obs
    assert list(obs["state"]) == ["ant_0", "ant_1", "ant_2"]
    own = obs["agent_id"] == 1
    assert (obs["state"]["ant_1"][own] == obs["observation"][own]).all()


class Timed(games.Crowd):
    def state(self):
        return np.full(2, self.time, np.float32)


class JaxTimed(games.JaxCrowd):
    state_space = games.SEEN

    def global_state(self, state):
        return jax.numpy.full(2, state)


@pytest.mark.parametrize("env", drive.quick_only([Timed, JaxTimed], Timed))
def test_a_time_limit_has_the_state_from_before_the_reset(env):
    (rollout,) = seen_in(env, drive.small(critic_only=["state"]), steps=192)
    assert np.unique(rollout.next_obs["state"][rollout.truncated]).tolist() == [5]
    assert (rollout.obs["state"][..., 0] == rollout.obs["observation"][..., 0]).all()


@pytest.mark.parametrize("cap", [None, 7])
def test_pgx_pays_each_seat_its_own_reward_and_a_cut_game_is_a_draw(cap):
    playing = {"episodes": 4_000, "compiled": True, "max_episode_steps": cap}
    first = up.evaluate("random", "pgx/tic_tac_toe", **playing).agents["player_0"]
    expected = (0.360, 0.552, 0.088) if cap else (737 / 1260, 8 / 63, 121 / 420)
    assert (first.wins, first.draws, first.losses) == pytest.approx(expected, abs=0.03)


def test_a_cut_game_of_turns_counts_the_rewards_that_are_not_yet_read():
    kwargs = {"order": "xxxxo", "toll": 1}
    result = up.evaluate("random", games.Turns, env_kwargs=kwargs, episodes=1, max_episode_steps=3)
    assert [x.mean for x in result.agents.values()] == [-3, -3]


def test_tic_tac_toe_is_scored_exactly():
    boards = frontier = {tictactoe.EMPTY}
    while frontier:
        open_ = (x for x in frontier if tictactoe.result(x) is None)
        frontier = {tictactoe.after(x, move) for x in open_ for move in tictactoe.uniform(x)}
        boards = boards | frontier
    assert len(boards) == 5_478
    uniform, best = tictactoe.uniform, tictactoe.best_response(tictactoe.uniform)
    expected = [Fraction(737, 1260), Fraction(8, 63), Fraction(121, 420)]
    assert tictactoe.chances(uniform, uniform).tolist() == expected
    assert tictactoe.scores(best, best)[:2] == (191 / 192, 874 / 945)
    assert tictactoe.scores(tictactoe.minimax, tictactoe.minimax)[2] == 1
