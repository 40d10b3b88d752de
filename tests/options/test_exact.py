import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import upslope as up
from upslope import options
from upslope.agents.options import spectra
from upslope.agents.options.distinct import is_first_occurrence
from upslope.envs.gridworld import GridWorld

GRID = GridWorld().grid
CHANCES = GRID.transitions()
WALK, PSI = CHANCES.mean(axis=1), options.successor_matrix(CHANCES)
BASES = {
    "walk": options.directions(PSI, 64),
    "laplacian": options.laplacian_directions(CHANCES, 64),
}


def test_the_spectrum():
    assert np.array_equal(WALK, WALK.T)
    assert np.linalg.eigvalsh(WALK)[::-1][:8] == pytest.approx(
        [1, 0.99427, 0.99321, 0.98596, 0.92882, 0.91200, 0.90793, 0.90591], abs=6e-6
    )
    for gamma, values, corner in (
        (0.9, [10, 9.5099, 9.4242, 8.8782, 6.0951], 2.75255),
        (0.985, [66.667, 48.450, 46.110, 34.688, 11.749], 5.29908),
    ):
        psi, start = options.successor_matrix(CHANCES, gamma), GRID.state((11, 1))
        assert np.linalg.eigvalsh(psi)[::-1][:5] == pytest.approx(values, rel=5e-5)
        assert psi[start, start] == pytest.approx(corner, abs=6e-6)
        np.testing.assert_allclose(psi.sum(axis=1), 1 / (1 - gamma))


def test_the_laplacians():
    edges = 1.0 * (WALK - np.diag(WALK.diagonal()) > 0)
    degrees = edges.sum(axis=1)
    assert np.array_equal(np.diag(degrees) - edges, 4 * (np.eye(104) - WALK))
    laplacian = np.eye(104) - edges / np.sqrt(np.outer(degrees, degrees))
    ours = np.vstack([np.sqrt(degrees / degrees.sum()), BASES["laplacian"][:8:2]])
    assert np.diag(ours @ laplacian @ ours.T) == pytest.approx(
        [0, 0.00701, 0.00850, 0.01741, 0.09398], abs=6e-6
    )
    cosines = abs(np.diag(ours[:4] @ np.vstack([np.full(104, 104**-0.5), BASES["walk"][:6:2]]).T))
    assert ((cosines > 0.9915) & (cosines < 0.9935)).all()


@pytest.mark.parametrize(("basis", "near", "far"), [("walk", 1, 11), ("laplacian", 2, 10)])
def test_where_the_first_eigenoptions_stop(basis, near, far):
    stops = options.eigenoptions(CHANCES, BASES[basis][:6]).stops
    cells = [frozenset(map(tuple, GRID.cells[x].tolist())) for x in stops]
    anti, main = [(near, far), (far, near)], [(near, near), (far, far)]
    assert set(cells[:2]) == {frozenset([x]) for x in anti}
    assert set(cells[2:4]) == {frozenset([x]) for x in main}
    assert set(cells[4:]) == {frozenset(anti), frozenset(main)}


@pytest.mark.parametrize(
    ("basis", "passing", "times"),
    [
        ("walk", True, [620.77, 5.936e5, 1.377e5, 2277.5, 110.99, 33.295, 36.459, 29.574]),
        ("walk", False, [620.77, 9.130e5, 7.392e5, 36504, 62429, 73638, 53099, 4018.3]),
        ("laplacian", True, [620.77, 1.634e5, 309.2, 123.15, 118.17, 111.34, 38.987, 39.839]),
    ],
)
def test_diffusion_times(basis, passing, times):
    sets = [options.eigenoptions(CHANCES, BASES[basis][:n]) for n in (2, 8, 10, 12, 16, 32, 64)]
    found = [options.diffusion_time(CHANCES, x, passing=passing) for x in (None, *sets)]
    assert found == pytest.approx(times, rel=4e-4)


def test_diffusion_time_under_slip_against_a_simulation():
    chances = GridWorld("....\n.#..", slip="sutton").transitions()
    found = options.eigenoptions(chances, options.directions(options.successor_matrix(chances), 4))
    noise, limits, counts = np.random.default_rng(0), chances.cumsum(axis=-1), []
    for state, target in [*itertools.permutations(range(7), 2)] * 100:
        counts.append(0)
        while state != target:
            counts[-1] += 1
            choices = [*range(4), *(4 + np.flatnonzero(~found.stops[:, state]))]
            choice = choices[noise.integers(len(choices))]
            while True:
                action = choice if choice < 4 else found.actions[choice - 4, state]
                state = limits[state, action].searchsorted(noise.random())  # noqa: PLW2901
                if choice < 4 or state == target or found.stops[choice - 4, state]:
                    break
    assert options.diffusion_time(chances, found) == pytest.approx(np.mean(counts), rel=0.05)


