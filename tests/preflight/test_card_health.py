"""Tests GPU health end to end: from the simulated NVML or AMD's sysfs files to the findings."""

import json

import pytest

from hwcfg import _cli
from hwcfg._gpu.card_health import CardHealth
from hwcfg._preflight.checks.registry import run_checks
from hwcfg._preflight.checks.report_faults import faults_in
from hwcfg._preflight.comparison.groups import Node, compare
from hwcfg._preflight.node.report import NodeReport
from hwcfg._report import capture
from support import health, sim
from support.health import HEALTHY
from support.preflight import by_id, snapshot
from support.process import evaluate, run_hwcfg
from support.roots import kfd, machine, write_files

NO_SWITCH = {"switch_links": 0, "fabric_state": 0}
# Each change to a healthy card, and the expected finding. The limits are DCGM's, except Azure's
# limit on corrected errors.
RULES = [
    ({}, None),
    ({"replays": "!15"}, "error gpu-lost"),
    ({"margin": "!16"}, "error gpu-needs-recovery"),
    ({"recovery": 1}, "error gpu-needs-recovery"),
    ({"recovery": 3}, "warning gpu-needs-recovery"),
    ({"recovery": 99}, "error gpu-needs-recovery"),
    ({"remap_failed": 1}, "error gpu-remap-failed"),
    ({"remap_pending": 1}, "warning gpu-remap-pending"),
    ({"rows_uncorrectable": 511, "rows_correctable": 600}, None),
    ({"rows_uncorrectable": 512}, "error gpu-memory-worn"),
    ({"retirement_pending": 1}, "error gpu-retirement-pending"),
    ({"retired_single_bit": 31, "retired_double_bit": 31}, None),
    ({"retired_single_bit": 31, "retired_double_bit": 32}, "error gpu-memory-worn"),
    ({"volatile_uncorrected": 1}, "error gpu-ecc-uncorrected"),
    ({"lifetime_uncorrected": 7, "lifetime_corrected": 10**9, "replays": 10**6}, None),
    ({"volatile_corrected": 20_000_000}, None),
    ({"volatile_corrected": 20_000_001}, "warning gpu-ecc-flood"),
    ({"unrepairable": 1}, "error gpu-memory-worn"),
    ({"reasons": 0x7}, None),
    ({"reasons": 0x8}, "error gpu-slowdown"),
    ({"reasons": 0x48}, "error gpu-slowdown"),
    ({"reasons": 0x80}, "error gpu-slowdown"),
    ({"blip": 0x8}, None),
    ({"reasons": 0x20}, "warning gpu-overheating"),
    ({"margin": -2}, None),
    ({"margin": 0}, None),
    ({"margin": -2, "reasons": 0x20}, "warning gpu-overheating"),
    ({"generation": 1, "width": 8, "power_limit_mw": 200_000, "persistence": 0}, None),
    ({"fabric_state": 1}, "error gpu-fabric-unready"),
    ({"fabric_state": 2}, "warning gpu-fabric-unready"),
    ({"fabric_status": 999}, "error gpu-fabric-unready"),
    ({"fabric_status": 3}, None),
    ({"inforom_corrupt": 1}, "warning gpu-inforom-corrupt"),
    ({"ecc": "!4", "rows_uncorrectable": "!3", "reasons": 0x80}, "error gpu-slowdown"),
    ({"margin": "!25", "replays": "!26", "recovery": "!2"}, None),
    ({"volatile_uncorrected": "!999"}, "error gpu-query-failed"),
    ({"reasons": "!999"}, "error gpu-query-failed"),
    ({"recovery": "!10"}, "error gpu-query-failed"),
    ({"width": "!999"}, "warning gpu-query-failed"),
    ({"width": "!999", "ecc": "!999"}, "error gpu-query-failed"),
    ({"licence": 1}, None),
    ({"licence": 0}, "error gpu-unlicensed"),
]


