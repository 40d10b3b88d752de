"""Runs that start a Ray of their own, watched from outside."""

import os
import signal
import socket
import subprocess
import time
import uuid
from pathlib import Path

import pytest

import upslope as up
from tests.support import drive, processes
from upslope.io.run_folder import RunFolder

pytestmark = pytest.mark.ray


def marked(mark):
    """The living processes whose working directory is this folder, as a driver's children's is."""
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        try:
            found += [int(link.parent.name)] * (link.readlink() == mark)
        except OSError:
            continue
    return found


def start(folder, *flags, **variables):
    """Training through the command line, once it has saved some progress."""
    command = ["-m", "upslope", "train", "impala", "CartPole-v1", "--steps", "1e7", "--out", "run"]
    command += ["--compiled", "false", "--checkpoint-every", "1000", "--eval-every", "none", *flags]
    environment = {**os.environ, "HOME": str(folder), **variables}
    environment.pop("RAY_AUTH_TOKEN", None)  # As on a machine that has never run Ray.
    driver = processes.python(*command, cwd=folder, env=environment)
    metrics = folder / "run" / "seed-0" / "metrics.jsonl"
    processes.wait_until(lambda: driver.poll() or (metrics.exists() and metrics.stat().st_size))
    assert driver.poll() is None, driver.communicate()
    time.sleep(1)
    return driver


def listening():
    tables = subprocess.run(["ss", "-Hltun"], capture_output=True, text=True, check=True).stdout
    return {line.split()[4].rpartition(":")[0] for line in tables.splitlines()}


@pytest.fixture
def proxy():
    """A route, so that Ray has another address to choose, and a server that sees its requests."""
    name = f"u{uuid.uuid4().hex[:8]}"
    setup = f"link add {name} type veth peer {name}b\naddress add 10.9.9.1/24 dev {name}\n"
    setup += f"link set {name} up\nlink set {name}b up\nroute add default via 10.9.9.2\n"
    subprocess.run(["ip", "-batch", "-"], input=setup, text=True, check=True)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(0.1)
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        yield server, {"http_proxy": url, "no_proxy": "127.0.0.1,localhost,10.9.9.1"}
    subprocess.run(["ip", "link", "delete", name], check=True)


def test_a_local_ray_stays_on_loopback_and_dies_with_a_killed_driver_which_resumes(tmp_path, proxy):
    server, variables = proxy
    driver = start(tmp_path, "--ray-workers", "2", RAY_USAGE_STATS_ENABLED="1", **variables)
    assert listening() <= {"127.0.0.1", "[::1]", "[::ffff:127.0.0.1]"}
    with pytest.raises(TimeoutError):
        server.accept()
    assert len(marked(tmp_path)) > 4
    driver.kill()
    driver.communicate()
    processes.wait_until(lambda: not marked(tmp_path), 10)

    assert RunFolder(tmp_path / "run").resume_hint().endswith("--ray-workers 2")
    saved = up.load(tmp_path / "run")
    steps = drive.parts_of(saved).metadata.steps
    run = drive.resume(tmp_path / "run", steps=steps + 2_048)
    assert run.steps == steps + 2_048 > 2_048
    assert not drive.same_weights(saved, run.policy)


@pytest.mark.slow
def test_rays_own_defaults_would_fail_that_check(tmp_path, proxy):
    server, variables = proxy
    program = "import ray; ray.init('local', include_dashboard=False); print(flush=True); input()"
    environment = {**os.environ, **variables, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
    driver = processes.python("-c", program, cwd=tmp_path, env=environment, stdin=subprocess.PIPE)
    driver.stdout.readline()
    addresses = listening()
    server.settimeout(20)
    server.accept()[0].close()
    driver.communicate("\n")
    assert not addresses <= {"127.0.0.1", "[::1]", "[::ffff:127.0.0.1]"}


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_run_and_leaves_no_process(tmp_path, number):
    driver = start(tmp_path, "--ray-workers", "1")
    driver.send_signal(number)
    assert "Saved at step" in driver.communicate(timeout=60)[1]
    processes.wait_until(lambda: not marked(tmp_path), 10)


@pytest.mark.parametrize("kind", drive.quick_only(["closed", "silent", "no route"], "closed"))
def test_an_unreachable_address_is_named_within_30_seconds(kind, tmp_path):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if kind == "silent":
            server.listen()
        address = f"{'10.9.8.7' if kind == 'no route' else '127.0.0.1'}:{server.getsockname()[1]}"
        started = time.monotonic()
        with pytest.raises(up.UpslopeError, match=f"Cannot reach a Ray cluster at {address}"):
            drive.train(drive.small(), "CartPole-v1", runner=up.Ray(2, address), out=tmp_path)
    assert time.monotonic() - started < 30
    assert not (tmp_path / "config.yaml").exists()
