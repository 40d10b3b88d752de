"""Auxiliary losses, which train an agent's features from its observations and not its rewards."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import jax
from jax import Array

from upslope.addons.auxiliary_losses import TERMS, Objectives, Steps
from upslope.addons.named import NamedAddon
from upslope.addons.representation import Representation
from upslope.config.convert import plain_name
from upslope.config.fields import Requires, setting
from upslope.config.schedules import Linear, Scheduled, as_schedule
from upslope.core.errors import UpslopeError, one_of
from upslope.core.interfaces import Params
from upslope.learning.addon import PROGRESS, PROGRESS_SCHEDULE
from upslope.learning.batch import Batch
from upslope.learning.net import Net
from upslope.learning.phase import Epochs, LossOutput, Phase, check_unique
from upslope.maths.normalizer import compressed
from upslope.rules.descent import Descent, adam
from upslope.rules.fusion import FUSIONS

_VALUE_LOSS = re.compile(r"value|q\d*")


@dataclass(frozen=True, kw_only=True)
class Auxiliary(NamedAddon):
    """Weighted representation losses on the features that an agent's networks read.

    A term whose weight is always 0 is left out, unless it is a probe.
    """

    name: ClassVar[str] = "auxiliary"
    example: ClassVar[str] = "inverse=0.1"
    stage: ClassVar[int] = 0

    reward: Scheduled = setting(0.0, "Coefficient of the reward prediction loss.", least=0)
    autoencoder: Scheduled = setting(0.0, "Coefficient of the reconstruction loss.", least=0)
    forward: Scheduled = setting(0.0, "Coefficient of the forward dynamics loss.", least=0)
    inverse: Scheduled = setting(0.0, "Coefficient of the inverse dynamics loss.", least=0)
    slowness: Scheduled = setting(0.0, "Coefficient that keeps successive features close.", least=0)
    diversity: Scheduled = setting(0.0, "Coefficient that keeps unrelated features apart.", least=0)
    value: Scheduled = setting(1.0, "Coefficient on the agent's own value loss.", least=0)
    probes: tuple[str, ...] = setting(
        (), "Losses that train only their own heads, as probes of the features."
    )
    training: Literal["simultaneous", "alternating", "pretraining"] = setting(
        "simultaneous", "When the losses are trained: simultaneous, alternating or pretraining."
    )
    pretraining_share: float = setting(
        0.1,
        "Fraction of the run that pretraining takes.",
        above=0,
        most=1,
        needs=Requires(
            "training='pretraining'", lambda values: values["training"] == "pretraining"
        ),
    )
    fuse: Callable[..., Any] | None = setting(
        None, "Gradient fusion with the task's loss: bisector, pcgrad, upgrad or a function."
    )
    learning_rate: Scheduled = setting(
        1e-3, "Adam learning rate of the separate auxiliary phases.", least=0
    )
    max_grad_norm: float | None = setting(
        10.0, "Gradient clipping norm of the separate auxiliary phases.", above=0
    )

    def __post_init__(self) -> None:
        if isinstance(self.fuse, str) and plain_name(self.fuse) not in ("none", "null"):
            fuse = FUSIONS[one_of("fusion", plain_name(self.fuse), FUSIONS)]
            object.__setattr__(self, "fuse", fuse)
        super().__post_init__()
        for name in self.probes:
            one_of("term", name, TERMS)
        if self.fuse and self.training != "simultaneous":
            raise UpslopeError(
                f"With training={self.training!r} the task and the auxiliary losses take separate "
                "steps, so there is nothing to fuse. Leave out one of the two."
            )

    def values(self) -> dict[str, Any]:
        """Every field by name, with a built-in fusion as its name."""
        known = (name for name, fuse in FUSIONS.items() if fuse is self.fuse)
        return {**super().values(), "fuse": next(known, self.fuse)}

    def schedules(self) -> dict[str, Linear]:
        """The coefficients in use. A probe that was given none has 1."""
        used = [*self._shaping, *self.probes, "learning_rate"] + ["value"] * self._scales_value
        schedules = {name: as_schedule(getattr(self, name)) for name in used}
        schedules |= {name: as_schedule(1) for name in self.probes if not self._has_weight(name)}
        progress = PROGRESS_SCHEDULE if self.training == "pretraining" and self._shaping else {}
        return {f"auxiliary/{name}": schedule for name, schedule in schedules.items()} | progress

    def require_time(self, warmup_share: float) -> None:
        """Raise if pretraining would be over before the first update."""
        is_pretraining = self.training == "pretraining" and self._shaping
        if is_pretraining and warmup_share >= self.pretraining_share:
            raise UpslopeError(
                f"Pretraining would end at pretraining_share={self.pretraining_share}, and warm-up "
                f"takes {warmup_share:.2g} of the run. Raise it or steps, or lower warmup_steps."
            )

    def init(self, net: Net, key: Array) -> Params:
        """The groups "auxiliary" and "probes", which hold each term's head."""
        groups = {"auxiliary": self._shaping, "probes": self.probes}
        return {
            group: {term: _objectives(net).init(term, key) for term in terms}
            for group, terms in groups.items()
            if terms
        }

    def apply(self, phases: dict[str, Phase], net: Net) -> list[Phase]:
        """The terms, in the last phase that trains the features or in one of their own."""
        representation = Representation(net.networks)
        self._validate(representation)
        if self._scales_value:
            phases = {name: _with_value_scaled(phase) for name, phase in phases.items()}
        group, changed = representation.group, dict(phases)
        host = [*phases.values()][:1] + [x for x in phases.values() if group in x.trains]
        if self._shaping and self.training == "simultaneous":
            changed[host[-1].name] = self._joined(host[-1], representation)
        elif self._shaping:
            own = self._own_phase("auxiliary", self._shaping, host[-1], net)
            if self.training == "pretraining":
                when = net.hyperparameters[PROGRESS] < self.pretraining_share
                changed = {
                    name: dataclasses.replace(x, when=~when if x.when is None else ~when & x.when)
                    for name, x in phases.items()
                }
                own = dataclasses.replace(
                    own, when=when, after=functools.partial(_copy_target, group)
                )
            changed["auxiliary"] = dataclasses.replace(own, trains=(group, "auxiliary"))
        if self.probes:
            changed["probes"] = self._own_phase("probes", self.probes, host[-1], net)
        return list(changed.values())

    @property
    def _shaping(self) -> list[str]:
        """The terms that train the features."""
        return [name for name in TERMS if self._has_weight(name) and name not in self.probes]

    @property
    def _scales_value(self) -> bool:
        return as_schedule(self.value) != as_schedule(1)

    def _has_weight(self, term: str) -> bool:
        schedule = as_schedule(getattr(self, term))
        return bool(schedule.start or schedule.end)

    def _joined(self, host: Phase, representation: Representation) -> Phase:
        def loss(net: Net, batch: Batch) -> LossOutput:
            task, added = host.evaluate(net, batch), _loss("auxiliary", self._shaping, net, batch)
            check_unique([*task.losses, *added.losses])
            return LossOutput(task.losses | added.losses, task.metrics | added.metrics, task.state)

        rule = host.rule
        if self.fuse:
            if not isinstance(rule, Descent) or rule.fuse:
                raise UpslopeError(
                    f"The phase {host.name!r} already fuses two gradients, and takes no third. "
                    "Leave Auxiliary's fuse out, and its terms will count as part of the task."
                )
            scope = representation.flags
            rule = dataclasses.replace(rule, fuse=self.fuse, against=self._shaping, scope=scope)
        trains = dict.fromkeys([*host.trains, representation.group, "auxiliary"])
        frames = _frames("auxiliary", self._shaping, host.frames)
        return dataclasses.replace(host, trains=[*trains], loss=loss, rule=rule, frames=frames)

    def _own_phase(self, name: str, terms: Sequence[str], host: Phase, net: Net) -> Phase:
        """A phase on batches like those of `host`, with its own optimizer and gradient clip."""
        batches = host.batches
        if isinstance(batches, Epochs):
            batches = Epochs(batches.epochs, batches.minibatch_size)
        rule = adam(net.hyperparameters["auxiliary/learning_rate"], self.max_grad_norm)
        loss, frames = functools.partial(_loss, name, terms), _frames(name, terms, None)
        return Phase(name, [name], loss, rule, batches=batches, frames=frames)

    def _validate(self, representation: Representation) -> None:
        if self._shaping and not representation.has_weights:
            raise UpslopeError(
                "Auxiliary losses have nothing to shape, as this agent has no encoder weights and "
                "no hidden layers. Give it hidden layers or an encoder."
            )
        if "inverse" in self._shaping and representation.encoder.sees_last_action:
            raise UpslopeError(
                "With see_last_action the next features hold the action, so inverse dynamics would "
                "only copy it. Leave out one of the two."
            )