def report_on(facts, cards=None, **settings):
    cards = cards or [sim.H100] * len(facts)
    env = sim.environment(cards, CUDA_DEVICE_ORDER="PCI_BUS_ID", **settings)
    code = "import hwcfg.report; result = hwcfg.report.collect(skip_bench=True)"
    return evaluate(code, env=env | health.of_cards(*facts))


def faults_of(report):
    return faults_in(NodeReport.from_json(report))


def faults_by_gpu(report, gpus):
    faults = faults_of(report)
    return [[f"{f.severity} {f.id}" for f in faults if gpu in f.gpus] for gpu in gpus]


def test_each_rule_for_one_card():
    """Each card has its own model name, so that the cards are not compared with each other."""
    cards = [sim.H100.but(name=f"Model {number}") for number in range(len(RULES))]
    report = report_on([HEALTHY | changes for changes, _ in RULES], cards)
    found = faults_by_gpu(report, range(len(RULES)))
    assert [(changes, own) for (changes, _), own in zip(RULES, found, strict=True)] == [
        (changes, [expected] if expected else []) for changes, expected in RULES
    ]


def test_a_card_that_differs_from_others_of_its_model():
    rules = [
        ({}, []),
        ({"width": 8}, ["warning gpu-narrow-pcie"]),
        ({"power_limit_mw": 400_000}, ["warning gpu-low-power-limit"]),
        ({"ecc": 0}, ["warning gpu-mixed-ecc"]),
        ({"vbios": "96.00.99.00.01"}, ["warning gpu-mixed-vbios"]),
        ({"links_down": 1}, ["error gpu-links-down"]),
        ({"links_asleep": 18}, []),
        ({"last_link_code": 999}, ["warning gpu-query-failed"]),
        (dict.fromkeys(HEALTHY, "!4"), []),
    ]
    report = report_on([HEALTHY | changes for changes, _ in rules])
    assert faults_by_gpu(report, range(len(rules))) == [expected for _, expected in rules]


PCIE = sim.A100.but(name="NVIDIA A100 80GB PCIe")


@pytest.mark.parametrize(
    ("card", "changes", "expected"),
    [
        (sim.H100, [{"links_down": 18}] * 2, ["error gpu-links-down"]),
        (sim.H100, [{"links_down": 18}], []),
        (sim.H100, [{"peer_path": 0}] * 2, ["error gpu-no-peer-path"]),
        (PCIE, [NO_SWITCH | {"links_down": 18, "peer_path": 0}, NO_SWITCH, NO_SWITCH], []),
        (sim.H100, [NO_SWITCH | {"fabric_state": 1}], ["warning gpu-fabric-unready"]),
        (sim.A100, [NO_SWITCH | {"links_down": 18}] * 4, ["warning gpu-links-down"]),
        (
            sim.H100.but(name="NVIDIA H200"),
            [NO_SWITCH | {"links_down": 18}] * 4,
            ["warning gpu-links-down"],
        ),
        (PCIE, [NO_SWITCH | {"links_down": 18}] * 4, []),
    ],
    ids=[
        "all links down",
        "a virtual machine with one GPU",
        "no peer",
        "no bridge",
        "no switch",
        "a board of four A100s",
        "a board of four H200s",
        "four cards with no bridges",
    ],
)
def test_link_faults_that_no_comparison_with_a_healthy_card_can_show(card, changes, expected):
    report = report_on([HEALTHY | own for own in changes], [card] * len(changes))
    assert faults_by_gpu(report, [0]) == [expected]


@pytest.mark.parametrize(
    ("links", "at_fault"),
    [
        ([4, 4, 5, 5], {}),  # NVIDIA/nccl#671
        ([0, 0], {}),
        ([5, 5, 6, 6], {"error": [0, 1]}),
        ([5, 5, *[6] * 6], {"error": [0, 1]}),
        ([0] * 4, {"warning": [0, 1, 2, 3]}),
    ],
    ids=["half of it", "two far corners", "a board of four", "all of it", "no link at all"],
)
def test_links_of_a_cube_mesh_may_lead_to_another_virtual_machine(links, at_fault):
    facts = [HEALTHY | NO_SWITCH | {"links": 6, "links_down": 6 - up} for up in links]
    faults = faults_of(report_on(facts, [sim.V100] * len(links)))
    assert {fault.severity: fault.gpus for fault in faults} == at_fault
    assert all(fault.id == "gpu-links-down" for fault in faults)


