import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.support import drive
from upslope.learning.minibatches import Split, cut_windows, run_epochs
from upslope.learning.phase import Phase
from upslope.rules import descend


def uses_of_each_row(steps, num_envs, window, minibatch_size, epochs, subsample=1):
    """Descend on one weight per row, so that each gains 1 / (minibatch rows) per use."""

    def losses(params, batch):
        real = batch.rows.size if batch.weight is None else batch.weight.sum()
        return {"use": -params["uses"][batch.rows] * real}, {"real": jnp.float32(real)}

    phase = Phase(
        name="count",
        groups=("uses",),
        losses=losses,
        rule=descend(optax.sgd(1.0)),
        epochs=epochs,
        subsample=subsample,
        minibatch_size=minibatch_size,
    )
    numbers = jnp.arange(steps * num_envs).reshape(steps, num_envs)
    params = {"uses": jnp.zeros(numbers.size), "other": jnp.ones(1)}

    def run(key):
        split = Split.evenly(steps, window)
        windows = cut_windows(numbers, jnp.zeros((split.parts, num_envs, 0)), split)
        return run_epochs(phase, params, phase.init(params), windows, key, by_item=False)

    params, _, metrics, _ = jax.jit(run)(drive.key())
    assert params["other"].tolist() == [1]
    return params["uses"], float(metrics["real"])


@pytest.mark.parametrize(
    ("steps", "num_envs", "window", "minibatch_size", "rows_per_minibatch"),
    [
        (16, 4, 1, 16, 16),
        (65, 1, 1, 64, 32.5),
        (5, 2, 1, 1_000, 10),
        (13, 3, 4, 20, 13),
        (8, 2, 8, 3, 8),
    ],
)
def test_each_row_is_used_once_per_epoch(
    steps, num_envs, window, minibatch_size, rows_per_minibatch
):
    uses, rows = uses_of_each_row(steps, num_envs, window, minibatch_size, epochs=3)
    np.testing.assert_allclose(uses, 3, rtol=1e-5)
    assert rows == pytest.approx(rows_per_minibatch)


def test_subsampling_uses_a_share_of_the_rows_once():
    uses, rows = uses_of_each_row(16, 4, 1, None, epochs=1, subsample=4)
    assert (sorted(uses.tolist()), rows) == ([0] * 48 + [1] * 16, 16)


def test_windows_are_consecutive_and_start_from_their_own_memory():
    numbers = jnp.arange(10).reshape(5, 2)
    rows, memory, weight, _ = cut_windows(numbers, 100 + numbers[::3, :, None], Split.evenly(5, 3))
    assert rows.T.tolist() == [[0, 2, 4], [1, 3, 5], [6, 8, 8], [7, 9, 9]]
    assert weight.T.tolist() == [[1, 1, 1], [1, 1, 1], [1, 1, 0], [1, 1, 0]]
    assert memory[:, 0].tolist() == [100, 101, 106, 107]
