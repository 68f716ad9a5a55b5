"""Affinity, quotas and memory limits. A name such as owner/repo#1 is the report behind a case."""

import ctypes.util
import os

import pytest

import hwcfg
from hwcfg import _core
from hwcfg._machine import host
from support.process import evaluate
from support.roots import write_files

GIB = 1 << 30
V2_MOUNT = "30 20 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw"


@pytest.fixture
def root(tmp_path):
    def make(groups, *, cgroup="0::/", mounts=V2_MOUNT, others=None):
        files = {
            "sys/devices/system/cpu/online": "0-383",
            "proc/meminfo": "MemTotal: 791015625 kB\nMemAvailable: 700000000 kB",
            "proc/self/cgroup": cgroup,
            "proc/self/mountinfo": mounts,
        }
        files |= {f"sys/fs/cgroup/{name}": text for name, text in groups.items()}
        return write_files(tmp_path, files | (others or {}))

    return make


def v1_mount(controllers, mount_root="/"):
    return f"31 20 0:27 {mount_root} /sys/fs/cgroup/{controllers} rw - cgroup none rw,{controllers}"


@pytest.mark.parametrize(
    ("text", "quota", "usable"),
    [
        ("800000 100000", 8.0, 8),  # onyx-dot-app/onyx#12351
        ("250000 100000", 2.5, 2),  # vllm-project/vllm#34462
        ("50000 100000", 0.5, 1),
        ("100000000 100000", 1000.0, 384),
        (b"", None, 384),  # joblib/loky#478
        (b"\xef\xbb\xbf400000 100000\r\n", 4.0, 4),
        *((odd, None, 384) for odd in ("max 100000", "400000", "400000 0", "400000 1", "9" * 99)),
    ],
)
def test_cpu_max(root, text, quota, usable):
    cpu = hwcfg.cpu(sysroot=root({"cpu.max": text}))
    assert (cpu.logical, cpu.quota, cpu.usable) == (384, quota, usable)


@pytest.mark.parametrize("own", [{}, {"a/b/cpu.max": "max 100000"}, {"a/b/cpu.max": "9000 1000"}])
def test_an_ancestor_cgroups_quota_applies(root, own):
    """ninja-build/ninja#2805"""
    sysroot = root({"a/cpu.max": "400000 100000", **own}, cgroup="0::/a/b")
    assert hwcfg.cpu(sysroot=sysroot).quota == 4.0


@pytest.mark.parametrize(("microseconds", "quota"), [(-1, None), (150000, 1.5)])
def test_version_1_quota_ignores_shares(root, microseconds, quota):
    """ray-project/ray#27958"""
    files = {"cpu.cfs_quota_us": microseconds, "cpu.cfs_period_us": 100000, "cpu.shares": 1024}
    sysroot = root(
        {f"cpu,cpuacct/{name}": text for name, text in files.items()},
        cgroup="4:cpu,cpuacct:/\n0::/",
        mounts=v1_mount("cpu,cpuacct"),
    )
    assert hwcfg.cpu(sysroot=sysroot).quota == quota


def test_a_mount_of_the_group_itself(root):
    """duckdb/duckdb#7651"""
    sysroot = root(
        {"memory/memory.limit_in_bytes": GIB, "memory/kubepods/x/memory.limit_in_bytes": 1},
        cgroup="5:memory:/kubepods/x",
        mounts=v1_mount("memory", "/kubepods/x"),
    )
    assert hwcfg.memory(sysroot=sysroot).limit_bytes == GIB


def test_a_mount_point_elsewhere_with_a_space(root):
    mounts = V2_MOUNT.replace("/sys/fs/cgroup", r"/my\040groups")
    sysroot = root({}, cgroup="0::/a", mounts=mounts, others={"my groups/a/cpu.max": "3000 1000"})
    assert hwcfg.cpu(sysroot=sysroot).quota == 3.0


def test_a_cpuset(root):
    """skypilot-org/skypilot#8293"""
    cpu = hwcfg.cpu(sysroot=root({"job/cpuset.cpus.effective": "12,52"}, cgroup="0::/job"))
    assert (cpu.affinity, cpu.quota, cpu.usable) == ((12, 52), None, 2)


