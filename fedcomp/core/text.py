"""Turns the bytes of a file that a person saved into text."""

from __future__ import annotations

_TRIED = ["utf-8", "cp1252"]


def encoding_of(data: bytes) -> str | None:
    """What a byte-order mark says, or else UTF-8 or Windows-1252. None if it is not that."""
    from bs4.dammit import UnicodeDammit

    found = UnicodeDammit(data or b" ", user_encodings=_TRIED)
    # Any other answer is a guess among code pages.
    sure = [found.detector.sniffed_encoding] if found.detector.sniffed_encoding else _TRIED
    is_sure = found.original_encoding in sure and not found.contains_replacement_characters
    return found.original_encoding if is_sure else None


def decode(data: bytes) -> str | None:
    """Returns text with no byte-order mark, and with \\n for every kind of line end."""
    if (encoding := encoding_of(data)) is None or "\0" in (text := data.decode(encoding)):
        return None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
