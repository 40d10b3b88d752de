"""What files hold, and what reading them does."""

import dataclasses
import json
import os
from pathlib import Path

import numpy as np
import pytest

import upslope as up
from tests.support import drive, probes, processes
from upslope.io import container


def test_a_file_that_is_replaced_while_it_is_read_is_read_whole(tmp_path):
    old, new = ({"a": np.full(3, x, np.float32), "b": np.full(2, x, np.float32)} for x in (1, 2))
    container.save(tmp_path / "f", "policy", {}, old)
    saved = container.read(tmp_path / "f", "policy")
    container.save(tmp_path / "f", "policy", {}, new)
    drive.assert_trees_close(saved.fill(old), old)


def test_no_flipped_bit_changes_what_is_read(tmp_path):
    tree = {"a": np.float32([[1, 2]]), "b": np.int32([3, 4])}
    container.save(path := tmp_path / "f", "policy", {"high": 2.0}, tree)
    content = path.read_bytes()
    for bit in range(8 * len(content)):
        flipped = bytearray(content)
        flipped[bit // 8] ^= 1 << bit % 8
        path.write_bytes(flipped)
        with pytest.raises(up.UpslopeError):
            container.read(path, "policy")


def test_a_save_waits_for_a_reader_that_blocks_it(tmp_path, monkeypatch):
    """As on Windows."""
    refusals, replace = [PermissionError] * 2, Path.replace

    def busy(self, target):
        if refusals:
            raise refusals.pop()
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", busy)
    container.save(tmp_path / "f", "policy", {"saved": True}, {})
    assert container.read(tmp_path / "f", "policy").header == {"saved": True}


@pytest.mark.integration
def test_shared_files_hold_numbers_and_flags_and_only_the_config_holds_the_rest(tmp_path):
    def make(limit, token, login):
        return probes.Constant(limit)

    for name in ("one", "two"):
        kwargs = {
            "limit": 4321,
            "token": f"example-secret-{name}",
            "login": {"x": ["example-secret"]},
        }
        options = {"env_kwargs": kwargs, "eval_every": 256, "max_episode_steps": 2}
        init = drive.train(drive.small(), make, **options).policy
        drive.train(drive.small(), make, out=tmp_path / name, init=init, **options)
    for name in ("r.html", "r.csv", "r.svg"):
        up.report([tmp_path / "one", tmp_path / "two"], tmp_path / name)
    written = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {x.name for x in written if b"example-secret" in x.read_bytes()} == {"config.yaml"}
    assert "limit=4321, login=#1, token=#2" in (tmp_path / "r.csv").read_text()
    assert b"4321" in (tmp_path / "one" / "seed-0" / "policy.safetensors").read_bytes()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cautious(up.PPO):
    def clip_reward(self, reward):
        return reward.clip(max=0.5)


@pytest.mark.integration
def test_a_subclass_is_on_record_and_no_other_class_takes_its_place(tmp_path):
    agent = drive.small(Cautious)
    own = drive.train(agent, "CartPole-v1", steps=128, out=tmp_path / "own").path
    plain = drive.train(drive.small(), "CartPole-v1", steps=128, out=tmp_path / "plain").path
    for call in (up.load, drive.resume):
        for path, given in ((own, None), (own, up.PPO()), (plain, Cautious())):
            with pytest.raises(up.UpslopeError, match="trained by the class"):
                call(path, agent=given)
    assert type(up.load(own, agent=Cautious()).agent) is Cautious
    assert type(drive.resume(own, agent=Cautious(), steps=192).policy.agent) is Cautious
    assert drive.train(agent, "CartPole-v1", init=plain).steps == 256
    env = probes.Constant()
    up.Learner(agent, env.observation_space, env.action_space, steps=9).save(tmp_path / "l")
    with pytest.raises(up.UpslopeError, match="trained by the class Cautious"):
        up.Learner.load(tmp_path / "l")


def test_metrics_are_mended_or_their_gap_is_said(tmp_path):
    drive.train(drive.small(), "CartPole-v1", out=tmp_path)
    log = tmp_path / "seed-0" / "metrics.jsonl"
    log.write_text(log.read_text().rstrip())
    drive.resume(tmp_path, steps=384)
    assert [json.loads(x)["steps"] for x in log.read_text().splitlines()] == [*range(64, 385, 64)]
    log.write_text(log.read_text()[: log.read_text().index('"steps": 192')])
    with pytest.warns(up.UpslopeWarning, match="lost its rows after step 128"):
        drive.resume(tmp_path, steps=448)
    assert [json.loads(x)["steps"] for x in log.read_text().splitlines()] == [64, 128, 448]


@pytest.mark.integration
def test_loading_changes_nothing_in_jax(tmp_path):
    script = "import jax, upslope as up; load = up.load; before = dict(jax.config.values); "
    script += f"load({str(drive.FIXTURES / 'format-1')!r}); print(before == jax.config.values)"
    environment = {name: x for name, x in os.environ.items() if "CACHE" not in name}
    environment["XDG_CACHE_HOME"] = str(tmp_path)
    assert processes.finish(processes.python("-c", script, env=environment)).strip() == "True"
    assert not any(tmp_path.iterdir())
