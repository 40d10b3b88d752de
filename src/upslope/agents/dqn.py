"""Deep Q-learning (Mnih et al. 2015), with parts of Rainbow (Hessel et al. 2018) as settings."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from upslope.agent import (
    Batch,
    CategoricalValue,
    DiscreteActions,
    Encoder,
    Linear,
    LossOutput,
    Net,
    NetworkFactory,
    Networks,
    OffPolicy,
    Phase,
    QHead,
    Requires,
    Rows,
    ScalarValue,
    Scheduled,
    Spaces,
    Step,
    greedy,
    large_margin_loss,
    network_setting,
    register,
    select,
    setting,
    with_default,
)

_APE_X_EPSILON, _APE_X_POWER = 0.4, 7


@register("dqn")
class DQN(OffPolicy):
    """Deep Q-learning from a replay buffer, for discrete actions."""

    exploration_setting: ClassVar[str | None] = "epsilon"
    data_settings: ClassVar[tuple[str, ...]] = ("data_share", "margin_weight")
    default_rollout_size: ClassVar[int] = 64
    default_capacity: ClassVar[int] = 100_000

    hidden: tuple[int, ...] = with_default(OffPolicy, "hidden", (128, 128))
    layer_norm: bool = with_default(OffPolicy, "layer_norm", True)
    learning_rate: Scheduled = with_default(OffPolicy, "learning_rate", Linear(1e-3, 2e-5))
    max_grad_norm: Scheduled | None = with_default(OffPolicy, "max_grad_norm", 10.0)
    batch_size: int = with_default(OffPolicy, "batch_size", 64)
    updates_per_step: float = with_default(OffPolicy, "updates_per_step", 0.25)
    return_steps: int = with_default(OffPolicy, "return_steps", 3)
    prioritized: bool | None = setting(
        None, "Prioritized experience replay: sample by TD error; none is only with Ape-X."
    )
    epsilon: Scheduled = setting(
        Linear(1, 0.05, 0.2), "Epsilon-greedy probability of a random action.", least=0, most=1
    )
    target_period_updates: int = setting(
        100, "Updates between copies to the target network.", least=1, most=2_000_000_000
    )
    double: bool = setting(True, "Double DQN: the online network picks the target's action.")
    dueling: bool = setting(True, "Dueling network: state value plus advantages.", network=True)
    atoms: int = setting(
        1,
        "Above 1, the atoms of distributional Q-learning (C51).",
        least=1,
        most=1_000,
        network=True,
    )
    max_value: float | None = setting(
        None,
        "Size of the end atoms; none is 1 / (1 - gamma), or 5 with scale_by_returns.",
        above=0,
        needs=Requires("atoms above 1", lambda values: values["atoms"] > 1),
    )
    margin_weight: float | None = setting(
        None, "With data, the weight of DQfD's large-margin loss; none turns it off.", least=0
    )
    margin: float = setting(
        0.8,
        "By how much a demonstrated action should lead, in typical rewards.",
        least=0,
        needs=Requires("margin_weight", lambda values: values["margin_weight"] is not None),
    )
    critic_network: NetworkFactory | None = network_setting("Q")

    def networks(self, spaces: Spaces, key: Array) -> Networks:
        encoder_key, q_key = jax.random.split(key)
        actions, encoder = DiscreteActions(spaces.action, "DQN"), Encoder(self, spaces)
        layers = self.layers(encoder.size, self.critic_network)
        return Networks(
            encoder=encoder.init(encoder_key),
            q=QHead(actions, layers, self.distribution(max_value=1.0), self.dueling).init(q_key),
            target=["encoder", "q"],
        )

    def act(self, net: Net, step: Step, key: Array | None) -> tuple[Any, ...]:
        values = net.q.values(net.features(step))  # The atoms' range does not change the best.
        return net.q.actions.epsilon_greedy(values, step.mask, key, self.epsilon), {}

    def random_action(self, net: Net, step: Step, key: Array) -> Any:
        blank = jnp.zeros((*step.first.shape, net.q.actions.size), jnp.float32)
        return net.q.actions.epsilon_greedy(blank, step.mask, key, 1.0)

    def q_values(self, net: Net, rows: Rows) -> Array:
        return self.distribution().mean(net.q.table(net.features(rows)))

    def prepare(self, net: Net, batch: Batch, key: Array) -> Batch:
        """Adds the n-step target: a value, or with atoms its projected distribution."""
        online, target = (x.q.table(x.features(batch.next)) for x in (net, net.target))
        legal, distribution = net.q.actions.legal(batch.next.mask), self.distribution()
        best = select(target, greedy(distribution.mean(online if self.double else target), legal))
        shift = batch.n_step_return[..., None]
        one_choice = best[None, ..., None, :], shift, batch.discount, jnp.ones_like(shift)
        return batch.add(value_target=distribution.target(*one_choice))

    def td_error(self, net: Net, batch: Batch) -> Array:
        """The TD error, or with atoms the cross-entropy, which priorities are made from."""
        taken = net.q.taken(net.features(batch), batch.action)
        if self.atoms == 1:
            return jnp.asarray(taken[..., 0] - batch.value_target)
        return self.distribution().loss(taken, batch.value_target)

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        taken, distribution = net.q.taken(net.features(batch), batch.action), self.distribution()
        loss = distribution.loss(taken, batch.value_target, self.huber_limit(net))
        losses = {"q": batch.importance * loss}
        if self.margin_weight is not None and "is_logged" in batch:
            action, legal = net.q.actions.flat(batch.action), net.q.actions.legal(batch.mask)
            shortfall = large_margin_loss(net.q_values(batch), action, legal, self.margin)
            losses["margin"] = self.margin_weight * batch.is_logged * shortfall
        return LossOutput(losses, distribution.metrics(taken, batch.value_target))

    def phases(self) -> list[Phase]:
        def copy_when_due(net: Net, metrics: dict[str, Array]) -> Net:
            return net.update_target(metrics["updates"] % self.target_period_updates == 0)

        return [Phase("main", ["encoder", "q"], self.loss, self.adam(), after=copy_when_due)]

    def distribution(self, max_value: Any = None) -> ScalarValue:
        """What the network's outputs stand for."""
        if self.atoms == 1:
            return ScalarValue()
        limit = self.max_value if max_value is None else max_value
        if limit is None and not self.scale_by_returns:
            limit = 1 / (1 - self.gamma).clip(1e-3)
        return CategoricalValue(self.atoms, CategoricalValue.max_value if limit is None else limit)

    def for_lagging_workers(self) -> Self:
        """Ape-X (Horgan et al. 2018), as far as the settings have been left alone."""
        return self.changed(
            prioritized=self.prioritized is not False,
            epsilon=_APE_X_EPSILON if self.epsilon == DQN.epsilon else self.epsilon,
        )

    def actor_exploration(self, exploration: Array, rank: Array) -> Array:
        """Ape-X's per-actor epsilon: epsilon for the first, to its eighth power for the last."""
        return exploration ** (1 + _APE_X_POWER * rank)
