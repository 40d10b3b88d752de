"""Each seed's policy with the best evaluation."""

from collections.abc import Callable, Mapping
from typing import Any

from upslope.inference.policy import Policy, parts_of
from upslope.inference.policy_data import PolicyData, PolicyMetadata
from upslope.io import serialization
from upslope.io.run_folder import BEST, RunFolder
from upslope.logging.metrics import Row


class BestPolicies(dict[int, Policy]):
    """The best policy by seed. Only one whose evaluation is within the cost `limits` counts."""

    def __init__(
        self, limits: Mapping[str, float], folder: RunFolder | None, *, is_stale: bool
    ) -> None:
        super().__init__()
        self._is_stale, self._rescored = is_stale, set[int]()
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
        is_stale = self._is_stale and now.seed not in self._rescored
        self._rescored.add(now.seed)
        if now.seed not in self:
            return 0
        best = parts_of(self[now.seed])
        arguments = [serialization.record(x.env_kwargs) for x in (best.metadata, now)]
        is_same = serialization.is_same_env(best.metadata.env, now.env)
        if is_same and arguments[0] == arguments[1] and not is_stale:
            return 0
        if "eval/return" not in (result := score(best)):
            self._rescored.remove(now.seed)
        elif self._is_within_limits(result):
            self._keep(
                best, env=now.env, env_kwargs=now.env_kwargs, eval_return=result["eval/return"]
            )
        else:
            del self[now.seed]
            if self._folder:
                self._folder.file(now.seed, BEST).unlink()
        return int(result["eval/steps"])

    def _is_within_limits(self, result: Row) -> bool:
        return all(result[f"eval/cost/{key}"] <= limit for key, limit in self._limits.items())

    def _keep(self, trained: PolicyData, **metadata: Any) -> None:
        seed = trained.metadata.seed
        self[seed] = Policy(trained._replace(metadata=trained.metadata._replace(**metadata)))
        if self._folder:
            self[seed].save(self._folder.file(seed, BEST))
