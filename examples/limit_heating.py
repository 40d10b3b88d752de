"""Heat an office cheaply, with at most half a cold hour a week and no penalty to guess."""

import upslope as up
from examples.simulators.heating import Heating, thermostat

limit = up.CostLimit("cost", 0.5)
run = up.train(up.PPO(gamma=0.95), Heating, steps=99_000, env_kwargs={"penalty": 0}, addons=[limit])

test = {"env_kwargs": {"penalty": 0}, "reset_options": {"period": "test"}}
today, result = (up.evaluate(x, Heating, **test) for x in (thermostat, run.policy))
for name in ("euros", "cold_hours"):
    print(f"{name}: {result.info[name].mean():.2f}, beside {today.info[name].mean():.2f} today")
up.report(run, "heating.html", baselines={"thermostat": today}, title="Heating, test year")
up.export(run.policy, "heating.onnx")
