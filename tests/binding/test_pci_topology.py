"""Distances in the PCI tree, against recordings of real machines and on made-up ones."""

import gzip
import json
import os
import re
import xml.etree.ElementTree as ElementTree

import pytest

import hwcfg
from hwcfg._gpu.records import shareable
from hwcfg._gpu.topology import section
from hwcfg._machine.pci import adapters
from hwcfg._report.capture import record
from hwcfg._report.collect import replay
from support import DATA, pci
from support.roots import machine, unpack, write_files

pytestmark = pytest.mark.linux


def gpus_at(*places, **facts):
    return tuple(
        hwcfg.Gpu(index=index, vendor="nvidia", pci_bus_id=address, numa_node=node, **facts)
        for index, (address, node) in enumerate(places)
    )


def populate(root, devices):
    """Takes {path: (description, node)}, and returns the GPUs."""
    places, count = [], 0
    for path, (description, node) in devices.items():
        if re.search(r"NVIDIA.* (AD102GL|GH100 \[H100 SXM|Device 2330)", description):
            places.append((pci.add_device(root, path, node, **pci.NVIDIA_GPU), node))
        elif "Mellanox" in description:
            pci.add_device(root, path, node, adapter=f"mlx5_{count}")
            count += 1
    return gpus_at(*places)


def captured(root, gpus, file, **keys):
    capture = record(root, {}, gpus) | {"nvidia_gpus": [*map(shareable, gpus)], **keys}
    file.write_text(json.dumps(capture))
    return file


def topology_of(sysroot):
    return replay(sysroot=str(sysroot), cpuid_dump=None)["topology"]


