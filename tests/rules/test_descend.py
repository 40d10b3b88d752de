import jax.numpy as jnp
import numpy as np
import optax
import pytest

from upslope.rules.descend import Descend
from upslope.rules.rule import Objective

PARAMS = {"pair": jnp.zeros(2), "single": jnp.zeros(1)}


def linear(params):
    return {"a": params["pair"] @ jnp.array([3.0, 4.0]), "b": 12 * params["single"][0]}, {}


@pytest.mark.parametrize(("max_norm", "length"), [(None, 13), (20.0, 13), (5.0, 5)])
def test_the_summed_gradient_is_clipped_as_a_whole(max_norm, length):
    rule = Descend(optax.sgd(1.0), max_norm)
    params, _, report = rule.step(Objective(linear), PARAMS, rule.init(PARAMS), None)
    step = -np.concatenate([params["pair"], params["single"]])
    np.testing.assert_allclose(step, np.array([3, 4, 12]) * length / 13, rtol=1e-6)
    assert report.losses.keys() == {"a", "b"}
    assert report.metrics == pytest.approx(
        {"grad_norm": 13, "clipped_grad_norm": length, "clipped_share": int(length < 13)}
    )


def test_a_zero_gradient_stays_zero_under_a_clip():
    rule = Descend(optax.sgd(1.0), 1.0)
    flat = Objective(lambda params: ({"a": 0 * params["single"][0]}, {}))
    assert rule.step(flat, PARAMS, rule.init(PARAMS), None)[0]["single"].tolist() == [0]
