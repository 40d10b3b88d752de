"""Whatever is built, runs; and the manual's table says what is."""

import functools

import numpy as np
import pytest

import upslope as up
from tests.support import drive, matrix
from upslope.registry import ONLINE_AGENTS

covering = functools.cache(matrix.covering)
MEASURES = {"Loss": "loss/own", "Auxiliary": "loss/inverse", "Prune": "/splices"}
MEASURES |= {"Curiosity": "curiosity/bonus"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ONLINE_AGENTS)
def test_the_whole_matrix_traces_as_the_table_says(name):
    assert matrix.row(name, matrix.traced(name)) in matrix.PAGE.read_text().splitlines()


@pytest.mark.parametrize(
    "case",
    [
        matrix.Case("dice-sac", "Auxiliary", "Nested discrete", None, "host", True),
        matrix.Case("td3", "Prune", "Box", "gru", "devices", False),
    ],
    ids=lambda case: case.agent,
)
def test_a_corner_of_the_matrix_traces(case):
    matrix.trace(case, matrix.built(case))


@pytest.mark.slow
@pytest.mark.parametrize("name", ONLINE_AGENTS)
def test_a_covering_set_of_pairs_runs(name, tmp_path):
    cases = [case for case in covering() if case.agent == name]
    assert {case.runner for case in cases} == {*matrix.RUNNERS}
    for index, case in enumerate(cases):
        options = {"addons": case.addons(), "out": tmp_path / str(index)}
        options |= {"eval_episodes": 1} if name.startswith("dice") else {}
        options |= {"runner": up.Devices(2)} if case.runner == "devices" else {}
        run = drive.train(case.settings(), case.env(), **options)
        last, loaded = run.history[-1], up.load(run.path)
        assert run.compiled == (case.runner != "host")
        assert np.isfinite(list(last.values())).all(), case
        assert any(x.endswith(MEASURES.get(case.addon, "grad_norm")) for x in last), case
        assert not case.mask or not any(row["episode/return"] for row in run.history), case
        assert drive.same_weights(loaded, run.policy), case
        # Where no reward is paid, an output layer keeps its first zeros, which no mask tells apart.
        # So the masks bound the share from one side, and the zeros from the other.
        masked = [x for name, x in last.items() if name.endswith("/sparsity")]
        assert all(share <= 0.6 for share in masked), case
        assert (loaded.sparsity >= 0.4 and masked) if case.addon == "Prune" else not loaded.sparsity
