"""The option-critic (Bacon, Harb and Precup 2017), with n-step returns (Harb et al. 2018)."""

from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from upslope import rules
from upslope.agent import (
    MLP,
    AsyncGradientLearner,
    AsyncOnPolicy,
    Batch,
    BuiltAgent,
    DiscreteActions,
    Encoder,
    Linear,
    LossOutput,
    Net,
    Networks,
    OnPolicy,
    Phase,
    PolicyHead,
    RewardNormalizer,
    Rows,
    Scheduled,
    Spaces,
    Step,
    UpslopeError,
    greedy,
    register,
    select,
    setting,
    td_loss,
    with_default,
)
from upslope.agents.options.encoding import encode_transitions
from upslope.agents.options.returns import (
    choose_option,
    option_returns,
    state_value,
    value_on_arrival,
)
from upslope.agents.options.usage import usage_metrics
from upslope.agents.ppo import PPO


class Arrival(NamedTuple):
    """How each row [T, B] of a rollout ends."""

    rewards: Array
    discounts: Array
    values: Array
    """Q of every option at the next state."""
    legal: Array
    termination: Array
    """The running option's probability of terminating there."""
    cut: Array
    """Whether the row was its option's last."""


@register("option-critic")
class OptionCritic(AsyncOnPolicy):
    """Options, their terminations and a critic over them, all learned from the task's reward."""

    normalizer: ClassVar[Any] = RewardNormalizer
    exploration_setting: ClassVar[str | None] = "epsilon"
    default_rollout_size: ClassVar[int] = 128
    min_rollout_steps: ClassVar[int] = 16
    noise_hold_steps: ClassVar[int] = 1  # type: ignore[misc]  # It would hold terminations too.
    heads: ClassVar[tuple[str, ...]] = "critic", "actor", "termination"

    activation: Literal["tanh", "relu"] = with_default(OnPolicy, "activation", "relu")
    options: int = setting(4, "Number of learned options.", least=1, most=256, network=True)
    primitives: bool = setting(False, "Offer each action as a one-step option.", network=True)
    epsilon: Scheduled = setting(0.1, "Probability of a random option.", least=0, most=1)
    pull_period_rollouts: int = setting(
        1, "Rollouts between the workers' pulls of the heads.", least=1, most=1_000_000
    )
    initial_std: float = with_default(PPO, "initial_std", 0.65)
    learning_rate: Scheduled = with_default(PPO, "learning_rate", Linear(3e-3, 3e-4))
    actor_learning_rate: Scheduled | None = setting(
        None, "Learning rate of the intra-option policies; none is learning_rate.", least=0
    )
    termination_learning_rate: Scheduled | None = setting(
        None, "Learning rate of the terminations; none is learning_rate.", least=0
    )
    max_grad_norm: Scheduled | None = with_default(PPO, "max_grad_norm", 40.0)
    gae_lambda: Scheduled = setting(1.0, "GAE lambda within an option.", least=0, most=1)
    entropy_weight: Scheduled = with_default(PPO, "entropy_weight", 0.01)
    margin: Scheduled = setting(0.01, "Termination margin added to an option's advantage.")
    deliberation_cost: Scheduled = setting(0.0, "Cost of each choice of an option.")

    def networks(self, spaces: Spaces, key: Array) -> Networks:
        encoder_key, heads_key = jax.random.split(key)
        encoder = Encoder(self, spaces).init(encoder_key)
        return Networks(encoder=encoder, **self.option_heads(spaces, encoder.size, heads_key))

    def option_heads(self, spaces: Spaces, inputs: int, key: Array) -> dict[str, Any]:
        """The three heads, which start with values of 0, uniform policies, and β of 0.5."""
        critic_key, actor_key, termination_key = jax.random.split(key, 3)
        layers, primitives = self.layers(inputs), self.primitive_actions(spaces)
        return {
            "actor": PolicyHead(spaces.action, layers, self.initial_std, self.options).init(
                actor_key
            ),
            "critic": MLP(layers, self.options + (primitives.size if primitives else 0)).init(
                critic_key
            ),
            "termination": MLP(layers, self.options).init(termination_key),
        }

    def primitive_actions(self, spaces: Spaces) -> DiscreteActions | None:
        """The actions that are offered as options, numbered after the learned ones."""
        purpose, way_out = "Offering primitive actions as options", "Set primitives=False."
        return DiscreteActions(spaces.action, purpose, way_out) if self.primitives else None

    def head_inputs(self, net: Net, encoded: Array) -> Array:
        """What the heads read, given the encoder's output."""
        return encoded

    def legal_options(self, net: Net, mask: Array) -> Array:
        learned = jnp.ones((*mask.shape[:-1], self.options), bool)
        if not (primitives := self.primitive_actions(net.spaces)):
            return learned
        return jnp.concatenate([learned, primitives.legal(mask)], axis=-1)

    def termination_probability(self, net: Net, inputs: Array, option: Array) -> Array:
        """The termination probability β [...] of `option`. It is 1 for a primitive action."""
        logit = select(net.termination(inputs), option)
        return jnp.where(option < self.options, jax.nn.sigmoid(logit), 1)

    def initial_state(self, spaces: Spaces) -> dict[str, Any]:
        """The running option, its steps so far, and its probability of having lasted that long."""
        return {"option": {"option": np.int32(0), "age": np.int32(0), "survival": np.float32(0)}}

    def act(self, net: Net, step: Step, key: Array | None) -> tuple[Any, ...]:
        """With no key, an option terminates once it is likelier than not to have done so."""
        before, inputs = step.state["option"], self.head_inputs(net, net.features(step))
        values, legal = net.critic(inputs), self.legal_options(net, step.mask)
        beta = self.termination_probability(net, inputs, before["option"])
        survival = before["survival"] * (1 - beta)
        if key is None:
            ends, chosen = survival <= 0.5, greedy(values, legal)
        else:
            end_key, option_key, key = jax.random.split(key, 3)
            ends = jax.random.uniform(end_key, beta.shape, jnp.float32) < beta
            chosen = choose_option(option_key, values, legal, self.epsilon)
        running = jax.tree.map(
            lambda new, old: jnp.where(step.first | ends, new, old),
            {"option": chosen, "age": 1, "survival": 1},
            {"option": before["option"], "age": before["age"] + 1, "survival": survival},
        )
        policy, option = net.actor(inputs, step.mask, running["option"]), running["option"]
        action = policy.mode() if key is None else policy.sample(key)
        if primitives := self.primitive_actions(net.spaces):
            index = jnp.where(option < self.options, primitives.flat(action), option - self.options)
            action = primitives.nest(index)
        return action, running, {"option": running}

    def prepare(self, net: Net, batch: Batch, key: Array) -> Batch:
        return self.option_targets(net, batch)[0]

    def option_targets(self, net: Net, batch: Batch) -> tuple[Batch, Arrival, Array]:
        """The prepared batch, how its rows end, and the encoder's output [2, T, B, n]."""
        if "option" not in batch:
            raise UpslopeError(
                "An agent with options must know which one chose each action, and a Trajectory "
                "does not say. Give it its experience through act and observe."
            )
        encoded = encode_transitions(net, batch)
        inputs, next_inputs = self.head_inputs(net, encoded)
        arrival = Arrival(
            batch.scaled_reward,
            batch.discount,
            net.critic(next_inputs),
            self.legal_options(net, batch.next_mask),
            self.termination_probability(net, next_inputs, batch.option),
            batch.ended | (jnp.roll(batch.age, -1, axis=0) == 1),
        )
        values = select(net.critic(inputs), batch.option)
        cost = self.deliberation_cost
        targets, option_advantage = self.returns(arrival, batch.option, values, cost)
        metrics = usage_metrics(batch, arrival.termination, self.options) | {
            "options/epsilon": self.epsilon,
            "options/parameter_norm": optax.tree.norm(
                {x: net.params[x] for x in net.networks.acting}
            ),
        }
        batch = batch.add(
            value_target=targets,
            advantage=targets - values,
            next_head_inputs=next_inputs,
            option_advantage=option_advantage,
        )
        return batch.with_metrics(metrics), arrival, encoded

    def returns(
        self, arrival: Arrival, option: Array, values: Array, cost: Any
    ) -> tuple[Array, Array]:
        """Targets for the running option's `values`, and its advantage over choosing again."""
        next_q = select(arrival.values, option)
        next_v = state_value(arrival.values, arrival.legal, self.epsilon) - cost
        next_u = value_on_arrival(next_q, next_v, arrival.termination)
        targets = option_returns(
            arrival.rewards, arrival.discounts, values, next_u, arrival.cut, self.gae_lambda
        )
        return targets, next_q - next_v

    def batch_inputs(self, net: Net, batch: Batch) -> Array:
        """What the heads read in a loss."""
        return net.features(batch)

    def critic_loss(self, net: Net, batch: Batch) -> LossOutput:
        value = select(net.critic(self.batch_inputs(net, batch)), batch.option)
        return LossOutput({"q": td_loss(value - batch.value_target)}, {"q/mean": value})

    def actor_terms(self, net: Net, batch: Batch, inputs: Array) -> LossOutput:
        """The intra-option policy gradient."""
        policy = net.actor(inputs, batch.mask, batch.option)
        entropy = policy.entropy()
        losses = {
            "policy": -batch.advantage * policy.log_prob(batch.action),
            "entropy": -self.entropy_weight * entropy,
        }
        return LossOutput(losses, {"policy/entropy": entropy})

    def actor_loss(self, net: Net, batch: Batch) -> LossOutput:
        """`actor_terms`, set to 0 at the steps of primitive actions."""
        terms = self.actor_terms(net, batch, self.batch_inputs(net, batch))
        return LossOutput(
            *jax.tree.map(lambda x: jnp.where(batch.option < self.options, x, 0), terms)
        )

    def termination_loss(self, net: Net, batch: Batch) -> LossOutput:
        may_end = ~batch.ended & (batch.option < self.options)
        error = jnp.where(may_end, batch.option_advantage + self.margin, 0)
        beta = self.termination_probability(net, batch.next_head_inputs, batch.option)
        return LossOutput({"termination": beta * error}, {"termination/error": error})

    def adam(self, learning_rate: Any = None) -> Any:
        rate = self.learning_rate if learning_rate is None else learning_rate
        return rules.adam(rate, self.max_grad_norm)

    def phases(self) -> list[Phase]:
        termination = self.adam(self.termination_learning_rate)
        return [
            Phase("critic", ["encoder", "critic"], self.critic_loss, self.adam()),
            Phase(
                "actor", ["encoder", "actor"], self.actor_loss, self.adam(self.actor_learning_rate)
            ),
            Phase("termination", ["termination"], self.termination_loss, termination),
        ]

    def q_values(self, net: Net, rows: Rows) -> Array:
        """The value of every option."""
        return jnp.asarray(net.critic(self.head_inputs(net, net.features(rows))))

    def running_option(self, net: Net, rows: Rows) -> Array:
        """The option that the rows record, or else the learned option of highest value."""
        option = getattr(rows, "option", None)
        return (
            self.q_values(net, rows)[..., : self.options].argmax(-1) if option is None else option
        )

    def policy(self, net: Net, rows: Rows) -> Any:
        inputs = self.head_inputs(net, net.features(rows))
        return net.actor(inputs, rows.mask, self.running_option(net, rows))

    def value(self, net: Net, rows: Rows) -> Array:
        return select(self.q_values(net, rows), self.running_option(net, rows))

    def q_value(self, net: Net, rows: Rows, action: Any) -> Array:
        raise UpslopeError(f"{self.name} values options, not actions. Use net.q_values().")

    def build(self, spaces: Spaces) -> BuiltAgent:
        periods = dict.fromkeys(self.heads, self.pull_period_rollouts)
        return AsyncGradientLearner(self, spaces, self.gradient_workers, periods)
