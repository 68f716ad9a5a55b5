"""The jobs, and what hwcfg must say about each."""

from pathlib import Path
from typing import NamedTuple

PROGRAMS = Path(__file__).parent / "programs"
_EXAMPLES = Path(__file__).parents[2] / "examples"
# These are exit statuses as a shell reports them on Linux.
_SIGBUS, _SIGKILL = 135, 137


class Cgroup(NamedTuple):
    """The cgroup that the guest makes for a job, and what the kernel must then have counted."""

    memory_mib: int | None = None
    quota: float | None = None  # in CPUs
    limits_on_parent: bool = False
    watcher_outside: bool = False  # the job joins the cgroup after the watcher has started it
    kills_whole_group: bool = False  # memory.oom.group, which only cgroup v2 has
    neighbour: str | None = None  # a program that runs in the cgroup, but is no part of the job
    oom_kills: bool = False
    reaches_memory_limit: bool = False
    throttled: bool = False


class Case(NamedTuple):
    name: str
    program: str | Path  # "MODULE.FUNCTION" in programs/, or a script
    arguments: tuple[object, ...] = ()
    ranks: int | None = None  # torchrun starts this many
    pipeline: str | None = None  # a shell command, in which "$@" runs the program
    signals: tuple[tuple[int, str], ...] = ()  # seconds to wait after start-up, and a signal

    shm_mib: int | None = None
    checkpoints_mib: int | None = None
    open_files: int | None = None
    cgroup: Cgroup | None = None  # a case that has one runs only in the guest

    status: int = 0
    prints: str = ""  # a pattern in the job's standard error, which shows that the fault happened
    must: tuple[str, ...] = ()  # the ids of the findings that hwcfg must give
    may: tuple[str, ...] = ()  # the ids that it may give besides
    says: tuple[str, ...] = ()  # patterns that the required findings' messages must contain
    warns_early: bool = False  # whether a warning must come before the job last prints `prints`

    @property
    def is_sound(self) -> bool:
        return not self.must and not self.status

    def script(self, start: str = "start.py") -> list[str]:
        """Returns the job's script and its arguments."""
        script = self.program
        words = [script] if isinstance(script, Path) else [PROGRAMS / start, script]
        return [*map(str, (*words, *self.arguments))]


_DEATHS = (
    Case(
        "rank-killed",
        "deaths.killed_rank",
        ranks=2,
        status=1,
        prints="SIGKILL",
        must=("killed",),
        says=("rank 1",),
    ),
    Case(
        "rank-segfault",
        "deaths.segfault",
        ranks=2,
        status=1,
        prints="SIGSEGV",
        must=("crashed",),
        says=("rank 1", "SIGSEGV"),
    ),
    Case(
        "worker-killed",
        "deaths.killed_worker",
        status=1,
        prints="DataLoader worker .* (is killed|exited unexpectedly)",
        must=("killed",),
        says=("worker",),
    ),
    Case("rank-exception", "deaths.exception", ranks=2, status=1, prints="cannot be multiplied"),
)

_NO_SHARED_MEMORY = "unable to allocate shared memory|insufficient shared memory"
_LIMITS = (
    Case(
        "copy-on-write",
        "limits.copy_on_write",
        must=("copy-on-write",),
        may=("memory-running-out",),
        says=("worker",),
    ),
    Case(
        "shm-queued-batches",
        "limits.large_batches",
        (12, 4),
        shm_mib=64,
        status=1,
        prints=_NO_SHARED_MEMORY,
        must=("shm-full",),
    ),
    Case(
        "shm-one-batch",
        "limits.large_batches",
        (96, 1),
        shm_mib=64,
        status=1,
        prints=_NO_SHARED_MEMORY,
        must=("shm-full",),
    ),
    Case(
        "shm-sigbus",
        "plain.overfill_shared_memory",
        (96,),
        shm_mib=64,
        status=_SIGBUS,
        must=("shm-full",),
        may=("crashed",),
    ),
    Case(
        "disk-full",
        "limits.checkpoints",
        checkpoints_mib=40,
        status=1,
        prints="file write failed|No space left|iostream error",
        must=("disk-full",),
        says=("checkpoints",),
    ),
    Case(
        "too-many-files",
        "limits.kept_batches",
        open_files=256,
        status=1,
        prints="Too many open files|received 0 items of ancdata",
        must=("too-many-files",),
        says=("256",),
    ),
)

