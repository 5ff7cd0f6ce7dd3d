"""What only a new process can show."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from fedcomp.core.types import SequenceType
from tests.local.tensorflow.tracing_helpers import Traced

ROOT = Path(__file__).parents[3]


def python(code, *first_on_path):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("TF_")}
    paths = [*first_on_path, ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def intricate():
    """Holds all that TensorFlow names with a counter or orders with a set."""
    from fedcomp.local.tensorflow.runtime import tf

    table, scale = tf.range(500.0), tf.Variable(2.0)

    def function(data, x):
        totals = [tf.Variable(float(n)) for n in range(4)]

        @tf.function
        def grow(y):
            for total in totals:
                total.assign_add(y)
            for index in tf.range(3):
                y = y * scale + table[index] if y > 0 else -y
            return y

        with tf.GradientTape() as tape:
            tape.watch(x)
            y = grow(x)
        kept = data.map(lambda n: n + table[1]).filter(lambda m: m > x).shuffle(1)
        return tape.gradient(y, x), totals, kept

    return Traced(function, SequenceType(np.float32), np.float32)


def test_new_process_is_quiet_and_gives_the_same_digest():
    intricate()  # Moves this process's counters on.
    program = intricate().program
    assert b"test_graph_processes" not in program.graph
    assert b"grow" not in program.graph
    child = python(
        "import sys, os\n"
        "from tests.local.tensorflow.test_graph_processes import Traced, intricate\n"
        "assert 'tensorflow' not in sys.modules\n"
        "f = intricate()\n"
        "print(f.program.digest.hex(), f([1.0, -5.0], 1.0), 'TF_CPP_MIN_LOG_LEVEL' in os.environ)\n"
        "try:\n"
        "    Traced(sys.modules['tensorflow'].strings.to_number, str)('Alice')\n"
        "except ValueError:\n"
        "    print('refused')\n"
    )
    assert child.stderr == ""
    result = "(8.0, [1.0, 2.0, 3.0, 4.0], [2.0])"
    assert child.stdout == f"{program.digest.hex()} {result} False\nrefused\n"


IMPORT = "from fedcomp.local.tensorflow.loading import import_tensorflow; import_tensorflow()"


def test_real_errors_at_start_up_are_shown(tmp_path):
    (tmp_path / "tensorflow.py").write_text(
        "import os\n"
        "os.write(2, b'I0000 00:00:17.35    60 port.cc:153] chatter\\n')\n"
        "os.write(2, b'E0000 00:00:17.35    60 driver.cc:1] no driver\\n')\n"
        "raise ImportError('broken library')\n"
    )
    errors = python(IMPORT, tmp_path).stderr
    assert "no driver" in errors
    assert "ImportError: broken library" in errors
    assert "chatter" not in errors


def test_release_that_would_crash_is_refused(tmp_path):
    (tmp_path / "tensorflow.py").write_text("__version__ = '2.22.0'")
    child = python(f"import numpy; numpy.__version__ = '1.26.4'; {IMPORT}", tmp_path)
    assert "MissingExtraError: TensorFlow 2.22.0 crashes beside NumPy 1.26.4" in child.stderr


def test_program_is_built_without_tensorflow():
    child = python(
        "import sys; sys.modules['tensorflow'] = None\n"
        "from fedcomp.local.tensorflow import GraphProgram\n"
        "program = GraphProgram('f', (), (), b'', (), ())\n"
        "print(len(program.digest))\n"
        "program.run([])\n"
    )
    assert child.stdout == "32\n"
    assert "MissingExtraError" in child.stderr
