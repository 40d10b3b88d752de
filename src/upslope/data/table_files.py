"""The named columns of a CSV file, a Parquet file or a DataFrame."""

import contextlib
import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from upslope.core.errors import UpslopeError, brief, unknown_name
from upslope.core.extras import import_extra
from upslope.data.rows import require_memory

_TEXT_SUFFIXES = ".csv", ".tsv"
TABLE_SUFFIXES = *_TEXT_SUFFIXES, ".parquet", ".pq"
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 100
_LONGEST_LINE = 2**24


class Table(NamedTuple):
    """Columns under the names that were asked for, without the rows that are empty in all."""

    title: str
    frame: Any
    """Its index holds the number by which the user knows each row."""
    delimiter: str | None = None

    def place(self, row: int, name: str) -> str:
        label = self.frame.index[row]
        return f"{self.title}, {'line' if self.delimiter else 'row'} {label}, column {name!r}"


def read_table(source: Any, names: Sequence[str]) -> Table:
    """The named columns. Names match in any letter case, whatever the spaces around them."""
    pandas, names = _imported("pandas"), list(dict.fromkeys(names))
    if isinstance(source, pandas.DataFrame):
        table = _of_frame("The DataFrame", source, names)
    else:
        with _reading(source):
            is_text = source.suffix.lower() in _TEXT_SUFFIXES
            table = _of_text(source, names) if is_text else _of_parquet(source, names)
    frame = table.frame.dropna(how="all")
    if frame.empty:
        raise UpslopeError(f"{table.title} has no rows under its header.")
    return table._replace(frame=frame)


def _imported(module: str) -> Any:
    return import_extra(module, "tables", "Reading a table")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    arrow = _imported("pyarrow")
    try:
        yield
    except OSError as error:
        raise UpslopeError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (UnicodeError, csv.Error, arrow.ArrowException) as error:
        if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
            raise UpslopeError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
        raise UpslopeError(f"Cannot read {path} as a table: {error!s:.200}") from None


def _plain(name: object) -> str:
    return " ".join(str(name).split()).casefold()


def _positions(title: object, header: Iterable[Any], names: Sequence[str]) -> list[int]:
    header, found = list(map(str, header)), []
    plain = list(map(_plain, header))
    for name in names:
        if _plain(name) not in plain:
            known = [x.strip() for x in header if x.strip()]
            listed = f"Its columns are {brief(known)}."
            raise unknown_name(f"column of {title}:", name, known, listed)
        if header.count(name) != 1 and plain.count(_plain(name)) > 1:
            raise UpslopeError(f"{title} has several columns called {name!r}. Rename all but one.")
        found.append(header.index(name) if name in header else plain.index(_plain(name)))
    return found


def _of_frame(title: str, frame: Any, names: Sequence[str]) -> Table:
    """The index may hold columns too. Rows are numbered from 0."""
    levels = [x for x in frame.index.names if x is not None and x not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    frame = frame.iloc[:, _positions(title, frame.columns, names)].set_axis(names, axis=1)
    return Table(title, frame.reset_index(drop=True))


def _of_parquet(path: Path, names: Sequence[str]) -> Table:
    if path.is_dir():
        raise UpslopeError(f"{path} is a folder. Read it with pandas, and pass the DataFrame.")
    with path.open("rb") as content:
        file = _imported("pyarrow.parquet").ParquetFile(content)
        header = file.schema_arrow.names
        wanted = [header[i] for i in _positions(path, header, names)]
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        parts = [x.column(i) for x in groups for i in range(x.num_columns)]
        owners = tuple(f"{name}." for name in wanted)
        count = sum(x.num_values for x in parts if f"{x.path_in_schema}.".startswith(owners))
        require_memory(8 * count, path)
        frame = file.read(list(dict.fromkeys(wanted))).to_pandas(ignore_metadata=True)
    return _of_frame(str(path), frame, names)


def _of_text(path: Path, names: Sequence[str]) -> Table:
    """A CSV file's columns. Cells stay text, since the decimal mark is not known yet."""
    require_memory(path.stat().st_size, path)
    line, delimiter, header = _header(path, names)
    arrow, compute = _imported("pyarrow.csv"), _imported("pyarrow.compute")
    wanted, ragged = [str(i) for i in _positions(path, header, names)], []

    def on_ragged(row: Any) -> str:
        ragged.append(row)
        return "error" if row.text.strip(f" \t{delimiter}") else "skip"

    try:
        table = arrow.read_csv(
            path,
            arrow.ReadOptions(
                use_threads=False,
                block_size=_LONGEST_LINE,
                skip_rows=line,
                column_names=list(map(str, range(len(header)))),
            ),
            arrow.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_ragged,
            ),
            arrow.ConvertOptions(
                include_columns=list(set(wanted)), column_types=dict.fromkeys(wanted, "string")
            ),
        )
    except ValueError:
        if not (ragged and (row := ragged[-1]).text.strip(f" \t{delimiter}")):
            raise
        raise UpslopeError(
            f"{path}, line {row.number} has {row.actual_columns} cells, and the header has "
            f"{row.expected_columns}: {brief(row.text)}. Correct or remove that line."
        ) from None
    cells = (compute.utf8_trim_whitespace(table[x]) for x in wanted)
    cells = (compute.if_else(compute.equal(x, ""), None, x) for x in cells)
    pandas = _imported("pandas")
    columns = {x: pandas.arrays.ArrowStringArray(y) for x, y in zip(names, cells, strict=True)}
    lines = line + 1 + np.arange(len(table) + len(ragged))
    lines = np.setdiff1d(lines, [row.number for row in ragged], assume_unique=True)
    return Table(str(path), pandas.DataFrame(columns, lines[: len(table)]), delimiter)


def _header(path: Path, names: Sequence[str]) -> tuple[int, str, list[str]]:
    """The first line that holds the most of the names: its number, its delimiter and its cells."""
    wanted = set(map(_plain, names))
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = iter(lambda: file.readline(_LONGEST_LINE), "")
        opening = list(itertools.islice(lines, _MOST_TITLE_LINES))
    readings = [
        (number, delimiter, next(csv.reader([text], delimiter=delimiter, skipinitialspace=True)))
        for number, text in enumerate(opening, 1)
        for delimiter in _DELIMITERS
        if text.strip() and (delimiter in text or delimiter == ",")
    ]
    if not readings:
        raise UpslopeError(f"{path} is empty.")
    best = max(readings, key=lambda x: (len(wanted & set(map(_plain, x[2]))), len(x[2]) > 1))
    if best[0] == len(opening) < _MOST_TITLE_LINES:
        raise UpslopeError(f"{path} has no rows under its header.")
    return best
