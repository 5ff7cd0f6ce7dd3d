"""Reads a source's columns as an analysis would."""

import json

import numpy as np

import fedcomp as fc
from fedcomp.tables import Schema
from fedcomp.tables.view import Block, Level, Number, View


def matrix(source, terms, schema=None, **options):
    view = View(Schema(schema), (Block(tuple(terms)),), **options)
    [values] = source.read(fc.TensorType(np.float64, [None, len(terms)]), view.to_json())
    return values


def numbers(data, name, schema=None, **options):
    values = matrix(fc.open_source(data, **options), [Number(name)], schema)[:, 0]
    return [None if np.isnan(value) else value for value in values]


def levels(data, name, schema, **options):
    values = matrix(fc.open_source(data, **options), [Level(name)], schema)[:, 0]
    return [None if np.isnan(value) else int(value) for value in values]


def described(data, schema=None, **options):
    answer = json.loads(fc.open_source(data, **options).describe(View(Schema(schema)).to_json()))
    return answer["columns"] and {own.pop("name"): own for own in answer["columns"]}


def written(folder, content, name="site.csv"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
