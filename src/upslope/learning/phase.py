"""A phase: which networks learn, from which named losses, by which rule and on which batches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import optax
from jax import Array

from upslope.backend.matmul import multiplying_in
from upslope.core.errors import UpslopeError, one_of
from upslope.core.interfaces import Metrics, Params
from upslope.learning.batch import Batch
from upslope.learning.net import Net
from upslope.nets.batch_norm import has_statistics, with_statistics_of
from upslope.nets.policies import DeterministicActor
from upslope.rules.descent import Descent, as_rule
from upslope.rules.pruning import Pruned
from upslope.rules.rule import Losses, Objective
from upslope.rules.trust_regions import TrustRegion

STATE = "state/"
"""The prefix under which a loss's new state passes through a rule, among the diagnostics."""


@dataclass(frozen=True)
class Epochs:
    """Batches from the current rollout: `epochs` shuffled passes, in minibatches."""

    epochs: int = 1
    minibatch_size: int | None = None
    """The most transitions in one gradient step. `None` is the whole rollout."""
    _: KW_ONLY
    subsample: int = 1
    """Each epoch uses one transition in this many."""
    sum_over_time: bool = False
    """Sum the losses over the rollout's steps, and average only over its environments."""


@dataclass(frozen=True)
class Replay:
    """Batches from the replay buffer. The phase runs at one update in every `period`."""

    period: int = 1


class LossOutput(NamedTuple):
    """What a loss returns. It may leave out the later parts."""

    losses: Losses
    """By name, each a scalar or one value per row. Their means are added up and minimized."""
    metrics: Metrics = {}  # noqa: RUF012
    state: Mapping[str, Any] = {}
    """New values for groups that the phase does not train, and networks whose running statistics
    `with_batch_statistics` has moved."""


@dataclass(frozen=True)
class Phase:
    """One way in which an agent changes its weights."""

    name: str
    """What add-ons such as `UseRule` call it."""
    trains: Sequence[str]
    """The parameter groups that get its gradient."""
    loss: Callable[[Net, Batch], Any]
    """From the networks and a batch to a `LossOutput`."""
    rule: Any
    """A rule from `upslope.rules`, or an optax transformation."""
    _: KW_ONLY
    batches: Epochs | Replay | None = None
    """`None` is the whole rollout once, or for an off-policy agent `Replay()`."""
    when: Array | None = None
    """A flag that must be true for the phase to run."""
    after: Callable[[Net, Metrics], Net] | None = None
    """Runs after each update, such as to move the target networks.

    With `Epochs` it runs once per rollout, and is given the means of the metrics. With `Replay` it
    is given the step's metrics, and under "updates" the number of updates so far.
    """
    frames: Callable[[Net, Batch], dict[str, tuple[Array, Array]]] | None = None
    """For TensorBoard, if it trains a decoder: real images [T, B, H, W, C] and predicted ones."""

    def __post_init__(self) -> None:
        trains = [self.trains] if isinstance(self.trains, str) else self.trains
        object.__setattr__(self, "trains", tuple(trains))
        object.__setattr__(self, "rule", as_rule(self.rule))

    @property
    def fuses(self) -> bool:
        """Whether its rule fuses gradients, and so needs each loss's gradient separately."""
        return bool(getattr(self.rule, "fuse", None))

    def evaluate(self, net: Net, batch: Batch) -> LossOutput:
        with multiplying_in(net.agent.matmul_dtype):
            result = self.loss(net.on(batch), batch)
        parts = result if isinstance(result, tuple) else (result,)
        if not (0 < len(parts) < 4 and all(isinstance(x, Mapping) for x in parts) and parts[0]):
            raise UpslopeError(
                f"The loss of the phase {self.name!r} must return a dict of named losses, as in "
                '{"policy": ...}, and after it perhaps a dict of metrics and one of new state.'
            )
        return LossOutput(*parts)

    def summed_over(self, steps: int) -> "Phase":
        """The phase with its losses multiplied by `steps`, if it asks for `sum_over_time`."""

        def scaled(net: Net, batch: Batch) -> LossOutput:
            output = self.evaluate(net, batch)
            return output._replace(losses={name: steps * x for name, x in output.losses.items()})

        is_summed = isinstance(self.batches, Epochs) and self.batches.sum_over_time
        return replace(self, loss=scaled) if is_summed else self

    def trained(self, params: Params) -> Params:
        """The weights of its own groups."""
        return {name: params[one_of("network", name, params)] for name in self.trains}

    def init(self, params: Params) -> Any:
        """The rule's first state."""
        return self.rule.init(self.trained(params))

    def objective(self, net: Net, batch: Batch) -> Objective:
        """The mean losses on a batch, as functions of the weights that it trains."""

        def means(trained: Params) -> tuple[Losses, Metrics]:
            losses, metrics, state = self.evaluate(net.with_params(net.params | trained), batch)
            if self.fuses:  # One product would tie their gradients together.
                losses = {name: batch.means({name: x})[name] for name, x in losses.items()}
            else:
                losses = batch.means(losses)
            return losses, batch.means(metrics) | self._state_params(net, state)

        def divergence(trained: Params) -> Array:
            old, new = net.policy(batch), net.with_params(net.params | trained).policy(batch)
            return batch.means({"kl": old.kl(new)})["kl"]

        actor = net.networks.groups.get("actor")
        is_stochastic = "actor" in self.trains and not isinstance(actor, DeterministicActor)
        return Objective(means, divergence if is_stochastic else None)

    def step(
        self, net: Net, rule_state: Any, batch: Batch, key: Array
    ) -> tuple[Params, Any, Metrics]:
        """Apply the rule once. Gives all the weights, the rule's state and the metrics."""
        trained, rule_state, report = self.rule.step(
            self.objective(net, batch), self.trained(net.params), rule_state, key
        )
        diagnostics, state = split_state(report.diagnostics)
        for name in trained:  # After the rule, so that a projection counts only unpruned weights.
            weights = net.networks.project(name, trained[name])
            trained[name] = with_statistics_of(weights, state.pop(name, weights))
        metrics = {
            **{f"loss/{name}": value for name, value in report.losses.items()},
            **diagnostics,
            **{f"{self.name}/{name}": value for name, value in report.metrics.items()},
        }
        return net.params | trained | state, rule_state, metrics

    def finish(self, net: Net, metrics: Metrics) -> Params:
        """The weights once `after` has run."""
        if not isinstance(result := self.after(net, metrics) if self.after else net, Net):
            raise UpslopeError(f"after, in the phase {self.name!r}, must return the net.")
        return result.params

    def _state_params(self, net: Net, state: Mapping[str, Any]) -> dict[str, Any]:
        for name in (x for x in state if x in self.trains and not has_statistics(net.params[x])):
            raise UpslopeError(
                f"The phase {self.name!r} both trains {name!r} and returns it as state. Keep "
                "state in a group of its own."
            )
        params = net.replace(**state).params
        return {STATE + name: params[name] for name in state}


