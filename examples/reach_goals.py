"""Reach goals from a sparse reward, with a curriculum and a critic that sees the motors' gains."""

import upslope as up
from examples.simulators.reach import Reach


def curriculum(row):
    row.envs.set_attr("difficulty", min(1, 0.3 + row["steps"] / 5_000))


agent = up.SAC(gamma=0.95, updates_per_step=1, critic_only=["gains"])
training = {"env_kwargs": {"privileged": True}, "callback": curriculum}
run = up.train(agent, Reach, steps=16_000, addons=[up.Hindsight()], **training)

result = up.evaluate(run.policy, Reach, env_kwargs={})  # This one does not show the gains.
print(f"The policy ends {result.info['is_success'].mean():.0%} of its episodes on the goal.")
up.export(run.policy, "reach.onnx")
