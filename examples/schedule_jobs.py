"""Learn to schedule 5 to 10 jobs, and face a dispatching rule on 16 to 20."""

import upslope as up
from examples.simulators.scheduling import Jobs, dispatching_rule

agent = up.PPO(sets=[up.Set("jobs", valid="action_mask", action=True)])
run = up.train(agent, Jobs, steps=60_000)

rule = up.evaluate(dispatching_rule, Jobs, env_kwargs={"jobs": (16, 20)})
result = up.evaluate(run.policy, Jobs, env_kwargs={"jobs": (16, 20)})
print(f"The policy returns {result.mean:.2f}, and the rule {rule.mean:.2f}.")
up.report(run, "jobs.html", baselines={"dispatching rule": rule})
up.export(run.policy, "jobs.onnx")
