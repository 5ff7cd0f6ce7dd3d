"""What Concrete would do to the user's process, were it not kept in processes of its own."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.processes import environment, output_of, run_python

HIDDEN_COUNT = """
import fedcomp as fc
from tests.programs import HIDDEN_IN_A_CIRCUIT, count_over

def count():
    with fc.local_context(fc.fhe_pipeline(HIDDEN_IN_A_CIRCUIT)):
        return count_over([68.0, 71.5, 75.0] * {repeats}, 70.0)
"""


def test_importing_loads_nothing_heavy():
    script = "import sys, fedcomp; fedcomp.fhe_pipeline(); print(*sys.modules)"
    loaded = {name.partition(".")[0] for name in output_of("-c", script).split()}
    assert "numpy" in loaded
    assert not loaded & {"tensorflow", "concrete", "pandas", "grpc", "scipy", "dask", "torch"}


def test_a_failing_test_fails_pytest_after_concrete_has_run(tmp_path):
    test = "\ndef test_it():\n    assert count() == 3\n"
    (tmp_path / "test_it.py").write_text(HIDDEN_COUNT.format(repeats=1) + test)
    done = run_python("-m", "pytest", "-p", "no:cacheprovider", cwd=tmp_path)
    assert "assert 2 == 3" in done.stdout
    assert done.returncode == 1


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("event", "last_line"),
    [("ctrl-c", "KeyboardInterrupt"), ("crash", "ExecutionError"), ("killed", "")],
)
def test_no_process_or_file_is_left_behind(event, last_line, tmp_path):
    script = HIDDEN_COUNT.format(repeats=100) + "count()"
    with subprocess.Popen(
        [sys.executable, "-c", script],
        env=environment(TMPDIR=str(tmp_path)),
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell starts background jobs with SIGINT ignored, which Python would keep.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as user:
        try:
            parent = psutil.Process(user.pid)
            workers = wait_until(lambda: len(found := parent.children()) >= 2 and found)
            if event == "ctrl-c":
                os.killpg(user.pid, signal.SIGINT)
            elif event == "crash":
                max(workers, key=psutil.Process.create_time).send_signal(signal.SIGSEGV)
            else:
                user.kill()
            errors = user.communicate(timeout=120)[1]
        finally:
            user.kill()
    assert user.returncode != 0
    assert errors.count("Traceback") <= 1 and last_line in errors
    wait_until(lambda: all(map(is_gone, workers)))
    wait_until(lambda: not list(tmp_path.iterdir()))


@pytest.mark.parametrize(
    ("module", "advice", "use"),
    [
        ("tensorflow", 'Run: pip install "tensorflow-cpu', "fc.tf_computation(lambda: 1)"),
        ("concrete", "Run: fedcomp setup tfhe", "count()"),
    ],
)
def test_a_missing_extra_gives_the_command_to_install_it(module, advice, use, tmp_path):
    script = f"import sys; sys.modules[{module!r}] = None\n{HIDDEN_COUNT.format(repeats=1)}{use}"
    errors = run_python("-c", script, FEDCOMP_HOME=str(tmp_path)).stderr
    assert "MissingExtraError" in errors and advice in errors
