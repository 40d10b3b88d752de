"""ReBRAC (Tarasov et al. 2023) as a custom offline agent: TD3 with two cloning penalties.

With `critic_penalty=0` and `actor_penalty=1 / (2.5 * entries of the action)`, the actor's loss is
that of TD3+BC (Fujimoto and Gu 2021).
"""

import jax
import jax.numpy as jnp

import upslope as up
from upslope.agent import (
    BoxActions,
    BoxCritic,
    DeterministicActor,
    Encoder,
    Networks,
    Offline,
    Phase,
    register,
    setting,
)

CRITICS = "critic_1", "critic_2"


@register("rebrac")
class ReBRAC(Offline):
    """For bounded continuous actions."""

    actor_penalty: float = setting(0.1, "Weight of the distance to the logged action.", least=0)
    critic_penalty: float = setting(0.1, "The same, in the critics' target.", least=0)
    target_noise: float = setting(0.2, "Target policy smoothing noise.", least=0)
    tau: float = setting(0.02, "Polyak coefficient of the target networks.", above=0, most=1)

    def networks(self, spaces, key):
        keys = jax.random.split(key, 4)
        encoder, actions = Encoder(self, spaces).init(keys[0]), BoxActions(spaces.action, "ReBRAC")
        layers = self.layers(encoder.size)
        return Networks(
            encoder=encoder,
            actor=DeterministicActor(actions, layers).init(keys[1]),
            critic_1=BoxCritic(actions, layers).init(keys[2]),
            critic_2=BoxCritic(actions, layers).init(keys[3]),
            acting=["actor"],
            target=["encoder", "actor", *CRITICS],
        )

    def act(self, net, step, key):
        return net.policy(step).mode(), {}

    def target(self, reward, discount, next_q, next_action, logged_next_action):
        distance = jnp.square(next_action - logged_next_action).sum(axis=-1)
        return reward + discount * (next_q - self.critic_penalty * distance)

    def prepare(self, net, batch, key):
        policy, features = net.target.policy(batch.next), net.target.features(batch.next)
        noise = self.target_noise * jax.random.normal(key, policy.vector.shape, jnp.float32)
        action = policy.with_noise(noise.clip(-0.5, 0.5))
        q = jnp.minimum(*(net.target[name](features, action) for name in CRITICS))
        actions = map(policy.actions.flat, (action, batch.next_action))
        return batch.add(value_target=self.target(batch.n_step_return, batch.discount, q, *actions))

    def critic_loss(self, net, batch):
        values = {name: net[name](net.features(batch), batch.action) for name in CRITICS}
        return {name: (q - batch.value_target) ** 2 for name, q in values.items()}

    def actor_loss(self, net, batch):
        policy = net.policy(batch)
        q = jnp.minimum(*(net[name](net.features(batch), policy.mode()) for name in CRITICS))
        distance = jnp.square(policy.vector - policy.actions.flat(batch.action)).sum(axis=-1)
        size = jax.lax.stop_gradient(abs(q).mean()) + 1e-6
        return {"policy": -q / size, "cloning": self.actor_penalty * distance}

    def phases(self):
        def polyak(net, _):
            return net.update_target(self.tau)

        return [
            Phase("critic", ["encoder", *CRITICS], self.critic_loss, self.adam()),
            Phase("actor", ["actor"], self.actor_loss, self.adam(), after=polyak),
        ]


if __name__ == "__main__":
    teacher = up.train("sac", "Pendulum-v1").policy
    data = up.collect(teacher, "Pendulum-v1", episodes=50, sample=True)
    run = up.train(ReBRAC(hidden=(64, 64), layer_norm=True), data, steps=10_000)
    print(up.evaluate(run.policy, "Pendulum-v1").mean)
