#!/bin/sh
# Runs Bazel from conda-forge, installing it with micromamba the first time. Run `make setup` first.
set -eu
prefix=${XDG_CACHE_HOME:-$HOME/.cache}/fedcomp/bazel-7.7.1

if [ ! -x "$prefix/bin/bazel" ]; then
    if ! command -v micromamba >/dev/null; then
        echo "Install micromamba, or run your own Bazel 7 in place of this script." >&2
        exit 1
    fi
    micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge bazel=7.7.1
fi

# Called directly, because it hangs under `micromamba run`.
export JAVA_HOME="$prefix/lib/jvm"
trap '"$prefix/bin/bazel" shutdown' EXIT
"$prefix/bin/bazel" "$@"
