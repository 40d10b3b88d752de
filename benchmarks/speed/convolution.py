"""Gradient steps per second inside a compiled loop: the library's convolution, and the plain one.

The layer is MinAtar's: 16 filters of 3 by 3 on 128 boards of 10 by 10 by 4.
"""

import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness.bounds import judge
from benchmarks.results import median_and_range, record
from upslope.nets.cnn import convolve, convolve_natively

STEPS, ROUNDS = 100, 5


def descent(form: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """A program of `STEPS` gradient steps, each on other boards."""

    def loss(kernel: jax.Array, boards: jax.Array) -> jax.Array:
        return jnp.square(jax.nn.relu(form(boards, kernel, 1)) - 1).mean()

    def step(kernel: jax.Array, boards: jax.Array) -> tuple[jax.Array, None]:
        return kernel - 0.1 * jax.grad(loss)(kernel, boards), None

    return jax.jit(lambda kernel, batches: jax.lax.scan(step, kernel, batches)[0])


def main() -> int:
    """Fail if the results differ, or if the library's form is not 8 times as fast."""
    draw = np.random.default_rng(0)
    kernel = jnp.float32(draw.normal(0, 0.2, (3, 3, 4, 16)))
    batches = jnp.float32(draw.random((STEPS, 128, 10, 10, 4)) < 0.1)
    programs = {"upslope": descent(convolve), "plain": descent(convolve_natively)}
    np.testing.assert_allclose(*(x(kernel, batches) for x in programs.values()), atol=1e-4)
    speeds: dict[str, list[float]] = {name: [] for name in programs}
    for _ in range(ROUNDS):
        for name, program in programs.items():
            started = time.perf_counter()
            program(kernel, batches).block_until_ready()
            speeds[name].append(STEPS / (time.perf_counter() - started))
    ratios = list(np.divide(*speeds.values()))
    medians = [f"{np.median(x):,.0f}" for x in speeds.values()]
    record("convolution", "Gradient steps per second", *medians, median_and_range(ratios, 0))
    return 0 if judge("upslope / plain", ratios, 8) else 1


if __name__ == "__main__":
    sys.exit(main())
