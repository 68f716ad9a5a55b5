"""Linux's page cache, seen from a test or a benchmark."""

import os


def evict(path):
    """Drops this file alone from the page cache."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_bytes(work):
    """How much `work` reads from a disk."""
    import resource  # which Windows lacks

    before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    work()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before) * 512
