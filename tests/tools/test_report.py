import csv
import html
import json
import re
import shutil
import subprocess

import imageio.v3 as imageio
import matplotlib as mpl
import pytest

import upslope as up
from upslope.cli.main import main
from upslope.io.config_file import write_config
from upslope.tools.report.figures import _fonts_for

HOSTILE = "=<img src=x onerror=document.title='run'>$\\frac{$"


def write_run(folder, agent, env, scores, steps=300, **settings):
    """A run whose seeds climb from 0 to these scores by step 300."""
    write_config(folder / "config.yaml", {"agent": agent, "env": env, "steps": steps, **settings})
    for seed, score in enumerate(scores):
        rows = [
            {"seed": seed, "steps": 100 * i, "episode/count": 1, "episode/return": score * i / 3}
            | {"loss/value": 1 / (1 + i), "main/cosine": 0.1}
            for i in range(4)
        ]
        (folder / f"seed-{seed}").mkdir()
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        (folder / f"seed-{seed}" / "metrics.jsonl").write_text(lines)
    return folder


def table(page, name):
    body = re.search(rf'(?s)<table id="{name}">(.*?)</table>', page)[1]
    rows = [re.findall(r"(?s)<td[^>]*>(.*?)</td>", row) for row in body.split("<tr>")]
    return [[html.unescape(cell) for cell in row] for row in rows if row]


@pytest.fixture
def runs(tmp_path):
    return [
        write_run(tmp_path / HOSTILE, "ppo", "A-v0", [1, 2, 4, 100], gamma=0.9),
        write_run(tmp_path / "b", "dqn", "A-v0", [0, 3], gamma=0.9),
        write_run(tmp_path / "c", "ppo", HOSTILE, [10, 10], gamma=0.9),
        write_run(tmp_path / "d", "dqn", HOSTILE, [10, 20], gamma=0.9),
    ]


def test_the_pages_numbers(runs, tmp_path):
    assert main(["report", *map(str, runs), "--out", str(tmp_path / "r.html")]) == 0
    page = (tmp_path / "r.html").read_text()
    assert table(page, "scores")[0][:6] == [HOSTILE, "ppo", "A-v0", "4", "300", "3"]
    assert [row[3] for row in table(page, "chances")] == ["0.75", "0.25", "0.50"]
    # ppo's middle four of 0.01, 0.02, 0.04, 0.5, 0.5 and 1.
    assert table(page, "overall")[0][:2] == ["ppo", "0.27"]
    assert [row[0] for row in table(page, "settings")] == ["agent", "env"]
    assert re.findall("<h3>(.*)</h3>", page) == ["Losses", "Fusion and pruning"] * 2
    assert "<img src=x" not in page


def test_a_run_in_progress_is_read_as_far_as_every_seed_has_got(tmp_path):
    run = write_run(tmp_path / "run", "ppo", "A-v0", [3, 3])
    metrics = run / "seed-1" / "metrics.jsonl"
    metrics.write_bytes(cut := metrics.read_bytes()[:-20])
    up.report(run, tmp_path / "r.html")
    assert table((tmp_path / "r.html").read_text(), "scores")[0][4:6] == ["200 (unfinished)", "2"]
    assert metrics.read_bytes() == cut


def test_only_runs_on_one_environment_compete_and_with_what_weakens_the_verdict(tmp_path):
    runs = [
        write_run(tmp_path / "a", "ppo", "easy.py:Env", [2], env_kwargs={"x": 1, "y": 2}),
        write_run(tmp_path / "b", "dqn", {"code": "easy.Env"}, [1], env_kwargs={"y": 2, "x": 1}),
        write_run(tmp_path / "c", "a2c", "hard.py:Env", [1], env_kwargs={"x": 1, "y": 2}),
    ]
    metrics = runs[1] / "seed-0" / "metrics.jsonl"
    metrics.write_bytes(metrics.read_bytes()[:-20])
    up.report(runs, tmp_path / "r.html")
    assert table((tmp_path / "r.html").read_text(), "chances") == [
        ["easy:Env (x=1, y=2) (unequal steps)", "ppo", "dqn", "1.00", "one seed"]
    ]


