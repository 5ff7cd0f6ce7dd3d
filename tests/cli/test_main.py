import pytest

import fedcomp as fc
from fedcomp.cli.main import COMMANDS
from tests.processes import run_python

PROGRAM = """
import numpy as np
import fedcomp as fc

@fc.federated_computation(fc.FederatedType(np.float32, fc.CLIENTS))
def total(values):
    return fc.federated_sum(values)

rounded = fc.Encryption(bounds={"values": fc.Bounds(0, 1, step=0.5)})
"""


def fedcomp(*arguments, cwd=None):
    done = run_python("-m", "fedcomp", *arguments, cwd=cwd)
    assert "Traceback" not in done.stderr
    return done


def test_version_and_help():
    assert fedcomp("--version").stdout == f"fedcomp {fc.__version__}\n"
    done = fedcomp("--help")
    assert done.returncode == 0 and all(command in done.stdout for command in COMMANDS)


@pytest.mark.parametrize("arguments", [[], ["nonsense"], ["explain"], ["explain", "no-name.py"]])
def test_wrong_usage_exits_with_2(arguments):
    done = fedcomp(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert "usage: fedcomp" in done.stderr


def test_explain_uses_the_files_policy(tmp_path):
    (tmp_path / "my study.py").write_text(PROGRAM)
    done = fedcomp("explain", "my study.py:total", "--clients=4", "--ir", "--plan", cwd=tmp_path)
    assert done.returncode == 0
    for expected in ("Policy: rounded", "off by at most 1.", "homomorphic_sum", "open_sum"):
        assert expected in done.stdout


@pytest.mark.parametrize(
    ("extra", "target", "message"),
    [
        ("", "missing.py:total", "missing.py is not a file"),
        ("", "study.py:totl", "It has: total"),
        ("other = fc.Encryption()", "study.py:total", "Choose one with --policy"),
        ("{}['age']", "study.py:total", "study.py:10 raised KeyError: 'age'"),
        ("def broken(:", "study.py:total", "SyntaxError"),
        ("fc.federated_sum(1)", "study.py:total", "study.py:10"),
    ],
)
def test_a_users_mistake_is_one_message_and_exits_with_1(extra, target, message, tmp_path):
    (tmp_path / "study.py").write_text(PROGRAM + extra)
    done = fedcomp("explain", target, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("fedcomp: error: ") and message in done.stderr
