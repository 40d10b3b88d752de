"""The how-to examples: quickly on a small budget, and in full among the slow tests."""

import runpy
from pathlib import Path

import pytest

import upslope as up

EXAMPLES = Path(__file__).parents[1] / "examples"
IS_GOOD = {
    "schedule_jobs": lambda x: x.mean > -7.2,
    "reach_goals": lambda x: x.info["is_success"].mean() >= 0.95,
    "limit_heating": lambda x: x.info["euros"].mean() < 55 and x.info["cold_hours"].mean() < 2,
}


@pytest.mark.parametrize("name", IS_GOOD)
@pytest.mark.parametrize(
    "steps",
    [
        pytest.param(1_100, marks=pytest.mark.docs),
        pytest.param(None, marks=[pytest.mark.slow, pytest.mark.learning]),
    ],
)
def test_an_example_runs_and_exports(name, steps, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if steps:
        train = up.train
        monkeypatch.setattr(up, "train", lambda *x, **y: train(*x, **y | {"steps": steps}))
    path = EXAMPLES / f"{name}.py"
    assert len(path.read_text().splitlines()) < 25
    result = runpy.run_path(str(path))["result"]
    assert len(list(tmp_path.glob("*.onnx"))) == 1
    assert steps or IS_GOOD[name](result)