def test_a_whole_card_among_mig_cards_needs_no_peer():
    sliced = sim.H100.but(slices=(("1g.10gb", 9984),))
    facts = [HEALTHY | {"peer_path": 0}] * 3
    report = report_on(facts, [sim.H100, sliced, sliced], CUDA_VISIBLE_DEVICES=sim.uuid_of(0))
    assert report["health"]["gpus"][0]["linked_peers"] == 0 and faults_of(report) == []


def test_the_fabrics_health_mask():
    """The masks are made of the constants in NVIDIA's own client."""
    nv = pytest.importorskip("pynvml")

    def mask(**parts):
        healthy = dict.fromkeys(("DEGRADED_BW", "ROUTE_RECOVERY", "ROUTE_UNHEALTHY"), "FALSE")
        healthy |= {"ACCESS_TIMEOUT_RECOVERY": "FALSE", "INCORRECT_CONFIGURATION": "NONE"}
        prefix = "NVML_GPU_FABRIC_HEALTH_MASK"
        return sum(
            getattr(nv, f"{prefix}_{part}_{value}") << getattr(nv, f"{prefix}_SHIFT_{part}")
            for part, value in (healthy | parts).items()
        )

    masks = {
        None: 0,
        "none": mask(),
        "degraded-bandwidth": mask(DEGRADED_BW="TRUE"),
        "route-unhealthy": mask(ROUTE_UNHEALTHY="TRUE"),
        "route-recovery": mask(ROUTE_RECOVERY="TRUE"),
        "access-timeout-recovery": mask(ACCESS_TIMEOUT_RECOVERY="TRUE"),
        "incorrect-configuration": mask(INCORRECT_CONFIGURATION="NO_PARTITION"),
    }
    report = report_on([HEALTHY | {"fabric_health": value} for value in masks.values()])
    assert [card["fabric_fault"] for card in report["health"]["gpus"]] == [*masks]
    assert faults_by_gpu(report, range(7)) == [[], [], *[["error gpu-fabric-unhealthy"]] * 5]


@pytest.mark.parametrize("without", [(), ("nvmlDeviceGetGpuFabricInfoV",)])
def test_cards_report_their_nvlink_domain(without):
    racks = [{}, *({"cluster": cluster, "clique": 4026} for cluster in (7, 7, 8))]
    cards = report_on([HEALTHY | rack for rack in racks], without=without)["health"]["gpus"]
    alone, first, second, other = ((c["fabric_cluster"], c["fabric_clique"]) for c in cards)
    assert alone == (None, None) and first == second != other and first[1] == other[1] == 4026


GEFORCE = [
    {"power_limit_mw": mw, "default_power_limit_mw": mw, "width": x, "max_width": x, "vbios": vbios}
    | {"reasons": 1}
    for mw, x, vbios in ((575_000, 16, "98.02.2E.00.03"), (600_000, 8, "98.02.31.40.7A"))
]


def test_a_workstation_with_cards_from_two_board_makers_is_healthy(check):
    assert check([sim.RTX5090] * 2, "--strict", **health.of_cards(*GEFORCE))["ids"] == []
    narrowed = [GEFORCE[0], GEFORCE[1] | {"width": 1, "power_limit_mw": 400_000}]
    found = faults_by_gpu(report_on(narrowed, [sim.RTX5090] * 2), [0, 1])
    assert found == [[], ["warning gpu-narrow-pcie", "warning gpu-low-power-limit"]]


