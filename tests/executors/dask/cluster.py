"""Shorthands for tests on a cluster."""

import contextlib
import time

import fedcomp as fc


def on_dask(client, policy=None, **options):
    return fc.dask_context(client, policy and fc.fhe_pipeline(policy), **options)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_scheduler_comes_to_hold(client, keys=frozenset()):
    with contextlib.suppress(AssertionError):
        eventually(lambda: set(client.cluster.scheduler.tasks) == keys, 15)
    assert set(client.cluster.scheduler.tasks) == keys, client.cluster.scheduler.tasks


def notes_of(caught):
    return "\n".join(caught.value.__notes__)
