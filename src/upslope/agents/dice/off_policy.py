"""A member of a SAC team, which draws from everyone's replay."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from upslope.agents.dice.switches import Switches
from upslope.agents.off_policy import Rows, Scales, Snapshot
from upslope.agents.replayed import adam
from upslope.agents.sac import SAC, SoftActorCritic
from upslope.agents.storage import Sample
from upslope.core.interfaces import Hyperparameters, Metrics, Params
from upslope.core.spaces import Spaces, Tree
from upslope.core.transitions import TimeStep
from upslope.learning.algorithm import Model
from upslope.learning.phases import Batch, Phase
from upslope.learning.replaying import ReplayAgent
from upslope.learning.team import member_index, member_key, team_size
from upslope.maths.td import td_loss
from upslope.nets.soft import Candidates
from upslope.replay.buffer import ReplayBuffer, ReplayState
from upslope.rules.rule import Losses


def sac_member(base: SAC, team: Switches, size: int, spaces: Spaces) -> ReplayAgent:
    """One member's algorithm in the replay feed, whose streams are the members' buffers."""
    feed = base.with_replay(TeamedSoftActorCritic(base, team, spaces), spaces)
    sources = {"all": size, "others": size - 1, "none": 1}[team.share]
    pace = feed.pace._replace(batch_size=base.batch_size // sources * sources)
    return dataclasses.replace(feed, store=TeamStore(feed.store.ring, False, team), pace=pace)


@dataclass(frozen=True)
class TeamStore(ReplayBuffer):
    """Fills a batch with equal shares from the buffers that a member learns from."""

    team: Switches

    def draw(
        self,
        replay: ReplayState,
        key: Array,
        shape: tuple[int, ...],
        hyperparameters: Hyperparameters,
    ) -> tuple[Array, Array]:
        """Anchors, and importance weights of 1."""
        del hyperparameters
        size, share = team_size(), self.team.share
        turns = jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
        if share == "all":
            owners = turns % size
        else:
            owners = (member_index() + (1 + turns % (size - 1) if share == "others" else 0)) % size
        key = key if share == "all" and self.team.same_batch else member_key(key)
        indices = self.ring.draw(replay.slots, key, shape, owners, size)
        return indices, jnp.ones(shape, jnp.float32)


class Diverse(NamedTuple):
    """What a team adds to SAC's rows."""

    reward: Array
    target: Array


class TeamedSoftActorCritic(SoftActorCritic):
    """SAC with critics of the diversity reward, which the actor climbs beside those of the task."""

    def __init__(self, base: SAC, team: Switches, spaces: Spaces) -> None:
        super().__init__(base, spaces)
        self._team = team
        count = (team.diversity_critics or 1) * team.diversity
        self._judges = tuple(f"diversity_critic_{number + 1}" for number in range(count))
        self.followed += self._judges + ("actor",) * (team.diversity and team.delay)

    def init_heads(self, key: Array, hyperparameters: Hyperparameters) -> Params:
        """SAC's groups, and the diversity critics."""
        judges = {
            name: self.form.critic.init(jax.random.fold_in(key, i))
            for i, name in enumerate(self._judges)
        }
        return super().init_heads(key, hyperparameters) | judges

    def choose(
        self, snapshot: Snapshot, features: Array, timestep: TimeStep, noise: Any, key: Array | None
    ) -> tuple[Tree, Any]:
        """As in SAC, but for the first `random_members` warm-up never ends."""
        at_random = snapshot.scales.at_random | (member_index() < self._team.random_members)
        snapshot = snapshot._replace(scales=snapshot.scales._replace(at_random=at_random))
        return super().choose(snapshot, features, timestep, noise, key)

    def intent(self, snapshot: Snapshot, carry: Any, timestep: TimeStep) -> Array:
        """The squashed means, or the probabilities."""
        senses = self.encoder.sense(timestep, carry)
        return self._intent(snapshot.scales, senses, timestep.mask, snapshot.params)

    def aimed(
        self,
        model: Model,
        sample: Sample,
        batch: Batch,
        hyperparameters: Hyperparameters,
        key: Array,
    ) -> Rows:
        """SAC's targets, and one-step targets of the diversity reward."""
        (params, scales), key = model, member_key(key)
        rows = super().aimed(model, sample, batch, hyperparameters, key)
        if not self._judges:
            return rows
        intent = functools.partial(self._intent, scales, rows.senses, rows.mask)
        rewards = self._team.reward(intent, params, own_past=False)
        if self.return_steps > 1:  # The rewards of the states in between are not known.
            sample = sample._replace(
                sequence=self.encoder.successor(rows.senses, rows.action, rows.step_result),
                later_mask=rows.step_result.next_mask,
                discounts=jnp.where(rows.step_result.terminated, 0, hyperparameters["gamma"]),
            )
        later = self._worth(params, params["target"], *self.later(model, sample, key))
        return rows._replace(extra=Diverse(rewards, rewards + sample.discounts * later))

    def actor_losses(self, params: Params, features: Array, candidates: Candidates) -> Losses:
        """The task's and that of diversity, at the same draw."""
        losses = super().actor_losses(params, features, candidates)
        if self._judges:
            losses["diversity_policy"] = -self._worth(params, params, features, candidates)
        return losses

    def phases(self, statistics: Scales, hyperparameters: Hyperparameters) -> list[Phase]:
        """SAC's phases, with "diversity_critic" ahead of the actor's."""

        def regression(params: Params, batch: Batch) -> tuple[Losses, Metrics]:
            features, rows = self.features(statistics, params, batch), batch.rows
            losses = {
                f"diversity_q{number}": td_loss(
                    self.value(params[name], features, rows.action) - rows.extra.target, None
                )
                for number, name in enumerate(self._judges, 1)
            }
            return losses, {"team/diversity_reward": rows.extra.reward}

        critic, actor, temperature = super().phases(statistics, hyperparameters)
        if not self._judges:
            return [critic, actor, temperature]
        judging = Phase(
            name="diversity_critic",
            groups=self._judges,
            losses=regression,
            rule=adam(hyperparameters, per_group=True),
        )
        rule = self._team.fused(actor.rule, ["diversity_policy"], ["actor"])
        return [critic, judging, dataclasses.replace(actor, rule=rule), temperature]

    def _intent(self, scales: Scales, senses: Any, mask: Array, params: Params) -> Array:
        features = self.encoder.step(params["encoder"], scales.inputs, senses, jnp.zeros(0))[0]
        intent: Array = self.form.summary(self.form.policy(params["actor"], features, mask))
        return intent

    def _worth(
        self, params: Params, critics: Params, features: Array, candidates: Candidates
    ) -> Array:
        temperature = jnp.exp(params["temperature"]) if self._team.diversity_entropy else 0
        judges = [critics[name] for name in self._judges]
        return self.soft_value(judges, temperature, features, candidates)
