"""One measurement of one library, in a process of its own. Its arguments are JOB LIBRARY SEED.

Each library runs in its own virtual environment, so imports stay inside the functions. The result
is the last line of standard output, as JSON.
"""

import importlib
import json
import sys

MODULES = (
    "speed.on_policy",
    "speed.off_policy",
    "speed.growth",
    "speed.accelerator_jobs",
    "speed.offline",
    "speed.simulators",
    "speed.ray_jobs",
    "scores.unscaled",
    "scores.unseen",
    "scores.few_steps",
)

if __name__ == "__main__":
    job, library, seed = sys.argv[1:]
    modules = (importlib.import_module(f"benchmarks.{name}") for name in MODULES)
    jobs = next(module.JOBS for module in modules if job in module.JOBS)
    print(json.dumps(jobs[job](library, int(seed))))
