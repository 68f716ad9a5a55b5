#!/busybox sh
# shellcheck shell=dash
# The first process of the guest that kernel_check.sh boots. It runs /command and powers off.
set -eu
/busybox mkdir -p /bin /dev /proc /host /disk /new
/busybox mount -t proc proc /proc
/busybox --install -s /bin
export PATH=/bin
mount -t devtmpfs dev /dev
while read -r module; do
    insmod "/modules/$module" || echo "$module does not load on this CPU"
done </modules/order

# The root is an overlay: reads see the host's files, and writes go to the guest's own disk.
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t ext4 -o noinit_itable /dev/vda /disk
mkdir /disk/upper /disk/work
mkdir -m 1777 /disk/tmp
mount -t overlay -o lowerdir=/host,upperdir=/disk/upper,workdir=/disk/work root /new
mkdir -p /new/scratch
mount --bind /disk /new/scratch
mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount -t devtmpfs dev /new/dev
mkdir -p /new/dev/shm
mount -t tmpfs shm /new/dev/shm
ln -s /proc/self/fd /new/dev/fd
groups=/new/sys/fs/cgroup
if grep -qw cgroup_version=2 /proc/cmdline; then
    mount -t cgroup2 cgroup $groups
    echo +memory +cpu +cpuset >$groups/cgroup.subtree_control
else
    # This is systemd's hybrid layout: cgroup v1 controllers beside a v2 tree that has none.
    mount -t tmpfs tmpfs $groups
    for controllers in memory cpu,cpuacct cpuset; do
        mkdir $groups/$controllers
        mount -t cgroup -o $controllers cgroup $groups/$controllers
    done
    ln -s cpu,cpuacct $groups/cpu
    mkdir $groups/unified
    mount -t cgroup2 cgroup $groups/unified
    echo 1 >$groups/cpuset/cgroup.clone_children
fi
ip link set lo up

stty -F /dev/ttyS1 -onlcr cols 100
cp /command /disk/command
status=0
chroot /new /bin/bash /scratch/command </dev/null >/dev/ttyS1 2>&1 || status=$?
echo "$status" >/dev/ttyS2
poweroff -f
