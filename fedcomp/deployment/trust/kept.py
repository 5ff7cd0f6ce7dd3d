"""What a site has been sent, kept by fingerprint so that its officer can review it."""

from __future__ import annotations

import os
import re
import threading
import time
from pathlib import Path

import attrs

from fedcomp.core.errors import InvalidValueError
from fedcomp.deployment.trust import files

_KEPT_FILES, _KEPT_BYTES = 1000, 2**28
_SHOWN = ".shown"
_keeping = threading.Lock()


@attrs.frozen
class KeptFiles:
    folder: Path
    suffix: str

    def keep(self, fingerprint: str, content: bytes) -> None:
        """The oldest go first, so that a server cannot fill the disk."""
        path = self.folder / f"{fingerprint}{self.suffix}"
        with _keeping:
            self.folder.mkdir(exist_ok=True)
            if is_new := not path.exists():
                files.write_file(path, content, files.PRIVATE)
            os.utime(path, ns=(time.time_ns(),) * 2)  # A file system's own clock is coarser.
            total = 0
            for index, kept in enumerate(self.newest_first() if is_new else ()):
                total += kept.stat().st_size
                if kept != path and (index >= _KEPT_FILES or total > _KEPT_BYTES):
                    kept.unlink(missing_ok=True)

    def note_shown(self, fingerprint: str) -> None:
        self.folder.mkdir(exist_ok=True)
        (self.folder / f"{fingerprint}{_SHOWN}").touch(files.PRIVATE)

    def check_shown(self, name: str, fingerprint: str) -> None:
        """After a review, the server can send another that is "last", or has the same first digits.

        Where nothing was ever reviewed, there is no other that could have been meant.
        """
        shown = {path.stem for path in self.folder.glob(f"*{_SHOWN}")}
        is_exact = Path(name).is_file() or name.lower() == fingerprint
        if shown and fingerprint not in shown and not is_exact:
            raise InvalidValueError(
                f"{name!r} is now {fingerprint}, which has not been reviewed here. Review it, or "
                "give the whole fingerprint of the one that you mean."
            )

    def newest_first(self) -> list[Path]:
        return sorted(self.folder.glob(f"*{self.suffix}"), key=lambda p: -p.stat().st_mtime_ns)

    def find(self, name: str) -> Path:
        """`name` is "last", the start of a fingerprint, or a file."""
        kept = self.newest_first()
        if name == "last":
            found = kept[:1]
        elif re.fullmatch(r"[0-9a-fA-F]{4,64}", name):
            found = [path for path in kept if path.stem.startswith(name.lower())]
        else:
            found = [Path(name)]
        if len(found) != 1:
            listed = "".join(f"\n  {path.stem}" for path in (found or kept)[:10])
            raise InvalidValueError(
                f"{len(found) or 'No'} {self.folder.name} in {self.folder} match {name!r}.{listed}"
            )
        return found[0]
