"""Which devices a run's programs execute on."""

import contextlib
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from upslope.config.convert import convert
from upslope.core.errors import UpslopeError
from upslope.core.sharding import AXIS
from upslope.runners.base import RunState

MOST_DEVICES = 256
_SMALL_POLICY = 250_000  # With fewer weights, a trip to an accelerator costs more than acting does.


@dataclass(frozen=True)
class Devices:
    """Shard environments and batches over `count` devices, and average the gradients.

    On a CPU, making this before JAX has computed anything also creates that many devices.
    """

    count: int

    def __post_init__(self) -> None:
        count = convert(self.count, int, "The number of devices")
        if not 1 <= count <= MOST_DEVICES:
            raise UpslopeError(
                f"The number of devices must be from 1 to {MOST_DEVICES}, not {count}."
            )
        object.__setattr__(self, "count", count)
        chosen = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
        if count > max(1, jax.config.values["jax_num_cpu_devices"]) and not chosen:
            with contextlib.suppress(RuntimeError):  # Too late; `Placement` explains.
                jax.config.update("jax_num_cpu_devices", count)


class Placement:
    """Calls programs on one device, or on a mesh with the environments sharded over it."""

    def __init__(self, count: int = 1, batch_sizes: Mapping[str, int] | None = None) -> None:
        self.count, self.is_sharded = count, count > 1
        if not self.is_sharded:
            return
        _require_divisible(count, batch_sizes or {})
        devices = jax.local_devices()
        if len(devices) < count:
            remedy = (
                f"Start Python with JAX_NUM_CPU_DEVICES={count}, or make up.Devices({count}) "
                "before JAX computes anything."
                if jax.default_backend() == "cpu"
                else "Ask for fewer."
            )
            raise UpslopeError(
                f"{count} devices were asked for, and JAX has {len(devices)}. {remedy}"
            )
        self._mesh = Mesh(np.array(devices[:count]), (AXIS,), axis_types=(AxisType.Auto,))

    @property
    def moves_arrays(self) -> bool:
        """Whether programs depend on where their arguments lie, and not on shapes alone."""
        return self.is_sharded or jax.default_backend() != "cpu"

    def call(self, program: Callable[..., Any], state: RunState, *arguments: Any) -> Any:
        """Run a program whose first argument is a seed's state."""
        if not self.is_sharded:
            return program(state, *arguments)
        whole, split = (NamedSharding(self._mesh, PartitionSpec(*x)) for x in ((), (AXIS,)))
        env_state = jax.tree.map(
            lambda x: jax.device_put(x, split if x.size else whole), state.env_state
        )
        state = jax.device_put(state._replace(env_state=None), whole)._replace(env_state=env_state)
        with jax.set_mesh(self._mesh):
            return program(state, *arguments)

    def for_acting(self, tree: Any) -> Any:
        """Arrays where a Python loop uses them soonest: on one device; if small, the CPU."""
        if (
            jax.default_backend() != "cpu"
            and sum(x.size for x in jax.tree.leaves(tree)) < _SMALL_POLICY
        ):
            with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out.
                return jax.device_put(tree, jax.devices("cpu")[0])
        return jax.device_put(jax.device_get(tree)) if self.is_sharded else tree


def _require_divisible(count: int, sizes: Mapping[str, int]) -> None:
    uneven = [f"{size} {what}" for what, size in sizes.items() if size % count]
    if uneven:
        common = math.gcd(*sizes.values())
        fitting = [str(n) for n in range(1, min(common, MOST_DEVICES) + 1) if common % n == 0]
        raise UpslopeError(
            f"{count} devices cannot share {' or '.join(uneven)} equally. Counts that would: "
            f"{', '.join(fitting)}. Or change num_envs, or the size of the agent's batches."
        )
