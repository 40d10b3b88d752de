"""Discrete CQL (Kumar et al. 2020) and BCQ (Fujimoto et al. 2019) as a custom offline agent.

Both are double DQN. CQL adds a penalty, and BCQ keeps to the actions that a clone finds likely.
"""

import jax
import jax.numpy as jnp

import upslope as up
from upslope.agent import (
    DiscreteActions,
    Encoder,
    Networks,
    Offline,
    Phase,
    QHead,
    SoftActor,
    greedy,
    register,
    select,
    setting,
)


def conservative_penalty(values, index, legal):
    """The soft maximum over the legal actions, less the logged action's value."""
    return jax.nn.logsumexp(values, axis=-1, where=legal) - select(values, index)


@register("discrete-cql")
class DiscreteCQL(Offline):
    """For discrete actions."""

    alpha: float = setting(1.0, "Weight of CQL's penalty, in typical rewards.", least=0)
    threshold: float = setting(0.0, "BCQ's least probability, over the greatest.", least=0, most=1)
    tau: float = setting(0.02, "Polyak coefficient of the target network.", above=0, most=1)

    def networks(self, spaces, key):
        keys = jax.random.split(key, 3)
        encoder, actions = (
            Encoder(self, spaces).init(keys[0]),
            DiscreteActions(spaces.action, "CQL"),
        )
        return Networks(
            encoder=encoder,
            q=QHead(actions, self.layers(encoder.size)).init(keys[1]),
            clone=SoftActor(actions, self.layers(encoder.size)).init(keys[2]),
            target=["encoder", "q"],
        )

    def choose(self, values, probabilities):
        """An illegal action has probability 0."""
        least = self.threshold * probabilities.max(axis=-1, keepdims=True)
        return greedy(values, (probabilities >= least) & (probabilities > 0))

    def best(self, net, rows):
        return self.choose(net.q_values(rows), net.clone(net.features(rows), rows.mask).summary())

    def act(self, net, step, key):
        return net.q.actions.nest(self.best(net, step)), {}

    def prepare(self, net, batch, key):
        value = select(net.target.q_values(batch.next), self.best(net, batch.next))
        return batch.add(value_target=batch.n_step_return + batch.discount * value)

    def loss(self, net, batch):
        values, taken = net.q_values(batch), net.q.actions.flat(batch.action)
        penalty = conservative_penalty(values, taken, net.q.actions.legal(batch.mask))
        return {
            "q": 0.5 * jnp.square(select(values, taken) - batch.value_target),
            "conservative": self.alpha * penalty,
            "cloning": -net.clone(net.features(batch), batch.mask).log_prob(batch.action),
        }

    def phases(self):
        def polyak(net, _):
            return net.update_target(self.tau)

        return [Phase("main", ["encoder", "q", "clone"], self.loss, self.adam(), after=polyak)]


if __name__ == "__main__":
    teacher = up.train("dqn", "CartPole-v1").policy
    data = up.collect(teacher, "CartPole-v1", episodes=20, sample=True)
    run = up.train(DiscreteCQL(hidden=(64, 64)), data, steps=5_000)
    print(up.evaluate(run.policy, "CartPole-v1").mean)
