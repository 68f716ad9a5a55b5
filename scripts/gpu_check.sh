#!/usr/bin/env bash
# Builds hwcfg in place, offline, and checks it on a real NVIDIA GPU. Needs torch.
# Usage: scripts/gpu_check.sh [--out FOLDER] [--minutes N] [--list] [ROW ...]
# A ROW is a part (detection, health, rates, tests, nccl, watching, planning, copies, sweep), the
# name of one row, or a pattern of names.
# By default, every part except the sweep runs. PYTHON selects the interpreter. Nothing is installed
# into it.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
[[ $python != [!/]*/* ]] || python=$PWD/$python
export PYTHONPATH=$root/python:$root/scripts${PYTHONPATH:+:$PYTHONPATH}
# Many rows import torch. Without this cache, each would recompile torch on an image that ships no
# bytecode.
export PYTHONPYCACHEPREFIX=${PYTHONPYCACHEPREFIX:-$root/build/bytecode}
unset PYTHONDONTWRITEBYTECODE

if ! (cd "$root" && timeout --kill-after 5 240 "$python" setup.py -q build_ext --inplace); then
    echo "hwcfg was not built, so no row was run. The build may take 4 minutes. It needs a C" \
        "compiler, Python's headers, setuptools and NumPy." >&2
    exit 1
fi
exec "$python" -m gpu_checks --spent "$SECONDS" "$@"
