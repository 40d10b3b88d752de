"""The compile cache."""

import os

from jax._src.lru_cache import LRUCache

from tests.support import processes
from upslope.runs import backend

SCRIPT = """
import jax, jax.monitoring
from tests.support import drive, probes
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
drive.train(drive.small(), probes.Constant, steps=1)
print(events.count("/jax/compilation_cache/cache_hits"), jax.config.jax_compilation_cache_max_size)
"""


def test_a_second_process_finds_its_programs_in_the_bounded_cache(tmp_path):
    inherited = {name: x for name, x in os.environ.items() if "CACHE" not in name}
    environment = {**inherited, "XDG_CACHE_HOME": str(tmp_path)}
    first, second = (
        processes.finish(processes.python("-c", SCRIPT, env=environment)).split() for _ in range(2)
    )
    assert first == ["0", str(backend.MAX_BYTES)]
    assert int(second[0]) >= 2

    torn, *whole = (tmp_path / "upslope").glob("*-cache")
    torn.with_name(torn.name.removesuffix("-cache") + "-atime").unlink()
    (tmp_path / "upslope" / "someone-elses-cache").touch()
    backend.tidy_cache(tmp_path / "upslope")
    left = {path.name for path in (tmp_path / "upslope").glob("*-cache")}
    assert left == {"someone-elses-cache", *(path.name for path in whole)}


def test_the_programs_last_used_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "MAX_PROGRAMS", 3)
    cache = LRUCache(str(tmp_path), max_size=backend.MAX_BYTES)
    keys = [f"jit_program-{index:064x}" for index in range(5)]
    for second, key in enumerate(keys):
        cache.put(key, b"program")
        os.utime(tmp_path / f"{key}-atime", (second, second))
    cache.get(keys[0])

    backend.tidy_cache(tmp_path)
    assert len(list(tmp_path.glob("jit_*"))) == 2 * 3
    assert [key for key in keys if cache.get(key)] == [keys[0], keys[3], keys[4]]
