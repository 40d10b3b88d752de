"""The compile cache."""

import os

import pytest
from jax._src.lru_cache import LRUCache

from tests.support import processes
from upslope.backend import cache

SCRIPT = """
import jax, jax.monitoring
from tests.support import drive, probes
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
drive.train(drive.small(), probes.JaxTrack, steps=1)
print(events.count("/jax/compilation_cache/cache_hits"), jax.config.jax_compilation_cache_max_size)
"""


@pytest.mark.integration
def test_a_second_process_finds_its_programs_in_the_bounded_cache(tmp_path):
    inherited = {name: x for name, x in os.environ.items() if "CACHE" not in name}
    environment = {**inherited, "XDG_CACHE_HOME": str(tmp_path)}
    first, second = (
        processes.finish(processes.python("-c", SCRIPT, env=environment)).split() for _ in range(2)
    )
    assert first == ["0", str(cache.MAX_BYTES)]
    assert int(second[0]) >= 2

    torn, *whole = (tmp_path / "upslope").glob("*-cache")
    torn.with_name(torn.name.removesuffix("-cache") + "-atime").unlink()
    (tmp_path / "upslope" / "someone-elses-cache").touch()
    cache.tidy_cache(tmp_path / "upslope")
    left = {path.name for path in (tmp_path / "upslope").glob("*-cache")}
    assert left == {"someone-elses-cache", *(path.name for path in whole)}


def test_the_programs_last_used_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_PROGRAMS", 3)
    programs = LRUCache(str(tmp_path), max_size=cache.MAX_BYTES)
    keys = [f"jit_program-{index:064x}" for index in range(5)]
    for second, key in enumerate(keys):
        programs.put(key, b"program")
        os.utime(tmp_path / f"{key}-atime", (second, second))
    programs.get(keys[0])

    cache.tidy_cache(tmp_path)
    assert len(list(tmp_path.glob("jit_*"))) == 2 * 3
    assert [key for key in keys if programs.get(key)] == [keys[0], keys[3], keys[4]]


COMPILE = """
import jax, jax.monitoring, numpy
from upslope.backend.cache import configure_jax
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
configure_jax()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(jax.numpy.sin)(numpy.ones(3, "f4"))
print(events.count("/jax/compilation_cache/cache_hits"))
"""


def hits(folder):
    environment = {name: x for name, x in os.environ.items() if "CACHE" not in name}
    environment["UPSLOPE_CACHE_DIR"] = str(folder)
    return int(processes.finish(processes.python("-c", COMPILE, env=environment)))


def test_a_damaged_entry_is_replaced(tmp_path):
    hits(tmp_path)
    (entry,) = tmp_path.glob("*-cache")
    entry.write_bytes(entry.read_bytes()[:-20])
    assert [hits(tmp_path), hits(tmp_path)] == [0, 1]


def test_a_folder_that_others_can_write_to_is_not_used(tmp_path):
    tmp_path.chmod(0o777)
    hits(tmp_path)
    assert not any(tmp_path.iterdir())
