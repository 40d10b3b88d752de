"""Losses that shape an agent's features from what it sees, beside what it is paid."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import jax
import optax
from jax import Array

from upslope.addons.auxiliary_losses import TERMS, Objectives, Steps
from upslope.addons.named import NamedAddon
from upslope.config.convert import plain_name
from upslope.config.fields import Requires, setting
from upslope.config.schedules import Linear, as_schedule
from upslope.core.errors import UpslopeError, one_of
from upslope.core.interfaces import Metrics, Params
from upslope.learning.algorithm import PROGRESS, Host
from upslope.learning.phases import Batch, Phase, refuse_repeats
from upslope.maths.normalizer import compressed
from upslope.nets.representation import Representation
from upslope.rules.descent import Descent, descend, flat_if_small
from upslope.rules.fusion import FUSIONS
from upslope.rules.rule import Losses

Terms = Callable[[Params, Batch], tuple[Losses, Metrics]]


@dataclass(frozen=True, kw_only=True)
class Auxiliary(NamedAddon):
    """Weighted representation losses on the features that an agent's networks read.

    A term whose weight is always 0 is left out, unless it is a probe.
    """

    name: ClassVar[str] = "auxiliary"
    stage: ClassVar[int] = 0

    reward: float | Linear = setting(0.0, "Predict the reward.", least=0)
    autoencoder: float | Linear = setting(0.0, "Rebuild the observation.", least=0)
    forward: float | Linear = setting(0.0, "Predict the next features.", least=0)
    inverse: float | Linear = setting(0.0, "Tell the action from the features around it.", least=0)
    slowness: float | Linear = setting(0.0, "Keep successive features close.", least=0)
    diversity: float | Linear = setting(0.0, "Keep unrelated features apart.", least=0)
    value: float | Linear = setting(1.0, "A factor on the agent's own value loss.", least=0)
    probes: tuple[str, ...] = setting((), "Terms that train only their own heads.")
    training: Literal["simultaneous", "alternating", "pretraining"] = setting(
        "simultaneous", "simultaneous, alternating or pretraining."
    )
    pretraining_share: float = setting(
        0.1,
        "The share of the run that pretraining takes.",
        above=0,
        most=1,
        needs=Requires(
            "training='pretraining'", lambda values: values["training"] == "pretraining"
        ),
    )
    fuse: Callable[..., Any] | None = setting(
        None, "Fuse their gradient with the task's: bisector, pcgrad, upgrad or a function."
    )
    learning_rate: float | Linear = setting(1e-3, "Adam's, in phases of their own.", least=0)
    max_grad_norm: float | None = setting(10.0, "The clip in phases of their own.", above=0)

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
        """The weights in use. A probe that was given none has 1."""
        used = [*self._shaping, *self.probes, "learning_rate"] + ["value"] * self._scales_value
        lines = {name: as_schedule(getattr(self, name)) for name in used}
        lines |= {name: as_schedule(1) for name in self.probes if not self._has_weight(name)}
        clock = PROGRESS if self.training == "pretraining" and self._shaping else {}
        return {f"auxiliary/{name}": line for name, line in lines.items()} | clock

    def require_time(self, warmup_share: float) -> None:
        """Refuse pretraining that would be over before the first update."""
        is_pretraining = self.training == "pretraining" and self._shaping
        if is_pretraining and warmup_share >= self.pretraining_share:
            raise UpslopeError(
                f"Pretraining would end at pretraining_share={self.pretraining_share}, and warm-up "
                f"takes {warmup_share:.2g} of the run. Raise it or steps, or lower warmup_steps."
            )

    def init(self, params: Params, host: Host, key: Array) -> Params:
        """The groups "auxiliary" and "probes", which hold each term's head."""
        del params
        objectives = _objectives(host.algorithm.representation)
        groups = {"auxiliary": self._shaping, "probes": self.probes}
        return {
            group: {term: objectives.init(term, key) for term in terms}
            for group, terms in groups.items()
            if terms
        }

    def apply(self, phases: dict[str, Phase], host: Host) -> list[Phase]:
        """The terms, in the phase that trains the features or in one of their own."""
        representation: Representation = host.algorithm.representation
        self._refuse_unsound(representation)
        if self._scales_value:
            phases = {name: _with_value_scaled(x, host) for name, x in phases.items()}
        home, changed = phases[representation.part.phase], dict(phases)
        if self._shaping and self.training == "simultaneous":
            changed[home.name] = self._joined(home, host)
        elif self._shaping:
            group = representation.part.group
            own = self._own_phase("auxiliary", self._shaping, home, host)
            if self.training == "pretraining":
                when = host.hyperparameters["progress"] < self.pretraining_share
                changed = {name: dataclasses.replace(x, when=~when) for name, x in phases.items()}
                copy = functools.partial(_with_target_copied, group)
                own = dataclasses.replace(own, when=when, after=copy, after_epochs=copy)
            changed["auxiliary"] = dataclasses.replace(own, groups=(group, "auxiliary"))
        if self.probes:
            changed["probes"] = self._own_phase("probes", self.probes, home, host)
        return list(changed.values())

    @property
    def _shaping(self) -> list[str]:
        """The terms that train the features."""
        return [name for name in TERMS if self._has_weight(name) and name not in self.probes]

    @property
    def _scales_value(self) -> bool:
        return as_schedule(self.value) != as_schedule(1)

    def _has_weight(self, term: str) -> bool:
        line = as_schedule(getattr(self, term))
        return bool(line.start or line.end)

    def _joined(self, home: Phase, host: Host) -> Phase:
        terms = _terms("auxiliary", self._shaping, host)

        def losses(params: Params, batch: Batch) -> tuple[Losses, Metrics]:
            (task, diagnostics), (added, measures) = (
                home.losses(params, batch),
                terms(params, batch),
            )
            refuse_repeats([*task, *added])
            return task | added, diagnostics | measures

        rule = home.rule
        if self.fuse:
            if not isinstance(rule, Descent) or rule.fuse:
                raise UpslopeError(
                    f"The phase {home.name!r} already fuses two gradients, and takes no third. "
                    "Leave Auxiliary's fuse out, and its terms will count as part of the task."
                )
            scope = host.algorithm.representation.part.flags
            rule = dataclasses.replace(rule, fuse=self.fuse, against=self._shaping, scope=scope)
        groups = *home.groups, "auxiliary"
        frames = _frames("auxiliary", self._shaping, host, home)
        return dataclasses.replace(home, groups=groups, losses=losses, rule=rule, frames=frames)

    def _own_phase(self, name: str, terms: Sequence[str], home: Phase, host: Host) -> Phase:
        """On batches like those of `home`, with an optimizer and a clip of its own."""
        adam = flat_if_small(optax.adam(host.hyperparameters["auxiliary/learning_rate"]))
        return Phase(
            name=name,
            groups=(name,),
            losses=_terms(name, terms, host),
            rule=descend(adam, max_norm=self.max_grad_norm),
            frames=_frames(name, terms, host, None),
            period=home.period,
            recalls=home.recalls,
            epochs=home.epochs,
            minibatch_size=home.minibatch_size,
        )

    def _refuse_unsound(self, representation: Representation) -> None:
        encoder = representation.encoder
        if self._shaping and not (encoder.has_weights or representation.layers.widths):
            raise UpslopeError(
                "Auxiliary losses have nothing to shape, as this agent has no encoder weights and "
                "no hidden layers. Give it hidden layers or an encoder."
            )
        if "inverse" in self._shaping and encoder.sees_last_action:
            raise UpslopeError(
                "With see_last_action the next features hold the action, so inverse dynamics would "
                "only copy it. Leave out one of the two."
            )


