"""A process that has imported what workers need, and forks one whenever the site asks.

It is started fresh, and is never given a key, a plan or any data. So a new worker takes
milliseconds, and its memory, in use or freed, holds nothing of the site's.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import selectors
import signal
import socket
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from fedcomp.core import link
from fedcomp.crypto.child import die_with_parent
from fedcomp.deployment.workers import engine


def main() -> None:
    """Each request brings a worker's channel, a leash, and the modules to import first.

    Closing the leash ends the worker.
    """
    control = socket.socket(fileno=int(sys.argv[1]))
    selector = selectors.PollSelector()
    selector.register(control, selectors.EVENT_READ)
    while selector.get_map():
        for key, _ in selector.select():
            if key.data:
                selector.unregister(key.fd)
                _end_worker(key.data, key.fd)
            elif descriptors := socket.recv_fds(control, 1, 2)[1]:
                channel, leash = descriptors
                _import(link.receive(control, link.read_bytes)[0])
                if not (pid := os.fork()):
                    _become_worker(channel, leash, [k.fd for k in selector.get_map().values()])
                os.close(channel)
                selector.register(leash, selectors.EVENT_READ, pid)
            else:
                selector.unregister(control)


def _import(modules: Sequence[str]) -> None:
    for module in modules:
        with contextlib.suppress(ImportError):  # The worker that needs it says what to install.
            importlib.import_module(module)
    gc.freeze()  # A worker's collector would otherwise write to every page, and so copy it.


def _become_worker(channel: int, leash: int, inherited: list[int]) -> NoReturn:
    try:
        os.setpgid(0, 0)
        for descriptor in inherited:
            os.close(descriptor)
        for descriptor in (channel, leash):
            os.set_inheritable(descriptor, False)
        die_with_parent(leash)
        engine.serve(socket.socket(fileno=channel))
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _end_worker(pid: int, leash: int) -> None:
    """Its group holds whatever a Python function has started. Reports how the worker ended."""
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(OSError):
        os.write(leash, str(status).encode())
    os.close(leash)


if __name__ == "__main__":
    main()
    os._exit(0)  # Unloading TensorFlow takes a second, and there is nothing to save.
