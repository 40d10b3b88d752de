"""The user's own loss and the user's own rule."""

import dataclasses
import functools
import re
import warnings
import zlib
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from upslope.config.convert import convert
from upslope.config.schedules import Linear, as_schedule
from upslope.core.errors import UpslopeError, UpslopeWarning, brief, one_of, wrap_user_error
from upslope.core.interfaces import Metrics, Params
from upslope.learning.algorithm import Addon, Host
from upslope.learning.phases import Batch, Phase, refuse_repeats
from upslope.rules.descent import Descent, as_rule
from upslope.rules.rule import Losses

Expose = Callable[[Params, Batch], tuple[Any, Any]]


@dataclass(frozen=True)
class UseRule(Addon):
    """Replace the rule of a phase, its clip and learning rate included.

    `rule` is a rule from `upslope.rules`, one of your own, or a plain optax transformation.
    """

    stage: ClassVar[int] = 2

    phase: str
    rule: Any

    def __post_init__(self) -> None:
        if not isinstance(self.phase, str):
            raise UpslopeError('UseRule takes the phase first, as in UseRule("main", rule).')
        object.__setattr__(self, "rule", as_rule(self.rule))

    @property
    def label(self) -> str:
        """How a run's config names it."""
        return f"UseRule({self.phase})"

    def apply(self, phases: dict[str, Phase], host: Host) -> list[Phase]:
        """The phase with its new rule. A `descend` that names no fusion keeps the phase's."""
        del host
        phase, rule = phases[one_of("phase", self.phase, phases)], self.rule
        if isinstance(old := phase.rule, Descent) and isinstance(rule, Descent) and not rule.fuse:
            rule = dataclasses.replace(rule, fuse=old.fuse, against=old.against, scope=old.scope)
        return [dataclasses.replace(phase, rule=rule)]


@dataclass(frozen=True)
class Loss(Addon):
    """Add `weight * function(net, batch)` to the losses of a phase, by default the first.

    The function returns one value per row [T, B], or one for the whole minibatch.
    """

    stage: ClassVar[int] = 1

    name: str
    function: Callable[[Any, Any], Any]
    _: KW_ONLY
    weight: float | Linear = 1.0
    phase: str | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and re.fullmatch(r"[\w.-]{1,100}", self.name)):
            raise UpslopeError(
                f'A loss needs a short name first, as in Loss("smooth", f), not {brief(self.name)}.'
            )
        if not callable(self.function):
            raise UpslopeError(f"The loss {self.name} must be a function of (net, batch).")
        object.__setattr__(self, "weight", convert(self.weight, float | Linear, "weight"))

    @property
    def label(self) -> str:
        """How a run's config names it."""
        return f"Loss({self.name}, weight={self.weight}, phase={self.phase})"

    def schedules(self) -> dict[str, Linear]:
        """The weight."""
        return {f"loss/{self.name}": as_schedule(self.weight)}

    def apply(self, phases: dict[str, Phase], host: Host) -> list[Phase]:
        """The phase with one more loss."""
        expose = functools.partial(host.algorithm.expose, host.statistics, host.hyperparameters)
        name = next(iter(phases)) if self.phase is None else one_of("phase", self.phase, phases)

        def losses(params: Params, batch: Batch) -> tuple[Losses, Metrics]:
            terms, diagnostics = phases[name].losses(params, batch)
            refuse_repeats([*terms, self.name])
            items = self._items(expose, params, batch)
            self._warn_if_idle(phases[name], expose, params, batch)
            return {
                **terms,
                self.name: host.hyperparameters[f"loss/{self.name}"] * items,
            }, diagnostics

        return [dataclasses.replace(phases[name], losses=losses)]

    def _warn_if_idle(self, phase: Phase, expose: Expose, params: Params, batch: Batch) -> None:
        def items(trained: Params) -> Any:
            return self._items(expose, {**params, **trained}, batch)

        program = jax.make_jaxpr(items)({group: params[group] for group in phase.groups}).jaxpr
        reached = set(map(id, program.invars))
        for equation in program.eqns:
            is_stop = equation.primitive.name == "stop_gradient"
            if not is_stop and not reached.isdisjoint(map(id, equation.invars)):
                reached.update(map(id, equation.outvars))
        if id(program.outvars[0]) not in reached:
            warnings.warn(
                f"The loss {self.name} trains nothing: it reads none of the weights of the phase "
                f"{phase.name!r} ({', '.join(phase.groups)}). Name another with phase=.",
                UpslopeWarning,
                stacklevel=1,
            )

    def _items(self, expose: Expose, params: Params, batch: Batch) -> Any:
        batch = batch._replace(
            key=jax.random.fold_in(batch.key, zlib.crc32(self.name.encode()) >> 1)
        )
        try:
            items = jnp.asarray(self.function(*expose(params, batch)), jnp.float32)
        except Exception as error:
            raise wrap_user_error(f"The loss {self.name}", error) from error
        if items.shape not in ((), batch.shape):
            raise UpslopeError(
                f"The loss {self.name} has shape {items.shape}. It must be a scalar, or have one "
                f"value per row, {batch.shape}: sum or average its other axes."
            )
        return items