def _objectives(representation: Representation) -> Objectives:
    encoder = representation.encoder
    return Objectives(representation.size, encoder.inputs, encoder.action_space)


def _terms(group: str, names: Sequence[str], host: Host) -> Terms:
    """Weighted losses, with the heads in `group`. A phase differentiates only its own groups."""
    objectives = _objectives(host.algorithm.representation)

    def terms(params: Params, batch: Batch) -> tuple[Losses, Metrics]:
        steps = _steps(host, params, batch)
        plain = {name: getattr(objectives, name)(params[group][name], steps) for name in names}
        measures = {**plain, "feature_variance": steps.features.var(axis=(0, 1)).mean()}
        losses = {name: host.hyperparameters[f"auxiliary/{name}"] * x for name, x in plain.items()}
        return losses, {f"{group}/{name}": x for name, x in measures.items()}

    return terms


def _steps(host: Host, params: Params, batch: Batch) -> Steps:
    representation: Representation = host.algorithm.representation
    rows, statistics = batch.rows, representation.statistics(host.statistics)
    return Steps(
        *representation.read(
            params, statistics, rows.senses, rows.action, rows.step_result, batch.memory
        ),
        rows.action,
        compressed(statistics.rewards.normalise(rows.step_result.reward)),
        representation.encoder.inputs.targets(statistics.observations, rows.senses.obs),
        batch.weights,
        jax.random.fold_in(batch.key, 0),
    )


def _frames(group: str, names: Sequence[str], host: Host, home: Phase | None) -> Any:
    """The autoencoder's pictures, beside any that the phase has already."""
    representation, before = host.algorithm.representation, home.frames if home else None

    def frames(params: Params, batch: Batch) -> dict[str, Any]:
        steps = _steps(host, params, batch)
        rebuilt = _objectives(representation).rebuilt(params[group]["autoencoder"], steps)
        pictures = representation.encoder.inputs.pictures(steps.seen, rebuilt)
        own = {f"autoencoder/{name}": pair for name, pair in pictures.items()}
        return own | (before(params, batch) if before else {})

    return frames if "autoencoder" in names else before


def _with_target_copied(group: str, params: Params, _: Any) -> Params:
    """The phases that move targets stand still during pretraining."""
    if group not in params.get("target", ()):
        return params
    return {**params, "target": {**params["target"], group: params[group]}}


def _with_value_scaled(phase: Phase, host: Host) -> Phase:
    def losses(params: Params, batch: Batch) -> tuple[Losses, Metrics]:
        terms, diagnostics = phase.losses(params, batch)
        own = terms.keys() & host.algorithm.representation.value_losses
        return terms | {
            x: host.hyperparameters["auxiliary/value"] * terms[x] for x in own
        }, diagnostics

    return dataclasses.replace(phase, losses=losses)
