"""Which cores bind() chooses, on other machines' files."""

import functools
import json
import os
import random
from collections import Counter

import pytest

import hwcfg
from hwcfg import _core
from hwcfg._base.units import cpu_list
from hwcfg._gpu.records import shareable
from hwcfg._report.capture import record
from hwcfg._runtime.cpu_choice import Core, divide
from hwcfg._runtime.thread_pools import VARIABLES
from support import DATA, pci
from support.jobs import OPEN_MPI, SLURM, TORCHRUN, confined
from support.roots import kfd, machine, unpack, write_files

MASKS = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "SLURM_LOCALID", *OPEN_MPI.keys())


@pytest.fixture(autouse=True)
def no_masks_or_thread_counts(monkeypatch):
    for name in (*MASKS, *VARIABLES):
        monkeypatch.delenv(name, raising=False)


def amd_gpus(nodes):
    drm = {f"sys/class/drm/renderD{128 + n}/device/numa_node": at for n, at in enumerate(nodes)}
    return kfd(*[{}] * len(nodes)) | drm


def bind_all(root, ranks):
    return [hwcfg.bind(local_rank=n, local_world_size=ranks, sysroot=root) for n in range(ranks)]


def lists(bindings):
    return [cpu_list(binding.cpus) for binding in bindings]


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """Two sockets of 8 cores and 16 CPUs, each with 4 NVIDIA cards. Returns a maker of captures."""
    if os.name == "nt":
        pytest.skip("PCI addresses are not file names on Windows")
    folder = tmp_path_factory.mktemp("node")
    root = write_files(folder / "root", machine(32, threads=2, packages=2))
    gpus = []
    for n in range(8):
        address = pci.add_device(root, pci.behind_switch(0x10 * n, 0), n // 4, **pci.NVIDIA_GPU)
        gpus.append(hwcfg.Gpu(index=n, vendor="nvidia", pci_bus_id=address, numa_node=n // 4))
    whole = record(root, {}, tuple(gpus))

    def capture(cards=range(8), changes=None, **limits):
        files = whole["files"] | confined(**limits)
        listed = [shareable(gpus[n]) | (changes or {}) for n in cards]
        (file := folder / "capture.json").write_text(
            json.dumps(whole | {"files": files, "nvidia_gpus": listed})
        )
        return file

    return capture


@pytest.fixture
def as_rank(monkeypatch):
    def enter(variables, rank):
        for name, value in variables.items():
            own = name in RANK_VARIABLES and not name.endswith("SIZE")
            monkeypatch.setenv(name, str(rank if own else value))

    return enter


def test_ranks_get_whole_cores_beside_their_gpus(node):
    bindings = bind_all(node(), 8)
    assert lists(bindings) == [f"{4 * n}-{4 * n + 3}" for n in range(8)]
    assert [(b.numa_node, b.threads, b.applied) for b in bindings[3:5]] == [
        (0, 4, False),
        (1, 4, False),
    ]
    assert lists(bind_all(node(), 2)) == ["0-7", "8-15"]
    assert lists(bind_all(node(), 1)) == ["0-15"]
    assert lists(bind_all(node(), 16))[3:9] == ["6-7", "16-17", "18-19", "20-21", "22-23", "8-9"]


def test_a_mask_decides_which_card_is_a_ranks(node, monkeypatch):
    """NVIDIA/TensorRT-LLM#12985: ranks were bound beside the cards of their own numbers."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,0,5")
    assert lists(bind_all(node(), 3)) == ["16-23", "0-15", "24-31"]


@pytest.mark.parametrize(
    "launcher",
    [SLURM, SLURM | {"SLURM_GPUS_PER_TASK": 1, "SLURM_GPUS_ON_NODE": 1}, OPEN_MPI],
    ids=["slurm", "gpus-per-task", "mpi"],
)
def test_ranks_that_each_see_only_their_own_card(node, as_rank, launcher):
    for rank, card in enumerate([3, 7, 1, 5, 0, 2, 6, 4]):
        as_rank(launcher, rank)
        assert lists([hwcfg.bind(sysroot=node([card]))]) == [f"{4 * card}-{4 * card + 3}"]


@pytest.mark.parametrize(
    ("launcher", "changes"),
    [(TORCHRUN, {}), (SLURM | {"SLURM_GPUS_ON_NODE": 1}, {}), (SLURM, {"mig": True})],
    ids=["torchrun", "one-gpu-granted", "mig"],
)
def test_ranks_that_may_all_see_the_same_card(node, as_rank, launcher, changes):
    for rank in range(8):
        as_rank(launcher, rank)
        binding = hwcfg.bind(sysroot=node([5], changes))
        assert binding.cpus == (16 + 2 * rank, 17 + 2 * rank)
    assert "cannot see the other ranks' GPUs" in binding.reason


def test_amd_cards_and_partitions_under_a_mask_for_each_rank(tmp_path, as_rank, monkeypatch):
    root = write_files(tmp_path, machine(8, packages=2) | amd_gpus([0, 0, 1, 1]))

    def cpus_of(rank):
        as_rank(SLURM | {"SLURM_TASKS_PER_NODE": 4, "SLURM_GPUS_PER_TASK": 1}, rank)
        monkeypatch.setenv("ROCR_VISIBLE_DEVICES", str(3 - rank))
        return hwcfg.bind(sysroot=root).cpus

    assert [*map(cpus_of, range(4))] == [(6, 7), (4, 5), (2, 3), (0, 1)]
    # Four cards of two partitions each, of which the ranks get the first four.
    partitions = (
        {"gfx_target_version": 90402, "location_id": n // 2 << 8 | n % 2} for n in range(8)
    )
    write_files(root, amd_gpus([0] * 4 + [1] * 4) | kfd(*partitions))
    assert [*map(cpus_of, range(4))] == [(0,), (1,), (2,), (3,)]


def test_ray_names_the_gpu(node, monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "cuda:6")
    assert lists(bind_all(node(), 2)) == ["16-23", "24-31"]


@pytest.mark.parametrize("launcher", [TORCHRUN, SLURM, OPEN_MPI], ids=["torchrun", "slurm", "mpi"])
def test_a_launchers_pinning_is_kept(node, as_rank, launcher):
    as_rank(launcher, 2)
    binding = hwcfg.bind(sysroot=node(affinity="8-11"))
    assert (binding.cpus, binding.numa_node, binding.threads) == ((8, 9, 10, 11), 0, 4)
    assert (
        binding.reason == "The CPU affinity is unchanged because the launcher has pinned this rank."
    )
    assert "not to NUMA node 0" in hwcfg.bind(sysroot=node(affinity="16-19")).reason


def test_a_cpuset_is_divided_and_a_quota_shared(node):
    assert lists(bind_all(node([0, 4], cpuset="2-5,20-31"), 2)) == ["2-5", "20-31"]
    bindings = bind_all(node(quota=17), 8)
    assert {(len(binding.cpus), binding.threads) for binding in bindings} == {(4, 2)}
    assert "17 CPUs in total" in bindings[0].reason


def test_a_cpuset_on_one_node_leaves_the_other_nodes_ranks_unbound(node):
    """sgl-project/sglang#39552: binding to CPUs outside Slurm's cpuset raised."""
    bindings = bind_all(node(cpuset="0-15"), 8)
    assert lists(bindings) == ["0-3", "4-7", "8-11", "12-15", *["0-15"] * 4]
    assert "NUMA node 1, where GPU 4 is, has no CPU" in bindings[4].reason
    assert [binding.threads for binding in bindings] == [2] * 8


@pytest.mark.parametrize(
    ("changes", "cpuset", "ranks", "cause"),
    [
        ({"numa_node": None}, "0-31", 8, "NUMA node of GPU 0 is unknown"),
        ({"numa_node": 250}, "0-31", 8, "has no CPU"),
        ({}, "0-5,16-31", 8, "4 ranks need a core each on NUMA node 0"),
        ({}, "0-31", 17, "17 local ranks need a core each"),
        ({}, "0-31", 10**12, "need a core each"),
    ],
)
def test_the_reason_explains_an_unchanged_affinity(node, changes, cpuset, ranks, cause):
    root = node(changes=changes, cpuset=cpuset)
    binding = hwcfg.bind(local_rank=0, local_world_size=ranks, sysroot=root)
    assert (cpu_list(binding.cpus), binding.numa_node) == (cpuset, None)
    assert binding.threads == max(len(binding.cpus) // ranks, 1) and cause in binding.reason


def test_a_launcher_that_does_not_count_the_local_ranks(node, as_rank):
    as_rank({"RANK": 0, "WORLD_SIZE": 16, "LOCAL_RANK": 0}, 3)
    binding = hwcfg.bind(sysroot=node())
    assert len(binding.cpus) == 32 and "pass local_rank and local_world_size" in binding.reason
    assert lists([hwcfg.bind(local_world_size=8, sysroot=node())]) == ["12-15"]


def test_without_gpus_ranks_follow_the_numa_nodes(node):
    assert lists(bind_all(node([]), 1)) == ["0-31"]
    assert [binding.numa_node for binding in bind_all(node([]), 6)] == [0, 0, 0, 1, 1, 1]
    assert [binding.numa_node for binding in bind_all(node([], cpuset="2-15,16-27"), 6)] == [
        *(0, 0, 0),
        *(1, 1, 1),
    ]


def test_last_level_caches_stay_together(machines, tmp_path):
    """Each three cores of this EPYC share an L3, and CPU N+48 is CPU N's second thread."""
    root = unpack(machines / "sysroots/amd-epyc-7451-2socket.tar.xz", tmp_path)
    write_files(root, confined(affinity="0-47"))
    assert lists(bind_all(root, 16)) == [f"{3 * n}-{3 * n + 2}" for n in range(16)]
    write_files(root, confined(affinity="2-5,6-7"))
    assert sorted(lists(bind_all(root, 2))) == ["2,6-7", "3-5"]


def test_one_numa_boundary_outweighs_several_cache_boundaries():
    """Sizes of 3, 3, 2 and 2 would cut between caches three times, but span the two nodes."""
    caches = [0, 0, 0, 1, 2, 2, 3, 3, 4, 4]
    cores = [
        Core(cpus=(n,), node=int(n >= 4), cache=cache, efficiency=False)
        for n, cache in enumerate(caches)
    ]
    assert [{core.node for core in part} for part in divide(cores, 4)] == [{0}, {0}, {1}, {1}]


def test_no_rank_gets_only_efficiency_cores():
    cores = [Core(cpus=(n,), node=0, cache=0, efficiency=n >= 6) for n in range(14)]
    kinds = [Counter(core.efficiency for core in part) for part in divide(cores, 2)]
    assert kinds == [{False: 3, True: 4}] * 2


def test_a_root_without_cpus_and_a_capture_of_the_first_release(tmp_path):
    binding = hwcfg.bind(sysroot=write_files(tmp_path, {"proc/meminfo": ""}))
    assert (binding.cpus, binding.threads) == ((), 1)
    assert hwcfg.bind(sysroot=DATA / "capture-v1.json").cpus == (0, 1)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"apply": "no"}, TypeError),
        ({"local_rank": 1.0}, TypeError),
        ({"local_world_size": True}, TypeError),
        ({"sysroot": 3}, TypeError),
        ({"local_rank": -1}, ValueError),
        ({"local_rank": 1}, ValueError),
        ({"local_rank": 4, "local_world_size": 4}, ValueError),
        ({"local_world_size": 0}, ValueError),
        ({"sysroot": "absent"}, ValueError),
    ],
    ids=str,
)
def test_the_error_names_a_wrong_argument(arguments, error):
    with pytest.raises(error, match=next(iter(arguments))):
        hwcfg.bind(**{"apply": False} | arguments)


