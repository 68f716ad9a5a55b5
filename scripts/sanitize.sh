#!/usr/bin/env bash
# Builds both extension modules with ASan and UBSan in a separate folder, and runs the tests that
# exercise them. Needs an active environment with the 'test' extra and setuptools.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=scripts/_scratch.sh
source scripts/_scratch.sh
out=$PWD/build/sanitized

flags="-fsanitize=address,undefined -fno-sanitize-recover=all"
CFLAGS="-O1 -g -Werror $flags" LDFLAGS=$flags python setup.py -q \
    build --build-base "$out" --build-lib "$out/lib"
python -m compileall -q "$out/lib"

# Leak detection is off because CPython does not free everything at exit. The C tests look for leaks
# instead. setarch -R turns off address randomization, with which older sanitizers cannot start on
# newer kernels.
PYTHONPATH=$out/lib LD_PRELOAD=$(cc -print-file-name=libasan.so) \
    ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
    setarch -R python -m pytest -q -p no:cacheprovider -k "not torch and not streaming and not leaks" \
    tests/machine tests/gpus/test_{nvidia,masks,amd_and_apple}.py tests/tensors/test_simulated.py \
    tests/watch/test_sampler.py
