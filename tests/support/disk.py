"""Lets a test or a benchmark control and observe Linux's page cache."""

import os


def evict(path):
    """Drops only this file from the page cache."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_bytes(work):
    """Calls `work`, and returns the number of bytes that it read from disk."""
    import resource  # imported here because Windows lacks it

    before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    work()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before) * 512
