#!/usr/bin/env bash
# Runs the C tests and the probes on other platforms, from x86-64 Debian or Ubuntu, in an active
# virtual environment. Installs what it needs.
# Usage: scripts/cross_check.sh [arm64] [old-x86] [amx] [riscv64] [windows] [windows-arm64] [macos]
# With no arguments, it checks every platform.
set -euo pipefail
cd "$(dirname "$0")/.."
flags=(-std=c11 -O2 -Wall -Wextra -Werror -Icsrc)

# build PLATFORM OS_FOLDERS LIBRARIES COMPILER...: links each C test against all C sources except
# the Python bindings.
build() {
    local out=build/cross/$1 folders=$2 libraries=$3 sources=() folder test
    shift 3
    for folder in base os $folders decode detect probe watch io cuda; do sources+=(csrc/"$folder"/*.c); done
    rm -rf "$out" && mkdir -p "$out"
    # shellcheck disable=SC2016
    printf '%s\n' "${sources[@]}" | xargs -P "$(nproc)" -I{} \
        sh -c '"$@" -c {} -o "$0/$(echo {} | tr / _).o"' "$out" "$@" "${flags[@]}"
    for test in tests/c/test_*.c; do
        # shellcheck disable=SC2086
        "$@" "${flags[@]}" "$test" "$out"/*.o $libraries -o "$out/$(basename "$test" .c).exe"
    done
}

# run PLATFORM EXPECTED_FEATURES EMULATOR...
run() {
    local out=build/cross/$1 features=$2 program
    shift 2
    echo "== $*"
    for program in "$out"/*.exe; do EXPECT=$features "$@" "$program"; done
}

linux() { build "$1" "os/posix os/linux" "-pthread -ldl -lm" "$2"; }

arm64() {
    scripts/apt_install.sh qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
    linux arm64 aarch64-linux-gnu-gcc
    local qemu=(qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu)
    run arm64 "asimd -asimddp -sve -sse2" "${qemu[@]}" cortex-a53
    run arm64 "asimd asimddp atomics -i8mm -sve" "${qemu[@]}" neoverse-n1
    run arm64 "asimddp i8mm bf16 sve sve2" "${qemu[@]}" max
    # Without SME, and with SVE as narrow as NEON or wider, which decides whether NEON is the peak.
    local multipliers=build/cross/arm64/test_multipliers.exe
    "${qemu[@]}" max,sme=off,sve-default-vector-length=16 "$multipliers" "NEON I8MM"
    "${qemu[@]}" max,sme=off,sve-default-vector-length=32 "$multipliers" SVE
    "${qemu[@]}" max "$multipliers" SME
}

old-x86() {
    scripts/apt_install.sh qemu-user
    linux old-x86 gcc
    run old-x86 "sse4_2 -avx -avx2 -avx512f" qemu-x86_64 -cpu Nehalem
    # The CPU has AVX2, but the OS cannot save its registers.
    run old-x86 "sse4_2 -avx -avx2 -fma" qemu-x86_64 -cpu max,-xsave
}

amx() {
    zig
    scripts/amx_check.sh gcc
    scripts/amx_check.sh python -m ziglang cc -target x86_64-linux-gnu
}

riscv64() {
    scripts/apt_install.sh qemu-user gcc-riscv64-linux-gnu libc6-dev-riscv64-cross
    linux riscv64 riscv64-linux-gnu-gcc
    run riscv64 "" qemu-riscv64 -L /usr/riscv64-linux-gnu
}

zig() { python -c 'import ziglang' 2>/dev/null || python -m pip install -q ziglang; }

windows() {
    scripts/apt_install.sh gcc-mingw-w64-x86-64-win32 wine wine64
    build windows os/windows -ladvapi32 x86_64-w64-mingw32-gcc
    export WINEPREFIX=$PWD/build/cross/wine WINEDEBUG=-all
    run windows "sse2 -asimd" wine
}

windows-arm64() {
    zig
    build windows-arm64 os/windows -ladvapi32 python -m ziglang cc -target aarch64-windows-gnu
    echo "== Windows on arm64: compiled and linked"
}

macos() {
    zig
    for isa in aarch64 x86_64; do
        build "macos-$isa" "os/posix os/macos" "" python -m ziglang cc -target "$isa-macos"
        echo "== macOS on $isa: compiled and linked"
    done
}

[ $# -gt 0 ] || set -- arm64 old-x86 amx riscv64 windows windows-arm64 macos
for part in "$@"; do
    case $part in
    arm64 | old-x86 | amx | riscv64 | windows | windows-arm64 | macos) "$part" ;;
    *) echo "no such part: $part" >&2 && exit 2 ;;
    esac
done
