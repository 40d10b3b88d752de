"""The asynchronous advantage actor-critic (Mnih et al. 2016)."""

from upslope.agent import AsyncOnPolicy, Linear, Scheduled, register, with_default
from upslope.agents.a2c import A2C


@register("a3c")
class A3C(AsyncOnPolicy, A2C):
    """A2C whose workers send stale gradients to one optimizer, for any space."""

    gradient_workers: int = with_default(AsyncOnPolicy, "gradient_workers", 4)
    gae_lambda: Scheduled = with_default(A2C, "gae_lambda", 0.95)
    learning_rate: Scheduled = with_default(A2C, "learning_rate", Linear(1e-3, 1e-4))
