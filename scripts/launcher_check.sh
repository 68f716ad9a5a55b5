#!/usr/bin/env bash
# Starts real launchers on this machine's loopback, and compares launch() with each one's own answer.
# Usage: scripts/launcher_check.sh [--record] [mpich] [openmpi] [slurm] [torchrun] [lightning] [accelerate]
# --record rewrites tests/gpus/launchers.json. It needs Debian or Ubuntu, and root for Slurm.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/apt_install.sh mpich openmpi-bin munge slurmctld slurmd slurm-client libpmix-dev
found='import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))'
if ! python3 -c "$found" hwcfg torch lightning accelerate; then
    # shellcheck source=scripts/_venv.sh
    source scripts/_venv.sh
    enter_venv ""
    python3 -m pip install --quiet torch lightning accelerate
fi
PYTHONPATH=$PWD/scripts${PYTHONPATH:+:$PYTHONPATH} exec python3 -m launcher_checks "$@"
