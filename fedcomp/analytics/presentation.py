"""A result's tables as text cells, for the terminal, the page and CSV alike."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import attrs

from fedcomp.core.formatting import counted, format_bytes

Content: TypeAlias = Mapping[str, Any]

HIDDEN = "*"
INDENT = "  "


@attrs.frozen
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = attrs.field(factory=list)


def figure(value: float | None, scale: float | None = None) -> str:
    """Shows as many decimals as give `scale`, or else the value, three digits."""
    if value is None:
        return ""
    size = abs(scale or value) or 1.0
    if not 1e-7 < size < 1e15:
        return f"{value:.3g}"
    return f"{value:z.{max(0, 2 - math.floor(math.log10(size)))}f}"


def _quantile(value: float, scale: float | None) -> str:
    text = figure(value, scale)
    return text.rstrip("0").rstrip(".") if "." in text and "e" not in text else text


def p_value(p: float | None) -> str:
    return "" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"


def headline(content: Content) -> str:
    sites, left_out = content["sites"], content["sites_left_out"]
    return (
        f"{counted(content['rows'], 'row')} used from {counted(len(sites), 'site')} "
        f"({', '.join(sites)}); {content['rows_dropped']:,} dropped there for missing values."
        + f" Left out, with all their rows: {', '.join(left_out)}."
        * bool(left_out)
    )


def traffic(content: Content) -> str:
    seen = content["who_saw_what"]
    size, clear = format_bytes(seen["upload_bytes"]), seen["uploads_in_the_clear"] or "none"
    names = " Names of columns and categories were shared openly." * seen["names_in_the_clear"]
    return (
        f"In {counted(seen['calls'], 'call')} the sites sent {counted(seen['uploads'], 'upload')} "
        f"({size}), {clear} of them in the clear.{names}"
    )


def tables(content: Content) -> Iterator[Table]:
    if "columns" in content:
        yield grouped_table(content) if "groups" in content else overall_table(content)
    if "terms" in content:
        yield model_table(content)
    if "correlations" in content:
        yield correlation_table(content["correlations"])
    if "where" in content:
        found = content["count"]
        share = HIDDEN if found is None else f"{100 * found / content['rows']:.1f}"
        row = [content["where"], _count(found), str(content["rows"]), share]
        title = "Count" + ", with the threshold hidden from the sites" * ("grid" in content)
        yield Table(title, ["condition", "n", "of", "%"], [row])


def _count(count: int | None) -> str:
    return HIDDEN if count is None else str(count)


def _share(level: Content) -> str:
    percent = "" if level["percent"] is None else f" ({level['percent']:.1f}%)"
    return _count(level["count"]) + percent


def _mean(entry: Content, scale: float | None) -> str:
    if entry["mean"] is None:
        return HIDDEN if entry["suppressed"] else ""
    return f"{figure(entry['mean'], scale)} ({figure(entry['std'], scale) or 'no SD'})"


def _median(entry: Content, scale: float | None) -> str:
    if entry["median"] is None:
        return "" if entry["count"] == 0 else HIDDEN
    # An outlier's standard deviation would round the quartiles away.
    if scale and 0 < (spread := entry["q3"] - entry["q1"] or abs(entry["median"])) < scale / 10:
        scale = spread
    median, q1, q3 = (_quantile(entry[key], scale) for key in ("median", "q1", "q3"))
    return f"{median} [{q1}, {q3}]"


def _notes(content: Content, rows: list[list[str]]) -> list[str]:
    errors: dict[str, float] = {}
    for column in content["columns"].values():
        for entry in (column, *column.get("groups", {}).values()):
            if entry.get("quantile_error") is not None:
                errors[column["label"]] = max(
                    errors.get(column["label"], 0), entry["quantile_error"]
                )
    inexact = [f"{label} ±{error:.1g}" for label, error in errors.items() if error]
    notes = [f"{HIDDEN} Suppressed."] * any(HIDDEN in row[1:] for row in rows)
    if errors:
        but = f", except: {', '.join(inexact)}" * bool(inexact)
        notes.append(f"Medians and quartiles come from encrypted counts, and are exact{but}.")
    return notes


def overall_table(content: Content) -> Table:
    rows = []
    for column in content["columns"].values():
        row = [column["label"], _count(column["count"]), _count(column["missing"])]
        if column["type"] == "number":
            scale = column["std"] and column["std"] / 10
            moments = [
                figure(column[k], scale) or HIDDEN * column["suppressed"] for k in ("mean", "std")
            ]
            rows.append([*row, *moments, _median(column, scale)])
        else:
            rows.append([*row, "", "", ""])
            levels = column["levels"].items()
            rows += [[INDENT + name, _share(level), "", "", "", ""] for name, level in levels]
    header = ["column", "count", "missing", "mean", "std", "median [Q1, Q3]"]
    return Table("All sites, pooled", header, rows, _notes(content, rows))


def _test(tests: list[Content], index: int) -> list[str]:
    if index >= len(tests):
        return ["", ""]
    test = tests[index]
    is_rough = test.get("sparse") or not test.get("exact_ranks", True)
    return [p_value(test["p"]), test["name"] + " ~" * bool(is_rough)]


def grouped_table(content: Content) -> Table:
    sizes = [content["rows"], *(group["rows"] for group in content["groups"].values())]
    rows, untested = [["n", *map(_count, sizes), "", ""]], ["", ""]
    for column in content["columns"].values():
        entries, tests = [column, *column["groups"].values()], column["tests"]
        if column["type"] == "number":
            means = [test for test in tests if "exact_ranks" not in test]
            ranks = [test for test in tests if "exact_ranks" in test]
            scale = column["std"]
            title = f"{column['label']}, mean (SD)"
            rows.append([title, *(_mean(e, scale) for e in entries), *_test(means, 0)])
            title = INDENT + "median [Q1, Q3]"
            rows.append([title, *(_median(e, scale) for e in entries), *_test(ranks, 0)])
        else:
            rows.append([f"{column['label']}, n (%)", *[""] * len(entries), *_test(tests, 0)])
            for name in column["levels"]:
                rows.append(
                    [INDENT + name, *(_share(e["levels"][name]) for e in entries), *untested]
                )
        if column["missing"]:
            rows.append([INDENT + "missing", *(_count(e["missing"]) for e in entries), *untested])
    notes = _notes(content, rows)
    if any(row[-1].endswith("~") for row in rows):
        notes.append("~ Approximate: close values share a rank, or an expected count is under 5.")
    header = ["", "all", *content["groups"], "p", "test"]
    return Table(f"Table 1, by {content['by']}", header, rows, notes)


def term_label(name: str, term: Content) -> str:
    return name if term["per"] == 1 else f"{name} (per {term['per']:g})"


def effect(term: Content) -> tuple[float | None, float | None, float | None]:
    """The odds ratio, or else the coefficient, and its interval."""
    if "odds_ratio" in term:
        return term["odds_ratio"], term["odds_low"], term["odds_high"]
    return term["coef"], term["low"], term["high"]


def effect_texts(term: Content) -> tuple[str, str]:
    estimate, low, high = effect(term)
    if estimate is None or low is None or high is None:
        return figure(estimate), ""
    scale = min(10 * (high - low), max(estimate, 20 * low) if "odds_ratio" in term else math.inf)
    scale = min(scale, 1) if "odds_ratio" in term else scale
    return figure(estimate, scale), f"{figure(low, scale)} to {figure(high, scale)}"


def model_table(content: Content) -> Table:
    is_logistic = content["model"] == "logistic"
    header = ["term", "coef", "SE", *["odds ratio"] * is_logistic, "95% interval", "p"]
    rows = []
    for name, term in content["terms"].items():
        estimate, interval = effect_texts(term)
        cells = [figure(term["coef"], term["se"]), figure(term["se"]), *[estimate] * is_logistic]
        rows.append(
            [term_label(name, term), *cells, term["problem"] or interval, p_value(term["p"])]
        )
    if is_logistic:
        fit = (
            f"{counted(content['events'], 'event')}; log-likelihood "
            f"{content['log_likelihood']:.2f}; accuracy on these rows {content['accuracy']:.4f}."
        )
    else:
        fit = f"R² {content['r_squared']:.4f}; residual SD {figure(content['residual_std'])}."
    references = ", ".join(f"{name}={level}" for name, level in content["references"].items())
    notes = [fit, *[f"Reference levels: {references}."] * bool(references)]
    return Table(
        f"{content['model'].title()} regression of {content['label']}", header, rows, notes
    )


def correlation_table(found: Content) -> Table:
    def cell(r: float | None, rows: int | None) -> str:
        return HIDDEN if rows is None else "" if r is None else f"{r:z.2f}"

    lines = zip(found["columns"], found["r"], found["rows"], strict=True)
    rows = [[name, *map(cell, r, n)] for name, r, n in lines]
    note = "Pearson's r, over the rows that have both columns."
    return Table("Correlations", ["", *found["columns"]], rows, [note])
