"""Two nodes in two network namespaces, joined by a cable that is then pulled."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import upslope as up
from tests.support import drive, processes

pytestmark = pytest.mark.ray

HEAD, OTHER = "10.7.7.1", "10.7.7.2"
ADDRESS = f"{HEAD}:6390"
RAY = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=1"]
QUICK_VERDICTS = {  # Ray would take over a minute to give up on a node.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "2000",
    "RAY_health_check_failure_threshold": "3",
}
ENVIRONMENT = """
import os
from neighbour import Lottery

class Where(Lottery):
    def step(self, action):
        return *super().step(action)[:4], {"is_far": os.environ.get("NODE") == "far"}
"""


@pytest.fixture
def cluster(tmp_path):
    """Gives a folder that the far node cannot see."""
    private = tmp_path / "private"
    private.mkdir()
    with contextlib.ExitStack() as stack:
        logs = stack.enter_context(tempfile.TemporaryDirectory())  # Sockets need a short path.

        def start(*command, **variables):
            environment = {**os.environ, **QUICK_VERDICTS, **variables}
            process = subprocess.Popen(
                command, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True
            )
            stack.enter_context(process)
            stack.callback(os.killpg, process.pid, signal.SIGKILL)
            return process

        def await_ready(node):
            assert any("Ray runtime started" in line for line in node.stdout)

        far = start(
            *("unshare", "--net", "--mount", "sh", "-ec"),
            'mount -t tmpfs none "$0"; echo; until ip link show far >/dev/null 2>&1; do sleep 0.1; '
            f"done; ip address add {OTHER}/24 dev far; ip link set far up; ip link set lo up; "
            'until [ -e "$0.go" ]; do sleep 0.1; done; exec "$@"',
            *(private, *RAY, f"--address={ADDRESS}", f"--node-ip-address={OTHER}"),
            NODE="far",
            PYTHONUNBUFFERED="1",
        )
        far.stdout.readline()
        cable = f"link add near type veth peer far netns {far.pid}\n"
        cable += f"address add {HEAD}/24 dev near\nlink set near up\nroute add default dev near\n"
        subprocess.run(["ip", "-batch", "-"], input=cable, text=True, check=True)
        stack.callback(subprocess.run, ["ip", "link", "delete", "near"], capture_output=True)
        head = [f"--node-ip-address={HEAD}", "--port=6390", f"--temp-dir={logs}"]
        await_ready(start(*RAY, "--head", "--include-dashboard=false", *head, PYTHONUNBUFFERED="1"))
        Path(f"{private}.go").touch()
        await_ready(far)
        yield private


@pytest.mark.slow
def test_the_address_auto_finds_this_machines_cluster(cluster):
    def on_two_nodes(row):
        assert len(sys.modules["ray"].nodes()) == 2

    runner = up.Ray(2, "auto")
    assert drive.train(drive.small(), "CartPole-v1", runner=runner, callback=on_two_nodes).steps


@pytest.mark.parametrize("name", drive.quick_only(["PPO", "IMPALA"], "PPO"))
def test_a_run_outlives_a_node_that_got_its_environment_from_a_file(name, cluster, monkeypatch):
    source = (processes.ROOT / "tests" / "support" / "probes.py").read_text()
    (cluster / "neighbour.py").write_text(source.replace("from tests.", "# "))
    (cluster / "where.py").write_text(ENVIRONMENT)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "neighbour", raising=False)
    shares = []

    def watch(row):
        shares.append(row["info/is_far"])
        if len(shares) == 5:
            subprocess.run(["ip", "link", "set", "near", "down"], check=True)

    agent, env = drive.small(getattr(up, name), gamma=0.5), f"{cluster}/where.py:Where"
    steps = 64 * (300 if name == "PPO" else 8_000)
    with pytest.warns(up.UpslopeWarning, match="was lost"):
        run = drive.train(agent, env, steps=steps, runner=up.Ray(2, ADDRESS), callback=watch)
    assert 0.2 < shares[3] < 0.8
    assert shares[-1] == 0
    assert run.steps == steps
    assert [run.policy.act([x]) for x in (-1, 1)] == [0, 1]
