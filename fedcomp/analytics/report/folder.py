"""The files of a study's results, written all together or not at all."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import re
import shutil
import signal
import tempfile
import threading
import warnings
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

import fedcomp as fc
from fedcomp.analytics.report.document import Document
from fedcomp.analytics.report.excel import as_excel
from fedcomp.analytics.report.latex import as_latex
from fedcomp.analytics.report.pictures import FORMATS, picture
from fedcomp.analytics.report.word import as_word
from fedcomp.core.errors import MissingExtraError
from fedcomp.core.extras import require_extra
from fedcomp.core.files import replacing

RECORD = "record.json"
RECORD_VERSION = 1
OUTPUT_NAME = re.compile(
    r"report\.html|tables\.(docx|xlsx|tex)|figure-\d+\.(svg|png|pdf)|re(sults|cord)\.json"
    r"|model-[a-z0-9_-]*\.json"
)

_OFFICE = {"tables.docx": ("docx", as_word), "tables.xlsx": ("xlsxwriter", as_excel)}


def model_file(analysis: str, taken: Container[str]) -> str:
    """An analysis can have any name, and a file cannot."""
    stem = f"model-{re.sub(r'[^a-z0-9_-]+', '_', analysis.lower())[:100]}"
    names = (
        f"{stem}-{count}.json" if count > 1 else f"{stem}.json" for count in itertools.count(1)
    )
    return next(name for name in names if name not in taken)


def save(
    paper: Document, texts: Mapping[str, str], record: Mapping[str, Any], folder: Path
) -> list[Path]:
    """Writes the paper in each format, `texts` by their names, and a record of them all."""
    check_folder(folder)
    files = {name: text.encode() for name, text in texts.items()}
    files["tables.tex"] = as_latex(paper).encode()
    for figure in paper.figures:
        files |= {f"figure-{figure.number}.{kind}": picture(figure, kind) for kind in FORMATS}
    notices = []
    for name, (module, write) in _OFFICE.items():
        try:
            require_extra("office", module, f"{name} is not written. It")
        except MissingExtraError as error:
            notices.append(error.message)
        else:
            files[name] = write(paper)
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in sorted(files.items())}
    written = {"format": RECORD_VERSION, **record, "files": digests}
    files[RECORD] = f"{json.dumps(written, indent=2)}\n".encode()
    others = [p for p in folder.iterdir() if OUTPUT_NAME.fullmatch(p.name) and p.name not in files]
    outdated = _unedited(others, folder / RECORD)
    with _uninterrupted():
        _replace_together(folder, files, outdated)
    notices += [f"{path} is not from this run." for path in sorted(others) if path not in outdated]
    for notice in notices:
        warnings.warn(notice, stacklevel=3)
    return [folder / name for name in sorted(files)]


def check_folder(folder: Path) -> None:
    """Makes the folder, and fails if it could not take the results."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in folder.iterdir():
        if OUTPUT_NAME.fullmatch(path.name) and not path.is_file():
            raise fc.InvalidValueError(f"{path} is in the way of the results, and is not a file.")
    if not os.access(folder, os.W_OK):
        raise fc.InvalidValueError(f"Cannot write in {folder}. Name another folder.")


def _unedited(paths: list[Path], record: Path) -> list[Path]:
    """An earlier run's table may show what this one suppresses, but a user's edits are kept."""
    try:
        digests = dict(json.loads(record.read_bytes())["files"])
    except (OSError, ValueError, LookupError, TypeError):
        return []
    return [p for p in paths if digests.get(p.name) == hashlib.sha256(p.read_bytes()).hexdigest()]


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C, or a request to stop, takes effect when the block has ended."""
    received: list[int] = []

    def deliver() -> None:
        if received:
            signal.raise_signal(received[0])

    with contextlib.ExitStack() as stack:
        stack.callback(deliver)
        # Only the main thread can set handlers, and only it is interrupted.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                before = signal.signal(number, lambda number, _: received.append(number))
                stack.callback(signal.signal, number, before)
        yield


def _replace_together(folder: Path, files: Mapping[str, bytes], outdated: list[Path]) -> None:
    """Nothing in the folder changes until every new file is on the disk."""
    with tempfile.TemporaryDirectory(".partial", ".", folder) as name:
        drafts, moves = Path(name), [(path, Path(name, f"old-{path.name}")) for path in outdated]
        for file_name, data in files.items():
            draft, target = drafts / file_name, folder / file_name
            try:
                with replacing(draft) as file:
                    file.write(data)
            except OSError as error:
                failure = OSError(error.errno, error.strerror, os.fspath(target))
                failure.add_note(f"Nothing in {folder} was changed.")
                raise failure from None
            if target.exists():
                shutil.copymode(target, draft)
                moves.append((target, drafts / f"old-{file_name}"))
            moves.append((draft, target))
        done = []
        try:
            for source, destination in moves:
                done.append((source, destination))
                os.replace(source, destination)
        except BaseException:
            # Windows refuses to move a file that is open in Word.
            for source, destination in reversed(done):
                if not source.exists():
                    os.replace(destination, source)
            raise
