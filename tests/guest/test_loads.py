"""Loads under a real memory limit, and from a disk whose reads the kernel counts."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.checkpoints import saved, sparse
from support.disk import evict
from support.guest import run_limited, run_together

pytestmark = pytest.mark.guest
MIB, GIB = 1 << 20, 1 << 30
HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
# The ranks meet before they load, and again before they let go of their weights.
RANK = """
    import os, time
    from hwcfg.device import ensure_on, load_weights, open_weights

    def meet(name):
        os.makedirs(folder := os.path.join({folder!r}, name), exist_ok=True)
        open(os.path.join(folder, str(os.getpid())), "w").close()
        while len(os.listdir(folder)) < {ranks} and not killed():
            time.sleep(0.1)

    def kills():
        return int(open("/proc/vmstat").read().split("oom_kill")[1].split()[0])

    def killed():
        return kills() > kills_before

    kills_before = kills()
    path = {path!r}
    meet("start")
    try:
        {before}
        weights = {load}
        print("loaded")
    except MemoryError as error:
        print("refused" if path in str(error) else error)
    meet("end")
"""


def rank(path, ranks=1, *, before="pass", load="load_weights(path, 'cpu')"):
    return RANK.format(
        path=str(path), folder=str(path.parent), ranks=ranks, before=before, load=load
    )


def answers(*outcomes):
    assert {(outcome.status, outcome.oom_kills) for outcome in outcomes} == {(0, 0)}, outcomes
    return sorted(outcome.output.strip() for outcome in outcomes)


@pytest.fixture(params=["always", "madvise", "never"])
def huge_pages(request):
    HUGE_PAGES.write_text(request.param)
    yield
    HUGE_PAGES.write_text("always")


def test_weights_between_biases_take_no_more_than_their_size(tmp_path, huge_pages):
    path = sparse(tmp_path / "w.safetensors", *[3 * MIB, 4096] * 300)
    assert answers(run_limited(rank(path), GIB)) == ["loaded"]


@pytest.mark.parametrize("padding", [0, 1], ids=["aligned", "unaligned"])
def test_a_limit_near_the_size_of_the_weights_never_kills_the_load(tmp_path, padding):
    """An unaligned file also needs a buffer for each thread."""
    tensors = {f"w{n}": ("F32", [2 * MIB]) for n in range(32)}
    path, seen = saved(tmp_path / "w.safetensors", tensors, padding=padding), []
    for limit_mib in (272, 288, 304, 320, 352):
        evict(path)
        seen += answers(run_limited(rank(path), limit_mib * MIB))
    assert seen == sorted(seen, reverse=True) and (seen[0], seen[-1]) == ("refused", "loaded")


@pytest.mark.parametrize(("ranks", "size_mib"), [(2, 600), (2, 496), (4, 300), (8, 120)])
@pytest.mark.parametrize("launched", [False, True], ids=["no launcher", "launcher"])
def test_ranks_that_load_at_once_are_refused_and_not_killed(tmp_path, ranks, size_mib, launched):
    path = sparse(tmp_path / "w.safetensors", *[8 * MIB] * (size_mib // 8))
    job = {"RANK": 0, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks} if launched else {}
    seen = answers(*run_together([rank(path, ranks)] * ranks, GIB, env=job))
    assert "refused" in seen and set(seen) <= {"loaded", "refused"}


def test_ranks_that_fit_together_all_load(tmp_path):
    path = sparse(tmp_path / "w.safetensors", *[8 * MIB] * 55)
    job = {"RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    assert answers(*run_together([rank(path, 2)] * 2, GIB, env=job)) == ["loaded"] * 2


def test_one_rank_of_eight_may_load_alone_through_a_full_cache(tmp_path):
    path = sparse(tmp_path / "w.safetensors", *[8 * MIB] * 115)
    job = {"RANK": 0, "WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 8}
    assert answers(run_limited(rank(path), GIB, env=job)) == ["loaded"]


def test_a_load_gives_all_of_its_memory_back(tmp_path):
    path = sparse(tmp_path / "w.safetensors", *[3 * MIB, 4096] * 200)
    again = "kept = [(load_weights(path, 'cpu'), bytearray(200_000))[1] for _ in range(3)]"
    assert answers(run_limited(rank(path, before=again), GIB)) == ["loaded"]


def test_a_streamed_tensor_that_does_not_fit_is_refused(tmp_path):
    path = sparse(tmp_path / "w.safetensors", 300 * MIB)
    program = rank(path, load="ensure_on(open_weights(path)['w0'], 'cpu')")
    assert answers(run_limited(program, 256 * MIB)) == ["refused"]


def copies_read(path, work):
    """How many times over the guest's disk delivers the file during `work`."""

    def sectors():
        return int(Path("/sys/block/vda/stat").read_text().split()[2])

    before = sectors()
    work()
    return pytest.approx((sectors() - before) * 512 / path.stat().st_size, abs=0.1)


def test_the_ranks_of_a_node_read_the_disk_once(tmp_path):
    path = saved(tmp_path / "w.safetensors", {"w": ("U8", [128 * MIB])})
    job = {"RANK": 0, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 4}
    evict(path)

    def load():
        assert answers(*run_together([rank(path, 4)] * 4, GIB, env=job)) == ["loaded"] * 4

    assert copies_read(path, load) == 1


@pytest.fixture
def overlay():
    """An overlay's lower folder and its mount, as a container has of its image."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        for part in ("lower", "upper", "work", "merged"):
            Path(name, part).mkdir()
        layers = f"lowerdir={name}/lower,upperdir={name}/upper,workdir={name}/work"
        lower = saved(Path(name, "lower", "w.safetensors"), {"w": ("U8", [64 * MIB])})
        subprocess.run(["mount", "-t", "overlay", "-o", layers, "x", f"{name}/merged"], check=True)
        yield {"ext4": lower, "overlayfs": Path(name, "merged", lower.name)}
        subprocess.run(["umount", f"{name}/merged"], check=True)


@pytest.mark.parametrize("file_system", ["ext4", "overlayfs"])
@pytest.mark.parametrize("user", [0, 65534], ids=["root", "nobody"])
def test_a_cached_file_of_roots_is_not_read_from_the_disk(overlay, file_system, user):
    path = overlay[file_system]
    evict(overlay["ext4"])
    assert copies_read(path, path.read_bytes) == 1
    program = f"""
        import os
        from hwcfg.device import load_weights
        os.setuid({user})
        print(*load_weights({str(path)!r}, "cpu"))
    """
    seen = []
    assert copies_read(path, lambda: seen.extend(answers(run_limited(program, GIB)))) == 0
    assert seen == ["w"]
