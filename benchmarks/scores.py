"""Each classic-control preset over five seeds, scored on Gymnasium's own environment."""

from speed import spread

import upslope as up
from upslope.envs.classic import TWINS
from upslope.runs.presets import PRESETS

if __name__ == "__main__":
    for agent, env in (pair for pair in PRESETS if pair[1] in TWINS):
        run = up.train(agent, env, seeds=5, progress=False)
        returns = [up.evaluate(policy, env, episodes=100).mean for policy in run.policies]
        print(f"{agent} on {env}, {run.steps:,} steps: {spread(returns, 0)}", flush=True)
