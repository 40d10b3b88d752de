"""The parallelized Q-network (Gallici et al. 2024): no replay buffer, and no target network."""

from typing import Any, ClassVar, Literal

import jax
from jax import Array

from upslope import rules
from upslope.agent import (
    Batch,
    DiscreteActions,
    Encoder,
    Epochs,
    Linear,
    LossOutput,
    Net,
    NetworkFactory,
    Networks,
    OnPolicy,
    Phase,
    QHead,
    RewardNormalizer,
    Scheduled,
    Spaces,
    Step,
    greedy,
    network_setting,
    q_lambda,
    register,
    select,
    setting,
    td_loss,
    with_default,
)
from upslope.agents.dqn import DQN
from upslope.agents.ppo import PPO


@register("pqn")
class PQN(OnPolicy):
    """Q(λ) on many parallel environments with no replay buffer, for discrete actions."""

    normalizer: ClassVar[Any] = RewardNormalizer
    exploration_setting: ClassVar[str | None] = "epsilon"
    default_num_envs: ClassVar[int] = 16
    default_rollout_size: ClassVar[int] = 512

    hidden: tuple[int, ...] = with_default(OnPolicy, "hidden", (128, 128))
    activation: Literal["tanh", "relu"] = with_default(OnPolicy, "activation", "relu")
    layer_norm: bool = with_default(OnPolicy, "layer_norm", True)
    epochs: int = with_default(PPO, "epochs", 4)
    minibatch_size: int = with_default(PPO, "minibatch_size", 128)
    learning_rate: Scheduled = with_default(PPO, "learning_rate", Linear(1e-3, 1e-5))
    max_grad_norm: Scheduled | None = with_default(PPO, "max_grad_norm", 10.0)
    q_lambda: Scheduled = setting(0.65, "Lambda of the Q(λ) returns.", least=0, most=1)
    epsilon: Scheduled = with_default(DQN, "epsilon", Linear(1, 0.05, 0.2))
    critic_network: NetworkFactory | None = network_setting("Q")

    def networks(self, spaces: Spaces, key: Array) -> Networks:
        encoder_key, q_key = jax.random.split(key)
        actions, encoder = DiscreteActions(spaces.action, "PQN"), Encoder(self, spaces)
        q = QHead(actions, self.layers(encoder.size, self.critic_network))
        return Networks(encoder=encoder.init(encoder_key), q=q.init(q_key))

    def act(self, net: Net, step: Step, key: Array | None) -> tuple[Any, ...]:
        return net.q.actions.epsilon_greedy(net.q_values(step), step.mask, key, self.epsilon), {}

    def prepare(self, net: Net, batch: Batch, key: Array) -> Batch:
        """Adds the Q(λ) returns, which stay fixed over the epochs."""

        def best_next(net: Net, _: Step, next_step: Step) -> Array:
            values = net.q_values(next_step)
            return select(values, greedy(values, net.q.actions.legal(next_step.mask)))

        next_value = net.scan(best_next, batch)
        return batch.add(
            value_target=q_lambda(
                batch.scaled_reward, batch.discount, next_value, batch.ended, self.q_lambda
            )
        )

    def loss(self, net: Net, batch: Batch) -> LossOutput:
        value = net.q_value(batch.action, batch)
        return LossOutput({"q": td_loss(value - batch.value_target)}, {"q/mean": value})

    def phases(self) -> list[Phase]:
        rule = rules.adam(self.learning_rate, self.max_grad_norm)
        batches = Epochs(self.epochs, self.minibatch_size)
        return [Phase("main", ["encoder", "q"], self.loss, rule, batches=batches)]
