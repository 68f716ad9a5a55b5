#!/usr/bin/env bash
# Fuzzes each parser under ASan and UBSan. An input that fails is saved beside its seeds in
# tests/fuzz/inputs, which the tests replay. Usage: scripts/fuzz.sh [TOTAL_SECONDS]  (default: 600)
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/apt_install.sh clang libclang-rt-dev

mkdir -p build/fuzz
clang -std=c11 -O1 -g -Icsrc -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
    tests/fuzz/parsers.c csrc/{base,os,os/posix,os/linux,decode,detect}/*.c -o build/fuzz/parsers

seeds=(tests/fuzz/inputs/*)
for folder in "${seeds[@]}"; do
    parser=$(basename "$folder")
    log=build/fuzz/$parser.log
    mkdir -p "build/fuzz/$parser"
    # setarch -R turns off address randomization, with which older sanitizers cannot start on newer
    # kernels.
    PARSER=$parser setarch -R build/fuzz/parsers "build/fuzz/$parser" "$folder" -timeout=5 \
        -max_total_time=$((${1:-600} / ${#seeds[@]} + 1)) -artifact_prefix="$folder/" 2>"$log" ||
        { tail -n 40 "$log" && exit 1; }
    echo "$parser: $(tail -n 1 "$log")"
done
