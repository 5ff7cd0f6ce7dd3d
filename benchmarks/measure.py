"""Times a piece of work, with the processes that it starts, and sets up peers' environments."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent


@dataclasses.dataclass
class Usage:
    cpu_seconds: float = 0.0
    wall_seconds: float = 0.0


@contextlib.contextmanager
def measured() -> Iterator[Usage]:
    """Fills in the usage when the block ends."""
    usage = Usage()
    cpu, wall = _cpu_seconds(), time.perf_counter()
    yield usage
    usage.wall_seconds = time.perf_counter() - wall
    usage.cpu_seconds = _cpu_seconds() - cpu


def _cpu_seconds() -> float:
    """A child counts toward its parent only once it has ended, so living ones are added."""
    total = 0.0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return (
        f"{names[0] if names else os.uname().machine}, {os.cpu_count()} cores, "
        f"Python {sys.version.split()[0]}, load {os.getloadavg()[0]:.1f}"
    )


def peer_python(name: str) -> Path:
    """The interpreter of `.venv-NAME`, made from `benchmarks/peers/NAME.txt` if it is stale."""
    pins, home = ROOT / "benchmarks" / "peers" / f"{name}.txt", ROOT / f".venv-{name}"
    python, installed = home / "bin" / "python", home / "installed.txt"
    if installed.exists() and installed.read_text() == pins.read_text():
        return python
    print(f"Setting up {home.name}", file=sys.stderr)
    if uv := shutil.which("uv"):
        create = [uv, "venv", "--clear", "--python", sys.executable]
        install = [uv, "pip", "install", "--python", str(python)]
    else:
        create = [sys.executable, "-m", "venv", "--clear"]
        install = [str(python), "-m", "pip", "install"]
    subprocess.run([*create, str(home)], check=True)
    subprocess.run([*install, "--quiet", "--no-deps", "-r", str(pins)], check=True)
    shutil.copyfile(pins, installed)
    return python
