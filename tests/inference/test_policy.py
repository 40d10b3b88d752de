import json
import pickle
import zlib
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import upslope as up
from tests.support import awkward_envs, drive, probes, processes
from upslope.io import container


@pytest.fixture
def policy(recurrent_policy):
    return recurrent_policy


@pytest.fixture
def saved(policy, tmp_path):
    policy.save(tmp_path / "policy.safetensors")
    return tmp_path / "policy.safetensors"


@pytest.mark.integration
def test_statistics_travel_to_a_process_with_no_environment(tmp_path):
    drive.train("ppo", awkward_envs.Barometer, steps=10_000).policy.save(tmp_path / "p")
    script = f"import upslope as up; p = up.load({str(tmp_path / 'p')!r}); "
    script += "print([int(p.act([x])) for x in (999, 1000, 1001)])"
    assert processes.finish(processes.python("-c", script)).strip() == "[0, 1, 2]"


def test_step_under_jit_equals_act(policy):
    env = probes.Track()
    step = jax.jit(policy.step)
    carry = policy.init_carry(1)
    for _ in range(2):
        expected = drive.play(policy, env)
        (obs, info), reward = env.reset(), 0.0
        for t, action in enumerate(expected):
            batch = jax.tree.map(lambda x: np.array([x]), obs)
            mask = np.array([info["action_mask"]])
            ours, carry = step(
                carry, batch, np.array([t == 0]), mask=mask, reward=np.array([reward])
            )
            assert ours["move"][0] == action["move"]
            np.testing.assert_allclose(ours["tip"][0], action["tip"], atol=1e-5)
            obs, reward, _, _, info = env.step(action)


def test_memory_lasts_until_reset(policy):
    obs, info = probes.Track().reset()

    def tip():
        return policy.act(obs, mask=info["action_mask"], reward=0)["tip"][0]

    policy.reset()
    first, second = tip(), tip()
    policy.reset()
    assert tip() == first != second


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"obs": {"place": [np.nan], "clock": 1}}, "non-finite"),
        ({"obs": {"place": [0], "clock": 0}}, "outside its space"),
        ({"obs": {"place": [[0], [0]], "clock": 1}}, r"shape \(2, 1\)"),
        ({"obs": ({"place": [0], "clock": 1}, {})}, "missing from the value"),
        ({"mask": [0, 0, 0]}, "no legal action"),
        ({"reward": None}, "Pass the reward"),
        ({"reward": np.nan}, "non-finite reward"),
    ],
)
def test_bad_input_is_refused(policy, change, words):
    good = {"obs": {"place": [0], "clock": 1}, "mask": [1, 1, 1], "reward": 0}
    policy.act(**good)
    with pytest.raises(up.UpslopeError, match=words):
        policy.act(**{**good, **change})


def test_a_masked_policy_acts_only_with_its_mask_or_the_word_that_all_is_legal(saved):
    policy, obs = up.load(saved), {"place": [0], "clock": 1}
    batch = {"place": np.zeros((1, 1)), "clock": np.ones(1, int)}
    step = partial(policy.step, policy.init_carry(1), batch, [True], reward=0)
    for call in (partial(policy.act, obs), step):
        with pytest.raises(up.UpslopeError, match="trained with action masks"):
            call()
    assert policy.act(obs, mask=True)["move"] == step(mask=np.ones((1, 3)))[0]["move"][0]


def test_a_policy_can_be_sent_to_another_process(policy):
    drive.play(policy, probes.Track())
    assert drive.same_weights(pickle.loads(pickle.dumps(policy)), policy)


def rewrite(path, *, header=None, text=None, **metadata):
    """With a checksum that fits, as a file that was made to mislead would have."""
    with safetensors.safe_open(path, "numpy") as file:
        metadata = {**file.metadata(), **metadata}
    if header or text:
        metadata["header"] = text or json.dumps(header(json.loads(metadata["header"])))
    arrays = safetensors.numpy.load_file(path)
    lines = [metadata[name] for name in ("format", "version", "header")]
    codes = {"float32": "F32", "uint32": "U32", "int32": "I32"}
    lines += [f"{name} {codes[x.dtype.name]} {list(x.shape)}" for name, x in sorted(arrays.items())]
    content = "\n".join([*lines, ""]).encode() + b"".join(
        arrays[x].tobytes() for x in sorted(arrays)
    )
    safetensors.numpy.save_file(
        arrays, path, {**metadata, "checksum": f"{zlib.crc32(content):08x}"}
    )


def with_setting(**settings):
    return lambda header: {**header, "settings": {**header["settings"], **settings}}


def with_huge_space(header):
    header["spaces"]["observation"][1]["shape"] = [10**6, 10**6]
    return header


DAMAGE = {
    "No such file": Path.unlink,
    "empty or cut off": lambda path: path.write_bytes(b""),
    "cut off or damaged": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "is cut off": lambda path: path.write_bytes(path.read_bytes()[:99]),
    "checksum": lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x55"),
    "is not an upslope policy": lambda path: path.write_bytes(pickle.dumps(np.array([print]))),
    "another program": lambda path: safetensors.numpy.save_file({"w": np.ones(2)}, path),
    "it is an upslope checkpoint": lambda path: rewrite(path, format="upslope-checkpoint"),
    "version 3, from a newer upslope": lambda path: rewrite(path, version="3"),
    "damaged header": lambda path: rewrite(path, header=lambda _: {"agent": "ppo"}),
    "past the limit of 16 MiB": lambda path: path.write_bytes((2**40).to_bytes(8, "little") + b"{"),
    "more than 100,000,000 entries": lambda path: rewrite(path, header=with_huge_space),
    r"actor/hidden/0/bias as float32\[16\], where float32\[17\]": lambda path: rewrite(
        path, header=with_setting(hidden=[17])
    ),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_a_bad_file_is_refused_by_name(saved, words):
    DAMAGE[words](saved)
    with pytest.raises(up.UpslopeError, match=words) as caught:
        up.load(saved)
    assert str(saved) in str(caught.value)


def test_a_deeply_nested_header_is_refused(saved):
    rewrite(saved, text="[" * 100_000)
    with pytest.raises(up.UpslopeError, match="damaged header"):
        up.load(saved)


def test_arrays_in_any_memory_order_and_awkward_names_survive(tmp_path):
    tree = {"a/b": np.arange(6.0, dtype=np.float32).reshape(2, 3).T, "a": {"b": np.float32(7)}}
    container.save(tmp_path / "f", "policy", {}, tree)
    drive.assert_trees_close(container.read(tmp_path / "f", "policy").fill(tree), tree)
