#!/usr/bin/env bash
# Runs the tests marked `guest` on a separate Linux kernel in QEMU, where they can create cgroups
# and be killed by the OOM killer. The guest has no network and cannot change this machine's files.
# It has two NUMA nodes, each with two cores of two hardware threads.
# Usage: scripts/kernel_check.sh [--cgroup 1|2] [pytest arguments]
# Without --cgroup it boots once for each version of cgroups.
# It needs x86-64 Debian, and installs what is missing. GUEST_MIB sets the guest's RAM.
set -euo pipefail
cd "$(dirname "$0")/.."
kernel=$PWD/build/guest-kernel
modules=(virtio_pci virtio_blk 9pnet_virtio 9p crc32c_generic ext4 overlay)
PATH=$PATH:/usr/sbin:/sbin
versions=(2 1)
if [ "${1:-}" = --cgroup ]; then
    [[ ${2:-} == [12] ]] || { echo "--cgroup takes 1 or 2" >&2 && exit 2; }
    versions=("$2")
    shift 2
fi
selection=(-m guest -o testpaths=tests/guest "$@")

# Debian's kernel is unpacked and not installed. Only its image and the modules above are kept.
fetch_kernel() {
    local package version module
    package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2; exit }')
    version=${package#linux-image-}
    (cd "$work" && apt-get download -qq "$package" && dpkg-deb -x ./*.deb package)
    [ -e "$work/package/lib" ] || ln -s usr/lib "$work/package/lib"
    depmod -b "$work/package" "$version"
    mkdir -p "$kernel/modules"
    modprobe -d "$work/package" -S "$version" --show-depends -a "${modules[@]}" |
        awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
        while read -r module; do
            cp "$module" "$kernel/modules/"
            basename "$module"
        done >"$kernel/modules/order"
    cp "$work/package/boot/vmlinuz-$version" "$kernel/vmlinuz"
}

# Compiling Python is slow under emulation, so what the tests import is compiled here.
compile_imports() {
    env -u PYTHONDONTWRITEBYTECODE "$python" -m pytest -q --collect-only "${selection[@]}" \
        >"$work/collected"
    env -u PYTHONDONTWRITEBYTECODE "$python" -m compileall -q python/hwcfg
    grep -q 'test_evaluation\|test_trl_examples' "$work/collected" || return 0
    env -u PYTHONDONTWRITEBYTECODE "$python" -c \
        'import hwcfg.device; from transformers import LlamaForCausalLM, Trainer' 2>/dev/null
    grep -q test_trl_examples "$work/collected" || return 0
    env -u PYTHONDONTWRITEBYTECODE "$python" -c \
        'from trl import DPOTrainer, GRPOTrainer, SFTTrainer' 2>/dev/null
}

write_initramfs() {
    mkdir "$work/initramfs"
    cp -r "$kernel/modules" /bin/busybox "$work/initramfs/"
    cp scripts/guest_init.sh "$work/initramfs/init"
    {
        printf 'cd %q\n' "$PWD"
        printf 'export %q\n' "HOME=$HOME" "PATH=$PWD/.venv/bin:$PATH" "PYTHONPATH=${PYTHONPATH:-}" \
            "HF_HOME=${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}" HF_HUB_OFFLINE=1 \
            LANG=C.UTF-8 TMPDIR=/scratch/tmp PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
        printf '%q ' exec "$python" -m pytest --color=no "${selection[@]}"
    } >"$work/initramfs/command"
    (cd "$work/initramfs" && find . | cpio --quiet -o -H newc) >"$work/initramfs.cpio"
}

boot() {
    local node nodes=() node_mib=$((${GUEST_MIB:-6144} / 2))
    for node in 0 1; do
        nodes+=(-object "memory-backend-ram,id=ram$node,size=${node_mib}M")
        nodes+=(-numa "node,nodeid=$node,memdev=ram$node" -numa "cpu,node-id=$node,socket-id=$node")
    done
    rm -f "$work/disk"
    truncate -s 16G "$work/disk"
    mkfs.ext4 -q -O ^has_journal "$work/disk"
    # With ERMS the guest would clear and copy memory one byte at a time, which is slow to emulate.
    # The vendor is Intel because QEMU's default vendor gives a core only one hardware thread.
    # The three serial ports carry the kernel's messages, pytest's output and pytest's exit status.
    qemu-system-x86_64 -accel tcg -cpu max,vendor=GenuineIntel,-erms,-fsrm \
        -smp 8,sockets=2,cores=2,threads=2 -m $((2 * node_mib)) "${nodes[@]}" \
        -nodefaults -nic none -display none -no-reboot \
        -kernel "$kernel/vmlinuz" -initrd "$work/initramfs.cpio" \
        -append "console=ttyS0 panic=-1 mitigations=off hwcfg_test_guest cgroup_version=$1" \
        -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
        -drive "file=$work/disk,format=raw,if=virtio,cache=unsafe" \
        -serial "file:$work/console" -serial stdio -serial "file:$work/status" </dev/null
}

scripts/apt_install.sh qemu-system-x86 busybox-static cpio e2fsprogs kmod
python=$PWD/.venv/bin/python
if ! "$python" -c 'import hwcfg, pytest' 2>/dev/null; then
    # shellcheck source=scripts/_venv.sh
    source scripts/_venv.sh
    enter_venv test
fi
mkdir -p build
work=$(mktemp -d "$PWD/build/guest.XXXX")
trap 'rm -rf "$work"' EXIT
[ -f "$kernel/vmlinuz" ] || fetch_kernel
compile_imports || true # torch may be absent, and pytest reports its own errors in the guest
write_initramfs
worst=0
for version in "${versions[@]}"; do
    echo "Booting with cgroup v$version"
    boot "$version"
    status=$(tr -dc 0-9 <"$work/status")
    if [ -z "$status" ]; then
        tail -n 40 "$work/console" >&2
        echo "The guest stopped before pytest ended. Its last messages are above." >&2
    fi
    [ "$status" = 0 ] || worst=${status:-1}
done
exit "$worst"
