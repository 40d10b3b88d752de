"""A table's cells as numbers, flags and times. What could be read in two ways is refused."""

import contextlib
import functools
import re
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from upslope.core.errors import UpslopeError, brief
from upslope.core.extras import import_extra
from upslope.data.table_files import Table

_WORDS = {"true": "1", "yes": "1", "on": "1", "false": "0", "no": "0", "off": "0"}
_WORDS |= {"t": "1", "y": "1", "f": "0", "n": "0"}
_COMPACT_DATE = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
_OTHER = {".": ",", ",": "."}
_SPACES = " '\u2019\u00a0\u202f"


def _grouped(marks: str) -> str:
    """The pattern of a whole number whose thousands are set apart."""
    return rf"[-+]?[1-9][0-9]{{0,2}}(?:[{marks}][0-9]{{3}})+"


class Cells:
    """The columns of a table. Those in `numeric` show which decimal mark it uses."""

    def __init__(self, table: Table, numeric: Sequence[str], decimal: str | None) -> None:
        self.table, self._numeric, self._decimal = table, numeric, decimal
        self._pandas = import_extra("pandas", "tables", "Reading a table")

    def numbers(self, name: str) -> NDArray[np.float64]:
        """[rows]; or for a column of arrays, [rows, entries]."""
        column = self._filled(name)
        if isinstance(column.iloc[0], np.ndarray | list | tuple):
            try:
                return np.array(column.tolist(), np.float64).reshape(len(column), -1)
            except (TypeError, ValueError):
                raise UpslopeError(
                    f"{self.table.title}, column {name!r} must hold arrays of numbers, all of one "
                    "length."
                ) from None
        values = self._parsed(name)
        self._refuse(name, np.isnan(values), "is not a number. Write one, and choices by number")
        return values

    def flags(self, name: str) -> NDArray[np.bool_]:
        values = self.numbers(name)
        is_invalid = (values * values != values).reshape(len(values), -1).any(axis=1)
        self._refuse(name, is_invalid, "is neither true nor false")
        return values.astype(bool)

    def groups(self, name: str) -> NDArray[np.int64]:
        """A number for each distinct value, in their order."""
        codes, labels = self._pandas.factorize(self._filled(name))
        if self._is_text(name):
            labels = self._pandas.Series(labels).astype(str).str.strip()
            for reading in (self._pandas.to_numeric, lambda x: self._date_readings(x)[0]):
                with contextlib.suppress(ValueError, IndexError):
                    if len(np.unique(values := reading(labels))) == labels.nunique():
                        labels = values
                        break
        return np.asarray(np.unique(np.asarray(labels), return_inverse=True)[1][codes])

    def times(self, name: str) -> list[NDArray[Any]]:
        """Numbers by which rows can be put in order: one array for each way to read the dates."""
        column = self._filled(name)
        if column.dtype.kind in "mM":
            return [np.asarray(column.astype("int64"))]
        if column.dtype.kind == "f":
            return [self.numbers(name)]
        text = column.astype("string[pyarrow]").str.strip()
        if text.str.fullmatch(_COMPACT_DATE).all() and (readings := self._date_readings(text)):
            return readings
        with contextlib.suppress(ValueError, OverflowError):
            return [text.astype("int64[pyarrow]").to_numpy(np.int64)]
        is_dotted_date = text.str.fullmatch(r"\d\d?\.\d\d?\.\d\d(\d\d)?").iloc[0]
        if text.iloc[:1].str.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?").all() and not is_dotted_date:
            return [self.numbers(name)]
        if readings := self._date_readings(text):
            return readings
        with warnings.catch_warnings(action="ignore"):
            parsed = self._pandas.to_datetime(text, errors="coerce", utc=True)
        is_invalid = parsed.isna().to_numpy()
        advice = "is no number, and no date in the form of the others. Write it as 2025-01-31 14:00"
        self._refuse(name, is_invalid if is_invalid.any() else ~is_invalid, advice)
        raise AssertionError

    def time_kind(self, name: str) -> Literal["number", "clock", "date"]:
        first = str(self.table.frame[name].iloc[0]).strip()
        if re.fullmatch(r"\d\d?:[\d:.]+( [AaPp][Mm])?", first):
            return "clock"
        return "number" if re.fullmatch(r"[-+]?\d*[.,]?\d+", first) else "date"

    def _date_readings(self, text: Any) -> list[NDArray[np.int64]]:
        """Dates as ISO 8601, or else with the day first and with the month first."""
        pandas, (codes, dates) = self._pandas, self._pandas.factorize(text)
        guess, readings = pandas.tseries.api.guess_datetime_format, []
        with warnings.catch_warnings(action="ignore"):
            forms = [guess(dates[0], dayfirst=x) for x in (True, False)]
        forms += [f"%d{x}%m{x}%y{time}" for x in "./-" for time in ("", " %H:%M", " %H:%M:%S")]
        days = "%m/%d/%y", "%m-%d-%y", "%y/%m/%d", "%y-%m-%d"
        forms += [f"{day}{time}" for day in days for time in ("", " %H:%M", " %H:%M:%S")]
        forms += ["%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p"]
        forms += [f"{day} %I:%M{x} %p" for day in ("%m/%d/%Y", "%d/%m/%Y") for x in ("", ":%S")]
        for form in ("ISO8601", *filter(None, dict.fromkeys(forms))):
            with contextlib.suppress(ValueError):
                if not (parsed := pandas.to_datetime(dates, format=form, utc=True)).hasnans:
                    readings.append(np.asarray(parsed.astype("int64"))[codes])
            if readings and form == "ISO8601":
                break
        return readings

    def _is_text(self, name: str) -> bool:
        return self.table.frame[name].dtype.kind not in "biufmM"

    def _filled(self, name: str) -> Any:
        column = self.table.frame[name]
        if (is_empty := column.isna().to_numpy()).any():
            place = self.table.place(is_empty.argmax(), name)
            raise UpslopeError(f"{place} is empty or NaN. Fill it in, or remove its episode.")
        return column

    def _text(self, name: str) -> Any:
        return self.table.frame[name].dropna().astype("string[pyarrow]")

    def _parsed(self, name: str) -> NDArray[np.float64]:
        """A column as floats, with NaN for each cell that is not a number."""
        column = self.table.frame[name]
        if column.dtype.kind in "mM":
            return np.full(len(column), np.nan)
        if not self._is_text(name):
            return np.asarray(column, np.float64)
        text, mark = self._text(name), self._decimal_mark(name)
        if mark == ".":
            with contextlib.suppress(ValueError):
                return np.asarray(text.astype("float64[pyarrow]"), np.float64)
        text = text.str.strip().str.lower().replace(_WORDS).str.replace("\N{MINUS SIGN}", "-")
        marks = _OTHER[mark] + _SPACES
        is_grouped = text.str.fullmatch(rf"{_grouped(marks)}(?:[{mark}][0-9]*)?")
        text = text.mask(is_grouped, text.str.replace(f"[{marks}]", "", regex=True))
        text = text.mask(text.str.contains(_OTHER[mark], regex=False), "?").str.replace(mark, ".")
        with contextlib.suppress(ValueError):
            return np.asarray(text.astype("float64[pyarrow]"), np.float64)
        numbers = self._pandas.to_numeric(text, errors="coerce")
        return np.asarray(numbers.to_numpy(np.float64, na_value=np.nan))

    def _decimal_mark(self, name: str) -> str:
        """The column's decimal mark, or the table's if it has only numbers such as 1,234."""
        if self._decimal:
            return self._decimal
        if known := self._marks(name) or (self._all_marks if len(self._all_marks) == 1 else None):
            return min(known, key=".,".index)
        marks = ",." if self.table.delimiter == ";" or "," in self._all_marks else ","
        is_unclear = self._text(name).str.fullmatch(rf"[-+]?[1-9][0-9]{{0,2}}[{marks}][0-9]{{3}}")
        advice = "could have a decimal mark or thousands. Say decimal='.' or decimal=','"
        self._refuse(name, is_unclear.to_numpy(bool), advice)
        return "."

    @functools.cached_property
    def _all_marks(self) -> set[str]:
        return {x for name in self._numeric if self._is_text(name) for x in self._marks(name)}

    def _marks(self, name: str) -> set[str]:
        """The marks that some cell can have only as its decimal mark."""
        text, found = self._text(name), set()
        for mark in ".,":
            own = text[text.str.contains(mark, regex=False)]
            for part in (own.iloc[:100], own):  # The first few cells nearly always tell.
                has_it_last = part.str.contains(rf"[{mark}][0-9]+(?:[eE][-+]?[0-9]+)?$")
                if (has_it_last & ~part.str.fullmatch(_grouped(mark))).any():
                    found.add(mark)
                    break
        return found

    def _refuse(self, name: str, is_invalid: Any, flaw: str) -> None:
        if is_invalid.any():
            row = int(is_invalid.argmax())
            value = brief(str(self.table.frame[name].iloc[row]))
            raise UpslopeError(f"{self.table.place(row, name)}: {value} {flaw}.")
