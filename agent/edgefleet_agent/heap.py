"""Gives freed memory back to the system."""

import ctypes

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc keeps it, or has this.


def trim() -> None:
    """Loading a model or taking a large request leaves megabytes free in the middle of the heap."""
    if _trim:
        _trim(ctypes.c_size_t(0))
