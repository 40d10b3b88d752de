"""One measurement of one library, in a process of its own: `contenders.py JOB LIBRARY SEED`.

Each library runs in its own virtual environment, so imports stay inside the functions. The result
is the last line of standard output, as JSON.
"""

import importlib
import json
import sys

if __name__ == "__main__":
    job, library, seed = sys.argv[1:]
    modules = "on_policy", "off_policy", "growth", "simulators", "unscaled", "unseen", "ray_jobs"
    jobs = next(x.JOBS for x in map(importlib.import_module, modules) if job in x.JOBS)
    print(json.dumps(jobs[job](library, int(seed))))