def test_names_stay_text_in_the_table(runs, tmp_path):
    (tmp_path / "study").mkdir()
    (tmp_path / "study" / "study.jsonl").touch()
    up.report([tmp_path, tmp_path / "study"], tmp_path / "r.csv")
    with (tmp_path / "r.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 40
    assert (rows[3]["run"], rows[3]["episode/return"]) == (f"'{HOSTILE}", "1.0")
    assert rows[-1]["env"] == f"'{HOSTILE}"


def test_pictures(runs, tmp_path, monkeypatch):
    monkeypatch.setitem(mpl.rcParams, "axes.prop_cycle", mpl.cycler(color=["k"]))
    up.report(runs, tmp_path / "r.PNG")
    up.report(runs[:1], tmp_path / "r.svg", metric="loss/value")
    colours = {tuple(x) for x in imageio.imread(tmp_path / "r.PNG")[::2, ::8, :3].reshape(-1, 3)}
    assert {(31, 119, 180), (255, 127, 14)} <= colours
    assert "loss/value" in (tmp_path / "r.svg").read_text()


def test_refusals(runs, tmp_path):
    for folders, name, metric, message in (
        (runs, "r.pdf", None, "ends in .html"),
        (runs, "r.png", "loss/valeu", "Did you mean 'loss/value'"),
        ([runs[0] / "seed-0"], "r.png", None, "is not a run folder"),
        ([write_run(tmp_path / "new", "ppo", "A-v0", [])], "r.png", None, "no metrics yet"),
    ):
        with pytest.raises(up.UpslopeError, match=message):
            up.report(folders, tmp_path / name, metric=metric)
        assert not (tmp_path / name).exists()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed.")
def test_chromium_shows_every_picture_and_runs_no_name(runs, tmp_path):
    """The page's own policy is taken out, so that escaping alone is tested, and a probe put in."""
    up.report(runs, tmp_path / "r.html")
    page = re.sub("<meta http-equiv.*", "", (tmp_path / "r.html").read_text())
    probe = "document.body.id = [...document.images].map(x => x.naturalWidth > 100)"
    (tmp_path / "r.html").write_text(f"{page}<script>onload = () => {probe}</script>")
    command = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", "--dump-dom"]
    command += [f"--user-data-dir={tmp_path / 'profile'}", "--host-resolver-rules=MAP * ~NOTFOUND"]
    shown = subprocess.check_output(
        [*command, (tmp_path / "r.html").as_uri()], text=True, timeout=120
    )
    assert '<body id="true,true,true,true,true">' in shown
    assert "<title>upslope report</title>" in shown


def test_lower_can_be_better(runs, tmp_path):
    assert main(["report", *map(str, runs), "--out", str(tmp_path / "r.html"), "--minimize"]) == 0
    page = (tmp_path / "r.html").read_text()
    assert table(page, "scores")[0][5] == "3"
    assert [row[3] for row in table(page, "chances")] == ["0.25", "0.75", "0.50"]
    assert "where lower is better" in page


def test_a_hundred_runs_are_ranked_and_their_names_stay_legible(tmp_path):
    runs = [write_run(tmp_path / f"学習{i}", "ppo", "A-v0", [i], gamma=i / 100) for i in range(100)]
    for name in ("r.html", "r.svg"):
        up.report(runs, tmp_path / name)
    page, picture = ((tmp_path / name).read_text() for name in ("r.html", "r.svg"))
    assert [row[0] for row in table(page, "scores")] == [f"学習{i}" for i in range(99, -1, -1)]
    assert len(table(page, "chances")) == 99
    assert table(page, "settings")[0] == ["学習99", "0.99"]
    assert re.findall(r">(学習\d+|90 others)<", picture)[::10] == ["学習99", "90 others"]
    fonts, missing = _fonts_for("学")
    assert bool(fonts) != bool(missing)  # A PNG takes a font that has it, or spells it out.