@pytest.mark.parametrize(
    ("name", "cpus", "nodes", "size"),
    [("asus-esc8000a-e12", 64, 2, 8), ("puget-threadripper-pro-wrx90", 24, 1, 4)],
)
def test_nvidia_smis_matrices_cell_for_cell(machines, tmp_path, name, cpus, nodes, size):
    text = (machines / "gpus" / "topology" / f"{name}.txt").read_text()
    tree = pci.from_lspci_tree(text.split("lspci -tv")[1].split("\n\n")[0])
    # lspci's tree shows no NUMA nodes. Each socket of an EPYC has an equal part of the bus numbers.
    devices = {path: (what, int(path[8:10], 16) * nodes // 256) for path, what in tree.items()}
    root = write_files(tmp_path / "root", machine(cpus, packages=nodes))
    gpus = populate(root, devices)
    rows = [line.split()[1:] for line in re.findall(r"^(?:GPU|NIC)\d .*", text, re.MULTILINE)]
    assert len(rows) == size

    found = section(gpus, os.fsencode(root))
    assert found["matrix"] == [row[:size] for row in rows]
    assert [gpu["cpu_list"] for gpu in found["gpus"]] == [row[size] for row in rows[: len(gpus)]]
    assert [adapter["name"] for adapter in found["adapters"]] == re.findall(r"NIC\d: (\w+)", text)
    assert topology_of(captured(root, gpus, tmp_path / "capture.json")) == found


def test_each_h100_of_a_node_has_its_own_adapter(machines, tmp_path):
    text = gzip.decompress((machines / "gpus/topology/8xh100-lspci-vvv.txt.gz").read_bytes())
    gpus = populate(tmp_path, pci.from_lspci_verbose(text.decode()))
    found = section(gpus, os.fsencode(tmp_path))
    assert (found["cards"], len(found["adapters"])) == (8, 12)
    assert {gpu["adapter_distance"] for gpu in found["gpus"]} == {"PIX"}
    assert len({gpu["nearest_adapters"][0] for gpu in found["gpus"]}) == 8


def test_a_dgx2s_two_tiers_of_switches(machines, tmp_path):
    def paths(element, above):
        for child in element.findall("object"):
            here = above
            if address := child.get("pci_busid"):
                here = f"{above or f'pci{address[:7]}'}/{address}"
            if child.get("pci_type", "").startswith("0302"):
                yield here
            yield from paths(child, here)

    tree = ElementTree.parse(machines / "gpus/topology/nvidiaDGX2.xml").getroot()
    places = [(pci.add_device(tmp_path, p, n // 8), n // 8) for n, p in enumerate(paths(tree, ""))]
    first = section(gpus_at(*places), os.fsencode(tmp_path))["matrix"][0]
    assert first == ["X", "PIX", "PXB", "PXB", *["NODE"] * 4, *["SYS"] * 8]


def test_an_adapter_in_a_real_sysfs(machines, tmp_path, monkeypatch):
    monkeypatch.setenv("TAR_OPTIONS", "--exclude=system --exclude=power")  # most of the files
    unpack(machines / "gpus/sysfs/40intel64-2g2n4c+pcilocality.tar.bz2", tmp_path)
    (adapter,) = topology_of(next(tmp_path.iterdir()))["adapters"]
    assert (adapter["name"], adapter["pci_bus_id"]) == ("qib0", "0000:43:00.0")
    assert adapter["bridges"] == ["0000:40:03.0"]


def test_eight_mi210s_form_two_hives(machines, tmp_path):
    root = unpack(machines / "amd/kfd/mi210-8gpu.tar.xz", tmp_path / "root")
    found = topology_of(root)
    hives = [
        re.search(r"hive_id (\d+)", path.read_text())[1]
        for path in sorted(root.glob("sys/class/kfd/kfd/topology/nodes/[2-9]/properties"))
    ]
    assert len(set(hives)) == 2
    for gpu, hive in zip(found["gpus"], hives, strict=True):
        assert gpu["peers"] == [n for n in range(8) if hives[n] == hive and n != gpu["index"]]
    assert found["matrix"][0][:5] == ["X", "XGMI", "XGMI", "XGMI", None]
    (capture := tmp_path / "capture.json").write_text(json.dumps(record(root, {})))
    assert topology_of(capture) == found


def test_partitions_have_their_cards_links(machines, tmp_path):
    found = topology_of(unpack(machines / "amd/kfd/mi300-cpx.tar.xz", tmp_path))
    assert found["cards"] == 8
    assert found["matrix"][0] == ["X"] * 8 + ["XGMI"] * 55


@pytest.mark.parametrize(("nodes", "distance"), [(1, "NODE"), (2, None)])
def test_firmware_that_names_no_node(tmp_path, nodes, distance):
    write_files(tmp_path, machine(4, packages=nodes))
    gpu = pci.add_device(tmp_path, pci.behind_switch(0x10, 0))
    pci.add_device(tmp_path, pci.behind_switch(0x20, 0), adapter="mlx5_0")
    (found,) = section(gpus_at((gpu, None)), os.fsencode(tmp_path))["gpus"]
    assert found["adapter_distance"] == distance
    assert (found["nearest_adapters"], found["cpu_list"]) == (
        (["mlx5_0"], "0-3") if distance else ([], None)
    )


def test_virtual_functions_count_only_without_their_card(tmp_path):
    for name, slot in {"mlx5_10": "00.0", "mlx5_2": "01.0", "mlx5_3": "00.1", "vf": "02.1"}.items():
        address = pci.add_device(tmp_path, f"pci0000:00/0000:00:{slot}", adapter=name)
        if slot.endswith("1"):
            link = tmp_path / f"sys/devices/pci0000:00/{address}/physfn"
            link.symlink_to(f"../{address[:-1]}0")
    (tmp_path / "sys/class/infiniband/rxe0").symlink_to("../../devices/virtual/infiniband/rxe0")
    assert [name for name, _ in adapters(os.fsencode(tmp_path))] == ["mlx5_2", "mlx5_10", "vf"]


def test_no_guid_reaches_a_report_or_a_capture(tmp_path):
    bus = "LNXSYSTM:00/VMBUS:01/47505500-0001-0000-3130-444531303244/pci0001:00"
    root = write_files(tmp_path / "root", machine(2))
    gpus = gpus_at((pci.add_device(root, f"{bus}/0001:00:00.0", 0), 0))
    pci.add_device(root, f"{bus}/0001:00:01.0", 0, adapter="rocex525400c0fe123455")
    found = section(gpus, os.fsencode(root))
    capture = captured(root, gpus, tmp_path / "capture.json")
    assert found["matrix"][0] == ["X", "PHB"] and topology_of(capture) == found
    assert not re.search("47505500|525400c0", capture.read_text() + json.dumps(found))


def test_a_link_is_not_read_outside_the_root(tmp_path):
    address = pci.add_device(tmp_path / "outside", pci.behind_switch(0x10, 0), 0)
    root = write_files(tmp_path / "root", machine(2))
    (root / "sys/bus").symlink_to(tmp_path / "outside/sys/bus")
    assert section(gpus_at((address, None)), os.fsencode(root))["gpus"][0]["bridges"] is None


@pytest.mark.parametrize(
    "target",
    ["pci0000:00/0000:00:07.0", "0000:01:00.0", "pci0000:00/" + "0000:01:00.0/" * 40, "pci/\xff"],
)
def test_a_malformed_symlink_gives_an_unknown_location(tmp_path, target):
    (folder := tmp_path / "sys/bus/pci/devices").mkdir(parents=True)
    (folder / "0000:01:00.0").symlink_to(target)
    found = section(gpus_at(("0000:01:00.0", None), ("../x", None)), os.fsencode(tmp_path))
    assert found["matrix"] == [["X", None], [None, "X"]]
    assert [gpu["bridges"] for gpu in found["gpus"]] == [None, None]


def test_a_capture_without_symlinks_gives_unknown_distances():
    (gpu,) = topology_of(DATA / "capture-v1.json")["gpus"]
    assert (gpu["bridges"], gpu["peers"], gpu["adapter_distance"]) == (None, None, None)
