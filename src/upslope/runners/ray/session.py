"""Joining a Ray cluster, or starting one that stays on this machine."""

import contextlib
import logging
import os
import shutil
import signal
import site
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from upslope.core.errors import UpslopeError, UpslopeWarning
from upslope.core.extras import import_extra
from upslope.runners.ray.cleanup import descendants, swept_afterwards
from upslope.runners.ray.config import LOCAL

_CONNECT_SECONDS, _ANSWER_SECONDS = 5, 20
_HOMES = "HOME", "USERPROFILE"  # Python reads the second on Windows.
_TOKEN = Path(".ray", "auth_token")

Variables = Mapping[str, str | None]
"""Values of environment variables, with `None` for one that is unset."""


def import_ray() -> Any:
    """Import Ray, or raise an error with the command that installs it."""
    # Under `uv run`, Ray would upload the working directory and install it again for each worker.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    return import_extra("ray", "ray", "Running on Ray")


@contextlib.contextmanager
def connected(address: str) -> Iterator[Variables]:
    """A connection, and the variables that actors must set. One that is open already stays so."""
    ray = import_ray()
    if ray.is_initialized():
        if address not in (LOCAL, "auto", found := ray.get_runtime_context().gcs_address):
            message = f"This process is connected to Ray at {found}, so {address} is not used."
            warnings.warn(message, UpslopeWarning, stacklevel=2)
        yield {}
        return
    with contextlib.ExitStack() as stack:
        if address == LOCAL:
            home = stack.enter_context(tempfile.TemporaryDirectory())
            others = descendants()
            with _kept_to_this_machine(Path(home)):
                _init(ray, address, include_dashboard=False)
            stack.enter_context(swept_afterwards(descendants() - others, home))
        else:
            _require_answer(address)
            _init(ray, address)
        stack.callback(ray.shutdown)
        yield {name: os.environ.get(name) for name in _HOMES} if address == LOCAL else {}


def set_variables(variables: Variables) -> None:
    """Change this process's environment."""
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _init(ray: Any, address: str, **options: Any) -> None:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with warnings.catch_warnings():  # JAX warns of a fork, but each of Ray's runs a program.
            warnings.filterwarnings("ignore", "os.fork", RuntimeWarning)
            ray.init(address, logging_level=logging.ERROR, **options)
    except Exception as error:
        ray.shutdown()
        raise UpslopeError(
            f"Ray could not be started on this machine: {error}"
            if address == LOCAL
            else f"Cannot join the Ray cluster at {address}: {error}\nThis machine must be one of "
            f"its nodes, as it is after: ray start --address {address}"
        ) from error
    finally:  # Ray's own would exit before the run is saved.
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextlib.contextmanager
def _kept_to_this_machine(home: Path) -> Iterator[None]:
    """What is started meanwhile listens on loopback, and calls no other address.

    Ray asks the clouds' metadata addresses where it runs, even with usage statistics off, unless
    the home folder has a cluster's config. So its processes get a home of their own, which
    holds the user's token too.
    """
    from ray._private import ray_constants

    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with contextlib.suppress(ImportError, OSError, RuntimeError):  # Else Ray makes one in `home`.
        from ray._private.authentication import authentication_token_setup

        authentication_token_setup.ensure_token_if_auth_enabled()
        (home / _TOKEN).parent.mkdir(mode=0o700)
        shutil.copy(Path.home() / _TOKEN, home / _TOKEN)
    variables = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # It applies on Linux too.
        "RAY_USAGE_STATS_ENABLED": "0",
        "PYTHONUSERBASE": site.getuserbase(),
        **dict.fromkeys(_HOMES, str(home)),
    }
    before, was_open = {x: os.environ.get(x) for x in variables}, ray_constants.ENABLE_RAY_CLUSTER
    set_variables(variables)
    ray_constants.ENABLE_RAY_CLUSTER = False  # This process read the variable on importing Ray.
    try:
        yield
    finally:
        set_variables(before)
        ray_constants.ENABLE_RAY_CLUSTER = was_open


def _require_answer(address: str) -> None:
    """`ray.init` retries for minutes and cannot be cut short, so another process asks first."""
    opening = f"Cannot reach a Ray cluster at {address}"
    way_out = f"Give the HOST:PORT that `ray start --head` printed, or {LOCAL} to start one here."
    if address != "auto":
        host, _, port = address.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        except (OSError, UnicodeError) as error:
            raise UpslopeError(f"{opening} ({error}). {way_out}") from None
    command = [sys.executable, "-m", "ray.scripts.scripts", "health-check", f"--address={address}"]
    try:
        subprocess.run(command, capture_output=True, text=True, timeout=_ANSWER_SECONDS, check=True)
        return
    except subprocess.CalledProcessError as error:
        cause = " ".join(error.stderr.strip().splitlines()[-1:])[:400]
    except subprocess.TimeoutExpired:
        cause = f"no answer in {_ANSWER_SECONDS} seconds"
    raise UpslopeError(
        f"{opening} ({cause}). If that is its head, this machine needs the cluster's token in "
        f"~/{_TOKEN}, and its versions of Ray and Python. {way_out}"
    )
