"""Limits on memory and cores, from stand-ins for the kernel's files."""

import pytest

import upslope as up
from tests.support import drive, probes, processes
from upslope.core import machine
from upslope.registry import ONLINE_AGENTS

LAYOUTS = {
    "0::/slurm/job_7/step_0": {
        "slurm/job_7/memory.max": "1000000",
        "slurm/job_7/step_0/memory.max": "max",
        "slurm/cpu.max": "50000 100000",
        "cpu.max": "max 100000",
    },
    "4:memory:/slurm/job_7\n3:cpu,cpuacct:/slurm/job_7": {
        "memory/slurm/memory.limit_in_bytes": "1000000",
        "cpu,cpuacct/slurm/job_7/cpu.cfs_quota_us": "100000",
        "cpu,cpuacct/slurm/job_7/cpu.cfs_period_us": "100000",
        "cpu,cpuacct/cpu.cfs_quota_us": "-1",
        "cpu,cpuacct/cpu.cfs_period_us": "100000",
    },
}


@pytest.mark.parametrize("membership", LAYOUTS, ids=["version 2", "version 1"])
def test_the_limits_of_any_enclosing_cgroup_hold(membership, tmp_path, monkeypatch):
    for name, text in {"membership": membership, **LAYOUTS[membership]}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    assert (machine.usable_bytes(), machine.usable_cores()) == (10**6, 1)


def test_a_network_too_large_for_memory_is_refused_before_anything_is_written(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("upslope.training.memory_check.usable_bytes", lambda: 2e9)
    with pytest.raises(up.UpslopeError, match=r"these networks needs about .* Lower hidden"):
        drive.train(up.PPO(hidden=(8_192, 8_192)), probes.Constant, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


X64 = """
import sys
from tests.support import drive, probes
from upslope.registry import ONLINE_AGENTS
for name in sys.argv[1:]:
    small = {x: y for x, y in drive.SMALL.items() if x in ONLINE_AGENTS[name].values()}
    small |= {"num_envs": 10, "prioritized": True} if name == "dqn" else {"num_envs": None}
    kind = "boxes" if name in ("ddpg", "td3", "sac", "dice-sac") else "choices"
    for env in (probes.JaxTrack, probes.Track)[: len(sys.argv) // 2]:
        drive.train(ONLINE_AGENTS[name].changed(**small).without_unused(), probes.fitted(env, kind))
"""


@pytest.mark.integration
@pytest.mark.parametrize("names", drive.quick_only(["dqn", " ".join(ONLINE_AGENTS)], "dqn"))
def test_agents_train_in_64_bit_mode(names, monkeypatch):
    monkeypatch.setenv("JAX_ENABLE_X64", "1")
    assert processes.finish(processes.python("-c", X64, *names.split())) == ""


def test_the_command_prints_into_a_pipe_with_few_characters(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    assert "pqn" in processes.finish(processes.python("-m", "upslope", "list", encoding="cp1252"))
