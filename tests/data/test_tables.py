import io

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

import upslope as up
from tests.support.logs import assert_same
from upslope.data import rows
from upslope.data.dataset import contents_of, spaces_for, steps_for
from upslope.nets.encoder import observation_keys

CLEAN = """day,time,room,load,valve,profit
1,0,19.5,1200.25,0,-1.5
1,1,20.25,980,1,2
1,2,21,1500.5,2,0.5
2,0,18.5,1100,2,-3
2,1,19,1000,1,4
"""
COLUMNS = {"obs": ["room", "load"], "action": "valve", "reward": "profit", "episode": "day"}
COLUMNS |= {"order": "time", "ends": "truncated", "action_space": Discrete(3)}
HEADER, *LINES = CLEAN.splitlines()
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(text=CLEAN, **changes):
        (path := tmp_path / "log.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return up.Dataset.read(path, **COLUMNS | changes)

    return read


def frame():
    return pd.read_csv(io.StringIO(CLEAN))


def dated(*times):
    return frame().assign(time=times)[::-1].to_csv(index=False)


def test_each_row_is_paired_with_the_next_of_its_own_episode(read):
    data = read()
    steps = contents_of(data).steps
    assert steps.obs[:, 0].tolist() == [19.5, 20.25, 21, 18.5, 19]
    assert steps.acted.tolist() == [1, 1, 0, 1, 0]
    assert steps.truncated.tolist() == [0, 1, 0, 1, 0]
    assert steps.reward[steps.acted].tolist() == [-1.5, 2, -3]
    assert steps.action[steps.acted].tolist() == [0, 1, 2]
    assert (data.returns.tolist(), data.lengths.tolist()) == ([1, 1], [2, 1])


@pytest.mark.parametrize(("ends", "count"), [("terminated", 3), ("truncated", 2)])
def test_three_rows_without_next_observations(read, ends, count):
    data = read("\n".join([HEADER, *LINES[:3]]), ends=ends)
    assert len(data) == count
    assert contents_of(data).steps.terminated.sum() == (ends == "terminated")


SAVED = {
    "semicolons and decimal commas": GERMAN,
    "thousands": GERMAN.replace("1200,", "1.200,")
    .replace("1000", "1.000")
    .replace("1100", "1\u00a0100"),
    "quoted thousands": CLEAN.replace("1200.25", '"1,200.25"').replace("1000", '"1,000"'),
    "tabs": CLEAN.replace(",", "\t"),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "header": CLEAN.replace(HEADER, " Day , TIME,Room ,load, Valve,PROFIT"),
    "empty rows": "\n".join([HEADER, "", LINES[0], ",,,,,", "  ", ",,", *LINES[1:], "", ""]),
    "title": f"Export of room, load and valve\n\nSite;7\n{CLEAN}",
    "interleaved": "\n".join([HEADER, *(LINES[i] for i in (4, 2, 0, 3, 1))]),
    "spaces and a minus sign": CLEAN.replace(",-3", ", \N{MINUS SIGN}3 "),
    "ISO dates": dated("2025-01-09", "2025-01-10", "2025-01-11", "2025-02-01", "2025-02-02"),
    "day first": dated("30.01.2025", "31.01.2025", "01.02.2025", "09.02.2025", "10.02.2025"),
    "month first": dated("1/30/2025", "1/31/2025", "2/1/2025", "2/9/2025", "2/10/2025"),
    "either, in one order": dated("1/8/2025", "1/9/2025", "1/10/2025", "2/9/2025", "2/10/2025"),
    "compact": dated(20250130, 20250131, 20250201, 20250202, 20250203),
    "clock": dated("8:00", "9:00", "10:00", "9:00", "10:00"),
    "offsets": dated(
        *(f"2025-10-26T0{x}:00" for x in ("1:00+02", "2:00+02", "2:00+01", "3:00+01", "4:00+01"))
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_people_save_it_gives_the_same_data(read, name):
    assert_same(read(SAVED[name]), read())


def test_parquet_and_data_frames_give_the_same_data(read, tmp_path):
    table = frame().assign(time=lambda x: pd.Timestamp("2025") + pd.to_timedelta(x.time, "h"))
    table.to_parquet(tmp_path / "log.parquet")
    table.set_index("time").to_parquet(tmp_path / "indexed.parquet")
    for source in table, table.set_index(["day", "time"]), *tmp_path.glob("*.parquet"):
        assert_same(up.Dataset.read(source, **COLUMNS), read())
    table["both"] = list(table[["room", "load"]].to_numpy())
    given = {"obs": "both", "observation_space": Box(0, 2_000, (2,))}
    assert_same(up.Dataset.read(table, **COLUMNS | given), read())


REFUSED = {
    "line 3, column 'room' is empty or NaN": CLEAN.replace("20.25", ""),
    "line 6, column 'room': 'NaN' is not a number": f"T\n\n{HEADER}\n \n{LINES[0]}\n1,1,NaN,1,1,1",
    "line 4, column 'profit': inf is not a finite": CLEAN.replace(",0.5\n", ",inf\n"),
    "line 5, column 'valve': 3 is not one of the choices 0 to 2": CLEAN.replace("1100,2", "1100,3"),
    "line 5, column 'valve': 1.5 is not one of": CLEAN.replace("1100,2", "1100,1.5"),
    "line 2 has 7 cells": CLEAN.replace("19.5", "19,5"),
    "line 3, column 'room': '20.25' is not a number|'19,5' is not": GERMAN.replace(
        "20,25", "20.25"
    ),
    "'1,200' could have a decimal mark": f'{HEADER}\n1,0,1,"1,200",0,1\n1,1,1,980,0,1',
    "day or the month first": dated("1/2/2025", "2/1/2025", "3/1/2025", "1/1/2025", "2/2/2025"),
    "00:00 is written after greater": frame()
    .assign(time=["22:00", "23:00", "00:00", "1:00", "2:00"])
    .to_csv(),
    "2022025 is written after greater": frame()
    .assign(day=1, time=[29012025, 30012025, 31012025, 1022025, 2022025])
    .to_csv(),
    "the year, the day": dated("25-01-30", "25-01-31", "25-02-01", "25-02-02", "25-02-03"),
    "'soon' is no number, and no date": dated("2025-01-09", "soon", *["2025-02-01"] * 3),
    "line 7, column 'time' repeats the time": CLEAN + LINES[-1],
    "Did you mean 'rooms'": CLEAN.replace("room", "rooms"),
    "several columns called 'room'": "\n".join([f"{HEADER},room", *(f"{x},1" for x in LINES)]),
    "not UTF-8": CLEAN.encode("utf-16"),
    "no rows": HEADER,
    "is empty": "",
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_flaw_is_named_with_its_place(read, message):
    with pytest.raises(up.UpslopeError, match=message):
        read(REFUSED[message])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ends": None}, "Say how episodes end"),
        ({"action_space": None}, "env or action_space"),
        (
            {"action_space": Box(0, 1, (1,))},
            "line 4, column 'valve': 2 is outside the bounds 0 to 1",
        ),
        ({"observation_space": Box(0, 99, (2,))}, "line 2, column 'load': 1200.25 is outside"),
        ({"observation_space": Box(0, 1, (3,))}, "has 3 entries"),
        ({"observation_space": Dict(a=Box(0, 1, (2,)))}, "must be a dict of column names"),
        ({"terminated": "valve"}, "line 4, column 'valve': '2' is neither true nor false"),
        ({"episode": ["day", "time"]}, "no transition"),
        ({"probability": "room"}, "a probability must be"),
        ({"rewards": "profit"}, "Did you mean 'reward'"),
    ],
)
def test_columns_that_do_not_fit_are_refused(read, changes, message):
    with pytest.raises(up.UpslopeError, match=message):
        read(**changes)


def test_decimal_settles_what_is_ambiguous(read):
    text = f'{HEADER}\n1,0,1,"1,200",0,1\n1,1,1,980,0,1'
    loads = [contents_of(read(text, decimal=x)).steps.obs[0, 1] for x in ".,"]
    assert loads == pytest.approx([1_200, 1.2])


def test_flags_end_episodes_and_rows_after_the_last_are_truncated():
    table = frame().assign(done=["no", "TRUE", "false", "0", "0"])
    given = COLUMNS | {"episode": None, "order": None, "ends": None, "terminated": "done"}
    data = up.Dataset.read(table, **given)
    assert data.lengths.tolist() == [2, 2]
    assert contents_of(data).steps.terminated.tolist() == [0, 1, 0, 0, 0, 0]


def test_a_flag_on_every_row_of_an_episode_is_refused():
    with pytest.raises(up.UpslopeError, match="cut 2 single rows off the 2 episodes"):
        up.Dataset.read(frame().assign(done=[1, 1, 1, 0, 0]), **COLUMNS, terminated="done")


def test_saving_keeps_the_reward_of_a_last_row(read, tmp_path):
    read().save(tmp_path / "saved")
    assert up.Dataset.read(tmp_path / "saved").returns.tolist() == [1, 1]


def test_next_observations_keep_the_last_row_and_show_breaks():
    table = frame().assign(room2=[20.25, 7, 8, 19, 9], load2=[980, 1500.5, 1, 1000, 2])
    table.loc[0, "room2"] += 1e-6
    with pytest.warns(up.UpslopeWarning, match="row 1, .* at 1 such rows"):
        data = up.Dataset.read(table, **COLUMNS, next_obs=["room2", "load2"])
    assert data.lengths.tolist() == [2, 1, 2]
    assert contents_of(data).steps.obs[:, 0].tolist() == [19.5, 20.25, 7, 21, 8, 18.5, 19, 9]


def test_no_transition_crosses_a_gap_in_a_regular_log():
    table = pd.DataFrame({"t": np.delete(np.arange(40), [10, 11]), "a": 0})
    with pytest.warns(up.UpslopeWarning, match="row 10, column 't' follows a gap"):
        data = up.Dataset.read(table, obs="t", action="a", order="t", action_space=Discrete(2))
    assert (data.lengths.tolist(), data.returns) == ([9, 27], None)


def test_terminations_at_one_length_look_like_a_time_limit():
    table = pd.DataFrame({"e": np.arange(20) // 5, "a": 0})
    given = {"obs": "e", "action": "a", "reward": "a", "episode": "e", "action_space": Discrete(2)}
    with pytest.warns(up.UpslopeWarning, match="4 of 4 episodes are terminated at step 5"):
        data = up.Dataset.read(table, **given, ends="terminated")
    assert "time-limit" in [x.kind for x in up.check(data).findings]
    checkup = up.check(up.Dataset.read(table, **given, ends="truncated"))
    assert "time-limit" not in [x.kind for x in checkup.findings]
    assert (checkup.coverage, checkup.agents) == ({"action": 0.5}, ("bc", "iql"))
    assert "Episodes: 4, of 4 to 4 transitions" in str(checkup)


def test_nested_spaces_and_masks():
    table = pd.DataFrame({"x": [1.5, 2], "n": [-1, 1], "m": [5, 6], "p": [4, 3], "ok": [1, 0]})
    table = table.assign(yes=True, zero=0)
    spaces = {
        "observation_space": Dict(a=Tuple([Box(0, 9, (1,)), MultiDiscrete([3, 9], start=[-1, 0])])),
        "action_space": Dict(
            [("z", Discrete(2, start=5)), ("p", Box(0, 4, ())), ("b", Discrete(1))]
        ),
    }
    given = {"obs": {"a": {0: "x", 1: ["n", "m"]}}, "action": {"z": "m", "p": "p", "b": "zero"}}
    for mask in {"z": ["ok", "yes"]}, ["ok", "yes", "yes"]:
        steps = contents_of(up.Dataset.read(table, **spaces, **given, mask=mask)).steps
        assert steps.mask.tolist() == [[1, 1, 1], [1, 0, 1]]
    assert steps.obs["a"][1].tolist() == [[-1, 5], [1, 6]]
    assert (steps.action["z"].tolist(), steps.action["p"].tolist()) == ([0, 1], [1, 0.5])
    with pytest.raises(up.UpslopeError, match="row 1, column 'm': 6 is ruled out by its mask"):
        up.Dataset.read(table, **spaces, **given, mask={"z": ["yes", "ok"]})


def test_next_mask_is_read_from_its_own_columns():
    table = pd.DataFrame({"x": [0.0, 1], "next_x": [1.0, 2], "a": [0, 1], "yes": True})
    table = table.assign(ok=[1, 0], next_ok=[0, 0])
    given = {"obs": "x", "next_obs": "next_x", "action": "a", "action_space": Discrete(2)}
    data = up.Dataset.read(table, **given, mask=["ok", "yes"], next_mask=["next_ok", "yes"])
    assert contents_of(data).steps.mask.tolist() == [[1, 1], [0, 1], [0, 1]]


def test_a_unix_time_keeps_its_changes():
    table = pd.DataFrame({"t": 1.7e9 + np.arange(9.0), "a": 0})
    data = up.Dataset.read(table, obs="t", action="a", action_space=Discrete(2))
    stored = steps_for(data, spaces_for(data, observation_keys({}))).obs
    assert (stored.dtype, np.diff(stored[:, 0]).tolist()) == (np.float32, [1] * 8)


def test_a_file_past_the_memory_is_refused_before_it_is_parsed(read, tmp_path, monkeypatch):
    frame().to_parquet(tmp_path / "log.parquet")
    monkeypatch.setattr(rows, "usable_bytes", lambda: 500)
    with pytest.raises(up.UpslopeError, match="GB of memory"):
        read(b"\xff" * 100)
    with pytest.raises(up.UpslopeError, match="GB of memory"):
        up.Dataset.read(tmp_path / "log.parquet", **COLUMNS)