@pytest.mark.parametrize("xp", [np, jnp])
def test_negating_or_permuting_the_vectors_leaves_the_slots_unchanged(xp):
    slots = xp.asarray(BASES["walk"][:8])
    shuffled = slots[::2][np.array([2, 0, 3, 1])] * np.array([[-1], [1], [-1], [1]])
    assert np.array_equal(spectra.in_slots(shuffled, slots, xp), slots)
    assert np.array_equal(spectra.in_slots(slots[::2], xp.zeros_like(slots), xp), slots)


def test_slots_are_matched_as_a_whole_and_not_greedily():
    vectors = np.array([[0.7, 0.65, 0.3], [0.6, 0.05, 0.8]])
    previous = np.array([[1.0, 0, 0], [-1, 0, 0], [0, -1, 0], [0, 1, 0]])
    assert np.array_equal(spectra.in_slots(vectors, previous, np)[::2], [vectors[1], -vectors[0]])


def test_directions_are_the_right_vectors_and_follow_a_swap():
    left, right = (np.linalg.qr(np.random.default_rng(n).normal(size=(n, 4)))[0] for n in (9, 5))
    first = options.directions(left * [9, 3, 2, 1] @ right.T, 4)
    np.testing.assert_allclose(abs(first @ right), np.eye(4)[[1, 1, 2, 2]], atol=1e-12)
    swapped = left * [9, -2, 3, 1] @ right.T
    np.testing.assert_allclose(options.directions(swapped, 4, first), first, atol=1e-12)
    assert not np.allclose(options.directions(swapped, 4), first)


def test_expected_td_reaches_the_matrix_on_a_chain_that_is_not_symmetric():
    walk = np.array([[0.1, 0.9, 0], [0, 0.5, 0.5], [0.8, 0, 0.2]])
    psi, ended = jnp.zeros((3, 3)), jnp.zeros((1, 3), bool)
    targets = jax.jit(spectra.successor_targets)
    for _ in range(150):
        psi = targets(jnp.eye(3)[None], (walk @ psi)[None], ended, 0.9)[0]
    np.testing.assert_allclose(psi, options.successor_matrix(walk[:, None]), atol=1e-4)
    assert psi[0] == pytest.approx(
        sum(np.linalg.matrix_power(0.9 * walk, n)[0] for n in range(200)), abs=1e-4
    )


def test_a_window_counts_each_state_once_and_stops_at_an_episodes_end():
    features, later = jnp.array([1.0, 2, 4, 8]), jnp.array([100.0, 10, 100, 20])
    ended = jnp.array([False, True, False, False])[:, None]
    targets = spectra.successor_targets(features[:, None, None], later[:, None, None], ended, 0.5)
    assert targets.ravel().tolist() == [4.5, 7, 13, 18]


def test_the_two_intrinsic_rewards():
    change, direction = jnp.array([[3.0, 4], [0, 0]]), jnp.array([[0, 1.0], [0, 1]])
    assert spectra.cosine_reward(change, direction).tolist() == pytest.approx([0.8, 0])
    assert spectra.difference_reward(change, direction).tolist() == [4, 0]


def test_repeats_are_found_among_one_hot_rows():
    states = np.random.default_rng(0).integers(0, 600, 2_000)
    firsts = is_first_occurrence((np.eye(300, dtype=np.float32)[states % 300], states // 300))
    assert np.flatnonzero(firsts).tolist() == sorted(np.unique(states, return_index=True)[1])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: options.successor_matrix(WALK), "on 3 axes"),
        (lambda: options.successor_matrix(CHANCES / 2), "sum to 1"),
        (lambda: options.successor_matrix(CHANCES, 1), "gamma must be"),
        (lambda: options.directions(PSI, 3), "must be even"),
        (lambda: options.directions(PSI, 208), "from 2 to 206"),
        (lambda: options.directions(PSI, 2, PSI), "previous has shape"),
        (lambda: options.eigenoptions(CHANCES, np.ones((2, 5))), "need features"),
        (lambda: options.diffusion_time(np.eye(2)[:, None]), "never reaches"),
        (lambda: options.diffusion_time(np.eye(501)[:, None]), "limited to 500"),
        (lambda: GridWorld("." * 2_501).transitions(), "limited to 2,500"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(up.UpslopeError, match=words):
        call()
