"""Each seed's policy with the best evaluation."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from upslope.inference.policy import Policy, parts_of
from upslope.inference.policy_data import PolicyData, PolicyMetadata
from upslope.io import serialization
from upslope.io.run_folder import BEST, RunFolder
from upslope.logging.metrics import Row


class BestPolicies(dict[int, Policy]):
    """By seed. Only a policy whose evaluation is within the cost `limits` counts."""

    def __init__(self, limits: Mapping[str, float], folder: RunFolder | None) -> None:
        super().__init__()
        self._limits, self._folder = limits, folder

    def offer(self, trained: PolicyData, result: Row) -> None:
        """Keep a policy if it is the best. A score on fewer episodes cannot be compared."""
        best, score = self.get(trained.metadata.seed), result.get("eval/return")
        if score is None or not self._is_within_limits(result):
            return
        if not best or (
            "eval/episodes" not in result and score >= parts_of(best).metadata.eval_return
        ):
            self._keep(trained, eval_return=score)

    def rescore(self, now: PolicyMetadata, score: Callable[[PolicyData], Row]) -> int:
        """Evaluate the best policy again if the environment has changed. Returns the steps used."""
        if now.seed not in self:
            return 0
        best = parts_of(self[now.seed])
        arguments = [serialization.record(x.env_kwargs) for x in (best.metadata, now)]
        if arguments[0] == arguments[1] and serialization.is_same_env(best.metadata.env, now.env):
            return 0
        if "eval/return" in (result := score(best)):
            points = (
                result["eval/return"] if self._is_within_limits(result) else -sys.float_info.max
            )
            self._keep(best, env=now.env, env_kwargs=now.env_kwargs, eval_return=points)
        return int(result["eval/steps"])

    def _is_within_limits(self, result: Row) -> bool:
        return all(result[f"eval/cost/{key}"] <= limit for key, limit in self._limits.items())

    def _keep(self, trained: PolicyData, **metadata: Any) -> None:
        seed = trained.metadata.seed
        self[seed] = Policy(trained._replace(metadata=trained.metadata._replace(**metadata)))
        if self._folder:
            self[seed].save(self._folder.file(seed, BEST))
