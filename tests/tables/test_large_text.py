"""A large text file's numbers take a quicker way, which must read every cell as the other does."""

import pytest

import fedcomp as fc
from fedcomp.tables import delimited
from tests.tables.support import numbers, written

CELLS = [
    *("", " ", "NA", "na", "nan", "-nan", "null", "?", ".", "inf", "-Infinity", "1e999", "1e-400"),
    *("-0", "+1", " 1", "1 ", "\t1", "1\xa0", "007", "1.", ".5", "1e5", "1E+05", "1e", "1d5"),
    *("0x10", "1_000", "1 000", "1'000", '"1,5"', '"1,000.5"', '"2.5"', '" 2.5"', '""', "1.2.3"),
    *("−1", "１２", "<5", "12 mg", "5%", "1/2", "2020-01-02", "true", "-", "9007199254740993"),
]


def outcome(path, name):
    try:
        return numbers(path, name)
    except fc.FormatError as error:
        return error.message


@pytest.mark.parametrize("cell", CELLS)
def test_an_odd_cell_far_down_is_read_as_in_a_small_file(tmp_path, monkeypatch, cell):
    rows = [f"{index}.25,{index % 7},{index % 5}.5" for index in range(1500)]
    rows[1400] = f"1.5,{cell},2.5"
    path = written(tmp_path, "\n".join(["a,b,c", *rows]))
    wanted = [outcome(path, name) for name in "abc"]
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 2000)
    monkeypatch.setattr(delimited, "_HELD_NUMBERS", 3000)
    assert [outcome(path, name) for name in "abc"] == wanted


def test_plain_numbers_are_never_held_as_text(tmp_path, monkeypatch):
    path = written(tmp_path, "a,b\n" + "".join(f"{i}.25,{i % 7 or 'NA'}\n" for i in range(1500)))
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 2000)
    monkeypatch.setattr(delimited._Parser, "column", lambda *_: pytest.fail("parsed as text"))
    assert numbers(path, "b") == [index % 7 or None for index in range(1500)]
