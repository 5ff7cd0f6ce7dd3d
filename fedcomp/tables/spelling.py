"""How people write names, numbers and missing values."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Iterable

# "None" and "-" are left out: both are common as categories.
MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "?", "."})
# Squares of anything larger, summed over many rows, would overflow float64.
LARGEST = 1e100

_INVISIBLE = dict.fromkeys([0x1A, 0xAD, 0x200B, 0x200C, 0x200D, 0x200E, 0x200F, 0x2060, 0xFEFF])
NUMERALS = {"−": "-", "–": "-", "’": "'", "．": ".", "，": ",", "－": "-"}
NUMERALS |= {chr(0xFF10 + digit): str(digit) for digit in range(10)}
_NUMERALS = str.maketrans(NUMERALS)


def _number_pattern(mark: str, other: str) -> str:
    thousands = "|".join(rf"(?:[{gap}]\d{{3}})+" for gap in f"{other} '")
    indian = rf"[1-9]\d?(?:[{other}]\d\d)+[{other}]\d{{3}}"
    mantissa = rf"(?:(?:\d+|[1-9]\d{{0,2}}(?:{thousands})|{indian})(?:[{mark}]\d*)?|[{mark}]\d+)"
    return rf"[-+]?{mantissa}(?:[eE][-+]?\d+)?".replace(r"\d", "[0-9]")


NUMBER_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_NUMBERS = {mark: re.compile(pattern) for mark, pattern in NUMBER_PATTERNS.items()}
# Numerals whose spelling tells codes apart. 01, 0.50 and 2.500 are only printed to a fixed width.
_CODE = re.compile(
    r"""0\d{2,} | 0\d+\.\d+               # A leading zero, as in 0389.
    | \d{2,3}\.[1-9]0 | \d{3}\.00         # ICD-9's 345.10 and 250.00.
    | [1-9]\.[12]0                        # Item 1.10 of a list, which is not item 1.1.
    | \dE\d\d(\.\d+)?                     # ICD-11's 1E10.
    """,
    re.ASCII | re.VERBOSE,
)
_LIMIT = re.compile(r"([<>≤≥＜＞])=? ?(.+)")
_TO_PYTHON = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}


def is_plain(text: str) -> bool:
    return text.isascii() and text.isprintable() and " " not in text


def tidy(text: str) -> str:
    """Removes what nobody sees: stray spaces, invisible marks, and ways to compose an accent."""
    if is_plain(text):
        return text
    return " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())


@functools.lru_cache(2**14)
def name_key(name: str) -> str:
    """Equal for names that differ only in case or spacing. Q1_1 is not Q11."""
    parted = re.sub(r"(?<=\d)[ _-]+(?=\d)", "\0", tidy(name).casefold())
    return re.sub(r"[ _-]", "", parted)


def matching_names(name: str, names: Iterable[str]) -> list[str]:
    key = name_key(name)
    return [other for other in names if name_key(other) == key]


def loosely(level: str) -> str:
    """Equal for "Male", "MALE" and "male."."""
    return unicodedata.normalize("NFKC", level).casefold().removesuffix(".")


def is_missing(text: str) -> bool:
    return text.casefold() in MISSING


def to_number(text: str, mark: str = ".") -> float | None:
    """Reads tidy text with `mark` before its decimals."""
    if not text.isascii():
        text = text.translate(_NUMERALS)
    return float(text.translate(_TO_PYTHON[mark])) if _NUMBERS[mark].fullmatch(text) else None


@functools.lru_cache(2**14)
def is_number(text: str) -> bool:
    return to_number(text, ".") is not None or to_number(text, ",") is not None


def proven_mark(text: str) -> str | None:
    """The decimal mark of a number that can be read in just one way: 1,5 but not 1,500."""
    if "." not in text and "," not in text:
        return None
    marks = [mark for mark in ".," if to_number(text, mark) is not None]
    return marks[0] if len(marks) == 1 else None


def level_of(value: str | float, mark: str | None = None) -> str:
    """Spells a category, so that 1, 1.0 and "1" are one level, as are TRUE and True.

    Codes keep the zeros that tell them apart: 0389 is not 389, nor 345.10 345.1. `mark` is the
    column's decimal mark, if it has one.
    """
    if isinstance(value, str):
        text = tidy(value)
        if ("," in text and mark is None) or (number := to_number(text, mark or ".")) is None:
            return text.lower() if text.lower() in ("true", "false") else text
        if _CODE.fullmatch(code := text.translate(_TO_PYTHON[mark or "."])):
            return code
        if digits := re.fullmatch(r"\+?(-?\d{16,})(\.0*)?", code):  # More than a float holds.
            return digits[1]
        value = number
    return repr(float(value) + 0.0).removesuffix(".0")


def level_order(level: str) -> tuple[bool, float, str, str]:
    """Sorts numbers by their value, and then words in any case."""
    number = to_number(level)
    return number is None, number or 0.0, level.casefold(), level


def by_value(level: str) -> str:
    """Equal for levels that are the same number or day, however it is padded."""
    is_too_long = len(level.lstrip("-0")) > 15 and level.lstrip("-").isdigit()
    number = None if "," in level or is_too_long else to_number(level)
    return level.removesuffix(" 00:00:00") if number is None else level_of(number)


def limit_of(text: str) -> tuple[str, str] | None:
    """Splits a laboratory's "<5" or "≥ 90" into "<" or ">", and the number."""
    if (found := _LIMIT.fullmatch(text)) is None or not is_number(found[2]):
        return None
    return "<" if found[1] in "<≤＜" else ">", found[2]
