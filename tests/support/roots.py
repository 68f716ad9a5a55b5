"""Builds sysroots: folders that imitate another Linux machine's /proc and /sys."""

import subprocess


def write_files(root, files):
    for name, contents in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents if isinstance(contents, bytes) else f"{contents}\n".encode())
    return root


def unpack(archive, folder):
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-xf", archive, "-C", folder], check=True)  # ten times tarfile's speed
    return folder


def machine(cpus, *, threads=1, packages=1):
    """Returns a machine's files. Each core has an L1 and L2, each package an L3 and a NUMA node."""
    base, per_package = "sys/devices/system/cpu", cpus // packages
    files = {f"{base}/online": f"0-{cpus - 1}", "proc/meminfo": "MemTotal: 67108864 kB"}
    for cpu in range(cpus):
        first, package = cpu - cpu % threads, cpu // per_package
        core = f"{first}-{first + threads - 1}"
        socket = f"{package * per_package}-{(package + 1) * per_package - 1}"
        files[f"sys/devices/system/node/node{package}/cpulist"] = socket
        topology = {"thread_siblings_list": core, "core_siblings_list": socket}
        topology |= {"core_id": first, "physical_package_id": package}
        files |= {f"{base}/cpu{cpu}/topology/{name}": text for name, text in topology.items()}
        caches = [(1, "Data", "32K", core), (2, "Unified", "1024K", core)]
        for index, cache in enumerate([*caches, (3, "Unified", "32768K", socket)]):
            names = ("level", "type", "size", "shared_cpu_list", "coherency_line_size")
            for name, text in zip(names, (*cache, 64), strict=True):
                files[f"{base}/cpu{cpu}/cache/index{index}/{name}"] = text
    return files


def cpuid_dump(leaves):
    """Returns text in the format of `cpuid -r`, from {(leaf, subleaf): (eax, ebx, ecx, edx)}."""
    line = "   0x{:08x} 0x{:02x}: eax=0x{:08x} ebx=0x{:08x} ecx=0x{:08x} edx=0x{:08x}\n"
    return "CPU 0:\n" + "".join(line.format(*key, *value) for key, value in leaves.items())


def kfd(*gpus):
    """Returns the files of AMD's KFD driver. Each GPU is a dict of overrides for an MI210."""
    nodes = "sys/class/kfd/kfd/topology/nodes"
    files = {f"{nodes}/0/properties": "cpu_cores_count 64\nsimd_count 0"}
    for n, changes in enumerate(gpus):
        properties = {"cpu_cores_count": 0, "simd_count": 416, "gfx_target_version": 90010}
        properties |= {"vendor_id": 4098, "device_id": 0x740F, "location_id": (0x10 + n) << 8}
        properties |= {"domain": 0, "drm_render_minor": 128 + n, "unique_id": 0xAB00 + n, **changes}
        files[f"{nodes}/{n + 1}/properties"] = "\n".join(f"{k} {v}" for k, v in properties.items())
        files[f"{nodes}/{n + 1}/mem_banks/0/properties"] = f"heap_type 1\nsize_in_bytes {64 << 30}"
    return files


def in_cgroup(files, group="/"):
    """Returns the files of a process in a v2 cgroup. `files` is relative to /sys/fs/cgroup."""
    mount = "30 20 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw"
    own = {"proc/self/cgroup": f"0::{group}", "proc/self/mountinfo": mount}
    return own | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
