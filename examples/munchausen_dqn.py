"""Munchausen DQN (Vieillard, Pietquin and Geist 2020) as a custom off-policy agent.

The target adds the scaled log-policy to the reward, and bootstraps from the soft value.
"""

import jax
import jax.numpy as jnp

import upslope as up
from upslope.agent import (
    DiscreteActions,
    Encoder,
    Linear,
    Networks,
    OffPolicy,
    Phase,
    QHead,
    Scheduled,
    register,
    select,
    setting,
    td_loss,
)


@register("munchausen-dqn")
class MunchausenDQN(OffPolicy):
    """DQN with the Munchausen term, for discrete actions."""

    epsilon: Scheduled = setting(
        Linear(1, 0.05, 0.2), "Probability of a random action.", least=0, most=1
    )
    temperature: float = setting(0.03, "Temperature of the softmax policy.", above=0)
    alpha: float = setting(0.9, "Coefficient of the Munchausen term.", least=0, most=1)
    tau: float = setting(0.01, "Polyak coefficient of the target network.", above=0, most=1)

    def networks(self, spaces, key):
        encoder_key, q_key = jax.random.split(key)
        encoder = Encoder(self, spaces).init(encoder_key)
        actions = DiscreteActions(spaces.action, "Munchausen DQN")
        q = QHead(actions, self.layers(encoder.size)).init(q_key)
        return Networks(encoder=encoder, q=q, target=["encoder", "q"])

    def act(self, net, step, key):
        return net.q.actions.epsilon_greedy(net.q_values(step), step.mask, key, self.epsilon), {}

    def soft_values(self, net, rows):
        """The target network's Q for every action, and its soft maximum over the legal ones."""
        q, legal = net.target.q_values(rows), net.q.actions.legal(rows.mask)
        return q, self.temperature * jax.nn.logsumexp(q / self.temperature, axis=-1, where=legal)

    def prepare(self, net, batch, key):
        q, value = self.soft_values(net, batch)
        _, next_value = self.soft_values(net, batch.next)
        log_policy = select(q, net.q.actions.flat(batch.action)) - value  # Times the temperature.
        bonus = self.alpha * jnp.clip(log_policy, -1, 0)
        return batch.add(value_target=batch.n_step_return + bonus + batch.discount * next_value)

    def loss(self, net, batch):
        q = net.q_value(batch.action, batch)
        error = td_loss(q - batch.value_target, self.huber_limit(net))
        return {"q": batch.importance * error}, {"q/mean": q}

    def phases(self):
        def polyak(net, _):
            return net.update_target(self.tau)

        return [Phase("main", ["encoder", "q"], self.loss, self.adam(), after=polyak)]


if __name__ == "__main__":
    agent = MunchausenDQN(hidden=(64, 64), batch_size=64, updates_per_step=0.5)
    run = up.train(agent, "CartPole-v1", steps=50_000)
    print(up.evaluate(run.policy, "CartPole-v1").mean)
