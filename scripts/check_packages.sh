#!/usr/bin/env bash
# Builds the sdist, builds the wheel from it, and audits the wheel's ABI. Then, on the oldest and
# the newest installed Python, runs the report from the wheel outside the checkout, and runs the
# tests that depend on the interpreter. Arguments replace that list of tests. Needs an active
# environment with the 'dev' extra.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=scripts/_scratch.sh
source scripts/_scratch.sh
work=$TMPDIR
export UV_LINK_MODE=copy
unset PYTHONPATH

[ $# -gt 0 ] || set -- tests/test_{docstrings,records,released_interface}.py \
    tests/machine/test_manners.py tests/gpus/test_dataclasses.py tests/cli

python -m build --installer uv --outdir "$work" . >"$work/build.log" 2>&1 ||
    { cat "$work/build.log" && exit 1; }
wheel=$(echo "$work"/*-cp310-abi3-*.whl)
abi3audit --strict "$wheel"

pythons() {
    local version='import sys; print(sys.version_info.minor, sys.executable)' candidate
    for candidate in python python3.{10..19} "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1*/bin/python; do
        "$candidate" -c "import sys; assert sys.version_info >= (3, 10); $version" 2>/dev/null || true
    done | sort -n
}
pythons | sed -n '1p;$p' | uniq | while read -r minor interpreter; do
    echo "== The wheel on Python 3.$minor"
    bin=$work/3.$minor/bin
    "$interpreter" -m venv --without-pip "$work/3.$minor"
    uv pip install -q --python "$bin/python" "$wheel"
    (cd "$work" && "$bin/hwcfg" --version && "$bin/python" -m hwcfg.report --fast >/dev/null)
    uv pip install -q --python "$bin/python" "${wheel}[test]"
    "$bin/python" -m pytest -q -rN -p no:cacheprovider "$@" </dev/null
done
