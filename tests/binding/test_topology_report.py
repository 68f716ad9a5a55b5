"""The topology as the report shows it, and as nodes are compared by it."""

import json
import os
import shutil

import pytest

import hwcfg
from hwcfg._cli.render import report as page
from hwcfg._gpu.records import shareable
from hwcfg._gpu.topology import section
from hwcfg._preflight.comparison.far_adapters import FarAdapter, far_adapters
from hwcfg._report.capture import record
from hwcfg._report.collect import replay
from support import pci
from support.preflight import by_id, rank_of, run_job, snapshot
from support.roots import machine, write_files

pytestmark = pytest.mark.linux


def node(folder, *, cards=4, visible=None, dead=None, first_bus=0x10, name="H100"):
    """A report on two sockets of NVLinked cards, each with an adapter on its switch."""
    root = write_files(folder / "root", machine(8, packages=2))
    gpus = []
    for n in range(cards):
        bus, at = first_bus + 8 * n, 2 * n // cards
        address = pci.add_device(root, pci.behind_switch(bus, 0), at, **pci.NVIDIA_GPU)
        if n != dead:
            pci.add_device(root, pci.behind_switch(bus, 1), at, adapter=f"mlx5_{n}")
        gpus.append(
            hwcfg.Gpu(index=n, vendor="nvidia", name=name, pci_bus_id=address, numa_node=at)
        )
    links = [[a.pci_bus_id, b.pci_bus_id, 18] for a in gpus for b in gpus if a != b]
    listed = [shareable(gpus[n]) for n in visible or range(cards)]
    capture = record(root, {}, tuple(gpus)) | {"nvidia_gpus": listed, "nvlinks": links}
    (folder / "capture.json").write_text(json.dumps(capture))
    shutil.rmtree(root)
    return replay(sysroot=str(folder / "capture.json"), cpuid_dump=None)


def topology_page(report, capsys, monkeypatch, columns=80):
    monkeypatch.setenv("COLUMNS", str(columns))
    page.show(report)
    return capsys.readouterr().out.partition("Topology\n")[2].partition("\n\n")[0].splitlines()


def test_the_page_has_a_matrix_where_it_fits(tmp_path, capsys, monkeypatch):
    assert topology_page(node(tmp_path, dead=3), capsys, monkeypatch) == [
        "       GPU0 GPU1 GPU2 GPU3 CPUs nearest adapter",
        "  GPU0 X    NV18 NV18 NV18 0-3  mlx5_0 (PIX)",
        "  GPU1 NV18 X    NV18 NV18 0-3  mlx5_1 (PIX)",
        "  GPU2 NV18 NV18 X    NV18 4-7  mlx5_2 (PIX)",
        "  GPU3 NV18 NV18 NV18 X    4-7  mlx5_2 (NODE)",
        "  NV#: that many NVLinks, PIX: one PCIe switch, NODE: within a NUMA node",
    ]


def test_the_page_has_a_line_for_each_gpu_where_it_does_not(tmp_path, capsys, monkeypatch):
    lines = topology_page(node(tmp_path, cards=16), capsys, monkeypatch)
    assert lines[1] == "  GPU 1     CPUs 0-3, nearest adapter mlx5_1 (PIX), linked to GPU 0,2-15"
    assert len(lines) == 17


def test_a_mig_slice_has_no_use_of_its_cards_links(tmp_path):
    node(tmp_path, cards=2)
    capture = json.loads((tmp_path / "capture.json").read_text())
    capture["nvidia_gpus"][0]["mig"] = True
    (tmp_path / "capture.json").write_text(json.dumps(capture))
    topology = replay(sysroot=str(tmp_path / "capture.json"), cpuid_dump=None)["topology"]
    assert topology["matrix"][0][1] == "SYS" and topology["gpus"][1]["peers"] == []


def test_a_machine_with_neither_gpus_nor_adapters(tmp_path):
    found = section((), os.fsencode(write_files(tmp_path, machine(2))))
    assert found == {"cards": 0, "gpus": [], "adapters": [], "matrix": []}


def test_a_card_that_lost_its_adapter_is_found_among_identical_nodes(tmp_path):
    sound, shifted, odd = node(tmp_path), node(tmp_path, first_bus=0x11), node(tmp_path, dead=1)
    far = FarAdapter("odd", "0000:1b:00.0", "NODE", "PIX")
    assert [*far_adapters({"a": [sound], "b": [shifted]})] == []
    assert [*far_adapters({"a": [sound], "odd": [odd], "b": [shifted]})] == [far]
    assert [*far_adapters({"odd": [odd], "a": [sound]})] == [far]
    # There is no finding if all machines are built this way, or if the others differ in kind.
    assert [*far_adapters({"a": [odd], "b": [odd], "c": [sound] * 8})] == []
    assert [*far_adapters({"odd": [odd], "a": [node(tmp_path, name="A100")]})] == []


def test_the_check_warns_of_a_far_adapter(tmp_path, monkeypatch):
    monkeypatch.setattr("hwcfg._preflight.job.entry.sample_again", lambda snapshot: snapshot)
    snapshots = [snapshot(rank_of(rank, nodes=3), gpus=2) for rank in range(3)]
    for own, dead in zip(snapshots, (None, 1, None), strict=True):
        own.report["topology"] = node(tmp_path, cards=2, dead=dead)["topology"]
    result, statuses = run_job(snapshots)
    finding = by_id(result)["far-adapter"]
    assert (finding["severity"], finding["ranks"], statuses) == ("warning", [1], [0, 0, 0])
    assert "0000:1b:00.0 on node 1" in finding["message"] and "by SYS" in finding["message"]


def test_masks_do_not_confuse_the_cards(tmp_path):
    first, second = (node(tmp_path, dead=1, visible=[n]) for n in (0, 1))
    assert [*far_adapters({"a": [first], "b": [second]})] == []
    (far,) = far_adapters({"a": [first, second], "b": [node(tmp_path, visible=[3, 1])]})
    assert (far.node, far.address) == ("a", "0000:1b:00.0")


@pytest.mark.parametrize("topology", [None, 3, {"gpus": "x"}, {"gpus": [[], {"card": {}}]}])
def test_an_old_or_edited_report_gives_no_finding(topology):
    assert [*far_adapters({"a": [{"gpus": [{}, None], "topology": topology}], "b": [{}]})] == []
