#!/usr/bin/env bash
# Checks the results of the AMX kernels in Bochs, which emulates a Sapphire Rapids Xeon. QEMU has no
# AMX. It needs x86-64 Debian or Ubuntu.
# Usage: scripts/amx_check.sh [COMPILER...]
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD/build/bochs
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
address=0x200000
[ $# -gt 0 ] || set -- gcc

# AMX needs Bochs 3, so Debian 13's packages are unpacked, with their libraries, and not installed.
fetch_bochs() {
    local keys=/usr/share/keyrings/debian-archive-keyring.gpg package
    local apt=(apt-get -qq -o "Dir::Etc::sourcelist=$work/sources" -o Dir::Etc::sourceparts=-
        -o "Dir::State::lists=$work/lists" -o Dir::State::status=/dev/null -o "Dir::Cache=$work"
        -o Debug::NoLocking=true)
    scripts/apt_install.sh debian-archive-keyring
    echo "deb [signed-by=$keys] http://deb.debian.org/debian trixie main" >"$work/sources"
    chmod 755 "$work" && mkdir -p "$work/lists/partial" "$work/archives/partial" build
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends bochs bochs-term bochsbios vgabios
    for package in "$work"/archives/*.deb; do dpkg-deb -x "$package" "$work/root"; done
    mv "$work/root" "$root"
}

build_images() {
    local source entry
    for source in tests/c/amx/main.c csrc/probe/{product,multiply_amx}.c; do
        "$@" -std=c11 -O2 -Wall -Wextra -Werror -Icsrc -fno-builtin -fno-stack-protector \
            -U_FORTIFY_SOURCE -c "$source" -o "$work/$(basename "$source").o"
    done
    ld -N --no-warn-rwx-segments -e main -Ttext=$address "$work"/*.c.o -o "$work/program.elf"
    objcopy -O binary -R '.note*' "$work/program.elf" "$work/program"
    entry=$(nm "$work/program.elf" | awk '$3 == "main" { print $1 }')
    as tests/c/amx/boot.s -o "$work/boot.o"
    ld -e 0x7c00 -Ttext=0x7c00 --defsym "program=0x$entry" "$work/boot.o" -o "$work/boot.elf"
    objcopy -O binary -j .text "$work/boot.elf" "$work/floppy"
    truncate -s 1440K "$work/floppy"
}

[ -d "$root" ] || fetch_bochs
build_images "$@"
cat >"$work/bochsrc" <<SETTINGS
cpu: model=sapphire_rapids, reset_on_triple_fault=0
romimage: file=$root/usr/share/bochs/BIOS-bochs-latest
vgaromimage: file=$root/usr/share/vgabios/vgabios.bin
optramimage1: file=$work/program, address=$address
floppya: 1_44=$work/floppy, status=inserted
boot: floppy
port_e9_hack: enabled=1
display_library: term
sound: driver=dummy
panic: action=fatal
log: $work/log
SETTINGS
libraries=$root/usr/lib/x86_64-linux-gnu
echo "== Bochs as Sapphire Rapids, built with $*"
# The program ends with a fault, so Bochs's exit status says nothing.
TERM=vt100 LTDL_LIBRARY_PATH=$libraries/bochs/plugins timeout -s KILL 280 \
    "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries:$libraries/pulseaudio" \
    "$root/usr/bin/bochs-bin" -q -f "$work/bochsrc" </dev/null >"$work/screen" 2>&1 || true
grep -aE 'kernel AMX|: false: |checks hold' "$work/screen" || tail "$work/log" >&2
grep -aqE '^([1-9][0-9]*) of \1 checks hold' "$work/screen"
