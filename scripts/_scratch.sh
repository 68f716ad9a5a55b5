# shellcheck shell=bash
# Source this file. It points TMPDIR at a new folder that is removed on exit. The folder is in RAM
# if /dev/shm is large enough.
# The tests write 100,000 small files, and some disks take minutes to delete that many.
if [ -z "${TMPDIR:-}" ] && grep -s ' /dev/shm ' /proc/mounts | grep -qv noexec &&
    [ "$(df -k --output=avail /dev/shm | tail -n 1)" -gt 4000000 ]; then
    TMPDIR=/dev/shm
fi
TMPDIR=$(mktemp -d "${TMPDIR:-/tmp}/hwcfg.XXXX")
export TMPDIR
trap 'rm -rf "$TMPDIR"' EXIT
