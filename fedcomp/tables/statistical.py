"""Reads SPSS, Stata and SAS files, with their value labels and missing codes."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from fedcomp.core.errors import FormatError
from fedcomp.core.extras import require_extra
from fedcomp.core.sources import Notice
from fedcomp.core.values import Array
from fedcomp.tables import limits
from fedcomp.tables.frames import from_frame
from fedcomp.tables.schema import Schema
from fedcomp.tables.spelling import is_missing, level_of
from fedcomp.tables.table import MICROSECONDS_A_DAY, Column, Table

# Each is named as pyreadstat's function is, and has the start of its files.
_STARTS = {
    "sav": rb"\$FL[23].*\x00",
    "por": rb".{200,}SPSSPORT",
    "dta": rb"<stata_dta>|[\x66-\x73][\x01\x02]\x01\x00",
    "sas7bdat": rb"\x00{12}\xc2\xea\x81\x60",
    "xport": rb"HEADER RECORD\*{7}LIB",
}


# A column's display format is all that says what its numbers count. Each family has its pattern,
# its first day, and the length of its unit. A duration has no first day.
_SPSS = (
    (r"[AEJS]?DATE|QYR|MOYR|WKYR|DATETIME|YMDHMS", "1582-10-14", "s"),
    (r"[DM]?TIME", None, "s"),
)
_SAS = (
    (r"TIME(AMPM)?|TOD|HHMM|HOUR|MMSS|(E|B|IS)8601(T[MXZ]|LZ)|NLTIM.*", None, "s"),
    (
        r"DATE(TIME|AMPM)|DT(DATE|MONYY|WKDATX|YEAR|YYQC)|(E|B|IS)8601(D[NTXZ]|LX)|MDYAMPM"
        r"|NLDATM.*|[A-Z]{3}DFDT",
        "1960-01-01",
        "s",
    ),
    (
        r"DATE|DAY|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|DOWNAME|JUL(DAY|IAN)|PDJUL[GI]"
        r"|MON(NAME|TH|YY)|QTRR?|WEEK(DAT[EX]|DAY|[UVW])|WORDDAT[EX]|YEAR|YYMON|YYWEEK[UVW]"
        r"|(E|B|IS)8601DA|NLDATE.*|[A-Z]{3}DF(D[DEN]|DWN|M[NY]|W[DK]X)|MINGUO|NENGO|H(EB)?DATE",
        "1960-01-01",
        "D",
    ),
)
_STATA = (
    (r"%-?t[cC]([Hh]{2}|[Mm]{2}|[Ss]{2}|\.s*|[aApP]\.?[mM]|[:_])+", None, "ms"),
    (r"%-?t[cC].*", "1960-01-01", "ms"),
    (r"%-?t?d.*", "1960-01-01", "D"),
    *((rf"%-?t{unit}.*", "1960-01-01", unit) for unit in "wmqh"),
)
_FAMILIES = {"sav": _SPSS, "por": _SPSS, "dta": _STATA, "sas7bdat": _SAS, "xport": _SAS}
_MICROSECONDS = {"ms": 1000, "s": 10**6, "D": MICROSECONDS_A_DAY}
_PERIODS_A_YEAR = {"w": 52, "m": 12, "q": 4, "h": 2}


def package_of(start: bytes) -> str | None:
    return next((name for name, first in _STARTS.items() if re.match(first, start, re.S)), None)


def catalog_of(path: Path) -> Path | None:
    """The file from which a SAS table takes its value labels."""
    with path.open("rb") as file:
        if package_of(file.read(512)) not in ("sas7bdat", "xport"):
            return None
    places = (path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat"))
    return next(filter(Path.is_file, places), None)


def read_statistical(
    path: Path, package: str, schema: Schema, only: Callable[[str], bool] | None
) -> Table:
    require_extra("files", "pyreadstat", "Reading SPSS, Stata and SAS")
    import pyreadstat

    read = getattr(pyreadstat, f"read_{package}")
    encoding = {"encoding": schema.encoding} if schema.encoding and package != "por" else {}
    notices = [Notice(f"{path} is a .{package} file. What it declares missing is missing.")]
    damaged = f"{path} is a damaged .{package} file"
    try:
        if package == "xport" and path.stat().st_size % 80:
            raise ValueError  # It has no count of its rows, but comes in records of 80 bytes.
        about = read(str(path), metadataonly=True, **encoding)[1]
        used = list(filter(only, about.column_names)) or about.column_names
        limits.require_shape(path, about.number_rows or 0, len(used))
        # Some formats do not say how many rows they have.
        most = 1 + min(limits.WHOLE.rows, limits.WHOLE.cells // max(len(used), 1))
        frame = read(
            str(path),
            usecols=used if only else None,
            row_limit=most if about.number_rows is None else 0,
            # Its own conversion knows few formats, and wraps a duration at 24 hours.
            disable_datetime_conversion=True,
            **encoding,
        )[0]
        forms = {name: _bare(form or "") for name, form in about.original_variable_types.items()}
        labels = about.variable_value_labels
        if catalog := catalog_of(path):
            damaged = f"{catalog}, which has the value labels of {path}, cannot be read"
            listed = pyreadstat.read_sas7bcat(str(catalog), **encoding)[1].value_labels
            listed = {_bare(form): values for form, values in listed.items()}
            labels = {name: listed[form] for name, form in forms.items() if form in listed}
            notices.append(Notice(f"{path} takes its value labels from {catalog}."))
    except FormatError:
        raise
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, ValueError, OverflowError):
        raise FormatError(f"{damaged}, or needs its `encoding` in the schema.") from None
    for name, values in frame.items():
        if values.dtype.kind not in "iuf":
            continue
        if (moments := _moments(values.to_numpy(float), package, forms[name])) is not None:
            frame[name] = moments
        elif about.readstat_variable_types[name] == "float":
            frame[name] = values.astype(np.float32)  # Stata's default type.
    table = from_frame(frame, str(path), schema)
    columns = []
    for name, column in zip(frame.columns, table.columns, strict=True):
        named, notice = _labelled(column, labels.get(name, {}), path)
        columns.append(named)
        notices += filter(None, [notice])
    return attrs.evolve(table, columns=columns, notices=notices)


def _bare(form: str) -> str:
    """A format's name without its width: DATE for DATE9., and $SEX for $sex."""
    return form if form.startswith("%") else re.sub(r"\d*\.?\d*$", "", form).upper()