@pytest.mark.parametrize("status", ["Cpus_allowed_list:\t1,32", "Cpus_allowed:\t00000001,00000002"])
def test_the_affinity_in_proc_status_overrides_the_cpuset(root, status):
    sysroot = root({"cpuset.cpus.effective": "0-99"}, others={"proc/self/status": status})
    assert hwcfg.cpu(sysroot=sysroot).affinity == (1, 32)
    assert _core.cpuset(os.fsencode(sysroot)) == tuple(range(100))


def test_a_memory_limit_caps_available_memory_which_includes_file_cache(root):
    """Comfy-Org/ComfyUI#14938"""
    stat = f"anon {10 * GIB}\nactive_file {5 * GIB}\ninactive_file {15 * GIB}"
    files = {"memory.max": 90 * GIB, "memory.current": 30 * GIB, "memory.stat": stat}
    memory = hwcfg.memory(sysroot=root(files))
    assert (memory.total_bytes, memory.available_bytes) == (810 * 10**9, 700_000_000 * 1024)
    assert memory.limit_bytes == memory.usable_bytes == 96636764160
    assert memory.usable_available_bytes == 80 * GIB


@pytest.mark.parametrize(
    ("most", "high", "limit"), [("max", 8 * GIB, 8), (9 * GIB, 8 * GIB, 8), (7 * GIB, "max", 7)]
)
def test_memory_high_is_a_limit(root, most, high, limit):
    files = {"memory.max": most, "memory.high": high, "memory.current": GIB}
    memory = hwcfg.memory(sysroot=root(files))
    assert (memory.usable_bytes, memory.usable_available_bytes) == (limit * GIB, (limit - 1) * GIB)


def test_a_fuller_ancestor_cgroup_reduces_available_memory(root):
    files = {"a/memory.max": 16 * GIB, "a/memory.current": 15 * GIB}
    files |= {"a/b/memory.max": 8 * GIB, "a/b/memory.current": GIB}
    memory = hwcfg.memory(sysroot=root(files, cgroup="0::/a/b"))
    assert (memory.limit_bytes, memory.usable_available_bytes) == (8 * GIB, GIB)


@pytest.mark.parametrize(
    ("inherited", "expected"),
    [
        (16 * GIB, (16 * GIB, GIB)),  # the parent's, which is fuller
        (4 * GIB, (4 * GIB, GIB)),  # that of an ancestor which the mount hides
        (9223372036854771712, (None, 700_000_000 * 1024)),  # use_hierarchy is off
    ],
)
def test_version_1_says_which_limit_a_group_inherits(root, inherited, expected):
    files = {"limit_in_bytes": 16 * GIB, "usage_in_bytes": 15 * GIB}
    files = {f"memory/memory.{name}": text for name, text in files.items()}
    files["memory/a/memory.stat"] = f"cache 0\nhierarchical_memory_limit {inherited}"
    memory = hwcfg.memory(sysroot=root(files, cgroup="5:memory:/a", mounts=v1_mount("memory")))
    assert (memory.limit_bytes, memory.usable_available_bytes) == expected


@pytest.mark.parametrize("limit", [9223372036854771712, 2000 * GIB, "max", b""])
def test_no_limit_below_the_hosts_total_is_none(root, limit):
    """ray-project/ray#59796"""
    files = {"memory/memory.limit_in_bytes": limit}
    memory = hwcfg.memory(sysroot=root(files, cgroup="5:memory:/", mounts=v1_mount("memory")))
    assert (memory.limit_bytes, memory.usable_bytes) == (None, memory.total_bytes)


MEMINFO = "MemTotal: 67108864 kB\nMemAvailable: 20000000 kB\n"


@pytest.mark.parametrize(
    "pool",
    [
        "HugePages_Total: 0\nHugepagesize: 2048 kB\nHugetlb: 40960000 kB",  # pages of 1 GiB
        "HugePages_Total: 20000\nHugepagesize: 2048 kB",  # before Linux 4.16
    ],
)
def test_reserved_huge_pages_are_not_usable(root, pool):
    """ray-project/ray#2733"""
    sysroot = root({"memory.max": 32 * GIB}, others={"proc/meminfo": MEMINFO + pool})
    memory = hwcfg.memory(sysroot=sysroot)
    assert (memory.total_bytes, memory.limit_bytes) == (64 * GIB, 32 * GIB)
    assert memory.usable_bytes == (67108864 - 40960000) * 1024
    assert memory.usable_available_bytes == 20000000 * 1024  # the kernel has left them out already


