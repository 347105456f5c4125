"""Gives freed memory back to the system."""

import ctypes

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc keeps it, or has this.


def trim() -> None:
    """Release the free megabytes that a load or a large request leaves in the heap."""
    if _trim:
        _trim(ctypes.c_size_t(0))
