"""Whole episodes of a policy or of a plain function."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from upslope.core.errors import CrashError, UpslopeError, UpslopeWarning
from upslope.core.transitions import TimeStep
from upslope.core.validation import InvalidFlags, Validator, check_values
from upslope.envs.episodes import EpisodeRounds
from upslope.envs.observed import Watch
from upslope.envs.spec import EnvSpec
from upslope.inference.evaluation import (
    EvalOptions,
    Evaluation,
    PlayedEpisode,
    by_agent,
    evaluation_of,
)
from upslope.inference.players import Controller, Player, Trace, player_for
from upslope.inference.policy_data import PolicyData
from upslope.runners.base import Abandoned

ENDLESS_STEPS = 10_000
"""Where episodes that show no sign of ending are truncated."""
PATIENCE = 10
"""An episode is first played at least this many times longer, to see that it does not end."""


class Evaluator:
    """Plays policies on an environment, which it keeps open between them."""

    def __init__(
        self,
        env_spec: EnvSpec,
        options: EvalOptions,
        max_envs: int | None = None,
        watch: Watch | None = None,
    ) -> None:
        self._env_spec, self._options = env_spec, options
        self._episodes = EpisodeRounds(env_spec, max_envs or options.episodes, watch)
        self._validator = Validator(env_spec.spaces)
        self._longest, self._is_patient = 0.0, True
        self.has_cut = False
        """Whether an episode has shown no sign of ending."""
        self.steps = 0
        """The environment steps taken so far."""

    def play(
        self,
        policy: PolicyData | Controller | None,
        seed: int,
        stopping: Callable[[], bool] = lambda: False,
        *,
        most_steps: float = math.inf,
        restarts: int = 0,
        traces: bool = False,
    ) -> Evaluation:
        """The episodes of a seed, or as many as fit. One that crashes gives way to a later one."""
        size, wanted = self._episodes.size, self._options.episodes
        spaces, last_step = self._env_spec.spaces, self.steps + most_steps
        player = player_for(policy, self._episodes, spaces.action, seed, self._options.sample)
        if isinstance(policy, PolicyData):
            self._longest = max(self._longest, policy.metadata.episode_steps)
        self._is_patient = bool(self._longest) or not self.has_cut  # Another policy may end them.
        played: list[PlayedEpisode] = []
        dropped, trace = 0, Trace(spaces)
        while len(played) < wanted:
            if played and self.steps + np.mean([x.length for x in played]) > last_step:
                break
            try:
                timestep = self._episodes.begin(seed, len(played) + dropped, wanted + dropped)
                playing = np.arange(size) < wanted - len(played)
                traced = trace if traces and not played else None
                ended = self._play_round(player, timestep, playing, last_step, stopping, traced)
                played += ended
            except CrashError:
                if dropped >= restarts * size:
                    raise
                dropped += size
                self._episodes.replace()
            else:
                if not ended:
                    break
        result = evaluation_of(played, self._options.costs, trace.series())
        return by_agent(result, self._env_spec.game) if self._env_spec.game else result

    def require_masks(self, trained: PolicyData) -> None:
        """Raise if the policy was trained with action masks and the environment gave none."""
        if trained.metadata.saw_masks and not self._episodes.batch.masks.was_given:
            raise UpslopeError(
                "This policy was trained with action masks, and this environment gave none. If "
                "every action is legal, give it an action_masks() method that returns True."
            )

    def close(self) -> None:
        """Release the environments. Playing again makes new ones."""
        self._episodes.close()

    def _play_round(
        self,
        player: Player,
        timestep: TimeStep,
        playing: Any,
        last_step: float,
        stopping: Callable[[], bool],
        trace: Trace | None,
    ) -> list[PlayedEpisode]:
        """One episode for each playing environment; none if steps run out."""
        wanted, keys = np.flatnonzero(playing).tolist(), self._options.costs
        at_cap = sums = np.zeros((2 + len(keys), len(playing)))  # Lengths, returns and costs.
        (cap, patience), infos = self._caps(), dict[int, dict[str, float]]()
        for made in range(1, patience + 1):
            if stopping():
                raise Abandoned
            if self.steps + playing.sum() > last_step:
                return []
            check_playing(self._validator.in_timestep(timestep), playing, sums[0])
            action, obs = player(timestep, playing), timestep.obs
            step_result, timestep, ended, *_ = self._episodes.batch.step(action, keys)
            if trace and playing[0] and made <= cap:
                trace.add(obs, action, step_result.reward)
            self.steps += int(playing.sum())
            terms = [playing, step_result.reward, *(step_result.info[key] for key in keys)]
            sums = sums + np.where(playing, terms, 0)
            check_playing(self._validator.in_step_result(step_result), playing, sums[0])
            infos |= {i: numbers for i, numbers in ended.items() if playing[i]}
            playing = playing & ~(step_result.terminated | step_result.truncated)
            if made == cap:
                at_cap = sums
                infos |= {i: self._episodes.last_numbers(i) for i in wanted if playing[i]}
            if not playing.any():
                break
        self._longest = max(self._longest, sums[0].max(where=~playing, initial=0))
        if playing.any():
            self._note_cut(cap)
            sums = np.where(playing, at_cap, sums)
        return [PlayedEpisode(sums[1, i], int(sums[0, i]), infos[i], sums[2:, i]) for i in wanted]

    def _caps(self) -> tuple[int, int]:
        """The steps that count of an episode that does not end, and those played to be sure."""
        if given := self._options.max_episode_steps:
            return given, given
        cap = int(max(ENDLESS_STEPS, 2 * self._longest, self._env_spec.time_limit or 0))
        return cap, cap * (max(PATIENCE, self._options.episodes) if self._is_patient else 1)

    def _note_cut(self, cap: int) -> None:
        if not (self.has_cut or self._options.max_episode_steps):
            warnings.warn(
                f"An evaluation episode had not ended after {self._caps()[1]:,} steps, so such "
                f"episodes are cut after {cap:,} steps. Give the environment a time limit, or set "
                "max_episode_steps.",
                UpslopeWarning,
                stacklevel=6,
            )
        self.has_cut, self._is_patient = True, False


def check_playing(flaws: InvalidFlags, playing: Any, steps: Any) -> None:
    """Raise for an invalid value in any environment that is still playing."""
    found = {name: (flags.T & playing).T for name, flags in flaws.items() if flags.any()}
    check_values(found, steps)
