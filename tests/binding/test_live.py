"""What bind() does to a real process. The effects last, so each test starts a new process."""

import importlib.util
import json
import os
import sys
import textwrap
from pathlib import Path

import pytest

from hwcfg._runtime.thread_pools import VARIABLES
from support import sim
from support.process import evaluate, run_python

ALLOWED = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
TORCH = importlib.util.find_spec("torch")
UNSET = dict.fromkeys((*VARIABLES, "OMP_PROC_BIND", "OMP_PLACES"))
SECOND_OF_TWO = {"RANK": 1, "WORLD_SIZE": 2, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}
HELPERS = """
import json, os, subprocess, sys, threading
import hwcfg

def of_every_thread():
    threads = map(int, os.listdir("/proc/self/task"))
    return sorted({tuple(sorted(os.sched_getaffinity(thread))) for thread in threads})

def in_fork(work):
    reader, writer = os.pipe()
    if not os.fork():
        try:
            os.write(writer, json.dumps(work()).encode())
        finally:
            os._exit(0)
    os.close(writer)
    os.wait()
    return json.loads(os.read(reader, 1 << 16))

def in_child(call, **variables):
    code = f"import json, hwcfg; print(json.dumps({call}.to_dict()))"
    command = [sys.executable, "-c", code]
    return json.loads(subprocess.check_output(command, env=os.environ | variables))
"""

pytestmark = pytest.mark.linux


@pytest.fixture(scope="module")
def halves():
    """The CPUs of each of two local ranks."""
    code = "result = [hwcfg.bind(apply=False, local_rank=n, local_world_size=2) for n in (0, 1)]"
    found = evaluate(f"{code}\nresult = [list(binding.cpus) for binding in result]")
    if found[0] == found[1]:
        pytest.skip("needs two cores")
    assert sorted(found[0] + found[1]) == ALLOWED
    return found


def run(code, **variables):
    return evaluate(HELPERS + textwrap.dedent(code), env=UNSET | variables)


def test_every_thread_moves_and_the_variables_are_set(halves):
    binding, threads, variables, loaded = run(
        """
        for _ in range(5):
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        binding = hwcfg.bind()
        result = binding.to_dict(), of_every_thread(), dict(os.environ), list(sys.modules)
        """,
        **SECOND_OF_TWO,
    )
    assert binding["applied"] and threads == [binding["cpus"]] == [halves[1]]
    assert {variables[name] for name in VARIABLES[:4]} == {str(binding["threads"])}
    assert not {"torch", "numpy", "threadpoolctl"} & {*loaded}


def test_numexpr_is_never_given_more_than_its_default_maximum_of_64_threads():
    code = """
        from hwcfg._runtime.thread_pools import ThreadPools
        ThreadPools({96}, 96).resize(96)
        result = os.environ["OMP_NUM_THREADS"], os.environ["NUMEXPR_NUM_THREADS"]
    """
    assert run(code) == ["96", "64"]


def test_it_imports_nothing_slow():
    code = "import sys; before = set(sys.modules); import hwcfg; hwcfg.bind()\n"
    code += "print(*(name for name in set(sys.modules) - before if not name.startswith('hwcfg')))"
    assert run_python("-c", code).stdout.split() == []


def test_a_dry_run_and_a_sysroot_change_nothing(halves):
    changed, answers = run(
        """
        before = dict(os.environ), of_every_thread()
        answers = [hwcfg.bind(apply=False), hwcfg.bind(sysroot="/")]
        result = before != (os.environ, of_every_thread()), [(b.cpus, b.applied) for b in answers]
        """,
        **SECOND_OF_TWO,
    )
    assert not changed and answers[0] == [halves[1], False] and not answers[1][1]


@pytest.mark.parametrize(
    ("call", "variables"),
    [("hwcfg.bind()", SECOND_OF_TWO), ("hwcfg.bind(local_rank=1, local_world_size=2)", {})],
    ids=["launched", "told"],
)
def test_later_calls_and_children_agree(halves, call, variables):
    first, *later = run(
        f"""
        result = [{call}.to_dict(), {call}.to_dict(), hwcfg.bind().to_dict()]
        result += [in_fork(lambda: hwcfg.bind().to_dict()), in_child("hwcfg.bind()")]
        """,
        **variables,
    )
    assert first["cpus"] == halves[1] and later == [first] * 4


def test_threads_that_race_agree(halves):
    answers = run(
        """
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-6)
        with ThreadPoolExecutor(8) as pool:
            result = [list(b.cpus) for b in pool.map(lambda _: hwcfg.bind(), range(32))]
        """,
        **SECOND_OF_TWO,
    )
    assert answers == [halves[1]] * 32


