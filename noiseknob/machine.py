"""The host's cores, allocator and processes."""

import ctypes
import os
import platform
import threading
import time


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and page faults then take a fifth to a half of the time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8  # From malloc.h.
        for option, value in ((trim_threshold, 2**30), (mmap_threshold, 2**28), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def exit_with_parent(parent: int) -> None:
    """For a child process: it ends when its parent does, even if that is killed outright."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
