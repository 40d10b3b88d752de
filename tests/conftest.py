import ctypes
import gc
import os
from pathlib import Path

import hypothesis
import jax
import pytest

# The suite has more programs than upslope's own cache keeps, so it brings one with no bound. The
# processes that tests start inherit it.
for name, value in {
    "jax_compilation_cache_dir": str(Path(__file__).parents[1] / ".compile_cache"),
    "jax_persistent_cache_min_compile_time_secs": 0.0,
}.items():
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)

# Compiling is most of the suite's time. These flags make it several times quicker and the programs
# slower. `make test-slow` sets XLA_FLAGS itself, to test the compiler as users have it.
_OLD_EMITTERS = " --xla_cpu_use_fusion_emitters=false" if jax.__version_info__ < (0, 11) else ""
_QUICK = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_FLAGS", _QUICK + _OLD_EMITTERS)

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share any GPU.

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

gc.set_threshold(100_000)  # Tracing makes many objects, and little garbage that needs a search.

jax.config.update("jax_num_cpu_devices", 4)

# Silent broadcasting is the commonest bug in a loss.
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_configure():
    from upslope.backend.cache import configure_jax

    configure_jax()


def pytest_runtest_setup(item):
    """Ray, and simulators that fetch assets, never start where they could reach another machine."""
    if item.get_closest_marker("simulators") and not os.environ.get("SEALED_NETWORK"):
        pytest.fail("This needs a network namespace with no way out: `make test-simulators`.")
    if item.get_closest_marker("ray") and not os.environ.get("SEALED_NETWORK"):
        reason = os.environ.get("UNSEALED_BECAUSE", "this is not `make test-ray`")
        stop = pytest.fail if os.environ.get("REQUIRE_RAY_TESTS") else pytest.skip
        stop(f"Ray needs a network namespace with no way out, and there is none: {reason}")


@pytest.fixture(autouse=True)
def _room_for_more_programs():
    """JAX's caches fill the memory, and XLA crashes at Linux's limit of 65,530 mappings."""
    if not (process := Path("/proc/self")).exists():
        return
    resident = int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    if resident > 4 * 2**30 or (process / "maps").read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
