#!/usr/bin/env bash
# Builds both extension modules with ASan and UBSan, apart from the usual build, and runs the tests
# that exercise them. Needs an active environment with the 'test' extra and setuptools.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=scripts/_scratch.sh
source scripts/_scratch.sh
out=$PWD/build/sanitized

flags="-fsanitize=address,undefined -fno-sanitize-recover=all"
CFLAGS="-O1 -g -Werror $flags" LDFLAGS=$flags python setup.py -q \
    build --build-base "$out" --build-lib "$out/lib"
python -m compileall -q "$out/lib"

# CPython keeps much until it exits, so leaks are looked for by the C tests instead. Older
# sanitizers cannot start under newer kernels' address randomisation.
PYTHONPATH=$out/lib LD_PRELOAD=$(cc -print-file-name=libasan.so) \
    ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
    setarch -R python -m pytest -q -p no:cacheprovider -k "not torch and not streaming and not leaks" \
    tests/machine tests/gpus/test_{nvidia,masks,amd_and_apple}.py tests/tensors/test_simulated.py
