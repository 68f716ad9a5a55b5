#!/usr/bin/env bash
# Tests hwcfg with the oldest releases of other libraries that it claims to support.
#
#   oldest_check.sh sharding   Runs sharded plans for real with the oldest transformers and
#                              accelerate. Needs torch, peft and bitsandbytes.
#   oldest_check.sh tracer     Runs the tracer's tests with the oldest torch and transformers that
#                              the `trace` extra allows. Downloads about 3 GB on Linux.
#
# With no argument, it does both. It needs an active environment with the `dev` extra and Python
# 3.11 to 3.13. It installs under build/, and leaves that environment unchanged.
set -euo pipefail
cd "$(dirname "$0")/.."

check_sharding() {
    local oldest folder=$PWD/build/oldest
    read -ra oldest < <(python - <<'PYTHON'
from hwcfg._cost.library_versions import _OLDEST, release_name
print(*(release_name(*release).replace(" ", "==") for release in _OLDEST.items()))
PYTHON
    )
    rm -rf "$folder"
    python -m pip install --quiet --target "$folder" "${oldest[0]}"
    # accelerate's dependencies would bring another torch.
    python -m pip install --quiet --target "$folder" --no-deps "${oldest[1]}"
    PYTHONPATH=$folder python scripts/trainer_check.py
    PYTHONPATH=$folder python scripts/check_sharding.py --older
}

check_tracer() {
    local oldest venv=$PWD/build/oldest-tracer
    read -ra oldest < <(python - <<'PYTHON'
import pathlib, tomllib
project = tomllib.loads(pathlib.Path("pyproject.toml").read_text())["project"]
floors = [need.replace(">=", "==") for need in project["optional-dependencies"]["trace"]]
print(*floors, *project["dependencies"])
PYTHON
    )
    python -m uv venv --quiet --clear --python "$(command -v python)" "$venv"
    python -m uv pip install --quiet --python "$venv" "${oldest[@]}" peft hypothesis pytest

    # A trace follows the installed code, and the formulas describe that of current releases. For
    # these families, the two keep different tensors, and Mixtral launches other kernels.
    local family deselected=() configs=tests/tracing/test_traced_configs.py
    for family in gemma2 mixtral qwen3_moe; do
        deselected+=(--deselect "$configs::test_formula_and_trace_agree[$family]")
    done
    deselected+=(--deselect "tests/tracing/test_step_flops.py::test_the_formulas_work_is_near_a_traces[mixtral-changes4]")
    # PyPI's torch is a CUDA build, so the tests of the child process need a process in which no
    # other test has started the driver.
    local in_child=tests/tracing/test_traced_in_child.py
    PYTHONPATH=$PWD/python "$venv/bin/python" -m pytest -q "$in_child"
    PYTHONPATH=$PWD/python "$venv/bin/python" -m pytest -q tests/tracing --ignore "$in_child" "${deselected[@]}"
}

case "${1:-both}" in
sharding) check_sharding ;;
tracer) check_tracer ;;
both) check_sharding; check_tracer ;;
*) echo "usage: $0 [sharding|tracer]" >&2; exit 2 ;;
esac
