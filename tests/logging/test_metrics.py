import numpy as np
import pytest

from tests.support import drive, probes
from upslope.runners import compiled
from upslope.runners.profiling import Profiler


@pytest.mark.integration
@pytest.mark.parametrize("env", [probes.Track, probes.JaxTrack])
def test_rows_hold_every_metric(env, monkeypatch):
    monkeypatch.setattr(compiled, "_PROFILE_AFTER_SECONDS", 0)
    run = drive.train(drive.small(max_grad_norm=0.01), env, steps=100)
    assert run.steps == 128
    row = run.history[-1]
    assert row.keys() == {
        *("seed", "steps", "info/place", "schedule/learning_rate", "value/explained_variance"),
        *(f"episode/{name}" for name in ("count", "length", "return", "return_std")),
        *(f"loss/{name}" for name in ("entropy", "policy", "value")),
        *(f"main/{name}" for name in ("grad_norm", "clipped_grad_norm", "clipped_share")),
        *(f"policy/{name}" for name in ("entropy", "kl", "clipped_share")),
        *(f"time/{name}_seconds" for name in ("env", "act", "learn", "compile", "total")),
        "time/steps_per_second",
    }
    assert row["main/grad_norm"] > row["main/clipped_grad_norm"] == pytest.approx(0.01)
    assert min(row["time/env_seconds"], row["time/act_seconds"]) > 0


def test_a_short_compiled_run_has_a_speed_and_compiles_no_timing_program(monkeypatch):
    monkeypatch.delattr(Profiler, "measure")
    row = drive.train(drive.small(max_grad_norm=0.01), probes.JaxTrack, steps=100).history[-1]
    times = {name.removeprefix("time/") for name in row if name.startswith("time/")}
    assert times == {"compile_seconds", "total_seconds", "steps_per_second"}


def test_episode_metrics_are_raw_and_taken_at_the_end():
    returns = []

    class Reporting(probes.Lottery):
        def reset(self, **options):
            self.total = 0
            return super().reset(**options)

        def step(self, action):
            obs, reward, terminated, truncated, _ = super().step(action)
            self.total += 1_000 * reward
            returns.extend(
                [self.total] * (truncated and self.np_random_seed > 1)
            )  # Not the probe's.
            info = {"total": np.float32(self.total), "name": "x", "bad": np.nan, "ok": True}
            return obs, 1_000 * reward, terminated, truncated, info

    (row,) = drive.train(drive.small(), Reporting, steps=64, env_workers=0).history
    assert row["episode/count"] == len(returns)
    assert row["episode/return"] == row["info/total"] == pytest.approx(np.mean(returns))
    assert row["episode/return_std"] == pytest.approx(np.std(returns))
    assert [name for name in row if name.startswith("info/")] == ["info/ok", "info/total"]
