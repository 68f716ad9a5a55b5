#!/usr/bin/env bash
# On a machine with an NVIDIA GPU and torch: builds in place, offline, and checks on the real card.
# Usage: scripts/gpu_check.sh [tests] [detection] [health] [nccl] [copies] [planning] [sweep]
# The default is all but the sweep. PYTHON names the interpreter.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}
export PYTHONPATH=$PWD/python:$PWD/scripts${PYTHONPATH:+:$PYTHONPATH}

"$python" setup.py -q build_ext --inplace --parallel 2 || exit
"$python" -c 'import hwcfg; print(*hwcfg.require_gpus(), sep="\n")' || exit

[ $# -gt 0 ] || set -- tests detection health nccl copies planning
status=0
for part in "$@"; do
    echo
    if [ "$part" = tests ]; then
        "$python" -m pytest -q -m gpu tests/tensors || status=1
        "$python" examples/stream_weights.py --random || status=1
    else
        "$python" -m gpu_checks "$part" || status=1
    fi
done
exit $status
