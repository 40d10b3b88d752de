"""Reads and writes results.json, from which `make reference` makes the manual's tables.

A table has a `command`, a `note` on its method, `columns` and `rows`. Its first `keys` cells
identify a row, and each row says what hardware it was measured `on`.
"""

import json
import os
import platform
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

FILE = Path(__file__).with_name("results.json")


def read() -> dict[str, Any]:
    return json.loads(FILE.read_text(encoding="utf-8"))


def write(tables: dict[str, Any]) -> None:
    """Write the file with one line for each row."""
    text = json.dumps(tables, indent=2, ensure_ascii=False)
    text = re.sub(
        r'(?s)\{\n +"cells".*?\n +\}|(?<="columns": )\[.*?\n +\]',
        lambda found: json.dumps(json.loads(found[0]), ensure_ascii=False),
        text,
    )
    FILE.write_text(text + "\n", encoding="utf-8")


def record(name: str, *cells: object, cores: int | None = None, on: str | None = None) -> None:
    """Print a row, and store it in the table `name` in place of the row with the same key."""
    shown = [re.sub(r"(?<![\w.])-(?=\d)", "\N{MINUS SIGN}", str(cell)) for cell in cells]
    print(f"{name}: {' | '.join(shown)}", flush=True)
    tables = read()
    columns, keys, rows = (tables[name][x] for x in ("columns", "keys", "rows"))
    if len(shown) != len(columns):
        raise ValueError(f"The table {name} has the columns {columns}.")
    index = next((i for i, x in enumerate(rows) if x["cells"][:keys] == shown[:keys]), len(rows))
    rows[index : index + 1] = [{"cells": shown, "on": on or hardware(cores)}]
    write(tables)


def hardware(cores: int | None = None) -> str:
    """The processor, and the cores in use: by default all that this process may use."""
    cores, info = cores or len(os.sched_getaffinity(0)), Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{cores} core{'s' * (cores > 1)} of {model[1] if model else platform.machine()}"


def median_and_range(values: Sequence[float], digits: int) -> str:
    low, middle, high = min(values), statistics.median(values), max(values)
    text = f"{middle:,.{digits}f}"
    return text if len(values) == 1 else f"{text} ({low:,.{digits}f} to {high:,.{digits}f})"


def listed(values: Iterable[float]) -> str:
    """Each value, rounded to a whole number."""
    return ", ".join(f"{x:,.0f}" for x in values)
