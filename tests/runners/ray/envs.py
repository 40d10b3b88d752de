"""Environments that say where they run, or that break there. They leave their marks in a folder."""

import os
import signal
import time
from pathlib import Path

from tests.support import probes


class InTraining:
    """Tells the steps of a run from those of the probe before it, whose seeds are 0 and 1."""

    def reset(self, *, seed=None, options=None):
        self.is_training = self.is_training if seed is None else seed > 1
        return super().reset(seed=seed)


class Logged(InTraining, probes.Lottery):
    """Adds a byte to its process's file at each step."""

    def __init__(self, folder, seconds=0):
        super().__init__()
        self.folder, self.seconds = Path(folder), seconds

    def step(self, action):
        if self.is_training:
            with (self.folder / f"{os.getpid()}.steps").open("ab") as file:
                file.write(b"01"[action : action + 1])
        time.sleep(self.seconds)
        *result, _ = super().step(action)
        return *result, {"is_on_cpu": os.environ.get("JAX_PLATFORMS") == "cpu"}


def steps_by_process(folder):
    return {int(x.stem): x.stat().st_size for x in Path(folder).glob("*.steps")}


class KilledOnce(InTraining, probes.Constant):
    """One process is killed in the middle of a rollout, in which it has paid 1,000 a step."""

    def __init__(self, folder, rollout_steps):
        super().__init__()
        self.mark, self.steps, self.start = Path(folder) / "killed", 0, rollout_steps
        self.is_doomed = False

    def pay(self, action):
        self.steps += self.is_training
        if self.steps == self.start + 1:
            try:
                self.mark.touch(exist_ok=False)
                self.is_doomed = True
            except FileExistsError:
                pass
        if self.is_doomed and self.steps == self.start + 8:
            os.kill(os.getpid(), signal.SIGKILL)
        return 1_000.0 if self.is_doomed else 1.0


class Raising(probes.Constant):
    def pay(self, action):
        raise ValueError("the valve is stuck")


class Crashing(probes.Constant):
    def pay(self, action):
        os.kill(os.getpid(), signal.SIGKILL)


class FarFromZero(probes.Lottery):
    def observe(self):
        return super().observe() + 1_000
