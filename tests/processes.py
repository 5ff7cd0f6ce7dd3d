"""Runs Python in a new process that imports the same fedcomp as the tests."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def environment(**extra):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, **extra}


def run_python(*arguments, cwd=None, timeout=600, **extra):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(**extra),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def output_of(*arguments, **options):
    done = run_python(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout
