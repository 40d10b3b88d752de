"""Add-ons made of the user's own code: a loss, a change to the rewards, and an update rule."""

import dataclasses
import re
import warnings
import zlib
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from upslope.config.convert import convert
from upslope.config.schedules import Linear, as_schedule
from upslope.core.errors import UpslopeError, UpslopeWarning, brief, one_of, wrap_user_error
from upslope.core.interfaces import Params
from upslope.learning.addon import Addon
from upslope.learning.batch import Batch
from upslope.learning.net import Net
from upslope.learning.phase import LossOutput, Phase
from upslope.rules.descent import Descent, as_rule


@dataclass(frozen=True)
class UseRule(Addon):
    """Replace the rule of a phase, its gradient clip and learning rate included.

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
        return f"UseRule({self.phase})"

    def apply(self, phases: dict[str, Phase], net: Net) -> list[Phase]:
        """The phase with its new rule. A `descend` that names no fusion keeps the phase's."""
        phase, rule = phases[one_of("phase", self.phase, phases)], self.rule
        if isinstance(old := phase.rule, Descent) and isinstance(rule, Descent) and not rule.fuse:
            rule = dataclasses.replace(rule, fuse=old.fuse, against=old.against, scope=old.scope)
        return [dataclasses.replace(phase, rule=rule)]


@dataclass(frozen=True)
class _Function(Addon):
    """A user's function of `(net, batch)`, which gives one value per row [T, B] or one for all."""

    noun: ClassVar[str]

    name: str
    function: Callable[[Any, Any], Any]
    _: KW_ONLY
    weight: float | Linear = 1.0
    info: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and re.fullmatch(r"[\w.-]{1,100}", self.name)):
            raise UpslopeError(
                f'A {self.noun} needs a short name first, as in {type(self).__name__}("smooth", '
                f"f), not {brief(self.name)}."
            )
        if not callable(self.function):
            raise UpslopeError(f"The {self.noun} {self.name} must be a function of (net, batch).")
        object.__setattr__(self, "weight", convert(self.weight, float | Linear, "weight"))
        keys = [self.info] if isinstance(self.info, str) else self.info
        if not (isinstance(keys, Sequence) and all(isinstance(key, str) for key in keys)):
            raise UpslopeError(f"info must list keys of the step's info, not {brief(self.info)}.")
        object.__setattr__(self, "info", tuple(keys))

    @property
    def info_keys(self) -> tuple[str, ...]:
        return tuple(self.info)

    def schedules(self) -> dict[str, Linear]:
        return {self._weight_name: as_schedule(self.weight)}

    @property
    def _weight_name(self) -> str:
        return f"{self.noun}/{self.name}"

    def _label(self, *arguments: str) -> str:
        info = [f"info={'+'.join(self.info)}"] * bool(self.info)
        parts = self.name, f"weight={self.weight}", *arguments, *info
        return f"{type(self).__name__}({', '.join(parts)})"

    def _values(self, net: Net, batch: Batch) -> Array:
        try:
            values = jnp.asarray(self.function(net.on(batch), batch), jnp.float32)
        except Exception as error:
            message = wrap_user_error(f"The {self.noun} {self.name}", error)
            raise UpslopeError(str(message)) from error  # No environment has crashed.
        if values.shape not in ((), batch.shape):
            raise UpslopeError(
                f"The {self.noun} {self.name} has shape {values.shape}. It must be a scalar, or "
                f"have one value per row, {batch.shape}: sum or average its other axes."
            )
        return values


@dataclass(frozen=True, kw_only=True)
class Loss(_Function):
    """Add `weight * function(net, batch)` to the losses of a phase, by default the first.

    The function returns one value per row [T, B], or one for the whole minibatch. With `replace`,
    it takes the place of the phase's loss of that name. `info` lists the keys of the environment's
    `info` that `batch.info` must hold.
    """

    stage: ClassVar[int] = 1
    noun: ClassVar[str] = "loss"

    phase: str | None = None
    replace: bool = False

    @property
    def label(self) -> str:
        return self._label(f"phase={self.phase}", *["replace=True"] * bool(self.replace))

    def apply(self, phases: dict[str, Phase], net: Net) -> list[Phase]:
        phase = phases[
            next(iter(phases)) if self.phase is None else one_of("phase", self.phase, phases)
        ]

        def loss(net: Net, batch: Batch) -> LossOutput:
            output = phase.evaluate(net, batch)
            self._check_name(phase, list(output.losses))
            stream = zlib.crc32(self.name.encode()) >> 1
            batch = batch.replace(key=jax.random.fold_in(batch.key, stream))
            term = net.hyperparameters[self._weight_name] * self._values(net, batch)
            self._warn_if_no_gradient(phase, net, batch)
            return output._replace(losses={**output.losses, self.name: term})

        return [dataclasses.replace(phase, loss=loss)]

    def _check_name(self, phase: Phase, names: list[str]) -> None:
        if self.name in names and not self.replace:
            raise UpslopeError(
                f"The name {self.name!r} is used twice. Rename your loss, or set replace=True."
            )
        if self.replace and self.name not in names:
            raise UpslopeError(
                f"The phase {phase.name!r} has no loss {self.name!r} to replace, only: "
                f"{', '.join(names)}. Name one of those, or another phase with phase=."
            )

    def _warn_if_no_gradient(self, phase: Phase, net: Net, batch: Batch) -> None:
        def values(trained: Params) -> Array:
            return self._values(net.with_params(net.params | trained), batch)

        program = jax.make_jaxpr(values)(phase.trained(net.params)).jaxpr
        reached = set(map(id, program.invars))
        for equation in program.eqns:
            is_stop = equation.primitive.name == "stop_gradient"
            if not is_stop and not reached.isdisjoint(map(id, equation.invars)):
                reached.update(map(id, equation.outvars))
        if id(program.outvars[0]) not in reached:
            warnings.warn(
                f"The loss {self.name} trains nothing: it reads none of the weights of the phase "
                f"{phase.name!r} ({', '.join(phase.trains)}). Name another with phase=.",
                UpslopeWarning,
                stacklevel=1,
            )


@dataclass(frozen=True, kw_only=True)
class Reward(_Function):
    """Add `weight * function(net, batch)` to the rewards that the agent makes its targets from.

    It is in the units of the environment's rewards, and reported returns do not include it. With a
    replay buffer it is worked out again for each sampled batch. `info` is as for `Loss`.
    """

    stage: ClassVar[int] = -1
    noun: ClassVar[str] = "reward"
    changes_rewards: ClassVar[bool] = True

    @property
    def label(self) -> str:
        return self._label()

    def shape_reward(self, net: Net, batch: Batch, reward: Array) -> Array:
        return reward + net.hyperparameters[self._weight_name] * self._values(net, batch)
