"""Runs the commands of a page of the docs, with `fedcomp` on the path."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys

from tests.deployment.harness import environment


def run_shell(script, folder):
    launcher = folder / "bin" / "fedcomp"
    launcher.parent.mkdir()
    launcher.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m fedcomp "$@"\n')
    launcher.chmod(0o755)
    with (folder / "output").open("w+") as output:
        shell = subprocess.Popen(
            ["bash", "-c", script],
            cwd=folder,
            env=environment(PATH=f"{launcher.parent}{os.pathsep}{os.environ['PATH']}"),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            shell.wait(600)
        finally:
            if shell.returncode != 0:  # The parties that it started are still running.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGKILL)
    printed = (folder / "output").read_text()
    assert shell.returncode == 0, printed
    return printed
