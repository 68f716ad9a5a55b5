"""Works out what each process is: a launcher, a rank's trainer, a loader worker or a helper."""

from collections import Counter

from hwcfg._base.printable import escaped
from hwcfg._watch.record import Process, Record

# The variables that give a process's rank, innermost launcher first. A variable counts only if the
# second one of its pair is a number too: a batch script has SLURM_PROCID, but is no step's task.
# Records store positions in this tuple, so only append to it.
RANK_VARIABLES = (
    ("RANK", None),
    ("LOCAL_RANK", None),
    ("OMPI_COMM_WORLD_RANK", None),
    ("MV2_COMM_WORLD_RANK", None),
    ("PALS_RANKID", None),
    ("PMI_RANK", None),
    ("JSM_NAMESPACE_RANK", None),
    ("FLUX_TASK_RANK", None),
    ("SLURM_PROCID", "SLURM_STEP_ID"),
)
_RANK, _LOCAL_RANK = 0, 1
# torch gives its processes these names.
WORKER_NAME, _TORCHRUN_NAME = "pt_data_worker", "pt_elastic"
SHELLS = frozenset(("sh", "ash", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"))
# These programs only start another, which then does the work.
_WRAPPERS = SHELLS | {"time", "timeout", "make", "uv", "poetry", "pixi", "conda", "nsys"}
# A job's script runs these beside its trainer.
_UTILITIES = frozenset(("awk", "cat", "grep", "head", "nvidia-smi", "sed", "sleep", "tail", "tee"))


class Roles:
    """The roles of the processes in one record. Every argument `process` is a process's `id`."""

    def __init__(self, record: Record) -> None:
        self._processes = record.processes
        # A launcher may have inherited a rank itself, as torchrun does under srun or Kubernetes.
        self._launchers = {p.id for p in self._processes.values() if p.name == _TORCHRUN_NAME}
        # Lightning's first process is rank 0, and sets LOCAL_RANK only for the others.
        starts_local_ranks, has_rank_0 = set(), False
        for process in self._processes.values():
            parent = self._parent_of(process)
            has_rank_0 |= (process.rank_source, process.rank) == (_LOCAL_RANK, 0)
            if parent and process.rank is not None and _rank_key(parent) != _rank_key(process):
                self._launchers.add(parent.id)
                if process.rank_source == _LOCAL_RANK and parent.name != _TORCHRUN_NAME:
                    starts_local_ranks.add(parent.id)
        self._implicit_rank_0 = set() if has_rank_0 else starts_local_ranks
        self._launchers -= self._implicit_rank_0
        self._start_ranks = set(self._launchers)
        for launcher in list(self._launchers):
            self._launchers.update(ancestor.id for ancestor in self._ancestors(launcher))
        self._loader_parents = {p.parent for p in self._processes.values() if p.name == WORKER_NAME}
        self._namesakes = Counter((p.parent, p.name) for p in self._processes.values())

    def _parent_of(self, process: Process) -> Process | None:
        # A parent is always seen first, so this comparison also rules out loops in a damaged file.
        is_valid = process.parent is not None and process.parent < process.id
        return self._processes.get(process.parent or 0) if is_valid else None

    def _ancestors(self, process: int) -> list[Process]:
        ancestors: list[Process] = []
        current = self._processes.get(process)
        while current and len(ancestors) < 32 and (current := self._parent_of(current)):
            ancestors.append(current)
        return ancestors

    def is_worker(self, process: int) -> bool:
        entry = self._processes.get(process)
        return entry is not None and entry.name == WORKER_NAME

    def is_launcher(self, process: int) -> bool:
        return process in self._launchers

    def rank_of(self, process: int) -> int | None:
        """Returns the rank that the process is or belongs to."""
        entry = self._processes.get(process)
        if entry is None or process in self._launchers:
            return None
        for current in (entry, *self._ancestors(process)):
            if current.id in self._implicit_rank_0:
                return 0
            if current.id in self._launchers or self._may_be_spawned_rank(current):
                return None
            if current.rank_source == entry.rank_source and self._starts_rank(current):
                return current.rank
        return None

    def _starts_rank(self, process: Process) -> bool:
        parent = self._parent_of(process)
        if process.rank is None or not parent or _rank_key(parent) != _rank_key(process):
            return process.rank is not None
        # A launcher can give a child the very rank that it inherited, as on a job's master pod.
        is_launched = parent.id in self._start_ranks and not _is_wrapper(parent)
        return is_launched and process.rank_source == _RANK and not process.forked

    def _may_be_spawned_rank(self, process: Process) -> bool:
        """Whether the process is one of several that may each have set a rank of their own.

        torch.multiprocessing.spawn starts such processes. What they inherit is their node's rank.
        """
        parent = self._parent_of(process)
        if not parent or process.name == WORKER_NAME or _is_wrapper(parent):
            return False
        if self._namesakes[parent.id, process.name] < 2 or self._starts_rank(process):
            return False
        line = (parent, *self._ancestors(parent.id))
        is_launched = (p.id in self._launchers or p.id in self._implicit_rank_0 for p in line)
        return not any(is_launched)

    def ranks_of(self, *processes: int) -> tuple[int, ...]:
        return tuple(sorted({rank for p in processes if (rank := self.rank_of(p)) is not None}))

    def is_wrapper(self, process: int) -> bool:
        """Whether the process is a shell or the like, which only starts other programs."""
        entry = self._processes.get(process)
        return entry is not None and _is_wrapper(entry)

    def is_plumbing(self, process: int) -> bool:
        """Whether the process is a wrapper, or a utility such as tee or sleep."""
        entry = self._processes.get(process)
        return entry is not None and (_is_wrapper(entry) or entry.name in _UTILITIES)

    def possible_trainers(self, worker: int) -> list[int]:
        """Returns a loader worker's parent and, if that may be a fork server, its grandparent."""
        parent, grandparent, *_ = *self._ancestors(worker), None, None
        if not parent:
            return []
        if not grandparent or self._starts_rank(parent) or _is_wrapper(grandparent):
            return [parent.id]
        return [parent.id, grandparent.id]

    def is_trainer(self, process: int) -> bool:
        """Whether the process is a rank itself or has loader workers. Shells above it count too."""
        entry = self._processes.get(process)
        if entry is None or entry.name == WORKER_NAME or process in self._launchers:
            return False
        if process in self._loader_parents or process in self._implicit_rank_0:
            return True
        if entry.id != 0 and entry.name in _UTILITIES:
            return False
        for current in (entry, *self._ancestors(process)):
            if current is not entry and not _is_wrapper(current):
                return False
            if current.id == 0 or self._starts_rank(current):
                return True
        return False

    def is_essential(self, process: int) -> bool:
        """Whether the job cannot go on without the process. It can without most helpers."""
        return self.is_worker(process) or self.is_launcher(process) or self.is_trainer(process)

    def _rank_words(self, process: int) -> str | None:
        rank = self.rank_of(process)
        if rank is None:
            return None
        source = self._processes[process].rank_source
        is_local = source == _LOCAL_RANK or self._implicit_rank_0
        return f"local rank {rank}" if is_local else f"rank {rank}"

    def label(self, process: int) -> str:
        """Returns words such as "rank 3 (pid 81)" or "a loader worker of rank 3 (pid 97)"."""
        entry, rank = self._processes.get(process), self._rank_words(process)
        if entry is None:
            return "an unknown process"
        name = escaped(entry.name[:32])
        if entry.name == WORKER_NAME:
            words = f"a loader worker of {rank}" if rank else "a loader worker"
        elif entry.name == _TORCHRUN_NAME:
            words = "torchrun"
        elif rank:
            words = rank if self.is_trainer(process) else f"the process '{name}' of {rank}"
        else:
            # A job can end before the watcher has read its name.
            words = f"the process '{name}'" if name else "the job"
        return f"{words} (pid {entry.pid})"


def _is_wrapper(process: Process) -> bool:
    return process.is_shell or process.name in _WRAPPERS


def _rank_key(process: Process) -> tuple[int | None, int | None]:
    return process.rank_source, process.rank
