"""REINFORCE (Williams 1992) as a custom on-policy agent."""

import jax

import upslope as up
from upslope import rules
from upslope.agent import Encoder, Networks, OnPolicy, Phase, PolicyHead, gae, register, standardize


@register("reinforce")
class Reinforce(OnPolicy):
    """The policy gradient on returns to go, with no critic."""

    learning_rate: float = 1e-2

    def networks(self, spaces, key):
        encoder_key, actor_key = jax.random.split(key)
        encoder = Encoder(self, spaces).init(encoder_key)
        actor = PolicyHead(spaces.action, self.layers(encoder.size)).init(actor_key)
        return Networks(encoder=encoder, actor=actor)

    def act(self, net, step, key):
        policy = net.policy(step)
        return policy.mode() if key is None else policy.sample(key), {}

    def prepare(self, net, batch, key):
        # With no critic the TD errors are the rewards, and GAE with a lambda of 1 is their return.
        returns = gae(batch.scaled_reward, batch.discount, batch.ended, 1.0)
        return batch.add(advantage=standardize(returns))

    def loss(self, net, batch):
        return {"policy": -batch.advantage * net.policy(batch).log_prob(batch.action)}

    def phases(self):
        return [Phase("main", ["encoder", "actor"], self.loss, rules.adam(self.learning_rate))]


if __name__ == "__main__":
    run = up.train(Reinforce(num_envs=8, rollout_steps=500), "CartPole-v1", steps=400_000)
    print(up.evaluate(run.policy, "CartPole-v1").mean)
