"""Reads a source's columns as an analysis would."""

import numpy as np
import pandas as pd

import fedcomp as fc
from fedcomp.tables import Schema


def reader_of(data, schema=None, **options):
    return fc.open_source(data, **options).reader(Schema(schema))


def numbers(data, name, schema=None, **options):
    values = reader_of(data, schema, **options).numbers(name)
    return [None if np.isnan(value) else value for value in values]


def levels(data, name, schema, **options):
    codes = reader_of(data, schema, **options).levels(name).codes
    return [None if code < 0 else int(code) for code in codes]


def described(data, schema=None, min_rows=1):
    columns = reader_of(data, schema).describe(None, min_rows)
    return {column.pop("name"): column for column in columns}


def written(folder, content, name="site.csv"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def counts(data, name, schema=None):
    """Each level's rows, in the levels' order."""
    rules = (schema or {}).get("columns", {})
    category = {**(schema or {}), "columns": {name: {"type": "category", **rules.get(name, {})}}}
    found = reader_of(data, category).levels(name)
    pairs = zip(found.names, np.bincount(found.codes + 1, minlength=999)[1:], strict=False)
    return {level: count for level, count in pairs if count}


def warnings_of(data, schema=None):
    source = fc.open_source(data)
    source.reader(Schema(schema)).describe(None, 1)
    return [notice.text for notice in source.take_warnings()]


PATIENTS = pd.DataFrame(
    {
        "age": [63, 41, 56, 70, 38, 59],
        "weight": [72.3, None, 1200.25, -0.125, 0.1, 1.234],
        "city": ["Zürich", "Genève", None, "Zürich", "Genève", "Zürich"],
        "dx": ["0389", "389", "345.10", "345.1", "0389", "0389"],
        "seen": pd.to_datetime(["1970-01-03", "1950-12-31", None, *["2024-02-29"] * 3]),
    }
)


def assert_is_patients(data):
    types = [column["type"] for column in described(data).values()]
    assert types == ["number", "number", "category", "number", "date"]
    assert numbers(data, "age") == [63, 41, 56, 70, 38, 59]
    assert numbers(data, "weight") == [72.3, None, 1200.25, -0.125, 0.1, 1.234]
    assert counts(data, "city") == {"Genève": 2, "Zürich": 3}
    assert counts(data, "dx") == {"0389": 3, "389": 1, "345.10": 1, "345.1": 1}
    assert numbers(data, "seen") == [2, -6941, None, 19782, 19782, 19782]
    assert warnings_of(data) == []
