"""Checks of whole jobs: on threads with an in-memory store, and under the real torchrun."""

import importlib.util
import json
import os
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hwcfg import _cli
from hwcfg._base.child import ChildError
from hwcfg._cli.render.preflight import show_check
from hwcfg._gpu.card_health import CardHealth
from hwcfg._machine.rdma import RdmaPort
from hwcfg._preflight.bench import collectives, probes
from hwcfg._preflight.bench.collectives import Outcome
from hwcfg._preflight.job import entry, exchange, summary
from hwcfg._preflight.job.exchange import LAST_ROUND, Exchange
from hwcfg._preflight.job.identity import RankIdentity, group_by_node
from hwcfg._preflight.store import ExchangeError, store_opener
from support import sim
from support.preflight import MemoryStore, by_id, printed_json, rank_of, run_job, run_rank, snapshot
from support.process import run_hwcfg, run_python

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
pytestmark = pytest.mark.usefixtures("no_second_sample")
BROKEN = {"environment": {"NCCL_SOCKET_IFNAME": "none"}, "interfaces": ["lo"]}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def ranks(*nodes, per_node=2):
    """Returns a snapshot for each rank. Each node is a dict of keywords for `snapshot`."""
    return [
        snapshot(rank_of(number, nodes=len(nodes), per_node=per_node), **nodes[number // per_node])
        for number in range(len(nodes) * per_node)
    ]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_sent(store, count):
    return lambda: any(
        k.endswith("/result/count") and int(v) == count for k, v in [*store.values.items()]
    )


@pytest.fixture
def quick_bench(monkeypatch):
    """Makes all measurements instant. Returns the setups that the all-reduces were run with."""
    setups = []

    def run(setup, steps):
        setups.append(setup)
        return [Outcome(seconds=0.01) if step.size else Outcome() for step in steps]

    rates = {"bandwidth_dram_all_cores": {"value": 50.0, "unit": "GB/s", "flags": []}}
    monkeypatch.setattr(probes.suite, "run", lambda *_, **__: {"probes": rates})
    monkeypatch.setattr(probes, "measure_gpus", lambda snapshot: snapshot)
    monkeypatch.setattr(collectives, "run", run)
    return setups


def test_identical_nodes_pass_and_one_rank_per_node_measures_the_host(quick_bench):
    result, statuses = run_job(ranks({}, {}), bench=True)
    assert (statuses, result["findings"]) == ([0] * 4, [])
    assert [(e["rank"], e["node"], "probes" in e["report"]) for e in result["ranks"]] == [
        (0, 0, True),
        (1, 0, False),
        (2, 1, True),
        (3, 1, False),
    ]
    assert (len(result["groups"]), result["differences"]) == (1, [])
    assert result["collectives"]["all_reduce"] == {"ranks": 4, "bus_gbps": 1.258, "error": None}
    assert [note["id"] for note in result["notes"]] == ["links-not-compared"]
    assert {(setup.backend, setup.device) for setup in quick_bench} == {("gloo", "cpu")}


def test_nccl_runs_on_each_ranks_own_card_and_without_the_broken_node(quick_bench):
    snapshots = ranks(*[{"gpus": 2}] * 3)
    snapshots[3] = snapshots[3]._replace(cuda_tests={1: ChildError("crashed")})
    result, statuses = run_job(snapshots, bench=True)
    found = by_id(result)
    assert statuses == [1] * 6 and found.keys() == {"cuda-failed", "collectives-not-run"}
    assert (found["cuda-failed"]["ranks"], found["collectives-not-run"]["ranks"]) == ([3], [2, 3])
    assert sorted((setup.backend, setup.device, setup.participants) for setup in quick_bench) == [
        ("nccl", f"cuda:{n}", 4) for n in (0, 0, 1, 1)
    ]


def test_the_node_with_other_gpus_and_software_is_named():
    odd = {"gpus": 2, "gpu": {"name": "A100", "driver_version": "570.1"}}
    odd["software"] = {"torch": "2.7.1", "torch_cuda": "12.6", "nccl": "2.26.2"}
    usual = {"gpus": 4, "software": {"torch_cuda": "13.0", "nccl": "2.29.7"}}
    result, statuses = run_job(ranks(odd, usual))
    found = by_id(result)
    assert statuses == [1] * 4 and len(result["groups"]) == 2
    for trait in ("gpu-count", "gpu-model", "gpu-driver", "torch", "torch-cuda", "nccl"):
        assert (found[f"odd-{trait}"]["severity"], found[f"odd-{trait}"]["ranks"]) == (
            "error",
            [0, 1],
        )
    assert found["odd-gpu-count"]["message"].startswith("GPU count: 2 on node 0 (")


@pytest.mark.parametrize("victim", [1, 3], ids=["beside rank 0", "on the other node"])
def test_a_killed_rank_is_named(monkeypatch, victim):
    """torchrun then sends SIGTERM to the node's other ranks, so rank 0 must stop waiting early."""
    monkeypatch.setattr(exchange, "_SECONDS_AFTER_SIGTERM", 0)
    store, alive = MemoryStore(), [s for s in ranks({}, {}) if s.rank.rank != victim]
    exchanges = [Exchange(own.rank.rank, 4, 600) for own in alive]
    with ThreadPoolExecutor(3) as threads:
        ends = threads.map(lambda s, e: run_rank(s, lambda: store, exchange=e), alive, exchanges)
        wait_until(has_sent(store, 2))
        exchanges[0].on_sigterm()
        (status, result), *others = ends
    assert (status, others) == (1, [(1, None)] * 2)
    assert by_id(result)["rank-silent"]["ranks"] == [victim]
    assert [entry["answered"] for entry in result["ranks"]] == [n != victim for n in range(4)]


def test_sigterm_stops_the_measurements_and_fails_the_check(quick_bench, monkeypatch):
    alone = Exchange(0, 1, 60)
    monkeypatch.setattr(collectives, "run", lambda *_: alone.on_sigterm())
    status, result = run_rank(snapshot(), MemoryStore, bench=True, exchange=alone)
    assert (status, [*by_id(result)], result["collectives"]) == (1, ["collectives-not-run"], None)


def test_a_rank_whose_cards_hang_is_waited_for_though_rank_0_has_none(quick_bench, monkeypatch):
    def measure_gpus(own):
        time.sleep(3 * len(own.gpus.own))
        return own

    monkeypatch.setattr(probes, "measure_gpus", measure_gpus)
    result, _ = run_job(ranks({}, {"gpus": 1}, per_node=1), bench=True, seconds=2)
    assert by_id(result).keys() == {"odd-gpu-count", "collectives-not-run"}


def test_ranks_that_were_all_given_the_same_gpu(capsys):
    """As under `srun --ntasks 2 --gpus 1`, where each rank sees one GPU behind a mask."""
    given = snapshot(gpus=1)
    given = given._replace(gpus=given.gpus._replace(mask="0"))
    tasks = [given._replace(rank=rank_of(n, per_node=2)._replace(launcher="slurm")) for n in (0, 1)]
    result, statuses = run_job(tasks, show_page=True)
    assert statuses == [1, 1] and by_id(result)["more-ranks-than-gpus"]["ranks"] == [0, 1]
    assert "CUDA works on 1 GPU\n" in capsys.readouterr().out
    tasks[1] = tasks[1]._replace(gpus=given.gpus._replace(identities=["another"]))
    assert run_job(tasks)[1] == [0, 0]


def test_a_slow_copy_is_found_when_every_rank_calls_its_gpu_0():
    """With `srun --gpus-per-task=1`, the measurements of a node's ranks all have the same name."""
    snapshots = ranks({}, {}, {})
    for own in snapshots:
        gbps = 10 if own.rank.rank == 2 else 50
        own.report["probes"] = {"gpu0_host_to_device": {"value": gbps, "flags": []}}
    assert by_id(run_job(snapshots)[0])["straggler"]["ranks"] == [2, 3]


def test_a_ranks_entry_arrives_unchanged():
    port = RdmaPort(adapter="mlx5_0", port=1, state="DOWN")
    cards = [CardHealth(index=n, ecc_uncorrected=3, vbios="96.00") for n in (0, 1)]
    snapshots = ranks({"gpus": 2, "cards": cards, "ports": [port]})
    received = run_job(snapshots)[0]["ranks"][1]
    assert received == printed_json(entry.check_rank(snapshots[1]))
    assert received["findings"] and received["notes"] and received["gpu_ids"] == {"1": "card 1"}


def test_a_rank_with_an_unreadable_entry_counts_as_silent():
    store, (first, _, last) = MemoryStore(), ranks({}, {}, {}, per_node=1)
    other_version = Exchange(1, 3, 60)
    other_version.connect(lambda: store)
    with ThreadPoolExecutor(1) as threads:
        status = threads.submit(other_version.ask, LAST_ROUND, {"rank": 1}, int)
        result, statuses = run_job([first, last], store, seconds=2)
    assert (statuses, status.result(), by_id(result)["rank-silent"]["ranks"]) == ([1, 1], 1, [1])


def test_a_rank_that_may_not_start_a_thread_says_so(monkeypatch):
    def refuse(_thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("threading.Thread.start", refuse)
    with pytest.raises(ExchangeError, match="ulimit -u"):
        Exchange(1, 2, 60).connect(MemoryStore)


def test_a_pass_says_what_it_left_out(capsys):
    down = [RdmaPort(adapter="mlx5_0", port=1, state="DOWN")]
    run_job(ranks(*[{"gpus": 2, "shm_bytes": 1 << 20, "ports": down}] * 2), show_page=True)
    page = " ".join(capsys.readouterr().out.split())
    assert "CUDA works on 4 GPUs; no all-reduce was run (add --bench)" in page
    assert "warning small-shm ranks 0-3 on host0, host1" in page
    assert "Note: These RDMA ports are down" in page and "Passed: 0 errors, 1 warning" in page


def test_a_second_check_sees_only_its_own_answers():
    store = MemoryStore()
    assert run_job(ranks({}, {}), store)[1] == [0] * 4
    result, statuses = run_job(ranks({}, BROKEN), store)
    assert statuses == [1] * 4 and by_id(result)["nccl-no-interface"]["ranks"] == [2, 3]
    assert run_job(ranks({}, {}), store)[1] == [0] * 4
    # The previous check's answers must not be taken for those of ranks that are gone.
    result, _ = run_job(ranks({}, {})[:1], store, seconds=1)
    assert by_id(result)["rank-silent"]["ranks"] == [1, 2, 3]


@pytest.mark.parametrize("earlier", ["passed", "was killed", "was killed before this rank came"])
def test_a_rank_that_starts_before_rank_0_ignores_the_earlier_check(earlier):
    store, (first, second) = MemoryStore(), ranks({}, BROKEN, per_node=1)
    if earlier == "passed":
        run_job(ranks({}, {}, per_node=1), store)
    else:
        Exchange(0, 2, 60).connect(lambda: store)
        store.add(f"{store.get('hwcfg/session').decode()}/joined/1", earlier == "was killed")
    early = Exchange(1, 2, 60)
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(run_rank, second, lambda: store, exchange=early)
        wait_until(lambda: early._last_session_seen)
        status, result = run_rank(first, lambda: store)
        assert (status, waiting.result()) == (1, (1, None))
    assert [*by_id(result)] == ["nccl-no-interface"]


def test_a_rank_with_another_world_size_counts_as_silent():
    store, first, stranger = MemoryStore(), ranks({}, {}, per_node=1)[0], ranks({}, {})[1]
    waiting = Exchange(1, 4, 60)
    with ThreadPoolExecutor(1) as threads:
        end = threads.submit(run_rank, stranger, lambda: store, exchange=waiting)
        status, result = run_rank(first, lambda: store, seconds=1)
        waiting._sigterm_deadline = float("-inf")
        assert isinstance(end.result()[0], ExchangeError)
    assert (status, by_id(result)["rank-silent"]["ranks"]) == (1, [1])


def test_a_rank_reconnects_when_the_earlier_checks_store_closes():
    class Gone(MemoryStore):
        def check(self, keys):
            raise RuntimeError("Connection reset by peer")

    store, (first, second) = MemoryStore(), ranks({}, {}, per_node=1)
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(run_rank, second, iter([Gone(), store]).__next__)
        assert (run_rank(first, lambda: store)[0], waiting.result()) == (0, (0, None))


def test_no_rank_hangs_on_a_store_that_never_answers():
    unblock, (first, second) = threading.Event(), ranks({}, {}, per_node=1)
    stuck = Exchange(1, 2, 0.1)
    failure, _ = run_rank(second, unblock.wait, exchange=stuck)
    status, result = run_rank(first, unblock.wait, seconds=0.1)
    unblock.set()
    assert isinstance(failure, ExchangeError) and stuck.is_stuck
    assert status == 1 and by_id(result).keys() == {"rank-silent", "exchange-failed"}


def test_a_slow_store_cannot_change_the_entries_after_its_deadline():
    class Slow(MemoryStore):
        unblock, done = threading.Event(), threading.Event()

        def get(self, key):
            self.unblock.wait()
            return super().get(key)

        def delete_key(self, key):
            self.done.set()

    store, first, entries = Slow(), Exchange(0, 2, 0.5), {}
    first._store, first.session = store, "s"
    store.values = {"s/result/count": b"1", "s/result/1": b'[1, "late"]'}
    with pytest.raises(ExchangeError):
        first.gather(LAST_ROUND, str, entries)
    store.unblock.set()
    assert store.done.wait(60) and entries == {}


def test_ranks_are_grouped_by_node_when_the_launcher_sets_no_node_number():
    def nodes(*places):
        return group_by_node(
            RankIdentity(rank, local_rank, None, host)
            for rank, (host, local_rank) in enumerate(places)
        )

    assert nodes(("a", 0), ("b", 0), ("a", 1), ("b", 1)) == [[0, 2], [1, 3]]
    assert nodes(("a", 0), ("a", 1), ("a", 0), ("a", 1)) == [[0, 1], [2, 3]]
    assert nodes(("a", None), ("a", None), ("b", None)) == [[0, 1], [2]]


def test_a_job_with_many_faults_fits_a_screen(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    nodes = [
        {"gpus": 2, "shm_bytes": n + 1 << 20, "gpu": {"driver_version": str(n % 7)}}
        for n in range(99)
    ]
    entries = [entry.check_rank(own) for own in ranks(*nodes, BROKEN)]
    show_check(
        summary.summarize(
            summary.Evidence(entries=entries[::2], silent_ranks=range(1, 200, 2)), strict=False
        )
    )
    page = capsys.readouterr().out
    assert len(page.splitlines()) <= 24 and max(map(len, page.splitlines())) <= 80
    assert "error rank-silent" in page and "more findings (" in page


def manual_launch(rank, port):
    job = {"RANK": rank, "WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return job | {"CUDA_VISIBLE_DEVICES": ""}


@needs_torch
def test_without_an_agent_rank_0_hosts_the_store(monkeypatch):
    address = "127.0.0.1", free_port()
    monkeypatch.setenv("TORCH_CPP_LOG_LEVEL", "FATAL")
    served = store_opener(address, 60, serve=True)()
    first, _, last = ranks({}, {}, {}, per_node=1)
    lead = Exchange(0, 3, 600)
    with ThreadPoolExecutor(2) as threads:
        ends = [
            threads.submit(run_rank, first, lambda: served, exchange=lead),
            threads.submit(run_rank, last, store_opener(address, 60, serve=False)),
        ]
        watcher = store_opener(address, 60, serve=False)()
        wait_until(lambda: lead.session and watcher.add(f"{lead.session}/result/count", 0))
        monkeypatch.setattr(exchange, "_SECONDS_AFTER_SIGTERM", 1)
        lead.on_sigterm()
        (status, result), other = (end.result() for end in ends)
    assert (status, other) == (1, (1, None))
    assert by_id(result)["rank-silent"]["ranks"] == [1]


def test_with_a_broken_torch_each_rank_says_so(tmp_path):
    done = run_hwcfg("check", env=manual_launch(0, 1) | sim.torch_build(tmp_path))
    assert (done.returncode, done.stderr) == (1, "")
    assert "exchange-failed" in done.stdout and "ranks 1-2" in done.stdout
    done = run_hwcfg("check", env=manual_launch(1, 1) | sim.torch_build(tmp_path))
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("hwcfg: Rank 1 cannot reach the other ranks")


def under_mpirun(rank, per_node):
    numbers = {"RANK": rank, "SIZE": 16, "LOCAL_RANK": rank % per_node, "LOCAL_SIZE": per_node}
    return {f"OMPI_COMM_WORLD_{name}": number for name, number in numbers.items()}


@pytest.mark.parametrize(
    ("variables", "has_torch", "words"),
    [
        (under_mpirun(3, 8), True, "set MASTER_ADDR"),
        ({"PMIX_RANK": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}, True, "WORLD_SIZE"),
        (under_mpirun(3, 16) | {"MASTER_PORT": 1}, False, "torch, which is not installed"),
    ],
)
def test_ranks_that_cannot_connect_fail_unless_local_is_passed(
    machine, monkeypatch, capsys, variables, has_torch, words
):
    machine([], cuda=None, **variables)
    if not has_torch:
        monkeypatch.setitem(sys.modules, "torch", None)
    assert _cli.main(["check"]) == 1
    page = " ".join(capsys.readouterr().out.split())
    assert "Checked rank 3 alone" in page and "error ranks-not-compared" in page and words in page
    assert _cli.main(["check", "--local"]) == 0
    assert "Checked rank 3 alone" in capsys.readouterr().out


@needs_torch
def test_srun_tasks_connect_without_master_addr():
    step = {"SLURM_JOB_ID": os.getpid(), "SLURM_STEP_ID": 0, "SLURM_NTASKS": 2, "SLURM_NODEID": 0}
    step |= {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_TASKS_PER_NODE": 2, "CUDA_VISIBLE_DEVICES": ""}

    def task(rank):
        own = step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}
        return run_hwcfg("check", "--json", "--timeout", 120, env=own, timeout=300)

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(task, (0, 1))
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, "")
    assert [entry["answered"] for entry in json.loads(first.stdout)["ranks"]] == [True, True]


@needs_torch
def test_under_torchrun(tmp_path):
    """Two checks under one agent. Rank 1 was restarted once, and is broken for the second."""
    (program := tmp_path / "rank.py").write_text(
        "import os, pathlib\n"
        "from hwcfg._cli import main\n"
        "rank = os.environ['TORCHELASTIC_RESTART_COUNT'] = os.environ['RANK']\n"
        "first = main(['check', '--json', '--bench', '--timeout', '120'])\n"
        "os.environ['NCCL_SOCKET_IFNAME'] = '=absent' if rank == '1' else ''\n"
        "second = main(['check', '--json', '--timeout', '120'])\n"
        "pathlib.Path(__file__).with_name(f'status{rank}').write_text(f'{first} {second}')\n"
    )
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--rdzv-backend", "c10d"]
    launcher += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    env = {"CUDA_VISIBLE_DEVICES": None, "NCCL_SOCKET_IFNAME": None} | sim.environment([])
    done = run_python(*launcher, program, env=env | {"GLOO_SOCKET_IFNAME": "lo"}, timeout=400)
    assert done.returncode == 0, done.stderr
    first, second = (json.loads(f"{{{text}") for text in f"\n{done.stdout}".split("\n{")[1:])
    assert [(tmp_path / f"status{rank}").read_text() for rank in (0, 1)] == ["0 1"] * 2
    assert [(e["rank"], "probes" in e["report"]) for e in first["ranks"]] == [(0, True), (1, False)]
    whole = first["collectives"]["all_reduce"]
    assert (first["collectives"]["backend"], whole["ranks"], whole["error"]) == ("gloo", 2, None)
    assert whole["bus_gbps"] > 0
    assert by_id(second)["nccl-no-interface"]["ranks"] == [1]
