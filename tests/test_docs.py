"""The manual's code runs, page by page, and its links and tables are true."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import upslope as up
from benchmarks import results
from tests.support import reference
from upslope.addons.listing import NAMED
from upslope.cli.main import main
from upslope.io.config_file import read_config
from upslope.registry import AGENTS
from upslope.training.run_config import RunConfig

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def with_marks(page):
    blocks = re.findall(r"(?ms)^```(?:python|console)\n(.*?)^```", page.read_text())
    starts_ray = re.search(r"up\.Ray\(|--ray-", "".join(blocks))
    mark = pytest.mark.ray if starts_ray else pytest.mark.docs
    return pytest.param(page, id=page.name, marks=mark)


@pytest.mark.parametrize("page", [with_marks(page) for page in PAGES])
def test_the_code_runs(page, tmp_path, monkeypatch):
    """A Python block that opens with a file name is saved under it. Others share a namespace."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    namespace = {"__name__": "manual"}
    for language, code in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text()):
        assert language in ("python", "console", "yaml", "sh", "text")
        if file := re.match(r"# (\w+\.(?:py|yaml))\n", code):
            Path(file[1]).write_text(code)
        elif language == "python":
            with jax.numpy_rank_promotion("allow"):
                exec(compile(code, str(page), "exec"), namespace)
        elif language == "console":
            for command in re.findall(r"^\$ upslope (.*)", code, re.MULTILINE):
                assert main(shlex.split(command)) == 0, command
            for script in re.findall(r"^\$ python (.*)", code, re.MULTILINE):
                subprocess.run([sys.executable, script], check=True)
        elif language == "yaml":
            Path("example.yaml").write_text(code)
            RunConfig.from_values(read_config(Path("example.yaml")))


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text(errors="replace")
        headings = [
            re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-")
            for x in re.findall(r"(?m)^#+ (.*)", text)
        ]
        assert not anchor or anchor in headings


def marked(kind):
    text = "".join(page.read_text() for page in PAGES)
    return sorted(" ".join(re.findall(rf"(?m)^<!-- {kind}: (.*) -->$", text)).split())


def test_each_agent_and_addon_has_one_table_of_settings():
    assert marked("settings") == sorted([*AGENTS, *NAMED])


def test_each_table_of_results_stands_once():
    assert marked("results") == sorted(results.read())


def test_a_recorded_row_replaces_its_namesake_and_names_its_hardware(tmp_path, monkeypatch):
    rows = [{"cells": [name, "1"], "on": "an abacus"} for name in "abc"]
    table = {"command": "make it", "note": "", "columns": ["A", "B"], "keys": 1, "rows": rows}
    monkeypatch.setattr(results, "FILE", tmp_path / "results.json")
    results.write({"sums": table})
    results.record("sums", "b", -2)
    text = reference.results_table("sums")
    assert "| a | 1 |\n| b | \N{MINUS SIGN}2 |\n| c | 1 |\n\n" in text
    assert text.endswith(f"on an abacus; b on {results.hardware()}.")
    with pytest.raises(ValueError, match="columns"):
        results.record("sums", "b")


def test_a_name_from_stable_baselines3_is_refused_with_the_one_that_the_page_gives():
    text = (ROOT / "docs" / "from-sb3.md").read_text().partition("## Settings")[2]
    rows = re.findall(r"(?m)^\| (`.*?`) \| `(\w+)` \| (\w+) \|", text)
    assert len(rows) > 15
    for theirs, ours, agent in rows:
        for name in re.findall(r"\w+", theirs):
            with pytest.raises(up.UpslopeError, match=f"Did you mean '{ours}'"):
                getattr(up, agent)(**{name: 1})


def test_stable_baselines3s_calls_are_refused_with_ours():
    with pytest.raises(up.UpslopeError, match=r"The environment goes to up\.train"):
        up.PPO("MlpPolicy", "CartPole-v1")
    with pytest.raises(up.UpslopeError, match="Did you mean 'steps'"):
        up.train("ppo", "CartPole-v1", total_timesteps=10)
    with pytest.raises(up.UpslopeError, match=r"up\.PPO\(rollout_steps=\.\.\.\)"):
        up.train("ppo", "CartPole-v1", n_steps=10)


@each_page
def test_the_generated_parts_are_up_to_date(page):
    assert page.read_text() == reference.generated(page), "Run: make reference"


def test_every_public_name_exists():
    assert all(getattr(up, name).__name__ == name for name in up.__all__)
