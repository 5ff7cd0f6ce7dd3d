#!/bin/sh
# Makes the environment $2, which has PyTorch and also sees the packages of the environment $1.
set -eu
base=$1
venv=$2

packages_of() {
    "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
}

"$base/bin/python" -m venv --clear "$venv"
printf 'import site; site.addsitedir("%s")\n' "$(packages_of "$base")" \
    >"$(packages_of "$venv")/base.pth"
# pip and not uv, which does not see the packages of $1 and would install a second NumPy.
"$venv/bin/python" -m pip install --quiet --no-warn-conflicts \
    torch==2.13.0 transformers==5.27.1 tensorboard==2.22.0 opacus==1.6.0
# The tests skip themselves if one of these is missing, so fail here instead.
"$venv/bin/python" -c 'import opacus, tensorboard, torch, transformers'