def test_compare_ignores_differences_due_to_board_maker_or_position_in_a_mesh():
    meshes = ([{"links": 6, "links_down": down}] * 2 for down in (4, 5))
    for reports in (
        [report_on([facts], [sim.RTX5090]) for facts in GEFORCE],
        [report_on(facts, [sim.V100] * 2) for facts in meshes],
    ):
        nodes = [Node.from_report("node", NodeReport.from_json(report)) for report in reports]
        assert compare(nodes).differences == []


def test_a_missing_nvml_function_leaves_only_its_own_field_unknown():
    without = ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetGpuFabricInfoV")
    without += ("nvmlDeviceGetMarginTemperature",)
    facts = [HEALTHY | {"reasons": 0x80}]
    (new,), (old,) = (report_on(facts, without=w)["health"]["gpus"] for w in ((), without))
    assert (new["thermal_margin_c"], new["power_brake"], new["fabric"]) == (46, True, "ready")
    assert old == new | {"thermal_margin_c": None}


def test_nvidias_own_client_reads_the_same():
    facts = {"volatile_corrected": 3, "volatile_uncorrected": 5, "rows_uncorrectable": 7}
    facts |= {"remap_failed": 1, "retired_single_bit": 2, "retired_double_bit": 9, "width": 8}
    facts |= {"reasons": 0x48, "links_down": 2, "recovery": 2, "power_limit_mw": 500_000}
    code = """
        import ctypes, hwcfg.report, pynvml as nv
        nv.nvmlInit()
        card = nv.nvmlDeviceGetHandleByIndex(0)
        ask = lambda name, *more: getattr(nv, "nvmlDeviceGet" + name)(card, *more)
        field = lambda name: ask("FieldValues", [getattr(nv, "NVML_FI_DEV_" + name)])[0].value.uiVal
        errors = lambda kind: ask("TotalEccErrors", kind, nv.NVML_VOLATILE_ECC)
        slowed = lambda bit: bool(ask("CurrentClocksEventReasons") & bit)
        fabric = nv.c_nvmlGpuFabricInfoV_t()
        ask("GpuFabricInfoV", ctypes.byref(fabric))
        reboots = field("GET_GPU_RECOVERY_ACTION") == nv.NVML_GPU_RECOVERY_ACTION_NODE_REBOOT
        theirs = dict(
            ecc_enabled=ask("EccMode")[0],
            ecc_corrected=errors(nv.NVML_MEMORY_ERROR_TYPE_CORRECTED),
            ecc_uncorrected=errors(nv.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
            **dict(zip(
                ("remapped_uncorrectable_rows", "remap_pending", "remap_failed"),
                ask("RemappedRows")[1:],
            )),
            retired_pages=field("RETIRED_SBE") + field("RETIRED_DBE"),
            recovery_action=reboots and "node-reboot",
            hardware_slowdown=slowed(nv.nvmlClocksEventReasonHwSlowdown),
            thermal_slowdown=slowed(nv.nvmlClocksEventReasonHwThermalSlowdown),
            power_brake=slowed(nv.nvmlClocksEventReasonHwPowerBrakeSlowdown),
            thermal_margin_c=ask("MarginTemperature"),
            power_limit_w=ask("EnforcedPowerLimit") // 1000,
            default_power_limit_w=ask("PowerManagementDefaultLimit") // 1000,
            pcie_width=ask("CurrPcieLinkWidth"),
            pcie_max_width=ask("MaxPcieLinkWidth"),
            pcie_replays=ask("PcieReplayCounter"),
            active_links=sum(ask("NvLinkState", n) for n in range(field("NVLINK_LINK_COUNT"))),
            fabric=fabric.state == nv.NVML_GPU_FABRIC_STATE_COMPLETED and "ready",
            processes=len(ask("ComputeRunningProcesses_v3")),
            persistence=ask("PersistenceMode"),
            vbios=ask("VbiosVersion"),
        )
        result = hwcfg.report.collect(skip_bench=True)["health"]["gpus"][0], theirs
    """
    env = sim.environment([sim.H100]) | health.of_cards(HEALTHY | facts | {"processes": 2})
    ours, theirs = evaluate(code, env=env)
    assert {name: ours[name] for name in theirs} == theirs and None not in theirs.values()


