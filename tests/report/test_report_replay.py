"""Tests reports of other machines, from --sysroot and --cpuid-dump."""

import json
import os
import threading

import pytest

from hwcfg import _core, report
from support import DATA
from support.process import run_hwcfg
from support.roots import cpuid_dump, unpack, write_files

CPU0 = "sys/devices/system/cpu/cpu0"


@pytest.fixture
def replay(capsys, monkeypatch):
    """Returns a function that gives a replay's JSON and page. Probes and NVML are disabled."""
    for name in ("probe_bandwidth", "probe_latency", "probe_ping_pong", "nvml_gpus"):
        monkeypatch.delattr(_core, name)
    monkeypatch.setenv("COLUMNS", "80")

    def run(*arguments):
        assert report.main([*map(str, arguments), "--json"]) == 0
        data = json.loads(capsys.readouterr().out)
        assert report.main(list(map(str, arguments))) == 0
        page = capsys.readouterr().out
        assert max(map(len, page.splitlines())) <= 80
        assert "None" not in page
        return data, page

    return run


def cache(index, level, kind, size):
    files = {"level": level, "type": kind, "size": size, "coherency_line_size": 64}
    return {
        f"{CPU0}/cache/index{index}/{k}": v for k, v in (files | {"shared_cpu_list": 0}).items()
    }


def test_a_sysroot_takes_nothing_from_this_machine(replay, tmp_path):
    files = {
        "proc/cpuinfo": "processor : 0\nFeatures : fp asimd asimddp\nCPU implementer : 0x41\n",
        "proc/meminfo": "MemTotal: 1000000 kB\nMemAvailable: 500000 kB",
        "sys/devices/system/cpu/online": "0",
        **cache(0, 1, "Data", "32K"),
        **cache(1, 1, "Instruction", "64K"),
    }
    data, page = replay("--sysroot", write_files(tmp_path, files))
    assert data["replay"] is True
    assert data["memory"] == {"total_gb": 1.02, "available_gb": 0.51}
    assert data["cpu"]["cache"]["per_level_kb"] == {"l1": 32}
    assert (data["isa"]["neon"], data["isa"]["asimddp"], data["isa"]["avx2"]) == (True, True, False)
    assert (data["platform"]["python"], data["platform"]["os_release"]) == (None, None)
    assert data["virtualization"] == {"detected": None, "vcpu_quota": None}
    assert "bandwidth_ladder" not in data
    assert "Arm dotprod" in page


def test_a_cpuid_dump_shows_only_the_cpu(replay, tmp_path):
    dump = tmp_path / "cpuid.txt"
    dump.write_text(
        "CPU 0:\n"
        "   0x00000000 0x00: eax=0x00000001 ebx=0x756e6547 ecx=0x6c65746e edx=0x49656e69\n"
        "   0x00000001 0x00: eax=0x000006f6 ebx=0x00000000 ecx=0x00000000 edx=0x06000000\n"
    )
    data, page = replay("--cpuid-dump", dump)
    assert (data["cpu"]["vendor"], data["cpu"]["model"]) == ("GenuineIntel", 15)
    assert data["isa"]["features"] == ["sse", "sse2"]
    assert set(data["memory"].values()) == set(data["limits"].values()) == {None}
    assert data["platform"]["os"] is None
    assert "This process" not in page


@pytest.mark.parametrize("flag", ["--sysroot", "--cpuid-dump"])
@pytest.mark.parametrize("name", ["absent", "notes.txt"])
def test_a_missing_or_invalid_file_is_named_in_the_error(flag, name, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("hello\n")
    assert report.main([flag, str(tmp_path / name), "--json"]) == 2
    printed = capsys.readouterr()
    assert printed.out == ""
    assert name in printed.err


@pytest.fixture(params=["--sysroot", "--cpuid-dump"])
def source(request):
    """A flag, and text for it that describes an Intel CPU."""
    if request.param == "--cpuid-dump":
        return request.param, cpuid_dump({(0, 0): (0, 0x756E6547, 0x6C65746E, 0x49656E69)})
    files = {"proc/cpuinfo": "processor : 0\nvendor_id : GenuineIntel\n"}
    capture = json.loads((DATA / "capture-v1.json").read_text()) | {"files": files}
    return request.param, json.dumps(capture)


@pytest.mark.linux
def test_a_named_pipe_is_read_once(source, tmp_path):
    """A shell's <(...) also passes a pipe, such as /dev/fd/63."""
    (flag, text), pipe = source, tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_text, args=[text], daemon=True).start()
    done = run_hwcfg(flag, pipe, "--json", timeout=60)
    assert json.loads(done.stdout)["cpu"]["vendor"] == "GenuineIntel"


def test_a_dash_is_standard_input(source):
    done = run_hwcfg(source[0], "-", "--json", input=source[1])
    assert json.loads(done.stdout)["cpu"]["vendor"] == "GenuineIntel"


def test_only_one_flag_may_read_standard_input(capsys):
    assert report.main(["--sysroot", "-", "--cpuid-dump", "-"]) == 2
    assert "only one" in capsys.readouterr().err


def test_the_page_names_the_tightest_memory_limit(replay, tmp_path):
    files = {"proc/meminfo": "MemTotal: 64000000 kB\nHugetlb: 8000000 kB"}
    files["proc/self/limits"] = "Max address space  4000000000  unlimited  bytes"
    data, page = replay("--sysroot", write_files(tmp_path, files))
    assert data["limits"]["process_memory_limit_bytes"] == 4_000_000_000
    assert data["limits"]["huge_page_bytes"] == 8_192_000_000
    assert "(ulimit)" in page and "8.19 GB reserved as huge pages" in page


def test_usable_memory_excludes_gpu_numa_nodes_and_an_unlimited_dev_shm_is_omitted(
    replay, tmp_path
):
    files = {"proc/meminfo": "MemTotal: 600000000 kB", "hwcfg/shm_bytes": 9223372036854771712}
    files["proc/driver/nvidia/gpus/0009:01:00.0/numa_status"] = "Node:      1"
    for node, size in enumerate((500000000, 100000000)):
        files[f"sys/devices/system/node/node{node}/meminfo"] = f"Node {node} MemTotal: {size} kB"
    data, page = replay("--sysroot", write_files(tmp_path, files))
    assert (data["limits"]["gpu_node_bytes"], data["limits"]["shm_bytes"]) == (1024 * 10**8, None)
    assert "512 GB (no limit)" in page and "102 GB more is GPU memory" in page
    assert "/dev/shm" not in page


def test_every_real_cpuid_dump(replay, machines):
    dumps = sorted((machines / "cpuid").glob("*.txt"))
    assert dumps
    for dump in dumps:
        data, page = replay("--cpuid-dump", dump)
        assert data["cpu"]["vendor"]
        assert ("avx512f" in page) is data["isa"]["avx512f"]


@pytest.mark.linux
@pytest.mark.parametrize("name", ["intel-i7-1370p-hybrid", "arm-galaxy-s9-us", "s390-lpar-drawer"])
def test_real_roots(replay, machines, tmp_path, name):
    expected = json.loads((machines / "sysroots" / "expected.json").read_text())[name]
    data, page = replay("--sysroot", unpack(machines / "sysroots" / f"{name}.tar.xz", tmp_path))
    assert data["cpu"]["logical_processors"] == expected["logical_cpus"]
    assert f"{expected['logical_cpus']} threads" in page