def test_a_huge_page_pool_larger_than_the_memory_is_ignored_under_lxcfs(root):
    sysroot = root({}, others={"proc/meminfo": MEMINFO + "Hugetlb: 99000000 kB"})
    assert hwcfg.memory(sysroot=sysroot).usable_bytes == 64 * GIB


@pytest.mark.parametrize(("limit", "left"), [("address space", 1), ("data size", 3)])
def test_a_resource_limit_in_a_replay(root, limit, left):
    files = {
        "proc/self/limits": f"Max stack size  8192  unlimited\nMax {limit}  {4 * GIB}  unlimited",
        "proc/self/status": f"VmSize: {3 << 20} kB\nVmData: {1 << 20} kB",
    }
    memory = hwcfg.memory(sysroot=root({}, others=files))
    assert (memory.limit_bytes, memory.usable_bytes) == (None, 4 * GIB)
    assert memory.usable_available_bytes == left * GIB


@pytest.mark.linux
@pytest.mark.skipif("LD_PRELOAD" in os.environ, reason="a sanitizer reserves terabytes")
@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_a_ulimit_applies_and_is_not_divided_among_ranks(limit):
    """cBio/cbio-cluster#50. Real allocations check the available memory."""
    code = f"""
        import mmap, resource
        from hwcfg._machine.host import memory_limits

        def fits(size):
            try:
                mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE).close()
            except OSError:
                return False
            return True

        resource.setrlimit(resource.{limit}, (256 << 20, resource.RLIM_INFINITY))
        memory = hwcfg.memory()
        left = memory.usable_available_bytes
        limits = memory_limits()
        result = [memory.usable_bytes, limits.own_bytes, limits.shared_bytes]
        result += [fits(left - 2**21), fits(left + 2**21)]
    """
    assert evaluate(code) == [256 << 20, 256 << 20, host.memory_limits().shared_bytes, True, False]


@pytest.mark.parametrize(
    ("online", "allowed", "affinity"),
    [
        ("0-3", "1-4", (1, 2, 3, 4)),  # lxc/lxcfs#305
        ("0-1", "8,9", (8, 9)),
        # Without LXCFS, the list also names CPUs that are offline.
        ("0-3", "0-255", (0, 1, 2, 3)),
        ("0-3", "2-4", (2, 3)),
        ("0,2", "1-3", (2,)),
    ],
)
def test_an_affinity_beyond_the_online_cpus(root, online, allowed, affinity):
    files = {"sys/devices/system/cpu/online": online}
    files["proc/self/status"] = f"Cpus_allowed_list:\t{allowed}"
    cpu = hwcfg.cpu(sysroot=root({}, others=files))
    assert (cpu.affinity, cpu.usable) == (affinity, len(affinity))


@pytest.mark.linux
def test_a_main_thread_that_openmp_pinned():
    """pytorch/pytorch#91989. Importing torch loads this runtime."""
    allowed, runtime = sorted(os.sched_getaffinity(0)), ctypes.util.find_library("gomp")
    if len(allowed) < 2 or not runtime:
        pytest.skip("needs two CPUs and GNU OpenMP")
    code = f"""
        import ctypes, os
        ctypes.CDLL({runtime!r})
        result = [hwcfg.cpu().affinity, sorted(os.sched_getaffinity(0))]
        os.sched_setaffinity(0, [{allowed[-1]}])
        result.append(hwcfg.cpu().affinity)
    """
    found = evaluate(code, env={"OMP_PROC_BIND": "close", "OMP_PLACES": "threads"})
    assert found == [allowed, allowed[:1], allowed[-1:]]


def test_shared_memory(root):
    mounts = f"{V2_MOUNT}\n40 20 0:30 / /dev/shm rw - tmpfs shm rw,size=65536k"
    assert hwcfg.memory(sysroot=root({}, mounts=mounts)).shm_bytes == 64 << 20


@pytest.mark.linux
def test_affinity_is_read_anew():
    """pytorch/pytorch#193859"""
    allowed = sorted(os.sched_getaffinity(0))
    code = f"""
        import os
        result = [hwcfg.cpu().affinity]
        os.sched_setaffinity(0, [{allowed[-1]}])
        result += [hwcfg.cpu().affinity, hwcfg.cpu().usable]
    """
    assert evaluate(code, env={"PATH": ""}) == [allowed, allowed[-1:], 1]