def test_errors_that_occur_during_the_check_are_found(check):
    changes = [
        {"link_crc_errors": 500, "replays": "120>121"},
        {"link_replays": "5>6"},
        {"replays": "9>41"},  # DCGM allows 31 a minute on PCIe 5 x16
        {"volatile_uncorrected": "0>1"},
        {"margin": "46>!15"},
        {"processes": "0>1"},
    ]
    result = check([sim.H100] * 6, **health.of_cards(*(HEALTHY | own for own in changes)))
    assert {finding["id"]: finding["gpus"] for finding in result["findings"]} == {
        "gpu-link-errors": [1],
        "gpu-pcie-replays": [2],
        "gpu-ecc-uncorrected": [3],
        "gpu-lost": [4],
    }


@pytest.mark.parametrize(
    ("generation", "width", "seconds", "allowed"),
    [(5, 16, 2, 30), (5, 16, 60, 30), (5, 16, 600, 307), (5, 8, 60, 15), (4, 16, 120, 30)],
)
def test_the_pcie_replay_allowance_scales_with_time_and_link_speed(
    generation, width, seconds, allowed
):
    """DCGM allows 0.06 replays a minute per GT/s per lane: 30.72 for 16 lanes of 32 GT/s."""
    card = CardHealth(index=0, pcie_max_generation=generation, pcie_width=width, pcie_replays=100)
    own = snapshot(gpus=1, cards=[card])

    def findings_after(replays):
        cards = [card._replace(pcie_replays=100 + replays)]
        later = own.first._replace(cards=cards, taken_at=own.first.taken_at + seconds)
        return [finding.id for finding in run_checks(own._replace(latest=later))]

    assert findings_after(allowed) == []
    assert findings_after(allowed + 1) == ["gpu-pcie-replays"]


def test_a_driver_that_dies_during_the_cuda_test_is_reported_as_unresponsive():
    code = """
        from hwcfg._preflight.node.inspection import inspect_again
        result = inspect_again("nvidia", [dict(index=0, number=0)])["cards"][0]["unresponsive"]
    """
    assert evaluate(code, env=sim.environment([sim.H100], faults={"nvmlInit_v2": 9})) is True


def test_unreadable_health_is_reported(check):
    (finding,) = check([sim.H100] * 2, nvml=False)["findings"]
    assert (finding["id"], finding["gpus"]) == ("gpu-health-unknown", [0, 1])
    forbidden = HEALTHY | {"volatile_uncorrected": "!4"}
    result = check([sim.H100] * 2, **health.of_cards(HEALTHY, forbidden))
    (note,) = (note for note in result["notes"] if note["id"].startswith("gpu"))
    assert (result["ids"], note["gpus"]) == ([], [1]) and "memory errors" in note["message"]


@pytest.mark.parametrize(
    ("variables", "severity"),
    [
        ({"RANK": 1, "WORLD_SIZE": 2, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}, "error"),
        ({"CUDA_VISIBLE_DEVICES": 1}, "warning"),
    ],
    ids=["before this rank's own", "hidden"],
)
def test_a_hang_while_reading_another_card_is_reported(check, variables, severity):
    settings = health.of_cards(HEALTHY | {"ecc": "hang"}, HEALTHY) | {"HWCFG_GPU_TIMEOUT": 6}
    result = check([sim.H100] * 2, **settings, **variables)
    assert by_id(result)["gpu-driver-unresponsive"]["severity"] == severity


