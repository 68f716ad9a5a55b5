#!/usr/bin/env bash
# Starts real launchers on this machine's loopback interface. It compares launch() with the ranks
# that each launcher reports, and trains with the recipe in docs/api.md under srun and mpirun.
# Usage: scripts/launcher_check.sh [--record] [--only TEXT] [PART...]; --help lists the parts.
# --record rewrites tests/gpus/launchers.json. It needs Debian or Ubuntu, and root for Slurm.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/apt_install.sh mpich openmpi-bin munge slurmctld slurmd slurm-client libpmix-dev iproute2
found='import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))'
if ! python3 -c "$found" hwcfg torch lightning accelerate transformers; then
    # shellcheck source=scripts/_venv.sh
    source scripts/_venv.sh
    enter_venv ""
    python3 -m pip install --quiet torch lightning accelerate transformers
fi
export PYTHONPATH=$PWD/scripts${PYTHONPATH:+:$PYTHONPATH}
# Use a private network namespace if possible: torch's store listens on every interface, and Open
# MPI 5 uses loopback only if there is no other interface.
if unshare --net true 2>/dev/null; then
    # Slurm cannot resolve host names if the host's only address is 127.0.0.1.
    exec unshare --net sh -c 'ip link set lo up && ip address add 127.0.0.2/8 dev lo &&
        exec python3 -m launcher_checks "$@"' sh "$@"
fi
exec python3 -m launcher_checks "$@"