def test_a_rank_that_a_bound_one_starts_gets_its_own_share(halves):
    """Lightning's rank 0 starts the others, which inherit its affinity and its variables."""
    child = run(
        "hwcfg.bind()\nresult = in_child('hwcfg.bind()', LOCAL_RANK='1')",
        WORLD_SIZE=2,
        LOCAL_RANK=0,
        LOCAL_WORLD_SIZE=2,
    )
    assert child["cpus"] == halves[1] and "user's" not in child["reason"]


def test_an_affinity_set_after_a_binding_is_respected(halves):
    again = run(
        f"""
        hwcfg.bind(local_rank=0, local_world_size=2)
        os.sched_setaffinity(0, {halves[1]})
        result = hwcfg.bind().cpus
        """
    )
    assert again == halves[1]


@pytest.mark.parametrize(("answer", "words"), [(None, "cannot pin"), (False, "refused to pin")])
def test_where_the_os_cannot_pin_the_pools_are_sized(halves, answer, words):
    binding, variable = run(
        f"""
        hwcfg._core.bind_process = lambda cpus: {answer}
        result = hwcfg.bind().to_dict(), os.environ["OMP_NUM_THREADS"]
        """,
        **SECOND_OF_TWO,
    )
    assert (binding["cpus"], binding["applied"]) == (ALLOWED, False) and words in binding["reason"]
    assert int(variable) == binding["threads"] <= len(ALLOWED) // 2


def test_the_kernels_refusal_moves_nothing():
    assert run("result = hwcfg._core.bind_process((16000,)), of_every_thread()") == [
        False,
        [ALLOWED],
    ]


@pytest.mark.parametrize(
    ("given", "stay_unset"),
    [
        ({"OMP_NUM_THREADS": "1"}, {"MKL", "OPENBLAS", "BLIS", "NUMEXPR"}),
        (
            {"OMP_NUM_THREADS": "3", "TORCHELASTIC_RUN_ID": "x"},
            {"MKL", "OPENBLAS", "BLIS", "NUMEXPR"},
        ),
        ({"MKL_NUM_THREADS": "7"}, set()),
    ],
)
def test_a_users_variable_stays_and_is_not_overruled(given, stay_unset):
    variables, reason = run(
        "reason = hwcfg.bind().reason\nresult = dict(os.environ), reason", **given
    )
    assert (
        given.items() <= variables.items() and f"setting of {next(iter(given))} is kept" in reason
    )
    assert {name.split("_")[0] for name in VARIABLES if name not in variables} == stay_unset


@pytest.mark.parametrize("exported", [None, "1"])
def test_the_users_one_thread_is_distinguished_from_torchruns(exported):
    """The parent does what torchrun does: it sets the variable, if it is unset, for its ranks."""
    code = """
        import subprocess
        os.environ.update(TORCHELASTIC_RUN_ID="x", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
        rank = [sys.executable, "-c", "import hwcfg; print(hwcfg.bind().reason)"]
        result = subprocess.check_output(rank, text=True)
    """
    assert ("OMP_NUM_THREADS is kept" in run(code, OMP_NUM_THREADS=exported)) == bool(exported)


def test_an_earlier_calls_variables_give_way_to_the_users():
    variables = run(
        """
        hwcfg.bind()
        os.environ["OMP_NUM_THREADS"] = "9999"
        assert hwcfg.bind() == hwcfg.bind()
        result = dict(os.environ)
        """
    )
    assert variables["OMP_NUM_THREADS"] == "9999" and "MKL_NUM_THREADS" not in variables


@pytest.mark.parametrize("by_user", [False, True])
def test_numpys_loaded_pool_is_sized_unless_the_user_did(halves, by_user):
    own = len(ALLOWED) + 1
    threads, sizes = run(
        f"""
        import numpy, threadpoolctl
        if {by_user}:
            threadpoolctl.threadpool_limits({own})
        threads = hwcfg.bind().threads
        result = threads, [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
        """,
        **SECOND_OF_TWO,
    )
    assert set(sizes) == {own if by_user else threads}


@pytest.mark.parametrize("variables", [{}, {"MKL_NUM_THREADS": "5"}], ids=str)
def test_a_loaded_torch_is_sized_unless_the_user_did_and_needs_no_threadpoolctl(halves, variables):
    calls, threads, warned = run(
        """
        import types, warnings
        calls, cores = [], hwcfg.cpu().physical
        torch = types.SimpleNamespace(get_num_threads=lambda: cores, set_num_threads=calls.append)
        sys.modules.update(torch=torch, threadpoolctl=None)
        with warnings.catch_warnings(record=True) as caught:
            result = calls, hwcfg.bind().threads, str(caught[0].message)
        """,
        **SECOND_OF_TWO | variables,
    )
    assert calls == ([] if variables else [threads]) and "threadpoolctl is not installed" in warned


