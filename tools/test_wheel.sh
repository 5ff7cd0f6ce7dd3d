#!/bin/sh
# Tests what a user gets: the wheel, with no extras, beside the newest release of each dependency.
# With --lowest, it has the lowest stated release of each instead, and the extras that read tables.
# It uses the Python that the next argument names, or else that of .venv.
set -eu
lowest=
if [ "${1:-}" = --lowest ]; then lowest=yes; shift; fi
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export FEDCOMP_HOME="$work/home"
unset PYTHONPATH

mkdir "$work/source" "$work/run"
cd "$root"
cp -R fedcomp pyproject.toml README.md LICENSE "$work/source"
cp -R tests docs examples pyproject.toml README.md "$work/run"
.venv/bin/python -m build --wheel --no-isolation --outdir "$work" "$work/source" >/dev/null
"${1:-.venv/bin/python}" -m venv "$work/venv"
python="$work/venv/bin/python"

cd "$work/run"
wheel=$(echo "$work"/*.whl)
if [ "$lowest" ]; then
    "$python" "$root/tools/lowest_versions.py" >"$work/lowest.txt"
    "$python" -m pip install --quiet --constraint "$work/lowest.txt" \
        "$wheel[files,sql,office]" pytest psutil openpyxl xlwt odfpy "psycopg[binary]"
    set -- -m "not slow" tests/tables
else
    "$python" -m pip install --quiet "$wheel" pytest psutil
    "$python" -c 'import numpy; assert numpy.__version__ >= "2", numpy.__version__'
    strict=error::DeprecationWarning,error::FutureWarning
    set -- -W error::DeprecationWarning -W error::FutureWarning
fi
"$python" -m pip check
"$python" -m fedcomp setup tfhe --python "$root/.venv/bin/python"

# The variable reaches the processes that tests start, and -W reaches pytest's own filters.
PYTHONWARNINGS=${strict:-} "$python" -m pytest -q -p tests.without_extras "$@" \
    tests/core tests/language tests/compiler tests/plans tests/circuits \
    tests/local/tensor tests/local/test_*.py \
    tests/crypto/bfv tests/crypto/encoding tests/crypto/test_*.py \
    tests/executors/test_*.py tests/cli/test_stats.py \
    tests/project/test_docs.py::test_the_readme_runs_as_a_script_with_no_main_guard_and_no_concrete
