import jax
import jax.numpy as jnp
import numpy as np

from tests.nets.test_layers import noise, shaken
from tests.support import drive
from upslope.core.counter import Counter
from upslope.learning.normalizers import Model, ReturnNormalizer
from upslope.learning.popart import _rescale
from upslope.maths.running_stats import RunningMeanStd
from upslope.nets.critics import ValueHead
from upslope.nets.layers import Layers


def test_new_units_change_the_critics_values_only_by_the_shift():
    """With 64 rows, a fifth of the mean error of 2.5 is corrected."""
    head = ValueHead(Layers(3, (4,), "tanh"))
    params, features = shaken(jax.eval_shape(head.init_params, drive.key())), noise(5, 3)
    old = RunningMeanStd(Counter.of(9), jnp.float32(-40), jnp.float32(9))
    model = Model({"critic": params}, ReturnNormalizer(None, None, old, {}))
    targets = 7 + 10 * noise(64)
    model, _ = jax.jit(_rescale)(targets - 2.5, targets, None, False, model, 1.0)
    new = model.normalizer.returns
    assert new.scale > 10
    after = new.mean + new.scale * head.with_params(model.params["critic"])(features)
    np.testing.assert_allclose(after, -39.5 + 3 * head.with_params(params)(features), rtol=1e-5)