def test_a_main_thread_that_openmp_pinned(halves):
    runtimes = [*Path(TORCH.origin).parent.glob("lib/libgomp*")] if TORCH else []
    if not runtimes:
        pytest.skip("needs the GNU OpenMP that comes with torch")
    pinned, first, threads, second, warned = run(
        f"""
        import ctypes, types, warnings
        ctypes.CDLL({str(runtimes[0])!r})
        sys.modules["torch"] = types.ModuleType("torch")
        pinned = os.sched_getaffinity(0)
        with warnings.catch_warnings(record=True) as caught:
            first = hwcfg.bind().cpus
        said = [str(warning.message) for warning in caught]
        result = list(pinned), first, of_every_thread(), hwcfg.bind().cpus, said
        """,
        OMP_PROC_BIND="close",
        **SECOND_OF_TWO,
    )
    assert pinned == ALLOWED[:1] and [first] == [second] == threads == [halves[1]]
    assert "before importing torch" in warned[0]


def test_cuda_does_not_start_and_an_unknown_node_is_reported(tmp_path):
    machine = sim.environment([sim.H100.but(bus=0xFE)], log=tmp_path / "log")
    binding = run("result = hwcfg.bind().to_dict()", **machine, **sim.torch_build(tmp_path))
    assert (binding["cpus"], binding["applied"]) == (ALLOWED, False)
    assert "NUMA node of GPU 0 is unknown" in binding["reason"]
    assert sim.calls(tmp_path / "log", "nvmlInit_v2") and not sim.calls(tmp_path / "log", "cuInit")


# Rank 1 has torch loaded when it binds, and rank 0 has not. Each counts its CPUs twice, so that
# its thread count differs from torchrun's 1 on a machine of any size.
UNDER_TORCHRUN = """
from hwcfg._machine import share

share.Allowance.threads_for = lambda self, cpus, ranks: 2 * cpus
found, rank = {"preset": os.environ["OMP_NUM_THREADS"]}, int(os.environ["RANK"])
if rank == 1:
    import threadpoolctl, torch
binding = hwcfg.bind()
plan = hwcfg.plan(0.01, seq_len=16, global_batch_tokens=64)
counts = [int(os.environ["OMP_NUM_THREADS"]), share.cpu_share(), plan.num_threads, binding.threads]

def in_worker(_):
    return hwcfg.bind() == binding, torch.get_num_threads(), of_every_thread()

if rank == 1:
    counts += [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
    counts.append(torch.get_num_threads())
    (found["worker"],) = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=in_worker)
with open(f"{sys.argv[1]}/{rank}.json", "w") as file:
    json.dump(found | binding.to_dict() | {"counts": counts, "all": of_every_thread()}, file)
"""


@pytest.mark.skipif(not TORCH, reason="needs torch")
def test_under_real_torchrun(halves, tmp_path):
    (script := tmp_path / "train.py").write_text(HELPERS + UNDER_TORCHRUN)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]
    done = run_python(*launcher, script, tmp_path, env=UNSET | {"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 0, done.stderr
    for rank, cpus in enumerate(halves):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert (found["preset"], found["applied"]) == ("1", True)
        assert [found["cpus"]] == found["all"] == [cpus]
        assert set(found["counts"]) == {2 * len(cpus)}
    # The worker's own count, which torch set, is left alone.
    assert found["worker"] == [True, 1, [halves[1]]]


@pytest.mark.parametrize(
    ("given", "threads"), [({}, "1"), ({"OMP_NUM_THREADS": 3}, "3"), ({"PBS_JOBID": None}, "2")]
)
def test_ranks_divide_the_threads_that_pbs_gave_the_job(given, threads):
    job = {"PBS_JOBID": "7.server", "NCPUS": 2, "OMP_NUM_THREADS": 2}
    code = "hwcfg.bind(local_rank=0, local_world_size=64)\nresult = os.environ['OMP_NUM_THREADS']"
    assert run(code, **job | given) == threads


def test_a_batch_jobs_grant_reaches_the_plan():
    code = """
        model = dict(model_type="gpt2", n_layer=1, n_embd=32, n_head=2, vocab_size=256)
        result = [hwcfg.plan(model, seq_len=16).num_threads, hwcfg.bind().threads]
    """
    if len(ALLOWED) * 8 <= (os.cpu_count() or 0) * 7:
        pytest.skip("a cpuset may confine this process")
    assert run(code, PBS_JOBID="7.server", NCPUS=1) == [1, 1]
