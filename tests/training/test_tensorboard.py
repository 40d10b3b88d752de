"""What TensorBoard's own reader finds in a run."""

import io
import shutil

import jax
import numpy as np
import optax
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import upslope as up
from tests.cli.test_commands import SMALL
from tests.support import drive, probes
from tests.support.drive import layers, quick_only, resume, same_weights, small, train, untimed
from tests.tools.test_export import tiny
from upslope.agent import MLP, Batch, Encoder, Layers, Net, Networks, Phase
from upslope.cli.main import main
from upslope.inference.policy import parts_of
from upslope.registry import ONLINE_AGENTS
from upslope.training import diagnostics

ALL = "weights", "gradients", "activations"
IMAGES = {"observation": "image"}


def events(folder, seed=0):
    sizes = {"scalars": 0, "histograms": 0, "images": 0}
    return EventAccumulator(str(folder / f"seed-{seed}"), sizes).Reload()


def require_every_row(run):
    for seed in {row["seed"] for row in run.history}:
        found, rows = events(run.path, seed), [x for x in run.history if x["seed"] == seed]
        for name in {name for row in untimed(rows) for name in row} - {"seed", "steps"}:
            expected = [(row["steps"], np.float32(row[name])) for row in rows if name in row]
            assert [(x.step, x.value) for x in found.Scalars(name)] == expected


def test_every_row_arrives_and_looking_changes_nothing(tmp_path):
    run = train(small(), "CartPole-v1", seeds=2, out=tmp_path, tensorboard=ALL)
    require_every_row(run)
    plain = train(small(), "CartPole-v1", seeds=2)
    assert all(map(same_weights, run.policies, plain.policies))
    assert untimed(run.history) == untimed(plain.history)
    found = events(tmp_path, 1)
    for kind in ("gradients/main", "activations"):
        assert found.Histograms(f"{kind}/critic/output/weight")[-1].histogram_value.sum_squares
    weights = parts_of(run.policies[1]).snapshot.params["actor"]["output"]["weight"]
    last = found.Histograms("weights/actor/output/weight")[-1]
    assert (last.step, last.histogram_value.num) == (run.steps, weights.size)
    assert last.histogram_value.sum_squares == pytest.approx((weights**2).sum())


def test_a_resumed_run_has_each_row_once(tmp_path):
    train(small(), "CartPole-v1", out=tmp_path / "a")
    require_every_row(resume(tmp_path / "a", steps=512, tensorboard=True))
    checkpoint = tmp_path / "a/seed-0/checkpoint.safetensors"
    shutil.copy(checkpoint, tmp_path / "kept")
    resume(tmp_path / "a", steps=1024)
    shutil.copy(tmp_path / "kept", checkpoint)  # As if it had been killed before the next one.
    require_every_row(resume(tmp_path / "a", steps=768))


def test_gradients_and_activations_are_those_of_the_phase():
    mlp, noise = MLP(Layers(3, (4, 5), "tanh"), 1).init(jax.random.key(0)), np.random.default_rng(0)
    params = {"net": jax.tree.map(lambda x: np.float32(noise.normal(size=x.shape)), mlp.params)}
    spaces = drive.spaces_of(probes.Constant)
    encoder = Encoder(small().resolved(None), spaces).init(jax.random.key(0))
    net = Net(small(), spaces, Networks(encoder=encoder, net=mlp), params, None)
    x = noise.normal(size=(1, 6, 3)).astype(np.float32)
    phase = Phase(
        "main", ["net"], lambda net, batch: {"mean": net["net"](batch.x)[..., 0]}, optax.sgd(0)
    )
    batch = Batch(spaces.observation, {"x": x, "reward": x[..., 0]}, np.zeros((6, 0)))
    hidden = params["net"]["hidden"]
    seen = jax.jit(lambda p, b: diagnostics.activations(phase, net.with_params(p), b))(
        params, batch
    )
    assert sorted(seen) == [f"net/{name}/weight" for name in ("hidden/0", "hidden/1", "output")]
    for count, name in enumerate(sorted(seen)):
        np.testing.assert_allclose(seen[name], layers(hidden[:count], x[0]), atol=1e-5)
    gradient = diagnostics.gradients(phase, net, batch)["main/net/output/weight"]
    np.testing.assert_allclose(gradient[:, 0], layers(hidden, x[0]).mean(axis=0), atol=1e-5)


@pytest.mark.parametrize("name", quick_only(ONLINE_AGENTS))
def test_every_agent_shows_every_layer_that_it_trains(name, tmp_path):
    env = "Pendulum-v1" if name in ("ddpg", "td3", "sac", "dice-sac") else "CartPole-v1"
    memory = {} if "dice" in name else {"memory": "gru", "memory_size": 4, "remat": "segments"}
    memory |= {"remat": None} if name == "crossq" else {}
    train(tiny(name, **memory), env, steps=40, out=tmp_path, tensorboard=ALL)
    tags = events(tmp_path).Tags()["histograms"]
    trained = {x.split("/", 2)[2] for x in tags if x.startswith("gradients/")}
    assert {f"weights/{x}" for x in trained} <= {*tags}
    matrices = {x for x in trained if x.endswith("weight") and "memory/state" not in x}
    assert matrices
    assert {f"activations/{x}" for x in matrices} <= {*tags}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "addons", "tag"),
    [
        (up.EigenoptionCritic(feature_learning_rate=3e-3), (), "frames/obs"),
        (up.PPO(), [up.Auxiliary(autoencoder=1.0)], "frames/autoencoder/obs"),
    ],
)
def test_predicted_frames_come_to_look_like_the_real_ones(agent, addons, tag, tmp_path):
    options = {"out": tmp_path, "tensorboard": ["frames"], "addons": addons, "env_kwargs": IMAGES}
    train(agent, "FourRooms-v0", steps=20_000, **options)

    def error(event):
        picture = np.array(Image.open(io.BytesIO(event.encoded_image_string)), float)
        return abs(np.subtract(*np.split(picture, 2))).mean()

    first, *_, last = events(tmp_path).Images(tag)
    assert error(last) < error(first) / 3


def test_the_flag_and_the_refusals(tmp_path):
    command = ["train", "ppo", "CartPole-v1", "--steps=64", f"--out={tmp_path / 'a'}", *SMALL]
    assert main([*command, "--tensorboard"]) == 0
    assert "loss/policy" in events(tmp_path / "a").Tags()["scalars"]
    assert not events(tmp_path / "a").Tags()["histograms"]
    with pytest.raises(up.UpslopeError, match="Name one with out="):
        train(small(), "CartPole-v1", tensorboard=True)
    with pytest.raises(up.UpslopeError, match="Unknown tensorboard detail 'grads'"):
        train(small(), "CartPole-v1", tensorboard="grads", out=tmp_path / "b")
    with pytest.warns(up.UpslopeWarning, match="no frames"):
        train(small(), "CartPole-v1", tensorboard="frames", out=tmp_path / "b")
