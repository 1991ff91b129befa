"""Keeping freed tensors' memory for the next ones.

glibc maps each block over 32 MB afresh, and paging feature maps in can take as long as computing them.
"""

import ctypes
import platform
import weakref
from contextlib import suppress

import numpy as np

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_BLOCK = 30 * 2**20
_MOST_RESERVED = 8 * 2**30
_IS_GLIBC = platform.libc_ver()[0] == "glibc"

_reserves = weakref.WeakKeyDictionary[object, tuple[int, np.ndarray]]()


def reuse_freed_memory() -> None:
    """For a process that is ours alone: this changes the allocator's settings, in all threads."""
    if _IS_GLIBC:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def reserve_memory(owner: object, size: int) -> None:
    """For someone else's process: `size` bytes of the main thread's heap stay free while `owner` lives.

    glibc maps nothing afresh that fits into such a gap. Only the pages that get used take memory.
    """
    blocks = min(size, _MOST_RESERVED) // _BLOCK
    if _IS_GLIBC and blocks > _reserves.get(owner, (1,))[0]:
        if owner not in _reserves:
            weakref.finalize(owner, ctypes.CDLL(None).malloc_trim, 0).atexit = False
        np.empty(_BLOCK + 2**20, np.uint8)  # Once such a block is freed, smaller ones come from the heap.
        taken = [np.empty(0, np.uint8)]
        with suppress(MemoryError):  # Address space may be limited, and the reserve only saves time.
            taken = [np.empty(_BLOCK, np.uint8) for _ in range(blocks + 1)]
        # The heap only shrinks from its top, so the highest block holds the gap that the others leave.
        _reserves[owner] = blocks, max(taken, key=lambda block: block.ctypes.data)