def members(folder, *names):
    """The CPUs in the first of these files: a list, or else a mask."""
    for path in filter(os.path.exists, (folder / name for name in names)):
        text = path.read_text().strip(" \n\0")
        if path.name.endswith("list"):
            ranges = [[*map(int, item.split("-"))] for item in text.split(",") if item]
            return {cpu for ends in ranges for cpu in range(ends[0], ends[-1] + 1)}
        mask = int(text.replace(",", ""), 16)
        return {cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1}
    return set()


def check_random_jobs(root, rng, monkeypatch):
    """Returns how many ranks met each outcome. Cores and nodes are read without hwcfg."""
    system = root / "sys/devices/system"
    write_files(root, {"proc/self/status": "Cpus_allowed_list:\t0-4095"})
    online = hwcfg.cpu(sysroot=root).affinity
    names = ("thread_siblings_list", "thread_siblings", "core_cpus_list", "core_cpus")
    siblings = {n: members(system / f"cpu/cpu{n}/topology", *names) | {n} for n in online}
    nodes = {int(p.name[4:]): members(p, "cpulist", "cpumap") for p in system.glob("node/node*")}
    # 999 has no CPUs on any machine, and -1 is unknown.
    cards = [rng.choice([*sorted(nodes) * 4, 999, -1]) for _ in range(8)]
    write_files(root, amd_gpus(cards))
    outcomes = Counter()
    for visible in (0, *rng.sample(range(1, 9), 3)):
        _core.cpu_layout.cache_clear()
        allowed = set(rng.sample(online, rng.choice([len(online), rng.randint(1, len(online))])))
        write_files(root, {"proc/self/status": f"Cpus_allowed_list:\t{cpu_list(sorted(allowed))}"})
        mask, ranks = rng.sample(range(8), visible), rng.randint(1, 16)
        monkeypatch.setenv("HIP_VISIBLE_DEVICES", ",".join(map(str, mask)))
        homes = [cards[mask[rank % visible]] if visible else None for rank in range(ranks)]
        taken, sizes = set(), {}

        def cores(cpus, allowed=allowed):
            return {frozenset(siblings[cpu] & allowed) for cpu in cpus}

        for home, binding in zip(homes, bind_all(root, ranks), strict=True):
            own = set(binding.cpus)
            assert own and own <= allowed and binding.cpus == tuple(sorted(own))
            assert set().union(*cores(own)) == own and 1 <= binding.threads <= len(own)
            # Where a faulty firmware puts a CPU on several nodes, the first has it.
            earlier = set().union(*(cpus for n, cpus in nodes.items() if visible and n < home))
            near = allowed & nodes.get(home, set()) - earlier if visible else allowed
            if len(cores(near)) < homes.count(home) or len(cores(allowed)) < ranks:
                assert own == allowed and binding.reason.startswith("The CPU affinity is unchanged")
                outcomes["no CPUs" if home in nodes and not nodes[home] else "stays"] += 1
                continue
            assert own <= near and not own & taken
            taken |= own
            sizes.setdefault(home, []).append(len(cores(own)))
            if len(sizes[home]) == homes.count(home):
                assert max(sizes[home]) - min(sizes[home]) <= 1 and near <= taken
            outcomes["beside a GPU" if visible else "no GPU"] += 1
    return outcomes


@pytest.mark.linux
def test_random_jobs_on_every_real_machine(machines, tmp_path, monkeypatch):
    archives = sorted([*machines.glob("sysroots/*.tar.xz"), *machines.glob("gpus/sysfs/*.bz2")])
    # Writing the files takes most of the time, and half of them have no bearing on the choice.
    unread = "*_of_* *_line_* id uevent scaling_* cpuidle power bus devices/pci* pci_bus"
    monkeypatch.setenv("TAR_OPTIONS", " ".join(f"--exclude={name}" for name in unread.split()))
    # The ranks of one job read the same files.
    for reader in ("cpu_layout", "amd_gpus"):
        monkeypatch.setattr(_core, reader, functools.cache(getattr(_core, reader)))
    outcomes = Counter()
    for archive in archives:
        folder = unpack(archive, tmp_path / archive.name)
        root = folder if (folder / "sys").exists() else next(folder.iterdir())
        outcomes += check_random_jobs(root, random.Random(archive.name), monkeypatch)
    assert len(archives) >= 35
    assert outcomes.keys() == {"beside a GPU", "no GPU", "no CPUs", "stays"}
