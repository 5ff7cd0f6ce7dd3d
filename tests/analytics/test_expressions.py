import random
import sqlite3

import numpy as np
import pandas as pd
import pytest

import fedcomp as fc
from fedcomp.analytics.study.binding import Binder
from fedcomp.analytics.study.variables import Variable
from fedcomp.expressions.evaluation import Rows, evaluate
from fedcomp.expressions.nodes import from_json, to_json, to_text
from fedcomp.expressions.parsing import parse
from tests.analytics.support import deal, patients
from tests.analytics.trials import quick

VALUES = np.random.default_rng(0).choice([np.nan, np.nan, 0, 1, -1, 2.5, -3.5, 7], (3, 60))
COLUMNS = dict(zip("abc", VALUES, strict=True))
# Each as fedcomp and as SQLite write it. Without brackets, precedence is compared too.
FORMS = [
    *((f"({{}} {op} {{}})",) * 2 for op in ("+", "-", "*", "<", "<=", ">", ">=", "==", "!=")),
    *((f"({{}} {op} {{}})",) * 2 for op in ("and", "or")),
    *((form,) * 2 for form in ("({} or not {} < {} and {})", "({} - {} * {} - -{})", "abs({})")),
    *((form,) * 2 for form in ("({} in ({}, {}))", "({} not in ({}, 1))", "round({})")),
    *((f"{name}({{}}, {{}})",) * 2 for name in ("min", "max", "coalesce")),
    ("({} / {})", "(1.0 * {} / {})"),
    ("missing({})", "({} is null)"),
    ("if_else({0}, {1}, {2})", "(case when {0} then {1} when not {0} then {2} end)"),
]


def random_expression(rng, depth):
    if not depth or rng.random() < 0.15:
        return (rng.choice(["a", "b", "c", "a", "b", "0.0", "2.0", "true", "false"]),) * 2
    parts = [random_expression(rng, depth - 1) for _ in range(4)]
    forms = zip(rng.choice(FORMS), zip(*parts, strict=True), strict=True)
    return tuple(form.format(*(f" {text}" for text in texts)) for form, texts in forms)


def values_of(node, columns):
    bound = Binder(lambda name: Variable(name.name, name.name)).bind(node).node
    rows = Rows(len(columns["a"]), "site", columns.__getitem__, columns.__getitem__)
    return evaluate(from_json(to_json(bound)), rows)


def test_expressions_give_sqlites_results_and_read_one_row():
    database, rng = sqlite3.connect(":memory:"), random.Random(0)
    pd.DataFrame(COLUMNS).to_sql("t", database)
    for _ in range(1000):
        ours, theirs = random_expression(rng, 3)
        wanted = np.array(database.execute(f"select {theirs} from t").fetchall(), float)[:, 0]
        node = parse(ours)
        np.testing.assert_allclose(values_of(node, COLUMNS), wanted, rtol=1e-12, err_msg=ours)
        alone = values_of(node, {name: values[7:8] for name, values in COLUMNS.items()})
        np.testing.assert_allclose(alone, wanted[7:8], rtol=1e-12)
        assert parse(to_text(node)) == node
    database.close()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os').system('true')", "Cannot read this"),
        ("eval('1')", "no function eval"),
        ("a[0]", "expected an operator"),
        ("sum(a)", "no function sum"),
        ("(" * 1000 + "a" + ")" * 1000, "nested at most"),
        ("-" * 1000 + "a", "nested at most"),
        ("+".join("a" * 1000), "nested 64 deep"),
        ("max(" + ",".join("a" * 1500) + ")", "at most 1,000 parts"),
        ("a" * 5000, "longer than"),
        ("1 < a < 2", "two comparisons"),
        ("age >= (18", r"character 11:\n  age >= \(18\n {12}\^"),
    ],
    ids=lambda text: text[:20],
)
def test_what_is_no_expression_is_refused(text, message):
    with pytest.raises(fc.InvalidValueError, match=message):
        parse(text)


def test_derived_columns_can_neither_loop_nor_blow_up():
    doubling = {f"x{n + 1}": f"x{n} + x{n}" for n in range(40)} | {"x0": "age"}
    for derive, message in ((doubling, "at most 1,000 parts"), ({"x40": "x40"}, "from itself")):
        with pytest.raises(fc.InvalidValueError, match=message):
            quick(deal(patients()), {"derive": derive}).count("x40 > 1")


def test_conditions_on_levels_dates_sites_and_odd_names():
    frame = patients().replace("low", "rIFN-g").assign(**{"HDL-C": lambda rows: rows.age})
    frame["seen"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(frame.age, "D")
    derive = {"band": "cut(age, [50, 65])", "kind": "if_else(dose > 1, 'big', 'small')"}
    study = quick(deal(frame), {"derive": derive})
    for where, wanted in {
        "age >= 70 or dose < 0.5": (frame.age >= 70) | (frame.dose < 0.5),
        "arm == rIFN-g and not (sex = m)": (frame.arm == "rIFN-g") & (frame.sex == "f"),
        "arm in [high, 'placebo']": frame.arm != "rIFN-g",
        "HDL-C>60": frame.age > 60,
        '"HDL-C" > 60': frame.age > 60,
        "age-dose > 60": frame.age - frame.dose > 60,
        "age > 40 and age == `HDL-C`": frame.age > 40,
        "band == '65+' and kind == big": (frame.age >= 65) & (frame.dose > 1),
        "seen < '2020-03-01' and days(date('2020-01-01'), seen) >= 40": frame.age.between(40, 59),
        "site == s1": frame.index % 3 == 1,
    }.items():
        assert study.count(where)["count"] == sum(wanted), where
    with pytest.raises(fc.InvalidValueError, match=r"(?s)no column 'agee'.*character 13"):
        study.count("dose > 1 or agee > 3")


@pytest.mark.parametrize(
    "text, slope", [("-age", -1), ("- age", -1), ("age-1", 1), ("age-half", 0.5), ("age-2", 7)]
)
def test_a_minus_is_a_hyphen_only_if_a_column_is_spelled_so(text, slope):
    frame = patients().assign(x=lambda rows: rows.age, half=lambda rows: rows.age / 2)
    frame = frame.assign(
        **{"age1": 3 * frame.age, "age_half": 5 * frame.age, "age-2": 7 * frame.age}
    )
    result = quick(deal(frame), min_cell=1).regress(text, ["x"])
    assert result["terms"]["x"]["coef"] == pytest.approx(slope)
