"""A repeat run loads its programs without tracing, and no edit lets it load a stale one."""

import json
import os
import threading

import jax
import numpy as np
import pytest

import upslope as up
from tests.support import drive, probes, processes
from upslope.backend import fingerprint
from upslope.envs.spec import resolve
from upslope.registry import build

RUN = """
import hashlib, json, sys
import jax, upslope as up
from upslope.inference.policy import parts_of
from upslope.maths import normalizer
exec(sys.argv[2])
lowered = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, fun_name="": lowered.append(fun_name) if "mlir" in event else None
)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
agent = up.A2C(num_envs=2, rollout_steps=8, hidden=(4,))
options = {"eval_every": 64, "eval_episodes": 2, "compiled": sys.argv[1] == "compiled"}
run = up.train(agent, "CartPole-v1", steps=64, progress=False, **options)
arrays = jax.tree.leaves(parts_of(run.policy).snapshot)
assert all(jax.typeof(x) == jax.typeof(jax.device_get(x)) for x in arrays)
weights = b"".join(x.tobytes() for x in arrays)
print(json.dumps([lowered, [hashlib.md5(weights).hexdigest(), run.history[-1]["eval/return"]]]))
"""


def output(script, folder, *arguments):
    environment = {name: x for name, x in os.environ.items() if "CACHE" not in name}
    environment["UPSLOPE_CACHE_DIR"] = str(folder)
    process = processes.python("-c", script, *arguments, env=environment)
    return json.loads(processes.finish(process))


@pytest.mark.integration
@pytest.mark.parametrize("kind", ["compiled", pytest.param("python", marks=pytest.mark.slow)])
def test_a_repeat_run_traces_nothing_and_has_the_same_result(tmp_path, kind):
    lowered, result = output(RUN, tmp_path, kind, "")
    assert "jit(program)" in lowered
    assert output(RUN, tmp_path, kind, "") == [[], result]

    # JAX's cache has the programs now, and one that comes from there must be stored whole.
    for entry in tmp_path.glob("upslope-*-cache"):
        entry.write_bytes(entry.read_bytes()[:-20])
    assert output(RUN, tmp_path, kind, "")[1] == result
    assert output(RUN, tmp_path, kind, "") == [[], result]


@pytest.mark.slow
def test_a_run_after_an_edit_is_that_of_an_empty_cache(tmp_path):
    edit = "normalizer.LINEAR_RANGE = 1.0"
    before, after = (output(RUN, tmp_path, "compiled", x)[1] for x in ("", edit))
    assert before != after == output(RUN, "off", "compiled", edit)[1]


EDITS = """
import functools, json, pathlib, shutil, sys, unittest.mock
package = shutil.copytree("src/upslope", pathlib.Path(sys.argv[1], "upslope"))
sys.path.insert(0, sys.argv[1])
import jax, optax, upslope as up
from upslope.backend.fingerprint import of_code
from upslope.maths import normalizer
from upslope.nets import layers
up.train
digests = {"none": of_code(), "again": of_code()}

def edit(label, owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    digests[label] = of_code()
    setattr(owner, name, before)

edit("constant", normalizer, "LINEAR_RANGE", 5.0)
edit("default", layers.init_dense, "__defaults__", (1.0,))
edit("code", layers.dense, "__code__", layers.normalize_layer.__code__)
edit("table", layers, "ACTIVATIONS", {**layers.ACTIVATIONS, "tanh": jax.nn.elu})
edit("optax", optax, "adam", optax.sgd)
edit("jax", jax.numpy, "tanh", jax.numpy.sin)
edit("own method", up.PPO, "surrogate", lambda *_: 0)
edit("own wrapper", layers, "dense", functools.wraps(layers.dense)(lambda *_: 0))
edit("own jitted", jax.nn, "relu", jax.jit(lambda x: x))
edit("own mock", layers, "dense", unittest.mock.Mock())
edit("linalg", jax.numpy.linalg, "norm", jax.numpy.sum)
edit("own derivative", jax.nn.relu, "jvp", lambda *_: 0)
(package / ".#lock.py").symlink_to("nowhere")
digests["undone"] = of_code()
with (package / "tools" / "tune.py").open("a") as file:
    file.write("#")
digests["file"] = of_code()
print(json.dumps(digests))
"""


def test_every_kind_of_edit_changes_the_digest_and_own_code_has_none(tmp_path):
    digests = output(EDITS, "off", tmp_path)
    assert digests["none"] == digests.pop("again") == digests.pop("undone")
    own = [digests.pop(name) for name in list(digests) if name.startswith("own")]
    assert own == [None] * 5
    assert len(set(digests.values()) - {None}) == len(digests) == 9


def test_an_agent_and_its_environment_have_a_digest_unless_they_hold_own_code():
    def digest(env="CartPole-v1", addons=(), kind=up.PPO, **changes):
        source = resolve(env, None, None)
        agent = build(drive.small(kind, **changes).resolved(None), source.spaces, addons)
        return fingerprint.of_objects(agent, source.compiled)

    class Own(up.PPO):
        pass

    others = [digest(), digest(epochs=7), digest("Acrobot-v1"), digest(addons=[up.Curiosity()])]
    assert len(set(others) - {None}) == 4
    assert digest(learning_rate=0.5) == others[0]
    assert digest(probes.JaxTrack) is digest(kind=Own) is None
    made = type("Made", (type(resolve("CartPole-v1", None, None).compiled.env),), {})
    made.__module__ = "abc"  # As that of any class which `type` makes from an abstract one.
    assert fingerprint.of_objects(made) is None
    assert digest(addons=[up.Reward("own", lambda batch: batch.reward)]) is None


PATCHED = """
import json, jax, upslope as up
from upslope.backend import threefry
from upslope.inference.policy import parts_of

def weights():
    agent = up.A2C(num_envs=2, rollout_steps=8, hidden=(4,))
    policy = up.train(agent, "CartPole-v1", steps=16, progress=False).policy
    return sum(float(x.sum()) for x in jax.tree.leaves(parts_of(policy).snapshot.params))

found = [weights()]
for _ in range(2):
    threefry._PARITY ^= 1
    found.append(weights())
print(json.dumps(found))
"""


@pytest.mark.slow
def test_a_patch_between_runs_of_one_process_counts_and_leaves_nothing_behind(tmp_path):
    before, patched, undone = output(PATCHED, tmp_path)
    assert before == undone != patched


@pytest.mark.integration
def test_the_first_rollout_is_made_while_learning_compiles(monkeypatch):
    stepped, real, waits = threading.Event(), jax.stages.Lowered.compile, []

    def compile_after_a_step(lowered, *arguments):
        if "jit_program" in lowered.as_text()[:40]:
            stepped.clear()
            waits.append(stepped.wait(60))
        return real(lowered, *arguments)

    class Watched(probes.Constant):
        def step(self, action):
            stepped.set()
            return super().step(action)

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_after_a_step)
    run = drive.train(drive.small(), Watched, steps=1)
    assert waits == [True]
    assert np.isfinite(run.history[-1]["loss/value"])