def split_state(diagnostics: Metrics) -> tuple[Metrics, Params]:
    """An objective's metrics, and the state that came with them."""
    state = {x.removeprefix(STATE): y for x, y in diagnostics.items() if x.startswith(STATE)}
    return {x: y for x, y in diagnostics.items() if not x.startswith(STATE)}, state


def gradient_only(phase: Phase) -> Phase:
    """The phase for stale gradients: it raises if its rule evaluates the losses elsewhere."""

    def refuse(*_: Any) -> NoReturn:
        raise UpslopeError(
            "A trust region or a line search needs the losses themselves, and gradient workers "
            "send only gradients. Use another rule, or one worker and no Ray."
        )

    if isinstance(rule := phase.rule, TrustRegion):
        refuse()
    if isinstance(rule, Pruned):
        guarded = gradient_only(replace(phase, rule=rule.rule)).rule
        return replace(phase, rule=replace(rule, rule=guarded))
    if not isinstance(rule, Descent):
        return phase
    inner = optax.with_extra_args_support(rule.optimizer)
    optimizer = optax.GradientTransformationExtraArgs(
        inner.init, lambda *given, **extra: inner.update(*given, **{**extra, "value_fn": refuse})
    )
    return replace(phase, rule=replace(rule, optimizer=optimizer))


def only_if(due: Array | None, step: Callable[[Any], Any], carry: Any) -> Any:
    """The carry and the report of `step`, or if it is not due, the same carry and zeros.

    A skipped step changes nothing, so its optimizer's step count stands still too.
    """
    if due is None:
        return step(carry)
    jitted = jax.jit(step)
    zeros = jax.tree.map(jnp.zeros_like, jitted.eval_shape(carry)[1])
    return jax.lax.cond(due, jitted, lambda carry: (carry, zeros), carry)


def check_unique(names: Sequence[str]) -> None:
    """Phases, losses and metrics are told apart by name alone."""
    for name in names:
        if names.count(name) > 1:
            raise UpslopeError(f"The name {name!r} is used twice. Give yours another.")
