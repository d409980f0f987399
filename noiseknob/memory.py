"""Tunes the allocator for work that makes and drops image-size arrays."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and page faults then take a fifth to a half of the time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8  # From malloc.h.
        for option, value in ((trim_threshold, 2**30), (mmap_threshold, 2**28), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)