def _moments(numbers: Array, package: str, form: str) -> Array | None:
    """Returns dates or durations, if that is what the format shows."""
    families = (rest for pattern, *rest in _FAMILIES[package] if re.fullmatch(pattern, form))
    start, unit = next(families, (None, None))
    if unit is None:
        return None
    if periods := _PERIODS_A_YEAR.get(unit):
        years, part = np.divmod(np.floor(np.clip(numbers, -1e5, 1e5)), periods)
        months, days = (0, 7 * part) if unit == "w" else (part * 12 // periods, 0)
        first = np.datetime64(start, "M") + (12 * years + months).astype("m8[M]")
        return np.asarray(first.astype("M8[us]") + np.asarray(days).astype("m8[D]"))
    # Anything further off than 100,000 years is refused as a date anyway.
    lengths = np.rint(np.clip(numbers * _MICROSECONDS[unit], -3e18, 3e18)).astype("m8[us]")
    return np.asarray(lengths if start is None else np.datetime64(start, "us") + lengths)


def _labelled(
    column: Column, labels: Mapping[Any, str], path: Path
) -> tuple[Column, Notice | None]:
    """A column is a category if every value in it has a label."""
    named = {
        level_of(code if isinstance(code, str) else float(code)): level_of(label)
        for code, label in labels.items()
        if label.strip()
    }
    if not named:
        return column, None
    codes = {code for code in column.cells.levels(".") if not is_missing(code)}
    if not codes & named.keys():
        return column, None
    if codes <= named.keys():
        return attrs.evolve(column, value_labels=named), None
    text = (
        f"{path}, column {column.name!r}: only some values have labels, so the labels are not "
        "used. If a labelled value stands for no answer, list it under `missing` in a schema."
    )
    return column, Notice(text, column.name, is_warning=True)
