"""The manual's code runs, page by page, and its links and tables are true."""

import dataclasses
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import upslope as up
from tests.support import reference
from upslope.cli.main import main
from upslope.cli.parser import shown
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
        if file := re.match(r"# (\w+\.py)\n", code):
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
            re.sub("['`]", "", x.lower()).replace(" ", "-")
            for x in re.findall(r"(?m)^#+ (.*)", text)
        ]
        assert not anchor or anchor in headings


@pytest.mark.parametrize("name", AGENTS)
def test_an_agents_page_lists_every_setting_with_its_default(name):
    """A page's own row comes before those of the pages whose settings it links to."""

    def rows(page):
        text = (ROOT / "docs" / page).read_text()
        shared = [rows(x) for x in re.findall(r"\((\S+\.md)#settings\)", text)]
        own = dict(re.findall(r"(?m)^\| `(\w+)` \| (.*?) ?\|", text))
        return {name: x for table in (*shared, own) for name, x in table.items()}

    listed = rows(f"{AGENTS[name].member.name}.md") | (rows("dice.md") if "dice" in name else {})
    for field in AGENTS[name].fields():
        assert (field.name, listed.get(field.name)) == (field.name, shown(field.default))


@pytest.mark.parametrize(("page", "kind"), [("auxiliary", up.Auxiliary), ("pruning", up.Prune)])
def test_an_addons_page_lists_every_setting_with_its_default(page, kind):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    for field in dataclasses.fields(kind):
        assert f"| `{field.name}` | {shown(field.default) or 'none'} |" in text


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


@pytest.mark.parametrize("name", reference.PAGES)
def test_the_references_are_up_to_date(name):
    assert (ROOT / "docs" / name).read_text() == reference.PAGES[name](), "Run: make reference"


def test_every_public_name_exists():
    assert all(getattr(up, name).__name__ == name for name in up.__all__)
