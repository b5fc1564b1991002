"""Makes glibc's malloc give freed memory back to the system. With another C library, nothing here has an effect."""

import ctypes

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MAPPED_BYTES, _SPARE_BYTES = 2**20, 2**23


def map_large_blocks() -> None:
    """Give each block of 1 MiB or more a mapping of its own, which grows without a copy and ends when it is freed.

    Left alone, malloc raises that size to 32 MiB, and each thread's heap then stays as large as it has ever been.
    """
    if mallopt := getattr(_LIBC, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _MAPPED_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _SPARE_BYTES)


def trim_heaps() -> None:
    """Give back the free pages that lie between blocks in use. It does not hold the GIL."""
    if malloc_trim := getattr(_LIBC, "malloc_trim", None):
        malloc_trim(ctypes.c_size_t(0))
