#!/bin/sh
# Makes the virtual environment $1 from the exact pins in requirements.txt.
set -eu
venv=$1

is_supported() {
    "$1" -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])' 2>/dev/null
}

if ! is_supported "$venv/bin/python"; then
    base=
    for candidate in python3 python3.12 python3.11 python; do
        if is_supported "$candidate"; then base=$candidate; break; fi
    done
    if [ -z "$base" ]; then
        echo "fedcomp needs Python 3.11 or 3.12 on PATH: Concrete runs on nothing newer." >&2
        exit 1
    fi
    if command -v uv >/dev/null; then
        uv venv --quiet --python "$(command -v "$base")" "$venv"
    else
        "$base" -m venv "$venv"
    fi
fi

# --no-deps keeps out PyTorch, gigabytes that Concrete declares and fedcomp never uses.
install() {
    if command -v uv >/dev/null; then
        uv pip install --quiet --compile-bytecode --python "$venv/bin/python" --no-deps "$@"
    else
        "$venv/bin/python" -m pip install --quiet --no-deps "$@"
    fi
}

echo "Installing the pinned packages into $venv; the first time takes a few minutes."
install --requirement requirements.txt
install --no-build-isolation --editable .
