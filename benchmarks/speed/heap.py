"""Keeping page faults out of the timings."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Have glibc serve all threads from one heap, and hand none of it back.

    Otherwise each step faults thousands of pages in again, and more in one thread than in another: two like fits then
    differ by several percent.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_TRIM_THRESHOLD, -1), (_MMAP_MAX, 0), (_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)