def _objectives(net: Net) -> Objectives:
    representation = Representation(net.networks)
    return Objectives(representation.size, representation.encoder.inputs, net.spaces.action)


def _loss(group: str, names: Sequence[str], net: Net, batch: Batch) -> LossOutput:
    """The weighted terms, with their heads in `group`."""
    objectives, steps = _objectives(net), _steps(net, batch)
    plain = {name: getattr(objectives, name)(net.params[group][name], steps) for name in names}
    metrics = {**plain, "feature_variance": steps.features.var(axis=(0, 1)).mean()}
    losses = {name: net.hyperparameters[f"auxiliary/{name}"] * x for name, x in plain.items()}
    return LossOutput(losses, {f"{group}/{name}": x for name, x in metrics.items()})


def _steps(net: Net, batch: Batch) -> Steps:
    representation, statistics = Representation(net.networks), net.normalizer.network_inputs
    return Steps(
        *representation.features(net, batch),
        batch.action,
        compressed(statistics.rewards.normalize(batch.reward)),
        representation.encoder.inputs.targets(statistics.observations, batch.inputs.obs),
        batch.weight,
        jax.random.fold_in(batch.key, 0),
    )


def _frames(group: str, names: Sequence[str], before: Any) -> Any:
    """The autoencoder's images, beside any that the phase had `before`."""

    def frames(net: Net, batch: Batch) -> dict[str, Any]:
        steps = _steps(net, batch)
        rebuilt = _objectives(net).rebuilt(net.params[group]["autoencoder"], steps)
        pictures = net.encoder.inputs.pictures(steps.seen, rebuilt)
        own = {f"autoencoder/{name}": pair for name, pair in pictures.items()}
        return own | (before(net, batch) if before else {})

    return frames if "autoencoder" in names else before


def _copy_target(group: str, net: Net, _: Any) -> Net:
    """Copy a group to its target network, whose own updates do not run during pretraining."""
    if group not in (target := net.params.get("target", {})):
        return net
    return net.with_params({**net.params, "target": {**target, group: net.params[group]}})


def _with_value_scaled(phase: Phase) -> Phase:
    def loss(net: Net, batch: Batch) -> LossOutput:
        output, factor = phase.evaluate(net, batch), net.hyperparameters["auxiliary/value"]
        scaled = {
            name: factor * output.losses[name]
            for name in filter(_VALUE_LOSS.fullmatch, output.losses)
        }
        return output._replace(losses=output.losses | scaled)

    return dataclasses.replace(phase, loss=loss)
