"""What travels with a job: its source as text, and other files by their digests."""

from __future__ import annotations

import ast
import hashlib
import importlib.util
import io
import re
import sys
import tokenize
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import fedcomp as fc
from fedcomp.core.errors import MissingFileError
from fedcomp.learning.files import replacing
from fedcomp.tables import documents as check

SOURCE, ATTACHED = "source", "attached"
MAX_BYTES = 2**32
# None of these holds a pickle or machine code, which would run and be in no review.
_DATA_SUFFIXES = (".safetensors", ".npz", ".npy", ".json", ".txt", ".csv", ".model")
_NAME = re.compile(r"(\w[\w.-]*/)*\w[\w.-]*", re.ASCII)


def gather(folder: Path, code: Sequence[str], files: Sequence[str]) -> dict[str, Any]:
    """A name may be a folder's, which stands for each file of a fitting kind below it."""
    source, attached = {}, {}
    for name in _names_in(folder, code, (".py",)):
        try:
            source[name] = importlib.util.decode_source((folder / name).read_bytes())
        except (SyntaxError, ValueError):
            raise fc.FormatError(f"{folder / name} is not text. Save it as UTF-8.") from None
    names = [*_names_in(folder, files, _DATA_SUFFIXES)]
    if sum((folder / name).stat().st_size for name in {*names}) > MAX_BYTES:
        raise fc.InvalidValueError(f"A job's files have at most {MAX_BYTES >> 30} GB.")
    for name in names:
        with (folder / name).open("rb") as file:
            attached[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return {SOURCE: source, ATTACHED: attached}


def _names_in(folder: Path, names: Sequence[str], suffixes: tuple[str, ...]) -> Iterator[str]:
    for name in (each.removeprefix("./").removesuffix("/") for each in names):
        if _NAME.fullmatch(name) and (folder / name).is_dir():
            below = [path.relative_to(folder).as_posix() for path in (folder / name).rglob("*")]
            yield from (each for each in below if each.endswith(suffixes) and "/." not in each)
        elif (folder / _checked_name(name, suffixes)).is_file():
            yield name
        else:
            raise MissingFileError(f"The job names {name}, and {folder} has no such file.")


def _checked_name(name: str, suffixes: tuple[str, ...]) -> str:
    if not _NAME.fullmatch(name):
        raise fc.InvalidValueError(
            f"A job cannot carry {name!r}. Its files are in or below its own folder, and their "
            "names have only letters from a to z, digits, dots, dashes and underscores."
        )
    if re.search(r"(dist|egg)-info/", name, re.IGNORECASE):
        raise fc.InvalidValueError(f"A job cannot carry {name}: libraries run what it may name.")
    if not name.endswith(suffixes):
        raise fc.InvalidValueError(f"{name} should end in one of: {', '.join(suffixes)}.")
    return name


def checked(document: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the source of each module, and the digest of each other file, by their names."""
    source, attached = (check.mapping(document.get(key, {}), key) for key in (SOURCE, ATTACHED))
    for name, text in source.items():
        syntax_of(_checked_name(name, (".py",)), text)
        if (package := module_of(name).partition(".")[0]) in (*sys.stdlib_module_names, "fedcomp"):
            raise fc.InvalidValueError(f"Rename {name}: Python has a module named {package}.")
    for name, digest in attached.items():
        if not re.fullmatch("[0-9a-f]{64}", str(digest)):
            raise fc.FormatError(f"The job's digest of {name} is damaged.")
        _checked_name(name, _DATA_SUFFIXES)
    return source, attached


def module_of(name: str) -> str:
    return name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def syntax_of(name: str, text: Any) -> ast.Module:
    """Refuses a text that Python would read in another way than a person does."""
    try:
        if not isinstance(text, str) or "\r" in text:
            raise SyntaxError("it is not plain lines of text")
        if tokenize.detect_encoding(io.BytesIO(text.encode()).readline)[0] != "utf-8":
            raise SyntaxError("it declares another encoding than UTF-8")
        return ast.parse(text, name)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise fc.FormatError(f"{name} cannot be read as Python: {error}.") from None


def contents_of(folder: Path, attached: Mapping[str, str]) -> list[bytes]:
    return [(folder / name).read_bytes() for name in attached]


def unpack(
    folder: Path, source: Mapping[str, str], attached: Mapping[str, str], contents: Sequence[bytes]
) -> None:
    """Writes the job's own folder again. `contents` are in the order of `attached`."""
    _check_contents(attached, contents)
    files = {name: text.encode() for name, text in source.items()}
    for name, content in (files | dict(zip(attached, contents, strict=True))).items():
        with replacing(folder / name) as file:
            file.write(content)


def _check_contents(attached: Mapping[str, str], contents: Sequence[bytes]) -> None:
    if [hashlib.sha256(content).hexdigest() for content in contents] != [*attached.values()]:
        raise fc.CryptoError("The files that came with the job are not those that it lists.")