_SLOWNESS = (
    Case("cpu-oversubscribed", "slowness.too_many_threads", must=("cpu-oversubscribed",)),
    Case("input-busy", "slowness.busy_workers", must=("input-bound",), says=("worker", "busy")),
    Case("input-disk", "slowness.reading_workers", must=("input-bound",), says=("worker", "disk")),
    Case("input-sleeping", "slowness.sleeping_workers", must=("input-bound",), says=("worker",)),
    Case("straggler", "slowness.straggler", ranks=3, must=("straggler",), says=("rank 1",)),
    Case(
        "stalled",
        "slowness.stalled",
        ranks=3,
        signals=((150, "SIGTERM"),),
        status=1,
        prints="death signal",
        must=("stalled",),
        says=("rank 1",),
        warns_early=True,
    ),
)

_SOUND = (
    Case("example-loop", _EXAMPLES / "train_loop.py", ("--steps", 200)),
    Case("example-loop-ddp", _EXAMPLES / "train_loop.py", ("--steps", 200), ranks=2),
    Case("example-trainer", _EXAMPLES / "train_trainer.py", ("--steps", 200)),
    # This one needs its model in the Hugging Face cache, because the jobs run offline.
    Case("example-qlora", _EXAMPLES / "train_qlora.py", ("--steps", 3)),
    Case("example-streaming", _EXAMPLES / "stream_weights.py", ("--random",)),
    Case("ddp", "sound.loop", (0, 25), ranks=2),
    Case("light-workers", "sound.loop", (2, 25)),
    Case("array-epochs", "sound.array_epochs"),
    Case("collecting-workers", "sound.collecting_workers"),
    Case("long-start-up", "sound.long_start_up"),
    Case("evaluation-on-rank-0", "sound.evaluation_on_rank_0", ranks=3),
    Case("page-cache", "plain.read_files", (3072, 20)),
    Case("killed-helper", "sound.killed_helper"),
    Case("killed-helper-at-exit", "sound.killed_helper_at_exit"),
    # When head exits, SIGPIPE ends yes.
    Case("pipeline", "plain.steady", (50, 5), pipeline='yes | (sleep 3; head -n 1) | "$@" | cat'),
    # The suspension lasts longer than a stall must.
    Case("suspended", "sound.loop", (2, 10), signals=((5, "SIGSTOP"), (130, "SIGCONT"))),
)

_AT_THE_LIMIT = Cgroup(memory_mib=300, oom_kills=True, reaches_memory_limit=True)
_OOM = Case(
    "oom",
    "plain.leak",
    (20,),
    cgroup=_AT_THE_LIMIT,
    status=_SIGKILL,
    must=("oom-killed",),
    may=("memory-running-out",),
    says=("300",),
)
_PLANTED_IN_GUEST = (
    _OOM,
    _OOM._replace(name="oom-watcher-outside", cgroup=_AT_THE_LIMIT._replace(watcher_outside=True)),
    _OOM._replace(name="oom-parent-limit", cgroup=_AT_THE_LIMIT._replace(limits_on_parent=True)),
    _OOM._replace(
        name="oom-worker",
        program="plain.polling_launcher",
        arguments=(),
        status=1,
        prints="the worker ended with -9",
        says=("worker", "rank 1"),
    ),
    _OOM._replace(
        name="oom-host", arguments=(600,), cgroup=Cgroup(oom_kills=True), says=("host|machine",)
    ),
    _OOM._replace(
        name="oom-whole-group",
        cgroup=_AT_THE_LIMIT._replace(kills_whole_group=True),
        must=("memory-running-out",),
        may=(),
    ),
    _OOM._replace(name="oom-slow-leak", arguments=(3,), prints="holding", warns_early=True),
    Case(
        "cpu-throttled",
        "plain.two_busy_processes",
        (25,),
        cgroup=Cgroup(quota=0.5, throttled=True),
        must=("cpu-throttled",),
    ),
)

_SOUND_IN_GUEST = (
    Case(
        "cache-at-limit",
        "plain.read_files",
        (400, 25),
        cgroup=Cgroup(memory_mib=200, reaches_memory_limit=True),
    ),
    # With the interpreter and the watcher, this comes to about 85% of the limit.
    Case("near-limit", "plain.steady", (830, 25), cgroup=Cgroup(memory_mib=1000)),
    Case("within-quota", "plain.steady", (20, 25), cgroup=Cgroup(quota=3)),
    # The cgroup really does run out of memory, and the kernel could choose the job as its victim.
    Case(
        "neighbour-killed",
        "plain.steady",
        (20, 35),
        cgroup=_AT_THE_LIMIT._replace(neighbour="plain.leak 40"),
        may=("memory-running-out",),
    ),
)

ON_HOST = (*_DEATHS, *_LIMITS, *_SLOWNESS, *_SOUND)
IN_GUEST = (*_PLANTED_IN_GUEST, *_SOUND_IN_GUEST)