def amd_card(number, **files):
    healthy = {"ras/umc_err_count": "ue: 0\nce: 3", "ras/gfx_err_count": "ue: 0\nce: 0"}
    healthy |= {"ras/gpu_vram_bad_pages": "0x00000001 : 0x00001000 : R", "xgmi_error": "0"}
    healthy |= {"xgmi_num_links": "00 0a 01", "current_link_width": 16, "vbios_version": "113-D67"}
    device = f"sys/class/drm/renderD{128 + number}/device"
    return {f"{device}/{name}": text for name, text in (healthy | files).items()}


AMD_RULES = [
    ({}, []),
    ({"ras/gfx_err_count": "ue: 2\nce: 0"}, ["error gpu-ecc-uncorrected"]),
    (
        {"ras/gpu_vram_bad_pages": "0x1 : 0x1000 : R\n0xF : 0x1000 : F"},
        ["error gpu-retirement-failed"],
    ),
    ({"ras/gpu_vram_bad_pages": "0x1 : 0x1000 : P"}, ["warning gpu-retirement-pending"]),
    ({"xgmi_num_links": "00 09 01"}, ["error gpu-links-down"]),
    ({"current_link_width": 4}, ["warning gpu-narrow-pcie"]),
    ({"ras/umc_err_count": "\xff", "xgmi_num_links": "many", "current_link_width": "Unknown"}, []),
]
AMD_FILES = machine(2) | kfd(*[{}] * len(AMD_RULES))
for position, (own_files, _) in enumerate(AMD_RULES):
    AMD_FILES |= amd_card(position, **own_files)


def test_amd_cards_in_a_replayed_root(tmp_path, capsys):
    root = write_files(tmp_path, AMD_FILES)
    assert _cli.main(["report", "--sysroot", str(root), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert faults_by_gpu(report, range(len(AMD_RULES))) == [expected for _, expected in AMD_RULES]
    first = report["health"]["gpus"][0]
    assert (first["ecc_corrected"], first["active_links"]) == (3, 11)


@pytest.mark.linux
def test_a_capture_keeps_amds_health_and_never_reads_the_file_that_reading_clears(tmp_path):
    root = write_files(tmp_path, AMD_FILES)
    read = capture.record(root, {})["files"]
    assert "sys/class/drm/renderD129/device/ras/gfx_err_count" in read
    assert not [name for name in read if "xgmi_error" in name]


@pytest.mark.linux
def test_a_capture_replays_a_cards_faults_on_the_page(tmp_path):
    faults = HEALTHY | {"reasons": 0x88, "remap_pending": 1}
    env = sim.environment([sim.H100] * 2) | health.of_cards(HEALTHY, faults)
    assert run_hwcfg("capture", tmp_path / "node.json", env=env).returncode == 0
    assert sim.uuid_of(1) not in (tmp_path / "node.json").read_text()
    page = run_hwcfg("report", "--sysroot", tmp_path / "node.json", env={"COLUMNS": 88}).stdout
    assert "Fault     GPU 1 (0000:19:00.0): the power brake is throttling the clocks." in page
    assert "Warning   GPU 1 (0000:19:00.0): a bad memory row is waiting" in page
    assert "GPU 0 (" not in page


def test_compare_reports_card_faults_and_nodes_that_differ(tmp_path, capsys):
    healthy = report_on([HEALTHY] * 2)
    odd = report_on([HEALTHY | {"links_down": 2, "width": 8, "remap_failed": n} for n in (0, 1)])
    with_points = json.loads(json.dumps(odd), parse_int=float)
    for name, report in {"a": healthy, "b": odd, "c": with_points}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(report))
    assert _cli.main(["compare", str(tmp_path), "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert {
        d["id"]: [(v["value"], len(v["members"])) for v in d["values"]]
        for d in result["differences"]
    } == {"gpu-links": [("18", 1), ("16", 2)], "gpu-pcie-width": [("x16", 1), ("x8", 2)]}
    assert [(f["file"][-6:], f["id"], f["gpus"]) for f in result["faults"]] == [
        (name, "gpu-remap-failed", [1]) for name in ("b.json", "c.json")
    ]
